"""Keeping Neptune's client away from the process, and sorting its errors. The 1.x client no longer changes."""

import functools
import random
import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ParamSpec

QUIET: dict[str, Any] = {
    # What the client would capture by itself can hold secrets: the console, tracebacks and the code.
    "capture_stdout": False,
    "capture_stderr": False,
    "capture_traceback": False,
    "capture_hardware_metrics": False,
    "git_ref": False,
    "source_files": [],
}
REFUSALS = {
    *("Unauthorized", "Forbidden", "InactiveContainerException", "WritingToArchivedProjectException"),
    *("NeptuneLimitExceedException", "NeptuneSynchronizationAlreadyStoppedException"),
}
MISTAKES = {
    *("MetadataContainerNotFound", "ExceptionWithProjectsWorkspacesListing", "MetadataInconsistency"),
    *("NeptuneInvalidApiTokenException", "NeptuneWrongInitParametersException", "OperationNotSupported"),
    "NeptuneIncorrectProjectQualifiedNameException",
}
P = ParamSpec("P")

_offline_folder: ContextVar[Path | None] = ContextVar("offline_folder", default=None)


def sdk_call(method: Callable[P, None]) -> Callable[P, None]:
    """Errors are told by their classes' names, since a user's run may come from a fork of the client."""

    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            method(*args, **kwargs)
        except Exception as error:
            names = {kind.__name__ for kind in type(error).__mro__}
            if not names & (REFUSALS | MISTAKES):
                raise
            text = " ".join(re.sub(r"\x1b\[[0-9;]*m|-{4,}", " ", str(error)).split())
            raise (PermissionError if names & REFUSALS else ValueError)(f"Neptune: {text[:300]}") from error

    return call


def start_run(directory: Path, offline_id: str, options: Mapping[str, Any]) -> Any:
    """Offline, the client's queue lies below `directory`, and the next process continues it."""
    if any(path.is_symlink() for path in directory.rglob("*")):
        raise ValueError(f"{directory} holds a link, which could lead out of the run folder")
    folder = directory / ".neptune" / "offline" / f"run__{offline_id}"
    for queue in folder.glob("data-*.log"):  # After a line that a kill has torn, the client would read no further.
        with queue.open("rb+") as file:
            file.truncate(file.read().rfind(b"\n") + 1)
    previous = _offline_folder.set(folder)
    try:
        return _run_class()(**QUIET | dict(options))
    finally:
        _offline_folder.reset(previous)


@functools.cache
def _run_class() -> Any:
    import neptune
    from neptune.common.websockets import reconnecting_websocket
    from neptune.internal.operation_processors import offline_operation_processor, utils

    # These draw on the global generator from other threads, where restoring its state would race with training.
    utils.random = reconnecting_websocket.random = random.Random()
    offline_operation_processor.get_container_full_path = lambda *args: (
        _offline_folder.get() or utils.get_container_full_path(*args)
    )

    class Run(neptune.Run):  # type: ignore[misc]
        def _startup(self, debug_mode: bool) -> None:
            if self._capture_traceback:  # Only that needs the exception hook.
                super()._startup(debug_mode)
            else:
                self.start()

        def _ignore(self) -> None:
            """In an outage, these hooks would hold up the exit, and each fork of a data loader."""

        _shutdown_hook = _before_fork = _handle_fork_in_parent = _handle_fork_in_child = _ignore

    return Run
