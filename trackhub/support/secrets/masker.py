"""Masking texts and nested values."""

import itertools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trackhub.support.secrets.forms import mask_begun_token, mask_by_form
from trackhub.support.secrets.names import Names, Risk
from trackhub.support.secrets.texts import NAME, mask_by_name
from trackhub.support.secrets.values import (
    MASK,
    PLAIN_WORD,
    SHORTEST_KNOWN_SECRET,
    SHORTEST_RANDOM_SECRET,
    is_secret_value,
    looks_like_password,
    looks_random,
)

_WORD = re.compile(r"""[^\s"'`,]+""")
_PHRASE = re.compile(r"(?!(?:Bearer|Basic|Token) \S+$)\S++\s")
_CURL_LOGIN_FLAGS = ("-u", "--user", "-U", "--proxy-user")
_VALUE_COLUMNS = ("value", "values", "1")  # The last is the second of a table without names.
_SHORTEST_BEGUN_SECRET = 4
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")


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
        """Return a command line, a diff, a traceback or a message with its secrets masked."""
        return mask_by_name(self._without_known(text), self._names, may_be_prose=False)

    def output(self, text: str) -> str:
        """Return what `text` would, but quickly for many lines that differ only in their numbers, as a loop's do."""
        lines = text.encode(errors="replace").translate(_DIGITS_AS_ZEROS).split(b"\n")
        shapes = b"\n".join(dict.fromkeys(lines)).decode()
        is_suspect = (
            self._names.declares_digits
            or any(secret in text for secret in self._known)
            or any(self._names.risk_of(name) is not Risk.NONE for name in set(NAME.findall(shapes)))
            or mask_by_form(shapes) != shapes
        )
        return self.text(text) if is_suspect else text

    def without_begun_secret(self, text: str) -> str:
        """Return a text whose rest is yet to come, with its end masked if that is how a secret begins."""
        for secret in self._known:
            for length in range(min(len(secret), len(text)), _SHORTEST_BEGUN_SECRET - 1, -1):
                if text.endswith(secret[:length]):
                    return text[:-length] + MASK
        return mask_begun_token(text)

    def logged(self, text: str, name: str = "") -> str:
        """Return a text that a user logged, under `name` if it has one. Prose and code that hold no secret stay."""
        if self._names.is_declared_ordinary(name):
            return text
        if self._is_secret_under(name, text.strip()):
            return MASK
        if self._names.risk_of(name) is not Risk.NONE:
            text = _WORD.sub(lambda word: MASK if looks_random(word[0]) else word[0], text)
        return mask_by_name(self._without_known(text), self._names, may_be_prose=True)

    def row(self, columns: Sequence[str], cells: Sequence[Any]) -> list[Any]:
        """Return a table's row with its secrets masked. A cell is named by its column, or by a cell before it."""
        masked = [self._cell(cell, column) for column, cell in zip(columns, cells, strict=True)]
        for place, name in enumerate(cells[:-1]):
            if not (isinstance(name, str) and NAME.fullmatch(name)) or self._names.risk_of(name) is Risk.NONE:
                continue
            is_word = bool(PLAIN_WORD.fullmatch(name))  # "password" may be a word of a corpus, and `api_key` not.
            for index in range(place + 1, len(cells)):
                is_next = index == place + 1
                is_value = columns[index].lower() in _VALUE_COLUMNS or (len(cells) == 2 and not is_word)
                if is_value or ((is_next or not is_word) and looks_like_password(str(cells[index]))):
                    masked[index] = self._cell(masked[index], name)
            break
        return masked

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
        return MASK if type(value) in (int, float) and self._names.is_password(name) else value

    def _without_known(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, MASK)
        return mask_by_form(text)

    def _cell(self, cell: Any, name: str) -> Any:
        if not isinstance(cell, str):
            return self.value(cell, name)
        # A table of tokens is far more often a vocabulary than credentials, which are long.
        is_vocabulary = len(cell) < SHORTEST_RANDOM_SECRET and self._may_be_vocabulary(name)
        return self.logged(cell, "" if is_vocabulary else name)

    def _is_secret_under(self, name: str, text: str) -> bool:
        """Return whether a logged text is a secret as a whole. A sentence is none, nor is a tokenizer's token."""
        risk = self._names.risk_of(name)
        if risk is Risk.NONE or (_PHRASE.match(text) and not self._names.is_password(name)):
            return False
        return is_secret_value(name, text, risk) and (looks_like_password(text) or not self._may_be_vocabulary(name))

    def _may_be_vocabulary(self, name: str) -> bool:
        is_bare_token = name.lower() == "token" and not self._names.is_declared_secret(name)
        return is_bare_token or self._names.risk_of(name) is Risk.UNLESS_VOCABULARY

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
        is_curl = any(isinstance(item, str) and item.endswith("curl") for item in items)
        for index in range(1, len(items)):
            if self._follows_its_name(items, index) or (is_curl and items[index - 1] in _CURL_LOGIN_FLAGS):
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
