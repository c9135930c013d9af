"""A Polyaxon run on a server. The SDK's own calls hide failures, and its uploader dies of the first."""

import posixpath
import time
from collections.abc import Callable, Collection, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from trackhub.backends.errors import RefusedError, RejectedError
from trackhub.backends.failures import NOT_FOUND, error_for_status, rejecting
from trackhub.backends.polyaxon import private
from trackhub.backends.polyaxon.runs import StoredRun
from trackhub.support.notices import WarnOnce

# Sending a long series after every point would cost the square of its length, so a file above this size waits until it
# has grown by this factor, or for this many seconds.
SMALL_FILE_BYTES = 2**18
GROWTH_FACTOR = 1.02
LONGEST_WAIT = 600.0
CLAIM = "trackhub_holds"


def is_on_server(sdk_run: Any, run_uuid: str) -> bool:
    """Return whether the SDK run's project has a run with this UUID."""
    try:
        _call(sdk_run.client.runs_v1.get_run, sdk_run.owner, sdk_run.project, run_uuid)
    except FileNotFoundError:
        return False
    return True


def claim_run(sdk_run: Any, run_uuid: str, run_id: str) -> bool:
    """Note in a run of the user's that it is this one's, unless it is another's."""
    api, names = sdk_run.client.runs_v1, (sdk_run.owner, sdk_run.project, run_uuid)
    own = f"{run_uuid} {run_id}"  # A restart copies the notes to a run with another UUID.
    noted = (_call(api.get_run, *names).meta_info or {}).get(CLAIM, "")
    if noted.startswith(run_uuid) and noted != own:
        return False
    _call(api.patch_run, *names, {"meta_info": {CLAIM: own}, "merge": True})
    return True


