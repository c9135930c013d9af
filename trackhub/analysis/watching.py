"""Following runs, and noticing the events that a person should hear of."""

import re
import time
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from trackhub.analysis.runs import shown_name
from trackhub.analysis.scanning import Scanner
from trackhub.analysis.selection import between_commas
from trackhub.journal.folder import RunFolder
from trackhub.journal.moving import runs_set_aside
from trackhub.runs.overview import Attempt, Overview
from trackhub.runs.overview_reader import OverviewReader, read_overview
from trackhub.support.keys import diverged_keys, is_system_key
from trackhub.support.paths import StrPath
from trackhub.support.suggestions import hint
from trackhub.support.urls import named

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
    """What is known of one run. `problem` says why it could not be read the last time.

    All runs share `reported`, so that one which is set aside or brought back repeats no event.
    """

    def __init__(self, folder: RunFolder, reported: set[Hashable], *, is_new: bool) -> None:
        self.folder = folder
        self.name = folder.path.name
        self.status = "unreadable"
        self.problem = ""
        self.overview = Overview()
        self.revision = 0
        """Rises with each reading."""
        self._reader = OverviewReader(folder)
        self._samples: deque[tuple[float, int]] = deque(maxlen=PACE_SAMPLES)
        self._reported = reported
        self._is_new = is_new
        self.active_at: float | None = None
        """When it last logged, by `time.monotonic`."""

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
        return None if self.active_at is None else max(time.monotonic() - self.active_at, 0)

    def read(self, patience: float) -> list[Event]:
        """Take in what is new, and return the events that have not been returned before."""
        self.revision += 1
        try:
            before, self.overview = self.overview, self._reader.read()
        except (ValueError, OSError) as error:
            self.status, self.problem = "unreadable", str(error)
            return []
        run = self.overview
        self.name, self.status, self.problem = shown_name(run), run.status, ""
        if (before.id, before.resumes) != (run.id, run.resumes):
            self._samples.clear()  # The pause before a resume is no part of the pace.
        self._note_pace()
        self._note_activity(before)
        events = list(self._events_of(run))
        if before.id and before.id != run.id:
            events = [*self._events_of_runs_set_aside(before.id), *events]
        return [*events, *self.stall(patience)]

    def _note_activity(self, before: Overview) -> None:
        """Go by this machine's clock and the journal's growth: the job's clock may be wrong."""
        if self.active_at is None:
            written = max(self._times_of_writing(), default=None)
            self.active_at = written and time.monotonic() - (time.time() - written)
        elif _activity(before) != _activity(self.overview):
            self.active_at = time.monotonic()

    def _times_of_writing(self) -> Iterator[float]:
        """Yield when the owner and each guest last logged, by the clock of the file system."""
        run = self.overview
        active = max(run.training.point_time or run.training.start_time or 0, run.branched)
        if active and self.folder.mirror is not None:  # A copy's files have only the times of fetching.
            yield active
        elif active:
            only_readings = (run.attempts[-1].last_time or active) - active
            yield self._reader.folder.files[-1].modified / 1e9 - only_readings
        for log in run.guests:
            with suppress(OSError):
                yield (run.path / log).lstat().st_mtime

    def _note_pace(self) -> None:
        run = self.overview
        leading = next((curve for curve in run.logged.values() if curve.last.step == run.step), None)
        if leading is None or leading.is_inherited or run.training.point_time is None:
            return
        has_begun_it = leading.attempt == run.training.number and run.parent is None
        if has_begun_it and not self._samples:  # Then one reading is enough for a pace.
            self._samples.append((leading.first_time, leading.first_step))
        if not self._samples or leading.last.step > self._samples[-1][1]:
            self._samples.append((leading.last_time, leading.last.step))

    def _events_of_runs_set_aside(self, run_id: str) -> Iterator[Event]:
        """Yield the events of the run that the folder held at the last reading, and of those that it held since."""
        is_reached = False
        for aside in reversed(runs_set_aside(self.folder)):
            with suppress(ValueError, OSError):
                is_reached = is_reached or aside.read_manifest().id == run_id
                if is_reached:
                    yield from self._events_of(read_overview(aside))

    def _events_of(self, run: Overview) -> Iterator[Event]:
        """Yield the events of each attempt that trains. At the first look, only the latest one's are news."""
        trainings = [attempt for attempt in run.attempts if attempt.trains] or [run.training]
        for attempt in trainings:
            events = [*self._broken_values(run, attempt), *self._ending(run, attempt)]
            if attempt is trainings[-1] or self.revision > 1 or self._is_new:
                yield from events

    def _broken_values(self, run: Overview, attempt: Attempt) -> Iterator[Event]:
        """A NaN in another curve is reported too, but does not keep a later one in the loss from being reported."""
        values = {key: point.value for key, point in attempt.not_finite.items()}
        diverged = diverged_keys(dict.fromkeys(run.keys_ever_logged, 1.0) | values) if values else []
        losses = {key: attempt.not_finite[key] for key in diverged}
        points = losses or {key: point for key, point in attempt.nans.items() if not is_system_key(key)}
        if points:
            key = min(points, key=lambda key: points[key].step)
            event = _event(run, "nan", f"logged {points[key].value} for {key}", points[key].step)
            yield from self._once(run, attempt, "diverged" if losses else "nan", event)

    def stall(self, patience: float) -> Iterator[Event]:
        """Yield an event if the run is live and has been silent for too long, once for each silence."""
        run, silence = self.overview, self.silence or 0
        if self.status == "running" and silence > patience:
            event = _event(run, "stalled", f"has logged no point for {duration_text(silence)}", run.step)
            yield from self._once(run, run.training, ("stalled", self.active_at), event)

    def _ending(self, run: Overview, attempt: Attempt) -> Iterator[Event]:
        is_latest = attempt.number == run.training.number
        status, step = (run.status, run.step) if is_latest else (run.status_of(attempt), attempt.step)
        if status != "running":
            error = attempt.failure
            cause = f": {error.type}: {error.message}" if error else ""
            event = _event(run, status, "was killed" if status == "killed" else status, step, cause)
            yield from self._once(run, attempt, status, event)

    def _once(self, run: Overview, attempt: Attempt, subject: Hashable, event: Event) -> Iterator[Event]:
        """Yield an event, unless the attempt has had one on this subject."""
        subject = run.id, attempt.number, attempt.id, subject
        if subject not in self._reported:
            self._reported.add(subject)
            yield event


