"""Which of a tracker's runs is ours, and what it is to be called and filed under."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from trackhub.backends.base import RunInfo
from trackhub.journal.records import Labels
from trackhub.support.notices import warn

_TEXT_LABELS = ("project", "group", "notes")
_last_users: dict[tuple[str, str], RunInfo] = {}
"""By tracker and the id of its run: the run that this process last delivered there."""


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


def warn_if_shared(run: RunInfo, tracker: str, tracker_id: str, fix: str) -> None:
    """Warn if this process has delivered another run to the same one on the tracker, as a sweep easily does."""
    other = _last_users.get((tracker, tracker_id))
    _last_users[tracker, tracker_id] = run
    if other is not None and other.id != run.id:
        warn(f"the runs {other.name!r} and {run.name!r} both go to {tracker_id} in {tracker}, and mix there: {fix}")
