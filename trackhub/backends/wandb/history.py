"""The rows of a W&B run, and the axis that each key is plotted on.

W&B drops a row whose own step goes back. So the step travels as a value, and each key is plotted on that.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from trackhub.backends.failures import rejecting
from trackhub.journal.records import Scalars

STEP = "global_step"
MACHINE = "machine_stats/"
"""Stands for `system/`, below which W&B's page shows no key."""
AGE = f"{MACHINE}seconds"
SAME_ROW_SECONDS = 0.01


def shown_key(key: str) -> str:
    """Return the key under which W&B shows a curve."""
    return MACHINE + key.removeprefix("system/") if key.startswith("system/") else key


def joined_rows(batch: Sequence[Scalars]) -> Iterator[Scalars]:
    """Join what was logged together for one step, since a row costs the same whatever it holds."""
    if not batch:
        return
    row = Scalars(batch[0].time, batch[0].step, {})
    for record in batch:
        is_same_moment = record.step == row.step and record.time - row.time <= SAME_ROW_SECONDS
        if not (is_same_moment and row.values.keys().isdisjoint(record.values)):
            yield row
            row = Scalars(record.time, record.step, {})
        row.values.update(record.values)
    yield row


class History:
    """Writes the rows of one run of the SDK. The chosen axes are kept in the backend's notes, for the next one."""

    def __init__(self, notes: dict[str, str]) -> None:
        self._notes = notes
        self._defined_keys: set[str] = set()
        self._dotted_axes: dict[str, str] = {}
        """By key, for axes with a dot. The SDK would look for those in a nested value, and add a 0 to each row."""
        self._latest: dict[str, Any] = {}

    def log(self, sdk_run: Any, values: Mapping[str, Any], step: int, time: float, step_key: str) -> None:
        """Write a row, with its step under `step_key`."""
        values = {shown_key(key): value for key, value in values.items()}
        with rejecting("W&B"):
            self._define_new(sdk_run, values, step_key)
            self._latest |= {key: value for key, value in values.items() if "." in key and type(value) is float}
            axes = {self._dotted_axes[key] for key in values.keys() & self._dotted_axes.keys()}
            positions = {axis: self._latest[axis] for axis in axes & self._latest.keys()}
            sdk_run.log({**positions, **values, step_key: step, "_timestamp": time})

    def log_for_script(
        self, sdk_run: Any, data: Mapping[str, Any], step: int | None = None, commit: bool | None = None
    ) -> None:
        """Stand in for the run's `log`. Our rows have moved W&B's own step on, so the script's goes as a value too."""
        if step is not None:
            self._define_new(sdk_run, data, STEP)
            data, commit = {STEP: step, **data}, True
        type(sdk_run).log(sdk_run, data, commit=commit)

    def _define_new(self, sdk_run: Any, values: Mapping[str, Any], step_key: str) -> None:
        for key in values.keys() - self._defined_keys:
            if key != STEP and "*" not in key:  # A script's keys are not renamed, and the SDK reads patterns.
                self._define(sdk_run, key, self._axis_of(key) or step_key)

    def _define(self, sdk_run: Any, key: str, axis: str) -> None:
        sdk_run.define_metric(key, step_metric=axis, step_sync="." not in axis, overwrite=key in self._defined_keys)
        self._defined_keys.add(key)
        self._dotted_axes.pop(key, None)
        if "." in axis:
            self._dotted_axes[key] = axis

    def set_axis(self, sdk_run: Any, pattern: str, axis: str, plain_key: str | None) -> None:
        """Plot the keys that match a pattern on another curve. `plain_key` is the key, if the pattern names one."""
        others = [choice for choice in self._choices() if choice[0] != pattern]
        self._notes["axes"] = json.dumps([*others, [pattern, shown_key(axis)]])
        keys = [*self._defined_keys] if plain_key is None else {*self._defined_keys, shown_key(plain_key)}
        with rejecting("W&B"):
            for key in keys:
                if chosen := self._axis_of(key):
                    self._define(sdk_run, key, chosen)

    def _choices(self) -> list[list[str]]:
        return list(json.loads(self._notes.get("axes", "[]")))

    def _axis_of(self, key: str) -> str | None:
        """Return the curve that was last chosen for a key. W&B's own patterns know only a final `*`."""
        for pattern, axis in reversed(self._choices()):
            if fnmatchcase(key, shown_key(pattern)) and key != axis:
                return axis
        return None
