"""Where checkpoints go: a folder, a logger, or a place of the user's own."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from trackhub import distributed
from trackhub.checkpoints.files import save_to_file, write_checkpoint
from trackhub.checkpoints.folders import BucketFolder, Folder, folder_at
from trackhub.checkpoints.loadable import require_loadable
from trackhub.loggers.arguments import check_step
from trackhub.loggers.base import BaseLogger
from trackhub.loggers.door import session_to_log_to
from trackhub.session.session import Session
from trackhub.support.arguments import refuse_text
from trackhub.support.files import explain_disk_errors
from trackhub.support.notices import WarnOnce
from trackhub.support.paths import StrPath
from trackhub.support.urls import local_path, url_of


class SaveInfo(dict[str, Any]):
    """A save handler's `metadata`: the keys `basename`, `score_name` and `priority`, and attributes for our savers."""

    step: int | None = None
    scored = False
    training: str | None = None
    number = 0
    """Counts the handler's saves into its folder, so that no clock says which was the last."""
    series = ""
    """Stands for all the names of the handler."""
    was_stored = True
    """Set to False by a saver that has warned of a failure instead of raising."""

    def note(self) -> dict[str, Any]:
        """Return what a checkpoint on disk keeps about itself, to be ranked by after a restart."""
        return {"priority": self["priority"], "scored": self.scored, "training": self.training, "number": self.number}

    def note_for_bucket(self) -> dict[str, Any]:
        """Return the note, with the series that a job must have claimed to change the checkpoint."""
        return self.note() | {"series": self.series}


class BaseSaveHandler(ABC):
    """Stores checkpoints for `Checkpoint`, which calls it on one rank only."""

    @abstractmethod
    def __call__(self, checkpoint: Mapping[str, Any], filename: str, metadata: Mapping[str, Any] | None = None) -> None:
        """Store the checkpoint, or raise. Its tensors may be the live ones: do not keep them past the call."""

    @abstractmethod
    def remove(self, filename: str) -> None:
        """Delete a checkpoint. This is called only after the one that replaces it is stored."""


class DiskSaver(BaseSaveHandler):
    """Writes checkpoints into a folder, each one whole and synced before it gets its name.

    The folder may be a bucket's URL. One that holds `.pt` files already is refused unless `require_empty=False`.
    `kwargs` go to `torch.save`.
    """

    _option = "dirname"  # What errors tell the user to change.

    def __init__(
        self,
        dirname: StrPath,
        atomic: bool = True,
        create_dir: bool = True,
        require_empty: bool = True,
        save_on_rank: int = 0,
        **kwargs: Any,
    ) -> None:
        refuse_text(save_on_rank=save_on_rank)
        self.dirname = local_path(dirname, self._option)
        self._as_given = Path(dirname)
        self.save_on_rank = save_on_rank
        self.kwargs = kwargs
        self._atomic = atomic
        if distributed.get_rank() == save_on_rank:
            self._prepare_folder(create_dir, require_empty)

    def __call__(self, checkpoint: Mapping[str, Any], filename: str, metadata: Mapping[str, Any] | None = None) -> None:
        """Write a checkpoint into the folder. On other ranks than `save_on_rank`, do nothing."""
        if distributed.get_rank() != self.save_on_rank:
            return
        folder = folder_at(self.dirname)
        if isinstance(folder, BucketFolder):
            bucket_note = metadata.note_for_bucket() if isinstance(metadata, SaveInfo) else {}
            folder.write(filename, checkpoint, bucket_note, self.kwargs)
            return
        note = metadata.note() if isinstance(metadata, SaveInfo) else None
        path = self.dirname / filename
        with explain_disk_errors(path, self._option):
            write_checkpoint(path, checkpoint, note, atomic=self._atomic, save_options=self.kwargs)

    def remove(self, filename: str) -> None:
        """Delete a checkpoint from the folder, if it is there."""
        if distributed.get_rank() == self.save_on_rank:
            folder_at(self.dirname).delete(filename)

    def _prepare_folder(self, create_dir: bool, require_empty: bool) -> None:
        folder = folder_at(self.dirname)
        entries = folder.open() if isinstance(folder, BucketFolder) else self._open_on_disk(create_dir)
        present = next((name for name in entries if name.endswith(".pt")), None)
        if require_empty and present:
            raise ValueError(
                f"{folder} holds checkpoints already ({present}); "
                "to go on with them, use DiskSaver(..., require_empty=False)"
            )

    def _open_on_disk(self, create_dir: bool) -> list[str]:
        if create_dir:
            with explain_disk_errors(self.dirname, self._option):
                self.dirname.mkdir(parents=True, exist_ok=True)
        if not self.dirname.is_dir():
            raise ValueError(f"there is no folder {self.dirname}; create it, or pass create_dir=True")
        return [path.name for path in self.dirname.glob("*")]


