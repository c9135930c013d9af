"""The methods of a logger that take text, histograms, media and files."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from trackhub.capture.limits import check_key, shortened, storable_text
from trackhub.capture.media.artifacts import MissingSourceError
from trackhub.capture.media.jobs import Stamp, file_job, image_job, queue_text
from trackhub.capture.media.writer import MediaJob
from trackhub.journal.records import Artifact, Audio, Video
from trackhub.loggers import arguments
from trackhub.session.session import Session
from trackhub.support.notices import WarnOnce
from trackhub.support.paths import StrPath, user_path


class MediaMethods:
    """The part of `BaseLogger` that logs items under a key. Each method checks its call, copies its item and queues it.

    The modules that encode are imported at first use, since they load numpy, PIL or torch.
    """

    _warn_of_value: WarnOnce

    def _open_session(self) -> Session | None:
        raise NotImplementedError

    def log_text(self, key: str, text: str, step: int, *, markdown: bool = False) -> None:
        """Log text, which is shown as it is unless `markdown`. Secrets are masked."""
        step = arguments.check_step(step)
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, not {type(text).__name__}")
        with self._capturing("text", key) as session:
            if session is not None:
                queue_text(session.stamp(key, step), text, bool(markdown), session.recorder, session.media)

    def log_histogram(self, key: str, values: Any, step: int, *, bins: int = 64) -> None:
        """Log the distribution of a tensor, array or sequence. It is counted on its own device."""
        self._log_histograms({key: values}, step, bins)

    def _log_histograms(self, tensors: Mapping[str, Any], step: int, bins: int = 64) -> None:
        from trackhub.capture.histograms import MAX_BINS, count_values, read_later

        step = arguments.check_step(step)
        bins = arguments.check_count("bins", bins, MAX_BINS)
        counted = {}
        for key, values in tensors.items():
            with self._capturing("histogram", key) as session:
                if session is not None:
                    counted[check_key(key)] = count_values(values, bins)
        with self._capturing("histogram", ", ".join(counted)) as session:
            if session is not None and counted:
                session.recorder.put(read_later(counted, session.stamp("histograms", step)))

    def log_image(
        self,
        key: str,
        image: Any,
        step: int,
        caption: str | Sequence[str] | None = None,
        value_range: tuple[float, float] | None = None,
        *,
        channels: Literal["first", "last"] | None = None,
    ) -> None:
        """Log a tensor, array, PIL image or matplotlib figure; or a batch or a list of them, as a grid.

        `caption` is one text, or one for each image. `value_range` gives the values of black and white: by default 0
        to 1 for floats, and 0 to 255 for integers. `channels` is needed only where the shape is unclear.
        """
        step = arguments.check_step(step)
        arguments.check_channels(channels)
        value_range = arguments.check_value_range(value_range)
        warn = self._warn_of_value
        self._queue_media(
            "image", key, step, lambda stamp: image_job(stamp, image, channels, caption, value_range, warn)
        )

    def log_table(self, key: str, table: Any, step: int, *, columns: Sequence[str] | None = None) -> None:
        """Log a DataFrame, a list of mappings, a mapping of columns, or a list of lists with their `columns`."""
        from trackhub.capture.media.tables import table_job

        step = arguments.check_step(step)
        self._queue_media("table", key, step, lambda stamp: table_job(stamp, table, columns, self._warn_of_value))

    def log_audio(self, key: str, audio: Any, step: int, sample_rate: int = 16_000) -> None:
        """Log samples from -1 to 1, or integer ones, of one or several channels; or the path of a sound file."""
        from trackhub.capture.media.recordings import audio_job

        step = arguments.check_step(step)
        rate = round(arguments.check_rate("sample_rate", sample_rate, arguments.MAX_SAMPLE_RATE))
        if isinstance(audio, str | os.PathLike):
            self._log_file(Audio, key, audio, step)
        else:
            self._queue_media("audio", key, step, lambda stamp: audio_job(stamp, audio, rate, self._warn_of_value))

    def log_video(
        self,
        key: str,
        video: Any,
        step: int,
        fps: float = 30,
        *,
        value_range: tuple[float, float] | None = None,
        channels: Literal["first", "last"] | None = None,
    ) -> None:
        """Log frames, each an image as `log_image` takes it, with time first; or the path of a video file.

        Frames need the `video` extra.
        """
        from trackhub.capture.media.recordings import video_job

        step = arguments.check_step(step)
        fps = arguments.check_rate("fps", fps, arguments.MAX_FPS)
        arguments.check_channels(channels)
        value_range = arguments.check_value_range(value_range)
        if isinstance(video, str | os.PathLike):
            self._log_file(Video, key, video, step)
        else:
            warn = self._warn_of_value
            self._queue_media(
                "video", key, step, lambda stamp: video_job(stamp, video, fps, channels, value_range, warn)
            )

    def log_artifact(self, path: StrPath, *, name: str | None = None, step: int | None = None) -> None:
        """Log a file or folder. It is copied before this returns, so it may then be changed or deleted.

        `name` is by default the file's. Inside a folder, links to files are followed, and links to folders left out.
        """
        step = None if step is None else arguments.check_step(step)
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"log_artifact takes a path, not a {type(path).__name__}; give that to the SDK's own run")
        self._log_file(Artifact, name, path, step)

    def _log_file(self, record_class: Any, key: str | None, path: StrPath, step: int | None) -> None:
        source = Path(os.path.abspath(user_path(path, f"the {record_class.kind}")))
        key = key or source.name
        with self._capturing(record_class.kind, key) as session:
            if session is not None:
                record = session.stamp(key, step).record(record_class, "")
                session.media.put(file_job(record, source, session.copier))

    def _queue_media(self, kind: str, key: str, step: int, make_job: Callable[[Stamp], MediaJob]) -> None:
        """Queue the job that `make_job` returns. If the queue is full, the item is not even copied."""
        with self._capturing(kind, key) as session:
            if session is not None and session.media.has_room(key):
                session.media.put(make_job(session.stamp(key, step)))

    @contextmanager
    def _capturing(self, kind: str, key: object) -> Iterator[Session | None]:
        """Give the open session, and turn what the block raises into one warning. A disk's error counts as a loss."""
        session = self._open_session()
        try:
            yield session
        except MissingSourceError as error:
            raise FileNotFoundError(str(error)) from None
        except Exception as error:
            if session is not None and isinstance(error, OSError):
                session.recorder.lost_points += 1
            message = storable_text(f"the {kind} {shortened(key)} cannot be logged: {error}")
            self._warn_of_value(message, (kind, shortened(key)))
