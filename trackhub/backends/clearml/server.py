"""A ClearML task on a server."""

import atexit
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

import msgspec

from trackhub.backends.base import Predecessor, RunInfo
from trackhub.backends.clearml import private
from trackhub.backends.clearml.api import Api, error_for_reply
from trackhub.backends.errors import RefusedError, RejectedError
from trackhub.backends.options import settled_path
from trackhub.journal.records import Status
from trackhub.support.notices import warn
from trackhub.support.secrets import without_login

Json = Mapping[str, Any]
ENDINGS = {"finished": "completed", "failed": "failed", "killed": "stopped"}
IDLE_REASON = "non-responsive"  # The server's word when it stops a task by itself.
WATCH_INTERVAL = 60.0
CLAIM = "trackhub_holds"


class ServerTask:
    """A task that is reached through ClearML's API. `current` is the SDK's `Task` for it, if the user has one."""

    id: str

    def __init__(self, current: Any, api_host: str | None, output_uri: object) -> None:
        from clearml import Task
        from clearml.backend_api import Session

        if Task.is_offline():
            raise ValueError("the ClearML SDK is in offline mode, so it cannot reach a server")
        # A run folder is untrusted, and must not be able to point the user's credentials at a server of its own.
        host = Session.get_api_server_host()
        if api_host and without_login(api_host) != without_login(host):
            raise ValueError(
                f"api_host is {without_login(api_host)}, but ClearML's credentials are for {without_login(host)}: "
                "change api_host, or CLEARML_API_HOST"
            )
        self._files_host = without_login(Session.get_files_server_host()).rstrip("/")
        self._web_host = without_login(Session.get_app_server_host()).rstrip("/")
        self._output_uri = _settled_output_uri(output_uri, self._files_host)
        self._has_chosen_output = output_uri is not None
        self._current = current
        self._sdk_task: Any = None
        self._run: RunInfo | None = None
        self._api = Api()
        self._exit_hook: Any = None

    def has_run(self, run: RunInfo) -> bool:
        """Return whether the server still has the run's task. If not, the next `open` makes one."""
        if "task_id" in run.state and self._find(id=[run.state["task_id"]]):
            return True
        run.state.pop("task_id", None)
        return False

    def claim(self, task_id: str, run_id: str) -> bool:
        """Note in a task of the user's that it is this run's, unless it is another's."""
        runtime = (self._find(id=[task_id]) or {}).get("runtime") or {}  # Neither a clone nor a reset keeps this field.
        if runtime.get(CLAIM, run_id) != run_id:
            return False
        with suppress(RefusedError):  # It has ended, or is gone, as `open` will say.
            self._api.call("tasks.edit", task=task_id, force=True, runtime=runtime | {CLAIM: run_id})
        return True

    def unclaim(self) -> None:
        """Remove that note."""
        runtime = (self._find(id=[self.id]) or {}).get("runtime") or {}
        if runtime.pop(CLAIM, None):
            self._edit("tasks.edit", runtime=runtime)

    def open(self, run: RunInfo, project: str, labels: Json) -> None:
        """Find the task or create it, and mark it as running unless it is the user's."""
        known_id = run.users_id or run.state.get("task_id")
        task = self._find(id=[known_id]) if known_id else self._find_or_create(run, project, labels)
        if not task:
            raise RejectedError(f"ClearML has no task {known_id}")
        if task["status"] == "published":
            raise RefusedError(f"the ClearML task {task['id']} is published, and takes nothing more")
        self.id = run.state["task_id"] = task["id"]
        self._was_aborted = False
        if self._sdk_task and self._run and self._run.successor_id == run.id:
            private.redirect(self._sdk_task, self.id)
        else:
            self._sdk_task, self._exit_hook = self._current if run.users_id else None, None
        run.url = f"{self._web_host}/projects/*/experiments/{self.id}"
        self._destination = (task.get("output") or {}).get("destination") or self._files_host
        self._run, self._is_adopted = run, run.is_adopted
        if not self._is_adopted and task["status"] != "in_progress":
            self._api.call("tasks.started", task=self.id, force=True)
        self._watched_at = time.monotonic()

    def take_over(self, predecessor: Predecessor) -> None:
        """End the task that this one has replaced, and copy the hyperparameters that the user has set there."""
        task_id = predecessor.state["task_id"]
        earlier, own = (self._find(["hyperparams"], id=[each]) for each in (task_id, self.id))
        if not earlier or earlier["status"] == "published":
            return
        known = own.get("hyperparams") or {}
        sections = (earlier.get("hyperparams") or {}).items()
        params = [item for name, part in sections for key, item in part.items() if key not in known.get(name, ())]
        if params := [item for item in params if item["section"] != "properties"]:
            self.set_params(params)
        message = f"Training goes on in the task {self.id}"
        self._api.call("tasks.stopped", task=task_id, force=True, status_reason="abandoned", status_message=message)

    def watch(self, *, now: bool = False) -> None:
        """Look, once in a while, whether someone has aborted the task. That stops nothing, which the user must know."""
        is_due = now or time.monotonic() > self._watched_at + WATCH_INTERVAL
        if self._is_adopted or self._was_aborted or not is_due:
            return
        self._watched_at = time.monotonic()
        task = self._find(id=[self.id]) or {}
        if task.get("status") == "stopped" and IDLE_REASON not in str(task.get("status_reason")):
            self._was_aborted = True
            warn(f"the task {self.id} was aborted in ClearML. That stops no training, and delivery goes on.")

    def _find(self, more_fields: Sequence[str] = (), **query: Any) -> Any:
        """Return the oldest task that matches, or None."""
        fields = ["id", "status", "status_reason", "tags", "output.destination", "runtime", *more_fields]
        tasks = self._api.call("tasks.get_all", **query, only_fields=fields, order_by=["created"], search_hidden=True)
        return next(iter(tasks["tasks"]), None)

    def _find_or_create(self, run: RunInfo, project_name: str, labels: Json) -> Any:
        project = self._project(project_name)
        project_id = project["id"]
        mark = f"trackhub-{run.id}"
        # The reply to an earlier attempt may have been lost.
        task = self._find(project=[project_id], system_tags=[mark])
        if task:
            return task
        destination = self._output_uri
        if not self._has_chosen_output:
            destination = project.get("default_output_destination") or destination
        more = {"output_dest": destination} if destination else {}
        if run.parent_id:
            more["parent"] = run.parent_id
        task = self._api.call("tasks.create", project=project_id, system_tags=["development", mark], **labels, **more)
        return {"id": task["id"], "status": "created", "output": {"destination": destination}}

    def _project(self, name: str) -> Any:
        """Return the project with this name, which is created if need be."""
        name = "/".join(part.strip() for part in name.split("/") if part)  # As the server stores it.
        project = self._find_project(name)
        if project is None:
            try:
                project = self._api.call("projects.create", name=name, description="")
            except RejectedError:  # Another run may have just made it.
                project = self._find_project(name)
                if project is None:
                    raise
        return project

    def _find_project(self, name: str) -> Any:
        fields = ["id", "default_output_destination"]
        reply = self._api.call("projects.get_all", name=f"^{re.escape(name)}$", only_fields=fields, search_hidden=True)
        return next(iter(reply["projects"]), None)

    def add_events(self, events: Sequence[Json]) -> None:
        """Add scalars, log lines, plots or images, each as one of ClearML's events."""
        lines = msgspec.json.Encoder().encode_lines(events).rstrip()
        reply = self._api.post("events.add_batch", lines, "application/json-lines")
        if reply.get("errors"):  # These come with status 200.
            raise error_for_reply(
                HTTPStatus.BAD_REQUEST, f"ClearML did not take {reply['errors']} events: {reply.get('errors_info')}"
            )

    def delete_events(self, is_wrong: Callable[[Json], bool]) -> None:
        """Ask for a successor: a server deletes only all of a task's events, the user's too."""
        raise NotImplementedError

    def set_params(self, params: Sequence[Json]) -> None:
        """Add or replace hyperparameters."""
        self._edit("tasks.edit_hyper_params", hyperparams=params, replace_hyperparams="none")

    def _edit(self, endpoint: str, **body: Any) -> None:
        """Make an edit that an ended task refuses, even with `force`. The server itself stops a task that is idle."""
        try:
            self._api.call(endpoint, task=self.id, force=True, **body)
            return
        except RefusedError:
            self.watch(now=True)
            status = (self._find(id=[self.id]) or {}).get("status")
            if status not in ENDINGS.values():
                raise
        self._api.call("tasks.started", task=self.id, force=True)
        try:
            self._api.call(endpoint, task=self.id, force=True, **body)
        finally:
            if self._is_adopted:  # How it ended is its owner's word.
                self._api.call(f"tasks.{status}", task=self.id, force=True)

    def tags(self) -> list[str]:
        """Return the task's tags."""
        task = self._find(id=[self.id]) or {}
        return list(task.get("tags") or ())

    def update(self, fields: Json) -> None:
        """Replace fields of the task, such as its name."""
        self._api.call("tasks.update", task=self.id, **fields)

    def set_script(self, script: Json) -> None:
        """Replace what the task says of its code."""
        self._edit("tasks.edit", script=script)

    def add_artifact(self, artifact: Json) -> None:
        """List an uploaded file among the task's artifacts."""
        self._edit("tasks.add_or_update_artifacts", artifacts=[artifact])

    def upload(self, file: Path, path: str, *, is_artifact: bool) -> str:
        """Upload a file, and return its URL. Images always go to the file server."""
        root = self._destination.rstrip("/") if is_artifact else self._files_host
        is_file_server = root == self._files_host and root.startswith(("http://", "https://"))
        if not is_file_server:
            return _upload_to_storage(file, root, path)
        self._api.upload(root, file, path)
        return f"{root}/{path}"

    def close(self, status: Status, reason: str) -> None:
        """Send what the user has logged through the SDK, and end the task unless the status is "running"."""
        if self._sdk_task and self._sdk_task is not self._current:
            self._sdk_task.flush(wait_for_uploads=True)
        if status != "running":
            self.watch(now=True)
            message = reason or ("It was aborted here, but training went on" if self._was_aborted else "")
            self._api.call(
                f"tasks.{ENDINGS[status]}", task=self.id, force=True, status_reason=status, status_message=message
            )
        if self._exit_hook and not (self._run and self._run.successor_id):
            atexit.register(self._exit_hook)

    def native(self) -> Any:
        """Return the SDK's `Task`, or None while the server is down."""
        from clearml import Task

        if self._sdk_task is None:
            try:
                self._find(id=[self.id])
            except Exception:  # `get_task` would wait until the server is back.
                return None
            self._sdk_task = Task.get_task(task_id=self.id)
            # In an outage the SDK's exit hook never returns, so it is off until `close` has reached the server.
            self._exit_hook = private.exit_hook_of(self._sdk_task)
            atexit.unregister(self._exit_hook)
        return self._sdk_task


def _settled_output_uri(output_uri: object, files_host: str) -> str:
    """Return where artifacts go: a URL, an absolute path, or empty text for the server's default."""
    from clearml.config import config_obj

    if output_uri is None:
        output_uri = config_obj.get("sdk.development.default_output_uri", None)
    if output_uri is True:
        return files_host
    uri = str(output_uri or "")
    if uri != without_login(uri):
        raise ValueError("output_uri is stored with the task, so its login belongs in clearml.conf")
    if uri and "://" not in uri and not uri.startswith("file:"):
        return settled_path(uri, "output_uri")
    return uri


def _upload_to_storage(file: Path, root: str, path: str) -> str:
    """Upload to a bucket or a folder through the SDK, and return the file's URL."""
    from clearml import StorageManager

    problem = f"ClearML could not upload to {root}, which output_uri chooses"
    try:
        url = StorageManager.upload_file(str(file), f"{root}/{path}", retries=1)
    except ValueError as error:  # The SDK's word for any failure, which is no fault of the record.
        raise OSError(f"{problem}: {error}") from error
    if not url:
        raise OSError(problem)
    return str(url)
