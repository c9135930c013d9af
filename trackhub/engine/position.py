"""Where a run stands in its data, and how it gets back there after a resume."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, repeat
from logging import Logger
from typing import Any, Protocol

from trackhub.engine import plan
from trackhub.engine.state import State
from trackhub.support.trees import portable_part


class Run(Protocol):
    """What a position reads of its engine. It is passed to each call, so that the two form no reference cycle."""

    state: State
    logger: Logger
    should_terminate_single_epoch: bool | str


class DataPosition:
    """The plain position: the counters in `State`, and the iterator of the pass under way.

    A *pass* is one `iter(data)`; with `epoch_length` it may be longer or shorter than an epoch. A resume reads past
    the batches that were seen. `DeterministicEngine` has a seeded subclass.

    For each run the engine calls `prepare_run`, then `start_over` or `continue_run`, fires STARTED, and calls
    `begin_epochs` and `resume_epoch`. It calls `begin_pass` and `complete_epoch` as it goes, and `end_run` last.
    """

    def __init__(self) -> None:
        self.batches: Iterator[Any] | None = None  # None: the next batch begins a pass.
        self.data_was_set = False  # By `Engine.set_data`, which wins over the data given to `run`.
        self.stopped_inside_epoch = False  # By max_iters, so `state.epoch` counts an epoch that is not complete.
        self._is_restored = False  # From a load until the epochs begin.
        self._resume_at: int | None = None  # From then until the first batch: the iterations done in its epoch.
        self._epoch_start: int | None = None  # The iteration after which the epoch under way began.
        self._loaded_closing_at: int | None = None  # The iteration of a loaded state that `is_closing`.

    def is_finished(self, run: Run) -> bool:
        """Return whether the run has reached its limit."""
        return self._loaded_closing_at != run.state.iteration and plan.is_finished(run.state)

    def is_closing(self, run: Run) -> bool:
        """Return whether an epoch has all its iterations, and still lacks EPOCH_COMPLETED."""
        state = run.state
        if self._loaded_closing_at == state.iteration:
            return True
        if self._epoch_start is None or run.should_terminate_single_epoch:
            return False
        return state.iteration - self._epoch_start == state.epoch_length

    def save(self, run: Run) -> dict[str, Any]:
        """Return what the engine's state dict needs besides the counters, or in their place."""
        if not self.is_closing(run):
            return {}
        return {"closing": {"iteration": run.state.iteration, **results_of(run.state)}}

    def load(self, run: Run, state_dict: Mapping[str, Any]) -> None:
        """Take the position from an engine's state dict. The counters have been set already."""
        self._is_restored = True
        self.stopped_inside_epoch = False
        self._epoch_start = self._loaded_closing_at = None
        closing = state_dict.get("closing", {})
        if closing.get("iteration") == run.state.iteration:
            self._loaded_closing_at = run.state.iteration
            load_results(run.state, closing)

    def change_data(self) -> None:
        """Make the next batch begin a pass over the new data."""
        self.batches = None
        self.data_was_set = True

    def prepare_run(self, run: Run, data: Iterable[Any] | None, is_interrupted: bool) -> None:
        """Adjust the counters before the engine decides whether to start over or go on."""

    def start_over(self, run: Run) -> None:
        """Go back to iteration 0."""
        run.state.iteration = 0
        run.state.epoch = 0
        self._epoch_start = self._loaded_closing_at = None
        self._is_restored = False
        self.stopped_inside_epoch = False

    def continue_run(self, run: Run) -> None:
        """Get ready to go on from the counters."""
        if self.stopped_inside_epoch:
            run.state.epoch -= 1
        self.stopped_inside_epoch = False

    def begin_epochs(self, run: Run) -> bool:
        """Called after STARTED. Returns whether the epoch after `state.epoch` is to be completed first."""
        is_closing = self._loaded_closing_at == run.state.iteration
        self._loaded_closing_at = None
        if is_closing:
            run.state.epoch -= 1
        return is_closing

    def resume_epoch(self, run: Run) -> int:
        """Get ready to feed the run's first batch, and return how many iterations of its epoch are done already."""
        done = plan.done_in_next_epoch(run.state)
        self._epoch_start = run.state.iteration - done
        self._resume_at = done if done or self._is_restored else None
        self._is_restored = False
        return done

    def begin_pass(self, run: Run) -> Iterator[Any]:
        """Return the batches of a pass over `state.dataloader`, without those that a resumed run has seen."""
        data: Iterable[Any] | None = run.state.dataloader
        done = self._resume_at
        self._resume_at = None
        if data is None:
            return repeat(None)
        # An iterator, and a loader with a state of its own, know their position better than the engine does.
        if done is None or isinstance(data, Iterator) or hasattr(data, "load_state_dict"):
            return iter(data)
        length = plan.length_of(data)
        seen = run.state.iteration % length if length and not self.data_was_set else done
        run.logger.info("Reading past %d batches to resume at iteration %d", seen, run.state.iteration)
        return islice(data, seen, None)

    def complete_epoch(self, run: Run) -> None:
        """Called just before EPOCH_COMPLETED."""
        self._epoch_start = run.state.iteration

    def end_run(self, run: Run) -> None:
        """Let go of the iterator, which also ends a loader's workers."""
        self.batches = None
        self.data_was_set = False


def results_of(state: State) -> dict[str, Any]:
    """Return what the handlers of EPOCH_COMPLETED read, for a resumed run that fires it before any step."""
    return {"output": portable_part(state.output), "metrics": portable_part(state.metrics)}


def load_results(state: State, saved: Mapping[str, Any]) -> None:
    """Put back what `results_of` returned."""
    state.output = saved["output"]
    state.metrics.update(saved["metrics"])
