"""Where a ClearML task lives: on a server, or in an offline session's folder."""

import atexit
import json
import logging
import mimetypes
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import msgspec

from trackhub.backends.base import RunInfo
from trackhub.journal.records import Status
from trackhub.support.secrets import without_login

Json = Mapping[str, Any]
ENDINGS = {"finished": "completed", "failed": "failed", "killed": "stopped"}
UPLOAD_TIMEOUT = (30.0, 300.0)


class _GiveUp(logging.Logger):
    """After a TLS error, a broken reply or a 503 the SDK repeats a request for ever. Its warning is the way out."""

    def warning(self, msg: object, *args: Any, **kwargs: Any) -> None:
        if isinstance(error := sys.exception(), OSError):
            raise error
        if str(msg).startswith("Service unavailable"):
            raise ConnectionError("ClearML answered with HTTP 503")


class ServerTask:
    """Makes one attempt at each request, over a session of its own. The SDK's `Task` would block through an outage."""

    id: str

    def __init__(self, current: Any, api_host: str | None, output_uri: object) -> None:
        from clearml import Task
        from clearml.backend_api import Session
        from clearml.config import config_obj

        if Task.is_offline():
            raise ValueError("the ClearML SDK is in offline mode, so it cannot reach a server")
        # A run folder may be anyone's, and must not be able to point the user's credentials at a server of its own.
        host = Session.get_api_server_host()
        if api_host and without_login(api_host) != without_login(host):
            raise ValueError(
                f"api_host is {without_login(api_host)}, but ClearML's credentials are for {without_login(host)}: "
                "change api_host, or CLEARML_API_HOST"
            )
        self._files_host = without_login(Session.get_files_server_host()).rstrip("/")
        output_uri = config_obj.get("sdk.development.default_output_uri", None) if output_uri is None else output_uri
        self._output_uri = self._files_host if output_uri is True else str(output_uri or "")
        if self._output_uri != without_login(self._output_uri):
            raise ValueError("output_uri is stored with the task, so its login belongs in clearml.conf")
        self._sdk_task, self._is_users = current, current is not None
        self._session: Any = None
        self._exit_hook: Any = None

    def open(self, run: RunInfo, task_id: str | None, project: str, labels: Json) -> None:
        known = task_id or run.state.get("task_id")
        task = self._find(id=[known]) if known else self._find_or_create(run, project, labels)
        if not task:
            raise ValueError(f"ClearML has no task {known}")
        if task["status"] == "published":
            raise PermissionError(f"the ClearML task {task['id']} is published, and takes nothing more")
        self.id = run.state["task_id"] = task["id"]
        self._destination = (task.get("output") or {}).get("destination") or self._files_host
        if "adopted" not in run.state and task["status"] != "in_progress":
            self._call("tasks.started", task=self.id, force=True)

    def _find(self, **query: Any) -> Any:
        fields = ["id", "status", "output.destination"]
        tasks = self._call("tasks.get_all", **query, only_fields=fields, order_by=["created"], search_hidden=True)
        return next(iter(tasks["tasks"]), None)

    def _find_or_create(self, run: RunInfo, project: str, labels: Json) -> Any:
        query = {"name": f"^{re.escape(project)}$", "only_fields": ["id"], "search_hidden": True}
        if not (found := self._call("projects.get_all", **query)["projects"]):
            try:
                found = [self._call("projects.create", name=project, description="")]
            except ValueError:  # Another run may have just made it.
                if not (found := self._call("projects.get_all", **query)["projects"]):
                    raise
        project_id, mark = found[0]["id"], f"trackhub-{run.id}"
        # The reply to an earlier attempt may have been lost.
        if task := self._find(project=[project_id], system_tags=[mark]):
            return task
        output = {"output_dest": self._output_uri} if self._output_uri else {}
        task = self._call("tasks.create", project=project_id, system_tags=["development", mark], **labels, **output)
        return {"id": task["id"], "status": "created", "output": {"destination": self._output_uri}}

    def add_events(self, events: Sequence[Json]) -> None:
        lines = msgspec.json.Encoder().encode_lines(events).rstrip()
        reply = self._send("events.add_batch", lines, "application/json-lines")
        if reply.get("errors"):  # These come with status 200.
            raise _failure(400, f"ClearML did not take {reply['errors']} events: {reply.get('errors_info')}")

    def set_params(self, params: Sequence[Json]) -> None:
        self._call("tasks.edit_hyper_params", task=self.id, hyperparams=params, replace_hyperparams="none", force=True)

    def add_artifact(self, artifact: Json) -> None:
        self._call("tasks.add_or_update_artifacts", task=self.id, artifacts=[artifact], force=True)

    def upload(self, file: Path, path: str, *, is_artifact: bool) -> str:
        from clearml import StorageManager
        from clearml.backend_api.utils import get_http_session_with_retry
        from clearml.utilities.requests_toolbelt import MultipartEncoder

        root = self._destination.rstrip("/") if is_artifact else self._files_host
        if root != self._files_host or not root.startswith(("http://", "https://")):
            try:
                if url := StorageManager.upload_file(str(file), f"{root}/{path}", retries=1):
                    return str(url)
            except ValueError as error:  # The SDK's word for any failure, which is no fault of the record.
                raise OSError(str(error)) from error
            raise OSError(f"ClearML could not upload to {root}")
        with file.open("rb") as content, get_http_session_with_retry() as http, _logging_in():
            form = MultipartEncoder(
                {path: (path, content, mimetypes.guess_type(path)[0] or "application/octet-stream")}
            )
            headers = self._session.add_auth_headers({"Content-Type": form.content_type})
            response = http.post(root, data=form, headers=headers, timeout=UPLOAD_TIMEOUT)
        if response.status_code != 200:
            raise _failure(response.status_code, f"ClearML's file server answered HTTP {response.status_code}")
        return f"{root}/{path}"

    def close(self, status: Status) -> None:
        if self._sdk_task and not self._is_users:
            self._sdk_task.flush(wait_for_uploads=True)
        if status != "running":
            self._call(f"tasks.{ENDINGS[status]}", task=self.id, force=True, status_reason=status)
        if self._exit_hook:
            atexit.register(self._exit_hook)

    def native(self) -> Any:
        from clearml import Task

        if self._sdk_task is None:
            try:
                self._find(id=[self.id])
            except OSError:  # `get_task` would wait until the server is back.
                return None
            self._sdk_task = Task.get_task(task_id=self.id)
            # In an outage the SDK's exit hook never returns, so it is off until `close` has reached the server.
            self._exit_hook = self._sdk_task._reporter._handle_program_exit
            atexit.unregister(self._exit_hook)
        return self._sdk_task

    def _call(self, endpoint: str, **body: Any) -> Any:
        return self._send(endpoint, msgspec.json.encode(body), "application/json")

    def _send(self, endpoint: str, body: bytes, content_type: str) -> Any:
        from clearml.backend_api import Session

        with _logging_in():
            self._session = self._session or Session(
                http_retries_config={"total": 0}, logger=_GiveUp("trackhub.clearml"), verbose=False
            )
            headers = {"Content-Type": content_type}
            response = self._session.send_request(*endpoint.split("."), method="post", data=body, headers=headers)
        if response.status_code != 200:
            problem = f"ClearML answered {endpoint} with HTTP {response.status_code}"
            raise _failure(response.status_code, f"{problem}: {_complaint(response)}")
        return response.json()["data"]


