"""Finding the settings in the many kinds of object that programs keep them in."""

import argparse
import dataclasses
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import islice
from numbers import Number
from types import SimpleNamespace
from typing import Any

from trackhub.capture.limits import MAX_VALUES_PER_CALL

_CONVERTERS = ("model_dump", "to_dict", "flag_values_dict")  # Of pydantic, of most libraries, and of absl.
_CONFIG_CLASS_NAME = re.compile(r"(?i)(config|cfg|args|arguments|options|settings|params)$")
_PLAIN_TYPES = frozenset({bool, int, float, str, type(None), dict, list})
_NEVER_SETTINGS = (Number, str, bytes, list, tuple, set, range, os.PathLike, Enum)


def settings_in(params: object) -> Mapping[Any, Any]:
    """Return the names and values in an object that was passed as params, or raise a TypeError if it has none."""
    if isinstance(params, tuple) and hasattr(params, "_fields"):
        return _attributes(params, params._fields)
    if not isinstance(params, type):
        unwrapped = unwrap(params)
        if isinstance(unwrapped, Mapping):
            return unwrapped
    has_attributes_only_by_chance = isinstance(params, _NEVER_SETTINGS) or hasattr(params, "shape")
    if not has_attributes_only_by_chance and not inspect.isroutine(params) and not _is_omegaconf(params):
        attributes = _public_attributes(params)
        if attributes:
            return attributes
    raise TypeError(f"params must be a mapping, or an object with settings in it, not {type(params).__name__}")


def unwrap(value: Any) -> Any:
    """Return a config or the like as a mapping, a class, enum or path as text, and any other value as it is."""
    if type(value) in _PLAIN_TYPES:
        return value
    if _is_omegaconf(value):
        return _resolved_one_level(value)
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    kind = type(value)  # Looked at in the place of the value, whose `__getattr__` may answer to any name.
    if isinstance(value, Mapping | list | tuple) or (hasattr(kind, "shape") and not _is_labelled_vector(value)):
        return value
    for converter in _CONVERTERS:
        if _has_methods(kind, converter):
            return getattr(value, converter)()
    if _has_methods(kind, "keys", "__getitem__"):
        return _Settings(value.keys(), value.__getitem__)
    if _has_methods(kind, "items"):
        return dict(islice(value.items(), MAX_VALUES_PER_CALL + 1))
    if hasattr(kind, "__struct_fields__"):  # msgspec.
        return _attributes(value, kind.__struct_fields__)
    # Other objects, such as datasets and models, hold much that is no setting, and are stored as text.
    if hasattr(kind, "__attrs_attrs__") or _CONFIG_CLASS_NAME.search(kind.__name__):
        return _public_attributes(value) or value
    return value


def _has_methods(kind: type, *names: str) -> bool:
    return all(callable(getattr(kind, name, None)) for name in names)


def _is_labelled_vector(array: Any) -> bool:
    """Return whether an array is a pandas Series with names in its index, as a row of a sweep's table is."""
    return _has_methods(type(array), "keys") and len(array.shape) == 1 and isinstance(next(iter(array.keys()), 0), str)


class _Settings(Mapping[Any, Any]):
    """Values that are each read only when asked for, since a property or a lookup may raise."""

    def __init__(self, names: Iterable[Any], read: Callable[[Any], Any]) -> None:
        self._names = list(islice(names, MAX_VALUES_PER_CALL + 1))  # That is enough to be refused.
        self._read = read

    def __getitem__(self, name: Any) -> Any:
        return self._read(name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _attributes(owner: object, names: Iterable[str]) -> _Settings:
    return _Settings(names, partial(getattr, owner))


def _public_attributes(owner: object) -> _Settings:
    """Return the settings of an instance, a class or a module: its public attributes, less methods and imports."""
    names = []
    for name in dict.fromkeys([*getattr(owner, "__dict__", ()), *dir(owner)]):
        found = inspect.getattr_static(owner, name, None)
        is_import = inspect.ismodule(found) or (inspect.ismodule(owner) and callable(found))
        if not (name.startswith("_") or is_import or inspect.isroutine(found)):
            names.append(name)
    return _attributes(owner, names)


def _is_omegaconf(value: Any) -> bool:
    omegaconf = sys.modules.get("omegaconf")
    return omegaconf is not None and bool(omegaconf.OmegaConf.is_config(value))


def _resolved_one_level(config: Any) -> Any:
    """Return an OmegaConf node as a dict or list. What cannot be resolved stays as it is written."""
    omegaconf = sys.modules["omegaconf"]
    items = omegaconf.OmegaConf.to_container(config, resolve=False)
    for key in list(items) if isinstance(items, dict) else range(len(items)):
        with suppress(omegaconf.errors.OmegaConfBaseException):
            items[key] = config[key]
    return items
