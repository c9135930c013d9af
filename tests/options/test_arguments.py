import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import pytest

from trackhub.options.arguments import as_declared
from trackhub.options.conversion import NotUnderstood


def factory(
    steps: Iterable[int],
    quoted: "Sequence[float] | None",  # noqa: F821
    rates: float | list[float],
    limit: int | None,
    names: list[str],
    either: str | list[int],
    mode: Literal["1"] | int,
    folder: Path,
    unknown: "nowhere.Type",  # noqa: F821
    bare,
    pair=(1, 2),
    count=1,
):
    pass


def read(name, value):
    return as_declared(value, inspect.signature(factory).parameters[name], factory)


@pytest.mark.parametrize("name", ["steps", "quoted", "rates", "pair"])
@pytest.mark.parametrize("typed", ["(30, 60)", "(30,60,)", ["30", 60]])
def test_a_list_of_numbers(name, typed):
    assert repr(read(name, typed)) == "[30, 60]"


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("rates", "1e-3", 0.001),
        ("steps", "5", [5]),
        ("limit", "5", 5),
        ("count", "5", 5),
        ("names", "b c", ["b c"]),
        ("pair", "all", "all"),
        *[(name, "1, 2", "1, 2") for name in ("either", "mode", "folder", "unknown", "bare")],
    ],
)
def test_text_is_read_only_where_it_cannot_be_meant_as_text(name, typed, meant):
    assert repr(read(name, typed)) == repr(meant)


@pytest.mark.parametrize(
    ("name", "typed"),
    [("steps", "1,500"), ("steps", [1, "000"]), ("steps", "(1"), ("rates", "0,1"), ("limit", "10k"), ("count", "x")],
)
def test_what_is_ambiguous_or_no_number_is_refused(name, typed):
    with pytest.raises(NotUnderstood):
        read(name, typed)


@pytest.mark.parametrize("name", ["steps", "quoted", "rates", "pair"])
@pytest.mark.parametrize("typed", ["30, 60", "30 60", "[30; 60]", ["30 60"], "(1,000)", "(30,,60)"])
def test_a_list_in_any_other_form_is_refused(name, typed):
    with pytest.raises(NotUnderstood, match="number"):
        read(name, typed)


def test_words_with_commas_are_not_taken_for_one():
    with pytest.raises(NotUnderstood, match=r"such as \[a, b\]"):
        read("names", "('a', 'b c')")
