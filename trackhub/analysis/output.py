"""Writing a result to the file that the user named."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from trackhub.journal.folder import RECORD_PARTS, RunFolder
from trackhub.support.files import atomic_write, explain_disk_errors
from trackhub.support.paths import StrPath, user_path


def replace_file(output: StrPath, pieces: Iterable[str], option: str = "output") -> Path:
    """Write text to a file atomically, and return its path. `option` is what errors call the path."""
    encoded = (piece.encode(errors="backslashreplace") for piece in pieces)
    return fill_file(output, lambda file: file.writelines(encoded), option)


def fill_file(output: StrPath, write: Callable[[BinaryIO], object], option: str) -> Path:
    """Do as `replace_file` does, with what `write` puts into the file."""
    path = Path(os.path.realpath(user_path(output, option)))
    with explain_disk_errors(path, option):
        if path.exists() and not path.is_file():
            raise ValueError(f"{option} must be a plain file, which {output} is not")
        if path.is_file() and _belongs_to_a_run(path):
            raise ValueError(f"{output} is part of a run's record: choose another {option}")
        if not path.parent.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            write(file)
    return path


def _belongs_to_a_run(path: Path) -> bool:
    return any(part.name in RECORD_PARTS and RunFolder(part.parent).is_run() for part in (path, *path.parents))
