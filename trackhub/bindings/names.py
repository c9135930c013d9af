"""Shortening an engine's names for its values, so that two never become one."""

from collections.abc import Callable, Mapping
from typing import Any


class ShortNames:
    """Gives each name a key of its own, and keeps to it: its short form if that is free, or else the name itself."""

    def __init__(self, shorten: Callable[[str], str]) -> None:
        self._shorten = shorten
        self._keys: dict[str, str] = {}
        self._taken: set[str] = set()

    def rename(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values under their keys."""
        for name in values:
            if name not in self._keys:
                self._keys[name] = self._free_key(name, values)
                self._taken.add(self._keys[name])
        return {self._keys[name]: value for name, value in values.items()}

    def _free_key(self, name: str, values: Mapping[str, Any]) -> str:
        key = self._shorten(name)
        if key in values or key in self._taken:
            key = name
        while key in self._taken:  # A longer name came first, and was shortened to this one.
            key = f"other/{key}"
        return key
