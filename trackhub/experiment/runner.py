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
from trackhub.experiment import imports, recording, saving
from trackhub.experiment.experiment import Experiment
from trackhub.experiment.factories import BoundFactory
from trackhub.experiment.folder import ExperimentFolder
from trackhub.experiment.panels import view_panels
from trackhub.experiment.printing import Printer
from trackhub.experiment.view import View
from trackhub.loggers.base import BaseLogger
from trackhub.options import files
from trackhub.options.checks import CheckedOptions, check
from trackhub.options.document import Document
from trackhub.options.options import Options, document_of
from trackhub.options.overrides import Overrides, apply_overrides
from trackhub.options.schema import FACTORY_SECTIONS
from trackhub.support.notices import tell
from trackhub.support.paths import StrPath
from trackhub.training.deterministic.kernels import kernel_choice
from trackhub.training.deterministic.randomness import manual_seed

_OPEN_TO_NEW_FLAGS = (*FACTORY_SECTIONS, "tracking.backends")
_OFFERED_TO_HOOKS = ("trainer", "evaluator", "model", "optimizer", "scheduler", "datasets", "logger", "to_save")


@dataclass(frozen=True)
class Outcome:
    """What `run_experiment` returns."""

    run_dir: Path
    """The folder that the run was recorded in."""
    model: nn.Module
    """The model as the run left it, which need not be the best one that was saved."""
    metrics: dict[str, Any]
    """Those of the last evaluation that the call made, by name; empty if it made none."""


def run_experiment(
    options: Options | StrPath, overrides: Overrides = (), *, setup: Callable[..., object] | None = None
) -> Outcome:
    """Do what `trackhub run` does, for options or their file. Under torchrun, call it on every rank.

    `setup` attaches handlers, and gets by name what the function of `engine.import` gets. A mistake in the options
    raises a ValueError before anything is trained; a loss that is not finite, a FloatingPointError.
    """
    checked = _read_and_check(options, overrides)
    checked = imports.with_folders_of_saved_run(checked)
    modules = imports.find_user_modules(checked)
    device = _choose_device(checked)
    with imports.importable(modules), _process_group(device), kernel_choice(checked.known.misc.deterministic_kernels):
        folder = ExperimentFolder(checked)
        hooks = _bind_hooks(checked, setup)
        manual_seed(checked.known.misc.seed)
        experiment = Experiment(checked, device)
        _run(experiment, folder, hooks, list(modules.values()))
        barrier()
    evaluator = experiment.engines.get("eval")
    return Outcome(folder.run_dir, experiment.model, dict(evaluator.state.metrics) if evaluator else {})


def _run(experiment: Experiment, folder: ExperimentFolder, hooks: list[BoundFactory], code_folders: list[Path]) -> None:
    """Make the last checks that need no folder, and then record the training or the evaluation."""
    options, trainer = experiment.options, experiment.engines.get("train")
    is_main_rank = get_rank() == 0
    output_names = experiment.find_output_names()
    if not hooks:  # A hook may yet attach the metric that a criterion names.
        experiment.check_criteria(output_names)
    if folder.checkpoint:
        saving.load_weights(experiment, folder.checkpoint)
    barrier()  # Every rank has looked at the folder before rank 0 fills it.
    if is_main_rank:
        folder.check_writable()
    code_folder = next(iter(code_folders), Path.cwd())
    # The final page is drawn after the logger has closed, so that it shows how the run ended.
    with ExitStack() as after_the_logger, recording.open_logger(options, folder.run_dir, code_folder) as logger:
        if is_main_rank and logger.run_dir is None:
            raise options.mistake("exp.dir", "another task of this job has it; give each its own, or use torchrun")
        if is_main_rank:
            folder.save_options()
            imports.note_folders(logger, code_folders)
        if is_main_rank and options.known.views.enabled:
            view = View(folder.run_dir, view_panels(options, output_names), options.known.views.interval)
            after_the_logger.enter_context(view)
        users_state = _call_hooks(hooks, experiment, logger)
        experiment.check_criteria(output_names)
        recording.attach_logging(experiment, logger)
        Printer(experiment).attach()
        manual_seed(options.known.misc.seed + get_rank())
        if trainer:
            saving.attach_checkpoints(experiment, folder, users_state)
        if trainer is None:
            experiment.evaluate()
            return
        experiment.train()
        if is_main_rank and trainer.state.stopped_early:
            tell(f"stopped early, after epoch {trainer.state.epoch}")


def _read_and_check(options: Options | StrPath, overrides: Overrides) -> CheckedOptions:
    if isinstance(options, Options):
        written, sources = document_of(options).written, document_of(options).sources
    elif isinstance(options, str | os.PathLike):
        written, sources = files.read(options)
    else:
        raise TypeError(f"run_experiment takes Options or a file's path, not {type(options).__name__}")
    written, sources = apply_overrides(written, sources, overrides, _OPEN_TO_NEW_FLAGS)
    return check(Document.resolve(written, sources))


def _bind_hooks(options: CheckedOptions, setup: Callable[..., object] | None) -> list[BoundFactory]:
    hooks = []
    if options.get("engine.import"):
        hooks.append(BoundFactory(imports.import_factory(options, "engine"), options, "engine", _OFFERED_TO_HOOKS))
    if setup:
        hooks.append(BoundFactory(setup, options, "", _OFFERED_TO_HOOKS))
    return hooks


def _call_hooks(hooks: list[BoundFactory], experiment: Experiment, logger: BaseLogger) -> dict[str, Any]:
    """Let the user's code attach its handlers, and return the objects that it wants in the checkpoints."""
    to_save: dict[str, Any] = {}
    for hook in hooks:
        hook(
            trainer=experiment.engines.get("train"),
            evaluator=experiment.engines.get("eval"),
            model=experiment.model,
            optimizer=experiment.optimizer,
            scheduler=experiment.scheduler,
            datasets=experiment.datasets,
            logger=logger,
            to_save=to_save,
        )
    return to_save


def _choose_device(options: CheckedOptions) -> torch.device:
    wants_cuda = options.known.misc.cuda
    if wants_cuda and not torch.cuda.is_available():
        raise options.mistake("misc.cuda", "torch finds no GPU here; to use the CPU, give --misc.cuda false")
    if wants_cuda is False or not torch.cuda.is_available():
        return torch.device("cpu")
    if os.environ.get("LOCAL_RANK"):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    elif get_world_size() > 1 and not torch.distributed.is_initialized():  # Whoever made a group has chosen too.
        torch.cuda.set_device(get_rank() % torch.cuda.device_count())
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
