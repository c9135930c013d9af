"""Following runs, and noticing the events that a person should hear of."""

import math
import re
import time
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from trackhub.analysis.scanning import Scanner
from trackhub.analysis.selection import between_commas
from trackhub.journal.folder import RunFolder
from trackhub.journal.labels import read_labels
from trackhub.journal.reader import read_status
from trackhub.journal.tail import Tail
from trackhub.support.keys import diverged_keys, is_system_key
from trackhub.support.paths import StrPath
from trackhub.support.suggestions import hint

EVENTS = ("nan", "failed", "killed", "finished", "stalled")
DEFAULT_EVENTS = "nan,failed,killed,finished,stalled=10m"
PACE_SAMPLES = 20
_DURATION = re.compile(r"(\d+\.?\d*|\.\d+)\s*(s|sec|seconds?|m|min|minutes?|h|hours?|d|days?)")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class Triggers(NamedTuple):
    """The events to report, and after how many seconds without a point a live run has stalled."""

    events: frozenset[str]
    patience: float = 600.0

    @classmethod
    def parse(cls, texts: Sequence[str]) -> Self:
        """Read words such as `nan,failed,stalled=10m`."""
        triggers = cls(frozenset())
        for word in between_commas(texts):
            event, has_value, value = (part.strip() for part in word.lower().partition("="))
            if event not in EVENTS:
                raise ValueError(f"--on has no event {event!r}{hint(event, EVENTS)}")
            triggers = triggers._replace(events=triggers.events | {event})
            if has_value:
                found = _DURATION.fullmatch(value)
                if event != "stalled" or not found or not float(found[1]):
                    raise ValueError(f"--on cannot take {word!r}: only stalled has a time, such as 90s, 10m or 2h")
                triggers = triggers._replace(patience=float(found[1]) * _SECONDS[found[2][0]])
        if not triggers.events:
            raise ValueError(f"--on names no event: choose among {', '.join(EVENTS)}")
        return triggers


class Event(NamedTuple):
    """Something that happened to a run. `message` is a whole sentence."""

    event: str
    run: str
    path: str
    step: int | None
    message: str


