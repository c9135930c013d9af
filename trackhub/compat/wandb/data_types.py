"""W&B's classes for media. Each copies its data when it is made, and knows how to log itself."""

import io
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import PIL.Image

from trackhub.capture.media.images import OVERSHOOT, copy_images, make_picture
from trackhub.compat.items import log_counts
from trackhub.compat.wandb.real import real_package
from trackhub.loggers.hub import HubLogger
from trackhub.support.notices import WarnOnce
from trackhub.support.paths import user_path

DEFAULT_FPS = 4
BRIGHTEST_BYTE = 255
_warn = WarnOnce()


class Media(ABC):
    """A value that is more than a number."""

    @abstractmethod
    def _log_to(self, logger: HubLogger, key: str, step: int) -> None:
        """Log this under a key."""


class _SharedMedia(Media):
    """Where runs go to W&B, making one gives the real class's object, which libraries and `wandb.plot` insist on."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        package = real_package() if args or kwargs else None
        return getattr(package, cls.__name__)(*args, **kwargs) if package else super().__new__(cls)

    @classmethod
    def _own(cls, *args: Any, **kwargs: Any) -> Self:
        """Make our own object, wherever runs go."""
        media = object.__new__(cls)
        cls.__init__(media, *args, **kwargs)
        return media


def as_ours(value: Any) -> Any:
    """Return the real package's image, histogram or table as ours, also within a list, and any other value as it is."""
    if isinstance(value, list | tuple):
        return [as_ours(item) for item in value] if value and is_real(value[0]) else value
    match type(value).__name__ if is_real(value) else None:
        case "Image" if value.image is not None and not (
            getattr(value, "_boxes", None) or getattr(value, "_masks", None)
        ):
            return Image._own(value.image, caption=getattr(value, "_caption", None))
        case "Histogram":
            return Histogram._own(np_histogram=(value.histogram, value.bins))
        case "Table":
            return Table._own(value.columns, value.data)
    return value


def is_real(value: Any) -> bool:
    """Return whether this is an object of the real package."""
    return type(value).__module__.partition(".")[0] == "wandb"


class Image(_SharedMedia):
    """An array, tensor, PIL image, matplotlib figure or path. Floats span 0 to 1, or else 0 to 255."""

    def __init__(
        self,
        data_or_path: Any,
        mode: str | None = None,
        caption: str | None = None,
        grouping: int | None = None,
        classes: Any = None,
        boxes: Any = None,
        masks: Any = None,
        file_type: str | None = None,
        normalize: bool = True,
    ) -> None:
        if boxes or masks:
            _warn("the boxes and masks of wandb.Image are not supported by trackhub's drop-in: draw them on the image")
        self.image = _picture(data_or_path)
        """The picture, as a PIL image."""
        if mode is not None:
            self.image = self.image.convert(mode)
        self._caption = None if caption is None else str(caption)

    def _log_to(self, logger: HubLogger, key: str, step: int) -> None:
        logger.log_image(key, self.image, step, self._caption)


def log_images(images: Sequence[Image], logger: HubLogger, key: str, step: int) -> None:
    """Log a list of images as one grid."""
    captions = [image._caption or "" for image in images]
    logger.log_image(key, [image.image for image in images], step, captions if any(captions) else None)


def _picture(given: Any) -> PIL.Image.Image:
    if isinstance(given, Image):
        return given.image
    if isinstance(given, str | os.PathLike):
        with PIL.Image.open(user_path(given, "the image")) as opened:
            return _picture(opened)
    copies = copy_images(given, None)
    arrays = [copy.read() for copy in copies]
    brightest = max(array.max() for array in arrays)
    has_bytes_range = 1 + OVERSHOOT < brightest <= BRIGHTEST_BYTE and min(array.min() for array in arrays) >= 0
    value_range = (0, BRIGHTEST_BYTE) if has_bytes_range and arrays[0].dtype != np.uint8 else None
    return make_picture(copies, value_range, _warn_of_pixels)


def _warn_of_pixels(trouble: str) -> None:
    _warn(f"a wandb.Image {trouble.partition(';')[0]}; give it values from 0 to 1, or from 0 to 255", "pixels")


class Histogram(_SharedMedia):
    """The distribution of a sequence, or what `numpy.histogram` has returned."""

    def __init__(self, sequence: Any = None, np_histogram: Any = None, num_bins: int = 64) -> None:
        self._sums: tuple[float, float] | None = None
        if np_histogram is None:
            values = sequence.detach().cpu().double() if hasattr(sequence, "detach") else sequence
            numbers = np.asarray(values, np.float64).reshape(-1)
            np_histogram = np.histogram(numbers, num_bins)
            self._sums = float(numbers.sum()), float(numbers @ numbers)
        counts, edges = np_histogram
        self.histogram = np.asarray(counts).tolist()
        """The count of each bin."""
        self.bins = np.asarray(edges).tolist()
        """The bins' edges, one more than there are counts."""
        if len(self.bins) != len(self.histogram) + 1:
            raise ValueError("np_histogram must be the counts, and one more edge than counts")

    def _log_to(self, logger: HubLogger, key: str, step: int) -> None:
        log_counts(logger, key, self.bins, self.histogram, step, self._sums)


