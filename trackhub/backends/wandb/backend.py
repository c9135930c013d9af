"""Weights & Biases, through a `wandb.Run`."""

import os
import re
import sys
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trackhub.backends.base import Backend, RunInfo
from trackhub.backends.errors import RefusedError, RejectedError, UnavailableError
from trackhub.backends.failures import rejecting
from trackhub.backends.files import ending_facts, source_facts
from trackhub.backends.identity import keep_trackers_name, project_of, wanted_labels
from trackhub.backends.names import safe_name
from trackhub.backends.options import settled_path, tag_list
from trackhub.backends.private_names import check_private_attributes, check_private_names
from trackhub.backends.wandb import private, start
from trackhub.backends.wandb.arrived import Arrived
from trackhub.backends.wandb.config import changes_for, path_in
from trackhub.backends.wandb.history import AGE, MACHINE, STEP, History, joined_rows, shown_key
from trackhub.backends.wandb.labels import apply_labels, fitted, project_name
from trackhub.backends.wandb.location import location_of, server_in
from trackhub.backends.wandb.media import Medium, sdk_value
from trackhub.backends.wandb.uploads import UploadLog
from trackhub.journal import records
from trackhub.support.notices import warn
from trackhub.support.paths import StrPath
from trackhub.support.secrets import Masker
from trackhub.support.waiting import wait_until

# W&B's own names start with `_`, and it reads a `*` as a pattern.
FORBIDDEN = rf"^_|^(?={STEP}\Z|{MACHINE})|\*"
ID_KEY = "trackhub/id"
LONGEST_KEY = 2000
LONGEST_ARTIFACT_NAME = 128
LAST_WRITE_WAIT = 3.0  # Early SDKs close an offline file only after `finish` has returned.
EXIT_CODES = {"running": 0, "finished": 0, "failed": 1, "killed": 255}

_our_runs: weakref.WeakSet[Any] = weakref.WeakSet()
"""The runs that adapters have started, which no other adapter may adopt."""
_opening = threading.Lock()
"""Held while a run starts, since only one can become `wandb.run`."""


