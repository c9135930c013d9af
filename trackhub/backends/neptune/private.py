"""All that the adapter uses of Neptune's client beyond its documented API, mostly to keep it away from the process."""

import functools
import random
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from trackhub.backends.failures import rejecting
from trackhub.backends.files import check_no_links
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
LOCAL_MODES = ("offline", "debug")
HOOKS = ("_startup", "_shutdown_hook", "_before_fork", "_handle_fork_in_parent", "_handle_fork_in_child")
NAMES = (
    *(f"neptune:Run.{hook}" for hook in HOOKS),
    "neptune.attributes:FloatSeries._fetch_values_from_backend",
    "neptune.common.websockets.reconnecting_websocket:random",
    "neptune.internal.operation_processors.offline_operation_processor:get_container_full_path",
    "neptune.internal.operation_processors.utils:random",
)
RUN_ATTRIBUTES = ("_backend", "_op_processor", "_mode")
PAGE = 1000

_offline_folder: ContextVar[Path | None] = ContextVar("offline_folder", default=None)


def location_of(run: Any) -> dict[str, Any]:
    """Return where a user's run is. This reads private fields, since the public way asks the server."""
    if not hasattr(run, "get_attribute") or not hasattr(run, "_op_processor"):
        raise TypeError(f"run must be a neptune.Run, not a {type(run).__name__}")
    if run._mode.value in LOCAL_MODES:
        return {"mode": run._mode.value, "custom_run_id": run._id}
    where = {"project": f"{run._workspace}/{run._project_name}", "with_id": run._sys_id}
    return where | {"server": run._backend.credentials.token_origin_address}


def mode_of(run: Any) -> str:
    """Return how a run reaches the server, such as `async`."""
    return str(run._mode.value)


def token_of(run: Any) -> str:
    """Return the API token of a user's run, for another run beside it."""
    return str(run._backend.credentials.api_token)


def wait_for_answers(run: Any) -> None:
    """Wait until the server has answered all that is queued for it."""
    if mode_of(run) == "async":
        _wait_for_writes(run)


def _wait_for_writes(run: Any) -> None:
    """Wait as the run's own `wait` does. That holds a lock through an outage, on which the user's calls would stall."""
    run._op_processor.wait()


@contextmanager
def hearing_refusals(run: Any) -> Iterator[list[str]]:
    """Collect why the server has refused any of the block's writes, and wait for them. The client only prints that."""
    refusals: list[str] = []
    execute, our_thread = run._backend.execute_operations, threading.get_ident()

    def execute_and_hear(*args: Any, **kwargs: Any) -> tuple[int, list[Exception]]:
        count, errors = execute(*args, **kwargs)
        refusals.extend(map(str, errors))
        # With mode="sync" the first error would be raised, and the rest of a batch would go unsent.
        return count, [] if threading.get_ident() == our_thread else errors

    wait_for_answers(run)  # What is queued by now is the user's own.
    run._backend.execute_operations = execute_and_hear
    try:
        yield refusals
        _wait_for_writes(run)
    finally:
        run._backend.execute_operations = execute


def stored_values(run: Any, path: str, first_step: float, last_step: float) -> dict[float, Any]:
    """Return the server's values between two steps of a series. Of images it tells nothing."""
    fetch = getattr(run.get_attribute(path), "_fetch_values_from_backend", None)
    if fetch is None:
        return {}

    def step_at(index: int) -> float:
        return float(fetch(index, 1).values[0].step)

    indexes = range(fetch(0, 1).totalItemCount)
    start, end = bisect_left(indexes, first_step, key=step_at), bisect_right(indexes, last_step, key=step_at)
    return {point.step: point.value for offset in range(start, end, PAGE) for point in fetch(offset, PAGE).values}


def start_run(directory: Path, offline_id: str, options: Mapping[str, Any]) -> Any:
    """Start a `neptune.Run`. Offline, its queue lies below `directory`, and the next process continues it."""
    check_no_links(directory)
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
