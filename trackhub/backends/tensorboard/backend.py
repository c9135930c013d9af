"""TensorBoard: event files, written directly. The stock writer is far slower, and does not survive a full disk."""

import html
import itertools
import json
import math
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from trackhub.backends.base import Backend, RunInfo
from trackhub.backends.errors import RejectedError
from trackhub.backends.failures import rejecting
from trackhub.backends.files import copy_artifact_to, table_html
from trackhub.backends.options import settled_path
from trackhub.backends.tensorboard.animations import as_animation
from trackhub.backends.tensorboard.events import FILE_VERSION, event_files, labels_in, new_event_file, scalar_encoder
from trackhub.backends.tensorboard.folders import ARTIFACTS, LOCK_NAME, folder_below, take_folder
from trackhub.backends.tensorboard.hparams import as_hparams, replace_hparams_file, start_summary
from trackhub.backends.tensorboard.purging import Steering, blank_media
from trackhub.journal import records
from trackhub.journal.lock import Lock
from trackhub.support.files import explain_disk_errors
from trackhub.support.framing.tensorboard import framed
from trackhub.support.paths import StrPath

WRITER_OPTIONS = {"comment", "purge_step", "max_queue", "flush_secs", "filename_suffix"}
WRITER_MARK = ".writer."
TEXT_SUFFIX = "/text_summary"
# Each update of the HParams tab costs as much as all params, so after this many they come ever more rarely.
PROMPT_PARAM_CALLS = 64


def _torchs_writer(log_dir: str, **options: Any) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(log_dir, **options)