class OnlineRun(StoredRun):
    """A run whose row is on a server. That takes whole files only, so the folder keeps each series.

    Without `uploads`, as in a managed job, the cluster uploads the folder.
    """

    def __init__(self, sdk_run: Any, folder_option: str, *, uploads: bool) -> None:
        super().__init__(sdk_run, folder_option)
        self._uploads = uploads
        self._api = sdk_run.client.runs_v1
        self._names = (sdk_run.owner, sdk_run.project, sdk_run.run_uuid)
        self._sent_sizes = {file: file.stat().st_size for file in self._files() if file not in self._changed}
        self._warn = WarnOnce()

    def load_or_create(self, fields: Mapping[str, Any], *, must_exist: bool) -> bool:
        owner, project, run_uuid = self._names
        try:
            self._load()
        except FileNotFoundError:
            if must_exist:
                raise RejectedError(f"Polyaxon has no run {run_uuid} in {owner}/{project}") from None
        else:
            return False
        self._create(fields)
        self._sent_sizes.clear()  # The folder may be that of a run which the server has lost.
        self._load()
        return True

    def _load(self) -> None:
        private.set_row(self._sdk_run, _call(self._api.get_run, *self._names))

    def _create(self, fields: Mapping[str, Any]) -> None:
        owner, project, run_uuid = self._names
        body = {key: value for key, value in fields.items() if value}
        body.update(
            started_at=fields["created_at"],
            uuid=run_uuid,
            kind="job",
            runtime="job",
            is_managed=False,
            managed_by="user",
            status="created",
        )
        try:
            _call(self._api.sync_run, owner, project, body)
        except FileNotFoundError:
            raise RejectedError(f"Polyaxon has no project {owner}/{project}: create it first") from None

    def set_status(self, status: str, when: datetime, message: str | None = None) -> None:
        times = dict.fromkeys(("last_transition_time", "last_update_time"), when)
        condition = {"type": status, "status": True, "reason": "Trackhub", "message": message, **times}
        # Without force, a run that has ended ignores every status.
        _call(self._api.create_run_status, *self._names, {"condition": condition, "force": True})

    def merge(self, field: str, values: Mapping[str, Any]) -> None:
        _call(self._api.patch_run, *self._names, {field: dict(values), "merge": True})
        super().merge(field, values)

    def remove_outputs(self, keys: Collection[str]) -> None:
        if keys:  # They are replaced as a whole, and the user's own must stay.
            self._sdk_run.run_data.outputs = _call(self._api.get_run, *self._names).outputs
            super().remove_outputs(keys)

    def cut_events(self, kind: str, key: str, first_step: int) -> bytes | None:
        self._sent_sizes.pop(self._event_path(kind, key), None)
        return super().cut_events(kind, key, first_step)

    def update(self, fields: Mapping[str, Any]) -> None:
        _call(self._api.patch_run, *self._names, dict(fields))
        super().update(fields)

    def _list(self, artifacts: list[Any]) -> None:
        body = {"artifacts": [artifact.to_dict() for artifact in artifacts]}
        _call(self._api.create_run_artifacts_lineage, *self._names, body)

    def _history(self, file: Path) -> bytes:
        """Download the server's file. An upload replaces it, so a series that is new here must start from it."""
        import requests

        config = self._sdk_run.client.config
        query = {"path": self._path(file), "force": "true", "connection": self._sdk_run.artifacts_store}
        response = requests.get(self._url(), query, headers=config.get_full_headers(), timeout=config.timeout)
        if response.status_code == NOT_FOUND:
            return b""
        _check(response.status_code, response.reason, response.headers)
        return bytes(response.content)

    def put(self, source: Path, path: str) -> None:
        if self._uploads:
            self._upload(source, path)
        else:
            super().put(source, path)

    def _upload(self, source: Path, path: str) -> None:
        from polyaxon.exceptions import PolyaxonShouldExitError

        options = {"path": posixpath.dirname(path), "connection": self._sdk_run.artifacts_store}
        try:
            response = self._sdk_run.store.upload_file(self._url(), str(source), show_progress=False, **options)
        except PolyaxonShouldExitError as error:
            raise RejectedError(f"{path} is larger than POLYAXON_UPLOAD_SIZE allows") from error
        _check(response.status_code, response.text, response.headers)

    def _url(self) -> str:
        """Return the address of this run's files: on its agent if that can be reached, or else on the server."""
        config = self._sdk_run.client.config
        settings = self._sdk_run.settings
        host = config.host
        if settings and settings.agent and settings.agent.url and not config.in_cluster:
            host = settings.agent.url
        owner, project, run_uuid = self._names
        return f"{host}/streams/v1/{self._sdk_run.namespace}/{owner}/{project}/runs/{run_uuid}/artifact"

    def _files(self) -> list[Path]:
        return [file for file in self.folder.rglob("*") if file.is_file()] if self._uploads else []

    def _store(self, everything: bool) -> None:
        if not self._uploads:
            return
        now = time.monotonic()
        for file in sorted(self._files() if everything else self._changed | self.unsent.keys()):
            size = file.stat().st_size
            sent_size = self._sent_sizes.get(file, 0)
            if size == sent_size:
                continue
            has_waited = now > self.unsent.setdefault(file, now) + LONGEST_WAIT
            if not (everything or has_waited or size < SMALL_FILE_BYTES or size > sent_size * GROWTH_FACTOR):
                continue
            try:
                self._upload(file, self._path(file))
            except RejectedError as error:  # No record is to blame, and the other files must go on.
                self._warn(f"{file} was not uploaded ({error})", file)
            else:
                del self.unsent[file]
            self._sent_sizes[file] = size

    def check_complete(self) -> None:
        if self.unsent:
            paths = ", ".join(sorted(map(self._path, self.unsent)))
            raise RefusedError(
                f"Polyaxon lacks the latest of {paths}: raise POLYAXON_UPLOAD_SIZE or the server's limit"
            )


def _call(endpoint: Callable[..., Any], *args: Any) -> Any:
    """Call the API and wait for its reply."""
    from polyaxon.exceptions import ApiException

    try:
        with rejecting("Polyaxon"):  # The client checks its arguments first.
            return endpoint(*args, async_req=False)
    except ApiException as error:
        _check(error.status or 0, str(error.body or error.reason), error.headers)
        raise


def _check(status: int, reason: str, headers: Any) -> None:
    if not 200 <= status < 300:
        raise error_for_status(status, f"Polyaxon answered {status}: {reason[:200]}", headers)
