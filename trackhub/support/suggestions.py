"""What to say to a user who has mistyped a name."""

import difflib
from collections.abc import Iterable

PLAUSIBLE = 0.6
SURELY_A_SLIP = 0.8


def nearest_names(name: object, choices: Iterable[object], cutoff: float = PLAUSIBLE) -> list[str]:
    """Return up to five choices that are spelled like `name` in any letter case, the likeliest first."""
    by_spelling = {str(choice).lower(): str(choice) for choice in choices}
    typed = str(name).lower()
    matches = difflib.get_close_matches(typed, by_spelling, n=5, cutoff=cutoff)
    matches.sort(key=lambda match: sorted(match) != sorted(typed))  # difflib overrates the cost of swapped letters.
    return [by_spelling[match] for match in matches]


def nearest(name: object, choices: Iterable[object], cutoff: float = PLAUSIBLE) -> str | None:
    """Return the choice that was most likely meant, or None if none is close."""
    return next(iter(nearest_names(name, choices, cutoff)), None)


def hint(name: object, choices: Iterable[object]) -> str:
    """Return the end of an error message: the nearest choice, or else all of them."""
    names = sorted(set(map(str, choices)))
    match = nearest(name, names)
    if match:
        return f"; did you mean {match!r}?"
    return f"; the choices are {', '.join(names)}" if names else ""
