"""Mistakes in options, told in one line."""

import difflib
from collections.abc import Iterable

SURELY_A_SLIP = 0.8


class OptionsError(ValueError):
    """A mistake in the options, as opposed to an error in the code that they name."""


class MissingOption(OptionsError, KeyError, AttributeError):
    """Raised for `options[key]` and `options.key`, so `get`, `in` and `getattr` work as usual."""

    def __str__(self) -> str:
        return str(self.args[0])


def nearest(name: object, choices: Iterable[object], cutoff: float = 0.6) -> str | None:
    spelled = {str(choice).lower(): str(choice) for choice in choices}
    word = str(name).lower()
    matches = difflib.get_close_matches(word, spelled, n=5, cutoff=cutoff)
    matches.sort(key=lambda match: sorted(match) != sorted(word))  # difflib overrates the cost of swapped letters.
    return spelled[matches[0]] if matches else None


def hint(name: object, choices: Iterable[object]) -> str:
    """The end of a message: the nearest choice, or else all of them."""
    names = sorted(set(map(str, choices)))
    if match := nearest(name, names):
        return f"; did you mean {match!r}?"
    return f"; the choices are {', '.join(names)}" if names else ""
