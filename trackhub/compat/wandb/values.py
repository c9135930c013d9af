"""Sorting the values of `wandb.log` into kinds of record."""

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import PIL.Image

from trackhub.capture.limits import MAX_NESTING, MAX_VALUES_PER_CALL, MAX_VECTOR_LENGTH, free_key
from trackhub.compat.wandb.charts import Maker
from trackhub.compat.wandb.data_types import Html, Image, Media, Table, as_ours, is_real, log_several
from trackhub.compat.wandb.mappings import is_same
from trackhub.compat.wandb.real_run import sdk_run_of
from trackhub.loggers.hub import HubLogger
from trackhub.support.notices import WarnOnce

LONGEST_LIST = 32
"""W&B makes a histogram of an array with more elements."""
_PLAIN_NUMBERS = frozenset({float, int})
_PLAIN_KEYS = frozenset({str})
_HAVE_RECORDS = ("Image", "Histogram", "Table", "Audio", "Video")


class Rows:
    """Logs the parts of a run's rows that are not numbers. One that cannot be logged costs a warning."""

    def __init__(self, logger: HubLogger) -> None:
        self.sections: set[str] = set()
        """The keys that a mapping was logged under."""
        self._logger = logger
        self._tables: dict[str, Table] = {}
        """The last under each key."""
        self._grown_at: dict[str, int] = {}
        """The last step of each table that was stored in parts."""
        self._warn = WarnOnce()

    def flattened(self, values: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
        """Yield each value of nested mappings under a dotted key, as W&B names them."""
        for key, value in values.items():
            is_mapping = type(value) is not float and isinstance(value, Mapping)
            if is_mapping and depth < MAX_NESTING and len(value) < MAX_VALUES_PER_CALL:
                self.sections.add(f"{prefix}{key}")
                yield from self.flattened(value, f"{prefix}{key}.", depth + 1)
            else:
                yield f"{prefix}{key}", value

    def log_media(self, row: Mapping[Any, Any], step: int, last_values: dict[str, Any]) -> dict[str, Any]:
        """Log all in a row that is not a number, and return the rest. Numbers and texts also go to `last_values`."""
        if _PLAIN_NUMBERS.issuperset(map(type, row.values())) and _PLAIN_KEYS.issuperset(map(type, row)):
            last_values.update(row)
            return dict(row)
        numbers: dict[str, Any] = {}
        for path, value in self.flattened(row):
            key = free_key(path, numbers, "_")  # As with `a.b` beside `b` within `a`.
            if type(value) is float or type(value) is int:
                numbers[key] = last_values[key] = value
                continue
            try:
                if value is not None and not self._log_if_media(value, key, step):
                    numbers[key], last_values[key] = _as_vectors(value), _kept_copy(value)
            except Exception as error:
                self._warn(f"{key!r} is left out: {error}", key)
            if isinstance(value, str):
                last_values[key] = value
        return numbers

    def log_whole_tables(self) -> None:
        """Log each table that has grown, with all its rows."""
        for key, step in self._grown_at.items():
            self._tables[key]._log_to(self._logger, key, step)

    def _log_if_media(self, given: Any, key: str, step: int) -> bool:
        logger, value = self._logger, as_ours(given)
        first = given[0] if isinstance(given, list | tuple) and given else given
        kept = value[0] if isinstance(value, list) and value else value
        sdk_run = sdk_run_of(logger) if _looks_better_in_wandb(given) else None
        if sdk_run is not None:
            sdk_run.log({key: given, "global_step": step})
            key += "/plain" if isinstance(kept, Image | Html) else ""  # Or its delivery would replace the real one.
        if isinstance(value, Table):
            self._log_table(value, key, step)
        elif isinstance(value, Media):
            value._log_to(logger, key, step)
        elif isinstance(value, str | os.PathLike):
            logger.log_text(key, os.fspath(value), step)
        elif isinstance(value, list | tuple) and value and all(isinstance(item, Media) for item in value):
            log_several(value, logger, key, step)
        elif isinstance(value, list | tuple) and value and all(isinstance(item, str) for item in value):
            logger.log_text(key, "\n".join(value), step)
        elif isinstance(first, Maker):
            raise TypeError(f"wandb.{first._name} needs the real wandb package for this")
        elif is_real(first):
            if sdk_run is None:
                raise TypeError(f"a wandb.{type(first).__name__} can go only to the backend 'wandb'")
        elif hasattr(value, "savefig"):
            logger.log_image(key, value.gcf() if hasattr(value, "gcf") else value, step)
        elif isinstance(value, PIL.Image.Image):
            logger.log_image(key, value, step)
        elif hasattr(value, "itertuples"):
            logger.log_table(key, value, step)
        elif _is_distribution(value):
            logger.log_histogram(key, value, step)
        else:
            return False
        return True

    def _log_table(self, table: Table, key: str, step: int) -> None:
        """Log only the new rows of a table that begins with all those of the last one."""
        last = self._tables.get(key)
        known = len(last.data) if last and last.columns == table.columns else 0
        may_have_grown = len(table.data) > known or key in self._grown_at
        if last is None or not known or not may_have_grown or not is_same(last.data, table.data[:known]):
            self._tables[key] = Table._own(table.columns, table.data)
            self._grown_at.pop(key, None)
            table._log_to(self._logger, key, step)
        elif len(table.data) > known:
            added = Table._own(table.columns, table.data[known:])
            last.data += added.data
            self._grown_at[key] = step
            added._log_to(self._logger, key, step)


def _is_distribution(value: Any) -> bool:
    """Whether a value has too many numbers for a curve each."""
    if isinstance(value, list | tuple):
        return len(value) > MAX_VECTOR_LENGTH
    return math.prod(getattr(value, "shape", ())) > LONGEST_LIST


def _as_vectors(value: Any) -> Any:
    """Return a small matrix as a list of its rows, which the logger takes, and any other value as it is."""
    is_matrix = getattr(value, "ndim", 0) > 1 and math.prod(value.shape) > 1
    return [_as_vectors(row) for row in value] if is_matrix else value


def _looks_better_in_wandb(value: Any) -> bool:
    """Whether W&B has a form of its own for a value, which no kind of record can give it."""
    if isinstance(value, list | tuple):
        return bool(value) and is_real(value[0]) and any(map(_looks_better_in_wandb, value))
    if not is_real(value):
        return type(value).__module__.startswith("plotly")
    has_layers = getattr(value, "_boxes", None) or getattr(value, "_masks", None)
    return bool(has_layers) or type(value).__name__ not in _HAVE_RECORDS


def _kept_copy(value: Any) -> Any:
    """Return a logged number in a form that holds no graph, and that the script cannot change."""
    if hasattr(value, "detach"):
        single = value.detach().squeeze()
        return single.item() if single.is_cpu and not single.ndim else single.clone()
    return value.copy() if hasattr(value, "shape") else value
