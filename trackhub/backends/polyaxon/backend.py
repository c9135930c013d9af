"""Polyaxon, where a run is a row in its API and a folder of files."""

import json
import math
import os
import re
import uuid
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trackhub.backends.base import Backend, RunInfo
from trackhub.backends.files import artifact_files, artifact_folder, check_no_links, reason_of, source_facts
from trackhub.backends.identity import keep_trackers_name, wanted_labels
from trackhub.backends.names import safe_name, tag_names
from trackhub.backends.options import is_true, settled_path, tag_list
from trackhub.backends.polyaxon import private
from trackhub.backends.polyaxon.online import CLAIM, OnlineRun, claim_run, is_on_server
from trackhub.backends.polyaxon.runs import OfflineRun, StoredRun
from trackhub.backends.private_names import check_private_attributes
from trackhub.journal import records
from trackhub.support.files import explain_disk_errors
from trackhub.support.secrets import Masker, without_login

# A slash becomes `__` and a dot `--`, so a key may not spell those in another way.
FORBIDDEN = r"[^A-Za-z0-9_./-]|(?<=[_/])[_/]|(?<=[.-])[.-]"
CAPTURES = ("track_code", "track_env", "track_logs", "collect_resources")
SDK_OPTIONS = (*CAPTURES, "artifacts_path", "collect_artifacts", "refresh_data")
MEDIA_KINDS = ("text", "histogram", "image", "audio", "video", "dataframe")
LONGEST_KEY = 120
LONGEST_NAME = 128
INT64_LIMIT = 2**63
_UUID = re.compile(r"(-?[0-9a-fA-F]){32}")


