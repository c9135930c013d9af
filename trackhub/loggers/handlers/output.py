"""Handlers that log an engine's output and metrics, and an optimizer's settings."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any, Literal, Protocol

from trackhub.bindings.base import Binding, step_of
from trackhub.bindings.discovery import bind
from trackhub.distributed import whole
from trackhub.support.notices import WarnOnce
from trackhub.support.trees import leaves, map_leaves

MetricNames = Sequence[str] | Literal["all"]
StepTransform = Callable[[Any, Any], int]


class MetricsLogger(Protocol):
    """A logger, as far as these handlers need one."""

    def log_metrics(self, metrics: Mapping[Any, Any], step: int, /) -> None: ...


class HasParamGroups(Protocol):
    """An optimizer, as far as logging needs one."""

    @property
    def param_groups(self) -> list[dict[str, Any]]: ...


def global_step_from_engine(engine: Any, custom_event_name: Any = None, fallback_attr: str = "epoch") -> StepTransform:
    """A `global_step_transform` that takes the step from another engine, usually the trainer.

    The step is that engine's counter for `custom_event_name`, or else for the event that is being handled.
    """
    return StepFromEngine(bind(engine), custom_event_name, fallback_attr)


@dataclass(frozen=True)
class StepFromEngine:
    """What `global_step_from_engine` returns. A logger learns from it which engine is the trainer."""

    binding: Binding
    custom_event_name: Any
    fallback_attr: str

    def __call__(self, engine: Any, event_name: Any) -> int:
        counted_event = event_name if self.custom_event_name is None else self.custom_event_name
        return step_of(self.binding.state, counted_event, self.fallback_attr)


def check_metric_names(names: object) -> None:
    """Raise unless this is "all" or a list of strings."""
    is_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not is_list and names != "all":
        raise TypeError(f"metric names must be a list of strings, or 'all', not {names!r}")


def pick(values: Mapping[str, Any], names: MetricNames, tag: str, warn: WarnOnce) -> dict[str, Any]:
    """Return the values with these names, and warn of each name that is missing."""
    if names == "all":
        return dict(values)
    for name in names:
        if name not in values:
            warn(f"{name!r} is not logged under {tag!r}: the engine has only {list(values)}", name)
    return {name: values[name] for name in names if name in values}


def _step_of_event(engine: Any, event_name: Any) -> int:
    return step_of(bind(engine).state, event_name)


class BaseOutputHandler:
    """Picks an engine's metrics, transformed output and state attributes. A subclass's `__call__` logs them.

    `metric_names` picks from `state.metrics`: a list, or "all". `output_transform` gets `state.output`, and returns a
    mapping, or one value that is named `output`. `state_attributes` lists other attributes of the state. The step is
    what `global_step_transform(engine, event_name)` returns, by default the event's counter.
    """

    def __init__(
        self,
        tag: str,
        metric_names: MetricNames | None = None,
        output_transform: Callable[[Any], Any] | None = None,
        global_step_transform: StepTransform | None = None,
        state_attributes: Sequence[str] | None = None,
    ) -> None:
        if metric_names is not None:
            check_metric_names(metric_names)
        for name, given in (("output_transform", output_transform), ("global_step_transform", global_step_transform)):
            if given is not None and not callable(given):
                raise TypeError(f"{name} must be callable, not {given!r}")
        if isinstance(state_attributes, str):
            raise TypeError(f"state_attributes must be a list of names, such as [{state_attributes!r}]")
        if metric_names is None and output_transform is None and state_attributes is None:
            raise ValueError("there is nothing to log: give metric_names, output_transform or state_attributes")
        self.tag = tag
        self.metric_names = metric_names
        self.output_transform = output_transform
        self.global_step_transform = global_step_transform or _step_of_event
        self.state_attributes = state_attributes
        self._warn = WarnOnce()

    def _setup_output_metrics_state_attrs(
        self, engine: Any, log_text: bool | None = False, key_tuple: bool | None = True
    ) -> dict[Any, Any]:
        """Return the values as Python's numbers, and with `log_text` texts, under `(tag, name)` or "tag/name"."""
        found = {}
        for keys, value in leaves(_as_lists(self._values(engine))):
            key = tuple(str(part) for part in (self.tag, *keys) if part is not None)
            if isinstance(value, Number) or (log_text and isinstance(value, str)):
                found[key if key_tuple else "/".join(key)] = value
            else:
                self._warn(f"{'/'.join(key)} is not logged, since it is a {type(value).__name__}", key)
        return found

    def _values(self, engine: Any) -> dict[str, Any]:
        state = bind(engine).state
        values = pick(state.metrics, self.metric_names, self.tag, self._warn) if self.metric_names else {}
        if self.output_transform:
            output = self.output_transform(state.output)
            if type(output) is not dict and not isinstance(output, Mapping):
                output = {"output": output}
            if values:
                self._add(values, output, "output")
            else:
                values.update(output)
        if self.state_attributes:
            self._add(values, pick(vars(state), self.state_attributes, self.tag, self._warn), "state")
        return values

    def _add(self, values: dict[str, Any], more: Mapping[str, Any], source: str) -> None:
        """Add values from another source. Where a name is taken by another value, they go under the source's."""
        for name, value in more.items():
            if name in values and values[name] is not value:
                self._warn(f"{self.tag!r} has two values named {name!r}, so that of the {source} is '{source}/{name}'")
                values[f"{source}/{name}"] = value
            else:
                values[name] = value


