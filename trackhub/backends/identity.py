"""Which of a tracker's runs is ours, and what it is to be called and filed under."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from trackhub.backends.base import Backend, RunInfo
from trackhub.journal.records import Labels
from trackhub.support.notices import warn

_TEXT_LABELS = ("project", "group", "notes")
_holders: dict[tuple[str, str], str] = {}
"""By backend and the id of a user's run there: the run that it holds, as far as this process knows."""
_kept: dict[tuple[str, str], str] = {}
"""The same, where that holds even against an id in the options."""
_last_users: dict[tuple[str, str], RunInfo] = {}
"""For other ids in options, which any run may continue: the run that this process last delivered there."""


class WantedLabels(NamedTuple):
    """What to do to a tracker's labels; doing it twice does no harm. None leaves a label, and empty text removes it."""

    name: str | None
    project: str | None
    group: str | None
    notes: str | None
    tags: list[str]
    removed_tags: list[str]

    def tags_after(self, present: Iterable[str]) -> list[str]:
        """Return the tags that the tracker's run should have. Those that it got elsewhere stay."""
        return [tag for tag in dict.fromkeys([*present, *self.tags]) if tag not in self.removed_tags]


def wanted_labels(run: RunInfo, labels: Labels) -> WantedLabels:
    """Compare the labels with all that the run has had, and note them in its state."""
    earlier = json.loads(run.state.get("labels", "{}"))
    texts = {label: getattr(labels, label) for label in _TEXT_LABELS}
    for label in earlier.get("texts", ()):
        texts[label] = texts.get(label) or ""
    removed_tags = [tag for tag in earlier.get("tags", ()) if tag not in labels.tags]
    used = [label for label, text in texts.items() if text is not None]
    run.state["labels"] = json.dumps({"texts": used, "tags": [*labels.tags, *removed_tags]})
    name = None
    if labels.name != run.state.get("unused_name"):
        name = labels.name
        run.state["unused_name"] = ""
    return WantedLabels(name, texts["project"], texts["group"], texts["notes"], labels.tags, removed_tags)


def keep_trackers_name(run: RunInfo) -> None:
    """Note that the user has named the tracker's run in another way. That name stays until the run is renamed."""
    run.state.setdefault("unused_name", run.name)


def project_of(run: RunInfo) -> str | None:
    """Return the run's project label."""
    return run.labels.project if run.labels else None


def forget_labels(run: RunInfo) -> None:
    """Drop the notes on labels, since the run goes to another run of the tracker now."""
    for note in ("labels", "unused_name"):
        run.state.pop(note, None)


def recall_users_run(backend: Backend, run: RunInfo) -> None:
    """Fill in `users_id`, `parent_id` and `is_adopted` from the run's notes."""
    run.parent_id = run.state.get("declined_id")
    run.users_id = None if backend.users_id == run.parent_id else backend.users_id
    run.is_adopted = "adopted" in run.state


def decide_users_run(backend: Backend, run: RunInfo) -> None:
    """Decide whether a run goes to the user's run of a tracker, and note that.

    One that the user has started, or that a variable names, holds one training: the first.
    """
    users_id = run.users_id
    if users_id is None:
        return
    if _takes(backend, run, users_id):
        if run.state.get("users_id", users_id) != users_id:
            run.state.pop("adopted", None)
        run.state["users_id"] = users_id
        if backend._adopts:
            run.state["adopted"] = "yes"
    else:
        run.state["declined_id"] = users_id  # The run folder may have it among the options, where `sync` finds it.
    recall_users_run(backend, run)
    if run.users_id:
        keep_trackers_name(run)


def _takes(backend: Backend, run: RunInfo, users_id: str) -> bool:
    place = type(backend).__name__, users_id
    is_exclusive = backend._adopts or _is_in_variable(type(backend), users_id)
    holder = _holder(place, run.lasting_id, is_exclusive=is_exclusive)
    if users_id in run.state.values():  # It has gone there before.
        return True
    if holder not in (None, run.lasting_id):
        return False
    if not is_exclusive:
        other, _last_users[place] = _last_users.get(place, run), run
        if other.lasting_id != run.lasting_id:
            warn(f"the options send both {other.name!r} and {run.name!r} to the tracker's run {users_id}")
        return True
    if backend.claim(run):
        return True
    _holders.pop(place, None)
    return False


def _holder(place: tuple[str, str], taker: str | None, *, is_exclusive: bool) -> str | None:
    if place in _kept or not is_exclusive:
        return _kept.get(place)
    return _holders.setdefault(place, taker) if taker else _holders.get(place)


def _is_in_variable(kind: type[Backend], users_id: str) -> bool:
    return any(variable and os.environ.get(variable) == users_id for variable in kind.id_options.values())


def is_users(run: RunInfo) -> bool:
    """Return whether the user has started or named the tracker's run, which is then never replaced."""
    return run.is_adopted or "users_id" in run.state


def keep_for(kind: type[Backend], location: Mapping[str, Any], run_id: str) -> None:
    """Keep the tracker's run that a location names, if it names one, from all other runs of this process."""
    if users_id := kind._id_in(location):
        _kept.setdefault((kind.__name__, users_id), run_id)


def holder_of(kind: type[Backend], location: Mapping[str, Any], taker: str | None) -> str | None:
    """Return the run that a location's run of the tracker is kept for. If it is free, and from a variable: `taker`."""
    users_id = kind._id_in(location) or ""
    return _holder((kind.__name__, users_id), taker, is_exclusive=_is_in_variable(kind, users_id))


def give_back(backend: Backend, run: RunInfo) -> None:
    """Free the user's run of a tracker, in which a run was only opened."""
    place = type(backend).__name__, run.users_id or ""
    for known in (_holders, _kept, _last_users):
        known.pop(place, None)
    backend.unclaim(run)
