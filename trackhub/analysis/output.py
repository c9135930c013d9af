"""Writing a result to the file that the user named."""

import os
import uuid
from collections.abc import Iterable
from pathlib import Path

from trackhub.journal.folder import RunFolder
from trackhub.support.paths import StrPath


def replace_file(output: StrPath, pieces: Iterable[str]) -> Path:
    """Readers see the old content or all of the new, whoever else writes and whenever this process dies."""
    path = Path(os.path.realpath(Path(output).expanduser()))
    if path.exists() and not path.is_file():
        raise ValueError(f"the output must be a plain file, which {output} is not")
    if path.is_file() and _belongs_to_a_run(path):
        raise ValueError(f"{output} is part of a run's record: choose another output")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with draft.open("x", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.writelines(pieces)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return path


def _belongs_to_a_run(path: Path) -> bool:
    parts = ("run.json", "writer.lock", "journal", "blobs", "delivery")
    return any(part.name in parts and RunFolder(part.parent).is_run() for part in (path, *path.parents))
