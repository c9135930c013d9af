"""Writing files so that a crash leaves them whole, and saying why a disk refused."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_write(path: Path, *, durable: bool = True, only_writer: bool = False) -> Iterator[BinaryIO]:
    """Open a draft for reading and writing, which replaces `path` when the block ends without an error.

    Readers see the old content or all of the new. With `durable`, that also holds after a power cut. With
    `only_writer` the draft is `.<name>.partial`, so the next write clears away what a killed one left.
    """
    stem = path.name if only_writer else uuid.uuid4().hex
    draft = path.with_name(f".{stem}{PARTIAL_SUFFIX}")
    try:
        draft.unlink(missing_ok=True)  # Opening an old draft could follow a link out of the folder.
        with draft.open("x+b") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise
    if durable:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder survive a power cut, on the systems that can sync a folder."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def explain_disk_errors(path: Path, option: str) -> Iterator[None]:
    """Make an `OSError` from the block name the path, the cause and the option to change. It keeps its type."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or str(error)
        explained = type(error)(f"{path} cannot be written ({cause}): choose another place with {option}")
        explained.errno = error.errno
        raise explained from error


def make_private(folder: Path) -> None:
    """Make a folder, or change one, so that only its owner can look into it and git ignores it."""
    folder.mkdir(0o700, exist_ok=True)
    with suppress(OSError):  # Some file systems have no modes.
        folder.chmod(0o700)
    (folder / ".gitignore").write_text("*\n")
