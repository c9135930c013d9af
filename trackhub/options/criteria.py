"""Criteria such as `loss:min`: which value of the evaluation to follow, and which way is better."""

import re
from typing import Any, NamedTuple

from trackhub.options.conversion import convert
from trackhub.options.document import Document

SAVING = "engine.saving_criteria"
STOPPING = "engine.early_stopping.criterion"
SCHEDULING = "optimizer.lr_scheduler.criterion"

_BETWEEN_CRITERIA = re.compile(r"(?:(?<=:min)|(?<=:max))[\s,;]+(?=\S)")


class Criterion(NamedTuple):
    """What `loss:min` says, and the key of the options that says it."""

    name: str
    mode: str
    key: str

    @property
    def checkpoint(self) -> str:
        """The name of the checkpoint that is best by this criterion."""
        return file_stem(f"best_{self.name}")


def file_stem(checkpoint: str) -> str:
    """Return a checkpoint's name as it is spelled on the disk."""
    return re.sub(r"[^\w.@+-]", "_", checkpoint)


def criteria_at(options: Document, key: str) -> list[Criterion]:
    """Return the criteria that a key gives. Only `SAVING` may give several."""
    by_checkpoint: dict[str, Criterion] = {}
    for text in _texts(options.get(key)):
        criterion = _parse(options, key, text)
        if by_checkpoint.setdefault(criterion.checkpoint, criterion) != criterion:
            raise options.mistake(key, f"two criteria would share the checkpoint {criterion.checkpoint}")
    if len(by_checkpoint) > 1 and key != SAVING:
        raise options.mistake(key, "give one criterion, not several")
    return list(by_checkpoint.values())


def all_criteria(options: Document) -> list[Criterion]:
    """Return the criteria for saving, early stopping and the scheduler."""
    return [criterion for key in (SAVING, STOPPING, SCHEDULING) for criterion in criteria_at(options, key)]


def _texts(given: Any) -> list[str]:
    texts = []
    for item in convert(given or [], list):
        if isinstance(item, dict) and len(item) == 1:  # `- loss: min`, with a space.
            texts += [f"{name}:{mode}" for name, mode in item.items()]
        else:
            texts += _BETWEEN_CRITERIA.split(str(item))
    return texts


def _parse(options: Document, key: str, text: str) -> Criterion:
    name, colon, mode = (part.strip() for part in text.rpartition(":"))
    if name and mode in ("min", "max"):
        return Criterion(name, mode, key)
    if not colon:
        name = text
    raise options.mistake(key, f"{text!r} must be '{name}:min' or '{name}:max'")
