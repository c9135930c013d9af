"""What the name of a key says: the split that it was measured on, and which way is better."""

import re
from collections.abc import Collection, Iterable
from enum import IntEnum
from typing import Literal

from trackhub.support.suggestions import nearest_names


class Split(IntEnum):
    """The part of the data that a value was measured on, in the order in which a panel shows them."""

    TRAINING = 0
    NONE = 1
    VALIDATION = 2
    TEST = 3


_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], Split.TRAINING),
    **dict.fromkeys(["val", "valid", "validation", "eval", "evaluation", "dev"], Split.VALIDATION),
    **dict.fromkeys(["test", "testing"], Split.TEST),
}
# These are never removed from a key: stored runs have them in their keys, and a resume must continue the same curves.
_KEPT_WORDS = {"evaluation", "dev", "testing"}
_ANY_SPLIT = "|".join(_SPLIT_WORDS)
_SPLIT_AT_AN_END = re.compile(rf"\A({_ANY_SPLIT})[/_.-](?=.)|(?<=.)[/_.-]({_ANY_SPLIT})\Z", re.IGNORECASE | re.ASCII)
_FIRST_WORD = re.compile(r"([a-z]+)[_/](?=.)")
_PADDED_DIGITS = 20
_MAX_SUGGESTIONS = 3

_LOSS_WORDS = {"error", "err", "nll", "perplexity", "ppl", "mse", "rmse", "mae", "mape", "wer", "cer", "fid"}
_SCORE_WORDS = {"accuracy", "acc", "f1", "auc", "auroc", "iou", "miou", "map", "dice", "bleu", "psnr", "reward"}
_NEGATIONS = {"neg", "negative", "minus"}


def better_direction(name: str) -> Literal["min", "max"] | None:
    """Return "min" for a name like a loss's, "max" for one like a score's, and None if it is neither or is negated."""
    words = set(re.findall(r"f1|[a-z]+", name.lower()))
    if words & _NEGATIONS or name.startswith("-"):
        return None
    if words & _LOSS_WORDS or any(word.endswith("loss") for word in words):
        return "min"
    if words & _SCORE_WORDS:
        return "max"
    return None


def parse_key(key: str) -> tuple[Split, str]:
    """Return a key's split and the rest of it. `validation/loss`, `val_loss` and `loss/val` all give the same."""
    found = _SPLIT_AT_AN_END.search(key)
    if found is None:
        return Split.NONE, key
    word = found[1] or found[2]
    return _SPLIT_WORDS[word.lower()], key[: found.start()] + key[found.end() :]


def without_split_prefix(key: str, splits: Collection[Split]) -> str:
    """Return the key without a leading `val_`, `train/` or the like, if that names one of these splits."""
    found = _FIRST_WORD.match(key)
    if found and found[1] not in _KEPT_WORDS and _SPLIT_WORDS.get(found[1]) in splits:
        return key[found.end() :]
    return key


def natural_order(key: str) -> list[str]:
    """Return a sort key that puts `layer2` before `layer10`."""
    parts = re.split(r"([0-9]+)", key.lower())
    parts[1::2] = [number.zfill(_PADDED_DIGITS) for number in parts[1::2]]
    return parts


def no_such_key(wanted: str, keys: Iterable[str]) -> ValueError:
    """Return the error for a key that no run has, which names the nearest ones."""
    nearest = nearest_names(wanted, sorted(keys), cutoff=0)[:_MAX_SUGGESTIONS]
    hint = f"the nearest keys are {', '.join(map(repr, nearest))}" if nearest else "they hold no curves"
    return ValueError(f"none of the runs has logged {wanted!r}: {hint}")
