"""Options as nested dicts and lists, addressed by dotted keys."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

Tree = dict[Any, Any]
KeyPath = tuple[Any, ...]
"""The names and list indices that lead to a value."""


def dotted(section: str, name: object, separator: str = ".") -> str:
    """Return the key of a name inside a section. The top level is the section ""."""
    return f"{section}{separator}{name}" if section else str(name)


def leaves(tree: Mapping[Any, Any], section: str = "", separator: str = ".") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key with its value. Lists and empty sections are values."""
    for name, value in tree.items():
        key = dotted(section, name, separator)
        if isinstance(value, Mapping) and value:
            yield from leaves(value, key, separator)
        else:
            yield key, value


def get(tree: Tree, key: str) -> Any:
    """Return the value or section at a dotted key, or None. The key "" is the whole tree."""
    value: Any = tree
    for name in filter(None, key.split(".")):
        if not isinstance(value, dict):
            return None
        value = value.get(name)
    return value


def put(tree: Tree, key: str, value: Any) -> None:
    """Set a dotted key, and make the sections around it that are missing or null."""
    *sections, name = key.split(".")
    for section in sections:
        if not tree.get(section):
            tree[section] = {}
        tree = tree[section]
    tree[name] = value


def merged(earlier: Any, later: Any) -> Any:
    """Return `later` laid over `earlier`. Sections merge deeply, and any other value replaces what was there."""
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return earlier | {name: merged(earlier.get(name), value) for name, value in later.items()}


def map_text(change: Callable[[str, KeyPath], str], value: Any, path: KeyPath = ()) -> Any:
    """Return a copy of a value with `change` applied to each string in it, and its path."""
    if isinstance(value, dict):
        return {name: map_text(change, item, (*path, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [map_text(change, item, (*path, index)) for index, item in enumerate(value)]
    return change(value, path) if isinstance(value, str) else value
