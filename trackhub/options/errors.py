"""Mistakes in options, and the places that their messages name."""

from dataclasses import dataclass, field
from pathlib import Path

LONGEST_KEY_SHOWN = 120


class OptionsError(ValueError):
    """A mistake in the options, as opposed to an error in the code that they name. Its message is one line."""


class MissingOption(OptionsError, KeyError, AttributeError):
    """Raised for `options[key]` and `options.key`, so `get`, `in` and `getattr` work as usual."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put it in quotes.


@dataclass
class Sources:
    """Where options came from."""

    origin: str = "the options"
    """The first file, as the user named it."""
    places: dict[str, str] = field(default_factory=dict)
    """For each dotted key, its file and line, or its flag."""
    files: list[Path] = field(default_factory=list)
    """Absolute paths, in the order that they were opened."""
    added: set[str] = field(default_factory=set)
    """The keys that only a flag has. Some factory must take each."""

    def place_of(self, key: str) -> str:
        """Return where a key was given, or else the nearest section around it."""
        while key and key not in self.places:
            key = key.rpartition(".")[0]
        return self.places.get(key, self.origin)

    def mistake(self, key: str, problem: str) -> OptionsError:
        """Return the error to raise for a problem with a dotted key."""
        if not key:
            return OptionsError(f"{self.origin}: {problem}")
        shown = key if len(key) <= LONGEST_KEY_SHOWN else f"{key[:LONGEST_KEY_SHOWN]}..."
        return OptionsError(f"{self.place_of(key)}: {shown}: {problem}")
