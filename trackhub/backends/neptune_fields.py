"""Finding each record a field that Neptune will take it in."""

import json
from collections.abc import Iterator
from typing import Any

from trackhub.support.notices import WarnOnce

RESERVED = ("sys", "monitoring", "source_code", "trackhub", "extra")
MOST_EXTRAS = 50


class Fields:
    """Neptune refuses a step that does not rise, a field that changes its kind, and a field that is also a folder.

    Such a record goes to the first of `extra/1/<key>`, `extra/2/<key>` ... that takes it.
    """

    def __init__(self, sdk_run: Any, notes: str, warn: WarnOnce) -> None:
        self._sdk_run, self._warn = sdk_run, warn
        self._fields: dict[str, tuple[str, int | None]] = json.loads(notes)
        """Each field's kind and last step."""
        self._folders = {folder for path in self._fields for folder in _folders_of(path)}

    def to_json(self) -> str:
        return json.dumps(self._fields)

    def place(self, key: str, kind: str, step: int | None = None) -> tuple[str, bool]:
        """The field for a record, and whether it has been written before. `kind` is a series class, or "atom"."""
        for extra in range(MOST_EXTRAS + 1):
            path = f"extra/{extra}/{key}" if extra else key
            if known := self._fields.get(path):
                fits = known[0] == kind and (step is None or known[1] is None or known[1] < step)
            else:
                fits = self._is_free(path, kind)
            if fits and (extra or key.partition("/")[0] not in RESERVED):
                self._fields[path] = (kind, step)
                if not known:
                    self._folders.update(_folders_of(path))
                    if extra:
                        why = "a step that does not rise, or a name in use"
                        self._warn(f"Neptune refuses {why}: such records are in extra/, {key!r} in {path!r}", "extra")
                return path, bool(known)
        raise ValueError(f"Neptune needs rising steps, and this key has gone back over {step} too many times")

    def _is_free(self, path: str, kind: str) -> bool:
        if path in self._folders or any(folder in self._fields for folder in _folders_of(path)):
            return False
        try:
            found = type(self._sdk_run.get_attribute(path)).__name__
        except Exception:  # The user has made a field of one of its folders.
            return False
        return found in ("NoneType", kind) or (kind == "atom" and not found.endswith(("Series", "Namespace")))


def _folders_of(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path
