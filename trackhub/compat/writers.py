"""What the drop-ins for the `SummaryWriter` of torch and of tensorboardX share."""

import functools
import importlib
import io
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self, TypeVar, cast
from weakref import ref

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from trackhub.capture.configs import settings_in
from trackhub.capture.histograms import MAX_BINS
from trackhub.compat.items import in_seconds, log_counts, logged_at
from trackhub.compat.log_dirs import Recording, Request, recording_for
from trackhub.compat.tiles import as_tensor, tiled, tiled_videos
from trackhub.distributed import get_rank
from trackhub.loggers.door import session_of, session_to_log_to
from trackhub.loggers.hub import HubLogger
from trackhub.sources.tensorboard.summaries import PARAMS_TAG, hparams_in
from trackhub.support.notices import WarnOnce
from trackhub.support.secrets import Masker

DEFAULT_BINS = 128
IMAGES_IN_A_ROW = 8
_Method = TypeVar("_Method", bound=Callable[..., None])
_Base: Any = object


def _journaled(method: _Method) -> _Method:
    """Mark a method that logs. Where the logger does not write the event files, the real method runs as well."""

    @functools.wraps(method)
    def add(self: "JournaledWriter", /, *args: Any, **kwargs: Any) -> None:
        recording = self._open_recording()
        if session_to_log_to(recording.logger):
            method(self, *args, **kwargs)
        if not recording.writes_events:
            try:
                getattr(super(JournaledWriter, self), method.__name__)(*args, **kwargs)
            except Exception as error:  # The run has taken the value, or has said why not.
                self._warn(f"the event files lack a value of {method.__name__}: {error!r}", method.__name__)

    return cast(_Method, add)


@functools.cache
def _with_drop_in(users_class: type, drop_in: type) -> type:
    """Return a class that has the user's methods, then the drop-in's, and then the real ones."""
    if issubclass(drop_in, users_class):
        return drop_in
    return type(users_class.__name__, (users_class, drop_in), {"__module__": users_class.__module__})


