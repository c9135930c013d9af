"""The keys that an experiment knows, with their types, bounds and defaults. docs/experiments.md says what each means.

None is the default of a key that may be left out. Sections may hold more keys than these: see `checks`.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, field, inspect

from trackhub.options.trees import dotted

Positive = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
NonNegative = Annotated[float, Meta(ge=0)]


class Section(msgspec.Struct, frozen=True, rename={"factory": "import"}):
    """A section of the options. The key `import` is the attribute `factory`."""


class Exp(Section, frozen=True):
    """The run folder, and where factories are found."""

    dir: str | None = None
    resume: str | None = None
    import_path: list[Any] | None = None


class Part(Section, frozen=True):
    """Something that the user's factory makes, or a built-in that is picked by name."""

    factory: str | None = None
    name: str | None = None


class Dataset(Part, frozen=True):
    """The data and its loaders."""

    train_split: str | None = None
    eval_split: str | None = None
    batch_size: Positive = 32
    eval_batch_size: Positive | None = None
    nb_threads: Count = 0
    shuffle: bool = True
    drop_last: bool = False


class Model(Part, frozen=True):
    """The whole model, or its three parts."""

    network: Part = field(default_factory=Part)
    criterion: Part = field(default_factory=Part)
    metric: Part = field(default_factory=Part)


class Scheduler(Part, frozen=True):
    """The learning rate's schedule."""

    interval: Literal["epoch", "step"] | None = None
    criterion: str | None = None


class Optimizer(Part, frozen=True):
    """The optimizer, gradient clipping and the scheduler."""

    lr: NonNegative | None = None
    grad_clip: float | None = None
    grad_clip_value: float | None = None
    lr_scheduler: Scheduler = field(default_factory=Scheduler)


class EarlyStopping(Section, frozen=True):
    """When to give up on a value of the evaluation."""

    criterion: str | None = None
    patience: Positive | None = None
    threshold: NonNegative | None = None


class Engine(Part, frozen=True):
    """The loop, its printing and its checkpoints."""

    name: Literal["default", "logger"] | None = None
    debug: bool | None = None
    nb_epochs: Positive = 1
    print_freq: Count = 100
    saving_criteria: list[Any] | None = None
    save_every_iters: Positive | None = None
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    accumulation_steps: Positive = 1
    find_unused_parameters: bool | None = None
    early_stopping: EarlyStopping = field(default_factory=EarlyStopping)


class Misc(Section, frozen=True):
    """The seed, the device and its kernels."""

    seed: Count = 0
    cuda: bool | None = None
    deterministic_kernels: bool | None = None


class Views(Section, frozen=True):
    """The page `view.html`."""

    name: Literal["plotly"] | None = None
    items: list[Any] | None = None
    enabled: bool = True
    interval: NonNegative = 30.0


class Tracking(Section, frozen=True):
    """The logger."""

    backends: Any = None
    name: str | None = None
    project: str | None = None
    group: str | None = None
    tags: list[Any] | None = None
    notes: str | None = None
    delivery: Literal["thread", "process", "manual"] | None = None
    log_every_iters: Positive = 1
    close_timeout: NonNegative = 30.0
    git_diff: bool = True


class Schema(Section, frozen=True):
    """The top level."""

    exp: Exp = field(default_factory=Exp)
    dataset: Dataset = field(default_factory=Dataset)
    model: Model = field(default_factory=Model)
    optimizer: Optimizer = field(default_factory=Optimizer)
    engine: Engine = field(default_factory=Engine)
    misc: Misc = field(default_factory=Misc)
    views: Views = field(default_factory=Views)
    tracking: Tracking = field(default_factory=Tracking)


FACTORY_SECTIONS = (
    "dataset",
    "model.network",
    "model.criterion",
    "model.metric",
    "optimizer",
    "optimizer.lr_scheduler",
)
"""Their other keys are arguments of a function, whose signature says which are right."""


class Key(NamedTuple):
    """What the schema says of one key, in the terms that flags and error messages need."""

    type: type
    default: Any
    least: float | None
    choices: tuple[Any, ...]


_PYTHON_TYPES: dict[type, type] = {
    inspect.StrType: str,
    inspect.LiteralType: str,
    inspect.IntType: int,
    inspect.FloatType: float,
    inspect.BoolType: bool,
    inspect.ListType: list,
    inspect.AnyType: object,
}


def _keys_of(struct: Any, section: str) -> Iterator[tuple[str, Key]]:
    for item in struct.fields:
        key = dotted(section, item.encode_name)
        info = item.type
        if isinstance(info, inspect.StructType):
            yield from _keys_of(info, key)
            continue
        if isinstance(info, inspect.UnionType):
            info = next(choice for choice in info.types if not isinstance(choice, inspect.NoneType))
        yield key, Key(_PYTHON_TYPES[type(info)], item.default, getattr(info, "ge", None), getattr(info, "values", ()))


KEYS = dict(_keys_of(inspect.type_info(Schema), ""))
"""Every dotted key of the schema that is not a section."""
SECTIONS = list(dict.fromkeys(key.rpartition(".")[0] for key in KEYS))


def names_in(section: str) -> list[str]:
    """Return the names of the known keys and sections directly inside a section. The top level is ""."""
    parts = [key.rpartition(".") for key in (*KEYS, *SECTIONS)]
    return [name for parent, _, name in parts if parent == section]