class WatchedRun:
    """What is known of one run from the end of its journal. `problem` says why it could not be read the last time."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.name = folder.path.name
        self.status = "unreadable"
        self.problem = ""
        self.tail: Tail | None = None
        self.revision = 0
        """Rises with each reading."""
        self._id = ""
        self._began = 0.0
        self._samples: deque[tuple[float, int]] = deque(maxlen=PACE_SAMPLES)
        self._reported: set[Hashable] = set()

    @property
    def pace(self) -> float | None:
        """Steps per second, lately."""
        if self.status != "running" or len(self._samples) < 2:
            return None
        (first_time, first_step), (last_time, last_step) = self._samples[0], self._samples[-1]
        return (last_step - first_step) / (last_time - first_time) if last_time > first_time else None

    @property
    def silence(self) -> float | None:
        """The seconds since the last point, or since the attempt began if it has none."""
        active_time = self.tail and self.tail.active_time
        return max(time.time() - active_time, 0) if active_time else None

    def read(self, patience: float) -> list[Event]:
        """Take in what is new, and return the events that have not been returned before."""
        self.revision += 1
        try:
            manifest = self.folder.read_manifest()
            self.name = read_labels(self.folder, manifest).name
            status, _ = read_status(self.folder)  # Before the tail, which then has all that led to it.
            if self.tail is None or manifest.id != self._id:
                self.tail, self._id, self._reported = Tail(self.folder), manifest.id, set()
            else:
                self.tail.read_on()
        except (ValueError, OSError) as error:
            self.status, self.problem = "unreadable", str(error)
            return []
        self.status, self.problem = status, ""
        self._note_pace(self.tail)
        events = [*self._broken_values(self.tail), *self.stall(patience), *self._ending(self.tail)]
        self.tail.new = []
        return events

    def _note_pace(self, tail: Tail) -> None:
        if tail.began != self._began:  # The pause before a resume is no part of the pace.
            self._began = tail.began
            self._samples.clear()
        leading = next((key for key, record in tail.latest.items() if record.step == tail.step), None)
        points = [record for record in tail.new if leading in record.values]
        sampled = points[-1:]
        if not self._samples:  # With the first point too, one reading is enough for a pace.
            sampled = points[:1] + sampled
        for record in sampled:
            if self._samples and record.step < self._samples[-1][1]:
                self._samples.clear()
            self._samples.append((record.time, record.step))

    def _broken_values(self, tail: Tail) -> Iterator[Event]:
        """A NaN in another curve is reported too, but does not keep a later one in the loss from being reported."""
        attempt, healthy = tail.position.segment, dict.fromkeys(tail.latest, 0.0)
        for record in tail.new:
            if ("diverged", attempt) in self._reported:
                return
            if all(map(math.isfinite, record.values.values())):
                continue
            losses = diverged_keys(healthy | record.values)
            others = [key for key, value in record.values.items() if math.isnan(value) and not is_system_key(key)]
            broken = losses or others
            if broken:
                subject = "diverged" if losses else "nan"
                words = f"logged {record.values[broken[0]]} for {broken[0]}"
                yield from self._once((subject, attempt), "nan", words, record.step)

    def stall(self, patience: float) -> Iterator[Event]:
        """Yield an event if the run is live and has been silent for too long, once for each silence."""
        silence = self.silence or 0
        if self.tail and self.status == "running" and silence > patience:
            words = f"has logged no point for {duration_text(silence)}"
            yield from self._once(("stalled", self.tail.active_time), "stalled", words, self.tail.step)

    def _ending(self, tail: Tail) -> Iterator[Event]:
        if self.status == "running":
            return
        words = "was killed" if self.status == "killed" else self.status
        cause = f": {tail.failure.type}: {tail.failure.message}" if tail.failure else ""
        yield from self._once((self.status, tail.position.segment), self.status, words, tail.step, cause)

    def _once(self, subject: Hashable, event: str, words: str, step: int | None, cause: str = "") -> Iterator[Event]:
        if subject not in self._reported:
            self._reported.add(subject)
            place = "" if step is None else f" at step {step:,}"
            yield Event(event, self.name, str(self.folder.path), step, f"{self.name} {words}{place}{cause}")


class Watch:
    """The runs below some paths. One that had ended before the first look gives events only if a path is it."""

    def __init__(self, paths: Sequence[StrPath], triggers: Triggers) -> None:
        self._scanner = Scanner(paths)
        self._triggers = triggers
        self._has_looked = False
        self.runs: dict[Path, WatchedRun] = {}

    @property
    def is_over(self) -> bool:
        """Whether every path is itself a run, and all have ended. Another folder may yet get new runs."""
        has_ended = all(run.status not in ("running", "unreadable") for run in self.runs.values())
        return has_ended and all(root in self.runs for root in self._scanner.roots)

    def look(self) -> list[Event]:
        """Bring `runs` up to date, and return the new events."""
        found = self._scanner.scan()
        # A live run that is not found is kept: its mount may come back, and then its end must still be reported.
        missing = {path: run for path, run in self.runs.items() if path not in found and run.status == "running"}
        self.runs = {path: self.runs.get(path) or WatchedRun(folder) for path, (folder, _) in found.items()}
        events = []
        for path, run in self.runs.items():
            _, has_changed = found[path]
            if has_changed or run.status in ("running", "unreadable"):
                news = run.read(self._triggers.patience)
                if self._has_looked or run.status == "running" or path in self._scanner.roots:
                    events += news
        for run in missing.values():
            events += run.stall(self._triggers.patience)
        self.runs |= missing
        self._has_looked = True
        return [event for event in events if event.event in self._triggers.events]


def duration_text(seconds: float) -> str:
    """Return a duration in its largest unit of which it has two."""
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{seconds:.0f} s"
