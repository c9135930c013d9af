"""Copying a user's file or folder into the run folder."""

import shutil
from pathlib import Path

from trackhub.capture.limits import MAX_ARTIFACT_BYTES, storable_text
from trackhub.journal.writer import JournalWriter


def copy_artifact(source: Path, writer: JournalWriter) -> str:
    """Returns the copy's path within the run folder. Links to files are followed; links to folders are not."""
    # A folder may hold the run folder itself, which must not be copied into itself.
    found = (path for path in source.rglob("*") if not path.resolve().is_relative_to(writer.folder.inside("blobs")))
    files = [path for path in found if path.is_file()] if source.is_dir() else [source]
    size = sum(path.stat().st_size for path in files)
    if size > MAX_ARTIFACT_BYTES:
        raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_ARTIFACT_BYTES:,}")

    def copy(destination: Path) -> None:
        if source.is_dir():
            destination.mkdir()
        for path in files:
            target = destination / path.relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)

    return writer.add_blob(storable_text(source.name) or "root", copy)
