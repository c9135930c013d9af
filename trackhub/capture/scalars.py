"""Whatever a user logs as metrics, into flat numbers."""

import math
from collections import defaultdict
from collections.abc import Mapping
from enum import Enum
from functools import partial
from itertools import chain, count, islice
from numbers import Number
from typing import TYPE_CHECKING, Any

from trackhub.capture.limits import MAX_NESTING, MAX_VALUES_PER_CALL, MAX_VECTOR_LENGTH, check_key, shortened
from trackhub.capture.recorder import POINT_BYTES, Deferred
from trackhub.capture.room import Room
from trackhub.distributed import held_here
from trackhub.journal.records import Scalars, Summary
from trackhub.support.notices import WarnOnce

if TYPE_CHECKING:
    from trackhub.device import Snapshot

SNAPSHOT_BYTES = 2_000
_ADVICE = {
    "str": "log_text",
    "DataFrame": "log_table",
    "Table": "log_table",
    "Image": "log_image",
    "Figure": "log_image",
    "Histogram": "log_histogram",
    "Audio": "log_audio",
    "Video": "log_video",
}
"""The method for each kind of value that is no number, by the name of its class, so that W&B's count too."""

Numbers = dict[str, float]
OnDevice = list[tuple[list[str], Any]]
"""Tensors that are not on the host, each with the names of its elements."""


def is_scalar(value: Any) -> bool:
    """Return whether this is a number, or a tensor or array with one element."""
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple):
        return shape.count(1) == len(shape)
    return isinstance(value, Number)


def text_of(key: object) -> object:
    """Return the value of a string enum, whose own text would be its class and name, and any other key as it is."""
    return key.value if isinstance(key, Enum) and isinstance(key, str) else key


