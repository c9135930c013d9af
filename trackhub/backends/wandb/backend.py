"""Weights & Biases, through a `wandb.Run`."""

import html
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trackhub.backends.base import Backend, RunInfo
from trackhub.backends.errors import RefusedError, RejectedError
from trackhub.backends.failures import rejecting
from trackhub.backends.files import iso_time, reason_of, source_facts
from trackhub.backends.identity import id_to_continue, keep_trackers_name, project_of, wanted_labels, warn_if_shared
from trackhub.backends.names import safe_name
from trackhub.backends.options import settled_path, tag_list
from trackhub.backends.private_names import check_private_attributes, check_private_names
from trackhub.backends.wandb import private
from trackhub.backends.wandb.config import changes_for, path_in
from trackhub.backends.wandb.history import AGE, STEP, History, joined_rows
from trackhub.backends.wandb.labels import apply_labels, project_name
from trackhub.backends.wandb.start import ONLINE_MODES, check_key, continue_run, meaning_of, settings_for, start_run
from trackhub.backends.wandb.stored_settings import stored_setting
from trackhub.journal import records
from trackhub.support.paths import StrPath
from trackhub.support.secrets import Masker
from trackhub.support.waiting import wait_until

VIDEO_FORMATS = ("gif", "mp4", "webm", "ogg")
# W&B's own names start with `_`, and it reads a final `*` as a pattern.
FORBIDDEN = rf"^_|^(?={STEP}\Z)|\*\Z"
LONGEST_KEY = 2000
LONGEST_ARTIFACT_NAME = 128
LAST_WRITE_WAIT = 3.0  # Early SDKs close an offline file only after `finish` has returned.
LOCATION_VARIABLES = {
    "project": "WANDB_PROJECT",
    "entity": "WANDB_ENTITY",
    "id": "WANDB_RUN_ID",
    "mode": "WANDB_MODE",
    "dir": "WANDB_DIR",
}
EXIT_CODES = {"running": 0, "finished": 0, "failed": 1, "killed": 255}

_our_runs: weakref.WeakSet[Any] = weakref.WeakSet()
"""The runs that adapters have started, which no other adapter may adopt."""
_opening = threading.Lock()
"""Held while a run starts, since only one can become `wandb.run`."""


