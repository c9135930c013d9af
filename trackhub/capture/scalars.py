"""Whatever a user logs as metrics, into flat numbers."""

import math
from collections.abc import Mapping
from enum import Enum
from functools import partial
from numbers import Number
from typing import TYPE_CHECKING, Any

from trackhub.capture.limits import MAX_NESTING, MAX_VALUES_PER_CALL, MAX_VECTOR_LENGTH, check_key, shortened
from trackhub.capture.recorder import Later
from trackhub.journal.records import Record, Scalars
from trackhub.support.notices import WarnOnce

if TYPE_CHECKING:
    from trackhub.device import Snapshot

OnDevice = list[tuple[list[str], Any]]
"""Tensors that are not on the host, each with the names of its elements."""


def is_scalar(value: Any) -> bool:
    shape = getattr(value, "shape", None)
    return shape.count(1) == len(shape) if isinstance(shape, tuple) else isinstance(value, Number)


def text_of(key: object) -> object:
    return key.value if isinstance(key, Enum) and isinstance(key, str) else key


class ScalarCapture:
    """Runs in every logged step, so floats and host tensors under known keys take the shortest way."""

    def __init__(self, warn: WarnOnce) -> None:
        self._warn = warn
        self._names: dict[str, dict[Any, str]] = {}
        self._known = 0

    def take(self, values: Mapping[Any, Any], step: int, now: float) -> Scalars | Later | None:
        numbers: dict[str, float] = {}
        on_device: OnDevice = []
        try:
            self._add_all(values, "", numbers, on_device, 0)
        except _PastLimit as limit:
            self._warn(f"a call to log metrics was cut short: {limit}")
        if not on_device:
            return Scalars(now, step, numbers) if numbers else None
        snapshots = self._snapshot(on_device)
        return Later(
            partial(self._resolve, Scalars(now, step, numbers), snapshots),
            len(numbers) + sum(len(names) for names, _ in on_device),
            lambda: all(snapshot.is_ready() for _, snapshot in snapshots),
        )

    def _add_all(
        self, values: Mapping[Any, Any], prefix: str, numbers: dict[str, float], on_device: OnDevice, depth: int
    ) -> None:
        if depth > MAX_NESTING:
            raise _PastLimit(f"{shortened(prefix)} is nested deeper than the limit of {MAX_NESTING}")
        if len(values) + len(numbers) > MAX_VALUES_PER_CALL:
            raise _PastLimit(f"it holds more than the limit of {MAX_VALUES_PER_CALL:,} values")
        names = self._names.get(prefix) or self._names.setdefault(prefix, {})
        for key, value in values.items():
            try:
                name = names.get(key) or self._learn(names, prefix, key)
                kind = type(value)
                if kind is float:
                    numbers[name] = value
                elif kind is dict:
                    self._add_all(value, f"{name}/", numbers, on_device, depth + 1)
                elif getattr(value, "is_cpu", False) and not value.ndim:
                    numbers[name] = float(value.item())
                else:
                    self._add(value, name, numbers, on_device, depth)
            except Exception as error:
                self._refuse(f"{prefix}{key}", error)

    def _learn(self, names: dict[Any, str], prefix: str, key: object) -> str:
        self._known += 1
        if self._known > MAX_VALUES_PER_CALL:  # Keys that never repeat must not pile up.
            self._names, self._known = {}, 0
        name = names[key] = check_key(f"{prefix}{text_of(key)}")
        return name

    def _add(self, value: Any, name: str, numbers: dict[str, float], on_device: OnDevice, depth: int) -> None:
        if hasattr(value, "shape"):
            self._add_array(value, name, numbers, on_device)
        elif isinstance(value, Mapping):
            self._add_all(value, f"{name}/", numbers, on_device, depth + 1)
        elif isinstance(value, list | tuple):
            _check_vector((len(value),))
            keys = getattr(value, "_fields", range(len(value)))
            self._add_all(dict(zip(keys, value, strict=True)), f"{name}/", numbers, on_device, depth + 1)
        else:
            numbers[name] = _number(value)

    def _add_array(self, array: Any, name: str, numbers: dict[str, float], on_device: OnDevice) -> None:
        single = math.prod(array.shape) == 1
        if not single:
            _check_vector(tuple(array.shape))
        names = [name] if single else [f"{name}/{index}" for index in range(array.shape[0])]
        if not getattr(array, "is_cpu", True):
            if array.is_complex():
                raise TypeError("it is complex")
            on_device.append((names, array))
        elif single:
            numbers[name] = _number(array.item())
        else:
            numbers.update(zip(names, [_number(item) for item in array.tolist()], strict=True))

    def _snapshot(self, on_device: OnDevice) -> list[tuple[list[str], "Snapshot"]]:
        from trackhub.device import Snapshot

        try:
            return [([name for names, _ in on_device for name in names], Snapshot([item for _, item in on_device]))]
        except Exception as error:
            if len(on_device) > 1:  # Find the one at fault, and keep the others.
                return [found for entry in on_device for found in self._snapshot([entry])]
            self._refuse(on_device[0][0][0], error)
            return []

    def _resolve(self, record: Scalars, snapshots: list[tuple[list[str], "Snapshot"]]) -> list[Record]:
        for names, snapshot in snapshots:
            try:
                record.values.update(zip(names, [number for part in snapshot.wait() for number in part], strict=True))
            except Exception as error:
                self._refuse(", ".join(names), error)
        return [record] if record.values else []

    def _refuse(self, key: str, error: Exception) -> None:
        self._warn(f"the value of {shortened(key)} cannot be logged: {error}", shortened(key))


class _PastLimit(BaseException):
    """Ends the whole call, where an `Exception` costs one value."""


def _number(value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"a {type(value).__name__} is not a real number" + "; use log_text" * isinstance(value, str))
    return float(value)


def _check_vector(shape: tuple[int, ...]) -> None:
    if len(shape) > 1 or not 0 < shape[0] <= MAX_VECTOR_LENGTH:
        raise ValueError(
            f"its shape is {shape}, and the limit is a vector of {MAX_VECTOR_LENGTH:,}; use log_histogram or log_image"
        )