class ScalarCapture:
    """Flattens nested mappings and vectors into numbers under `a/b` keys. It waits for no device.

    This runs in every logged step, so it remembers each key's name, and floats take the shortest way.
    """

    def __init__(self) -> None:
        self._names: dict[str, dict[Any, str]] = defaultdict(dict)
        """For each prefix, the full name of each key that has come under it."""
        self._known_names = 0
        self._warn_of_value = WarnOnce()
        self._warn = WarnOnce()

    def fill(self, record: Scalars | Summary, values: Mapping[Any, Any]) -> Scalars | Summary | Deferred | None:
        """Put the values into an empty record. Returns what to queue, or None if no value could be logged."""
        on_device: OnDevice = []
        try:
            self._add_all(values, "", record.values, on_device, 0)
        except _PastLimit:
            record.values.clear()
            on_device.clear()
            self._add_what_fits(values, record.values, on_device)
        if not on_device:
            return record if record.values else None
        snapshots = self._snapshot(record.values, on_device)
        return Deferred(
            partial(self._resolve, record, snapshots),
            record._points,
            SNAPSHOT_BYTES + POINT_BYTES * record._points,
            lambda: all(snapshot.is_ready() for _, snapshot in snapshots),
        )

    def _add_all(
        self, values: Mapping[Any, Any], prefix: str, numbers: Numbers, on_device: OnDevice, depth: int
    ) -> None:
        if depth > MAX_NESTING or len(values) > MAX_VALUES_PER_CALL:
            raise _PastLimit
        names = self._names[prefix]
        for key, value in values.items():
            try:
                name = names.get(key) or self._learn(names, prefix, key)
                kind = type(value)
                if kind is float and name not in numbers:
                    numbers[name] = value
                elif kind is dict:
                    self._add_all(value, f"{name}/", numbers, on_device, depth + 1)
                else:
                    self._add(value, name, numbers, on_device, depth)
            except Exception as error:
                self._refuse(f"{prefix}{key}", error)
        if len(numbers) > MAX_VALUES_PER_CALL:
            raise _PastLimit

    def _add_what_fits(self, values: Mapping[Any, Any], numbers: Numbers, on_device: OnDevice) -> None:
        """Add the values of a call that passes a limit, but for its largest and its too deeply nested ones."""
        if len(values) > MAX_VALUES_PER_CALL:
            self._warn(f"a call has more keys than the limit of {MAX_VALUES_PER_CALL:,} values; its last are left out")
        room = Room(len(values))
        for name, part in chain([("", values)], room):
            if hasattr(part, "shape"):
                self._add_all({name: part}, "", numbers, on_device, 0)
                continue
            prefix = f"{name}/" if name else ""
            for key, value in islice(_by_key(part).items(), MAX_VALUES_PER_CALL):
                if _is_part(value):
                    room.offer(value, len(value), (f"{prefix}{text_of(key)}", value))
                else:
                    self._add_all({key: value}, prefix, numbers, on_device, 0)
        for (name, _), reason in room.left_out[:1]:
            others = f" (nor can {len(room.left_out) - 1:,} more)" if len(room.left_out) > 1 else ""
            self._refuse(name, reason + others)

    def _learn(self, names: dict[Any, str], prefix: str, key: object) -> str:
        name = check_key(f"{prefix}{text_of(key)}")
        if isinstance(key, str):  # Only text is remembered: as keys of a dict, 1, 1.0 and True are all the same.
            names[key] = name
            self._known_names += 1
        if self._known_names > MAX_VALUES_PER_CALL:  # Keys that never repeat must not pile up.
            self._names, self._known_names = defaultdict(dict), 0
        return name

    def _add(self, value: Any, name: str, numbers: Numbers, on_device: OnDevice, depth: int) -> None:
        if hasattr(value, "device_mesh"):
            value = held_here(value)
        if getattr(value, "is_cpu", False) is True and not value.ndim:
            numbers[self._free_name(name, numbers)] = float(value.item())
        elif type(value).__name__ in _ADVICE:
            raise TypeError(f"a {type(value).__name__} is not a real number; use {_ADVICE[type(value).__name__]}")
        elif hasattr(value, "shape"):
            self._add_array(value, name, numbers, on_device)
        elif isinstance(value, Mapping):
            self._add_all(value, f"{name}/", numbers, on_device, depth + 1)
        elif isinstance(value, list | tuple):
            _check_vector((len(value),))
            self._add_all(_by_key(value), f"{name}/", numbers, on_device, depth + 1)
        else:
            numbers[self._free_name(name, numbers)] = _number(value)

    def _add_array(self, array: Any, name: str, numbers: Numbers, on_device: OnDevice) -> None:
        is_single = math.prod(array.shape) == 1
        if is_single:
            names = [name]
        else:
            _check_vector(tuple(array.shape))
            if len(numbers) + array.shape[0] > MAX_VALUES_PER_CALL:
                raise _PastLimit
            names = [f"{name}/{index}" for index in range(array.shape[0])]
        names = [self._free_name(name, numbers) for name in names]
        if not getattr(array, "is_cpu", True):
            if array.is_complex():
                raise TypeError("it is complex")
            numbers.update(dict.fromkeys(names, math.nan))  # This keeps the names until the values arrive.
            on_device.append((names, array))
            return
        if hasattr(array, "filled"):  # A masked element of numpy's has no value, though `item` would say 0.
            array = array.astype(float).filled(math.nan)
        elements = [array.item()] if is_single else array.tolist()
        numbers.update(zip(names, [_number(element) for element in elements], strict=True))

    def _free_name(self, name: str, numbers: Numbers) -> str:
        """Return the name, or another if two keys of one call flatten to it, as `a/b` and `b` within `a` do."""
        if name not in numbers:
            return name
        other = next(other for other in (f"{name}_{number}" for number in count(2)) if other not in numbers)
        self._warn(f"two values of one call are both named {shortened(name)}, so the second is {shortened(other)}")
        return other

    def _snapshot(self, numbers: Numbers, on_device: OnDevice) -> list[tuple[list[str], "Snapshot"]]:
        from trackhub.device import Snapshot

        all_names = [name for names, _ in on_device for name in names]
        try:
            return [(all_names, Snapshot([tensor for _, tensor in on_device]))]
        except Exception as error:
            if len(on_device) > 1:  # Find the one at fault, and keep the others.
                return [found for entry in on_device for found in self._snapshot(numbers, [entry])]
            self._withdraw(numbers, all_names, error)
            return []

    def _resolve(self, record: Scalars | Summary, snapshots: list[tuple[list[str], "Snapshot"]]) -> list[Any]:
        for names, snapshot in snapshots:
            try:
                elements = [element for tensor in snapshot.wait() for element in tensor]
                record.values.update(zip(names, elements, strict=True))
            except Exception as error:
                self._withdraw(record.values, names, error)
        return [record] if record.values else []

    def _withdraw(self, numbers: Numbers, names: list[str], error: Exception) -> None:
        for name in names:
            del numbers[name]
        self._refuse(", ".join(names), error)

    def _refuse(self, key: str, error: Exception | str) -> None:
        self._warn_of_value(f"the value of {shortened(key)} cannot be logged: {error}", shortened(key))


class _PastLimit(BaseException):
    """Ends the quick way through a call, where an `Exception` costs one value."""


def _is_part(value: Any) -> bool:
    """Return whether this is a mapping, or a vector that can be logged."""
    shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", None)
    is_vector = isinstance(shape, tuple) and len(shape) == 1 and 0 < shape[0] <= MAX_VECTOR_LENGTH
    return is_vector or isinstance(value, Mapping)


def _by_key(part: Any) -> Mapping[Any, Any]:
    if isinstance(part, Mapping):
        return part
    return dict(zip(getattr(part, "_fields", range(len(part))), part, strict=True))


def _number(value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"a {type(value).__name__} is not a real number")
    return float(value)


def _check_vector(shape: tuple[int, ...]) -> None:
    if 0 in shape:
        raise ValueError("it is empty")
    if len(shape) > 1 or shape[0] > MAX_VECTOR_LENGTH:
        raise ValueError(
            f"its shape is {shape}, and the limit is a vector of {MAX_VECTOR_LENGTH:,}; use log_histogram or log_image"
        )
