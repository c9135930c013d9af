"""Weights & Biases, through a `wandb.Run`."""

import html
import os
import re
import struct
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trackhub.backends.base import Backend, RunInfo
from trackhub.backends.names import safe_name
from trackhub.journal.records import Artifact, Histogram, Image, Params, Scalars, Status, Text
from trackhub.support.paths import StrPath
from trackhub.support.secrets import Masker

STEP = "global_step"
EXIT_CODES = {"running": 0, "finished": 0, "failed": 1, "killed": 255}
SETTINGS = {
    # What the SDK would capture by itself can hold secrets: the command line, the console and the code.
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "quiet": True,
    "init_timeout": 30.0,
    "finish_timeout": 600.0,
    "finish_timeout_raises": True,
}

_our_runs: weakref.WeakSet[Any] = weakref.WeakSet()
_opening = threading.Lock()


class WandBBackend(Backend):
    """Takes the arguments of `wandb.init`."""

    requires = {"wandb": "wandb"}
    batch_points = 2000
    open_wait = 35.0
    settle_time = 60.0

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
        tags: Sequence[str] | None = None,
        notes: str | None = None,
        **init_options: Any,
    ) -> None:
        import wandb

        self._wandb = wandb
        labels = {"name": name, "group": group, "job_type": job_type, "tags": tags, "notes": notes}
        self._labels = Masker().value(labels | {"config": init_options.pop("config", None)})
        self._init_options = init_options
        self._adopted = None if wandb.run is None or wandb.run in _our_runs else wandb.run
        self._sdk_run: Any = None
        self._be_current = False

    @classmethod
    def locate(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        variables = {"project": "PROJECT", "entity": "ENTITY", "id": "RUN_ID", "mode": "MODE", "dir": "DIR"}
        where = {key: options.get(key) or os.environ.get(f"WANDB_{name}") for key, name in variables.items()}
        where["dir"] = os.path.abspath(where["dir"]) if where["dir"] and where["mode"] == "offline" else None
        return {key: value for key, value in where.items() if value and (key, value) != ("mode", "online")}

    def name_for(self, key: str) -> str:
        return safe_name(key, rf"^_|^(?={STEP}\Z)|\*\Z", 2000)

    def native(self) -> Any:
        return self._sdk_run

    @contextmanager
    def as_current_run(self) -> Iterator[None]:
        self._be_current = True
        yield

    def open(self, run: RunInfo) -> None:
        self._run = run
        self._defined: set[str] = set()
        with _opening:
            sdk_run = self._adopted or self._start(run)
        sdk_run.define_metric(STEP, hidden=True)
        run.from_start |= run.state.get("id", sdk_run.id) != sdk_run.id
        run.state["id"] = sdk_run.id
        if self._adopted:  # Only this says where the rest belongs, once the user's process has gone.
            run.state.update(project=sdk_run.project or "", entity=sdk_run.entity or "", mode=sdk_run.settings.mode)
        self._sdk_run = sdk_run

    def _start(self, run: RunInfo) -> Any:
        wandb, options = self._wandb, self._labels | self.location | self._init_options
        options |= {key: run.state[key] for key in ("project", "entity", "mode") if run.state.get(key)}
        given = options.get("settings") or {}
        settings = SETTINGS | dict(given if isinstance(given, Mapping) else given.model_dump(exclude_unset=True))
        options.update(
            id=options.get("id") or run.state.get("id") or run.id,
            name=options["name"] or os.environ.get("WANDB_NAME") or run.name,
            mode=self.options.get("mode") or options.get("mode") or settings.get("mode") or wandb.setup().settings.mode,
            dir=self.options.get("dir") or os.environ.get("WANDB_DIR") or run.directory.parent,
            # Any other choice hands back the run that is open, or ends it.
            reinit="default" if self._be_current and wandb.run is None else "create_new",
            settings=settings,
        )
        if options["mode"] in ("online", "shared"):
            options.setdefault("resume", "allow")
            # `init` would ask for a key on the terminal, from this thread and in the middle of training.
            if not (settings.get("api_key") or wandb.login(host=settings.get("base_url"), verify=False, prompt=False)):
                raise PermissionError("there is no API key: run `wandb login`, or set WANDB_API_KEY")
        try:
            sdk_run = wandb.init(**options)
        except wandb.errors.UsageError as error:
            raise ValueError(f"W&B: {error}") from error
        except wandb.errors.CommError as error:
            # The SDK keeps the id of a run that failed to start, and would refuse it on every retry.
            wandb.setup().ensure_service().inform_finish(options["id"])
            if isinstance(error, wandb.errors.AuthenticationError) or re.search(r"error 40[13]\b", str(error)):
                raise PermissionError(str(error)) from error
            raise
        _our_runs.add(sdk_run)
        return sdk_run

    def write_scalars(self, batch: Sequence[Scalars]) -> None:
        # A row costs the same whatever it holds, so what was logged together for one step shares one.
        first, row = batch[0], dict[str, float]()
        for record in batch:
            if record.step != first.step or record.time - first.time > 0.01 or not row.keys().isdisjoint(record.values):
                self._log(row, first.step, first.time)
                first, row = record, {}
            row.update(record.values)
        self._log(row, first.step, first.time)

    def _log(self, values: Mapping[str, Any], step: int, time: float) -> None:
        # W&B drops a row whose own `step` goes back, so the step travels as a value and each key is plotted on it.
        sdk_run = self._unfinished()
        for key in values.keys() - self._defined:
            sdk_run.define_metric(key, step_metric=STEP)
            self._defined.add(key)
        sdk_run.log({**values, STEP: step, "_timestamp": time})

    def _unfinished(self) -> Any:
        """The user may finish the run while points are on their way. It is then resumed, for as long as we need it."""
        if self._sdk_run._is_finished:
            self._adopted, self._be_current = None, False
            self.open(self._run)
        return self._sdk_run

    def write_params(self, params: Params) -> None:
        self._unfinished().config.update(params.values, allow_val_change=True)

    def write_text(self, text: Text) -> None:
        page = self._wandb.Html(
            f"<pre>{html.escape(text.text, quote=False)}</pre>", inject=False, data_is_not_path=True
        )
        self._log({text.key: page}, text.step, text.time)

    def write_histogram(self, histogram: Histogram) -> None:
        value = self._wandb.Histogram(np_histogram=(histogram.counts, histogram.edges))
        self._log({histogram.key: value}, histogram.step, histogram.time)

    def write_image(self, image: Image) -> None:
        self._log({image.key: self._wandb.Image(image.path)}, image.step, image.time)

    def write_artifact(self, artifact: Artifact) -> None:
        # Artifacts belong to the project, so the name says whose this is.
        name = safe_name(f"{self._sdk_run.id}-{artifact.key}", r"[^A-Za-z0-9_.-]", 128)
        remote = self._wandb.Artifact(name, type="artifact", metadata={"key": artifact.key, "step": artifact.step})
        add = remote.add_dir if Path(artifact.path).is_dir() else remote.add_file
        add(artifact.path, policy="immutable", skip_cache=True)
        self._unfinished().log_artifact(remote)

    def close(self, status: Status) -> None:
        if not self._adopted:
            sdk_run, self._sdk_run = self._sdk_run, None
            settings = sdk_run.settings
            sdk_run.finish(EXIT_CODES[status])
            if settings.mode == "offline" and not _ends_with_exit(Path(settings.sync_file)):
                raise OSError(f"W&B did not write all of {settings.sync_file}; is its disk full?")


def _ends_with_exit(log: Path) -> bool:
    """After one failed write the SDK writes no more, and says nothing. Its log is blocks of framed chunks."""
    from wandb.proto.wandb_internal_pb2 import Record

    block_size, header, whole_record, last_part = 32768, struct.Struct("<IHB"), 1, 4
    with log.open("rb") as file:
        start = max(header.size, (log.stat().st_size - 1) // block_size * block_size)
        file.seek(start)
        rest = file.read()
    while len(rest) >= header.size:
        _, length, kind = header.unpack_from(rest)
        chunk, rest = rest[header.size : header.size + length], rest[header.size + length :]
        if len(chunk) == length and kind == whole_record and Record.FromString(chunk).HasField("exit"):
            return True
        if len(chunk) == length and kind == last_part and length < 64 and not rest:  # It began in the block before.
            return True
    return False
