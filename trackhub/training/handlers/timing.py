"""Measuring and limiting a run's time."""

import csv
import io
import os
from array import array
from collections import defaultdict
from collections.abc import Mapping
from time import monotonic, perf_counter
from typing import Any, Self

import numpy

from trackhub.device import DeferredCheck
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events, name_of

EVERY_ITERATION = Events.GET_BATCH_STARTED | Events.GET_BATCH_COMPLETED
EVERY_ITERATION |= Events.ITERATION_STARTED | Events.ITERATION_COMPLETED
ALWAYS_LISTED = ("STARTED", "EPOCH_STARTED", *map(name_of, EVERY_ITERATION), "EPOCH_COMPLETED", "COMPLETED")
COLUMNS = ("total", "mean", "std", "min/index", "max/index")


class Timer:
    """A stopwatch. With `average`, its value is the time for one `step`."""

    def __init__(self, average: bool = False) -> None:
        self._average = average
        self.reset()

    def attach(
        self,
        engine: Engine,
        start: Any = Events.STARTED,
        pause: Any = Events.COMPLETED,
        resume: Any = None,
        step: Any = None,
    ) -> Self:
        for event, handler in ((start, self.reset), (pause, self.pause), (resume, self.resume), (step, self.step)):
            if event is not None:
                engine.add_event_handler(event, handler)
        return self

    def reset(self, *args: Any) -> Self:
        self.total = self.step_count = 0.0
        self.running, self._since = True, perf_counter()
        return self

    def pause(self, *args: Any) -> None:
        self.total, self.running = self._seconds(), False

    def resume(self, *args: Any) -> None:
        if not self.running:
            self.running, self._since = True, perf_counter()

    def step(self, *args: Any) -> None:
        self.step_count += 1

    def value(self) -> float:
        return self._seconds() / (self.step_count if self._average and self.step_count else 1)

    def _seconds(self) -> float:
        return self.total + (perf_counter() - self._since if self.running else 0)


class TimeLimit:
    """A handler that ends the run `limit_sec` seconds after the handler was made, at one iteration on all ranks."""

    def __init__(self, limit_sec: int = 28800) -> None:
        if not isinstance(limit_sec, int):
            raise TypeError(f"limit_sec must be a whole number of seconds, not {limit_sec!r}")
        if limit_sec <= 0:
            raise ValueError(f"limit_sec must be above 0, not {limit_sec}")
        self.limit_sec = limit_sec
        self._start = monotonic()
        self._alarm = DeferredCheck(interval=2)
        self._last_iteration = 0

    def __call__(self, engine: Engine) -> None:
        iteration = engine.state.iteration
        reached = self._alarm.check(iteration, float(monotonic() - self._start > self.limit_sec))
        # Called rarely, it would hear the other ranks far too late, and can afford to wait for them.
        if reached is None and iteration - self._last_iteration > 1:
            reached = self._alarm.settle()
        self._last_iteration = iteration
        if reached is not None:
            engine.logger.info("The limit of %d seconds is reached", self.limit_sec)
            engine.terminate()