def _event(run: Overview, kind: str, words: str, step: int | None, cause: str = "") -> Event:
    name, place = shown_name(run), "" if step is None else f" at step {step:,}"
    return Event(kind, name, named(run.folder), step, f"{name} {words}{place}{cause}")


def _activity(run: Overview) -> object:
    """Return what changes when a run logs anything but a reading of the machine."""
    points = sum(curve.points for key, curve in run.logged.items() if not is_system_key(key))
    return run.id, run.training.number, points, run.media


class Watch:
    """The runs below some paths. One that had ended before the first look gives events only if a path is it."""

    def __init__(self, paths: Sequence[StrPath], triggers: Triggers) -> None:
        self._scanner = Scanner(paths)
        self._triggers = triggers
        self._has_looked = False
        self._reported: set[Hashable] = set()
        self.runs: dict[Path, WatchedRun] = {}

    @property
    def is_over(self) -> bool:
        """Whether every path is itself a run, and all have ended. Another folder may yet get new runs."""
        if not all(root in self.runs for root in self._scanner.roots):
            return False
        return not any(run.status == "unreadable" or run.overview.is_live for run in self.runs.values())

    def look(self) -> list[Event]:
        """Bring `runs` up to date, and return the new events."""
        events = self._look()
        if self.is_over:  # No later look would come to the quiet runs.
            self._scanner.look_closely()
            events += self._look()
        return [event for event in events if event.event in self._triggers.events]

    def _look(self) -> list[Event]:
        known, self.runs = self.runs, {}
        roots = set(self._scanner.roots)
        events = []
        for path, (folder, has_changed) in self._scanner.scan().items():
            run = known.pop(path, None) or WatchedRun(folder, self._reported, is_new=self._has_looked)
            self.runs[path] = run
            if has_changed or run.status in ("running", "unreadable"):
                news = run.read(self._triggers.patience)
                if self._has_looked or run.status == "running" or path in roots:
                    events += news
        for path, run in known.items():
            if run.status == "running":  # Its mount may come back, and then its end must still be reported.
                self.runs[path] = run
                events += run.stall(self._triggers.patience)
        self._has_looked = True
        return events


def duration_text(seconds: float) -> str:
    """Return a duration in its largest unit of which it has two."""
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{seconds:.0f} s"
