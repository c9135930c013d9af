"""The seeded position in the data, from which a run goes on exactly."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

import torch

from trackhub import distributed
from trackhub.engine import plan
from trackhub.engine.engine import Engine
from trackhub.engine.loop import SKIP_EPOCH_COMPLETED
from trackhub.engine.position import DataPosition, Run, load_results, results_of
from trackhub.engine.state import State
from trackhub.training.deterministic.kernels import use_deterministic_kernels
from trackhub.training.deterministic.passes import Pass, SeededPasses, samplers_of
from trackhub.training.deterministic.randomness import derive_seed, get_random_state, manual_seed, set_random_state

SEED_LIMIT = 2**62


@dataclass
class EpochProgress:
    """What a resume needs besides the iteration. Checkpoints store these fields by name, under "position"."""

    seeds: list[int] | None = None  # One per rank, since only one rank's state is saved.
    epochs_done: int = 0
    epoch_start: int = 0  # The iteration after which the next epoch to complete began.
    closing: bool = False  # That epoch's iterations are done, but EPOCH_COMPLETED has not fired.
    pass_start: int | None = None  # The iteration after which the pass under way began.
    sampler_epoch: int | None = None  # What `set_epoch` had said by then.
    loader_states: list[Any] | None = None  # One per rank, until the loader takes it.


class SeededPosition(DataPosition):
    """A position that seeds every pass, batch and step from its number, and knows where epochs and passes began."""

    def __init__(self) -> None:
        super().__init__()
        self._progress = EpochProgress()
        self._seed = 0  # This rank's.
        self._in_step = False
        self._stopped_at: tuple[int, int] | None = None  # The epoch and iteration at which the last run ended.
        self._has_only_counters = False  # Then where the pass began has to be worked out from the data's length.
        self._passes: SeededPasses | None = None
        self._used_iterator: object = None  # Data that is an iterator, and has moved on with this run.

    def seed_handlers(self, engine: Engine) -> None:
        """The first handler of an epoch's events: seeds the generators for the others."""
        manual_seed(derive_seed(self._seed, engine.last_event_name.name, engine.state.epoch))

    def enter_step(self) -> None:
        """The first handler of ITERATION_STARTED."""
        self._in_step = True

    def leave_step(self) -> None:
        """The first handler of ITERATION_COMPLETED."""
        self._in_step = False

    def is_finished(self, run: Run) -> bool:
        return not self._progress.closing and plan.is_finished(run.state)

    def save(self, run: Run) -> dict[str, Any]:
        state = run.state
        progress = self._current_progress(run)
        if progress.loader_states is None and _has_own_state(state.dataloader):
            progress.loader_states = distributed.gather_objects(state.dataloader.state_dict())
        saved = {
            "iteration": self._whole_steps(state),
            "rng_states": get_random_state(),
            "rng_rank": distributed.get_rank(),
            "position": asdict(progress),
        }
        if progress.closing or state.epoch_length is None:  # The resumed run may complete an epoch before a step.
            saved.update(results_of(state))
        return saved

    def load(self, run: Run, state_dict: Mapping[str, Any]) -> None:
        super().load(run, state_dict)
        state = run.state
        self._in_step = False
        self._stopped_at = None
        self._used_iterator = None
        self._has_only_counters = "position" not in state_dict
        if "position" in state_dict:
            self._progress = EpochProgress(**state_dict["position"])
            state.epoch = self._progress.epochs_done
            if "output" in state_dict:
                load_results(state, state_dict)
        else:
            self._progress = _progress_from_counters(state, seeds=None)
        if state_dict.get("rng_states") and state_dict.get("rng_rank", 0) == distributed.get_rank():
            set_random_state(state_dict["rng_states"])

    def change_data(self) -> None:
        super().change_data()
        # A resume inside an epoch repeats the call that set that epoch's data, and the saved pass is over that data.
        may_be_repeated = self._is_restored if self._resume_at is None else self._resume_at != 0
        if not may_be_repeated:
            self._progress.pass_start = None

    def prepare_run(self, run: Run, data: Iterable[Any] | None, is_interrupted: bool) -> None:
        if self._stopped_at == (run.state.epoch, run.state.iteration):
            self._go_back_to_last_whole_step(run, data)
        if not is_interrupted:
            self._in_step = False
            self._stopped_at = None
            self.stopped_inside_epoch = False

    def start_over(self, run: Run) -> None:
        super().start_over(run)
        self._progress = EpochProgress()
        self._in_step = False

    def begin_epochs(self, run: Run) -> bool:
        state = run.state
        were_counters_set_by_hand = state.epoch != self._progress.epochs_done
        if were_counters_set_by_hand:
            self._progress = _progress_from_counters(state, self._progress.seeds)
            self._has_only_counters = True
        seeds = self._progress.seeds or distributed.gather_objects(int(torch.randint(SEED_LIMIT, ())))
        self._progress.seeds = seeds
        # A run resumed on more ranks than it had still gives each new rank numbers of its own.
        rounds, index = divmod(distributed.get_rank(), len(seeds))
        self._seed = state.seed = seeds[index] + rounds
        use_deterministic_kernels()
        return self._progress.closing

    def resume_epoch(self, run: Run) -> int:
        self._resume_at = run.state.iteration - self._progress.epoch_start
        self._is_restored = False
        return self._resume_at

    def begin_pass(self, run: Run) -> Iterator[Any]:
        state = run.state
        progress = self._progress
        is_resuming = self._resume_at is not None
        self._resume_at = None
        if not is_resuming or progress.pass_start is None:
            progress.pass_start = state.iteration
            progress.sampler_epoch = None
        if self._has_only_counters and is_resuming and state.dataloader is not None:
            length = plan.length_of(state.dataloader)
            if length:
                progress.pass_start = state.iteration - state.iteration % length
        self._has_only_counters = False
        current = Pass(self._seed, progress.pass_start, skip=state.iteration - progress.pass_start)
        batches = repeat(None) if state.dataloader is None else self._enter_pass(state, current)
        return chain(map(partial(self._seed_step, state), batches), self._end_pass())

    def complete_epoch(self, run: Run) -> None:
        progress = self._progress
        progress.epochs_done = run.state.epoch
        progress.epoch_start = run.state.iteration
        progress.closing = False
        self._in_step = False
        if run.should_terminate_single_epoch:
            progress.pass_start = None

    def end_run(self, run: Run) -> None:
        super().end_run(run)
        self._stopped_at = run.state.epoch, run.state.iteration
        self._passes = None

    def _whole_steps(self, state: State) -> int:
        # A step that has set its output has made its update, even if it is still firing events of its own.
        is_unfinished = self._in_step and state.output is None
        return state.iteration - 1 if is_unfinished else state.iteration

    def _current_progress(self, run: Run) -> EpochProgress:
        """Return a copy of the progress as it will be once a request to end the epoch has been carried out."""
        progress = replace(self._progress)
        done = self._whole_steps(run.state) - progress.epoch_start
        request = run.should_terminate_single_epoch
        if request:
            progress.pass_start = None
        if done and request == SKIP_EPOCH_COMPLETED:
            progress.epochs_done += 1
            progress.epoch_start += done
        elif done > 0 and (request or done == run.state.epoch_length):
            progress.closing = True
        return progress

    def _go_back_to_last_whole_step(self, run: Run, data: Iterable[Any] | None) -> None:
        """Make the run go on inside its epoch, as if from a checkpoint, however the last `run` ended."""
        state = run.state
        progress = self._progress = self._current_progress(run)
        state.epoch = progress.epochs_done
        state.iteration = self._whole_steps(state)
        is_same_loader = data is state.dataloader
        if is_same_loader and _has_own_state(data) and progress.loader_states is None:
            progress.loader_states = [state.dataloader.state_dict()]
        self._is_restored = True

    def _enter_pass(self, state: State, current: Pass) -> Iterator[Any]:
        """Return the batches of a pass that are still to come."""
        data = state.dataloader
        if _has_own_state(data):
            loader_states = self._progress.loader_states
            if loader_states:
                data.load_state_dict(loader_states[distributed.get_rank() % len(loader_states)])
            self._progress.loader_states = None
            is_in_place = bool(loader_states) or not current.skip
        else:
            is_in_place = data is self._used_iterator
        if is_in_place:
            return Pass(self._seed, state.iteration, skip=0).draw(data)
        if current.skip and current.skip == plan.length_of(data):
            return iter(())
        self._used_iterator = data if isinstance(data, Iterator) else None
        if self._passes is None or self._passes.data is not data:
            self._passes = SeededPasses(data)
        return self._batches_in_first_order(self._passes, current)

    def _batches_in_first_order(self, passes: SeededPasses, current: Pass) -> Iterator[Any]:
        """Draw a pass in the order of the epoch that it began in, even if it has gone on into a later one."""
        samplers = [each for each in samplers_of(passes.data) if hasattr(each, "set_epoch") and hasattr(each, "epoch")]
        if not samplers:
            return passes.batches(current)
        sampler = samplers[0]
        epoch_now = sampler.epoch
        if self._progress.sampler_epoch is None:
            self._progress.sampler_epoch = epoch_now
        sampler.set_epoch(self._progress.sampler_epoch)
        batches = passes.batches(current)
        first = list(islice(batches, 1))  # Samplers read their epoch when the first batch is drawn.
        sampler.set_epoch(epoch_now)
        return chain(first, batches)

    def _end_pass(self) -> Iterator[Any]:
        """Yield nothing, and note that the pass is over when the engine asks for the batch after its last."""
        self._progress.pass_start = None
        yield from ()

    def _seed_step(self, state: State, batch: Any) -> Any:
        manual_seed(derive_seed(self._seed, "step", state.iteration))
        return batch


def _progress_from_counters(state: State, seeds: list[int] | None) -> EpochProgress:
    epoch_start = state.iteration - plan.done_in_next_epoch(state)
    return EpochProgress(seeds, epochs_done=state.epoch, epoch_start=epoch_start, pass_start=epoch_start)


def _has_own_state(data: Any) -> bool:
    return hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