class BasicTimeProfiler:
    """Splits the host's time in a run into data loading, the step, and the handlers of each event."""

    def __init__(self) -> None:
        self._engine: Engine | None = None
        self._reset()

    def attach(self, engine: Engine) -> None:
        if not isinstance(engine, Engine):
            raise TypeError(f"the profiler needs a trackhub Engine, not {type(engine).__name__}")
        if self._engine is engine:
            return
        if self._engine is not None:
            raise ValueError("this profiler follows another engine already; make one for each")
        self._engine, fire = engine, engine._fire

        def timed_fire(slot: Any, *args: Any, **kwargs: Any) -> None:
            name = name_of(slot.event)
            began = self._before(name, engine)
            fire(slot, *args, **kwargs)
            self._after(name, began)

        # Only the dispatch itself brackets every handler and observer, whenever they were added.
        vars(engine)["_fire"] = timed_fire
        engine.add_event_observer(Events.STARTED | EVERY_ITERATION, _make_it_fire)

    def get_results(self) -> dict[str, dict[str, Any]]:
        """Seconds so far: for each part its `total`, `mean`, `std`, `min/index` and `max/index`."""
        names = dict.fromkeys([*ALWAYS_LISTED, *self._handlers])
        handlers: dict[str, Any] = {name: _summarize(self._handlers[name]) for name in names}
        total = sum(part["total"] for part in handlers.values())
        return {
            "processing_stats": _summarize(self._step),
            "dataflow_stats": _summarize(self._data),
            "event_handlers_stats": handlers | {"total_time": total},
            "event_handlers_names": {f"{name}_names": self._name_handlers(name) for name in names},
        }

    def write_results(self, output_path: str | os.PathLike[str]) -> None:
        """A CSV file with a row of seconds for each iteration."""
        with open(output_path, "w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["epoch", "iteration", "processing_stats", "dataflow_stats", "event_handlers"])
            for index, seconds in enumerate(zip(self._step, self._data_by_step, self._handlers_by_step, strict=False)):
                writer.writerow([self._epochs[index], self._iterations[index], *(f"{part:.6g}" for part in seconds)])

    @staticmethod
    def print_results(results: Mapping[str, Any]) -> str:
        """Print `get_results()` as a table, and return the text."""
        text = format_results(results)
        print(text)
        return text

    def _reset(self) -> None:
        self._step, self._data, self._data_by_step, self._handlers_by_step = (array("f") for _ in range(4))
        self._epochs, self._iterations = array("I"), array("Q")
        self._handlers: dict[str, array[float]] = defaultdict(lambda: array("f"))
        self._mark = perf_counter()
        self._fetch = self._in_handlers = 0.0

    def _before(self, name: str, engine: Engine) -> float:
        if name == "STARTED":
            self._reset()
        now = perf_counter()
        if name == "GET_BATCH_COMPLETED":
            self._fetch = now - self._mark
            self._data.append(self._fetch)
        elif name == "ITERATION_COMPLETED":
            self._step.append(now - self._mark)
            self._epochs.append(engine.state.epoch)
            self._iterations.append(engine.state.iteration)
        return now

    def _after(self, name: str, began: float) -> None:
        now = perf_counter()
        self._handlers[name].append(now - began)
        self._in_handlers += now - began
        # The handlers of an event inside a fetch or a step are not part of it.
        self._mark = now if name in ("GET_BATCH_STARTED", "ITERATION_STARTED") else self._mark + now - began
        if name == "ITERATION_COMPLETED":
            self._data_by_step.append(self._fetch)
            self._handlers_by_step.append(self._in_handlers)
            self._fetch = self._in_handlers = 0.0

    def _name_handlers(self, event: str) -> list[str]:
        if self._engine is None:
            return []
        slot = self._engine._slot(event)
        handlers = [entry.handler for entry in slot.handlers + slot.observers if entry.handler is not _make_it_fire]
        return [getattr(handler, "__qualname__", type(handler).__name__) for handler in handlers]


def format_results(results: Mapping[str, Any]) -> str:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    events = dict(results["event_handlers_stats"])
    rows = {"Data loading": results["dataflow_stats"], "Step": results["processing_stats"]}
    rows["Handlers"] = {"total": events.pop("total_time")}
    whole = sum(row["total"] for row in rows.values()) or 1
    rows |= {f"  {name}": row for name, row in events.items() if row["total"]}
    table = Table("", "share", *COLUMNS, title="Time on the host, in seconds")
    for label, row in rows.items():
        table.add_row(Text(label), f"{row['total'] / whole:.1%}", *(_cell(row.get(column)) for column in COLUMNS))
    text = io.StringIO()
    Console(file=text, width=120, force_jupyter=False, color_system=None).print(table)
    return text.getvalue()


def _cell(value: float | tuple[float, int] | None) -> str:
    return "" if value is None else f"{value[0]:.5f}/{value[1]}" if isinstance(value, tuple) else f"{value:.5f}"


def _summarize(times: "array[float]") -> dict[str, Any]:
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
    """The engine skips an event that has no handler."""
