"""Masking texts and nested values."""

import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trackhub.support.secrets.forms import mask_by_form
from trackhub.support.secrets.names import Names, Risk
from trackhub.support.secrets.texts import NAME, mask_by_name
from trackhub.support.secrets.values import MASK, PLAIN_WORD, SHORTEST_KNOWN_SECRET, is_secret_value


class Masker:
    """Replaces secrets by `MASK`, in texts and in nested values.

    It also finds, anywhere, the secrets that the environment, the command line and `settings` hold. Without `ambient`
    it ignores the environment and the command line, and so gives the same result in every process.
    """

    def __init__(self, *, ambient: bool = True, settings: Mapping[Any, Any] | None = None) -> None:
        self._names = Names(os.environ if ambient else {})
        named = list(_named_strings(settings or {}))
        if ambient:
            flags = [word.partition("=") for word in sys.argv]
            named += os.environ.items()
            named += [(name, value) for name, _, value in flags]
            named += [(flag, value) for flag, value in itertools.pairwise(sys.argv) if _is_flag_of(flag, value)]
        known = {value for name, value in named if self._is_secret_anywhere(name, value)}
        self._known = sorted(known, key=len, reverse=True)

    def text(self, text: str) -> str:
        """Return a text with its secrets masked. It may be prose, code, a command line, a diff or a config file."""
        for secret in self._known:
            text = text.replace(secret, MASK)
        return mask_by_name(mask_by_form(text), self._names)

    def value(self, value: Any, name: str = "", *, secret: bool = False) -> Any:
        """Return a masked copy of a value, or of the mappings and lists that hold some. `name` may be a dotted path.

        With `secret`, every string in it is masked.
        """
        if isinstance(value, Mapping):
            return {key: self.value(item, _name_in(value, key, name), secret=secret) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return self._masked_list(value, name, secret)
        if self._names.is_declared_ordinary(name):
            return value
        if isinstance(value, str):
            risk = Risk.ALWAYS if secret else self._names.risk_of(name)
            return MASK if is_secret_value(name, value, risk) else self.text(value)
        is_secret_number = name.lower().endswith(("password", "passwd")) or self._names.is_declared_secret(name)
        return MASK if type(value) in (int, float) and is_secret_number else value

    def _is_secret_anywhere(self, name: str, value: str) -> bool:
        if len(value) < SHORTEST_KNOWN_SECRET:
            return False
        risk = self._names.risk_of(name)
        if risk is Risk.ALWAYS and self._names.risk_of(name.rpartition(".")[2]) is Risk.NONE:
            # Only its section is secret, and that may hold a user's name or a region too.
            return self._names.is_declared_secret(name) or not PLAIN_WORD.fullmatch(value)
        return is_secret_value(name, value, risk)

    def _masked_list(self, items: Sequence[Any], name: str, secret: bool) -> list[Any]:
        masked = [self.value(item, name, secret=secret) for item in items]
        for index in range(1, len(items)):
            if self._follows_its_name(items, index):
                masked[index] = MASK
        return masked

    def _follows_its_name(self, items: Sequence[Any], index: int) -> bool:
        """Return whether an item is a secret that the one before it names, as in a command line or a header."""
        name, value = items[index - 1], items[index]
        if not (isinstance(name, str) and isinstance(value, str) and NAME.fullmatch(name)):
            return False
        risk = self._names.risk_of(name)
        is_header = len(items) == 2 and name[0].isupper() and name != "Token"
        is_override = "." in name and index % 2 == 1
        if risk is not Risk.NONE and not (_is_flag_of(name, value) or is_header or is_override):
            risk = Risk.IF_RANDOM  # It may be a list of names, such as columns.
        return is_secret_value(name, value, risk)


def _is_flag_of(flag: str, value: str) -> bool:
    return flag.startswith("-") and "=" not in flag and not value.startswith("--")


def _name_in(mapping: Mapping[Any, Any], key: object, section: str) -> str:
    """Return the dotted name of a mapping's item. In `{"name": "HF_TOKEN", "value": ...}` a sibling gives it."""
    name = f"{section}.{key}" if section else str(key)
    if key in ("value", "Value"):
        for label in ("name", "Name", "key", "Key"):
            if isinstance(mapping.get(label), str):
                return f"{section}.{mapping[label]}.value".lstrip(".")
    return name


def _named_strings(settings: Mapping[Any, Any], section: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _named_strings(value, _name_in(settings, key, section))
        elif isinstance(value, str):
            yield _name_in(settings, key, section), value
