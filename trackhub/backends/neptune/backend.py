"""Neptune, through a run of its 1.x client."""

import base64
import itertools
import json
import math
import os
import sys
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from urllib.parse import urlsplit

import msgspec

from trackhub.backends.base import Backend, RunInfo
from trackhub.backends.errors import RejectedError
from trackhub.backends.failures import rejecting, translating
from trackhub.backends.files import artifact_files, ending_facts, source_facts, step_suffix
from trackhub.backends.identity import is_users, keep_trackers_name, wanted_labels
from trackhub.backends.names import safe_name
from trackhub.backends.neptune import private
from trackhub.backends.neptune.errors import meaning_of
from trackhub.backends.neptune.fields import ATOM, MEDIUM, RESERVED, Fields
from trackhub.backends.options import tag_list
from trackhub.backends.private_names import check_private_attributes
from trackhub.journal import records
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
LONGEST_CUSTOM_ID = 36
LONGEST_FILE_FIELD = 150  # The client names a file after the field.
INT32_LIMIT = 2**31
MODES = ("async", "sync", "offline", "debug")
NOT_RISING = "must be strictly increasing"  # In the server's refusal of a step.
FORBIDDEN = r"[\x00-\x1f]|(?<![^/])/|/\Z"  # A control character, or a path with an empty part.


class Entry(msgspec.Struct, gc=False):
    """One entry of a series. Thousands are made at once, which must not set off the garbage collector."""

    key: str
    step: int
    time: float
    value: Any

    def is_among(self, stored: Mapping[float, Any]) -> bool:
        """Return whether a series with these values by step has this entry. A server may round a number."""
        found = stored.get(self.step)
        return math.isclose(found, self.value, rel_tol=1e-6) if isinstance(found, float) else found == self.value


