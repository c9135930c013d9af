"""The keys that an experiment knows, with their types, bounds and defaults. docs/experiments.md says what each means.

Sections may hold more keys than these: see `checks`.
"""

from typing import Any, NamedTuple


class Key(NamedTuple):
    """What a key takes. With no default, it may be left out."""

    type: type
    default: Any = None
    least: float | None = None
    choices: tuple[str, ...] = ()


KEYS = {
    "exp.dir": Key(str),
    "exp.resume": Key(str),
    "exp.import_path": Key(list),
    "dataset.import": Key(str),
    "dataset.name": Key(str),
    "dataset.train_split": Key(str),
    "dataset.eval_split": Key(str),
    "dataset.batch_size": Key(int, 32, least=1),
    "dataset.eval_batch_size": Key(int, least=1),
    "dataset.nb_threads": Key(int, 0, least=0),
    "dataset.shuffle": Key(bool, True),
    "dataset.drop_last": Key(bool, False),
    "model.import": Key(str),
    "model.name": Key(str),
    "model.network.import": Key(str),
    "model.network.name": Key(str),
    "model.criterion.import": Key(str),
    "model.criterion.name": Key(str),
    "model.metric.import": Key(str),
    "model.metric.name": Key(str),
    "optimizer.import": Key(str),
    "optimizer.name": Key(str),
    "optimizer.lr": Key(float, least=0),
    "optimizer.grad_clip": Key(float),
    "optimizer.grad_clip_value": Key(float),
    "optimizer.lr_scheduler.import": Key(str),
    "optimizer.lr_scheduler.name": Key(str),
    "optimizer.lr_scheduler.interval": Key(str, choices=("epoch", "step")),
    "optimizer.lr_scheduler.criterion": Key(str),
    "engine.import": Key(str),
    "engine.name": Key(str, choices=("default", "logger")),
    "engine.debug": Key(bool),
    "engine.nb_epochs": Key(int, 1, least=1),
    "engine.print_freq": Key(int, 100, least=0),
    "engine.saving_criteria": Key(list),
    "engine.save_every_iters": Key(int, least=1),
    "engine.precision": Key(str, "fp32", choices=("fp32", "bf16", "fp16")),
    "engine.accumulation_steps": Key(int, 1, least=1),
    "engine.find_unused_parameters": Key(bool),
    "engine.early_stopping.criterion": Key(str),
    "engine.early_stopping.patience": Key(int, least=1),
    "engine.early_stopping.threshold": Key(float, least=0),
    "misc.seed": Key(int, 0, least=0),
    "misc.cuda": Key(bool),
    "misc.deterministic_kernels": Key(bool),
    "views.name": Key(str, choices=("plotly",)),
    "views.items": Key(list),
    "views.enabled": Key(bool, True),
    "views.interval": Key(float, 30.0, least=0),
    "tracking.backends": Key(object),
    "tracking.name": Key(str),
    "tracking.project": Key(str),
    "tracking.group": Key(str),
    "tracking.tags": Key(list),
    "tracking.notes": Key(str),
    "tracking.delivery": Key(str, choices=("thread", "process", "manual")),
    "tracking.log_every_iters": Key(int, 1, least=1),
    "tracking.close_timeout": Key(float, 30.0, least=0),
    "tracking.git_diff": Key(bool, True),
}
SECTIONS = list(dict.fromkeys(key.rpartition(".")[0] for key in KEYS))
FACTORY_SECTIONS = (
    "dataset",
    "model.network",
    "model.criterion",
    "model.metric",
    "optimizer",
    "optimizer.lr_scheduler",
)
"""Their other keys are arguments of a function, whose signature says which are right."""


def names_in(section: str) -> list[str]:
    """Return the names of the known keys and sections directly inside a section. The top level is ""."""
    parts = [key.rpartition(".") for key in (*KEYS, *SECTIONS)]
    return [name for parent, _, name in parts if parent == section]
