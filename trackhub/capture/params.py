"""Turning settings of any make into flat, masked params. A param that cannot be stored costs only itself."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Set
from typing import Any

from trackhub.capture.configs import settings_in, unwrap
from trackhub.capture.limits import (
    MAX_NESTING,
    MAX_PARAMS_BYTES,
    MAX_TEXT_LENGTH,
    MAX_VALUES_PER_CALL,
    MAX_VALUES_PER_PARAM,
    check_key,
    free_key,
    shortened,
    storable_text,
)
from trackhub.capture.room import TOO_DEEP, Room
from trackhub.distributed import get_rank
from trackhub.support.notices import WarnOnce
from trackhub.support.secrets import MASK, NOT_SECRETS_VARIABLE, Masker

MOST_KEYS_NAMED = 10
_VALUE_BYTES = 20  # About what a number takes in the journal.
_SMALL_PARAM_BYTES = 1000
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_Path = tuple[Any, ...]


class ParamCapture:
    """Flattens one logger's params, and tells the user once of each key that it masks, renames or leaves out."""

    def __init__(self) -> None:
        self._warn = WarnOnce()
        self._told: set[tuple[str, str]] = set()

    def flatten(self, params: object) -> dict[str, Any]:
        """Return dotted keys with JSON values, and leave `params` as it is. Raises TypeError if it has no settings."""
        copier = _Copier(settings_in(params))
        tree = copier.tree
        masker = Masker()
        flat: dict[str, Any] = {}
        paths: dict[str, _Path] = {}
        masked_keys, renamed = [], []
        for (path, given), (_, value) in zip(_leaves(tree), _leaves(masker.value(tree)), strict=True):
            wanted = storable_text(".".join(map(str, path)))
            key = free_key(wanted, flat, "#")
            if key != wanted:
                renamed.append(f"{_subscripts(path)} is {shortened(key)}, beside {_subscripts(paths[wanted])}")
            if value != given or value == MASK:
                masked_keys.append(shortened(key))
            flat[key], paths[key] = value, path
        self._tell("these params are left out: {}", [masker.text(problem) for problem in copier.left_out])
        self._tell("two params would share a key, so {}", renamed)
        advice = f"list any that is no secret in the environment variable {NOT_SECRETS_VARIABLE}"
        self._tell(f"secrets in these params are stored as {MASK}: {{}} ({advice})", masked_keys, most=100)
        return flat

    def _tell(self, template: str, items: list[str], most: int = MOST_KEYS_NAMED) -> None:
        """Warn in one message of the items that are new."""
        new = [item for item in items if (template, item) not in self._told]
        if not new or get_rank() != 0:
            return
        self._told.update((template, item) for item in new)
        listing = ", ".join(new[:most])
        if len(new) > most:
            listing += f" and {len(new) - most:,} more"
        self._warn(template.format(listing))


def _leaves(tree: dict[Any, Any], path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, (*path, name))
        else:
            yield (*path, name), value


def _subscripts(path: _Path) -> str:
    return "".join(f"[{shortened(name)}]" for name in path)


class _PastLimit(ValueError):
    """A param passes a limit. The message says which."""


class _Copier:
    """Copies one call's settings into JSON's types. A mapping is a section, and any other value is one param."""

    def __init__(self, settings: Mapping[Any, Any]) -> None:
        self.tree: dict[Any, Any] = {}
        self.left_out: list[str] = []
        self._room = Room(len(settings))
        self._values = self._characters = 0  # Of the param that is being copied.
        self._bytes = 0  # Of those before it.
        if len(settings) > MAX_VALUES_PER_CALL:
            self.left_out.append(f"all after the first {MAX_VALUES_PER_CALL:,}, which is the limit in one call")
        self._add_params(self.tree, settings, "")
        for key, parent, name, section in self._room:
            self._add_params(parent[name], section, f"{key}.")
        for (key, parent, name, _), reason in self._room.left_out:
            del parent[name]
            self.left_out.append(f"{shortened(key)} ({reason})")

    def _add_params(self, section: dict[Any, Any], settings: Mapping[Any, Any], prefix: str) -> None:
        for name in itertools.islice(settings, MAX_VALUES_PER_CALL):
            key = f"{prefix}{name!s}"
            try:
                check_key(key)
                original = settings[name]
                value = unwrap(original)
                if isinstance(value, Mapping):
                    self._room.offer(original, len(value), (key, section, name, value))
                    section[name] = {}
                else:
                    self._values, self._characters = 1, 0
                    section[name] = self._copy(value, len(self._room.enclosing))
                    self._bytes += self._size()
            except Exception as error:  # Reading a value runs the user's code, which may raise anything.
                reason = str(error) if isinstance(error, _PastLimit) else f"{type(error).__name__}: {str(error)[:200]}"
                self.left_out.append(f"{shortened(key)} ({reason})")

    def _copy(self, value: Any, depth: int) -> Any:
        """Copy a param, or an item of one. A list pays for its items before they are read."""
        if hasattr(value, "tolist"):
            more = math.prod(max(size, 1) for size in getattr(value, "shape", ())) - 1
            self._count(values=more)  # A tensor or array is not read unless it fits.
            self._values -= more  # Its lists are counted below.
            value = value.tolist()
        if not isinstance(value, Mapping | list | tuple | Set):
            return self._scalar(value)
        if depth >= MAX_NESTING:
            raise _PastLimit(TOO_DEEP)
        self._count(values=max(len(value) - 1, 0))
        if isinstance(value, Mapping):
            copy: dict[str, Any] = {}
            for name in value:
                copy[free_key(self._scalar(str(name)), copy, "#")] = self._copy(unwrap(value[name]), depth + 1)
            return copy
        items = sorted(value, key=str) if isinstance(value, Set) else value
        return [self._copy(unwrap(item), depth + 1) for item in items]

    def _scalar(self, value: Any) -> Any:
        if value is None or type(value) is bool or (type(value) is int and abs(value) < 2**63):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return float(value)
        if isinstance(value, bytes | bytearray):
            value = value[: MAX_TEXT_LENGTH + 1]  # That is enough to be refused.
        # An address would differ in each process, and look like a changed param after every resume.
        text = value if isinstance(value, str) else _ADDRESS.sub("", str(value))
        self._count(characters=len(text))
        return storable_text(text)

    def _count(self, values: int = 0, characters: int = 0) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES_PER_PARAM:
            raise _PastLimit(f"it passes the limit of {MAX_VALUES_PER_PARAM:,} values")
        if self._characters > MAX_TEXT_LENGTH:
            raise _PastLimit(f"it passes the limit of {MAX_TEXT_LENGTH:,} characters")
        if self._bytes > MAX_PARAMS_BYTES and self._size() > _SMALL_PARAM_BYTES:
            raise _PastLimit(f"it is large, and the call's params have passed the limit of {MAX_PARAMS_BYTES:,} bytes")

    def _size(self) -> int:
        return _VALUE_BYTES * self._values + self._characters
