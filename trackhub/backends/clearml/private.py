"""All that the adapter uses of ClearML's SDK beyond its documented API."""

import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from trackhub.backends.errors import UnavailableError

NAMES = (
    "clearml:Task._reporter",
    "clearml.backend_api:Session._get_retry_codes",
    "clearml.backend_api.session.session:LoginError",
    "clearml.backend_api.session.session:MissingConfigError",
    "clearml.backend_api.utils:get_http_session_with_retry",
    "clearml.backend_interface.metrics.reporter:Reporter._handle_program_exit",
    "clearml.utilities.requests_toolbelt:MultipartEncoder",
    "clearml:Task._edit_lock",
)
UPLOAD_TIMEOUT = (30.0, 300.0)  # To connect, and to read.


def exit_hook_of(task: Any) -> Callable[[], None]:
    """Return the function with which a task sends its last events when the program ends."""
    hook: Callable[[], None] = task._reporter._handle_program_exit
    return hook


def edit_lock_of(task: Any) -> AbstractContextManager[object]:
    """Return the lock that a task holds while it changes its own fields."""
    lock: AbstractContextManager[object] = task._edit_lock
    return lock


def redirect(task: Any, task_id: str) -> None:
    """Have the SDK's object, which the script may hold, stand for another task from now on."""
    with task._edit_lock:
        task.id = task_id
        if task._metrics_manager is not None:
            task._metrics_manager._task_id = task_id


def set_offline_folder(task: Any, folder: Path) -> None:
    """Have an offline task write to this folder, and not to one in the SDK's cache."""
    task._offline_dir = folder


def post_form(session: Any, url: str, fields: Mapping[str, Any]) -> Any:
    """Stream files to the file server with the session's credentials, and return the reply."""
    from clearml.backend_api.utils import get_http_session_with_retry
    from clearml.utilities.requests_toolbelt import MultipartEncoder

    form = MultipartEncoder(fields)
    headers = session.add_auth_headers({"Content-Type": form.content_type})
    with get_http_session_with_retry() as http:
        return http.post(url, data=form, headers=headers, timeout=UPLOAD_TIMEOUT)


def new_session() -> Any:
    """Return a session that makes each request once."""
    from clearml.backend_api import Session

    # Its list of statuses to retry turns those replies into errors without headers, and `__init__` reads that list.
    # A subclass would not do: the SDK counts its sessions on their own class.
    session = Session.__new__(Session)
    session._get_retry_codes = list  # Returns an empty one.
    session.__init__(http_retries_config={"total": 0}, logger=_RaisingLogger("trackhub.clearml"), verbose=False)
    session.config = _ConfigWithoutWaiting(session.config)
    return session


class _RaisingLogger(logging.Logger):
    """Ends the SDK's endless retries, after a TLS error, a broken reply or a 503, by raising from its warning."""

    def warning(self, msg: object, *args: Any, **kwargs: Any) -> None:
        error = sys.exception()
        if isinstance(error, OSError):
            raise error
        if str(msg).startswith("Service unavailable"):
            raise UnavailableError("ClearML answered with HTTP 503")


class _ConfigWithoutWaiting:
    """The SDK's shared configuration, except that a 503 is returned to us, with its headers."""

    def __init__(self, config: Any) -> None:
        self._config = config

    def get(self, key: str, *args: Any, **kwargs: Any) -> Any:
        if key == "api.http.wait_on_maintenance_forever":
            return False
        return self._config.get(key, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)