class JournaledWriter(_Base):  # type: ignore[misc]
    """Goes before a real writer among a class's bases, and records its calls."""

    _recording: Recording | None = None
    _summaries: str
    """The module with which the real writer makes its summaries."""

    @classmethod
    def _adopt(cls, writer: Any, purge_step: int | None) -> None:
        """Turn a real writer that has just been made into a drop-in."""
        if not isinstance(writer, JournaledWriter):
            writer.__class__ = _with_drop_in(type(writer), cls)  # type: ignore[arg-type]
            writer._set_up(purge_step)

    def _set_up(self, purge_step: int | None) -> None:
        self._given_hparams: dict[str, Any] = {}
        self._warn = WarnOnce()
        self._request = Request(str(self.file_writer.get_logdir()), purge_step, time.monotonic())
        self._get_file_writer()
        if get_rank() == 0:  # Scripts often make a writer on every rank, and use it on one.
            self._open_recording()

    def _get_file_writer(self) -> Any:
        """Return the real writer's, which now shows us the params that Lightning and others write straight to it."""
        file_writer = super()._get_file_writer()
        if "add_summary" not in vars(file_writer):
            file_writer.add_summary = functools.partial(_add_summary, ref(self), file_writer.add_summary)
        return file_writer

    def _open_recording(self) -> Recording:
        """Return the recording. As with torch, a writer that is used after `close` opens again."""
        if self._recording is None:
            self._recording = recording_for(self._request)
            self._recording.writers.add(self)
            self._logger, self._prefix = self._recording.logger, self._recording.prefix
            self._request = self._request._replace(purge_step=None, reopens=True)
            if session := session_of(self._logger):
                session.on_close.callback(_close_if_dropped, ref(self), self.all_writers or {})
        return self._recording

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process logs into the same run."""
        recording = self._recording and replace(self._recording, writers=set())
        return vars(self) | {"file_writer": None, "all_writers": None, "_recording": recording}

    @property
    def logger(self) -> HubLogger:
        """The logger behind this writer, for what torch has no call for, such as `log_table`."""
        return self._open_recording().logger

    @_journaled
    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: Any = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        """Log a number. A tensor is read without waiting for its device."""
        self._logger.log_metrics({self._prefix + tag: scalar_value}, _step(global_step), in_seconds(walltime))

    def add_scalars(
        self, main_tag: str, tag_scalar_dict: Mapping[str, Any], global_step: Any = None, walltime: float | None = None
    ) -> None:
        """Log numbers as `main_tag/tag`. TensorBoard also gets torch's folder for each, to draw them in one chart."""
        super().add_scalars(main_tag, tag_scalar_dict, global_step, walltime)
        logger = self.logger
        logger.log_metrics({self._prefix + main_tag: dict(tag_scalar_dict)}, _step(global_step), in_seconds(walltime))

    def add_hparams(
        self,
        hparam_dict: dict[str, Any],
        metric_dict: dict[str, Any],
        hparam_domain_discrete: dict[str, list[Any]] | None = None,
        run_name: str | None = None,
        global_step: Any = None,
    ) -> None:
        """Log params, and the metrics as the summary. TensorBoard also gets torch's folder for each call."""
        self._add_hparams(hparam_dict, metric_dict, hparam_domain_discrete, run_name, global_step)

    def _add_hparams(self, given: Any, metric_dict: dict[str, Any], *others: Any) -> None:
        hparam_dict = dict(settings_in(given))
        super().add_hparams(Masker().value(hparam_dict), metric_dict, *others)
        if session_to_log_to(self.logger) is None:
            return
        if any(repr(self._given_hparams.get(key, value)) != repr(value) for key, value in hparam_dict.items()):
            self._warn(
                "add_hparams was called again with other values, which replace this run's params and summary; "
                "TensorBoard keeps each call. To compare trials elsewhere, give each a writer of its own."
            )
        self._given_hparams |= hparam_dict
        self._logger.log_params(hparam_dict)
        self._logger.log_summary(metric_dict)

    @_journaled
    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Any = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        """Log a histogram. With the default bins or a number of them, it is counted on the values' device."""
        key, step = self._prefix + tag, _step(global_step)
        most = min(max_bins or MAX_BINS, MAX_BINS)
        if isinstance(bins, str) and bins == "tensorflow":
            bins = DEFAULT_BINS
        if isinstance(bins, int) and walltime is None:
            self._logger.log_histogram(key, values, step, bins=min(bins, most))
            return
        numbers = as_tensor(values).cpu().double().numpy().reshape(-1)
        numbers = numbers[np.isfinite(numbers)]
        edges = np.histogram_bin_edges(numbers, bins)
        stride = math.ceil((len(edges) - 1) / most)
        counts, edges = np.histogram(numbers, np.append(edges[:-1:stride], edges[-1]))
        with logged_at(walltime):
            log_counts(self._logger, key, edges.tolist(), counts.tolist(), step, (numbers.sum(), numbers @ numbers))

    @_journaled
    def add_histogram_raw(
        self,
        tag: str,
        min: float,
        max: float,
        num: int,
        sum: float,
        sum_squares: float,
        bucket_limits: Sequence[float],
        bucket_counts: Sequence[float],
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Log a histogram that is already counted. Each limit is its bucket's right edge."""
        if len(bucket_limits) != len(bucket_counts):
            raise ValueError(f"there are {len(bucket_limits)} bucket_limits and {len(bucket_counts)} bucket_counts")
        edges = np.clip([float(edge) for edge in (min, *bucket_limits)], float(min), float(max)).tolist()
        with logged_at(walltime):
            log_counts(self._logger, self._prefix + tag, edges, bucket_counts, _step(global_step), (sum, sum_squares))

    @_journaled
    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        """Log an image: bytes as they are, and any other type from 0 to 1."""
        self._log_image(tag, img_tensor, global_step, walltime, dataformats)

    @_journaled
    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        """Log a batch of images as one, eight in a row."""
        self._log_image(tag, img_tensor, global_step, walltime, dataformats)

    @_journaled
    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        rescale: float = 1,
        dataformats: str = "CHW",
        labels: str | Sequence[str] | None = None,
    ) -> None:
        """Log an image with boxes drawn on it."""
        labels = [labels] if isinstance(labels, str) else labels
        if labels is not None and len(labels) != len(box_tensor):
            labels = None
        draw = importlib.import_module(self._summaries).image_boxes
        drawn = draw(tag, img_tensor, box_tensor, rescale=rescale, dataformats=dataformats, labels=labels)
        picture = PIL.Image.open(io.BytesIO(drawn.value[0].image.encoded_image_string))
        with logged_at(walltime):
            self._logger.log_image(self._prefix + tag, picture, _step(global_step))

    def _log_image(self, tag: str, given: Any, global_step: Any, walltime: float | None, dataformats: str) -> None:
        image = _channels_first(as_tensor(given), dataformats)
        if len(image) == 2:  # Grey and opacity.
            image = image[[0, 0, 0, 1]]
        with logged_at(walltime):
            step = _step(global_step)
            self._logger.log_image(self._prefix + tag, image, step, value_range=_range_of(image), channels="first")

    @_journaled
    def add_video(
        self, tag: str, vid_tensor: Any, global_step: Any = None, fps: float = 4, walltime: float | None = None
    ) -> None:
        """Log N x T x C x H x W as one video. It needs the `video` extra."""
        videos = as_tensor(vid_tensor)
        if videos.ndim != 5:
            raise ValueError(f"vid_tensor must be N x T x C x H x W, not {tuple(videos.shape)}")
        key, frames = self._prefix + tag, tiled_videos(videos)
        with logged_at(walltime):
            self._logger.log_video(
                key, frames, _step(global_step), fps, value_range=_range_of(frames), channels="first"
            )

    @_journaled
    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: Any = None,
        sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:
        """Log samples from -1 to 1."""
        with logged_at(walltime):
            self._logger.log_audio(self._prefix + tag, snd_tensor, _step(global_step), sample_rate)

    def add_text(self, tag: str, text_string: str, global_step: Any = None, walltime: float | None = None) -> None:
        """Log Markdown text. Secrets are masked."""
        recording = self._open_recording()
        if not recording.writes_events:
            super().add_text(tag, Masker().logged(text_string, tag), global_step, walltime)
        with logged_at(walltime):
            self._logger.log_text(self._prefix + tag, text_string, _step(global_step), markdown=True)

    def flush(self) -> None:
        """Put all that was added on disk. It waits for the event files only if no other tracker could hold it up."""
        super().flush()
        session = session_of(self._logger) if self._recording else None
        if session is None:
            return
        if [target.name for target in session.targets] == ["tensorboard"]:
            self._logger.flush()
        else:
            session.sync()

    def close(self) -> None:
        """End the run, unless another writer still has it. As with torch, a later call opens it again."""
        logger = self._leave()
        if logger is not None:
            logger.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        logger = self._leave()
        if logger is not None:
            logger.__exit__(*exception)

    def _leave(self) -> HubLogger | None:
        """Let go of the run, and return its logger if that is now to be closed."""
        recording = self._recording
        if recording is not None:
            recording.writers.discard(self)
        is_last = recording is not None and not recording.writers and not recording.is_wandb_run
        if not is_last:
            self.flush()
        super().close()
        self._recording = None
        return self._logger if is_last else None