class NeptuneBackend(Backend):
    """Delivers to a Neptune run.

    Takes the arguments of `neptune.init_run`, or a `run` that is already open. `server` is read from the token.
    """

    requires = {"neptune": "neptune"}
    address_options = ("server",)
    id_options = {"with_id": None, "custom_run_id": "NEPTUNE_CUSTOM_RUN_ID"}
    largest_value = sys.float_info.max
    needs_rising_steps = True
    _private_names = private.NAMES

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

        self._types = neptune.types
        self._users_run = run
        self._sdk_run: Any = None
        self._labels = Masker().value({"name": name, "description": description, "tags": tag_list(tags) or None})
        self._init_options = init_options | {"api_token": api_token, "mode": mode}
        self._warn_of_extra = WarnOnce()
        if run is None:
            self._check_settings(api_token, mode or os.environ.get("NEPTUNE_MODE") or "async")
        else:
            self.adopt(str(self.users_id))
            self._init_options["mode"] = private.mode_of(run)

    def _check_settings(self, api_token: str | None, mode: str) -> None:
        where = self.location
        if mode not in MODES:
            raise ValueError(f"Neptune's mode must be 'async', 'sync', 'offline' or 'debug', not {mode!r}")
        if len(where.get("custom_run_id", "")) > LONGEST_CUSTOM_ID:
            raise ValueError("Neptune would ignore a custom_run_id of more than 36 characters, and start a new run")
        if "mode" in where:  # Only a mode that needs no server is part of the location.
            return
        server = _server_of(api_token)
        if not server:
            raise ValueError(f"Neptune needs a valid api_token (or NEPTUNE_API_TOKEN), or mode='offline'. {CLOSED}.")
        if "project" not in where:
            raise ValueError("Neptune needs project='workspace/name', or NEPTUNE_PROJECT")
        if f".{urlsplit(server).hostname}".endswith((".neptune.ai", ".neptune.ml")):
            warn(f"{CLOSED}.")

    @classmethod
    def locate(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        if options.get("run") is not None:
            return private.location_of(options["run"])
        where = {
            key: options.get(key) or os.environ.get(f"NEPTUNE_{key.upper()}")
            for key in ("mode", "project", "custom_run_id")
        }
        if where["mode"] in private.LOCAL_MODES:
            where["project"] = None
        else:
            where["mode"] = None
            where["server"] = _server_of(options.get("api_token")) or options.get("server")
        where["with_id"] = options.get("with_id")
        return {key: value for key, value in where.items() if value}

    def name_for(self, key: str) -> str:
        return safe_name(key, FORBIDDEN)

    def native(self) -> Any:
        return self._sdk_run

    def _around_call(self, *, opening: bool = False) -> AbstractContextManager[None]:
        return translating(meaning_of)

    def open(self, run: RunInfo) -> None:
        self._run = run
        if run.from_start:  # When all is sent again, each point must go where it went before.
            run.state.pop("fields", None)
        if self._labels["name"]:
            keep_trackers_name(run)
        if self._users_run is not None and run.users_id:
            self._sdk_run = self._users_run
        else:
            self._start(run)
        check_private_attributes(self._sdk_run, private.RUN_ATTRIBUTES)
        self.keeps_files = private.mode_of(self._sdk_run) not in private.LOCAL_MODES
        if "mode" not in self.location:
            run.url = self._sdk_run.get_url()

    def _start(self, run: RunInfo) -> None:
        ids = {"project": self.location.get("project")}
        if run.users_id and "with_id" in self.location:
            ids["with_id"] = run.users_id
        else:
            ids |= {"custom_run_id": run.users_id or run.id, "name": self._labels["name"] or run.name}
        offline_id = uuid.uuid5(uuid.NAMESPACE_OID, f"{run.id}{ids.get('custom_run_id')}")
        if self._users_run is not None and "mode" not in self.location:
            ids["api_token"] = private.token_of(self._users_run)
        self._sdk_run = private.start_run(run.directory, str(offline_id), self._labels | self._init_options | ids)
        self._set_status("running")
        if run.labels and "labels" in run.state:  # The client has put the options' labels back.
            self._set_labels(run.labels)

    def write_scalars(self, batch: Sequence[records.Scalars]) -> None:
        entries = [Entry(key, item.step, item.time, value) for item in batch for key, value in item.values.items()]
        with self._writing() as fields:
            self._extend("FloatSeries", entries, fields)

    def take_back(self, first_steps: Mapping[str, int], results: Collection[str]) -> Mapping[str, int]:
        with self._writing() as fields:
            self._delete_series(first_steps, ["FloatSeries"], fields)
            for key in results:
                for path in fields.remove(f"summary/{key}", ATOM):
                    self._delete_field(path, 0.0)
        return dict.fromkeys(first_steps, -sys.maxsize)  # A series goes only as a whole.

    def take_back_media(self, first_steps: Mapping[str, int]) -> Mapping[str, int]:
        with self._writing() as fields:
            self._delete_series(first_steps, ["StringSeries", "FileSeries"], fields)
            for key in first_steps:
                for path in fields.remove_files(key):
                    self._delete_field(path, self._types.File.from_content(""))
        return dict.fromkeys(first_steps, -sys.maxsize)

    def _delete_series(self, keys: Collection[str], kinds: Sequence[str], fields: Fields) -> None:
        if is_users(self._run) and any(map(fields.began_elsewhere, keys)):
            raise NotImplementedError
        for key, kind in itertools.product(keys, kinds):
            for path in fields.remove(key, kind):
                self._delete_field(path, getattr(self._types, kind)([]))

    def write_systemmetrics(self, readings: records.SystemMetrics) -> None:
        values = {f"monitoring/{key.removeprefix('system/')}": value for key, value in readings.values.items()}
        entries = [Entry(key, readings.step, readings.time, value) for key, value in values.items()]
        with self._writing(reserved=()) as fields:
            self._extend("FloatSeries", entries, fields)

    def write_params(self, params: records.Params) -> None:
        self._set_fields("params", params.values)

    def write_summary(self, summary: records.Summary) -> None:
        values = summary.values.items()
        self._set_fields("summary", {key: value if math.isfinite(value) else str(value) for key, value in values})

    def write_provenance(self, provenance: records.Provenance) -> None:
        self._set_fields("trackhub/source", source_facts(provenance))

    def _set_fields(self, folder: str, values: Mapping[str, Any]) -> None:
        with self._writing(reserved=()) as fields:
            for key, value in values.items():
                if not _has_field_type(value):
                    value = json.dumps(value, ensure_ascii=False)
                if isinstance(value, str):
                    value = self._fitted(value, LONGEST_PARAM, f"{folder}/{key}", fields)
                path, was_written = fields.place(f"{folder}/{key}", ATOM)
                with rejecting("Neptune"):
                    if was_written or self._sdk_run.exists(path):  # A field cannot change its type.
                        self._delete_field(path, value)
                    self._sdk_run[path] = value

    def write_labels(self, labels: records.Labels) -> None:
        with self._writing():
            self._set_labels(labels)

    def _set_labels(self, labels: records.Labels) -> None:
        wanted = wanted_labels(self._run, labels)
        texts = {
            "sys/name": wanted.name,
            "sys/description": wanted.notes,
            "trackhub/project": wanted.project,
            "trackhub/group": wanted.group,
        }
        for path, text in texts.items():
            if text is not None:
                self._sdk_run[path] = text[:LONGEST_PARAM]
        if wanted.tags or wanted.removed_tags:
            self._sdk_run["sys/tags"].add(wanted.tags)  # Offline, the client removes only from a set that it knows.
        if wanted.removed_tags:
            self._sdk_run["sys/tags"].remove(wanted.removed_tags)

    def _delete_field(self, path: str, sample: object) -> None:
        """Delete a field that could hold `sample`."""
        if not self._sdk_run.exists(path):
            self._sdk_run[path] = sample  # Offline, the client can delete only what this process has set.
        del self._sdk_run[path]

    def write_text(self, text: records.Text) -> None:
        self._write_entry(text, text.text)

    def write_histogram(self, histogram: records.Histogram) -> None:
        # The bins are equally wide, and all their edges would not fit in an entry.
        bounds = [histogram.edges[0], histogram.edges[-1]]
        content = {"range": bounds, "counts": histogram.counts, "non_finite": histogram.non_finite}
        self._write_entry(histogram, json.dumps(content, separators=(",", ":")))

    def _write_entry(self, record: records.Text | records.Histogram, text: str) -> None:
        with self._writing() as fields:
            text = self._fitted(text, LONGEST_ENTRY, f"{record.key}/step_{record.step}", fields)
            self._extend("StringSeries", [Entry(record.key, record.step, record.time, text)], fields)

    def _fitted(self, text: str, limit: int, key: str, fields: Fields) -> str:
        """Return the text, or if it is too long its start, with a note of the file that holds the whole."""
        if len(text) <= limit:
            return text
        path, _ = fields.place(safe_name(f"whole/{key}", r"[^ -~]", LONGEST_FILE_FIELD), ATOM)
        self._sdk_run[path].upload(self._types.File.from_content(text, extension="txt"))
        note = f"... (shortened; the whole is in {path})"
        return text[: limit - len(note)] + note

    def write_image(self, image: records.Image) -> None:
        if os.path.getsize(image.path) > LARGEST_IMAGE:
            raise RejectedError("Neptune would store an image of more than 32 MiB as an empty one")
        entry = Entry(image.key, image.step, image.time, self._types.File(image.path))
        with self._writing() as fields:
            self._extend("FileSeries", [entry], fields)

    def _write_medium(self, record: records.FileMedia) -> None:
        self.write_artifact(records.Artifact(record.time, record.key, record.step, record.path), MEDIUM)

    write_table = write_audio = write_video = _write_medium

    def write_artifact(self, artifact: records.Artifact, kind: str = ATOM) -> None:
        folder = f"files/{artifact.key}{step_suffix(artifact)}"
        with self._writing() as fields:
            for name, file in artifact_files(artifact).items():
                path, _ = fields.place(f"{folder}/{name}", kind)
                with rejecting("Neptune"):
                    self._sdk_run[path].upload(str(file))

    @contextmanager
    def _writing(self, reserved: Collection[str] = RESERVED) -> Iterator[Fields]:
        """Yield the fields as of the last write. They are remembered once the server has taken all of the block's."""
        fields = Fields(self._sdk_run, self._run.state.get("fields", "{}"), reserved, self._warn_of_extra)
        with private.hearing_refusals(self._sdk_run) as self._refusals:
            yield fields
        # Those of a step that does not rise are the user's own, or `_extend` has dealt with them.
        if refusal := next((text for text in self._refusals if NOT_RISING not in text), None):
            raise RejectedError(f"Neptune: {refusal}")
        self._run.state["fields"] = fields.to_json()

    def _extend(self, kind: str, entries: Sequence[Entry], fields: Fields) -> None:
        """Append each entry to its series, which is of the class named `kind`."""
        by_path: defaultdict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            path, _ = fields.place(entry.key, kind, entry.step)
            by_path[path].append(entry)
        for path, series in by_path.items():
            values = [entry.value for entry in series]
            steps = [entry.step for entry in series]
            times = [entry.time for entry in series]
            with rejecting("Neptune"):
                self._sdk_run[path].extend(values, steps=steps, timestamps=times)
        private.wait_for_answers(self._sdk_run)
        for path, series in by_path.items():
            # The server is further than our notes: this is a repeat, or the user's run had the series already.
            if any(NOT_RISING in text and f" {path}. " in text for text in self._refusals):
                stored = private.stored_values(self._sdk_run, path, series[0].step, series[-1].step)
                self._extend(kind, [entry for entry in series if not entry.is_among(stored)], fields)

    def _set_status(self, status: records.Status) -> None:
        if not self._run.is_adopted:
            self._sdk_run["sys/failed"] = status in ("failed", "killed")
            for name, text in {"status": status, **ending_facts(self._run)}.items():
                self._sdk_run[f"trackhub/{name}"] = text

    def close(self, status: records.Status) -> None:
        if self._sdk_run is not self._users_run and self._sdk_run.get_state() == "started":
            with self._writing():
                self._set_status(status)
            self._sdk_run.stop()


def _has_field_type(value: object) -> bool:
    """Return whether Neptune can store a param as it is. The client would skip the others with only a warning."""
    if isinstance(value, int):
        return abs(value) < INT32_LIMIT
    return value is not None and not isinstance(value, list)


def _server_of(api_token: str | None) -> str | None:
    """Return the server's address, which a token holds, or None if the token is not valid."""
    token = api_token or os.environ.get("NEPTUNE_API_TOKEN", "")
    if token == "ANONYMOUS":
        return HOSTED
    try:
        return str(json.loads(base64.b64decode(token))["api_address"])
    except (ValueError, TypeError, KeyError):
        return None