class WandBBackend(Backend):
    """Delivers to a W&B run, and takes the arguments of `wandb.init`. A run that the user has started is adopted.

    `is_id_generated` says that `id` is no choice of the user's, so that its run may get a successor.
    """

    requires = {"wandb": "wandb"}
    address_options = ()
    path_options = ("dir",)
    _process_variables = ("WANDB_SERVICE",)
    batch_points = 2000
    open_wait = 35.0
    settle_time = 60.0
    shows_captions = True
    statuses = ("finished", "failed")
    id_options = {"id": "WANDB_RUN_ID"}
    _shares_directory = True
    _private_names = private.NAMES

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
        is_id_generated: bool = False,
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
        self._users_run: Any = None if wandb.run is None or wandb.run in _our_runs else wandb.run
        if self._users_run is not None:
            self.adopt(self._users_run.id)
        elif is_id_generated:
            self.users_id = None
        else:
            self.users_id = self.users_id or start.rewound_id(init_options)
        self._script_config: dict[str, Any] = {}
        self._sdk_run: Any = None
        self._successor: Any = None
        """The SDK's run that `close` has started for the next `open`."""
        self._upload_log: UploadLog | None = None
        self._become_current = False

    @classmethod
    def locate(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        return location_of(options)

    @classmethod
    def _server(cls, options: Mapping[str, Any]) -> str:
        current = getattr(sys.modules.get("wandb"), "run", None)
        return server_in(options.get("settings") if current is None or current in _our_runs else current.settings)

    def name_for(self, key: str) -> str:
        return safe_name(key, FORBIDDEN, LONGEST_KEY)

    def native(self) -> Any:
        return self._successor or self._sdk_run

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
        return start.run_on_service(run.state["path"], self._init_options.get("settings")) is not None

    def claim(self, run: RunInfo) -> bool:
        """This only asks. The note is made with the first point."""
        is_meant = self._users_run or self._init_options.get("resume") or os.environ.get("WANDB_RESUME")
        if is_meant or self.location.get("mode", "online") not in start.ONLINE_MODES:
            return True
        project = self.location.get("project") or self._wandb.setup().settings.project or "uncategorized"
        path = "/".join(filter(None, (self.location.get("entity"), project, self.users_id)))
        remote = None
        with suppress(ValueError):  # There is no entity yet.
            remote = start.run_on_service(path, self._init_options.get("settings"))
        return remote is None or remote.summary_metrics.get(ID_KEY) in (None, run.lasting_id)

    def open(self, run: RunInfo) -> None:
        check_private_names([private.key_lookup()])
        self._run = run
        self._history = History(run.state)
        self._is_marked = self._is_abandoned = False
        self._artifact: Any = None
        self._arrived: Arrived | None = None
        if self._labels["name"] or os.environ.get("WANDB_NAME"):
            keep_trackers_name(run)
        is_adopting = self._users_run is not None and run.users_id is not None
        is_placed = is_adopting or "id" in run.state or self.location.keys() & {"project", "id"}
        project = project_of(run)
        if project and not is_placed:  # It is noted, since a later label must not lead to another W&B run.
            run.state["project"] = project_name(project)
        sdk_run = self._users_run if is_adopting else self._own_run(run)
        if not sdk_run.disabled:
            check_private_attributes(sdk_run, private.RUN_ATTRIBUTES)
            private.replace_log(sdk_run, partial(self._history.log_for_script, sdk_run))
        if is_adopting and self._labels["config"]:
            with rejecting("W&B"):
                sdk_run.config.update(self._labels["config"], allow_val_change=True)
        if self._script_config:
            private.show_in_config(sdk_run, self._script_config)
        sdk_run.define_metric(STEP, hidden=True)
        if run.state.get("id", sdk_run.id) != sdk_run.id:
            run.from_start = True
        run.state["id"] = sdk_run.id
        if is_adopting:  # Only this says where the rest belongs, once the user's process has gone.
            run.state.update(project=sdk_run.project or "", entity=sdk_run.entity or "", mode=sdk_run.settings.mode)
        self._sdk_run = self._uploading = sdk_run
        self._upload_log, self._has_lost_records = None, False
        self.keeps_files = sdk_run.settings.mode in start.ONLINE_MODES  # Offline it notes only a file's path.
        if self.keeps_files:
            run.url = sdk_run.url
            run.state["path"] = sdk_run.path
            self._upload_log = UploadLog(sdk_run)
        if run.labels and "labels" in run.state:  # `init` has put the options' labels back.
            self.write_labels(run.labels)

    def _own_run(self, run: RunInfo) -> Any:
        """Return the SDK's run for this one. It is open already if it is a successor, or if `close` has failed."""
        if self._successor is not None and self._successor.id == run.id:
            sdk_run, self._successor = self._successor, None
            run.state["project"] = sdk_run.project or ""
            return sdk_run
        sdk_run = self._sdk_run
        if sdk_run is not None and sdk_run.id == run.state.get("id") and not private.is_finished(sdk_run):
            return sdk_run
        return self._start(self._init_arguments(run))

    def _start(self, arguments: dict[str, Any]) -> Any:
        with _opening:
            becomes_current = self._become_current and self._wandb.run is None
            # Any other choice hands back the run that is open, or ends it.
            sdk_run = start.start_run(arguments | {"reinit": "default" if becomes_current else "create_new"})
            _our_runs.add(sdk_run)
        return sdk_run

    def _init_arguments(self, run: RunInfo) -> dict[str, Any]:
        """Return the arguments of `wandb.init` that start this run, or continue it."""
        wandb = self._wandb
        remembered = {key: run.state[key] for key in ("project", "entity", "mode") if run.state.get(key)}
        arguments: dict[str, Any] = self._labels | self.location | self._init_options | remembered
        settings = start.settings_for(arguments.get("settings"), is_replay=run.is_replay)
        mode = self.options.get("mode") or arguments.get("mode") or settings.get("mode") or wandb.setup().settings.mode
        if run.labels and not (arguments["group"] or os.environ.get("WANDB_RUN_GROUP")):
            arguments["group"] = run.labels.group
        earlier_id = run.state.get("id")
        is_generated = self.options.get("is_id_generated") and run.id == run.lasting_id
        arguments.update(
            id=run.users_id or earlier_id or (arguments["id"] if is_generated else run.id),
            name=arguments["name"] or os.environ.get("WANDB_NAME") or run.name,
            mode=mode,
            dir=self._folder or run.directory.parent,
            settings=settings,
        )
        if run.parent_id or run.id != run.lasting_id:  # The user's `resume` was for another run.
            arguments.pop("resume", None)
        start.continue_run(arguments, is_first=not earlier_id, has_given_id="id" in self.location)
        return arguments | fitted(arguments)

    def write_scalars(self, batch: Sequence[records.Scalars]) -> None:
        if not self._is_marked:
            self._summarize({ID_KEY: self._run.lasting_id})
            self._is_marked = True
        for row in joined_rows(self._lacking(batch)):
            self._log(row.values, row.step, row.time)

    def _lacking(self, batch: Sequence[records.Scalars]) -> Sequence[records.Scalars]:
        """Return the points that the service has not got from a delivery that was cut off."""
        if not (self._run.may_repeat and self._upload_log):
            return batch
        try:
            if self._arrived is None:
                self._arrived = Arrived(start.run_on_service(self._run.state["path"], self._sdk_run.settings))
            rest = self._arrived.lacking(batch)
        except UnavailableError:
            raise
        except Exception as error:  # A point twice is better than none.
            warn(f"W&B does not say which rows it has, so some may show twice ({type(error).__name__})")
            self._run.may_repeat = False
            return batch
        if rest != list(batch):  # The service's summary may lag behind its rows.
            self._summarize({shown_key(key): value for record in batch for key, value in record.values.items()})
        return rest

    def take_back(self, first_steps: Mapping[str, int], results: Collection[str]) -> None:
        if not self._sdk_run.disabled:  # A disabled run has nothing to correct.
            raise NotImplementedError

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
        for row in self._lacking([records.Scalars(readings.time, readings.step, readings.values)]):
            self._log(row.values, row.step, row.time, AGE)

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
            self._users_run = None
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

    def _write_medium(self, record: Medium) -> None:
        self._log({record.key: sdk_value(record)}, record.step, record.time)

    write_text = write_histogram = write_image = write_table = write_audio = write_video = _write_medium

    def write_artifact(self, artifact: records.Artifact) -> None:
        sdk_run = self._live_run()
        # Artifacts belong to the project, so the name says whose this is.
        name = safe_name(f"{sdk_run.id}-{artifact.key}", r"[^A-Za-z0-9_.-]", LONGEST_ARTIFACT_NAME)
        metadata = {"key": artifact.key, "step": artifact.step}
        with rejecting("W&B"):
            self._artifact = remote = self._wandb.Artifact(name, type="artifact", metadata=metadata)
            add = remote.add_dir if Path(artifact.path).is_dir() else remote.add_file
            add(artifact.path, policy="immutable", skip_cache=True)
            sdk_run.log_artifact(remote)
        try:
            failure = self._upload_log and private.wait_for_upload(remote)
        finally:
            self.flush()  # It says why, if the wait was cut short.
        if failure:
            raise start.meaning_of(OSError(failure))

    def bytes_uploaded(self) -> int | None:
        return private.bytes_uploaded(self._uploading) if self._upload_log else None

    def _sure_until(self) -> float:
        return self._upload_log.last_contact() if self._upload_log else super()._sure_until()

    def _give_up(self) -> None:
        if self._upload_log and self._artifact is not None and self._sdk_run is not self._users_run:
            self._is_abandoned = True
            private.abandon(self._sdk_run, self._artifact)

    def flush(self) -> None:
        if self._is_abandoned:
            raise UnavailableError("an upload to W&B made no progress")
        if self._upload_log:
            self._upload_log.check_rows()
            self._has_lost_records = self._upload_log.has_losses

    def close(self, status: records.Status) -> None:
        if self._sdk_run is not self._users_run:
            self._finish(status)
        self.flush()
        if self._upload_log and not self._run.successor_id:
            self._upload_log.check_rest()

    def _finish(self, status: records.Status) -> None:
        sdk_run, run = self._sdk_run, self._run
        settings = sdk_run.settings
        if not private.is_finished(sdk_run):
            facts = ending_facts(run)
            if facts.get("failure"):
                run.state["has_failed"] = "yes"
            known = {name: text for name, text in facts.items() if text or "has_failed" in run.state}
            sdk_run.summary.update({f"trackhub/{name}": text for name, text in known.items()})
            if status == "running":
                private.leave_unfinished(sdk_run)
            elif run.successor_id and not run.is_replay and self._successor is None:
                sdk_run = self._hand_over(run.successor_id)
        self._sdk_run, self._uploading = None, sdk_run
        sdk_run.finish(EXIT_CODES[status])
        if settings.mode != "offline":
            return
        if not wait_until(lambda: private.is_complete(Path(settings.sync_file)), LAST_WRITE_WAIT):
            raise OSError(
                f"W&B did not write all of {settings.sync_file}: if its disk is full, choose another with dir"
            )

    def _hand_over(self, successor_id: str) -> Any:
        """Start the successor first, so that the script's own calls always find a run. Returns the earlier one."""
        sdk_run = self._sdk_run
        successor = replace(self._run, id=successor_id, state={"project": sdk_run.project})
        started = self._start(self._init_arguments(successor) | {"config": dict(sdk_run.config)})
        earlier = private.redirect(sdk_run, started)
        self._successor = sdk_run
        return earlier
