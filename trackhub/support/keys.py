"""What the name of a key says: the split that it was measured on, and which way is better."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from enum import IntEnum
from fnmatch import fnmatchcase
from functools import lru_cache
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
_REMEMBERED_KEYS = 1 << 15

_LOSS_WORDS = {"nll", "mse"}
_ERROR_WORDS = {"error", "err", "perplexity", "ppl", "bpb", "bpc", "rmse", "mae", "mape", "wer", "cer", "fid", "lpips"}
_REWARD_WORDS = {"reward", "rewards", "rew", "return", "returns", "success", "winrate"}
_SCORE_WORDS = {
    *("accuracy", "accuracies", "acc", "top1", "f1", "auc", "auroc"),
    *("iou", "miou", "map", "dice", "bleu", "psnr"),
}
_LESSER_SCORE_WORDS = {
    *("precision", "recall", "ap", "auprc", "ndcg", "mrr", "rouge", "rougel", "rougelsum", "sacrebleu", "ssim"),
    *("exact", "spearman", "spearmanr", "pearson", "matthews", "mcc", "r2", "score", "fitness", "pass"),
}
_WORD = re.compile(r"f1|(?<![a-z])(?:r2|top1)(?![0-9])|[a-z]+")
_AVERAGE = re.compile(r"/(mean|avg|average|total|all)(@[0-9]+)?\Z", re.IGNORECASE)
_NEGATIONS = {"neg", "negative", "minus"}
_SPREAD_WORDS = {"std", "stdev", "stddev", "sd", "var", "variance", "sem", "stderr", "ci", "iqr", "spread", "deviation"}
# `loss_scale` and `reward_coef` are settings that are named after a result.
_SETTING_WORDS = {"scale", "scaler", "weight", "coef", "coeff", "coefficient", "time", "seconds", "count", "length"}


def better_direction(name: str) -> Literal["min", "max"] | None:
    """Return "min" for a name like a loss's, "max" for one like a score's, and None if it is neither or is negated."""
    words = set(_WORD.findall(name.lower()))
    if words & _NEGATIONS or name.startswith("-"):
        return None
    if _is_loss(words) or words & _ERROR_WORDS:
        return "min"
    if words & (_REWARD_WORDS | _SCORE_WORDS | _LESSER_SCORE_WORDS):
        return "max"
    return None


def _is_loss(words: set[str]) -> bool:
    return bool(words & _LOSS_WORDS) or any(word.endswith("loss") for word in words)


def _last_part(name: str) -> str:
    """Return the part of a name that says what is measured. In `reward/mean`, that is not the last."""
    return _AVERAGE.sub("", name).rpartition("/")[2]


@lru_cache(maxsize=_REMEMBERED_KEYS)
def goal_direction(key: str) -> Literal["min", "max"] | None:
    """Return which way is better for a whole key. A spread, such as `val/acc_std`, or a machine's reading has none."""
    name = parse_key(key)[1]
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    if is_system_key(key) or _SPREAD_WORDS.intersection(words) or _SETTING_WORDS.intersection(words[-1:]):
        return None
    return better_direction(_last_part(name))


def standing(key: str) -> tuple[int, bool]:
    """Return a sort key that puts first what judges a model best, of the keys that have a direction.

    Results come before losses. But one on the training data, unless it is a reward, says less than a held-out loss.
    """
    split, name = parse_key(key)
    words = set(_WORD.findall(_last_part(name).lower()))
    is_result = not _is_loss(words)
    if is_result and (split is not Split.TRAINING or words & _REWARD_WORDS):
        tier = 0
    elif split > Split.NONE:
        tier = 1
    else:
        tier = 2 if is_result else 3
    is_headline = goal_direction(key) == "min" or bool(words & (_REWARD_WORDS | _SCORE_WORDS))
    return tier, not is_headline or bool(words & {"min", "max"})


def by_importance(key: str) -> tuple[bool, bool, bool, int, list[str]]:
    """Return a sort key that puts losses and scores first, held-out ones before the others, and readings last."""
    split, name = parse_key(key)
    return is_system_key(key), not goal_direction(key), "/" in name, -split, natural_order(key)


def is_system_key(key: str) -> bool:
    """Return whether a key is a reading of the machine, whose steps count seconds and not training."""
    return key.startswith("system/")


def diverged_keys(last_values: Mapping[str, float]) -> list[str]:
    """Return the losses that end in NaN or an infinity. Where no key is named like a loss, any curve counts.

    So does a gradient norm beside a training loss of exactly 0, which is what some trainers report for a NaN.
    """
    broken = [key for key, value in last_values.items() if not math.isfinite(value) and not is_system_key(key)]
    losses = [key for key in last_values if goal_direction(key) == "min"] if broken else []
    if not losses:
        return broken
    is_hidden = any(last_values[key] == 0 and parse_key(key)[0] <= Split.NONE for key in losses)
    return [key for key in broken if key in losses or (is_hidden and "grad" in key.lower())]


def matches(key: str, patterns: Collection[str]) -> bool:
    """Return whether a key is one of the patterns, or matches one as in a shell."""
    return key in patterns or any(fnmatchcase(key, pattern) for pattern in patterns)


@lru_cache(maxsize=_REMEMBERED_KEYS)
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
