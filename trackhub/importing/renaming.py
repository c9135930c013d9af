"""The keys of an imported run."""

from collections.abc import Mapping

from trackhub.capture.limits import check_key, shortened
from trackhub.support.secrets import Masker


def check_renames(renames: Mapping[str, str]) -> None:
    """Raise for a rule that is neither `old` to `new`, nor `old*` to `new*`."""
    for old, new in renames.items():
        is_prefix = old.endswith("*")
        if not old or not new or is_prefix != new.endswith("*") or "*" in old[:-1] + new[:-1]:
            raise ValueError(f"cannot rename {old!r} to {new!r}: give two keys, or two beginnings that each end in *")


class KeyCollisionError(ValueError):
    """Two keys of a run would get one name."""


class Names:
    """Gives each key of a run its name, and never two keys the same one."""

    def __init__(self, renames: Mapping[str, str]) -> None:
        self.unchanged: set[str] = set()
        """The keys so far that keep their name."""
        self._renames = renames
        self._names: dict[str, str] = {}
        self._owners: dict[str, str] = {}

    def of(self, key: str) -> str:
        """Return a key's name. Raises `ValueError` if it can have none."""
        if key not in self._names:
            name = check_key(Masker().text(self.renamed(key)))
            if self._owners.setdefault(name, key) != key:
                raise KeyCollisionError(
                    f"{shortened(self._owners[name])} and {shortened(key)} would both be named {shortened(name)}"
                )
            self._names[key] = name
            if name == key:
                self.unchanged.add(key)
        return self._names[key]

    def renamed(self, key: str) -> str:
        """Apply the rule for this key, or else the first for a beginning of it."""
        if key in self._renames:
            return self._renames[key]
        for old, new in self._renames.items():
            if old.endswith("*") and key.startswith(old[:-1]):
                return new[:-1] + key.removeprefix(old[:-1])
        return key
