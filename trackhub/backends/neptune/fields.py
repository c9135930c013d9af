"""Finding each record a field that Neptune will take it in."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from trackhub.backends.errors import RejectedError
from trackhub.support.notices import WarnOnce

RESERVED = ("sys", "monitoring", "source_code", "trackhub", "extra")
MAX_EXTRAS = 50
ATOM = "atom"
"""The kind of a field that holds one value. The other kinds are the names of Neptune's series classes."""


class Field(msgspec.Struct, array_like=True, gc=False):
    """What has been written to a field."""

    kind: str
    last_step: int | None

    def takes(self, kind: str, step: int | None) -> bool:
        """Return whether a record of this kind and step may follow."""
        if kind != self.kind:
            return False
        return step is None or self.last_step is None or self.last_step < step


class Fields:
    """The fields of one run that have been written. `notes` is what `to_json` returned the last time.

    Neptune refuses a step that does not rise, a field that changes its kind, and a field that is also a folder. Such a
    record goes to the first of `extra/1/<key>`, `extra/2/<key>` ... that takes it.
    """

    def __init__(self, sdk_run: Any, notes: str, warn: WarnOnce) -> None:
        self._sdk_run = sdk_run
        self._warn = warn
        self._fields = {path: Field(*field) for path, field in json.loads(notes).items()}
        self._folders = {folder for path in self._fields for folder in _folders_of(path)}

    def to_json(self) -> str:
        """Return the notes from which a later object can go on."""
        return json.dumps(msgspec.to_builtins(self._fields))

    def place(self, key: str, kind: str, step: int | None = None) -> tuple[str, bool]:
        """Choose the field for a record. Returns its path, and whether it has been written before."""
        own = self._fields.get(key)
        if own is not None and own.takes(kind, step) and key.partition("/")[0] not in RESERVED:  # Nearly every point.
            own.last_step = step
            return key, True
        path = self._first_that_takes(key, kind, step)
        is_known = path in self._fields
        self._fields[path] = Field(kind, step)
        if not is_known:
            self._folders.update(_folders_of(path))
            if path != key:
                why = "a step that does not rise, or a name in use"
                self._warn(f"Neptune refuses {why}: such records are in extra/, {key!r} in {path!r}", "extra")
        return path, is_known

    def _first_that_takes(self, key: str, kind: str, step: int | None) -> str:
        for path in _paths_for(key):
            field = self._fields.get(path)
            fits = field.takes(kind, step) if field else self._is_free(path, kind)
            if fits:
                return path
        raise RejectedError(f"Neptune needs rising steps, and this key has gone back over {step} too many times")

    def _is_free(self, path: str, kind: str) -> bool:
        """Return whether a path that we have not written clashes with nothing, of ours or of the user's."""
        if path in self._folders or any(folder in self._fields for folder in _folders_of(path)):
            return False
        try:
            found = type(self._sdk_run.get_attribute(path)).__name__
        except Exception:  # The user has made a field of one of its folders.
            return False
        if found in ("NoneType", kind):
            return True
        return kind == ATOM and not found.endswith(("Series", "Namespace"))


def _paths_for(key: str) -> Iterator[str]:
    """Yield the paths that a key may have, the best first."""
    if key.partition("/")[0] not in RESERVED:
        yield key
    for number in range(1, MAX_EXTRAS + 1):
        yield f"extra/{number}/{key}"


def _folders_of(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:length]) for length in range(1, len(parts))]
