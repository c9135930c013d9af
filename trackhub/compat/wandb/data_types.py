"""W&B's classes for media. Each copies its data when it is made, and knows how to log itself."""

import io
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import PIL.Image

from trackhub.compat.items import log_counts
from trackhub.compat.wandb.files import Files, files_of, log_files, overlays_of
from trackhub.compat.wandb.inputs import finite_numbers, picture_of, range_of
from trackhub.compat.wandb.real import real_package
from trackhub.loggers.hub import HubLogger
from trackhub.support.paths import user_path

DEFAULT_FPS = 4


class Media(ABC):
    """A value that is more than a number."""

    @abstractmethod
    def _log_to(self, logger: HubLogger, key: str, step: int) -> None:
        """Log this under a key."""


class _SharedMedia(Media):
    """Where runs go to W&B, making one gives the real class's object, which libraries and `wandb.plot` insist on."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        package = real_package() if args or kwargs else None
        if package is not None:
            with suppress(Exception):  # Ours will say what is wrong.
                return getattr(package, cls.__name__)(*args, **kwargs)
        return super().__new__(cls)

    @classmethod
    def _own(cls, *args: Any, **kwargs: Any) -> Self:
        """Make our own object, wherever runs go."""
        media = object.__new__(cls)
        cls.__init__(media, *args, **kwargs)
        return media


def as_ours(value: Any) -> Any:
    """Return the real package's media, or a Plotly figure, as ours, also within a list; any other value as it is."""
    if isinstance(value, list | tuple):
        return [as_ours(item) for item in value] if value and is_real(value[0]) else value
    if not is_real(value):
        return File(files_of(value)) if hasattr(type(value), "to_plotly_json") else value
    path, caption = getattr(value, "_path", None), getattr(value, "_caption", None)
    match type(value).__name__:
        case "Image" if value.image is not None:
            layers = {"boxes": value._boxes, "masks": value._masks, "classes": value._classes}
            return Image._own(value.image, caption=caption, **layers)
        case "Histogram":
            return Histogram._own(np_histogram=(value.histogram, value.bins))
        case "Table":
            return Table._own(value.columns, value.data)
        case "CustomChart":
            return Chart(as_ours(value.table))
        case "Html":
            return Html(value.html)
        case "Audio" if path:
            return Audio(path, caption=caption)
        case "Video" if path:
            return Video(path, caption)
    return File(files_of(path)) if path else value


def is_real(value: Any) -> bool:
    """Return whether this is an object of the real package."""
    return type(value).__module__.partition(".")[0] == "wandb"


class File(Media):
    """A value that is kept as an artifact."""

    def __init__(self, files: Files) -> None:
        self._files = files

    def _log_to(self, logger: HubLogger, key: str, step: int) -> None:
        log_files(self._files, logger, key, step)


class Html(Media):
    """A page, which is kept as its markup."""

    def __init__(self, given: Any) -> None:
        is_file = not isinstance(given, str) or (given.endswith(".html") and os.path.isfile(given))
        self.html = b"".join(files_of(given).values()).decode() if is_file else given

    def _log_to(self, logger: HubLogger, key: str, step: int) -> None:
        logger.log_text(key, self.html, step)


class Chart(Media):
    """What `wandb.plot` makes. Its table is kept, under W&B's name for that."""

    def __init__(self, table: "Table") -> None:
        self.table = table

    def _log_to(self, logger: HubLogger, key: str, step: int) -> None:
        self.table._log_to(logger, f"{key}_table", step)


class _Unusable(Media):
    """What a class turns into if its data is bad. Logging it says why, with the key, and training goes on."""

    _reason: str

    @classmethod
    @contextmanager
    def after_error(cls, media: Any) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            media.__class__, media._reason = cls, str(error)

    def _log_to(self, logger: HubLogger, key: str, step: int) -> None:
        raise ValueError(self._reason)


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
        self._caption = None if caption is None else str(caption)
        with _Unusable.after_error(self):
            picture = _picture(data_or_path)
            self.image = picture if mode is None else picture.convert(mode)
            """The picture, as a PIL image."""
            self._layers = overlays_of(boxes, masks, classes)

    def _log_to(self, logger: HubLogger, key: str, step: int) -> None:
        logger.log_image(key, self.image, step, self._caption)
        self._log_layers(logger, key, step)

    def _log_layers(self, logger: HubLogger, key: str, step: int) -> None:
        if self._layers:
            log_files(self._layers, logger, f"{key}/layers", step)


