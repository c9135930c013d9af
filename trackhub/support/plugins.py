"""Finding and loading the classes that packages offer through entry points."""

import functools
import sys
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Generic, TypeVar

from trackhub.support.suggestions import hint

T = TypeVar("T")


@dataclass(frozen=True)
class PluginGroup(Generic[T]):
    """An entry-point group whose entries are subclasses of `base`. `noun` is what messages call one."""

    group: str
    noun: str
    base: type[T]

    def offered(self) -> dict[str, list[EntryPoint]]:
        """Return each name with the entry points that claim it. Nothing is imported."""
        claims: dict[str, dict[str, EntryPoint]] = {}
        for entry in entry_points(group=self.group):
            claims.setdefault(entry.name, {})[entry.value] = entry
        return {name: list(claims[name].values()) for name in sorted(claims)}

    def load(self, entry: EntryPoint) -> type[T]:
        """Import one entry point's class. Whatever goes wrong in the import becomes an `ImportError`."""
        try:
            loaded = entry.load()
        except (Exception, SystemExit) as error:
            raise ImportError(f"{self._title(entry)} failed to import: {error!r}") from error
        if not (isinstance(loaded, type) and issubclass(loaded, self.base)):
            raise TypeError(f"{self._title(entry)} is not a subclass of trackhub.{self.base.__name__}")
        return loaded

    def _title(self, entry: EntryPoint) -> str:
        return f"the {self.noun} {entry.name!r} of {provider(entry)}"

    def named(self, name: str) -> type[T]:
        """Import the class with this name, which exactly one package must offer."""
        return self.load(_only_claim(self, name, tuple(sys.path)))


def provider(entry: EntryPoint) -> str:
    """Return the name of the package that offers an entry point."""
    return entry.dist.name if entry.dist else entry.module


@functools.cache  # Reading every package's metadata takes milliseconds, and `ls` asks once for each run.
def _only_claim(plugins: PluginGroup[object], name: str, search_path: tuple[str, ...]) -> EntryPoint:
    claims = plugins.offered()
    if name not in claims:
        raise ValueError(f"there is no {plugins.noun} named {name!r}{hint(name, claims)}")
    if len(claims[name]) > 1:
        rivals = " and ".join(sorted(map(provider, claims[name])))
        raise ValueError(f"the {plugins.noun} name {name!r} is claimed by {rivals}: uninstall all but one")
    return claims[name][0]
