"""Which run a `SummaryWriter` records. TensorBoard takes a folder for a run, so its `log_dir` decides."""

import os
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakSet, WeakValueDictionary

from trackhub.compat import wandb
from trackhub.delivery.configured import chosen_backends
from trackhub.journal.writer import FolderInUseError
from trackhub.loggers.base import Opening
from trackhub.loggers.door import open_logger, session_of
from trackhub.loggers.hub import Choice, HubLogger, RunOptions
from trackhub.settings import read_settings
from trackhub.support.notices import warn
from trackhub.support.paths import user_path

RUN_FOLDER_NAME = "trackhub"
"""The run folder is inside `log_dir`, so that it is continued, moved and deleted with the event files."""


@dataclass
class Recording:
    """A logger, and how the writers that share it use it."""

    logger: HubLogger
    writes_events: bool
    """Whether the logger delivers to `log_dir` as it goes. If not, torch's own writer gets every call too."""
    is_wandb_run: bool = False
    prefix: str = ""
    """What goes before each tag, to keep apart the writers of several folders in one run."""
    writers: WeakSet[object] = field(default_factory=WeakSet)


_recordings: WeakValueDictionary[str, Recording] = WeakValueDictionary()
"""The latest of each `log_dir`. Torch lets several writers share a folder, and a run has one logger."""
_announced: set[str] = set()


def recording_for(log_dir: str, purge_step: int | None, *, reopens: bool) -> Recording:
    """Return the open recording for a writer's folder, or else start one. A writer that `reopens` keeps its run."""
    is_remote = "://" in log_dir
    place = log_dir if is_remote else os.path.realpath(log_dir)
    recording = _recordings.get(place)
    syncing_run = wandb.runs.syncing_run()
    if syncing_run is not None:
        prefix = syncing_run._prefix_for(place)
        recording = Recording(syncing_run.logger, writes_events=False, is_wandb_run=True, prefix=prefix)
    elif recording is None or session_of(recording.logger) is None:
        opening = Opening(announces=place not in _announced)
        _announced.add(place)
        recording = _recordings[place] = _start(log_dir, opening, is_remote=is_remote, reopens=reopens)
    if purge_step is not None:
        recording.logger.rewind(purge_step - 1)
    return recording


def _start(log_dir: str, opening: Opening, *, is_remote: bool, reopens: bool) -> Recording:
    settings = read_settings()
    others = [name for name in chosen_backends(settings) if name != "tensorboard"]
    name = _run_name(log_dir, settings.root_folder)
    name = re.sub(rf"(?<=-[0-9]{{2}})_{re.escape(socket.gethostname())}", "", name)  # As torch's default folder has it.
    if not is_remote:
        folder = user_path(os.path.abspath(log_dir), "log_dir")
        is_live = settings.delivery.value != "manual"
        events: list[Choice] = [{"tensorboard": {"log_dir": str(folder)}}] if is_live else []
        options = RunOptions(run_dir=folder / RUN_FOLDER_NAME, name=name, if_exists="continue" if reopens else None)
        try:
            logger = open_logger([*events, *others], options, opening)
            return Recording(logger, writes_events=is_live and session_of(logger) is not None)
        except FolderInUseError:
            warn(f"another process records {log_dir}, so this writer's calls make a run of their own")
    return Recording(HubLogger(others, name=name), writes_events=False)


def _run_name(log_dir: str, root: Path) -> str:
    """Return the folder's path below the root or the working directory, as TensorBoard would name it from there."""
    path = Path(os.path.abspath(log_dir))
    for base in (root, Path.cwd()):
        if base in path.parents and "://" not in log_dir:
            return path.relative_to(base).as_posix()
    return "/".join(path.parts[1:][-2:]) or RUN_FOLDER_NAME
