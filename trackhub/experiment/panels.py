"""The panels that `views.items` asks for, as lists of logged keys."""

import re
from collections.abc import Iterable

from trackhub.options.checks import CheckedOptions
from trackhub.support.notices import warn
from trackhub.support.suggestions import SURELY_A_SLIP, nearest

_TAGS_BY_BOOTSTRAP_NAME = {
    "train_batch": "training",
    "train_epoch": "training/epoch",
    "eval_batch": "validation/batch",
    "eval_epoch": "validation",
}
_BOOTSTRAP_KEY = re.compile(rf"(?:\w+:)?(?P<tag>{'|'.join(_TAGS_BY_BOOTSTRAP_NAME)})\.(?P<name>.+)")
_LEARNING_RATE = "lr/group_0"
_SLIP_DESPITE_A_SHARED_TAG = SURELY_A_SLIP + 0.1


def view_panels(options: CheckedOptions, output_names: Iterable[str]) -> list[list[str]]:
    """Return the keys of each panel. An unknown key may be a handler's own, so a likely slip only warns."""
    if not options.known.dataset.train_split:
        return []
    known = [f"{tag}/{name}" for name in output_names for tag in _TAGS_BY_BOOTSTRAP_NAME.values()]
    panels: list[list[str]] = []
    for item in map(str, options.known.views.items or ()):
        # `a, b` is a list that was typed without its brackets, unless the model has such a name.
        is_list = "," in item and not any("," in key and key in known for key in _keys_in(item))
        panels += map(_keys_in, item.split(",") if is_list else [item])
    for panel in panels:
        for key in panel:
            match = nearest(key, known, _SLIP_DESPITE_A_SHARED_TAG)
            if match and key not in known:
                warn(str(options.mistake("views.items", f"the model gives no {key!r}; did you mean {match!r}?")))
    return [panel for panel in panels if panel]


def _keys_in(panel: str) -> list[str]:
    return [_our_key(key.strip()) for key in panel.split("+") if key.strip()]


def _our_key(key: str) -> str:
    """Return bootstrap's `logs:eval_epoch.loss` as our `validation/loss`, and any other key as it is."""
    match = _BOOTSTRAP_KEY.fullmatch(key)
    if match is None:
        return key
    if match["name"] == "lr":
        return _LEARNING_RATE
    return f"{_TAGS_BY_BOOTSTRAP_NAME[match['tag']]}/{match['name'].replace('timer.', 'time/')}"
