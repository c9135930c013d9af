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


def portable_part(value: Any) -> Any:
    """Return a copy of `value` with None in the place of whatever a checkpoint could not load again."""
    if isinstance(value, Mapping):
        return {key: portable_part(item) for key, item in value.items() if type(key) in (str, int)}
    if isinstance(value, list | tuple):
        parts = [portable_part(item) for item in value]
        return parts if isinstance(value, list) else tuple(parts)
    kind = type(value)
    if kind.__module__.startswith("torch") and kind.__name__ in ("Tensor", "Parameter", "DTensor"):
        return value.detach()
    if kind.__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        value = value.item()
    return value if type(value) in (bool, int, float, str) else None
