"""What a session asks of its writer. Requests travel in the queue with the records, so that they keep their order."""

from collections.abc import Mapping
from typing import Any

import msgspec

from trackhub.journal.folder import RunFolder
from trackhub.journal.labels import LabelChange
from trackhub.journal.records import Entry, Seq, Step

ROOM_FOR_PARENT = 2**34
"""So many numbers are left free before a request that may make a fork, for the points of its parent."""


class Mark(msgspec.Struct):
    """A place in a run, as a checkpoint keeps it. It holds wherever the folder is moved."""

    run: str
    attempt: str
    seq: Seq
    step: Step | None
    """The highest step that had been logged."""
    at: Step | None = None
    """The trainer's iteration."""


def mark_in(state: Mapping[str, Any]) -> Mark:
    """Return the mark that `state_dict` has made a mapping of."""
    try:
        return msgspec.convert(dict(state), Mark)
    except (TypeError, ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"this is not what a logger's state_dict() returns: {error}") from None


class GoBack(Entry):
    """Training goes on from a checkpoint: that of one of `marks`, if any is this run's, or else that of `step`."""

    seq: int
    step: int
    key: str | None = None
    """A curve whose axis `step` is on."""
    marks: list[Mark] = []
    by_trainer: bool = False
    """Whether `step` is the iteration of a trainer that starts."""
    parent: RunFolder | None = None
    """The run that made the checkpoint, if the user has named it."""
    may_fork: bool = False
    """Whether the checkpoint is another run's."""


class FirstItem(Entry):
    """Media is logged under a key for the first time since training went on. Its own record may come much later."""

    key: str
    step: int | None
    at: int | None


class Relabel(Entry):
    """The labels change."""

    change: LabelChange


class Publish(Entry):
    """What the attempt has logged is to reach the trackers now, even if it is not yet known whether it starts over."""

    trains: bool = False
    """Whether the attempt is known to train."""
