"""`wandb.Run`, and which one is current."""

from __future__ import annotations

import os
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import Any, Self

from trackhub.compat.wandb import errors
from trackhub.compat.wandb.artifacts import Artifact
from trackhub.compat.wandb.data_types import is_real
from trackhub.compat.wandb.mappings import Config, Summary
from trackhub.compat.wandb.real import unsupported
from trackhub.compat.wandb.real_run import sdk_run_of
from trackhub.compat.wandb.results import Results
from trackhub.compat.wandb.saving import SavedFiles, matching_files
from trackhub.compat.wandb.settings import Settings, Start
from trackhub.compat.wandb.statistics import Metric, parse_statistics
from trackhub.compat.wandb.watching import Watcher
from trackhub.loggers.arguments import check_step
from trackhub.loggers.door import session_of, session_to_log_to
from trackhub.loggers.hub import HubLogger
from trackhub.session.labels import label_change
from trackhub.session.session import Session
from trackhub.support.notices import WarnOnce, tell
from trackhub.support.paths import StrPath, user_path
from trackhub.support.secrets import Masker
from trackhub.support.shutdown import Ending

FILES_FOLDER = "files"
LABELS = ("name", "notes", "tags")
"""The attributes that a script may assign to."""
CONFIG_INTERVAL = 2.0
"""How often, at most, `log` looks for changes within the config."""

current: Run | None = None


class AlertLevel(StrEnum):
    """How grave an alert is."""

    INFO = "INFO"
    """News."""
    WARN = "WARN"
    """Something may be wrong."""
    ERROR = "ERROR"
    """Something is wrong."""


