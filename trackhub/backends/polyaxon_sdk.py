"""One Polyaxon run, offline or on a server. The SDK's own calls hide failures, and its uploader dies of the first."""

import posixpath
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from trackhub.support.notices import warn

SMALL_FILE = 2**18
GROWTH = 1.02


def make_sdk_run(where: Mapping[str, Any], client: Any, token: str | None) -> Any:
    """A `Run` that has used no network, captures nothing and sets no hook."""
    from polyaxon import settings
    from polyaxon.client import PolyaxonClient
    from polyaxon.exceptions import PolyaxonException
    from traceml.tracking import Run

    class QuietRun(Run):  # type: ignore[misc]
        def _ignore(self, *args: Any, **kwargs: Any) -> None: ...

        _set_exit_handler = _init_artifacts_tracking = refresh_data = _ignore

    if settings.CLIENT_CONFIG.no_op:
        raise ValueError("POLYAXON_NO_OP is set, so Polyaxon would take nothing: unset it, or leave this backend out")
    if client is None:
        config = settings.CLIENT_CONFIG.model_copy()
        config.host, config.retries = where.get("host", config.host), 0
        client = PolyaxonClient(config, token)
    names = [where.get(key) for key in ("owner", "project", "run_uuid")]
    captures = dict.fromkeys(("track_code", "track_env", "track_logs"), False)
    try:
        run = QuietRun(*names, client, is_offline="is_offline" in where, auto_create=False, **captures)
    except PolyaxonException as error:
        raise ValueError(f"Polyaxon: {error}") from error
    del QuietRun.refresh_data  # Only the constructor's call was unwanted.
    return run


class RunFiles(ABC):
    """The run's local folder, with one file of events for each key."""

    def __init__(self, sdk_run: Any) -> None:
        self._sdk_run = sdk_run
        self.folder = Path(sdk_run.get_artifacts_path())
        self._changed = set(self.folder.glob("events/*/*.plx"))
        self._listed: set[Path] = set()

    def merge(self, field: str, values: Mapping[str, Any]) -> None:
        data = self._sdk_run.run_data
        setattr(data, field, {**(getattr(data, field) or {}), **values})

    def list_artifacts(self, entries: Sequence[Mapping[str, Any]]) -> None:
        from traceml.artifacts import V1RunArtifact

        self._list([V1RunArtifact(is_input=False, **entry) for entry in entries])

    def event_file(self, kind: str, key: str) -> Path:
        """The file to append to, which the next `flush` takes for changed."""
        file = self.folder / "events" / kind / f"{key}.plx"
        if not file.exists() or not file.stat().st_size:
            file.parent.mkdir(parents=True, exist_ok=True)
            header = "" if kind == "text" else f"step|timestamp|{kind}"
            file.write_bytes(self._history(file) or header.encode())
        self._changed.add(file)
        return file

    def _history(self, file: Path) -> bytes:
        return b""

    def upload(self, source: Path, path: str) -> bool:
        """Says whether there is a server to upload to. If not, the file belongs in the folder."""
        return False

    def flush(self, *, everything: bool = False) -> None:
        """`everything` takes in what the user has written through the SDK."""
        if everything:
            self._changed.update(self.folder.glob("events/*/*.plx"))
        if new := sorted(self._changed - self._listed):  # The dashboard offers only what is listed.
            event = {"summary": {"is_event": True}}
            self.list_artifacts(
                [{"name": file.stem, "kind": file.parent.name, "path": self._path(file), **event} for file in new]
            )
            self._listed.update(new)
        self._store(everything)
        self._changed.clear()

    def _path(self, file: Path) -> str:
        return file.relative_to(self.folder).as_posix()

    @abstractmethod
    def _list(self, artifacts: list[Any]) -> None: ...

    @abstractmethod
    def _store(self, everything: bool) -> None: ...


class OfflineRun(RunFiles):
    """The folder holds the run's row too, as the SDK's offline mode leaves it."""

    def load_or_create(self, fields: Mapping[str, Any], *, must_exist: bool) -> bool:
        """Says whether the run had to be created."""
        if self._sdk_run.load_offline_run(str(self.folder), self._sdk_run):
            return False
        for field, value in fields.items():
            setattr(self._sdk_run.run_data, field, value)
        self._sdk_run.run_data.started_at = fields["created_at"]
        return True

    def set_status(self, status: str, when: datetime) -> None:
        data = self._sdk_run.run_data
        data.finished_at = None if status == "running" else when
        data.duration = data.finished_at and round((when - (data.started_at or when)).total_seconds())
        self._sdk_run.log_status(status, "Trackhub", last_transition_time=when, last_update_time=when)
        self.flush()

    def _list(self, artifacts: list[Any]) -> None:
        self._sdk_run.log_artifact_lineage(artifacts)

    def _store(self, everything: bool) -> None:
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as drafts:  # The SDK overwrites in place.
            self._sdk_run.persist_run(drafts)
            for draft in Path(drafts).iterdir():
                draft.replace(self.folder / draft.name)