def log_images(images: Sequence[Image], logger: HubLogger, key: str, step: int) -> None:
    """Log a list of images as one grid."""
    captions = [image._caption or "" for image in images]
    logger.log_image(key, [image.image for image in images], step, captions if any(captions) else None)
    for number, image in enumerate(images):
        image._log_layers(logger, f"{key}/{number}", step)


def _picture(given: Any) -> PIL.Image.Image:
    if isinstance(given, str | os.PathLike):
        with PIL.Image.open(user_path(given, "the image")) as opened:
            return picture_of(opened)
    return picture_of(given.image if isinstance(given, Image) or is_real(given) else given)


class Histogram(_SharedMedia):
    """The distribution of a sequence's finite values, or what `numpy.histogram` has returned."""

    def __init__(self, sequence: Any = None, np_histogram: Any = None, num_bins: int = 64) -> None:
        self._sums: tuple[float, float] | None = None
        if np_histogram is None:
            np_histogram = [], [0]
            with _Unusable.after_error(self):
                numbers = finite_numbers(sequence)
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
        beside = {}
        for index, column in enumerate(self.columns):
            media: list[Media] = []
            for row in rows:
                items = row[index] if isinstance(row[index], list) else [row[index]]
                if items and all(isinstance(item, Media) for item in items):
                    row[index] = f"{key}/{column} {list(range(len(media), len(media) + len(items)))}"
                    media += items
            if media:
                beside[f"{key}/{column}"] = media
        logger.log_table(key, rows, step, columns=self.columns)
        for name, media in beside.items():
            log_several(media, logger, name, step)


def log_several(items: Sequence[Media], logger: HubLogger, key: str, step: int) -> None:
    """Log a list of media: images as one grid, and others as `key/0`, `key/1` and so on."""
    images = [item for item in items if isinstance(item, Image)]
    if len(images) == len(items):
        log_images(images, logger, key, step)
        return
    for number, item in sorted(enumerate(items), key=lambda pair: isinstance(pair[1], _Unusable)):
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
    """Frames as T x C x H x W or N x T x C x H x W, the path of a video file, or a `BytesIO` with one."""

    def __init__(
        self,
        data_or_path: Any,
        caption: str | None = None,
        fps: float | None = None,
        format: str | None = None,
        audio: Any = None,
    ) -> None:
        self._caption, self._fps, self._audio = caption, fps or DEFAULT_FPS, audio
        self._range: tuple[float, float] | None = None
        if isinstance(data_or_path, io.BytesIO):
            self._folder = tempfile.TemporaryDirectory(prefix="trackhub-video-")
            self._video: Any = Path(self._folder.name, f"video.{Path(format or 'gif').name}")
            self._video.write_bytes(data_or_path.getvalue())
        elif isinstance(data_or_path, str | os.PathLike):
            self._video = user_path(data_or_path, "the video")
        else:
            with _Unusable.after_error(self):
                self._take_frames(data_or_path)

    def _take_frames(self, given: Any) -> None:
        from trackhub.compat.tiles import as_tensor, tiled_videos

        frames = as_tensor(given)
        if frames.ndim not in (4, 5):
            raise ValueError(f"wandb.Video takes T x C x H x W or N x T x C x H x W, not {tuple(frames.shape)}")
        self._video = tiled_videos(frames if frames.ndim == 5 else frames[None])
        if frames.element_size() > 1:
            self._range = range_of(float(frames.min()), float(frames.max()), is_integer=not frames.is_floating_point())

    def _log_to(self, logger: HubLogger, key: str, step: int) -> None:
        logger.log_video(key, self._video, step, self._fps, value_range=self._range, channels="first")
        _log_caption(self._caption, logger, key, step)
        if self._audio is not None:
            as_ours(self._audio)._log_to(logger, f"{key}/audio", step)


def _copy(values: Any) -> Any:
    return values.detach().clone() if hasattr(values, "detach") else np.array(values)


def _log_caption(caption: str | None, logger: HubLogger, key: str, step: int) -> None:
    if caption:
        logger.log_text(f"{key}/caption", str(caption), step)
