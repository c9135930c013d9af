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
from trackhub.backends.files import copy_artifact_to
from trackhub.backends.tensorboard_events import framed, new_event_file, scalar_encoder
from trackhub.journal.records import Artifact, Histogram, Image, Params, Scalars, Status, Text
from trackhub.support.paths import StrPath


class TensorboardBackend(Backend):
    """Writes to `log_dir`, or by default inside the run folder. `writer_options` are for `logger.writer` alone."""

    requires = {"tensorboard": "tensorboard", "google_crc32c": "google-crc32c"}

    def __init__(self, log_dir: StrPath | None = None, **writer_options: Any) -> None:
        from tensorboard.compat.proto import event_pb2

        if unknown := set(writer_options) - {"comment", "purge_step", "max_queue", "flush_secs", "filename_suffix"}:
            raise TypeError(f"the backend 'tensorboard' has no option {min(unknown)!r}; its own is log_dir")
        self._event = event_pb2.Event
        self._writer_options = writer_options
        self._file: BinaryIO | None = None
        self._writer: Any = None

    @classmethod
    def locate(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        log_dir = options.get("log_dir")
        if "://" in str(log_dir):
            raise ValueError(f"log_dir must be on a mounted file system, which {log_dir} is not")
        return {"log_dir": os.path.abspath(os.path.expanduser(log_dir))} if log_dir else {}

    def native(self) -> Any:
        if self._writer is None and hasattr(self, "_log_dir"):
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
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise ValueError(f"log_dir must be a folder, which {directory} cannot be") from None
        self._log_dir, self._run = directory, run
        self._last_steps: dict[str, float] = {}
        self._write([])

    def write_scalars(self, batch: Sequence[Scalars]) -> None:
        events = []
        for tags, group in itertools.groupby(batch, lambda record: tuple(record.values)):
            encode, previous = scalar_encoder(tags), math.inf
            for record in group:
                if record.step <= previous:
                    events += self._rewind(tags, record.step, previous)
                events.append(encode(record))
                previous = record.step
            self._last_steps.update(dict.fromkeys(tags, previous))
        self._write(events)

    def write_params(self, params: Params) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        current = json.loads(self._run.state.get("params", "{}")) | params.values
        flat = {key: item if isinstance(item, int | float | str) else json.dumps(item) for key, item in current.items()}
        summary = hparams_pb(
            flat, trial_id=f"{self._run.name} {self._run.id[:8]}", start_time_secs=self._run.start_time
        )
        self._write_summary(summary, 0, params.time)
        # The text dashboard shows every version, the latest first.
        version = int(self._run.state.get("params_version", 0))
        listing = "\n".join(f"{key} = {value}" for key, value in flat.items())
        self.write_text(Text(params.time, "trackhub/params", version, listing))
        self._run.state.update(params=json.dumps(current), params_version=str(version + 1))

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
            where = copy_artifact_to(artifact, Path(self.location["log_dir"], "artifacts"))
        self.write_text(Text(artifact.time, f"trackhub/artifacts/{artifact.key}", artifact.step or 0, str(where)))

    def close(self, status: Status) -> None:
        if status != "running":
            self.write_text(Text(self._run.end_time or time.time(), "trackhub/status", 0, status))
        if self._file:
            os.fsync(self._file.fileno())
            self._file.close()
            self._file = None

    def _write_summary(self, summary: Any, step: int, wall_time: float) -> None:
        event = self._event(wall_time=wall_time, step=step, summary=summary)
        tag = event.summary.value[0].tag
        self._write([*self._rewind([tag], step), event.SerializeToString()])
        self._last_steps[tag] = step

    def _rewind(self, tags: Sequence[str], step: int, previous: float = math.inf) -> list[bytes]:
        """What makes every reader drop these tags' points from `step` on, as the default server does unasked.

        In a file of version 1, the Python readers do so for an event whose step is below the one before it. The usual
        way, a START event, would also drop other tags' points, even those that count epochs.
        """
        if previous == math.inf:
            previous = max(map(self._last_steps.get, tags, itertools.repeat(math.inf)), default=-math.inf)
        return [] if previous < step else [self._event(step=step + 1, summary={}).SerializeToString()]

    def _write(self, events: Iterable[bytes]) -> None:
        try:
            if self._file is None:
                self._file = new_event_file(self._log_dir, self._run.id[:8])
                events = [self._event(wall_time=time.time(), file_version="brain.Event:1").SerializeToString(), *events]
            self._file.write(framed(events))
            self._file.flush()
        except OSError:  # Readers stop at a torn record, so go on in a new file.
            file, self._file = self._file, None
            if file:
                with suppress(OSError):
                    file.close()
                if not os.path.getsize(file.name):
                    os.unlink(file.name)
            raise
