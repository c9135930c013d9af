"""Deleting an artifact's files, with a note in their place that says so."""

import re
import shutil
import time
from contextlib import suppress

import msgspec

from trackhub.journal.encoding import UNREADABLE
from trackhub.journal.folder import PRUNED_SUFFIX, RunFolder, write_json
from trackhub.journal.records import Artifact

_HOME = re.compile("([0-9a-f]{8}-)?[0-9a-f]{16}")
"""The name of a folder that holds one blob."""


class Pruned(msgspec.Struct):
    """The note for an artifact whose files were deleted at `time`."""

    key: str
    step: int | None
    size: int
    time: float


def size_of_blob(folder: RunFolder, name: str) -> int:
    """Return the bytes in a blob's file or folder."""
    if (mirror := folder.mirror) is not None and not folder.inside(name).exists():
        return sum(mirror.blobs.sizes(name).values())
    path = folder.blob(name)
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def prune_blob(folder: RunFolder, artifact: Artifact) -> None:
    """Delete an artifact's files. The note comes first, so that a kill never makes the run look damaged."""
    mirror, home = folder.mirror, folder.inside(artifact.path).parent
    if not _HOME.fullmatch(home.name) or not home.is_relative_to(folder.inside("blobs")):
        raise ValueError(f"{artifact.path!r} is not where a logger puts an artifact")
    note = Pruned(artifact.key, artifact.step, size_of_blob(folder, artifact.path), time.time())
    home.parent.mkdir(exist_ok=True)
    write_json(home.with_suffix(PRUNED_SUFFIX), note)
    if mirror is not None:
        from trackhub.mirror.exchange import Exchange

        Exchange(mirror, is_last=True).make()
        mirror.bucket.delete(mirror.blobs.sizes(artifact.path))
    if home.exists():
        shutil.rmtree(home)


def read_pruned(folder: RunFolder) -> list[Pruned]:
    """Return the notes of all pruned artifacts, in the order in which they went."""
    notes = []
    blobs = folder.inside("blobs")
    for path in blobs.glob(f"*{PRUNED_SUFFIX}"):
        with suppress(OSError, ValueError, *UNREADABLE):
            notes.append(msgspec.json.decode(folder.inside(str(path)).read_bytes(), type=Pruned))
    return sorted(notes, key=lambda note: note.time)
