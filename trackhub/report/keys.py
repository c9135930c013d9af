"""What keys say: the split that a curve was measured on, and the name that is left without it."""

import difflib
import re
from collections.abc import Iterable
from enum import IntEnum


class Split(IntEnum):
    TRAINING = 0
    NONE = 1
    VALIDATION = 2
    TEST = 3


_WORDS = {
    **dict.fromkeys(["train", "training"], Split.TRAINING),
    **dict.fromkeys(["val", "valid", "validation", "eval", "evaluation", "dev"], Split.VALIDATION),
    **dict.fromkeys(["test", "testing"], Split.TEST),
}
_SPLIT = re.compile(r"\A({0})[/_.-](?=.)|(?<=.)[/_.-]({0})\Z".format("|".join(_WORDS)), re.IGNORECASE | re.ASCII)


def parse_key(key: str) -> tuple[Split, str]:
    """`validation/loss`, `val_loss` and `loss/val` are all the validation split's `loss`."""
    if found := _SPLIT.search(key):
        return _WORDS[(found[1] or found[2]).lower()], key[: found.start()] + key[found.end() :]
    return Split.NONE, key


def natural_order(key: str) -> list[str]:
    """A sort key that puts `layer2` before `layer10`."""
    return [part.zfill(20) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", key.lower()))]


def no_such_key(wanted: str, keys: Iterable[str]) -> ValueError:
    nearest = difflib.get_close_matches(wanted, sorted(keys), cutoff=0)
    hint = f"the nearest keys are {', '.join(map(repr, nearest))}" if nearest else "they hold no curves"
    return ValueError(f"none of the runs has logged {wanted!r}: {hint}")