class TensorboardBackend(Backend):
    """Writes event files to `log_dir`, or by default inside the run folder.

    `writer_options` are for `logger.writer` alone.
    """

    requires = {"tensorboard": "tensorboard", "google_crc32c": "google-crc32c"}
    address_options = ()
    path_options = ("log_dir",)
    needs_rising_steps = True
    _stores_retries_twice = True

    def __init__(self, log_dir: StrPath | None = None, **writer_options: Any) -> None:
        from tensorboard.compat.proto import event_pb2

        unknown = set(writer_options) - WRITER_OPTIONS
        if unknown:
            raise TypeError(f"the backend 'tensorboard' has no option {min(unknown)!r}; its own is log_dir")
        self._event = event_pb2.Event
        self._writer_options = writer_options
        self._file: BinaryIO | None = None
        self.make_writer: Callable[..., Any] = _torchs_writer
        self._writer: Any = None
        self._has_opened = False
        self._torn: tuple[str, int] | None = None
        """A file in which a write has failed, and its size before that."""
        self._lock = Lock(Path(self.location.get("log_dir", ""), LOCK_NAME))
        self.keeps_files = bool(self.location)
        self._always_verify = not self.location  # A log_dir elsewhere may be on another machine.

    @classmethod
    def locate(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        log_dir = options.get("log_dir")
        return {"log_dir": settled_path(log_dir, "log_dir")} if log_dir else {}

    def native(self) -> Any:
        if self._writer is None and self._has_opened:
            options = self._writer_options | {"filename_suffix": self._writer_suffix}
            self._writer = self.make_writer(str(self._log_dir), **options)
        return self._writer

    @property
    def _writer_suffix(self) -> str:
        """It shows whose the writer's files are, so that they move with the run."""
        return f"{WRITER_MARK}trackhub-{self._run.id[:8]}{self._writer_options.get('filename_suffix', '')}"

    def has_run(self, run: RunInfo) -> bool:
        folders = [Path(self.location.get("log_dir") or run.directory)]
        if run.path and not self.location:  # If the run folder is read-only, `directory` is elsewhere.
            folders.append(run.path / run.directory.name)
        folders.append(folder_below(folders[0], run.id[:8]))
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
            if self.location:
                directory = take_folder(directory, run.id[:8], self._lock, is_latest=not run.is_replay)
        self._log_dir = directory
        self._run = run
        self._steering = Steering()
        self._cuts: dict[str, int] = {}
        """By tag, the step from which media were blanked that a running server still has."""
        if self._writer:  # The user may have kept it. It starts a new file when it is next used.
            self._writer.log_dir, self._writer.filename_suffix = str(directory), self._writer_suffix
        self._has_opened = True
        self._write([])
        self._params: dict[str, Any] = json.loads(run.state.get("params", "{}"))
        self._show_params("running")

    def _show_params(self, status: records.Status) -> None:
        if self._params:
            replace_hparams_file(self._log_dir, self._run, self._params, status)

    def take_back(self, first_steps: Mapping[str, int], results: Collection[str]) -> None:
        self._write([event for tag, step in first_steps.items() for event in self._steering.erasing(tag, step)])

    def take_back_media(self, first_steps: Mapping[str, int]) -> None:
        cuts = {key + suffix: step for key, step in first_steps.items() for suffix in ("", TEXT_SUFFIX)}
        self._close_file()
        with explain_disk_errors(self._log_dir, "log_dir"):
            for path, label in event_files(self._log_dir).items():
                if label == self._run.id[:8] and WRITER_MARK not in path.name and not path.is_symlink():
                    blank_media(path, cuts)
        self._cuts |= cuts

    def write_scalars(self, batch: Sequence[records.Scalars]) -> None:
        self._write(self._scalar_events(batch))

    def _scalar_events(self, batch: Sequence[records.Scalars]) -> list[bytes]:
        events = []
        for tags, group in itertools.groupby(batch, lambda record: tuple(record.values)):
            encode = scalar_encoder(tags)
            for record in group:
                events += self._steering.keeping(record.step)
                events.append(encode(record))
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
            "tag": record.key + TEXT_SUFFIX,
            "metadata": {"plugin_data": {"plugin_name": "text"}},
            "tensor": {"dtype": "DT_STRING", "string_val": [markup.encode()]},
        }
        self._write_summary({"value": [value]}, record.step, record.time)

    def write_audio(self, audio: records.Audio) -> None:
        path = Path(audio.path)
        if path.suffix.lower() != ".wav":  # The dashboard plays nothing else.
            raise NotImplementedError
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
        where, home = Path(artifact.path), self._run.path or self._log_dir
        if self.location:
            with explain_disk_errors(self._log_dir, "log_dir"):
                where, home = copy_artifact_to(artifact, self._log_dir / ARTIFACTS), self._log_dir
        name = os.path.relpath(where, home)  # A whole path is private.
        self.write_text(records.Text(artifact.time, f"trackhub/artifacts/{artifact.key}", artifact.step or 0, name))

    def close(self, status: records.Status) -> None:
        if self._writer:
            self._writer.close()
        self._show_params(status)
        if status != "running":
            self.write_text(records.Text(self._run.end_time or time.time(), "trackhub/status", 0, status))
        if self._run.failure:
            self.write_text(records.Text(self._run.failure.time, "trackhub/failure", 0, self._run.failure.traceback))
        self._close_file()
        self._lock.release()

    def _close_file(self) -> None:
        if self._file:
            with explain_disk_errors(self._log_dir, "log_dir"):
                os.fsync(self._file.fileno())
                self._file.close()
            self._file = None

    def _write_summary(self, summary: Any, step: int, wall_time: float) -> None:
        with rejecting("TensorBoard"):
            event = self._event(wall_time=wall_time, step=step, summary=summary)
        tag = event.summary.value[0].tag
        replaces = tag.startswith(("trackhub/", "_hparams_/")) or step >= self._cuts.pop(tag, math.inf)
        steer = self._steering.replacing if replaces else self._steering.keeping
        self._write([*steer(step), event.SerializeToString()])

    def _write(self, events: Iterable[bytes]) -> None:
        with explain_disk_errors(self._log_dir, "log_dir"):
            if self._file is None:
                self._cut_torn_file()
                self._file = new_event_file(self._log_dir, self._run.id[:8])
                header = self._event(wall_time=time.time(), file_version=FILE_VERSION)
                events = [header.SerializeToString(), *events]
            file, size = self._file, self._file.tell()
            try:
                file.write(framed(events))
                file.flush()
            except OSError:  # The next write starts a new file, since readers stop at a torn record.
                self._file, self._torn, self._steering = None, (file.name, size), Steering()
                with suppress(OSError):
                    file.close()
                raise

    def _cut_torn_file(self) -> None:
        """Take back the part of a failed write that got through, since all of it comes again."""
        if self._torn is not None:
            path, size = self._torn
            with suppress(FileNotFoundError):
                if size:
                    os.truncate(path, size)
                else:
                    os.unlink(path)
            self._torn = None
