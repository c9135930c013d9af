"""Which run a `SummaryWriter` records. TensorBoard takes a folder for a run, so its `log_dir` decides."""

import os
import re
import socket
import time
from collections.abc import MutableSet
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from weakref import WeakSet, WeakValueDictionary

import psutil

from trackhub.backends.tensorboard import TensorboardBackend
from trackhub.compat.named_folder import free_named_folder
from trackhub.compat.takeover import current_run
from trackhub.delivery.configured import chosen_backends
from trackhub.distributed import get_rank, get_world_size
from trackhub.journal.folder import PLACE_NOTE, RunFolder, new_run_dir
from trackhub.journal.writer import FolderInUseError
from trackhub.loggers.base import Opening, RecordsOn
from trackhub.loggers.door import open_logger, session_of
from trackhub.loggers.hub import Choice, HubLogger, RunOptions
from trackhub.settings import Settings, read_settings
from trackhub.support.notices import warn
from trackhub.support.paths import user_path
from trackhub.support.requirements import missing_packages
from trackhub.support.waiting import wait_until

RUN_FOLDER_NAME = "trackhub"
"""The run folder is inside `log_dir`, so that it is continued, moved and deleted with the event files."""
FIRST_RANK_WAIT = 5.0
"""How long after it was made the writer of another rank leaves rank 0 to open the same folder."""


@dataclass
class Recording:
    """A logger, and how the writers that share it use it."""

    logger: HubLogger
    writes_events: bool
    """Whether the logger delivers to `log_dir` as it goes. If not, torch's own writer gets every call too."""
    is_wandb_run: bool = False
    prefix: str = ""
    """What goes before each tag, to keep apart the writers of several folders in one run."""
    is_guest: bool = False
    """Whether another rank owns the run."""
    pid: int = field(default_factory=os.getpid)
    writers: MutableSet[object] = field(default_factory=WeakSet)

    @property
    def is_open(self) -> bool:
        """In a forked child, the parent's writers show whether it has the run open."""
        return session_of(self.logger) is not None or (self.pid != os.getpid() and bool(self.writers))


_recordings: WeakValueDictionary[str, Recording] = WeakValueDictionary()
"""The latest of each `log_dir`. Torch lets several writers share a folder, and a run has one logger."""
_is_guest: dict[str, bool] = {}
"""By each `log_dir` that this process has opened: whether another rank owned it."""
_places: dict[Path, str] = {}
"""The `log_dir` that has taken a folder which `TRACKHUB_RUN_DIR` names."""


class Request(NamedTuple):
    """What a writer was made with, and when. One that `reopens` keeps its run."""

    log_dir: str
    purge_step: int | None
    made_at: float
    reopens: bool = False


def recording_for(request: Request) -> Recording:
    """Return the open recording for a writer's folder, or else start one."""
    log_dir = request.log_dir
    place = log_dir if "://" in log_dir else os.path.realpath(log_dir)
    recording = _recordings.get(place)
    run = current_run()
    if run is not None and run._start.syncs_tensorboard:
        recording = Recording(run.logger, writes_events=False, is_wandb_run=True, prefix=run._prefix_for(place))
    elif recording is None or not recording.is_open:
        recording = _recordings[place] = _start(request, _is_guest.get(place), _run_dir_of(place))
        _is_guest[place] = recording.is_guest
    if request.purge_step is not None:
        recording.logger.rewind(request.purge_step - 1)
    return recording


def _run_dir_of(place: str) -> Path | None:
    """Return `TRACKHUB_RUN_DIR` for the first `log_dir` that finds it free. A run has the curves of only one."""
    folder = free_named_folder()
    return folder if folder is not None and _places.setdefault(folder, place) == place else None


def _start(request: Request, was_guest: bool | None, named_folder: Path | None) -> Recording:
    """Open the run of a writer's folder, or where that cannot be done, a run that leaves the event files to torch."""
    log_dir = request.log_dir
    settings = read_settings()
    if "://" not in log_dir:
        recording = _open_beside_events(request, was_guest, named_folder, settings)
        if recording is not None:
            return recording
        warn(f"another process records {named_folder or log_dir}, so this writer's calls make a run of their own")
        named_folder = None
    run_dir = named_folder or Path(new_run_dir(root=settings.root_folder))
    logger = HubLogger(_other_backends(settings), run_dir=run_dir, name=_run_name(log_dir, settings.root_folder))
    return Recording(logger, writes_events=False)


def _open_beside_events(
    request: Request, was_guest: bool | None, named_folder: Path | None, settings: Settings
) -> Recording | None:
    """Open the run of a local `log_dir`, as its owner or else as a rank's guest. None if a stranger has it open."""
    folder = user_path(os.path.abspath(request.log_dir), "log_dir")
    run_dir = named_folder or folder / RUN_FOLDER_NAME
    options = RunOptions(run_dir=run_dir, name=_run_name(request.log_dir, settings.root_folder))
    if request.reopens:
        options["if_exists"] = "continue"
    backends = _other_backends(settings)
    is_live = settings.delivery.value != "manual" and not missing_packages(TensorboardBackend.requires)
    if is_live:
        backends.insert(0, {"tensorboard": {"log_dir": str(folder)}})
    is_new = was_guest is None

    def open_as(records_on: RecordsOn) -> Recording:
        logger = open_logger(backends, options, Opening(records_on, announces=is_new))
        writes_events = is_live and session_of(logger) is not None
        return Recording(logger, writes_events, is_guest=records_on == "a guest rank")

    if was_guest or (is_new and _has_another_rank(RunFolder(run_dir), request)):
        return open_as("a guest rank")
    try:
        return open_as("rank 0" if get_rank() == 0 else "any rank")
    except FolderInUseError:
        return open_as("a guest rank") if get_world_size() > 1 else None


def _other_backends(settings: Settings) -> list[Choice]:
    return [name for name in chosen_backends(settings) if name != "tensorboard"]


def _has_another_rank(folder: RunFolder, request: Request) -> bool:
    """Return whether a rank other than 0 finds that its job has opened the run. If not, it is the one to record."""
    if get_rank() == 0:
        return False
    started_at = psutil.Process().create_time()

    def was_opened() -> bool:
        with suppress(OSError, ValueError):
            return folder.has_writer() or folder.inside(PLACE_NOTE).stat().st_mtime > started_at
        return False

    return wait_until(was_opened, request.made_at + FIRST_RANK_WAIT - time.monotonic())


def _run_name(log_dir: str, root: Path) -> str:
    """Return the folder's path below the root or the working directory, as TensorBoard would name it from there."""
    path = Path(os.path.abspath(log_dir))
    bases = [base for base in (root, Path.cwd()) if base in path.parents]
    if bases and "://" not in log_dir:
        name = path.relative_to(bases[0]).as_posix()
    else:
        name = "/".join(path.parts[1:][-2:]) or RUN_FOLDER_NAME
    return re.sub(rf"(?<=-[0-9]{{2}})_{re.escape(socket.gethostname())}", "", name)  # As torch's default folder has it.