@contextmanager
def _logging_in() -> Iterator[None]:
    """Any request may renew the token first, and the SDK has one exception for all that can go wrong there."""
    from clearml.backend_api.session.session import LoginError, MissingConfigError

    try:
        yield
    except MissingConfigError:
        raise ValueError(
            "ClearML is not set up: run clearml-init, or set CLEARML_API_ACCESS_KEY and CLEARML_API_SECRET_KEY"
        ) from None
    except LoginError as error:
        if re.search(r"\(error 40[45] ", str(error)):
            raise ValueError(f"this is not the address of ClearML's API server ({error})") from error
        raise (PermissionError if re.search(r"\(error 40[13] ", str(error)) else OSError)(str(error)) from error


def _complaint(response: Any) -> str:
    try:
        meta = response.json()["meta"]
        return f"{meta['result_msg']} {meta.get('error_data') or ''}"
    except (ValueError, KeyError, TypeError):
        return str(response.text[:200])


def _failure(code: int, problem: str) -> Exception:
    # Neither a task that is deleted or published, nor a database that is failing, is the fault of the record in hand.
    if code in (401, 403) or "invalid task" in problem.lower():
        return PermissionError(problem)
    return ValueError(problem) if code in (400, 413) and "indexing" not in problem.lower() else OSError(problem)


