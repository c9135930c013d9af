"""Settings of any make, into flat and masked params."""

import argparse
import dataclasses
import math
import os
import re
import sys
from collections.abc import Mapping, Set
from contextlib import suppress
from enum import Enum
from types import SimpleNamespace
from typing import Any

from trackhub.capture.limits import (
    MAX_NESTING,
    MAX_TEXT_LENGTH,
    MAX_VALUES_PER_CALL,
    check_key,
    shortened,
    storable_text,
)
from trackhub.support.secrets import Masker


def flatten_params(params: object) -> dict[str, Any]:
    """Dotted keys with JSON values, secrets masked. `params` itself is left as it is."""
    tree = _Copier().plain(params, "", 0)
    if not isinstance(tree, dict):
        raise TypeError(
            "params must be a mapping, dataclass, argparse namespace, OmegaConf or pydantic object, "
            f"not {type(params).__name__}"
        )
    masker = Masker()
    return {check_key(key): masker.value(value, key) for key, value in _leaves(tree, "").items()}


def _leaves(tree: dict[str, Any], prefix: str) -> dict[str, Any]:
    flat = {}
    for key, value in tree.items():
        flat.update(_leaves(value, f"{prefix}{key}.") if value and isinstance(value, dict) else {prefix + key: value})
    return flat


class _Copier:
    def __init__(self) -> None:
        self._values = self._characters = 0

    def plain(self, value: Any, path: str, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise ValueError(f"the param {shortened(path)} is nested deeper than the limit of {MAX_NESTING}")
        self._count(1, 0, path)
        value = _unwrap(value)
        if isinstance(value, Mapping):
            return {
                storable_text(str(key)): self.plain(item, f"{path}.{key}".lstrip("."), depth + 1)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple | Set):
            items = sorted(value, key=str) if isinstance(value, Set) else value
            return [self.plain(item, path, depth + 1) for item in items]
        if value is None or type(value) is bool or (type(value) is int and abs(value) < 2**63):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return float(value)
        # An address would differ in each process, and look like a changed param after every resume.
        text = value if isinstance(value, str) else re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))
        self._count(0, len(text), path)
        return storable_text(text)

    def _count(self, values: int, characters: int, path: str) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES_PER_CALL or self._characters > MAX_TEXT_LENGTH:
            raise ValueError(
                f"at {shortened(path)}, the params pass the limit of {MAX_VALUES_PER_CALL:,} values "
                f"and {MAX_TEXT_LENGTH:,} characters in one call"
            )


def _unwrap(value: Any) -> Any:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        written = omegaconf.OmegaConf.to_container(value, resolve=False)
        for key in list(written) if isinstance(written, dict) else range(len(written)):
            with suppress(omegaconf.errors.OmegaConfBaseException):  # What cannot be resolved stays as it is written.
                written[key] = value[key]
        return written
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
    if isinstance(value, Mapping):
        return value
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if hasattr(value, "tolist") and math.prod(getattr(value, "shape", ())) <= MAX_VALUES_PER_CALL:
        return value.tolist()
    return value
