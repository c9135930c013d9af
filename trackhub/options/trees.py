"""Options as nested dicts and lists, addressed by dotted keys."""

from collections.abc import Callable
from typing import Any

from trackhub.support.trees import Keys, map_leaves

Tree = dict[Any, Any]


def dotted(section: str, name: object) -> str:
    """Return the key of a name inside a section. The top level is the section ""."""
    return f"{section}.{name}" if section else str(name)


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


def map_text(change: Callable[[str, Keys], str], value: Any) -> Any:
    """Return a copy of a value with `change` applied to each string in it, and its keys."""
    return map_leaves(value, lambda keys, leaf: change(leaf, keys) if isinstance(leaf, str) else leaf)
