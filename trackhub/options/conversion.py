"""Understanding a value as the type that is meant: a number in quotes, or a list typed as in Python."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

TYPE_NAMES: Mapping[type, str] = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a section of keys",
}
_TRUTH_VALUES = {"true": True, "false": False, "1": True, "0": False}
_BRACKETS = ("()", "[]")
_ONE_NUMBER_WITH_COMMAS = re.compile(r"[-+]?(\d+,\d+|\d{1,3}(,\d{3})+)")  # 0,5 or 10,000,000
_LEADING_ZERO = re.compile(r"[-+]?0\d")  # What is left of 1,000 or 0,05 between two commas.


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
    """Return the numbers in `(1, 2)`, `1, 2` or `1 2`, or in a list that holds such text, as `[1 2]` does."""
    if isinstance(value, list):
        numbers = []
        for item in value:
            numbers += to_numbers(item) if isinstance(item, str) else [item]
        return numbers
    expected = NotUnderstood("a list of numbers, such as [1, 2]")
    if _ONE_NUMBER_WITH_COMMAS.fullmatch(value.strip()):
        raise expected
    words = [word for word in re.split(r"[\s,;]+", _without_brackets(value)) if word]
    if any(map(_LEADING_ZERO.match, words)):
        raise expected
    try:
        return [to_number(word) for word in words]
    except NotUnderstood:
        raise expected from None


def to_words(text: str) -> list[str]:
    """Return the items of `a, b` or `("a", "b")`."""
    items = [item.strip().strip("\"'") for item in _without_brackets(text).split(",")]
    return [item for item in items if item]


def _without_brackets(text: str) -> str:
    text = text.strip()
    return text[1:-1] if text[:1] + text[-1:] in _BRACKETS else text
