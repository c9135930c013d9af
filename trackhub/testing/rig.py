"""Delivering runs to a backend that is under test, and reading them back."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trackhub.backends.base import Backend
from trackhub.delivery.cursor import Cursor, CursorStore
from trackhub.delivery.successors import id_on_tracker
from trackhub.delivery.sync import ExitCode, Sync
from trackhub.delivery.target import Target
from trackhub.journal.folder import RunFolder
from trackhub.loggers.base import BaseLogger
from trackhub.runs import Run
from trackhub.runs.loading import read_run
from trackhub.testing.contract import check
from trackhub.testing.stored import Stored

TIMEOUT = 300.0


@dataclass
class Rig:
    """One test's tracker. `run` names a run folder below `root`."""

    make_backend: Callable[[Path], Backend]
    read_back: Callable[[Path, Run], Stored]
    root: Path

    def logger(self, run: str = "run", logger_class: type[BaseLogger] = BaseLogger, **options: Any) -> BaseLogger:
        """Return a logger with a new backend."""
        return logger_class(self.make_backend(self.root), run_dir=self.root / run, close_timeout=TIMEOUT, **options)

    def replay(self, run: str = "run", *, restart: bool = False, verify: bool = False) -> None:
        """Do as `trackhub sync` does, and fail unless all arrives that the tracker has a form for."""
        target = Target.of(self.make_backend(self.root))
        code = Sync(RunFolder(self.root / run), [target], restart=restart, verify=verify).finish(TIMEOUT)
        check(code in (ExitCode.ARRIVED, ExitCode.SKIPPED), "the replay left something to send")
        check(not self.cursor(run).rejected, "the replay had points rejected")

    def stored(self, run: str = "run") -> Stored:
        """Return what the tracker's current run holds, which may be a successor."""
        whole = read_run(self.root / run)
        whole.id = id_on_tracker(whole.id, self.cursor(run).generation)
        return self.read_back(self.root, whole)

    def cursor(self, run: str = "run") -> Cursor:
        """Return the stored cursor."""
        folder = RunFolder(self.root / run)
        return CursorStore(folder, folder.read_manifest().id).read(Target.of(self.make_backend(self.root)).id)

    def name(self, key: str) -> str:
        """Return the tracker's name for a key."""
        return self.make_backend(self.root).name_for(key)

    def curve(self, stored: Stored, key: str) -> list[tuple[int, float]]:
        """Return a key's stored steps and values, sorted."""
        check(self.name(key) in stored.scalars, f"{key!r} is not among {list(stored.scalars)}")
        return sorted((point.step, point.value) for point in stored.scalars[self.name(key)])
