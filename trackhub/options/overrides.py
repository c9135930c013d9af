"""Dotted flags, such as `--optimizer.lr 1e-3`, applied to a tree of options."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trackhub.options.conversion import TYPE_NAMES, NotUnderstood, convert, to_numbers
from trackhub.options.dialect import Parser, parse_word
from trackhub.options.errors import OptionsError, Sources
from trackhub.options.limits import Budget
from trackhub.options.schema import KEYS, SECTIONS
from trackhub.options.trees import Tree
from trackhub.support.secrets import Masker, is_secret_name
from trackhub.support.suggestions import nearest
from trackhub.support.trees import flattened

Overrides = Sequence[str] | Mapping[str, Any]

_SPLIT_KEYS = ("dataset.train_split", "dataset.eval_split")


def apply_overrides(
    written: Tree, sources: Sources, overrides: Overrides, open_sections: Sequence[str] = ()
) -> tuple[Tree, Sources]:
    """Return copies of a tree and its sources with the overrides applied.

    An override may set a key that the tree or the schema has, or a new one inside one of `open_sections`.
    """
    editor = _Editor(written, sources, open_sections)
    values = overrides if isinstance(overrides, Mapping) else _parse_flags(overrides)
    for key, value in values.items():
        editor.set(key, value)
    return editor.tree, editor.sources


class _Words(list[str]):
    """What follows a flag. Its type is not known until its key is."""


def _parse_flags(arguments: Sequence[str]) -> dict[str, _Words]:
    if isinstance(arguments, str):
        raise TypeError("overrides are a list of words or a mapping of dotted key to value, not one string")
    flags: dict[str, _Words] = {}
    key = None
    for word in map(os.fspath, arguments):
        if word.startswith("--"):
            key, equals, text = word[2:].partition("=")
            flags[key] = _Words([text] if equals else [])
        elif key is None:
            raise OptionsError(f"{Masker().text(word)!r} follows no flag; write --KEY VALUE, as in --optimizer.lr 1e-3")
        else:
            flags[key].append(word)
    return flags


class _Editor:
    """Sets keys in its own copy of a tree. A new value takes the type that the schema or the old value has."""

    def __init__(self, written: Tree, sources: Sources, open_sections: Sequence[str]) -> None:
        self.tree: Tree = copy.deepcopy(written)
        self.sources = copy.deepcopy(sources)
        self._open_prefixes = tuple(f"{section}." for section in open_sections)
        self._budget = Budget(self.sources)

    def set(self, key: str, given: Any) -> None:
        self._budget.count(key, depth=key.count("."))
        self._note_place(key)
        section, name = self._find(key)
        if name not in section and key not in KEYS and key not in SECTIONS:
            if not key.startswith(self._open_prefixes):
                raise self._error(key, f"there is no such option{self._suggest_flag(key)}")
            self.sources.added.add(key)
        old = section.get(name)
        wanted = KEYS[key].type if key in KEYS else _type_of(old)
        if not isinstance(given, _Words):
            given = self._budget.copy(given, key)
        try:
            new = self._read(given, key, wanted, old) if isinstance(given, _Words) else given
            keeps_its_type = _is_reference(new) or _widens_zero(key, old, new)
            section[name] = new if keeps_its_type else convert(new, wanted)
        except NotUnderstood:
            shown = Masker().value(" ".join(given) if isinstance(given, _Words) else given, key)
            raise self._error(key, f"expected {TYPE_NAMES.get(wanted, 'a value')}, not {shown!r}") from None

    def _note_place(self, key: str) -> None:
        places = self.sources.places
        for inner_key in [other for other in places if other.startswith(f"{key}.")]:
            del places[inner_key]
        places[key] = f"{self.sources.origin}, flag --{key}"

    def _find(self, key: str) -> tuple[Tree, Any]:
        """Return the section that holds a key, and the key's name in it. Missing sections are made."""
        section, rest = self.tree, key
        while True:
            names = {str(name): name for name in section}  # A file's keys may be numbers, or have dots.
            if rest in names or "." not in rest:
                return section, names.get(rest, rest)
            first, _, rest = rest.partition(".")
            name = names.get(first, first)
            if section.get(name) is None:
                section[name] = {}
            if not isinstance(section[name], dict):
                raise self._error(key, f"{first} is not a section of keys, so give its whole value")
            section = section[name]

    def _suggest_flag(self, key: str) -> str:
        keys = [other for other, value in flattened(self.tree) if value != {}]
        if self._open_prefixes:  # Only an experiment's options have the schema's keys.
            keys += KEYS
        longer = [other for other in keys if other.endswith(f".{key}")]
        match = longer[0] if longer else nearest(key, keys)
        return f"; did you mean --{match}?" if match else ""

    def _read(self, words: list[str], key: str, wanted: type, old: Any) -> Any:
        """Return the value that a flag's words spell."""
        if old is None and is_secret_name(key):
            wanted = str  # A password may look like a number or a list.
        if not words:
            return _value_of_bare_flag(key, wanted)
        text = " ".join(words)
        if text in ("null", "None"):
            return None
        if wanted is not str and text.startswith(("[", "{")):
            return Parser(self.sources.place_of(key), self._budget).parse(text, key, depth=0)
        if wanted is list or (wanted is object and len(words) > 1):
            return self._read_list(words, key, old)
        if len(words) > 1:
            raise NotUnderstood
        if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
            return text[1:-1]
        if wanted is str or text in ("", "~"):
            return text
        return parse_word(text)

    def _read_list(self, words: list[str], key: str, old: Any) -> list[Any]:
        """Return a list whose items are of the type that the old list's share."""
        old_types = {type(item) for item in old} if isinstance(old, list) else set()
        if old_types and old_types <= {int, float}:
            numbers = to_numbers(words if len(words) > 1 else words[0])
            return numbers if old_types == {int} else [convert(number, float) for number in numbers]
        item_type = next(iter(old_types)) if len(old_types) == 1 else object
        return [convert(self._read([word], key, item_type, old), item_type) for word in words]

    def _error(self, key: str, problem: str) -> OptionsError:
        return OptionsError(f"{self.sources.place_of(key)}: {problem}")


def _value_of_bare_flag(key: str, wanted: type) -> bool | None:
    if key in _SPLIT_KEYS:
        return None  # As bootstrap's users turn a split off.
    if wanted is bool:
        return True
    raise NotUnderstood


def _type_of(value: Any) -> type:
    if value is None or _is_reference(value):
        return object
    return type(value)


def _is_reference(value: Any) -> bool:
    return isinstance(value, str) and (value == "???" or bool(re.fullmatch(r"\$\{.*\}", value)))


def _widens_zero(key: str, old: Any, new: Any) -> bool:
    """Return whether a fraction replaces a 0: people write `weight_decay: 0` for a number that is not a count."""
    return key not in KEYS and type(old) is int and old == 0 and type(new) is float
