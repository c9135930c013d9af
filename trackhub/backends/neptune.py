"""Neptune, through a run of its 1.x client."""

import base64
import json
import math
import os
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from trackhub.backends.base import Backend, RunInfo
from trackhub.backends.names import safe_name
from trackhub.backends.neptune_fields import Fields
from trackhub.backends.neptune_sdk import sdk_call, start_run
from trackhub.journal.records import Artifact, Histogram, Image, Params, Scalars, Status, Text
from trackhub.support.notices import WarnOnce, warn
from trackhub.support.secrets import Masker

HOSTED = "https://app.neptune.ai"
CLOSED = (
    "Neptune's hosted service is reported closed since March 2026. Runs are kept in their folders, and "
    "`trackhub sync RUN --to NAME` sends them to another tracker"
)
LONGEST_ENTRY = 1000
LONGEST_PARAM = 16_384
LARGEST_IMAGE = 32 * 2**20

Point = tuple[str, int, float, Any]


class NeptuneBackend(Backend):
    """Takes the arguments of `neptune.init_run`, or a `run` that is already open. `server` is read from the token."""

    requires = {"neptune": "neptune"}

    def __init__(
        self,
        api_token: str | None = None,
        project: str | None = None,
        *,
        run: Any = None,
        mode: str | None = None,
        with_id: str | None = None,
        custom_run_id: str | None = None,
        name: str | None = None,
        description: str | None = None,
        tags: str | Sequence[str] | None = None,
        server: str | None = None,
        **init_options: Any,
    ) -> None:
        import neptune

        self._file = neptune.types.File
        self._adopted = run
        self._sdk_run: Any = None
        self._labels = Masker().value({"name": name, "description": description, "tags": tags})
        self._init_options = init_options | {"api_token": api_token, "mode": mode}
        self._warn = WarnOnce()
        if run is None:
            self._check(api_token, mode or os.environ.get("NEPTUNE_MODE") or "async")

    def _check(self, api_token: str | None, mode: str) -> None:
        where = self.location
        if mode not in ("async", "sync", "offline", "debug"):
            raise ValueError(f"Neptune's mode must be 'async', 'sync', 'offline' or 'debug', not {mode!r}")
        if len(where.get("custom_run_id", "")) > 36:
            raise ValueError("Neptune would ignore a custom_run_id of more than 36 characters, and start a new run")
        if "mode" in where:
            return
        if not (server := _server_of(api_token)):
            raise ValueError(f"Neptune needs a valid api_token (or NEPTUNE_API_TOKEN), or mode='offline'. {CLOSED}.")
        if "project" not in where:
            raise ValueError("Neptune needs project='workspace/name', or NEPTUNE_PROJECT")
        if f".{urlsplit(server).hostname}".endswith((".neptune.ai", ".neptune.ml")):
            warn(f"{CLOSED}.")

    @classmethod
    def locate(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        if (run := options.get("run")) is not None:
            return _place_of(run)
        where = {
            key: options.get(key) or os.environ.get(f"NEPTUNE_{key.upper()}")
            for key in ("mode", "project", "custom_run_id")
        }
        if where["mode"] in ("offline", "debug"):
            where["project"] = None
        else:
            where |= {"mode": None, "server": _server_of(options.get("api_token")) or options.get("server")}
        return {key: value for key, value in (where | {"with_id": options.get("with_id")}).items() if value}

    def name_for(self, key: str) -> str:
        return safe_name(key, r"[\x00-\x1f]|(?<![^/])/|/\Z")

    def native(self) -> Any:
        return self._sdk_run

    @sdk_call
    def open(self, run: RunInfo) -> None:
        self._run = run
        if run.from_start:  # When all is sent again, each point must go where it went before.
            run.state.pop("fields", None)
        if self._adopted is not None:
            run.state["adopted"] = "yes"
            self._sdk_run = self._adopted
            return
        ids = {key: self.location.get(key) for key in ("project", "with_id", "custom_run_id")}
        if not ids["with_id"]:
            ids["custom_run_id"] = ids["custom_run_id"] or run.id
            self._labels["name"] = self._labels["name"] or run.name
        offline_id = uuid.uuid5(uuid.NAMESPACE_OID, f"{run.id}{ids['custom_run_id']}")
        self._sdk_run = start_run(run.directory, str(offline_id), ids | self._labels | self._init_options)
        self._tell("running")

    @sdk_call
    def write_scalars(self, batch: Sequence[Scalars]) -> None:
        points = []
        for record in batch:
            for key, value in record.values.items():
                if math.isfinite(value):
                    points.append((key, record.step, record.time, value))
                else:
                    self._warn(f"Neptune cannot store NaN or infinity, so {key!r} has a gap there", key)
        self._extend("FloatSeries", points)

    @sdk_call
    def write_params(self, params: Params) -> None:
        fields = self._fields()
        for key, value in params.values.items():
            if value is None or isinstance(value, list) or (isinstance(value, int) and abs(value) >= 2**31):
                value = json.dumps(value, ensure_ascii=False)
            if isinstance(value, str):
                value = self._fitted(value, LONGEST_PARAM, f"params/{key}", fields)
            path, is_old = fields.place(f"params/{key}", "atom")
            if is_old and not self._sdk_run.exists(path):  # Offline, the client knows nothing of earlier processes.
                self._sdk_run[path] = value
            if self._sdk_run.exists(path):  # A field cannot change its type.
                del self._sdk_run[path]
            self._sdk_run[path] = value
        self._commit(fields)

    @sdk_call
    def write_text(self, text: Text) -> None:
        self._write_entry(text, text.text)

    @sdk_call
    def write_histogram(self, histogram: Histogram) -> None:
        # The bins are equally wide, and all their edges would not fit in an entry.
        bounds = [histogram.edges[0], histogram.edges[-1]]
        content = {"range": bounds, "counts": histogram.counts, "non_finite": histogram.non_finite}
        self._write_entry(histogram, json.dumps(content, separators=(",", ":")))

    def _write_entry(self, record: Text | Histogram, text: str) -> None:
        fields = self._fields()
        text = self._fitted(text, LONGEST_ENTRY, f"{record.key}/step_{record.step}", fields)
        self._extend("StringSeries", [(record.key, record.step, record.time, text)], fields)

    def _fitted(self, text: str, limit: int, key: str, fields: Fields) -> str:
        if len(text) <= limit:
            return text
        # The client names a file after the field, so that name must be short.
        path, _ = fields.place(safe_name(f"whole/{key}", r"[^ -~]", 150), "atom")
        self._sdk_run[path].upload(self._file.from_content(text, extension="txt"))
        note = f"... (shortened; the whole is in {path})"
        return text[: limit - len(note)] + note

    @sdk_call
    def write_image(self, image: Image) -> None:
        if os.path.getsize(image.path) > LARGEST_IMAGE:
            raise ValueError("Neptune would store an image of more than 32 MiB as an empty one")
        self._extend("FileSeries", [(image.key, image.step, image.time, self._file(image.path))])

    @sdk_call
    def write_artifact(self, artifact: Artifact) -> None:
        source, fields = Path(artifact.path), self._fields()
        folder = f"files/{artifact.key}" + ("" if artifact.step is None else f"/step_{artifact.step}")
        root, files = (source, sorted(source.rglob("*"))) if source.is_dir() else (source.parent, [source])
        for file in filter(Path.is_file, files):
            path, _ = fields.place(f"{folder}/{file.relative_to(root).as_posix()}", "atom")
            self._sdk_run[path].upload(str(file))
        self._commit(fields)

    def _fields(self) -> Fields:
        return Fields(self._sdk_run, self._run.state.get("fields", "{}"), self._warn)

    def _extend(self, kind: str, points: Sequence[Point], fields: Fields | None = None) -> None:
        if not points:
            return
        fields = fields or self._fields()
        series = defaultdict[str, list[Iterable[Any]]](list)
        for key, step, time, value in points:
            series[fields.place(key, kind, step)[0]].append((value, step, time))
        for path, entries in series.items():
            values, steps, times = map(list, zip(*entries, strict=True))
            self._sdk_run[path].extend(values, steps=steps, timestamps=times)
        self._commit(fields)

    def _commit(self, fields: Fields) -> None:
        self._wait()
        self._run.state["fields"] = fields.to_json()

    def _wait(self) -> None:
        # The run's own `wait` holds a lock through an outage, and the user's calls on the run would stall on it.
        self._sdk_run._op_processor.wait()

    def _tell(self, status: Status) -> None:
        if "adopted" not in self._run.state:
            self._sdk_run["sys/failed"] = status in ("failed", "killed")
            self._sdk_run["trackhub/status"] = status

    @sdk_call
    def close(self, status: Status) -> None:
        if self._adopted is None and self._sdk_run.get_state() == "started":
            self._tell(status)
            self._wait()
            self._sdk_run.stop()


def _server_of(api_token: str | None) -> str | None:
    token = api_token or os.environ.get("NEPTUNE_API_TOKEN", "")
    try:
        return HOSTED if token == "ANONYMOUS" else str(json.loads(base64.b64decode(token))["api_address"])
    except (ValueError, TypeError, KeyError):
        return None


def _place_of(run: Any) -> dict[str, Any]:
    """The public way to a run's id asks the server."""
    if not hasattr(run, "get_attribute") or not hasattr(run, "_op_processor"):
        raise TypeError(f"run must be a neptune.Run, not a {type(run).__name__}")
    if run._mode.value in ("offline", "debug"):
        return {"mode": run._mode.value, "custom_run_id": run._id}
    where = {"project": f"{run._workspace}/{run._project_name}", "with_id": run._sys_id}
    return where | {"server": run._backend.credentials.token_origin_address}
