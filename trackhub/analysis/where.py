"""The conditions of `--where`. They are parsed here, and never evaluated as code."""

import json
import operator
import re
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import accumulate
from typing import Any

from trackhub.analysis.goals import Goal, best, full_key, keys_of
from trackhub.analysis.runs import no_such_name, params_named
from trackhub.runs.overview import Overview
from trackhub.support.keys import matches

Test = Callable[[Overview], bool]
Lookup = Callable[[Overview], Any]

MAX_TOKENS = 400
MAX_BRACKETS = 50
FIELDS: dict[str, Lookup] = {
    **{name: operator.attrgetter(name) for name in ("name", "project", "group", "notes", "status", "step")},
    "diverged": lambda run: bool(run.diverged),
}
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OPERATORS = (*_ORDERINGS, "=", "==", "!=", "~")
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|[<>=!~]+|[()]|(?:\[[^\]]*\]|[^\s()<>=!~'"])+|\S""")
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}


def parse_where(text: str, runs: Collection[Overview]) -> Test:
    """Return the test that a text such as `lr<0.1 and not optimizer=sgd` stands for. The runs tell what names mean."""
    try:
        return _Parser(text, runs).whole()
    except ValueError as error:
        raise ValueError(f"in the condition {text[:200]!r}: {error}") from None


class _Parser:
    """Has a method for each level of precedence: `or`, `and`, and then `not`, brackets and comparisons."""

    def __init__(self, text: str, runs: Collection[Overview]) -> None:
        self._tokens = deque(_TOKEN.findall(text))
        self._params = {name for run in runs for name in run.params}
        self._keys = keys_of(runs)

    def whole(self) -> Test:
        if len(self._tokens) > MAX_TOKENS:
            raise ValueError(f"it has more than {MAX_TOKENS} words")
        if max(accumulate((token == "(") - (token == ")") for token in self._tokens), default=0) > MAX_BRACKETS:
            raise ValueError(f"it has more than {MAX_BRACKETS} levels of brackets")
        test = self._any()
        if self._tokens:
            raise ValueError(f"{self._tokens[0]!r} is unexpected: join with `and` or `or`, and quote spaces")
        return test

    def _any(self) -> Test:
        tests = [self._all()]
        while self._skip("or", "||"):
            tests.append(self._all())
        return lambda run: any(test(run) for test in tests)

    def _all(self) -> Test:
        tests = [self._one()]
        while self._skip("and", "&&"):
            tests.append(self._one())
        return lambda run: all(test(run) for test in tests)

    def _one(self) -> Test:
        if self._skip("not"):
            negated = self._one()
            return lambda run: not negated(run)
        if self._skip("("):
            test = self._any()
            if not self._skip(")"):
                raise ValueError("a bracket is not closed")
            return test
        name = _unquoted(self._word("a name"))
        if not self._tokens or self._tokens[0] not in _OPERATORS:
            raise ValueError(f"{name!r} must be followed by one of {' '.join(_OPERATORS)} and a value, as in 'lr<0.1'")
        sign = self._tokens.popleft()
        word = self._word("a value")
        if name == "tag":
            return _tag_test(sign, word)
        holds = _comparison(sign, word)
        look_up = self._lookup(name)
        return lambda run: holds(look_up(run))

    def _skip(self, *words: str) -> bool:
        is_next = bool(self._tokens) and self._tokens[0].lower() in words
        if is_next:
            self._tokens.popleft()
        return is_next

    def _word(self, kind: str) -> str:
        if not self._tokens or self._tokens[0] in (*_OPERATORS, "(", ")"):
            raise ValueError(f"{kind} is missing")
        if self._tokens[0] in ("'", '"'):
            raise ValueError("a quote is not closed")
        return str(self._tokens.popleft())

    def _lookup(self, name: str) -> Lookup:
        if name in FIELDS:
            return FIELDS[name]
        params = params_named(name, self._params) or params_named(name.removeprefix("params."), self._params)
        if len(params) > 1:
            raise ValueError(f"{name!r} could be {' or '.join(params)}")
        if params:
            return lambda run: run.params.get(params[0])
        for text in (f"{name}:last", name):
            with suppress(ValueError):
                key, mode = Goal.parse(text)
                return _value_of(Goal(full_key(key, self._keys), mode))
        raise no_such_name(name, "label, param or key", ["tag", *FIELDS, *self._params, *self._keys])


def _tag_test(sign: str, word: str) -> Test:
    """Return whether any of a run's tags meets a comparison, or for `!=` whether all do."""
    holds = _comparison(sign, word)
    quantifier = all if sign == "!=" else any
    return lambda run: quantifier(map(holds, run.tags))


def _value_of(goal: Goal) -> Lookup:
    return lambda run: best(run, goal)["value"]


def _comparison(sign: str, word: str) -> Callable[[Any], bool]:
    """Return a test of a run's value, which is None where the run has none."""
    text = _unquoted(word)
    if sign == "~":
        return lambda value: value is not None and matches(str(value).lower(), [f"*{text.lower()}*"])
    if sign == "!=":
        return lambda value: not _equals(value, text)
    if sign not in _ORDERINGS:
        return lambda value: _equals(value, text)
    limit = _number(text)
    if limit is None:
        raise ValueError(f"{sign} compares numbers, such as 0.1 or 1e-3, and {text!r} is none")

    def is_in_order(value: Any) -> bool:
        number = _number(value)
        return number is not None and bool(_ORDERINGS[sign](number, limit))

    return is_in_order


def _equals(value: Any, text: str) -> bool:
    if value is None or isinstance(value, bool):
        return _CONSTANTS.get(text.lower(), text) is value
    if isinstance(value, list):
        with suppress(ValueError, RecursionError):
            return bool(json.loads(text.replace("'", '"')) == value)
        return False
    number = _number(value)
    return str(value).casefold() == text.casefold() or (number is not None and number == _number(text))


def _number(value: Any) -> float | None:
    """Return a number, also of text: params from YAML or a command line are often `"1e-3"`."""
    if isinstance(value, str):
        for convert in (int, float):
            with suppress(ValueError):
                return convert(value)
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def _unquoted(word: str) -> str:
    return word[1:-1] if word[0] in "'\"" else word
