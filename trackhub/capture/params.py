"""Turning settings of any make into flat, masked params. A param that cannot be stored costs only itself."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Set
from typing import Any

from trackhub.capture.configs import settings_in, unwrap
from trackhub.capture.limits import (
    MAX_NESTING,
    MAX_TEXT_LENGTH,
    MAX_VALUES_PER_CALL,
    check_key,
    shortened,
    storable_text,
)
from trackhub.distributed import get_rank
from trackhub.support.notices import WarnOnce
from trackhub.support.secrets import MASK, NOT_SECRETS_VARIABLE, Masker

MOST_KEYS_NAMED = 10
_MOST_REFUNDS = 10  # Each one allows the work of another full-sized copy.
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class ParamCapture:
    """Flattens one logger's params, and tells the user once of each key that it masks, renames or leaves out."""

    def __init__(self) -> None:
        self._warn = WarnOnce()
        self._told: set[tuple[str, str]] = set()

    def flatten(self, params: object) -> dict[str, Any]:
        """Return dotted keys with JSON values, and leave `params` as it is. Raises TypeError if it has no settings."""
        copier = _Copier()
        tree = copier.copy_settings(settings_in(params))
        masker = Masker()
        flat: dict[str, Any] = {}
        paths: dict[str, tuple[str, ...]] = {}
        masked_keys = []
        for (path, given), (_, value) in zip(_leaves(tree), _leaves(masker.value(tree)), strict=True):
            wanted = ".".join(path)
            key = _free_key(wanted, flat)
            if key != wanted:
                copier.renamed.append(f"{_subscripts(path)} is {shortened(key)}, beside {_subscripts(paths[wanted])}")
            if value != given or value == MASK:
                masked_keys.append(shortened(key))
            flat[key], paths[key] = value, path
        self._tell("these params are left out: {}", [masker.text(problem) for problem in copier.left_out])
        self._tell("two params would share a key, so {}", copier.renamed)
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


def _leaves(tree: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, (*path, name))
        else:
            yield (*path, name), value


def _free_key(key: str, taken: Mapping[str, Any]) -> str:
    numbered = (f"{key}#{number}" for number in itertools.count(2))
    return next(option for option in itertools.chain([key], numbered) if option not in taken)


def _subscripts(path: tuple[str, ...]) -> str:
    return "".join(f"[{shortened(name)}]" for name in path)


class _Unstorable(ValueError):
    """A param passes a limit. The message says which."""


class _Allowance:
    """How much one call may still hold, of values or of characters.

    Small params may go a tenth past the limit, so that a large one which just fits does not crowd them out.
    """

    def __init__(self, limit: int, unit: str, small: int) -> None:
        self.used = 0
        self._limit = limit
        self._unit = unit
        self._small = small
        self._used_before_param = 0

    def start_param(self) -> None:
        self._used_before_param = self.used

    def check(self, amount: int) -> None:
        is_small = self.used + amount - self._used_before_param <= self._small
        limit = self._limit + self._limit // 10 if is_small else self._limit
        if self.used + amount > limit:
            raise _Unstorable(f"it passes the limit of {self._limit:,} {self._unit} in one call")

    def take(self, amount: int) -> None:
        self.check(amount)
        self.used += amount


class _Copier:
    """Copies one call's settings into JSON's types, within the limits.

    A section or list pays for its items before they are copied, so one that is too large is refused at once.
    """

    def __init__(self) -> None:
        self.left_out: list[str] = []
        self.renamed: list[str] = []
        self._values = _Allowance(MAX_VALUES_PER_CALL, "values", small=100)
        self._characters = _Allowance(MAX_TEXT_LENGTH, "characters", small=1000)
        self._enclosing: list[int] = []  # The ids of the objects that the current value is inside.

    def copy_settings(self, settings: Mapping[Any, Any]) -> dict[str, Any]:
        if len(settings) > MAX_VALUES_PER_CALL:
            self.left_out.append(f"all after the first {MAX_VALUES_PER_CALL:,}, which is the limit in one call")
        self._values.take(min(len(settings), MAX_VALUES_PER_CALL))
        self._enclosing.append(id(settings))
        return self._section(settings, "", in_list=False)

    def _section(self, settings: Mapping[Any, Any], prefix: str, in_list: bool) -> dict[str, Any]:
        """Copy a mapping. Each of its items is a param of its own, unless the mapping is part of a list."""
        section: dict[str, Any] = {}
        given_names: dict[str, Any] = {}
        for given in itertools.islice(settings, MAX_VALUES_PER_CALL):
            wanted = storable_text(str(given))
            name = _free_key(wanted, section)
            key = prefix + name
            if name != wanted:  # As 1 and "1" are.
                self.renamed.append(f"{shortened(given)} is {shortened(key)}, beside {shortened(given_names[wanted])}")
            given_names[name] = given
            if in_list:
                section[name] = self._copy(settings[given], key, in_list)
            else:
                self._add_param(section, name, key, settings, given)
        return section

    def _add_param(self, section: dict[str, Any], name: str, key: str, settings: Mapping[Any, Any], given: Any) -> None:
        used = self._values.used, self._characters.used
        self._values.start_param()
        self._characters.start_param()
        try:
            check_key(key)
            section[name] = self._copy(settings[given], key, in_list=False)
        except Exception as error:  # Reading a value runs the user's code, which may raise anything.
            reason = str(error) if isinstance(error, _Unstorable) else f"{type(error).__name__}: {str(error)[:200]}"
            self.left_out.append(f"{shortened(key)} ({reason})")
            if len(self.left_out) <= _MOST_REFUNDS:
                self._values.used, self._characters.used = used

    def _copy(self, given: Any, key: str, in_list: bool) -> Any:
        if given is None or type(given) in (bool, int, float, str):
            return self._scalar(given)
        if id(given) in self._enclosing:
            raise _Unstorable("it contains itself")
        value = unwrap(given)
        if hasattr(value, "tolist"):  # A tensor or array, which is not read unless it fits.
            self._values.check(math.prod(getattr(value, "shape", ())))
            value = value.tolist()
        if not isinstance(value, Mapping | list | tuple | Set):
            return self._scalar(value)
        if len(self._enclosing) >= MAX_NESTING:
            raise _Unstorable(f"it is nested deeper than the limit of {MAX_NESTING}")
        self._values.take(len(value))
        self._enclosing.append(id(given))
        try:
            if isinstance(value, Mapping):
                return self._section(value, f"{key}.", in_list)
            items = sorted(value, key=str) if isinstance(value, Set) else value
            return [self._copy(item, key, in_list=True) for item in items]
        finally:
            self._enclosing.pop()

    def _scalar(self, value: Any) -> Any:
        if value is None or type(value) is bool or (type(value) is int and abs(value) < 2**63):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return float(value)
        # An address would differ in each process, and look like a changed param after every resume.
        text = value if isinstance(value, str) else _ADDRESS.sub("", str(value))
        self._characters.take(len(text))
        return storable_text(text)
