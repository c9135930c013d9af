"""Finding a run by its id. Checkpoints and run folders are shared, so they hold no path: the user's own list does."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from trackhub.journal.folder import RunFolder
from trackhub.journal.moving import runs_set_aside
from trackhub.support.urls import named


def place_of(folder: RunFolder) -> str:
    """Return what tells whether a folder is still where it was, and does not tell where that is."""
    return hashlib.sha256(os.fsencode(named(folder.path))).hexdigest()[:16]


def note_attempt(attempt_id: str, folder: RunFolder) -> None:
    """Add to the user's list where an attempt is written."""
    path = _list_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(b"%b %b\n" % (attempt_id.encode(), os.fsencode(folder.path)))


def folders_of_run(run_id: str, attempt_id: str, homes: Iterable[Path]) -> Iterator[RunFolder]:
    """Yield the folders that hold a run: where the user's list has the attempt, and then those directly in `homes`."""
    for folder in _candidates(attempt_id, homes):
        with suppress(OSError, ValueError):
            if folder.read_manifest().id == run_id:
                yield folder


def noted_attempts() -> Iterator[tuple[str, str]]:
    """Yield the id of each attempt in the user's list, and where it was written."""
    with suppress(OSError, ValueError), _list_path().open("rb") as file:
        for line in file:
            attempt_id, _, path = os.fsdecode(line[:-1]).partition(" ")
            yield attempt_id, path


def _candidates(attempt_id: str, homes: Iterable[Path]) -> Iterator[RunFolder]:
    with suppress(OSError, ValueError):
        for folder in (RunFolder(path) for noted_id, path in noted_attempts() if noted_id == attempt_id):
            yield from (folder, *runs_set_aside(folder))
    for home in dict.fromkeys(homes):
        with suppress(OSError):
            yield from map(RunFolder, sorted(home.iterdir()))


def _list_path() -> Path:
    import platformdirs

    return platformdirs.user_state_path("trackhub") / "attempts.txt"