class Table(_SharedMedia):
    """Rows under named columns. A column's images are logged beside the table, as a grid under `key/column`."""

    def __init__(
        self,
        columns: Sequence[Any] | None = None,
        data: Any = None,
        rows: Any = None,
        dataframe: Any = None,
        dtype: Any = None,
        optional: Any = True,
        allow_mixed_types: bool = False,
        log_mode: str | None = "IMMUTABLE",
    ) -> None:
        given: Any = next((source for source in (dataframe, data, rows) if source is not None), [])
        if hasattr(given, "itertuples"):
            columns, given = given.columns, given.itertuples(index=False)
        self.columns = ["Input", "Output", "Expected"] if columns is None else list(columns)
        """The columns' names."""
        self.data: list[list[Any]] = []
        """The rows."""
        for row in given:
            self.add_data(*row)

    def add_data(self, *data: Any) -> None:
        """Add a row."""
        if len(data) != len(self.columns):
            raise ValueError(f"the row has {len(data)} cells, and the columns are {self.columns}")
        self.data.append(list(data))

    def add_row(self, *row: Any) -> None:
        """Add a row. This is W&B's older name for `add_data`."""
        self.add_data(*row)

    def add_column(self, name: Any, data: Any, optional: bool = False) -> None:
        """Add a column."""
        if not self.columns:
            self.data = [[] for _ in data]
        if len(data) != len(self.data):
            raise ValueError(f"the column {name!r} has {len(data)} cells, and there are {len(self.data)} rows")
        self.columns.append(name)
        for row, cell in zip(self.data, data, strict=True):
            row.append(cell)

    def get_column(self, name: Any, convert_to: str | None = None) -> Any:
        """Return a column as a list, or with "numpy" as an array."""
        index = self.columns.index(name)
        cells = [row[index] for row in self.data]
        return np.array(cells) if convert_to == "numpy" else cells

    def get_dataframe(self) -> Any:
        """Return the table as a DataFrame."""
        import pandas

        return pandas.DataFrame(self.data, columns=self.columns)

    def iterrows(self) -> Iterator[tuple[int, list[Any]]]:
        """Yield each row with its number."""
        return enumerate(self.data)

    def _log_to(self, logger: HubLogger, key: str, step: int) -> None:
        rows = [[as_ours(cell) for cell in row] for row in self.data]
        for index, column in enumerate(self.columns):
            with_media = [row for row in rows if isinstance(row[index], Media)]
            if with_media:
                log_several([row[index] for row in with_media], logger, f"{key}/{column}", step)
            for number, row in enumerate(with_media):
                row[index] = f"{key}/{column} [{number}]"
        logger.log_table(key, rows, step, columns=self.columns)


def log_several(items: Sequence[Media], logger: HubLogger, key: str, step: int) -> None:
    """Log a list of media: images as one grid, and others as `key/0`, `key/1` and so on."""
    images = [item for item in items if isinstance(item, Image)]
    if len(images) == len(items):
        log_images(images, logger, key, step)
        return
    for number, item in enumerate(items):
        item._log_to(logger, f"{key}/{number}", step)


class Audio(Media):
    """Samples from -1 to 1, or the path of a sound file."""

    def __init__(self, data_or_path: Any, sample_rate: int | None = None, caption: str | None = None) -> None:
        if isinstance(data_or_path, str | os.PathLike):
            self._sound: Any = user_path(data_or_path, "the audio")
        elif sample_rate is None:
            raise ValueError("wandb.Audio needs sample_rate with samples")
        else:
            self._sound = _copy(data_or_path)
        self._sample_rate = sample_rate
        self._caption = caption

    def _log_to(self, logger: HubLogger, key: str, step: int) -> None:
        rate = {} if self._sample_rate is None else {"sample_rate": self._sample_rate}
        logger.log_audio(key, self._sound, step, **rate)
        _log_caption(self._caption, logger, key, step)


class Video(Media):
    """Bytes as T x C x H x W or N x T x C x H x W, the path of a video file, or a `BytesIO` with one."""

    def __init__(
        self, data_or_path: Any, caption: str | None = None, fps: float | None = None, format: str | None = None
    ) -> None:
        self._caption = caption
        self._fps = fps or DEFAULT_FPS
        if isinstance(data_or_path, io.BytesIO):
            self._folder = tempfile.TemporaryDirectory(prefix="trackhub-video-")
            self._video: Any = Path(self._folder.name, f"video.{Path(format or 'gif').name}")
            self._video.write_bytes(data_or_path.getvalue())
        elif isinstance(data_or_path, str | os.PathLike):
            self._video = user_path(data_or_path, "the video")
        else:
            self._video = _frames(data_or_path)

    def _log_to(self, logger: HubLogger, key: str, step: int) -> None:
        logger.log_video(key, self._video, step, self._fps, value_range=(0, BRIGHTEST_BYTE), channels="first")
        _log_caption(self._caption, logger, key, step)


def _frames(given: Any) -> Any:
    from trackhub.compat.tiles import as_tensor, tiled_videos

    frames = as_tensor(given)
    if frames.ndim not in (4, 5):
        raise ValueError(f"wandb.Video takes T x C x H x W or N x T x C x H x W, not {tuple(frames.shape)}")
    return tiled_videos(frames if frames.ndim == 5 else frames[None])


def _copy(values: Any) -> Any:
    return values.detach().clone() if hasattr(values, "detach") else np.array(values)


def _log_caption(caption: str | None, logger: HubLogger, key: str, step: int) -> None:
    if caption:
        logger.log_text(f"{key}/caption", str(caption), step)
