"""Running an experiment, from its options to its final page."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trackhub.distributed import barrier, get_rank, get_world_size
from trackhub.experiment import checks, factories, recording, saving
from trackhub.experiment.experiment import Experiment
from trackhub.experiment.folder import ExperimentFolder
from trackhub.experiment.layout import FACTORY_SECTIONS
from trackhub.experiment.options import Options
from trackhub.experiment.overrides import Overrides
from trackhub.experiment.view import View
from trackhub.loggers.base import BaseLogger
from trackhub.support.notices import tell
from trackhub.support.paths import StrPath
from trackhub.training.deterministic.randomness import manual_seed

_FOR_HANDLERS = ("trainer", "evaluator", "model", "optimizer", "scheduler", "datasets", "logger", "to_save")


@dataclass(frozen=True)
class Outcome:
    """`metrics` are those of the last evaluation that this call made."""

    run_dir: Path
    model: nn.Module
    metrics: dict[str, Any]


def run_experiment(
    options: Options | StrPath, overrides: Overrides = (), *, setup: Callable[..., object] | None = None
) -> Outcome:
    """Do what `trackhub run` does, for options or their file. Under torchrun, call it on every rank.

    `setup` attaches handlers, and gets by name what the function of `engine.import` gets. A mistake in the options
    raises a ValueError before anything is trained; a loss that is not finite, a FloatingPointError.
    """
    if not isinstance(options, Options | str | os.PathLike):
        raise TypeError(f"run_experiment takes Options or a file's path, not {type(options).__name__}")
    given = options if isinstance(options, Options) else Options._unresolved(options)
    options = checks.checked(given._changed(overrides, may_add=(*FACTORY_SECTIONS, "tracking.backends")))
    modules = factories.import_folders(options)
    checks.put(options, "exp.import_path", list(dict.fromkeys(map(str, modules.values()))))
    device = _choose_device(options)
    with factories.importable(modules), _process_group(device):
        folder = ExperimentFolder(options)
        hooks = [factories.bound(setup, options, "", _FOR_HANDLERS)] if setup else []
        if options.get("engine.import"):
            hooks.insert(0, factories.bound(factories.imported(options, "engine"), options, "engine", _FOR_HANDLERS))
        manual_seed(options.misc.seed)
        experiment = Experiment(options, device)
        outputs = experiment.try_outputs()
        if not hooks:
            experiment.check_criteria(outputs)
        saving.load_weights(experiment, folder)
        run_dir = folder.choose_run_dir()
        barrier()  # Every rank has looked at the folder before rank 0 fills it.
        with ExitStack() as after_the_logger, recording.open_logger(options, run_dir) as logger:
            if get_rank() == 0:
                folder.save_options(run_dir)
                if options.views.enabled:
                    panels = recording.view_panels(options, outputs)
                    after_the_logger.enter_context(View(run_dir, panels, options.views.interval))
            extra = _call_hooks(hooks, experiment, logger)
            experiment.check_criteria(outputs)
            _run(experiment, folder, logger, extra)
        barrier()
    evaluator = experiment.engines.get("eval")
    return Outcome(run_dir, experiment.model, dict(evaluator.state.metrics) if evaluator else {})


def _call_hooks(hooks: list[factories.Factory], experiment: Experiment, logger: BaseLogger) -> dict[str, Any]:
    """Returns what the user's code wants in the checkpoints."""
    extra: dict[str, Any] = {}
    for hook in hooks:
        hook(
            trainer=experiment.engines.get("train"),
            evaluator=experiment.engines.get("eval"),
            model=experiment.model,
            optimizer=experiment.optimizer,
            scheduler=experiment.scheduler,
            datasets=experiment.datasets,
            logger=logger,
            to_save=extra,
        )
    return extra


def _run(experiment: Experiment, folder: ExperimentFolder, logger: BaseLogger, extra: dict[str, Any]) -> None:
    options, trainer = experiment.options, experiment.engines.get("train")
    recording.Recording(experiment, logger)
    manual_seed(options.misc.seed + get_rank())
    if trainer:
        saving.keep_checkpoints(experiment, folder, extra)
    if get_rank() == 0:
        recording.log_environment(options, logger, trainer.state.iteration if trainer else 0)
    if trainer is None:
        experiment.evaluate()
        return
    if not experiment.has_stopped_early:
        trainer.run(experiment.loaders["train"], options.engine.nb_epochs, None, experiment.epoch_length("train"))
    if trainer.failure:
        raise trainer.failure
    if experiment.has_stopped_early and get_rank() == 0:
        tell(f"stopped early, after epoch {trainer.state.epoch}")


def _choose_device(options: Options) -> torch.device:
    wanted = options.get("misc.cuda")
    if wanted and not torch.cuda.is_available():
        raise options._mistake("misc.cuda", "torch finds no GPU here; to use the CPU, give --misc.cuda false")
    if wanted is False or not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK") or torch.cuda.current_device()))
    return torch.device("cuda", torch.cuda.current_device())


@contextmanager
def _process_group(device: torch.device) -> Iterator[None]:
    """Join the ranks that a launcher started, unless the caller has."""
    if get_world_size() == 1 or torch.distributed.is_initialized():
        yield
        return
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    yield
    torch.distributed.destroy_process_group()  # Not after an error, when it could wait for ranks that never come.