class WandBBackend(Backend):
    """Delivers to a W&B run, and takes the arguments of `wandb.init`. A run that the user has started is adopted."""

    requires = {"wandb": "wandb"}
    address_options = ()
    path_options = ("dir",)
    _process_variables = ("WANDB_SERVICE",)
    batch_points = 2000
    open_wait = 35.0
    settle_time = 60.0
    shows_captions = True
    _private_names = private.NAMES
    _id_variable = "WANDB_RUN_ID"

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        id: str | None = None,
        name: str | None = None,
        mode: str | None = None,
        dir: StrPath | None = None,
        group: str | None = None,
        job_type: str | None = None,
        tags: Sequence[str] | str | None = None,
        notes: str | None = None,
        **init_options: Any,
    ) -> None:
        import wandb

        self._wandb = wandb
        tags = tag_list(tags, separator=",") or None  # As in WANDB_TAGS.
        labels = {"name": name, "group": group, "job_type": job_type, "tags": tags, "notes": notes}
        config = init_options.pop("config", None)
        config = dict(config) if hasattr(config, "keys") else getattr(config, "__dict__", config)  # So it is masked.
        self._labels = Masker().value(labels | {"config": config})
        self._init_options = init_options
        folder = dir or os.environ.get("WANDB_DIR")
        self._folder = settled_path(folder, "dir") if folder else None
        self._adopted = None if wandb.run is None or wandb.run in _our_runs else wandb.run
        self._has_users_run = self._adopted is not None or "id" in self.location
        self._script_config: dict[str, Any] = {}
        self._sdk_run: Any = None
        self._uploader_log: private.UploaderLog | None = None
        self._become_current = False

    @classmethod
    def locate(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        where = {key: options.get(key) or os.environ.get(variable) for key, variable in LOCATION_VARIABLES.items()}
        settings = options.get("settings")
        mode_in_settings = settings.get("mode") if isinstance(settings, Mapping) else None
        where["mode"] = options.get("mode") or mode_in_settings or where["mode"] or stored_setting("mode")
        if where["dir"]:
            where["dir"] = settled_path(where["dir"], "dir")
        if where["mode"] != "offline":  # Then the folder is only a buffer.
            del where["dir"]
        if where["mode"] == "online":  # The default.
            del where["mode"]
        return {key: value for key, value in where.items() if value}

    @classmethod
    def _server(cls, options: Mapping[str, Any]) -> str:
        current = getattr(sys.modules.get("wandb"), "run", None)
        settings: Any = options.get("settings") if current is None or current in _our_runs else current.settings
        given = settings.get("base_url") if isinstance(settings, Mapping) else None
        if hasattr(settings, "base_url") and settings.base_url != type(settings)().base_url:
            given = settings.base_url
        return str(given or os.environ.get("WANDB_BASE_URL") or stored_setting("base_url") or "").rstrip("/")

    def name_for(self, key: str) -> str:
        return safe_name(key, FORBIDDEN, LONGEST_KEY)

    def native(self) -> Any:
        return self._sdk_run

    def start_with_config(self, config: dict[str, Any]) -> None:
        """Have the SDK's run show this config from `open` on. W&B gets its values when they arrive as params."""
        self._script_config = config

    @contextmanager
    def as_current_run(self) -> Iterator[None]:
        self._become_current = True
        yield

    def has_run(self, run: RunInfo) -> bool:
        if not run.state.get("path"):  # The SDK may have uploaded an offline folder, and then deleted it.
            raise NotImplementedError
        check_private_names([private.key_lookup()])
        settings = settings_for(self._init_options.get("settings"), is_replay=True)
        check_key(settings)
        overrides = {"base_url": settings["base_url"]} if settings.get("base_url") else None
        try:
            self._wandb.Api(overrides, api_key=settings.get("api_key")).run(run.state["path"])
        except self._wandb.errors.CommError as error:
            if "Could not find run" in str(error):
                return False
            raise meaning_of(error) from error
        return True

    def open(self, run: RunInfo) -> None:
        check_private_names([private.key_lookup()])
        self._run = run
        self._history = History(run.state)
        if self._adopted or self._labels["name"] or os.environ.get("WANDB_NAME"):
            keep_trackers_name(run)
        is_placed = self._adopted or "id" in run.state or self.location.keys() & {"project", "id"}
        project = project_of(run)
        if project and not is_placed:  # It is noted, since a later label must not lead to another W&B run.
            run.state["project"] = project_name(project)
        with _opening:
            sdk_run = self._adopted or start_run(self._init_arguments(run))
            if not self._adopted:
                _our_runs.add(sdk_run)
        if not sdk_run.disabled:
            check_private_attributes(sdk_run, private.RUN_ATTRIBUTES)
        if self._adopted and self._labels["config"]:
            with rejecting("W&B"):
                sdk_run.config.update(self._labels["config"], allow_val_change=True)
        if self._script_config:
            private.show_in_config(sdk_run, self._script_config)
        sdk_run.define_metric(STEP, hidden=True)
        if run.state.get("id", sdk_run.id) != sdk_run.id:
            run.from_start = True
        run.state["id"] = sdk_run.id
        if self._adopted:  # Only this says where the rest belongs, once the user's process has gone.
            run.state.update(project=sdk_run.project or "", entity=sdk_run.entity or "", mode=sdk_run.settings.mode)
        self._sdk_run = sdk_run
        warn_if_shared(run, "W&B", sdk_run.id, "give each its own id, or finish your own W&B run between them")
        self._uploader_log = None
        if sdk_run.settings.mode in ONLINE_MODES:
            run.url = sdk_run.url
            run.state["path"] = sdk_run.path
            self._uploader_log = private.UploaderLog(sdk_run)
        if run.labels and "labels" in run.state:  # `init` has put the options' labels back.
            self.write_labels(run.labels)

    def _init_arguments(self, run: RunInfo) -> dict[str, Any]:
        """Return the arguments of `wandb.init` that start this run, or continue it."""
        wandb = self._wandb
        remembered = {key: run.state[key] for key in ("project", "entity", "mode") if run.state.get(key)}
        arguments: dict[str, Any] = self._labels | self.location | self._init_options | remembered
        settings = settings_for(arguments.get("settings"), is_replay=run.is_replay)
        mode = self.options.get("mode") or arguments.get("mode") or settings.get("mode") or wandb.setup().settings.mode
        if run.labels and not (arguments["group"] or os.environ.get("WANDB_RUN_GROUP")):
            arguments["group"] = run.labels.group
        becomes_current = self._become_current and wandb.run is None
        earlier_id = run.state.get("id")
        given_id = id_to_continue(run, arguments.get("id"), earlier_id, "WANDB_RUN_ID")
        arguments.update(
            id=given_id or earlier_id or run.id,
            name=arguments["name"] or os.environ.get("WANDB_NAME") or run.name,
            mode=mode,
            dir=self._folder or run.directory.parent,
            # Any other choice hands back the run that is open, or ends it.
            reinit="default" if becomes_current else "create_new",
            settings=settings,
        )
        continue_run(arguments, is_first=not earlier_id, has_given_id=bool(given_id))
        return arguments

    def write_scalars(self, batch: Sequence[records.Scalars]) -> None:
        for row in joined_rows(batch):
            self._log(row.values, row.step, row.time)

    def _log(self, values: Mapping[str, Any], step: int, time: float, axis: str = STEP) -> None:
        sdk_run = self._live_run()
        self._history.log(sdk_run, values, step, time, axis)

    def write_axis(self, axis: records.Axis) -> None:
        sdk_run = self._live_run()
        is_pattern = re.search(r"[*?\[]", axis.pattern)
        plain_key = None if is_pattern else self.name_for(axis.pattern)
        self._history.set_axis(sdk_run, axis.pattern, self.name_for(axis.axis), plain_key)

    def write_systemmetrics(self, readings: records.SystemMetrics) -> None:
        # Their step is no step of training. W&B's System tab takes only readings of the present moment.
        self._log(readings.values, readings.step, readings.time, AGE)

    def write_summary(self, summary: records.Summary) -> None:
        self._summarize(summary.values)

    def write_provenance(self, provenance: records.Provenance) -> None:
        # W&B's own fields can be set only at the start, and a script may hand the whole config to its model.
        self._summarize({f"trackhub/{name}": fact for name, fact in source_facts(provenance).items()})

    def _summarize(self, values: Mapping[str, object]) -> None:
        sdk_run = self._live_run()
        with rejecting("W&B"):
            sdk_run.summary.update(dict(values))

    def _live_run(self) -> Any:
        """Return the SDK's run. If the user has finished it while points were on their way, it is resumed first."""
        if private.is_finished(self._sdk_run):
            self._adopted = None
            self._become_current = False
            try:
                self.open(self._run)
            except RejectedError as error:  # The record in hand is not to blame.
                raise RefusedError(str(error)) from error
        return self._sdk_run

    def write_params(self, params: records.Params) -> None:
        sdk_run = self._live_run()
        config = dict(sdk_run.config)
        with rejecting("W&B"):
            if not self._script_config:
                sdk_run.config.update(changes_for(config, params.values), allow_val_change=True)
                return
            private.show_in_config(sdk_run, changes_for(config, params.values))
            for key, value in params.values.items():
                private.send_to_config(sdk_run, path_in(config, key), value)

    def write_labels(self, labels: records.Labels) -> None:
        sdk_run = self._live_run()
        if not sdk_run.disabled:
            apply_labels(sdk_run, wanted_labels(self._run, labels))

    def write_text(self, text: records.Text) -> None:
        markup = f"<pre>{html.escape(text.text, quote=False)}</pre>"
        page = self._wandb.Html(markup, inject=False, data_is_not_path=True)
        self._log({text.key: page}, text.step, text.time)

    def write_histogram(self, histogram: records.Histogram) -> None:
        with rejecting("W&B"):
            value = self._wandb.Histogram(np_histogram=(histogram.counts, histogram.edges))
        self._log({histogram.key: value}, histogram.step, histogram.time)

    def write_image(self, image: records.Image) -> None:
        import PIL.Image

        with rejecting("W&B", PIL.UnidentifiedImageError, PIL.Image.DecompressionBombError):
            picture = self._wandb.Image(image.path, caption=image.caption)
        self._log({image.key: picture}, image.step, image.time)

    def write_table(self, table: records.Table) -> None:
        if len(table.rows) > self._wandb.Table.MAX_ROWS:  # The SDK would cut it.
            self.write_artifact(records.Artifact(table.time, table.key, table.step, table.path))
            return
        with rejecting("W&B"):
            value = self._wandb.Table(table.columns, table.rows, allow_mixed_types=True)
        self._log({table.key: value}, table.step, table.time)

    def write_audio(self, audio: records.Audio) -> None:
        with rejecting("W&B"):
            sound = self._wandb.Audio(audio.path, audio.sample_rate)
        self._log({audio.key: sound}, audio.step, audio.time)

    def write_video(self, video: records.Video) -> None:
        container = Path(video.path).suffix.removeprefix(".")
        if container not in VIDEO_FORMATS:
            self.write_artifact(records.Artifact(video.time, video.key, video.step, video.path))
            return
        with rejecting("W&B"):
            film = self._wandb.Video(video.path, format=container)
        self._log({video.key: film}, video.step, video.time)

    def write_artifact(self, artifact: records.Artifact) -> None:
        sdk_run = self._live_run()
        # Artifacts belong to the project, so the name says whose this is.
        name = safe_name(f"{sdk_run.id}-{artifact.key}", r"[^A-Za-z0-9_.-]", LONGEST_ARTIFACT_NAME)
        metadata = {"key": artifact.key, "step": artifact.step}
        with rejecting("W&B"):
            remote = self._wandb.Artifact(name, type="artifact", metadata=metadata)
            add = remote.add_dir if Path(artifact.path).is_dir() else remote.add_file
            add(artifact.path, policy="immutable", skip_cache=True)
            sdk_run.log_artifact(remote)

    def flush(self) -> None:
        failure = self._uploader_log and self._uploader_log.failure()
        if failure:
            raise RefusedError(f"W&B's SDK has stopped sending this run: {failure}")

    def close(self, status: records.Status) -> None:
        if not self._adopted:
            self._finish(status)
        self.flush()

    def _finish(self, status: records.Status) -> None:
        sdk_run, run = self._sdk_run, self._run
        self._sdk_run = None
        settings = sdk_run.settings
        if run.end_time and not private.is_finished(sdk_run):  # W&B's own times are those of the delivery.
            ending = {"started": iso_time(run.start_time), "ended": iso_time(run.end_time)}
            if run.failure or run.state.get("has_failed"):
                run.state["has_failed"] = "yes"
                ending["failure"] = reason_of(run.failure) if run.failure else ""
            sdk_run.summary.update({f"trackhub/{name}": text for name, text in ending.items()})
        sdk_run.finish(EXIT_CODES[status])
        if settings.mode != "offline":
            return
        if not wait_until(lambda: private.is_complete(Path(settings.sync_file)), LAST_WRITE_WAIT):
            raise OSError(
                f"W&B did not write all of {settings.sync_file}: if its disk is full, choose another with dir"
            )