class OutputHandler(BaseOutputHandler):
    """Logs what `BaseOutputHandler` picks as `<tag>/<name>`.

    With `every_rank` the handler runs on all ranks, so the transform may reduce over them and a `DTensor` is logged
    whole; attach it on all of them.
    """

    every_rank = False
    """Whether the handler runs on all ranks, and not on rank 0 alone."""

    def __init__(
        self,
        tag: str,
        metric_names: MetricNames | None = None,
        output_transform: Callable[[Any], Any] | None = None,
        global_step_transform: StepTransform | None = None,
        state_attributes: Sequence[str] | None = None,
        *,
        every_rank: bool = False,
    ) -> None:
        super().__init__(tag, metric_names, output_transform, global_step_transform, state_attributes)
        self.every_rank = bool(every_rank)

    def __call__(self, engine: Any, logger: MetricsLogger, event_name: Any) -> None:
        values = self._values(engine)
        if self.every_rank:
            values = _made_whole(values)
        logger.log_metrics({self.tag: values} if self.tag else values, self.global_step_transform(engine, event_name))


def _as_lists(tree: Any) -> Any:
    """Return nested values with a number or a list for each tensor or array of up to one dimension."""
    return map_leaves(tree, lambda _, value: value.tolist() if getattr(value, "ndim", 2) < 2 else value)


def _made_whole(value: Any) -> Any:
    """Return nested values with each `DTensor` gathered."""
    if isinstance(value, Mapping):
        return {key: _made_whole(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return _made_whole(dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True)))
    return whole(value)


def read_groups(optimizer: HasParamGroups, param_name: str, tag: str | None) -> dict[str, Any]:
    """Return one setting of each parameter group, under the keys that it is logged with."""
    prefix = f"{tag}/{param_name}" if tag else param_name
    values = {}
    for index, group in enumerate(optimizer.param_groups):
        if param_name in group:
            value = group[param_name]
            # A scheduler changes a tensor in place.
            is_tensor = type(value) is not float and hasattr(value, "clone")
            values[f"{prefix}/group_{index}"] = value.clone() if is_tensor else value
    return values


class BaseOptimizerParamsHandler:
    """Names one setting of an optimizer's parameter groups, for a subclass's `__call__` to log.

    `optimizer` is anything with `param_groups`.
    """

    def __init__(self, optimizer: HasParamGroups, param_name: str = "lr", tag: str | None = None) -> None:
        if not isinstance(getattr(optimizer, "param_groups", None), Sequence):
            advice = "; give several as a mapping of tag to optimizer" if isinstance(optimizer, Sequence) else ""
            raise TypeError(f"an optimizer must have param_groups, which a {type(optimizer).__name__} does not{advice}")
        if not any(param_name in group for group in optimizer.param_groups):
            raise KeyError(f"no parameter group of this {type(optimizer).__name__} has {param_name!r}")
        self.optimizer = optimizer
        self.param_name = param_name
        self.tag = tag


class OptimizerParamsHandler(BaseOptimizerParamsHandler):
    """Logs one setting of each parameter group as `<tag>/<param_name>/group_<index>`. The tag is optional."""

    def __call__(self, engine: Any, logger: MetricsLogger, event_name: Any) -> None:
        values = read_groups(self.optimizer, self.param_name, self.tag)
        logger.log_metrics(values, step_of(bind(engine).state, event_name))