class OnlineRun(RunFiles):
    """The server takes whole files only, so the folder keeps each series. In a managed job, the cluster uploads it."""

    def __init__(self, sdk_run: Any, *, uploads: bool) -> None:
        super().__init__(sdk_run)
        self._uploads = uploads
        self._api = sdk_run.client.runs_v1
        self._names = (sdk_run.owner, sdk_run.project, sdk_run.run_uuid)
        self._sent = {file: file.stat().st_size for file in self._files() if file not in self._changed}

    def load_or_create(self, fields: Mapping[str, Any], *, must_exist: bool) -> bool:
        owner, project, run_uuid = self._names
        try:
            self._sdk_run._run_data = self._call(self._api.get_run, *self._names)
        except LookupError:
            if must_exist:
                raise ValueError(f"Polyaxon has no run {run_uuid} in {owner}/{project}") from None
            fixed = {"uuid": run_uuid, "kind": "job", "runtime": "job", "is_managed": False, "managed_by": "user"}
            body = {key: value for key, value in fields.items() if value} | {"started_at": fields["created_at"]}
            body["name"] = body["name"][:128]
            try:
                self._call(self._api.sync_run, owner, project, body | fixed | {"status": "created"})
            except LookupError:
                raise ValueError(f"Polyaxon has no project {owner}/{project}: create it first") from None
            self._sdk_run._run_data = self._call(self._api.get_run, *self._names)
            return True
        return False

    def set_status(self, status: str, when: datetime) -> None:
        times = dict.fromkeys(("last_transition_time", "last_update_time"), when)
        condition = {"type": status, "status": True, "reason": "Trackhub", **times}
        # Without force, a run that has ended ignores every status.
        self._call(self._api.create_run_status, *self._names, {"condition": condition, "force": True})

    def merge(self, field: str, values: Mapping[str, Any]) -> None:
        self._call(self._api.patch_run, *self._names, {field: dict(values), "merge": True})
        super().merge(field, values)

    def _list(self, artifacts: list[Any]) -> None:
        body = {"artifacts": [artifact.to_dict() for artifact in artifacts]}
        self._call(self._api.create_run_artifacts_lineage, *self._names, body)

    def _history(self, file: Path) -> bytes:
        """An upload replaces the server's file, so a series that is new to this folder starts from that one."""
        import requests

        config = self._sdk_run.client.config
        query = {"path": self._path(file), "force": "true", "connection": self._sdk_run.artifacts_store}
        response = requests.get(self._url(), query, headers=config.get_full_headers(), timeout=config.timeout)
        if response.status_code == 404:
            return b""
        _check(response.status_code, response.reason)
        return bytes(response.content)

    def upload(self, source: Path, path: str) -> bool:
        from polyaxon.exceptions import PolyaxonShouldExitError

        if not self._uploads:
            return False
        options = {"path": posixpath.dirname(path), "connection": self._sdk_run.artifacts_store}
        try:
            response = self._sdk_run.store.upload_file(self._url(), str(source), show_progress=False, **options)
        except PolyaxonShouldExitError as error:
            raise ValueError(f"{path} is larger than POLYAXON_UPLOAD_SIZE allows") from error
        _check(response.status_code, response.text)
        return True

    def _url(self) -> str:
        config, settings = self._sdk_run.client.config, self._sdk_run.settings
        agent = settings and settings.agent and not config.in_cluster and settings.agent.url
        owner, project, run_uuid = self._names
        return f"{agent or config.host}/streams/v1/{self._sdk_run.namespace}/{owner}/{project}/runs/{run_uuid}/artifact"

    def _files(self) -> list[Path]:
        return [file for file in self.folder.rglob("*") if file.is_file()] if self._uploads else []

    def _store(self, everything: bool) -> None:
        for file in sorted(self._files() if everything else self._changed):
            size, sent = file.stat().st_size, self._sent.get(file, 0)
            # Sending a long series after every point would cost the square of its length.
            if size != sent and (everything or size < SMALL_FILE or size > sent * GROWTH):
                try:
                    self.upload(file, self._path(file))
                except ValueError as error:  # No record is to blame, and the other files must go on.
                    warn(f"{file} was not uploaded ({error})")
                self._sent[file] = size

    @staticmethod
    def _call(endpoint: Callable[..., Any], *args: Any) -> Any:
        from polyaxon.exceptions import ApiException

        try:
            return endpoint(*args, async_req=False)
        except ApiException as error:
            _check(error.status or 0, str(error.body or error.reason))
            raise


def _check(code: int, reason: str) -> None:
    if not 200 <= code < 300:
        kinds = {401: PermissionError, 403: PermissionError, 404: LookupError}
        kind = ValueError if code in (400, 413, 422) else kinds.get(code, ConnectionError)
        raise kind(f"Polyaxon answered {code}: {reason[:200]}")
