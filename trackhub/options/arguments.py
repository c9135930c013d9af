"""Reading an option as the type that a factory's parameter declares."""

import inspect
import sys
import typing
from collections import abc
from collections.abc import Callable
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, Union

from trackhub.options.conversion import NotUnderstood, convert, to_number, to_numbers

_SIMPLE_TYPES = (bool, int, float, str)
_LIST_TYPES = (list, tuple, set, frozenset, abc.Sequence, abc.Iterable, abc.Collection)


def as_declared(value: Any, parameter: inspect.Parameter, factory: Callable[..., Any]) -> Any:
    """Return the value for a parameter, going by its annotation or else its default. Raises `NotUnderstood`.

    Only `bool`, `int`, `float` and `str` are enforced. For other types, text is read if it cannot be meant as text.
    """
    annotation = _evaluated(parameter.annotation, factory)
    if annotation in _SIMPLE_TYPES:
        return convert(value, annotation)
    if not _texts_in(value):
        return value
    choices = _alternatives(annotation)
    if any(choice is str or typing.get_origin(choice) is Literal for choice in choices):
        return value
    item_types = {item for choice in choices for item in _item_types(choice)}
    takes_numbers = bool(item_types) and item_types <= {int, float}
    if isinstance(value, list):
        return to_numbers(value) if takes_numbers else like(parameter.default, value)
    if takes_numbers and {int, float} & set(choices) and not value.startswith("("):
        return to_number(value)
    if takes_numbers:
        return to_numbers(value)
    if item_types == {str}:
        if "," in value:
            raise NotUnderstood("a list, such as [a, b]")
        return [value]
    for simple in (float, int, bool):
        if simple in choices:
            return convert(value, simple)
    return like(parameter.default, value)


def like(example: Any, value: Any) -> Any:
    """Return the value with its text read as the truth value, number or list of numbers that the example is."""
    if isinstance(value, str) and isinstance(example, bool):
        return convert(value, bool)
    if isinstance(value, str) and isinstance(example, int | float):
        return convert(value, float) if isinstance(example, float) else to_number(value)
    example_types = {type(item) for item in example} if isinstance(example, list | tuple) else set()
    # An example is only a hint: where a list of numbers goes, a word such as "all" may go too.
    if example_types and example_types <= {int, float} and any(not text[:1].isalpha() for text in _texts_in(value)):
        return to_numbers(value)
    return value


def _texts_in(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str)]


def _evaluated(annotation: Any, factory: Callable[..., Any]) -> Any:
    """Return the type that an annotation names, also where it is a string, or `Any` if that cannot be found."""
    module = sys.modules.get(getattr(factory, "__module__", ""))
    names = vars(typing) | getattr(module, "__dict__", {})  # `Sequence` is often imported for type checkers only.
    try:
        return typing.get_type_hints(SimpleNamespace(__annotations__={"value": annotation}), names)["value"]
    except Exception:  # An annotation may be any expression.
        return Any


def _alternatives(annotation: Any) -> list[Any]:
    if typing.get_origin(annotation) in (Union, UnionType):
        return [choice for choice in typing.get_args(annotation) if choice is not NoneType]
    return [annotation]


def _item_types(annotation: Any) -> list[Any]:
    """Return the types of the items if the annotation is a kind of list, as in `tuple[float, ...]`."""
    if typing.get_origin(annotation) not in _LIST_TYPES:
        return []
    items = [choice for item in typing.get_args(annotation) for choice in _alternatives(item)]
    # torch's optimizers take `float | Tensor`, and a file cannot hold a tensor.
    return [item for item in items if item is not ... and getattr(item, "__name__", "") != "Tensor"]
