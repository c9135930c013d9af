"""Which of a tracker's runs is ours, and what it is to be called and filed under."""

import json
import os
from collections.abc import Iterable
from typing import NamedTuple

from trackhub.backends.base import RunInfo
from trackhub.journal.records import Labels
from trackhub.support.notices import warn

_TEXT_LABELS = ("project", "group", "notes")
_last_users: dict[tuple[str, str], RunInfo] = {}
"""By tracker and the id of its run: the run that this process last delivered there."""
_takers: dict[tuple[str, str], str] = {}
"""By variable and the id in it: the id of the run that has taken it."""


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


def id_to_continue(run: RunInfo, given_id: str | None, earlier_id: str | None, variable: str) -> str | None:
    """Return the tracker's id that the user has given, unless it is from `variable` and another run has taken it."""
    if not given_id or given_id == run.state.get("declined_id"):
        return None
    if given_id != os.environ.get(variable):
        return given_id
    if taker_of(variable, run.id) == run.id or given_id == earlier_id:
        return given_id
    run.state["declined_id"] = given_id  # The run folder has it among the options, where `sync` will find it.
    return None


def taker_of(variable: str, run_id: str) -> str:
    """Return the run that the tracker's id in this variable serves. The first to ask takes it."""
    return _takers.setdefault((variable, os.environ.get(variable, "")), run_id)


def give_back(run_id: str, variable: str | None) -> None:
    """Forget that a run has taken the user's run of a tracker: it was only opened there, and its successor gets it."""
    if variable and taker_of(variable, run_id) == run_id:
        del _takers[variable, os.environ.get(variable, "")]
    for place in [place for place, user in _last_users.items() if user.id == run_id]:
        del _last_users[place]


def warn_if_shared(run: RunInfo, tracker: str, tracker_id: str, fix: str) -> None:
    """Warn if this process has delivered another run to the same one on the tracker, as a sweep easily does."""
    other = _last_users.get((tracker, tracker_id))
    _last_users[tracker, tracker_id] = run
    if other is not None and other.id != run.id:
        warn(f"the runs {other.name!r} and {run.name!r} both go to {tracker_id} in {tracker}, and mix there: {fix}")