class OptionDiskSaver(DiskSaver):
    """A `DiskSaver` for a folder that the user gave under another name than `dirname`. Its errors use that name."""

    def __init__(self, dirname: StrPath, option: str, **options: Any) -> None:
        self._option = option
        super().__init__(dirname, **options)


class _ArtifactLogger(Protocol):
    """What `LoggerSaver` needs of a logger."""

    def log_artifact(self, path: Path, /, *, name: str, step: Any) -> object: ...


class LoggerSaver(BaseSaveHandler):
    """Sends each checkpoint to a logger as an artifact, under its file name. Trackers keep what they were sent.

    With `dirname`, checkpoints also stay in that folder to resume from, as with `DiskSaver(require_empty=False)`.
    `kwargs` go to `torch.save`. A failure to write into that folder is raised; a failure to log only warns.
    """

    save_on_rank = 0

    def __init__(self, logger: _ArtifactLogger, dirname: StrPath | None = None, **kwargs: Any) -> None:
        if not hasattr(logger, "log_artifact"):
            raise TypeError(f"LoggerSaver needs a logger, with a log_artifact method, not {type(logger).__name__}")
        self.logger = logger
        self.kwargs = kwargs
        self.disk = None if dirname is None else DiskSaver(dirname, require_empty=False, **kwargs)
        """The saver for `dirname`, if that was given."""
        self._warn = WarnOnce()

    def __call__(self, checkpoint: Mapping[str, Any], filename: str, metadata: Mapping[str, Any] | None = None) -> None:
        """Log a checkpoint as an artifact, and write it into `dirname` if there is one."""
        if distributed.get_rank() != self.save_on_rank:
            return
        if self.disk is None:
            require_loadable(checkpoint, filename, self.kwargs)
        else:
            self.disk(checkpoint, filename, metadata)
        step = getattr(metadata, "step", None)
        score = float(metadata["priority"]) if isinstance(metadata, SaveInfo) and metadata.scored else None
        try:
            if self.disk is None or url_of(self.disk.dirname):
                self._write_to_logger(checkpoint, filename, step, score)
            else:
                self._log_file(self.disk, filename, step, score)
        except Exception as error:
            outcome = "is in its folder, but was not logged" if self.disk else "was not saved"
            self._warn(f"the checkpoint {filename} {outcome}, and training goes on: {error}")
            if isinstance(metadata, SaveInfo):
                metadata.was_stored = self.disk is not None

    def remove(self, filename: str) -> None:
        """Delete a checkpoint from `dirname`. The logger keeps its copy."""
        if self.disk is not None:
            self.disk.remove(filename)

    def _write_to_logger(
        self, checkpoint: Mapping[str, Any], filename: str, step: int | None, score: float | None
    ) -> None:
        session = _direct_session(self.logger)
        if session is None:
            with tempfile.TemporaryDirectory(prefix="trackhub-", ignore_cleanup_errors=True) as scratch:
                disk = OptionDiskSaver(scratch, "LoggerSaver's dirname, or TMPDIR", **self.kwargs)
                disk(checkpoint, filename)
                self._log_file(disk, filename, step, score)
            return
        save = partial(save_to_file, checkpoint, options=self.kwargs)
        session.record_stored(filename, _checked(step), lambda copier: copier.write(Path(filename).name, save), score)

    def _log_file(self, disk: DiskSaver, filename: str, step: int | None, score: float | None) -> None:
        session, path = _direct_session(self.logger), disk.dirname / filename
        if session is None:
            self.logger.log_artifact(path, name=filename, step=step)
        else:  # An atomic save replaces a file, and so leaves a link to the earlier one as it was.
            session.record_stored(
                filename, _checked(step), lambda copier: copier.copy(path, may_link=disk._atomic), score
            )


def _direct_session(logger: object) -> Session | None:
    """Return the logger's session if a checkpoint may go straight there, past no `log_artifact` of the user's."""
    if isinstance(logger, BaseLogger) and getattr(logger.log_artifact, "__func__", None) is BaseLogger.log_artifact:
        return session_to_log_to(logger)
    return None


def _checked(step: object) -> int | None:
    return None if step is None else check_step(step)


def folder_of(save_handler: object) -> Folder | None:
    """Return the folder in which a save handler keeps its checkpoints, or None if it has none that we can read."""
    disk = _disk_of(save_handler)
    return None if disk is None else folder_at(disk.dirname)


def shown_place(save_handler: object, filename: str) -> str | Path:
    """Return a checkpoint's URL, path or mere name. A relative path stays so for as long as it leads to the folder."""
    disk = _disk_of(save_handler)
    if disk is None:
        return filename
    with suppress(FileNotFoundError):  # The working directory has been deleted.
        if not url_of(disk.dirname) and disk._as_given.absolute() == disk.dirname:
            return disk._as_given / filename
    return url_of(disk.dirname / filename) or disk.dirname / filename


def _disk_of(save_handler: object) -> DiskSaver | None:
    disk = save_handler.disk if isinstance(save_handler, LoggerSaver) else save_handler
    return disk if isinstance(disk, DiskSaver) else None
