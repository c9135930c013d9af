"""The handlers that nearly every training run wants, in one call."""

import math
import os
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trackhub.checkpoints.resume import TrainerCheckpoint
from trackhub.checkpoints.sigterm import SaveOnSignal, check_signals
from trackhub.distributed import one_rank_only
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events
from trackhub.support.arguments import refuse_text
from trackhub.support.notices import WarnOnce, warn
from trackhub.support.urls import local_path
from trackhub.training.deterministic.passes import samplers_of
from trackhub.training.handlers.gpu import GpuInfo, empty_cuda_cache
from trackhub.training.handlers.nan import TerminateOnNan
from trackhub.training.handlers.profiler import BasicTimeProfiler, format_results
from trackhub.training.handlers.progress import ProgressBar
from trackhub.training.metrics import RunningAverage
from trackhub.training.supervised.step import StepEvents, TrainingStep, training_step_of

MOST_SKIPS_IN_A_ROW = 100


def setup_common_training_handlers(
    trainer: Engine,
    train_sampler: Any = None,
    to_save: Mapping[str, Any] | None = None,
    save_every_iters: int = 1000,
    output_path: str | os.PathLike[str] | None = None,
    lr_scheduler: LRScheduler | Callable[..., Any] | None = None,
    with_gpu_stats: bool = False,
    output_names: Iterable[str] | None = None,
    with_pbars: bool = True,
    with_pbar_on_iters: bool = True,
    log_every_iters: int = 100,
    stop_on_nan: bool = True,
    clear_cuda_cache: bool = True,
    save_handler: Any = None,
    *,
    resume_from: str | os.PathLike[str] | None = None,
    save_event: Any = None,
    end_event: Any = Events.COMPLETED,
    with_profiler: bool = False,
    save_on_sigterm: bool | None = None,
    save_on_signals: Iterable[int | str] = (),
    **kwargs: Any,
) -> None:
    """Attach a NaN stop, the scheduler, running averages, progress bars and checkpoints. Call it on every rank.

    `to_save` is written, with the trainer and the scheduler, to `output_path` or `save_handler`: on `save_event`, by
    default every `save_every_iters` iterations; at `end_event`; and on SIGTERM, unless `save_on_sigterm` is False.
    `kwargs` go to `Checkpoint`. `resume_from` is a checkpoint, loaded by this call, a folder for the latest in it, or
    "auto" for this trainer's latest if there is any. Both places may be URLs. At `end_event` the epoch bar closes too,
    and the profiler reports.
    """
    signals = check_signals(save_on_signals)
    asks_for_signals = bool(signals or save_on_sigterm)
    asks_to_resume = asks_for_signals or resume_from is not None
    if save_on_sigterm or save_on_sigterm is None:
        signals.append(signal.SIGTERM)
    if asks_to_resume and not isinstance(trainer, Engine):
        raise TypeError("resume_from, save_on_signals and save_on_sigterm need a trackhub.Engine")
    if output_path is not None and save_handler is not None:
        raise ValueError("give output_path or save_handler, not both")
    if to_save is None and (asks_to_resume or save_event is not None):
        raise ValueError("resume_from, save_event, save_on_signals and save_on_sigterm need to_save")
    if to_save is None and kwargs:
        warn(f"the arguments {list(kwargs)} have no effect: they would go to Checkpoint, and there is no to_save")
    if to_save is not None and output_path is None and save_handler is None:
        raise ValueError("to_save needs a place to go: give output_path or save_handler")

    refuse_text(log_every_iters=log_every_iters)
    if to_save is not None and save_event is None:
        refuse_text(save_every_iters=save_every_iters)
        save_event = Events.ITERATION_COMPLETED(every=save_every_iters)
    if to_save is not None and output_path is not None:
        local_path(output_path, "output_path")  # Refuses a bad one before anything is attached.

    at_intervals = partial(Events.ITERATION_COMPLETED, every=log_every_iters)
    step = training_step_of(trainer)
    skipping_step = step if step is not None and step.skip_nonfinite else None
    trainer.add_event_handler(Events.EPOCH_STARTED, _set_epoch, train_sampler)
    if stop_on_nan:
        stop = TerminateOnNan() if skipping_step is None else TerminateOnNan(partial(_nan_if_stuck, skipping_step))
        trainer.add_event_handler(Events.ITERATION_COMPLETED, stop)
    if lr_scheduler is not None:
        _schedule(trainer, lr_scheduler)
    if clear_cuda_cache and torch.cuda.is_available():
        trainer.add_event_handler(Events.EPOCH_COMPLETED, empty_cuda_cache)
    if with_gpu_stats:
        GpuInfo().attach(trainer, event_name=at_intervals())
    if output_names is not None:
        names = [output_names] if isinstance(output_names, str) else output_names
        _average_outputs(trainer, names, skip_nonfinite=skipping_step is not None)
    if with_pbars:
        epochs = ProgressBar(persist=True)
        epochs.attach(trainer, event_name=Events.EPOCH_COMPLETED, closing_event_name=end_event)
        if with_pbar_on_iters:
            ProgressBar().attach(trainer, metric_names="all", event_name=at_intervals())
    if to_save is not None:
        place = output_path if save_handler is None else save_handler
        checkpoint = TrainerCheckpoint(trainer, to_save, place, lr_scheduler, asks_to_resume, **kwargs)
        checkpoint.attach(save_event, end_event)
        if signals and isinstance(trainer, Engine):
            SaveOnSignal(trainer, signals, checkpoint, partial(_explain_deafness, WarnOnce(), asks_for_signals))
        if resume_from is not None:
            checkpoint.resume(resume_from)
    if with_profiler:
        _profile(trainer, end_event)