class PolyaxonBackend(Backend):
    """Delivers to a Polyaxon run. Takes the arguments of `polyaxon.tracking.Run`, or a `run` that is already open."""

    requires = {"polyaxon": "polyaxon", "traceml": "traceml", "requests": "requests"}
    address_options = ("host",)
    path_options = ("artifacts_path",)
    id_options = {"run_uuid": None}
    _private_names = private.NAMES

    def __init__(
        self,
        owner: str | None = None,
        project: str | None = None,
        run_uuid: str | None = None,
        client: Any = None,
        *,
        run: Any = None,
        host: str | None = None,
        token: str | None = None,
        is_offline: bool | None = None,
        is_new: bool | None = None,
        name: str | None = None,
        description: str | None = None,
        tags: str | Sequence[str] | None = None,
        **sdk_options: Any,  # Not named, since a run folder must not choose the `artifacts_path` that is uploaded.
    ) -> None:
        _check_sdk_options(sdk_options)
        given_uuid = self.location.get("run_uuid")
        if given_uuid and not _UUID.fullmatch(str(given_uuid)):
            raise ValueError(f"run_uuid must be a UUID, not {given_uuid!r}")
        artifacts_path = sdk_options.get("artifacts_path")
        self._artifacts_path = settled_path(artifacts_path, "artifacts_path") if artifacts_path else None
        self._labels = Masker().value(
            {"name": name, "description": description, "tags": tag_names(tag_list(tags, separator=",")) or None}
        )
        self._users_run = private.users_run(self.options)
        self._is_managed = given_uuid is not None and given_uuid == private.managed_job().get("run_uuid")
        if self._users_run or self._is_managed:
            self.adopt(str(given_uuid))
        self._access = client or (self._users_run and self._users_run.client), token
        self._sdk_run = self._users_run or self._new_sdk_run()
        self._is_open = False

    def _new_sdk_run(self) -> Any:
        return private.make_sdk_run(self.location, *self._access)

    @classmethod
    def locate(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        where = {key: options.get(key) for key in (*private.NAME_FIELDS, "is_offline")}
        client = options.get("client")
        run = private.users_run(options)
        job = private.managed_job()
        if run:
            where = private.names_of(run) | {"is_offline": private.is_offline(run)}
            client = run.client
        elif private.options_allow(options, job):
            where |= job
        if where["is_offline"] is None:
            where["is_offline"] = is_true(os.environ.get("POLYAXON_IS_OFFLINE"))
        if not is_true(where["is_offline"]):
            del where["is_offline"]
            where["host"] = _host(client, options)
        return {key: value for key, value in where.items() if value}

    def name_for(self, key: str) -> str:
        return safe_name(key, FORBIDDEN, LONGEST_KEY).replace("/", "__").replace(".", "--")

    def native(self) -> Any:
        if not self._is_open:
            return None
        if not private.event_writer_of(self._sdk_run):
            self._sdk_run.set_run_event_logger()
        return self._sdk_run

    def has_run(self, run: RunInfo) -> bool:
        if "is_offline" in self.location:  # The folder may have been uploaded, and then deleted.
            raise NotImplementedError
        return is_on_server(self._sdk_run, self._uuid_for(run))

    def claim(self, run: RunInfo) -> bool:
        return "is_offline" in self.location or claim_run(self._sdk_run, str(self.users_id), run.lasting_id)

    def unclaim(self, run: RunInfo) -> None:
        self._stored.merge("meta_info", {CLAIM: ""})

    def open(self, run: RunInfo) -> None:
        self._run = run
        # A new one has no row of an earlier run.
        self._sdk_run = self._users_run if self._users_run and run.users_id else self._new_sdk_run()
        check_private_attributes(self._sdk_run, private.RUN_ATTRIBUTES)
        is_own, is_mounted = self._sdk_run is not self._users_run, self._is_managed and bool(run.users_id)
        folder_option = "artifacts_path" if self._artifacts_path or run.is_adopted else "run_dir"
        if is_own:
            self._place_sdk_run(run, folder_option, is_mounted=is_mounted)
        self._stored: StoredRun
        if private.is_offline(self._sdk_run):
            self._stored = OfflineRun(self._sdk_run, folder_option)
        else:
            self._stored = OnlineRun(self._sdk_run, folder_option, uploads=not is_mounted)
        self.keeps_files = isinstance(self._stored, OnlineRun) and not is_mounted
        if is_own:
            fields = {"name": _slug(self._labels["name"] or run.name), "created_at": _date(run.start_time)}
            run.from_start |= self._stored.load_or_create(self._labels | fields, must_exist=bool(run.users_id))
        if not run.is_adopted:
            self._stored.set_status("running", datetime.now(UTC))
        self._stored.merge("meta_info", {"has_events": True, "has_metrics": True})
        self._is_open = True
        if self._labels["name"]:
            keep_trackers_name(run)
        if not private.is_offline(self._sdk_run):
            sdk_run = self._sdk_run
            host = sdk_run.client.config.host.rstrip("/")
            run.url = f"{host}/ui/{sdk_run.owner}/{sdk_run.project}/runs/{sdk_run.run_uuid}"

    def _uuid_for(self, run: RunInfo) -> str:
        # A UUID that follows from the run needs no note, and a lost reply cannot make a second run.
        identity = without_login(f"{run.id} {sorted(self.location.items())}")
        return run.users_id or uuid.uuid5(uuid.NAMESPACE_OID, identity).hex

    def _place_sdk_run(self, run: RunInfo, folder_option: str, *, is_mounted: bool) -> None:
        """Give our own SDK run its UUID and its folder."""
        run_uuid = self._uuid_for(run)
        self._sdk_run.set_run_uuid(run_uuid)
        folder = Path(self._artifacts_path or run.directory, run_uuid).absolute()
        check_no_links(folder)
        if is_mounted:
            self._sdk_run.set_artifacts_path(None)  # The cluster's mount.
            return
        with explain_disk_errors(folder, folder_option):
            folder.mkdir(parents=True, exist_ok=True)
            self._sdk_run.set_artifacts_path(str(folder))

    def write_scalars(self, batch: Sequence[records.Scalars]) -> None:
        lines_by_key: defaultdict[str, list[str]] = defaultdict(list)
        last_values: dict[str, float] = {}
        for record in batch:
            start = f"{record.step}|{_stamp(record.time)}|"
            for key, value in record.values.items():
                lines_by_key[key].append(f"{start}{value}")
            last_values.update(record.values)
        for key, lines in lines_by_key.items():
            self._stored.append_events("metric", key, lines, batch[0].time, batch[-1].time)
        self._set_outputs(last_values)

    def take_back(self, first_steps: Mapping[str, int], results: Collection[str]) -> None:
        cuts = dict.fromkeys(results, INT64_LIMIT) | dict(first_steps)  # A result may have hidden a curve's last value.
        last_lines = {key: self._stored.cut_events("metric", key, step) for key, step in cuts.items()}
        self._stored.remove_outputs([key for key, line in last_lines.items() if line is None])
        self._set_outputs({key: float(line.rpartition(b"|")[2]) for key, line in last_lines.items() if line})

    def take_back_media(self, first_steps: Mapping[str, int]) -> None:
        for key, step in first_steps.items():
            for kind in MEDIA_KINDS:
                self._stored.cut_events(kind, key, step)

    def write_summary(self, summary: records.Summary) -> None:
        self._set_outputs(summary.values)

    def _set_outputs(self, values: Mapping[str, float]) -> None:
        outputs = {key: value if math.isfinite(value) else str(value) for key, value in values.items()}
        self._stored.merge("outputs", outputs)

    def write_provenance(self, provenance: records.Provenance) -> None:
        facts = source_facts(provenance)
        if "commit" in facts:  # The entry is named after it.
            summary = {"url" if name == "remote" else name: fact for name, fact in facts.items()}
            self._stored.list_artifacts([{"name": facts["commit"], "kind": "coderef", "summary": summary}])

    def write_params(self, params: records.Params) -> None:
        # The SDK's JSON has no integer past 64 bits, at any depth.
        values = json.loads(json.dumps(params.values), parse_int=_int64_or_text)
        self._stored.merge("inputs", values)

    def write_labels(self, labels: records.Labels) -> None:
        wanted = wanted_labels(self._run, labels)
        wanted = wanted._replace(tags=tag_names(wanted.tags), removed_tags=tag_names(wanted.removed_tags))
        tags = wanted.tags_after(self._sdk_run.run_data.tags or ())
        name = wanted.name and _slug(wanted.name)
        self._stored.update(_given({"name": name, "description": wanted.notes, "tags": tags}))
        self._stored.merge("meta_info", _given({"trackhub_project": wanted.project, "trackhub_group": wanted.group}))

    def write_text(self, text: records.Text) -> None:
        line = json.dumps({"timestamp": _stamp(text.time), "step": text.step, "text": text.text})
        self._stored.append_events("text", text.key, [line], text.time, text.time)

    def write_histogram(self, histogram: records.Histogram) -> None:
        # Polyaxon's two names are the reverse of their meaning.
        self._append_event("histogram", histogram, {"values": histogram.counts, "counts": histogram.edges})

    def write_image(self, image: records.Image) -> None:
        self._append_asset("image", image, {"height": image.height, "width": image.width})

    def write_audio(self, audio: records.Audio) -> None:
        self._append_asset("audio", audio, _given({"sample_rate": audio.sample_rate, "content_type": _format(audio)}))

    def write_video(self, video: records.Video) -> None:
        self._append_asset("video", video, {"content_type": _format(video)})

    def write_table(self, table: records.Table) -> None:
        self._append_asset("dataframe", table, {"content_type": _format(table)})

    def _append_asset(self, kind: str, record: records.Image | records.FileMedia, content: Mapping[str, Any]) -> None:
        # Each blob has a folder of its own, whose name keeps apart two files at one step.
        source = Path(record.path)
        path = f"assets/{kind}/{record.key}/{record.step}_{source.parent.name}/{source.name}"
        self._stored.put(source, path)
        self._append_event(kind, record, {**content, "path": path})

    def write_artifact(self, artifact: records.Artifact) -> None:
        source = Path(artifact.path)
        folder = f"outputs/{artifact_folder(artifact)}"
        for name, file in artifact_files(artifact).items():
            self._stored.put(file, f"{folder}/{name}")
        kind = "dir" if source.is_dir() else "file"
        path = folder if source.is_dir() else f"{folder}/{source.name}"
        # The server fails on an entry that has no summary.
        self._stored.list_artifacts([{"name": artifact.key, "kind": kind, "path": path, "summary": {"path": path}}])

    def _append_event(
        self, kind: str, record: records.Histogram | records.Image | records.FileMedia, content: Mapping[str, Any]
    ) -> None:
        line = f"{record.step}|{_stamp(record.time)}|{json.dumps(content)}"
        self._stored.append_events(kind, record.key, [line], record.time, record.time)

    def flush(self) -> None:
        self._stored.flush()

    def _sure_until(self) -> float:
        return min(self._stored.unsent.values(), default=math.inf)

    def close(self, status: records.Status) -> None:
        if private.event_writer_of(self._sdk_run) and self._sdk_run is not self._users_run:
            private.event_writer_of(self._sdk_run).close()
        self._stored.flush(everything=True)
        if status != "running" and not self._run.is_adopted:
            reason = reason_of(self._run.failure) if self._run.failure else None
            self._stored.set_status(private.STATUSES[status], _date(self._run.end_time or self._run.start_time), reason)
        self._stored.check_complete()
        self._is_open = False


def _check_sdk_options(options: Mapping[str, Any]) -> None:
    for option, value in options.items():
        if option not in SDK_OPTIONS:
            raise TypeError(f"the backend 'polyaxon' has no option {option!r}")
        if option in CAPTURES and value:
            raise ValueError(f"{option} is the SDK's own work: start a polyaxon.tracking.Run, and pass it as run=")


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {field: value for field, value in fields.items() if value is not None}


def _slug(name: object) -> str:
    """Return a run's name in the characters that the server allows."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", str(name).replace("/", "-"))[:LONGEST_NAME]


def _format(record: records.FileMedia) -> str:
    return Path(record.path).suffix.removeprefix(".")


def _host(client: Any, options: Mapping[str, Any]) -> str:
    """Return the server's address, or empty text if it is left to the SDK's configuration."""
    named = options.get("host") or os.environ.get("POLYAXON_HOST")
    host = client.config.host if client else named
    return str(host or "").rstrip("/")


def _int64_or_text(digits: str) -> int | str:
    number = int(digits)
    return number if abs(number) < INT64_LIMIT else digits


def _date(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _stamp(seconds: float) -> str:
    return _date(seconds).isoformat(" ", "microseconds")
