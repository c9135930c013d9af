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
from trackhub.backends.files import copy_artifact_to
from trackhub.backends.options import settled_path
from trackhub.backends.tensorboard.events import framed, new_event_file, scalar_encoder
from trackhub.journal.records import Artifact, Histogram, Image, Params, Scalars, Status, Text
from trackhub.support.files import explain_disk_errors
from trackhub.support.paths import StrPath

WRITER_OPTIONS = {"comment", "purge_step", "max_queue", "flush_secs", "filename_suffix"}
UNKNOWN_STEP = math.inf  # Any step may lie before it, so the first point of a tag always rewinds.


class TensorboardBackend(Backend):
    """Writes event files to `log_dir`, or by default inside the run folder.

    `writer_options` are for `logger.writer` alone.
    """

    requires = {"tensorboard": "tensorboard", "google_crc32c": "google-crc32c"}
    strict_errors = True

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

    def open(self, run: RunInfo) -> None:
        directory = Path(self.location.get("log_dir") or run.directory)
        with explain_disk_errors(directory, "log_dir"):
            try:
                directory.mkdir(parents=True, exist_ok=True)
            except (FileExistsError, NotADirectoryError):
                raise RejectedError(f"log_dir must be a folder, which {directory} cannot be") from None
        self._log_dir = directory
        self._run = run
        self._last_steps: dict[str, float] = {}
        self._has_opened = True
        self._write([])

    def write_scalars(self, batch: Sequence[Scalars]) -> None:
        events = []
        for tags, records in itertools.groupby(batch, lambda record: tuple(record.values)):
            encode = scalar_encoder(tags)
            last_step = self._last_step_of(tags)
            for record in records:
                if record.step <= last_step:
                    events.append(self._rewind_event(record.step))
                events.append(encode(record))
                last_step = record.step
            self._last_steps.update(dict.fromkeys(tags, last_step))
        self._write(events)

    def write_params(self, params: Params) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        run = self._run
        current = json.loads(run.state.get("params", "{}")) | params.values
        flat = {key: _as_hparam(value) for key, value in current.items()}
        with rejecting("TensorBoard"):
            summary = hparams_pb(flat, trial_id=f"{run.name} {run.id[:8]}", start_time_secs=run.start_time)
        self._write_summary(summary, 0, params.time)
        # The text dashboard shows every version, the latest first.
        version = int(run.state.get("params_version", 0))
        listing = "\n".join(f"{key} = {value}" for key, value in flat.items())
        self.write_text(Text(params.time, "trackhub/params", version, listing))
        run.state.update(params=json.dumps(current), params_version=str(version + 1))

    def write_text(self, text: Text) -> None:
        # The dashboard renders Markdown, except inside a block of HTML.
        markup = f"<pre>{html.escape(text.text, quote=False)}</pre>"
        value = {
            "tag": f"{text.key}/text_summary",
            "metadata": {"plugin_data": {"plugin_name": "text"}},
            "tensor": {"dtype": "DT_STRING", "string_val": [markup.encode()]},
        }
        self._write_summary({"value": [value]}, text.step, text.time)

    def write_histogram(self, histogram: Histogram) -> None:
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

    def write_image(self, image: Image) -> None:
        picture = {"width": image.width, "height": image.height, "encoded_image_string": Path(image.path).read_bytes()}
        self._write_summary({"value": [{"tag": image.key, "image": picture}]}, image.step, image.time)

    def write_artifact(self, artifact: Artifact) -> None:
        # Inside the run folder the artifact is at hand already, and a second copy would only fill the disk.
        where = Path(artifact.path)
        if self.location:
            with explain_disk_errors(self._log_dir, "log_dir"):
                where = copy_artifact_to(artifact, self._log_dir / "artifacts")
        self.write_text(Text(artifact.time, f"trackhub/artifacts/{artifact.key}", artifact.step or 0, str(where)))

    def close(self, status: Status) -> None:
        if status != "running":
            self.write_text(Text(self._run.end_time or time.time(), "trackhub/status", 0, status))
        if self._file:
            with explain_disk_errors(self._log_dir, "log_dir"):
                os.fsync(self._file.fileno())
                self._file.close()
            self._file = None

    def _write_summary(self, summary: Any, step: int, wall_time: float) -> None:
        with rejecting("TensorBoard"):
            event = self._event(wall_time=wall_time, step=step, summary=summary)
        tag = event.summary.value[0].tag
        events = [event.SerializeToString()]
        if step <= self._last_step_of([tag]):
            events.insert(0, self._rewind_event(step))
        self._write(events)
        self._last_steps[tag] = step

    def _last_step_of(self, tags: Sequence[str]) -> float:
        """Return the highest step at which any of these tags was last written."""
        return max([self._last_steps.get(tag, UNKNOWN_STEP) for tag in tags], default=-math.inf)

    def _rewind_event(self, step: int) -> bytes:
        """Return an event that makes every reader drop the next event's tags from `step` on.

        The default server does that unasked. In a file of version 1, the Python readers do it for an event whose step
        is below the one before it. The usual way, a START event, would also drop the points of other tags.
        """
        return bytes(self._event(step=step + 1, summary={}).SerializeToString())

    def _write(self, events: Iterable[bytes]) -> None:
        with explain_disk_errors(self._log_dir, "log_dir"):
            try:
                if self._file is None:
                    self._file = new_event_file(self._log_dir, self._run.id[:8])
                    header = self._event(wall_time=time.time(), file_version="brain.Event:1")
                    events = [header.SerializeToString(), *events]
                self._file.write(framed(events))
                self._file.flush()
            except OSError:
                self._abandon_file()
                raise

    def _abandon_file(self) -> None:
        """Make the next write start a new file, since readers stop at a torn record."""
        file = self._file
        if file is None:
            return
        self._file = None
        with suppress(OSError):
            file.close()
        if not os.path.getsize(file.name):
            os.unlink(file.name)


def _as_hparam(value: object) -> int | float | str:
    return value if isinstance(value, int | float | str) else json.dumps(value)
