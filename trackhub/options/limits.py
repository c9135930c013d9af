"""How large options may be. Aliases, includes and references all let a few lines stand for billions of values."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from trackhub.options.errors import Sources
from trackhub.options.trees import dotted

MAX_SIZE = 10_000_000
"""In characters of text and dotted keys. Values and files take time to read, and so count for more."""
VALUE_SIZE = 100
LEAST_FILE_SIZE = 10_000
MAX_DEPTH = 50

TOO_LARGE = f"the options pass the limit of {MAX_SIZE:,} characters, where each value counts as {VALUE_SIZE} more"
TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels, or contains itself"


class Budget:
    """Counts values while they are expanded, and raises an `OptionsError` at the first one past a limit."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._size = 0

    def count(self, key: str, depth: int, characters: int = 0) -> None:
        """Count one value, list or section, and the characters of its text and its key."""
        self._size += VALUE_SIZE + characters + len(key)
        if self._size > MAX_SIZE:
            raise self._sources.mistake(key, TOO_LARGE)
        if depth > MAX_DEPTH:
            raise self._sources.mistake(key, TOO_DEEP)

    def copy(self, value: Any, key: str = "", depth: int = 0) -> Any:
        """Count all that is in a value, and return it as new dicts and lists, with paths as text."""
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, str | bytes):
            self.count(key, depth, len(value))
            return value
        self.count(key, depth)
        if isinstance(value, Mapping):
            return {name: self.copy(item, dotted(key, name), depth + 1) for name, item in value.items()}
        if isinstance(value, Sequence):
            return [self.copy(item, key, depth + 1) for item in value]
        return value
