"""Finding each record a field that Neptune will take it in."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

import msgspec

from trackhub.backends.errors import RejectedError
from trackhub.support.notices import WarnOnce

RESERVED = ("sys", "monitoring", "source_code", "trackhub", "extra")
MAX_EXTRAS = 50
ATOM = "atom"
"""The kind of a field that holds one value. The other kinds are the names of Neptune's series classes."""
MEDIUM = "medium"
"""The same for the file of a table, a sound or a video, which unlike an artifact can be taken back."""


class Field(msgspec.Struct, array_like=True, gc=False):
    """What has been written to a field."""

    kind: str
    last_step: int | None
    was_there: bool = False
    """Whether it existed before we wrote to it."""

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

    def __init__(self, sdk_run: Any, notes: str, reserved: Collection[str], warn: WarnOnce) -> None:
        self._sdk_run = sdk_run
        self._reserved = reserved
        self._warn = warn
        self._fields = {path: Field(*field) for path, field in json.loads(notes).items()}
        self._folders = {folder for path in self._fields for folder in _folders_of(path)}

    def to_json(self) -> str:
        """Return the notes from which a later object can go on."""
        return json.dumps(msgspec.to_builtins(self._fields))

    def place(self, key: str, kind: str, step: int | None = None) -> tuple[str, bool]:
        """Choose the field for a record. Returns its path, and whether it has been written before."""
        own = self._fields.get(key)
        if own is not None and own.takes(kind, step) and key.partition("/")[0] not in self._reserved:  # Most points.
            own.last_step = step
            return key, True
        path = self._first_that_takes(key, kind, step)
        is_known = path in self._fields
        was_there = self._fields[path].was_there if is_known else self._sdk_run.exists(path)
        self._fields[path] = Field(kind, step, was_there)
        if not is_known:
            self._folders.update(_folders_of(path))
            if path != key:
                why = "a step that does not rise, or a name in use"
                self._warn(f"Neptune refuses {why}: such records are in extra/, {key!r} in {path!r}", "extra")
        return path, is_known

    def began_elsewhere(self, key: str) -> bool:
        """Return whether a key's series has points that are not ours."""
        return self._fields[key].was_there if key in self._fields else bool(self._sdk_run.exists(key))

    def remove(self, key: str, kind: str) -> list[str]:
        """Forget a key's fields of one kind, and return their paths."""
        paths = [path for path in self._paths_for(key) if path in self._fields and self._fields[path].kind == kind]
        for path in paths:
            del self._fields[path]
        may_be_unnoted = kind.endswith("Series") and not paths and key == self._first_that_takes(key, kind, None)
        return [key] if may_be_unnoted else paths  # The notes lag behind the server after a kill.

    def remove_files(self, key: str) -> list[str]:
        """Forget the files of a key's tables, sounds and videos, and return their paths."""
        form = re.compile(rf"(extra/[0-9]+/)?files/{re.escape(key)}/step_-?[0-9]+/[^/]+")
        paths = [path for path, field in self._fields.items() if field.kind == MEDIUM and form.fullmatch(path)]
        for path in paths:
            del self._fields[path]
        return paths

    def _first_that_takes(self, key: str, kind: str, step: int | None) -> str:
        for path in self._paths_for(key):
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
        return kind in (ATOM, MEDIUM) and not found.endswith(("Series", "Namespace"))

    def _paths_for(self, key: str) -> Iterator[str]:
        """Yield the paths that a key may have, the best first."""
        if key.partition("/")[0] not in self._reserved:
            yield key
        for number in range(1, MAX_EXTRAS + 1):
            yield f"extra/{number}/{key}"


def _folders_of(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:length]) for length in range(1, len(parts))]
