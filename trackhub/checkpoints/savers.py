"""Where checkpoints go: a folder, a logger, or a place of the user's own."""

import json
import os
import re
import struct
import tempfile
import time
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import torch

from trackhub import distributed
from trackhub.support.notices import WarnOnce

_ZIP_START, _ZIP_END, _ZIP_END_SIZE = b"PK\x03\x04", b"PK\x05\x06", 22
_PICKLE_START = b"\x80"
_PARTIAL = ".partial"


class SaveInfo(dict[str, Any]):
    """A save handler's `metadata`: the keys `basename`, `score_name` and `priority`, and two facts for our savers."""

    step: int | None = None
    scored = False


class BaseSaveHandler(ABC):
    """Stores checkpoints for `Checkpoint`, which calls it on one rank only."""

    @abstractmethod
    def __call__(self, checkpoint: Mapping[str, Any], filename: str, metadata: Mapping[str, Any] | None = None) -> None:
        """Store the checkpoint, or raise. Its tensors are the live ones: do not keep them past the call."""

    @abstractmethod
    def remove(self, filename: str) -> None:
        """Delete a checkpoint. This is called only after the one that replaces it is stored."""


class DiskSaver(BaseSaveHandler):
    """Writes checkpoints into a folder, each one whole and synced before it gets its name.

    A folder that holds `.pt` files already is refused unless `require_empty=False`. `kwargs` go to `torch.save`.
    """

    def __init__(
        self,
        dirname: str | Path,
        atomic: bool = True,
        create_dir: bool = True,
        require_empty: bool = True,
        save_on_rank: int = 0,
        **kwargs: Any,
    ) -> None:
        self.dirname = Path(dirname).expanduser()
        self.save_on_rank = save_on_rank
        self.kwargs = kwargs
        self._atomic = atomic
        self._warn = WarnOnce()
        if distributed.get_rank() != save_on_rank:
            return
        if create_dir:
            self.dirname.mkdir(parents=True, exist_ok=True)
        if not self.dirname.is_dir():
            raise ValueError(f"there is no folder {self.dirname}; create it, or pass create_dir=True")
        if require_empty and (present := next(self.dirname.glob("*.pt"), None)):
            raise ValueError(
                f"{self.dirname} holds checkpoints already ({present.name}); "
                "to go on with them, use DiskSaver(..., require_empty=False)"
            )

    def __call__(self, checkpoint: Mapping[str, Any], filename: str, metadata: Mapping[str, Any] | None = None) -> None:
        if distributed.get_rank() != self.save_on_rank:
            return
        path = self.dirname / filename
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}{_PARTIAL}") if self._atomic else path
        try:
            with draft.open("w+b") as file:
                torch.save(checkpoint, file, **self.kwargs)
                if isinstance(metadata, SaveInfo):
                    _append_note(file, {"priority": metadata["priority"], "scored": metadata.scored, "at": time.time()})
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
        _sync_folder(path.parent)
        self._check_loadable(path)

    def remove(self, filename: str) -> None:
        if distributed.get_rank() == self.save_on_rank:
            (self.dirname / filename).unlink(missing_ok=True)

    def _check_loadable(self, path: Path) -> None:
        with suppress(ValueError, RuntimeError, NotImplementedError):  # A format that torch cannot inspect.
            if names := sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path)):
                self._warn(
                    f"{path.name} will not load with weights_only=True, since it holds {', '.join(names)}; "
                    "keep state dicts to tensors and plain values, or use torch.serialization.add_safe_globals",
                    subject=tuple(names),
                )


def _append_note(file: BinaryIO, note: dict[str, Any]) -> None:
    """Keep the note as the archive's comment: it cannot get out of step with the file, and `torch.load` ignores it."""
    file.seek(-_ZIP_END_SIZE, os.SEEK_END)
    if file.read().startswith(_ZIP_END):
        comment = json.dumps({"trackhub": note}).encode()
        file.seek(-2, os.SEEK_END)  # The comment's length ends an archive that has none.
        file.write(struct.pack("<H", len(comment)) + comment)


def read_note(path: Path) -> dict[str, Any] | None:
    """What `DiskSaver` noted in a checkpoint: empty for another writer's file, None for a missing or partial one."""
    try:
        with path.open("rb") as file:
            if not (start := file.read(4)).startswith(_ZIP_START):
                return {} if start.startswith(_PICKLE_START) else None
            comment = zipfile.ZipFile(file).comment
    except (FileNotFoundError, IsADirectoryError, zipfile.BadZipFile):
        return None
    with suppress(ValueError, KeyError, TypeError):
        return dict(json.loads(comment)["trackhub"])
    return {}


def find_files(folder: Path, names: re.Pattern[str]) -> Iterator[re.Match[str]]:
    """The folder's files whose names, relative to it, match."""
    for path in _listing(folder, names):
        if match := names.fullmatch(path.as_posix()):
            yield match


def discard_partial_files(folder: Path, names: re.Pattern[str]) -> None:
    """Delete what killed writers of these names left. Other names may belong to a live process."""
    for path in _listing(folder, names):
        if path.name.startswith(".") and path.suffix == _PARTIAL:
            final = path.parent / path.stem[1:]
            if names.fullmatch(final.as_posix()):
                (folder / path).unlink(missing_ok=True)


def _listing(folder: Path, names: re.Pattern[str]) -> list[Path]:
    return [path.relative_to(folder) for path in sorted(folder.glob("*/" * names.pattern.count("/") + "*"))]


def _sync_folder(folder: Path) -> None:
    """Make the new name durable before an old checkpoint goes. Not every system can open or sync a folder."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class _ArtifactLogger(Protocol):
    def log_artifact(self, path: Path, /, *, name: str, step: Any) -> object: ...


class LoggerSaver(BaseSaveHandler):
    """Sends each checkpoint to a logger as an artifact, under its file name. Trackers keep what they were sent.

    With `dirname`, checkpoints also stay in that folder to resume from, as with `DiskSaver(require_empty=False)`.
    `kwargs` go to `torch.save`.
    """

    save_on_rank = 0

    def __init__(self, logger: _ArtifactLogger, dirname: str | Path | None = None, **kwargs: Any) -> None:
        if not hasattr(logger, "log_artifact"):
            raise TypeError(f"LoggerSaver needs a logger, with a log_artifact method, not {type(logger).__name__}")
        self.logger = logger
        self.kwargs = kwargs
        self.disk = None if dirname is None else DiskSaver(dirname, require_empty=False, **kwargs)

    def __call__(self, checkpoint: Mapping[str, Any], filename: str, metadata: Mapping[str, Any] | None = None) -> None:
        if distributed.get_rank() != self.save_on_rank:
            return
        with tempfile.TemporaryDirectory(prefix="trackhub-") as scratch:
            disk = self.disk or DiskSaver(scratch, **self.kwargs)
            disk(checkpoint, filename, metadata)
            self.logger.log_artifact(disk.dirname / filename, name=filename, step=getattr(metadata, "step", None))

    def remove(self, filename: str) -> None:
        if self.disk is not None:
            self.disk.remove(filename)
