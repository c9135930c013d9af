"""Walking nested mappings and lists."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Keys = tuple[Any, ...]
"""The keys and indices that lead to a leaf."""


def leaves(tree: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Yield everything in the tree that is no mapping, list or tuple, with its keys."""
    if isinstance(tree, Mapping):
        for key, child in tree.items():
            yield from leaves(child, (*keys, key))
    elif isinstance(tree, list | tuple):
        for index, child in enumerate(tree):
            yield from leaves(child, (*keys, index))
    else:
        yield keys, tree


def flattened(
    tree: Mapping[Any, Any], separator: str = ".", is_section: Callable[[Any], bool] = bool, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield each value under its joined keys. Lists are values, and so are mappings that are no sections."""
    for key, value in tree.items():
        if isinstance(value, Mapping) and is_section(value):
            yield from flattened(value, separator, is_section, f"{prefix}{key}{separator}")
        else:
            yield f"{prefix}{key}", value


def map_leaves(tree: Any, change: Callable[[Keys, Any], Any], keys: Keys = ()) -> Any:
    """Return a new tree with `change(keys, leaf)` in the place of each leaf."""
    if isinstance(tree, Mapping):
        changed = copy.copy(tree) if isinstance(tree, dict) else {}  # A copy keeps a module's `_metadata`.
        for key, child in tree.items():
            changed[key] = map_leaves(child, change, (*keys, key))
        return changed
    if isinstance(tree, list | tuple):
        children = [map_leaves(child, change, (*keys, index)) for index, child in enumerate(tree)]
        rebuild = getattr(tree, "_make", type(tree))  # A named tuple takes its fields one by one.
        return rebuild(children)
    return change(keys, tree)
