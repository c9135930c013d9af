"""Dotted flags, such as `--optimizer.lr 1e-3`, applied to a tree of options."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from trackhub.experiment.files import Sources, leaves, parse_value
from trackhub.experiment.layout import KEYS, KIND_NAMES, SECTIONS, as_kind
from trackhub.experiment.mistakes import OptionsError, nearest
from trackhub.support.secrets import Masker, is_secret_name

Overrides = Sequence[str] | Mapping[str, Any]


@dataclass
class Words:
    """What follows a flag. Its type is not known until its key is."""

    words: list[str]


def parse_flags(arguments: Sequence[str]) -> dict[str, Words]:
    if isinstance(arguments, str):
        raise TypeError("overrides are a list of words or a mapping of dotted key to value, not one string")
    flags: dict[str, Words] = {}
    current = None
    for word in arguments:
        if word.startswith("--"):
            key, equals, text = word[2:].partition("=")
            current = flags[key] = Words([text] if equals else [])
        elif current is None:
            raise OptionsError(f"{Masker().text(word)!r} follows no flag; write --KEY VALUE, as in --optimizer.lr 1e-3")
        else:
            current.words.append(word)
    return flags


def override(tree: dict[Any, Any], key: str, value: Any, sources: Sources, may_add: Sequence[str]) -> None:
    """Set a key that the tree or the layout has, or a new one below one of the sections in `may_add`."""
    place = f"{sources.place_of('')}, flag --{key}"
    keys = [path for path, _ in leaves(tree)] + ([*KEYS] if may_add else [])
    section, name, known = _find(tree, key, place)
    if not (known or key in KEYS or key in SECTIONS):
        if not key.startswith(tuple(f"{prefix}." for prefix in may_add)):
            match = next((path for path in keys if path.endswith(f".{key}")), None) or nearest(key, keys)
            raise OptionsError(f"{place}: there is no such option" + (f"; did you mean --{match}?" if match else ""))
        sources.added.add(key)
    old = section.get(name)
    kind = KEYS[key].kind if key in KEYS else _kind_of(old)
    try:
        new = value
        if value == Words([]) and key in KEYS and key.endswith("_split"):  # As bootstrap's users turn a split off.
            new = None
        elif isinstance(value, Words):
            new = _read(value.words, str if old is None and is_secret_name(key) else kind, old)
        section[name] = new if _is_reference(new) or _widens(key, old, new) else as_kind(new, kind)
    except (ValueError, yaml.YAMLError):
        given = Masker().value(" ".join(value.words) if isinstance(value, Words) else value, key)
        raise OptionsError(f"{place}: expected {KIND_NAMES.get(kind, 'a value')}, not {given!r}") from None
    sources.places = {path: at for path, at in sources.places.items() if not path.startswith(f"{key}.")} | {key: place}


def _find(tree: dict[Any, Any], key: str, place: str) -> tuple[dict[Any, Any], Any, bool]:
    """The section that holds a key, its name in there, and whether it is there already."""
    names = {str(name): name for name in tree}
    first, dot, rest = key.partition(".")
    if key in names or not dot:
        return tree, names.get(key, key), key in names
    name = names.get(first, first)
    if tree.get(name) is None:
        tree[name] = {}
    if not isinstance(tree[name], dict):
        raise OptionsError(f"{place}: {first} is not a section of keys, so give its whole value")
    return _find(tree[name], rest, place)


def _kind_of(value: Any) -> type:
    return object if value is None or _is_reference(value) else type(value)


def _is_reference(value: Any) -> bool:
    return isinstance(value, str) and (value == "???" or bool(re.fullmatch(r"\$\{.*\}", value)))


def _widens(key: str, old: Any, new: Any) -> bool:
    """People write `weight_decay: 0` for a number that is not a count."""
    return key not in KEYS and type(old) is int and old == 0 and type(new) is float


def _read(words: list[str], kind: type, old: Any) -> Any:
    if not words:
        if kind is not bool:
            raise ValueError
        return True
    text = " ".join(words)
    if text in ("null", "None"):
        return None
    if kind is not str and text.startswith(("[", "{")):
        return parse_value(text)
    if kind is list or (len(words) > 1 and kind is object):
        kinds = {type(item) for item in old} if isinstance(old, list) else set()
        item_kind = float if kinds and kinds <= {int, float} else kinds.pop() if len(kinds) == 1 else object
        items = [_read([word], item_kind, None) for word in words]
        checked = [as_kind(item, item_kind) for item in items]
        return items if kinds == {int} else checked
    if len(words) > 1:
        raise ValueError
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        return text[1:-1]
    # Only the shape of a number or a constant is YAML here: `a: b` and `#1` are text.
    return parse_value(text) if kind is not str and re.fullmatch(r"[-+]?[\w.][\w.+-]*", text) else text