setup_common_distrib_training_handlers = setup_common_training_handlers
"""Another name for `setup_common_training_handlers`, which works on one rank or several."""


def _explain_deafness(warn_once: WarnOnce, was_asked: bool) -> None:
    if was_asked:
        warn_once("save_on_sigterm and save_on_signals have no effect: only the main thread can handle a signal")


def _set_epoch(trainer: Engine, given: Any) -> None:
    samplers = [given] if hasattr(given, "set_epoch") else samplers_of(trainer.state.dataloader)
    for sampler in samplers:
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(trainer.state.epoch - 1)


def _nan_if_stuck(step: TrainingStep, output: Any) -> float | Tensor:
    """Stand in for the output of a step that skips bad batches: NaN only once it skips them all."""
    is_stuck = step.skipped_in_a_row >= MOST_SKIPS_IN_A_ROW
    if isinstance(is_stuck, Tensor):
        return torch.where(is_stuck, math.nan, 0.0)
    return math.nan if is_stuck else 0.0


def _schedule(trainer: Engine, scheduler: LRScheduler | Callable[..., Any]) -> None:
    if isinstance(scheduler, ReduceLROnPlateau):
        raise TypeError("ReduceLROnPlateau needs a score: call its step from a handler of the evaluator")
    if callable(scheduler) and not isinstance(scheduler, LRScheduler):
        trainer.add_event_handler(Events.ITERATION_STARTED, scheduler)
    elif hasattr(scheduler, "step"):
        updated = StepEvents.OPTIMIZER_STEP_COMPLETED
        event = updated if trainer.has_registered_events(updated) else Events.ITERATION_COMPLETED
        trainer.add_event_handler(event, lambda: scheduler.step())
    else:
        raise TypeError(f"lr_scheduler must be a torch scheduler or a handler, not {type(scheduler).__name__}")


def _average_outputs(trainer: Engine, names: Iterable[str], skip_nonfinite: bool) -> None:
    averages = {
        name: RunningAverage(output_transform=partial(_pick, index, name), skip_nonfinite=skip_nonfinite)
        for index, name in enumerate(names)
    }
    for name, average in averages.items():
        average.attach(trainer, name)

    def save() -> dict[str, Any]:
        return {name: average.state_dict() for name, average in averages.items()}

    def load(saved: Mapping[str, Any]) -> None:
        for name, average in averages.items():
            if name in saved:
                average.load_state_dict(saved[name])
            else:
                average.reset()

    if isinstance(trainer, Engine):
        trainer.add_state_part("running_averages", save, load)


def _pick(index: int, name: str, output: Any) -> Any:
    """Return the part of the step's output that has this place or name in `output_names`."""
    if isinstance(output, (Tensor, float)):  # Spares the usual output the slow checks below.
        return output
    if isinstance(output, Mapping):
        if name not in output:
            raise KeyError(f"output_names has {name!r}, but the step's output has only {list(output)}")
        return output[name]
    if isinstance(output, Sequence):
        if index >= len(output):
            raise IndexError(f"output_names has {name!r} in place {index + 1}, past the end of the step's output")
        return output[index]
    return output


def _profile(trainer: Engine, end_event: Any) -> None:
    profiler = BasicTimeProfiler()
    profiler.attach(trainer)

    @one_rank_only()
    def report() -> None:
        memory = torch.cuda.memory_summary() if torch.cuda.is_initialized() else ""  # type: ignore[no-untyped-call]
        ProgressBar().log_message(format_results(profiler.get_results()) + memory)

    def after_first_epoch() -> None:
        first_epoch.remove()
        report()

    # Not `once=1`: a resumed run never sees epoch 1.
    first_epoch = trainer.add_event_observer(Events.EPOCH_COMPLETED, after_first_epoch)
    trainer.add_event_observer(end_event, report)
