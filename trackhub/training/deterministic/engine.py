"""An engine whose resumed runs are bit-equal to unbroken ones.

Restoring the random state is not enough for that: it misses loader workers, and whatever handlers drew after the
checkpoint was written. So each batch, step and epoch gets a seed of its own, made from the run's seed and its number.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice, repeat
from time import perf_counter
from typing import Any

import torch

from trackhub import distributed
from trackhub.checkpoints.stateful import portable_part
from trackhub.engine import plan
from trackhub.engine.engine import Engine, Stretch
from trackhub.engine.events import Events
from trackhub.training.deterministic.randomness import derive_seed, get_random_state, manual_seed, set_random_state
from trackhub.training.deterministic.replay import Pass, Replay, samplers_of


@dataclass
class _Position:
    """What a resume needs besides the iteration. The fields are stored in checkpoints."""

    seeds: list[int] | None = None  # One per rank, since only one rank's state is saved.
    epochs_done: int = 0
    epoch_start: int = 0  # The iteration after which the next epoch to complete began.
    closing: bool = False  # That epoch's iterations are done, but EPOCH_COMPLETED has not fired.
    pass_start: int | None = None  # The iteration after which the pass under way began.
    sampler_epoch: int | None = None  # What `set_epoch` had said by then.
    loader_states: list[Any] | None = None  # One per rank, until the loader takes it.


def _from_every_rank(value: Any) -> list[Any]:
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return [value]
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def _has_own_state(data: Any) -> bool:
    return hasattr(data, "state_dict") and hasattr(data, "load_state_dict")


class DeterministicEngine(Engine):
    """An `Engine` that resumes exactly: put it in a checkpoint's `to_save`, beside the model and the optimizer.

    It draws its seed from torch when a run starts, and seeds the global generators before each batch and step. With
    several ranks, all of them must run it.
    """

    def __init__(self, process_function: Callable[[Engine, Any], Any]) -> None:
        super().__init__(process_function)
        self._position = _Position()
        self._seed = 0
        self.resumes_exactly = True
        self._in_step = False
        self._stopped_at: tuple[int, int] | None = None
        self._replay: Replay | None = None
        self._used_iterator: object = None
        self.add_event_handler(Events.EPOCH_STARTED | Events.EPOCH_COMPLETED, DeterministicEngine._seed_handlers)
        self.add_event_handler(Events.ITERATION_STARTED, DeterministicEngine._mark_step, True)
        self.add_event_handler(Events.ITERATION_COMPLETED, DeterministicEngine._mark_step, False)

    def state_dict(self) -> OrderedDict[str, Any]:
        """The position after the last whole step. If the loader has a `state_dict`, every rank must call this."""
        saved, position, data = super().state_dict(), self._current_position(), self.state.dataloader
        saved["iteration"] = self._whole_steps()
        if position.loader_states is None and _has_own_state(data):
            position.loader_states = _from_every_rank(data.state_dict())
        saved.update(rng_states=get_random_state(), rng_rank=distributed.get_rank(), position=asdict(position))
        if position.closing or self.state.epoch_length is None:  # The resumed run may complete an epoch before a step.
            saved.update(output=portable_part(self.state.output), metrics=portable_part(self.state.metrics))
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._in_step, self._stopped_at, self._used_iterator = False, None, None
        if "position" in state_dict:
            self._position = _Position(**state_dict["position"])
            self.state.epoch = self._position.epochs_done
        else:
            self._position = self._guess_position(seeds=None)
        if "position" in state_dict and "output" in state_dict:
            self.state.output = state_dict["output"]
            self.state.metrics.update(state_dict["metrics"])
        if state_dict.get("rng_states") and state_dict.get("rng_rank", 0) == distributed.get_rank():
            set_random_state(state_dict["rng_states"])

    def set_data(self, data: Iterable[Any]) -> None:
        super().set_data(data)
        # A resume inside an epoch repeats the call that set that epoch's data; the position holds for it.
        if self._resume_at == 0 or (self._resume_at is None and not self._restored):
            self._position.pass_start = None

    def _whole_steps(self) -> int:
        # A step that has set its output has made its update, even if it is still firing events of its own.
        return self.state.iteration - (self._in_step and self.state.output is None)

    def _current_position(self) -> _Position:
        position = replace(self._position)
        done = self._whole_steps() - position.epoch_start
        if self.should_terminate_single_epoch:
            position.pass_start = None
        if done and self.should_terminate_single_epoch == "skip_epoch_completed":
            return replace(position, epochs_done=position.epochs_done + 1, epoch_start=position.epoch_start + done)
        position.closing |= done > 0 and (done == self.state.epoch_length or bool(self.should_terminate_single_epoch))
        return position

    def _guess_position(self, seeds: list[int] | None) -> _Position:
        """The position of a run that is known only by its counters."""
        state = self.state
        epoch_start = state.iteration - plan.done_in_next_epoch(state)
        return _Position(seeds, state.epoch, epoch_start, pass_start=epoch_start)

    def _is_done(self) -> bool:
        return not self._position.closing and super()._is_done()

    def _prepare(
        self, data: Iterable[Any] | None, max_epochs: int | None, max_iters: int | None, epoch_length: int | None
    ) -> None:
        state = self.state
        if self._stopped_at == (state.epoch, state.iteration):  # Go on inside the epoch, however the last run ended.
            self._position = self._current_position()
            state.epoch, state.iteration = self._position.epochs_done, self._whole_steps()
            loader = state.dataloader
            if _has_own_state(loader) and self._position.loader_states is None and data is loader:
                self._position.loader_states = [state.dataloader.state_dict()]
            self._restored = True
        if self._paused is None:
            self._in_step, self._cut_short, self._stopped_at = False, False, None
        super()._prepare(data, max_epochs, max_iters, epoch_length)

    def _start_over(self) -> None:
        super()._start_over()
        self._position, self._in_step = _Position(), False

    def _drop_run(self) -> None:
        super()._drop_run()
        self._stopped_at = self.state.epoch, self.state.iteration
        self._replay = None

    def _run_epochs(self) -> Stretch:
        state = self.state
        if state.epoch != self._position.epochs_done:  # The counters were set by hand.
            self._position = self._guess_position(self._position.seeds)
        seeds = self._position.seeds = self._position.seeds or _from_every_rank(int(torch.randint(2**62, ())))
        # A run resumed on more ranks than it had still gives each new rank numbers of its own.
        rounds, index = divmod(distributed.get_rank(), len(seeds))
        self._seed = state.seed = seeds[index] + rounds
        if torch.cuda.is_available():
            torch.backends.cudnn.benchmark = False
            if not torch.are_deterministic_algorithms_enabled():
                torch.use_deterministic_algorithms(True, warn_only=True)
        if self._position.closing:
            state.epoch += 1
            yield from self._complete_epoch(perf_counter())
        yield from super()._run_epochs()

    def _complete_epoch(self, started: float) -> Stretch:
        position = self._position
        position.epochs_done, position.epoch_start, position.closing = self.state.epoch, self.state.iteration, False
        self._in_step = False
        if self.should_terminate_single_epoch:
            position.pass_start = None
        yield from super()._complete_epoch(started)

    def _find_position(self) -> int:
        self._resume_at = self.state.iteration - self._position.epoch_start
        self._restored = False
        return self._resume_at

    def _begin_pass(self, data: Iterable[Any] | None) -> Iterator[Any]:
        position, resuming = self._position, self._resume_at is not None
        self._resume_at = None
        if not resuming or position.pass_start is None:
            position.pass_start, position.sampler_epoch = self.state.iteration, None
        current = Pass(self._seed, position.pass_start, self.state.iteration - position.pass_start)
        batches = repeat(None) if data is None else self._enter(data, current)
        return chain(map(self._seed_step, batches), self._end_pass())

    def _enter(self, data: Any, current: Pass) -> Iterator[Any]:
        position = self._position
        if _has_own_state(data):
            if states := position.loader_states:
                data.load_state_dict(states[distributed.get_rank() % len(states)])
            position.loader_states = None
            in_place = bool(states) or not current.skip
        else:
            in_place = data is self._used_iterator
        if in_place:
            return Pass(self._seed, self.state.iteration, skip=0).draw(data)
        if current.skip and current.skip == plan.length_of(data):
            return iter(())
        self._used_iterator = data if isinstance(data, Iterator) else None
        if self._replay is None or self._replay.data is not data:
            self._replay = Replay(data)
        return self._in_order_of_pass(self._replay, current)

    def _in_order_of_pass(self, replay: Replay, current: Pass) -> Iterator[Any]:
        """A pass that spans epochs keeps the order of the epoch that it began in."""
        position = self._position
        sampler = next((s for s in samplers_of(replay.data) if hasattr(s, "set_epoch") and hasattr(s, "epoch")), None)
        if sampler is None:
            return replay.batches(current)
        epoch_now = sampler.epoch
        if position.sampler_epoch is None:
            position.sampler_epoch = epoch_now
        sampler.set_epoch(position.sampler_epoch)
        batches = replay.batches(current)
        first = list(islice(batches, 1))  # Samplers read their epoch when the first batch is drawn.
        sampler.set_epoch(epoch_now)
        return chain(first, batches)

    def _end_pass(self) -> Iterator[Any]:
        self._position.pass_start = None
        yield from ()

    def _seed_step(self, batch: Any) -> Any:
        manual_seed(derive_seed(self._seed, "step", self.state.iteration))
        return batch

    def _seed_handlers(self) -> None:
        manual_seed(derive_seed(self._seed, self.last_event_name.name, self.state.epoch))

    def _mark_step(self, running: bool) -> None:
        self._in_step = running
