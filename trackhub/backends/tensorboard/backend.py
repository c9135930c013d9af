"""TensorBoard: event files, written directly. The stock writer is far slower, and does not survive a full disk."""

import html
import itertools
import json
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from trackhub.backends.base import Backend, RunInfo
from trackhub.backends.errors import RejectedError
from trackhub.backends.failures import rejecting
from trackhub.backends.files import copy_artifact_to, table_html
from trackhub.backends.options import settled_path
from trackhub.backends.tensorboard.animations import as_animation
from trackhub.backends.tensorboard.events import FILE_VERSION, labels_in, new_event_file, scalar_encoder
from trackhub.backends.tensorboard.hparams import as_hparams, replace_hparams_file, start_summary
from trackhub.backends.tensorboard.purging import Steering, repair_after
from trackhub.journal import records
from trackhub.support.files import explain_disk_errors
from trackhub.support.framing.tensorboard import framed
from trackhub.support.notices import warn
from trackhub.support.paths import StrPath

WRITER_OPTIONS = {"comment", "purge_step", "max_queue", "flush_secs", "filename_suffix"}
UNKNOWN_STEP = math.inf
# Each update of the HParams tab costs as much as all params, so after this many they come ever more rarely.
PROMPT_PARAM_CALLS = 64


class TensorboardBackend(Backend):
    """Writes event files to `log_dir`, or by default inside the run folder.

    `writer_options` are for `logger.writer` alone.
    """

    requires = {"tensorboard": "tensorboard", "google_crc32c": "google-crc32c"}
    address_options = ()
    path_options = ("log_dir",)

    def __init__(self, log_dir: StrPath | None = None, **writer_options: Any) -> None:
        from tensorboard.compat.proto import event_pb2

        unknown = set(writer_options) - WRITER_OPTIONS
        if unknown:
            raise TypeError(f"the backend 'tensorboard' has no option {min(unknown)!r}; its own is log_dir")
        self._event = event_pb2.Event
        self._writer_options = writer_options
        self._file: BinaryIO | None = None
        self._writer: Any = None
        self._has_opened = False
        self._always_verify = not self.location  # A log_dir elsewhere may be on another machine.

    @classmethod
    def locate(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        log_dir = options.get("log_dir")
        return {"log_dir": settled_path(log_dir, "log_dir")} if log_dir else {}

    def native(self) -> Any:
        if self._writer is None and self._has_opened:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(self._log_dir), **self._writer_options)
        return self._writer

    @contextmanager
    def as_current_run(self) -> Iterator[None]:
        yield
        if self._writer:
            self._writer.close()

    def has_run(self, run: RunInfo) -> bool:
        folders = [Path(self.location.get("log_dir") or run.directory)]
        if run.path and not self.location:  # If the run folder is read-only, `directory` is elsewhere.
            folders.append(run.path / run.directory.name)
        if any(run.id[:8] in labels_in(folder) for folder in folders):
            return True
        run.state.clear()
        return False

    def open(self, run: RunInfo) -> None:
        directory = Path(self.location.get("log_dir") or run.directory)
        with explain_disk_errors(directory, "log_dir"):
            try:
                directory.mkdir(parents=True, exist_ok=True)
            except (FileExistsError, NotADirectoryError):
                raise RejectedError(f"log_dir must be a folder, which {directory} cannot be") from None
        self._log_dir = directory
        self._run = run
        self._steering = Steering()
        self._media_steps: dict[str, float] = {}
        self._has_points = not run.from_start
        self._replace_curves(None if run.from_start else json.loads(run.state.get("replaced", "null")))
        self._has_opened = True
        self._warn_if_shared()
        self._write([])
        self._params: dict[str, Any] = json.loads(run.state.get("params", "{}"))
        self._show_params("running")

    def _show_params(self, status: records.Status) -> None:
        if self._params:
            replace_hparams_file(self._log_dir, self._run, self._params, status)

    def _warn_if_shared(self) -> None:
        labels = labels_in(self._log_dir)
        if labels and self._run.id[:8] not in labels:
            warn(
                f"{self._log_dir} holds another run, and TensorBoard will show {self._run.name!r} mixed with it. Give "
                "each run a log_dir of its own; to continue that run, pass its run_dir too."
            )

    def write_start(self, start: records.Start) -> None:
        if self._has_points:  # The first attempt replaces what an earlier delivery has left.
            self._replace_curves([])
        for resume in start._fallback():
            self.write_resume(resume)

    def write_resume(self, resume: Any) -> None:
        if self._run.path is None or not self._has_points:
            return
        repair = repair_after(resume, self._run.path)
        events = []
        for tail in repair.tails:
            events += self._scalar_events(tail, replaces=True)
        self._write(events)
        self._replace_curves(repair.emptied)

    def _replace_curves(self, tags: list[str] | None) -> None:
        """Have the next point of these tags, or with None of every tag, replace its tag's points from that step on."""
        self._run.state["replaced"] = json.dumps(tags)
        self._replaced_tags = None if tags is None else set(tags)
        self._written_tags: set[str] = set()

    def write_scalars(self, batch: Sequence[records.Scalars]) -> None:
        self._has_points = True
        events = []
        for tags, group in itertools.groupby(batch, lambda record: tuple(record.values)):
            rows = list(group)
            replaced = {tag for tag in tags if tag not in self._written_tags}
            self._written_tags |= replaced
            if self._replaced_tags is not None:
                replaced &= self._replaced_tags
            if replaced and len(replaced) < len(tags):  # An event replaces all of its tags or none.
                first = rows.pop(0)
                events += self._scalar_events([_part(first, replaced)], replaces=True)
                events += self._scalar_events([_part(first, set(tags) - replaced)], replaces=False)
                replaced.clear()
            if rows:
                events += self._scalar_events(rows, replaces=bool(replaced))
        self._write(events)

    def _scalar_events(self, rows: Sequence[records.Scalars], *, replaces: bool) -> list[bytes]:
        """Return the events of records that have the same tags. Only the first may replace earlier points."""
        encode = scalar_encoder(tuple(rows[0].values))
        events = []
        steer = self._steering.replacing if replaces else self._steering.keeping
        for record in rows:
            events += steer(record.step)
            events.append(encode(record))
            steer = self._steering.keeping
        return events

    def write_params(self, params: records.Params) -> None:
        run = self._run
        summary = start_summary(run, params.values)
        version = int(run.state.get("params_version", 0))
        if version == 0:  # A running server may never go back to a file that sorts earlier.
            self._write_summary(summary, 0, params.time)
        current = self._params | params.values
        if version < PROMPT_PARAM_CALLS or version.bit_count() == 1:
            replace_hparams_file(self._log_dir, run, current, "running")
        listing = "\n".join(f"{key} = {value}" for key, value in as_hparams(params.values).items())
        self.write_text(records.Text(params.time, "trackhub/params", version, listing))
        self._params = current
        run.state.update(params=json.dumps(current), params_version=str(version + 1))

    def write_text(self, text: records.Text) -> None:
        # The dashboard renders Markdown, except inside a block of HTML.
        markup = text.text if text.markdown else f"<pre>{html.escape(text.text, quote=False)}</pre>"
        self._write_markup(markup, text)

    def write_table(self, table: records.Table) -> None:
        self._write_markup(table_html(table), table)

    def _write_markup(self, markup: str, record: records.Text | records.Table) -> None:
        value = {
            "tag": f"{record.key}/text_summary",
            "metadata": {"plugin_data": {"plugin_name": "text"}},
            "tensor": {"dtype": "DT_STRING", "string_val": [markup.encode()]},
        }
        self._write_summary({"value": [value]}, record.step, record.time)

    def write_audio(self, audio: records.Audio) -> None:
        path = Path(audio.path)
        if path.suffix.lower() != ".wav":  # The dashboard plays nothing else.
            self.write_artifact(records.Artifact(audio.time, audio.key, audio.step, audio.path))
            return
        sound = {
            "sample_rate": audio.sample_rate,
            "content_type": "audio/wav",
            "encoded_audio_string": path.read_bytes(),
        }
        self._write_summary({"value": [{"tag": audio.key, "audio": sound}]}, audio.step, audio.time)

    def write_video(self, video: records.Video) -> None:
        path = Path(video.path)
        gif = as_animation(path)
        if gif:
            picture = {"width": gif.width, "height": gif.height, "encoded_image_string": gif.content}
            self._write_summary({"value": [{"tag": video.key, "image": picture}]}, video.step, video.time)
        if not gif or path.suffix.lower() != ".gif":  # A GIF has lost colours and sound.
            self.write_artifact(records.Artifact(video.time, video.key, video.step, video.path))

    def write_histogram(self, histogram: records.Histogram) -> None:
        histo = {
            "min": histogram.edges[0],
            "max": histogram.edges[-1],
            "num": sum(histogram.counts),
            "sum": histogram.sum,
            "sum_squares": histogram.sum_squares,
            "bucket_limit": histogram.edges[1:],
            "bucket": histogram.counts,
        }
        self._write_summary({"value": [{"tag": histogram.key, "histo": histo}]}, histogram.step, histogram.time)

    def write_image(self, image: records.Image) -> None:
        picture = {"width": image.width, "height": image.height, "encoded_image_string": Path(image.path).read_bytes()}
        self._write_summary({"value": [{"tag": image.key, "image": picture}]}, image.step, image.time)

    def write_artifact(self, artifact: records.Artifact) -> None:
        # Inside the run folder the artifact is at hand already, and a second copy would only fill the disk.
        where = Path(artifact.path)
        if self.location:
            with explain_disk_errors(self._log_dir, "log_dir"):
                where = copy_artifact_to(artifact, self._log_dir / "artifacts")
        self.write_text(
            records.Text(artifact.time, f"trackhub/artifacts/{artifact.key}", artifact.step or 0, str(where))
        )

    def close(self, status: records.Status) -> None:
        self._show_params(status)
        if status != "running":
            self.write_text(records.Text(self._run.end_time or time.time(), "trackhub/status", 0, status))
        if self._run.failure:
            self.write_text(records.Text(self._run.failure.time, "trackhub/failure", 0, self._run.failure.traceback))
        if self._file:
            with explain_disk_errors(self._log_dir, "log_dir"):
                os.fsync(self._file.fileno())
                self._file.close()
            self._file = None

    def _write_summary(self, summary: Any, step: int, wall_time: float) -> None:
        with rejecting("TensorBoard"):
            event = self._event(wall_time=wall_time, step=step, summary=summary)
        tag = event.summary.value[0].tag
        # Media may lag behind the rewinds, so a step that goes back must stand for one. At step 0 it is a baseline.
        goes_back = 0 < step < self._media_steps.get(tag, UNKNOWN_STEP)
        is_ours = tag.startswith(("trackhub/", "_hparams_/"))
        steer = self._steering.replacing if goes_back or is_ours else self._steering.keeping
        self._write([*steer(step), event.SerializeToString()])
        if step > 0:
            self._media_steps[tag] = step

    def _write(self, events: Iterable[bytes]) -> None:
        with explain_disk_errors(self._log_dir, "log_dir"):
            try:
                if self._file is None:
                    self._file = new_event_file(self._log_dir, self._run.id[:8])
                    header = self._event(wall_time=time.time(), file_version=FILE_VERSION)
                    events = [header.SerializeToString(), *events]
                self._file.write(framed(events))
                self._file.flush()
            except OSError:
                self._abandon_file()
                raise

    def _abandon_file(self) -> None:
        """Make the next write start a new file, since readers stop at a torn record."""
        self._steering = Steering()
        self._written_tags.clear()  # What is sent again replaces the part of it that was written.
        file = self._file
        if file is None:
            return
        self._file = None
        with suppress(OSError):
            file.close()
        if not os.path.getsize(file.name):
            os.unlink(file.name)


def _part(record: records.Scalars, tags: set[str]) -> records.Scalars:
    return records.Scalars(
        record.time, record.step, {tag: value for tag, value in record.values.items() if tag in tags}
    )
