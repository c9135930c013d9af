"""Finding backends through the `trackhub.backends` entry points."""

import difflib
import functools
import sys
from collections.abc import Iterable
from importlib.metadata import EntryPoint, entry_points

from trackhub.backends.base import Backend

GROUP = "trackhub.backends"


def offered() -> dict[str, list[EntryPoint]]:
    """Each name with the entry points that claim it. Nothing is imported."""
    claims: dict[str, dict[str, EntryPoint]] = {}
    for entry in entry_points(group=GROUP):
        claims.setdefault(entry.name, {})[entry.value] = entry
    return {name: list(claims[name].values()) for name in sorted(claims)}


def provider(entry: EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module


def load_backend(name: str) -> type[Backend]:
    return _load_backend(name, tuple(sys.path))


@functools.cache  # Reading every package's metadata takes milliseconds, and `ls` asks once for each run.
def _load_backend(name: str, search_path: tuple[str, ...]) -> type[Backend]:
    claims = offered()
    if name not in claims:
        raise ValueError(f"there is no backend named {name!r}. {suggest(name, claims)}")
    if len(claims[name]) > 1:
        rivals = " and ".join(sorted(map(provider, claims[name])))
        raise ValueError(f"the backend name {name!r} is claimed by {rivals}: uninstall all but one")
    entry = claims[name][0]
    try:
        kind = entry.load()
    except (Exception, SystemExit) as error:
        raise ImportError(f"the backend {name!r} of {provider(entry)} failed to import: {error!r}") from error
    if not (isinstance(kind, type) and issubclass(kind, Backend)):
        raise TypeError(f"the backend {name!r} of {provider(entry)} is not a subclass of trackhub.Backend")
    return kind


def registered_name(kind: type[Backend]) -> str | None:
    package = kind.__module__.partition(".")[0]
    for name, entries in offered().items():
        if any(entry.attr == kind.__name__ and entry.module.partition(".")[0] == package for entry in entries):
            return name
    return None


def suggest(name: str, choices: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name.lower(), list(choices), n=1)
    return "".join(f"Did you mean {match!r}? " for match in nearest) + f"The choices are: {', '.join(choices)}."