def _add_summary(writer: Callable[[], Any], add: Callable[..., None], summary: Any, *args: Any, **kwargs: Any) -> None:
    add(summary, *args, **kwargs)
    for value in summary.value:
        if value.tag == PARAMS_TAG and writer() is not None:
            with suppress(ImportError):  # Only the package `tensorboard` can read them.
                writer().logger.log_params(hparams_in(value))


def _close_if_dropped(writer: Callable[[], object], file_writers: Mapping[str, Any]) -> None:
    """Each of torch's own writers has a thread and a file, which only `close` gives back."""
    if writer() is None:
        for file_writer in file_writers.values():
            file_writer.close()


def _step(global_step: Any) -> int:
    """Torch takes no step for 0, and cuts off a fraction."""
    return 0 if global_step is None else int(global_step)


def _range_of(pixels: Tensor) -> tuple[float, float] | None:
    return None if pixels.dtype == torch.uint8 else (0, 1)


def _channels_first(image: Tensor, dataformats: str) -> Tensor:
    """Return an image, or a batch joined into one, as C x H x W."""
    given = dataformats.upper()
    wanted = "NCHW"[-len(given) :]
    if sorted(given) != sorted(wanted) or image.ndim != len(given) or image.ndim < 2:
        raise ValueError(f"dataformats {dataformats!r} does not describe an image of shape {tuple(image.shape)}")
    image = image.permute([given.index(letter) for letter in wanted])
    if image.ndim == 4:
        columns = min(len(image), IMAGES_IN_A_ROW)
        return tiled(image, math.ceil(len(image) / columns), columns)
    return image if image.ndim == 3 else image[None]
