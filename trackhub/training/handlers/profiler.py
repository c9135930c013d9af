"""Splitting a run's time into data loading, the step and the handlers."""

import csv
import io
from array import array
from collections import defaultdict
from collections.abc import Mapping
from time import perf_counter
from typing import Any

import numpy

from trackhub.engine.engine import Engine
from trackhub.engine.events import Events, name_of
from trackhub.support.files import explain_disk_errors
from trackhub.support.paths import StrPath, user_path

EVERY_ITERATION = (
    Events.GET_BATCH_STARTED | Events.GET_BATCH_COMPLETED | Events.ITERATION_STARTED | Events.ITERATION_COMPLETED
)
ALWAYS_LISTED = ("STARTED", "EPOCH_STARTED", *map(name_of, EVERY_ITERATION), "EPOCH_COMPLETED", "COMPLETED")
COLUMNS = ("total", "mean", "std", "min/index", "max/index")
TABLE_WIDTH = 120


class BasicTimeProfiler:
    """Splits the host's time in a run into data loading, the step, and the handlers of each event."""

    def __init__(self) -> None:
        self._engine: Engine | None = None
        self._clock = _EventClock()

    def attach(self, engine: Engine) -> None:
        """Time this engine's runs. Each run replaces the times of the one before."""
        if not isinstance(engine, Engine):
            raise TypeError(f"the profiler needs a trackhub Engine, not {type(engine).__name__}")
        if self._engine is engine:
            return
        if self._engine is not None:
            raise ValueError("this profiler follows another engine already; make one for each")
        self._engine = engine
        engine._add_dispatch_hook(self._clock)
        engine.add_event_observer(Events.STARTED | EVERY_ITERATION, _make_it_fire)

    def get_results(self) -> dict[str, dict[str, Any]]:
        """Return the seconds so far: for each part its `total`, `mean`, `std`, `min/index` and `max/index`."""
        times = self._clock.times
        events = dict.fromkeys([*ALWAYS_LISTED, *times.handlers])
        handlers: dict[str, Any] = {event: _statistics(times.handlers[event]) for event in events}
        total = sum(part["total"] for part in handlers.values())
        return {
            "processing_stats": _statistics(times.steps),
            "dataflow_stats": _statistics(times.fetches),
            "event_handlers_stats": handlers | {"total_time": total},
            "event_handlers_names": {f"{event}_names": self._name_handlers(event) for event in events},
        }

    def write_results(self, output_path: StrPath) -> None:
        """Write a CSV file with a row of seconds for each iteration."""
        path = user_path(output_path, "output_path")
        times = self._clock.times
        columns = (times.epochs, times.iterations, times.steps, times.fetch_by_step, times.handlers_by_step)
        with explain_disk_errors(path, "output_path"), path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["epoch", "iteration", "processing_stats", "dataflow_stats", "event_handlers"])
            for epoch, iteration, *seconds in zip(*columns, strict=False):
                writer.writerow([epoch, iteration, *(f"{part:.6g}" for part in seconds)])

    @staticmethod
    def print_results(results: Mapping[str, Any]) -> str:
        """Print `get_results()` as a table, and return the text."""
        text = format_results(results)
        print(text)
        return text

    def _name_handlers(self, event: str) -> list[str]:
        if self._engine is None:
            return []
        handlers = [each for each in self._engine._handlers_of(event).functions() if each is not _make_it_fire]
        return [getattr(handler, "__qualname__", type(handler).__name__) for handler in handlers]


class _Times:
    """The seconds measured in one run, in arrays, since there are several numbers for each iteration."""

    def __init__(self) -> None:
        self.fetches = array("f")
        self.handlers: dict[str, array[float]] = defaultdict(lambda: array("f"))
        # These have one entry for each completed iteration.
        self.epochs = array("I")
        self.iterations = array("Q")
        self.steps = array("f")
        self.fetch_by_step = array("f")
        self.handlers_by_step = array("f")


class _EventClock:
    """The dispatch hook that times each event's handlers, and the fetch or step between two events."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self.times = _Times()
        self._work_began = perf_counter()  # The fetch or step under way.
        self._events_began: list[float] = []  # A stack, since a handler may fire an event.
        self._fetch_seconds = 0.0  # In this iteration.
        self._handler_seconds = 0.0

    def before(self, engine: Engine, event: Any) -> None:
        name = name_of(event)
        if name == "STARTED":
            self._reset()
        now = perf_counter()
        self._events_began.append(now)
        if name == "GET_BATCH_COMPLETED":
            self._fetch_seconds = now - self._work_began
            self.times.fetches.append(self._fetch_seconds)
        elif name == "ITERATION_COMPLETED":
            self.times.steps.append(now - self._work_began)
            self.times.epochs.append(engine.state.epoch)
            self.times.iterations.append(engine.state.iteration)

    def after(self, engine: Engine, event: Any) -> None:
        if not self._events_began:  # A handler of this very event attached the profiler.
            return
        name = name_of(event)
        now = perf_counter()
        seconds = now - self._events_began.pop()
        self.times.handlers[name].append(seconds)
        self._handler_seconds += seconds
        if name in ("GET_BATCH_STARTED", "ITERATION_STARTED"):
            self._work_began = now
        else:  # The handlers of an event inside a fetch or a step are not part of it.
            self._work_began += seconds
        if name == "ITERATION_COMPLETED":
            self.times.fetch_by_step.append(self._fetch_seconds)
            self.times.handlers_by_step.append(self._handler_seconds)
            self._fetch_seconds = 0.0
            self._handler_seconds = 0.0


def format_results(results: Mapping[str, Any]) -> str:
    """Return a profiler's results as a table of plain text."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    events = dict(results["event_handlers_stats"])
    rows = {
        "Data loading": results["dataflow_stats"],
        "Step": results["processing_stats"],
        "Handlers": {"total": events.pop("total_time")},
    }
    whole = sum(row["total"] for row in rows.values()) or 1
    rows |= {f"  {name}": row for name, row in events.items() if row["total"]}
    table = Table("", "share", *COLUMNS, title="Time on the host, in seconds")
    for label, row in rows.items():
        table.add_row(Text(label), f"{row['total'] / whole:.1%}", *(_cell(row.get(column)) for column in COLUMNS))
    text = io.StringIO()
    Console(file=text, width=TABLE_WIDTH, force_jupyter=False, color_system=None).print(table)
    return text.getvalue()


def _cell(value: float | tuple[float, int] | None) -> str:
    if value is None:
        return ""
    if isinstance(value, tuple):
        seconds, index = value
        return f"{seconds:.5f}/{index}"
    return f"{value:.5f}"


def _statistics(times: "array[float]") -> dict[str, Any]:
    seconds = numpy.array(times, dtype=numpy.float64)
    if len(seconds) < 2:
        return {"total": float(seconds.sum())}
    return {
        "total": float(seconds.sum()),
        "min/index": (float(seconds.min()), int(seconds.argmin())),
        "max/index": (float(seconds.max()), int(seconds.argmax())),
        "mean": float(seconds.mean()),
        "std": float(seconds.std(ddof=1)),
    }


def _make_it_fire() -> None:
    """Do nothing. The engine skips an event that has no handler, and with it the dispatch hooks."""
