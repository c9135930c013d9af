"""What the name of a key says: the split that it was measured on, and which way is better."""

import re
from collections.abc import Iterable
from enum import IntEnum
from typing import Literal

from trackhub.support.suggestions import nearest_names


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
    """`validation/loss`, `val_loss` and `loss/val` are all the validation split's `loss`."""
    if found := _SPLIT.search(key):
        return _WORDS[(found[1] or found[2]).lower()], key[: found.start()] + key[found.end() :]
    return Split.NONE, key


def natural_order(key: str) -> list[str]:
    """A sort key that puts `layer2` before `layer10`."""
    return [part.zfill(20) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", key.lower()))]


def no_such_key(wanted: str, keys: Iterable[str]) -> ValueError:
    nearest = nearest_names(wanted, sorted(keys), cutoff=0)[:3]
    hint = f"the nearest keys are {', '.join(map(repr, nearest))}" if nearest else "they hold no curves"
    return ValueError(f"none of the runs has logged {wanted!r}: {hint}")