class Run:
    """A run with W&B's methods and attributes. Get one from `init`. Any thread may log to it."""

    name: str
    """The run's name. Assigning to it renames the run."""
    notes: str | None
    """Its notes, which you may assign to."""
    tags: tuple[str, ...]
    """Its tags, which you may assign to."""
    id: str
    """The id by which `init` resumes the run."""
    project: str | None
    """Its project, if it has one."""
    entity: str | None
    """The W&B user or team that `init` was given."""
    group: str | None
    """Its group, if it has one."""
    job_type: str | None
    """The job type that `init` was given."""
    resumed: bool
    """Whether `init` continued an earlier run."""
    disabled: bool
    """Whether nothing is recorded."""
    offline: bool
    """Whether W&B is in offline mode."""
    start_time: float
    """When `init` was called, in seconds since the epoch."""
    starting_step: int
    """The first step after `init`: 0, unless the run was resumed."""
    step: int
    """The step that the next row joins."""
    config: Config
    """The run's settings, as a mapping whose keys are attributes too. Each change is logged."""
    summary: Summary
    """The last value of each key. What you set here is logged as the run's summary."""

    def __init__(self) -> None:
        raise TypeError("a Run is not made directly: call wandb.init()")

    @classmethod
    def _started(cls, logger: HubLogger, start: Start, config: Config) -> Self:
        run = cls.__new__(cls)
        run._set_up(logger, start, config)
        return run

    def _set_up(self, logger: HubLogger, start: Start, config: Config) -> None:
        vars(self).update(name=start.name, notes=start.notes, tags=start.tags)  # Assigning would log them.
        self.id = start.id
        self.project = start.project
        self.entity = start.entity
        self.group = start.group
        self.job_type = start.job_type
        self.resumed = start.resumed
        self.disabled = start.mode == "disabled"
        self.offline = start.mode == "offline"
        self.start_time = time.time()
        self.starting_step = start.step
        self.step = start.step
        self._results = Results(logger, start, lambda: self.step)
        vars(self).update(config=config, summary=self._results.summary)
        self._config_due_at = 0.0
        self._logger = logger
        self._start = start
        self._is_finished = False
        self._pid = os.getpid()
        self._step_lock = threading.RLock()
        self._files = SavedFiles(logger)
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._watcher = Watcher(lambda key, tensor: logger.log_histogram(key, tensor, self.step))
        self._prefixes: dict[str, str] = {}
        self._warn = WarnOnce()
        session = session_of(logger)
        if session is not None:
            session.on_close.callback(self._wrap_up, session)

    @property
    def _sdk_run(self) -> Any:
        return sdk_run_of(self._logger)

    def log(self, data: Mapping[str, Any], step: int | None = None, commit: bool | None = None) -> None:
        """Log a row. With no step it joins the open step and closes it; with one, that step stays open.

        Unlike in W&B, a row for an earlier step is kept too, and leaves the open step as it is.
        """
        if not isinstance(data, Mapping):
            raise TypeError(f"wandb.log takes a mapping, not {type(data).__name__}")
        if self._is_finished:
            raise errors.UsageError(f"the run {self.id} has finished: call wandb.init() for another")
        row_step = self._step_for(None if step is None else check_step(step), commit)
        now = time.time()
        self._results.log_row(data, row_step, now, now - self.start_time)
        if now > self._config_due_at:
            self._config_due_at = now + CONFIG_INTERVAL
            self.config._catch_up()

    def _step_for(self, given: int | None, commit: bool | None) -> int:
        """Return the step of a row, and move the open step."""
        with self._step_lock:
            if given is not None and given < self.step:
                return given
            row_step = self.step if given is None else given
            closes_step = given is None if commit is None else commit
            vars(self)["step"] = row_step + 1 if closes_step else row_step  # Quicker than `__setattr__`.
            return row_step

    def define_metric(
        self,
        name: str,
        step_metric: Any = None,
        step_sync: bool | None = None,
        hidden: bool | None = None,
        summary: str | None = None,
        goal: str | None = None,
        overwrite: bool | None = None,
    ) -> Metric:
        """Plot the keys that match `name` against `step_metric`, and keep statistics such as `name.max`."""
        metric = Metric(name)
        if step_metric is not None:
            metric.step_metric = str(step_metric)
            self._logger.set_axis(name, metric.step_metric)
        if summary is not None:
            self._results.keep_statistics(name, parse_statistics(summary, goal))
        said = {goal.lower()[:3]} if goal else set(self._results.statistics.get(name, ()))
        session = session_of(self._logger)
        if session is not None and "*" not in name and len(said & {"min", "max"}) == 1:
            session.offer_goal(name, "min" if "min" in said else "max", "define_metric")
        return metric

    def save(
        self, glob_str: StrPath, base_path: StrPath | None = None, policy: str = "live", glob: bool = True
    ) -> list[str]:
        """Log the files that match: "now", at the "end", or with "live" now and again at the end if they change."""
        if policy not in ("live", "now", "end"):
            raise ValueError(f"policy must be 'live', 'now' or 'end', not {policy!r}")
        pattern = os.fsdecode(glob_str)
        if "://" in pattern:
            self._warn("wandb.save leaves out a URL, as W&B does: log it with Artifact.add_reference")
            return []
        names = matching_files(pattern, base_path, is_glob=glob)
        files = SavedFiles(self._logger) if policy == "now" else self._files
        files.add(names)
        if policy != "end":
            files.log(self.step, names)
        return [str(path) for path in names if path.is_file()]

    def log_artifact(
        self,
        artifact_or_path: Artifact | StrPath,
        name: str | None = None,
        type: str | None = None,
        aliases: Sequence[str] | None = None,
        tags: Sequence[str] | None = None,
    ) -> Any:
        """Log a file, a folder or an `Artifact`. W&B also gets it under its own name, type and aliases."""
        sdk_run, given = self._sdk_run, artifact_or_path
        if isinstance(given, Artifact) or is_real(given):
            artifact = given if isinstance(given, Artifact) else Artifact._from_real(given)
            artifact._log_to(self._logger, self.step)
            if sdk_run is None:
                return artifact
            return sdk_run.log_artifact(given if is_real(given) else artifact._as_real(), aliases=aliases, tags=tags)
        path = user_path(given, "the artifact")
        self._logger.log_artifact(path, name=name, step=self.step)
        if sdk_run is None:
            return Artifact(name or path.name, type or "unspecified")
        return sdk_run.log_artifact(path, name, type, aliases, tags)

    def log_model(self, path: StrPath, name: str | None = None, aliases: Sequence[str] | None = None) -> None:
        """Log a model's file or folder."""
        self.log_artifact(path, name, "model", aliases)

    def watch(
        self,
        models: Any,
        criterion: Any = None,
        log: str | None = "gradients",
        log_freq: int = 1000,
        idx: int | None = None,
        log_graph: bool = False,
    ) -> None:
        """Log histograms of the "gradients", the "parameters" or "all", at every `log_freq`-th pass."""
        if log_graph:
            self._warn("wandb.watch(log_graph=True) is not supported by trackhub's drop-in: the graph is left out")
        if not self.disabled:
            self._watcher.watch(models, log, log_freq, idx or 0)

    def unwatch(self, models: Any = None) -> None:
        """Stop watching these models, or all."""
        self._watcher.unwatch(models)

    def alert(self, title: str, text: str, level: Any = None, wait_duration: Any = None) -> None:
        """Log an alert as the text `alert`, and have W&B send it. Without W&B it is printed."""
        masker = Masker()
        self._logger.log_text("alert", f"{title}\n{text}", self.step)
        if self._sdk_run is not None:
            self._sdk_run.alert(masker.text(title), masker.text(text), level, wait_duration)
        elif not self.disabled:
            tell(masker.text(f"alert: {title}: {text}"))

    def _tensorboard_callback(self, *_: object, **__: object) -> None:
        """The real package calls this for each new writer, once a script has called `wandb.tensorboard.patch`."""
        self._start.syncs_tensorboard = True

    def _prefix_for(self, log_dir: str) -> str:
        """Return what goes before the tags of a synced writer: nothing for the first folder, and later its name."""
        if log_dir not in self._prefixes:
            names = (f"{os.path.basename(log_dir)}/", f"{log_dir.lstrip('/')}/")
            self._prefixes[log_dir] = next(name for name in ("", *names) if name not in self._prefixes.values())
        return self._prefixes[log_dir]

    @property
    def logger(self) -> HubLogger:
        """The trackhub logger behind the run."""
        return self._logger

    @property
    def dir(self) -> str:
        """A folder whose files are logged when the run ends."""
        if self._logger.run_dir is None:
            self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="trackhub-files-")
            return self._scratch.name
        folder = self._logger.run_dir / FILES_FOLDER
        folder.mkdir(exist_ok=True)
        return str(folder)

    @property
    def url(self) -> str | None:
        """The run's page on W&B, or else its folder as a `file:` URL."""
        sdk_run, run_dir = self._sdk_run, self._logger.run_dir
        if sdk_run is not None and not self.offline:
            return str(sdk_run.url)
        return None if run_dir is None else run_dir.as_uri()

    def get_url(self) -> str | None:
        """Return `url`."""
        return self.url

    @property
    def path(self) -> str:
        """The entity, the project and the id on W&B, which may be a successor's, with slashes between them."""
        run_id = getattr(self._sdk_run, "id", self.id)
        return "/".join(part for part in (self.entity, self.project, run_id) if part)

    @property
    def settings(self) -> Any:
        """The real run's settings; without W&B, the few that this run knows."""
        own = Settings(mode=self._start.mode, run_id=self.id, run_name=self.name, project=self.project)
        return getattr(self._sdk_run, "settings", own)

    _settings = settings

    @property
    def _attach_id(self) -> Self:
        """What Lightning pickles, and gives `wandb._attach` in the processes that it spawns."""
        return self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Frameworks ask whether a run is of the real class, and else leave out calls such as `define_metric`."""
        return getattr(sys.modules.get("wandb.sdk.wandb_run"), "Run", Run)

    @property
    def sweep_id(self) -> str | None:
        """The W&B sweep that the run is a trial of, or None."""
        return getattr(self._sdk_run, "sweep_id", None)

    def finish(self, exit_code: int | None = None, quiet: bool | None = None) -> None:
        """End the run. With no exit code, the status is worked out as for any logger."""
        status: Ending = "failed" if exit_code else "finished"
        try:
            self._logger.close(status=None if exit_code is None else status)
        finally:
            self._retire()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        try:
            self._logger.__exit__(*exception)
        finally:
            self._retire()

    def _retire(self) -> None:
        global current
        self._is_finished = True
        if current is self:
            current = None

    def _wrap_up(self, session: Session) -> None:
        """Log what is due at the end: the config's last changes, whole tables, saved files and the statistics."""
        self.unwatch()
        self.config._catch_up()
        if session.if_exists != "join":
            folder = session.path / FILES_FOLDER
            self._files.add({path: path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*"))})
        self._files.log(self.step)
        self._results.wrap_up()
        if self._start.syncs_tensorboard and not self._prefixes:
            self._warn("sync_tensorboard saw no writer that was made after init")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in LABELS:
            value = tuple(value) if name == "tags" else value
            dropped = [tag for tag in self.tags if tag not in value] if name == "tags" else []
            change = label_change(**{name: value}, untag=dropped)
            session = session_to_log_to(self._logger)
            if session is not None:
                session.label(change)
        if name == "config":
            self.config._follow(value)
        else:
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        """Any other name is the real run's, if this one goes to W&B."""
        if name in ("_label", "_telemetry_callback"):  # How frameworks tell W&B that they are in use.
            return lambda *_, **__: None
        sdk_run = None if name.startswith("_") else self._sdk_run
        if sdk_run is not None:
            return getattr(sdk_run, name)
        if name in ("log_code", "mark_preempting", "link_artifact", "link_model"):  # A script can go on without these.
            return lambda *_, **__: None if self.disabled else self._warn(unsupported(f"wandb.Run.{name}"))
        raise AttributeError(unsupported(f"wandb.Run.{name}"))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled copy logs into the same run, as a logger's does."""
        return self._copied, (self._logger, replace(self._start, step=self.step, statistics={}), self.config.as_dict())

    @classmethod
    def _copied(cls, logger: HubLogger, start: Start, config: dict[str, Any]) -> Self:
        return cls._started(logger, start, Config(config, logger.log_params))

    def __repr__(self) -> str:
        return f"<Run {self.name!r} of trackhub's wandb drop-in, in {self._logger.run_dir}>"
