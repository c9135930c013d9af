"""Keeping Neptune's client away from the process, and sorting its errors. The 1.x client no longer changes."""

import functools
import random
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from trackhub.backends.errors import RefusedError, RejectedError, UnavailableError
from trackhub.backends.failures import UNAVAILABLE_STATUSES, causes, error_for_status, rejecting, transport_errors
from trackhub.support.files import explain_disk_errors

QUIET: dict[str, Any] = {
    # What the client would capture by itself can hold secrets: the console, tracebacks and the code.
    "capture_stdout": False,
    "capture_stderr": False,
    "capture_traceback": False,
    "capture_hardware_metrics": False,
    "git_ref": False,
    "source_files": [],
}
# Errors are told by their classes' names, since a user's run may come from a fork of the client.
REFUSALS = {
    "Unauthorized",
    "Forbidden",
    "InactiveContainerException",
    "WritingToArchivedProjectException",
    "NeptuneLimitExceedException",
    "NeptuneSynchronizationAlreadyStoppedException",
}
REJECTIONS = {
    "MetadataContainerNotFound",
    "ExceptionWithProjectsWorkspacesListing",
    "MetadataInconsistency",
    "NeptuneInvalidApiTokenException",
    "NeptuneWrongInitParametersException",
    "OperationNotSupported",
    "NeptuneIncorrectProjectQualifiedNameException",
}
LONGEST_MESSAGE = 300
_COLOURS_AND_RULES = re.compile(r"\x1b\[[0-9;]*m|-{4,}")

_offline_folder: ContextVar[Path | None] = ContextVar("offline_folder", default=None)


@contextmanager
def sdk_call() -> Iterator[None]:
    """Raise the client's failures in the block as delivery understands them. Also a decorator."""
    with transport_errors("Neptune"):
        try:
            yield
        except Exception as error:
            meaning = _meaning_of(error)
            if meaning is None:
                raise
            raise meaning from error


def _meaning_of(error: Exception) -> Exception | None:
    """Return the error to raise for one of the client's, or None if it says nothing in particular."""
    names = {kind.__name__ for kind in type(error).__mro__}
    text = " ".join(_COLOURS_AND_RULES.sub(" ", str(error)).split())
    message = f"Neptune: {text[:LONGEST_MESSAGE]}"
    if names & REFUSALS:
        return RefusedError(message)
    if names & REJECTIONS:
        return RejectedError(message)
    if "CannotResolveHostname" in names:
        return UnavailableError(message)
    if "ClientHttpError" in names:
        return error_for_status(int(getattr(error, "status", 0)), message)
    for cause in causes(error):
        response: Any = getattr(cause, "response", None)
        if getattr(response, "status_code", None) in UNAVAILABLE_STATUSES:
            return error_for_status(response.status_code, message, response.headers)
    return None


def start_run(directory: Path, offline_id: str, options: Mapping[str, Any]) -> Any:
    """Start a `neptune.Run`. Offline, its queue lies below `directory`, and the next process continues it."""
    if any(path.is_symlink() for path in directory.rglob("*")):
        raise RejectedError(f"{directory} holds a link, which could lead out of the run folder")
    folder = directory / ".neptune" / "offline" / f"run__{offline_id}"
    for queue in folder.glob("data-*.log"):
        _cut_torn_line(queue)
    run_class = _run_class()
    token = _offline_folder.set(folder)
    try:
        with rejecting("Neptune"):
            return run_class(**QUIET | dict(options))
    finally:
        _offline_folder.reset(token)


def _cut_torn_line(queue: Path) -> None:
    """Remove a last line that a kill has torn, after which the client would read no further."""
    with explain_disk_errors(queue, "run_dir"), queue.open("rb+") as file:
        file.truncate(file.read().rfind(b"\n") + 1)


@functools.cache
def _run_class() -> Any:
    """Return a subclass of `neptune.Run` that sets no hooks. The first call also patches the client."""
    import neptune
    from neptune.common.websockets import reconnecting_websocket
    from neptune.internal.operation_processors import offline_operation_processor, utils

    # These draw on the global generator from other threads, where restoring its state would race with training.
    utils.random = reconnecting_websocket.random = random.Random()

    def queue_folder(*arguments: Any) -> Any:
        return _offline_folder.get() or utils.get_container_full_path(*arguments)

    offline_operation_processor.get_container_full_path = queue_folder

    class Run(neptune.Run):  # type: ignore[misc]
        def _startup(self, debug_mode: bool) -> None:
            if self._capture_traceback:  # Only that needs the exception hook.
                super()._startup(debug_mode)
            else:
                self.start()

        def _ignore(self) -> None:
            """Do nothing. In an outage, these hooks would hold up the exit, and each fork of a data loader."""

        _shutdown_hook = _before_fork = _handle_fork_in_parent = _handle_fork_in_child = _ignore

    return Run
