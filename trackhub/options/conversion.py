"""Understanding a value as the type that is meant: a number in quotes, or a tuple as in Python."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from trackhub.options.dialect import parse_word

TYPE_NAMES: Mapping[type, str] = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a section of keys",
}
_TRUTH_VALUES = {"true": True, "false": False, "1": True, "0": False}


class NotUnderstood(ValueError):
    """A value cannot be taken for a type. The message says what was expected, such as "a whole number"."""


def convert(value: Any, wanted: type) -> Any:
    """Return the value as the `wanted` type, where that loses nothing. None, and types not in `TYPE_NAMES`, pass."""
    if value is None or wanted not in TYPE_NAMES or type(value) is wanted:
        return value
    if isinstance(value, str) and wanted is bool:
        value = _TRUTH_VALUES.get(value.strip().lower(), value)
    elif isinstance(value, str) and wanted in (int, float):
        value = to_number(value, wanted)
    is_number = type(value) in (int, float)
    if wanted is float and is_number:
        with suppress(OverflowError):
            return float(value)
    if wanted is int and is_number and value % 1 == 0:
        return int(value)
    if wanted is bool and value in (0, 1):
        return bool(value)
    if wanted is str and type(value) is int:
        return str(value)
    if wanted is list and not isinstance(value, dict):
        return [value]
    raise NotUnderstood(TYPE_NAMES[wanted])


def to_number(text: str, wanted: type = float) -> int | float:
    """Return the number that a text spells, as an int if it is spelled as one. `wanted` is for the error."""
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        return float(text)
    raise NotUnderstood(TYPE_NAMES[wanted])


def to_numbers(value: str | list[Any]) -> list[Any]:
    """Return the numbers in a list, or in a text such as `(1, 2)`. One number is a list of one."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):  # Text that has replaced a list.
        value = value[0]
    if isinstance(value, str):
        is_tuple = value.startswith("(") and value.endswith(")")
        value = value[1:-1].removesuffix(",").split(",") if is_tuple else [value]
    numbers = [parse_word(item.strip()) if isinstance(item, str) else item for item in value]
    if any(isinstance(item, str | bool | None) for item in numbers):
        raise NotUnderstood("a list of numbers, such as [1, 2]")
    return numbers