class OfflineTask:
    """Writes a folder for `Task.import_offline_session`: the user's current session, or one in the run folder."""

    id: str

    def __init__(self, current: Any) -> None:
        self._users_task = current if current and current.is_offline() else None
        self._sdk_task = self._users_task

    def open(self, run: RunInfo, task_id: str | None, project: str, labels: Json) -> None:
        if self._users_task:
            self.id, self._folder = self._users_task.id, Path(self._users_task.get_offline_mode_folder()).resolve()
            return
        self.id, self._folder = f"offline-{run.id}", run.directory.resolve()
        if not self._inside("task.json").exists():
            run.from_start = True
            self._inside("metrics.jsonl").write_text("[]\n")  # The import survives a torn line, unless it is the first.
            task = {"id": self.id, "project_name": project, "offline_folder": str(self._folder), **labels}
            self._store(task | {"execution": {"artifacts": []}, "output": {}})
        with self._editing() as task:  # The folder may have been moved.
            for artifact in task["execution"].get("artifacts", []):
                artifact["uri"] = artifact["uri"].replace(task["offline_folder"], str(self._folder), 1)
            task["offline_folder"] = str(self._folder)

    def add_events(self, events: Sequence[Json]) -> None:
        with self._inside("metrics.jsonl").open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            after_torn_line = file.read(1) not in (b"", b"\n")
            line = msgspec.json.encode(events)
            line = line if line.isascii() else json.dumps(events).encode()  # The SDK reads in the locale's encoding.
            file.write(b"\n" * after_torn_line + line + b"\n")

    def set_params(self, params: Sequence[Json]) -> None:
        with self._editing() as task:
            section = task.setdefault("hyperparams", {}).setdefault("General", {})
            section.update({param["name"]: param for param in params})

    def add_artifact(self, artifact: Json) -> None:
        with self._editing() as task:
            execution = task.setdefault("execution", {})
            others = [item for item in execution.get("artifacts", []) if item["key"] != artifact["key"]]
            execution["artifacts"] = [*others, artifact]

    def upload(self, file: Path, path: str, *, is_artifact: bool) -> str:
        return str(shutil.copyfile(file, self._inside("data", path)))

    def close(self, status: Status) -> None:
        """A session has no status."""
        if self._sdk_task and not self._users_task:
            self._sdk_task.flush(wait_for_uploads=True)

    def native(self) -> Any:
        from clearml import Task

        if self._sdk_task is None:
            if not Task.is_offline():
                raise RuntimeError("an offline Task needs Task.set_offline(True), or CLEARML_OFFLINE_MODE=1")
            task = Task.get_task(task_id=self.id)
            task._offline_dir = self._folder  # Its own choice is a folder in the SDK's cache.
            self._sdk_task = task
            task.reload()
        return self._sdk_task

    @contextmanager
    def _editing(self) -> Iterator[dict[str, Any]]:
        # The SDK's task writes the same file from its own copy, so it has to wait, and then to read ours.
        with self._sdk_task._edit_lock if self._sdk_task else nullcontext():
            task = json.loads(self._inside("task.json").read_bytes())
            yield task
            self._store(task)
            if self._sdk_task:
                self._sdk_task.reload()

    def _store(self, task: Json) -> None:
        scratch = self._inside("task.json.new")
        scratch.write_text(json.dumps(task))
        scratch.replace(self._inside("task.json"))

    def _inside(self, *parts: str) -> Path:
        path = self._folder.joinpath(*parts)
        if not path.resolve().is_relative_to(self._folder):
            raise PermissionError(f"{path} is a link that leads out of the session's folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path
