"""What the training thread does for each kind of media: check it, copy it, and say how to encode it later."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from msgspec.structs import replace

from trackhub.capture.limits import MAX_TEXT_LENGTH, shortened, storable_text
from trackhub.capture.media.artifacts import Copier
from trackhub.capture.media.writer import Encoded, MediaJob, MediaWriter
from trackhub.capture.recorder import RECORD_BYTES, Deferred, Recorder
from trackhub.journal.records import Image, Text
from trackhub.support.notices import WarnOnce
from trackhub.support.secrets import Masker

LONG_TEXT = 10_000
"""Masking a longer text would hold up the scalars behind it, so it goes to the media thread."""
MAX_CAPTION_LENGTH = 100_000

Record = TypeVar("Record")


class Stamp(NamedTuple):
    """When and under what an item was logged."""

    time: float
    key: str
    step: int
    at: int | None
    seq: int

    def record(self, kind: Callable[..., Record], *fields: Any) -> Record:
        """Return a record with this stamp, whose own fields are `fields`."""
        return kind(self.time, self.key, self.step, *fields, at=self.at, seq=self.seq)


def queue_text(stamp: Stamp, text: str, markdown: bool, recorder: Recorder, media: MediaWriter) -> None:
    """Queue a text, to be masked on another thread."""
    if len(text) > MAX_TEXT_LENGTH:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {MAX_TEXT_LENGTH:,}")

    def record() -> Text:
        return stamp.record(Text, _masked(text, stamp.key), markdown)

    size = RECORD_BYTES + len(text)
    if len(text) <= LONG_TEXT and not media.is_waiting(stamp.key):
        recorder.put(Deferred(lambda: [record()], 1, size))
    elif media.has_room(stamp.key):
        media.put(MediaJob(stamp.key, size, lambda hurry: Encoded(record())))


def image_job(
    stamp: Stamp,
    image: Any,
    channels: Literal["first", "last"] | None,
    caption: str | Sequence[str] | None,
    value_range: tuple[float, float] | None,
    warn: WarnOnce,
) -> MediaJob:
    """Copy an image or a batch."""
    from trackhub.capture.media.images import copy_images, encode_png, grid_columns, make_picture

    copies = copy_images(image, channels)
    text = _caption_text(caption, len(copies), grid_columns(len(copies)))

    def warn_of_image(trouble: str) -> None:
        warn(f"the image {shortened(stamp.key)} {trouble}", ("pixels", stamp.key))

    def encode(hurry: bool) -> Encoded:
        picture = make_picture(copies, value_range, warn_of_image)
        masked = _masked(text) if text else None
        record = stamp.record(Image, "image.png", *picture.size, masked)
        return Encoded(record, encode_png(picture, hurry=hurry))

    return MediaJob(stamp.key, RECORD_BYTES + sum(copy.size for copy in copies), encode)


def file_job(record: Any, source: Path, copier: Copier) -> MediaJob:
    """Copy the user's file or folder into the run folder now, as the blob of `record`. It is synced later."""
    return stored_job(record, copier.copy(source))


def stored_job(record: Any, blob: str) -> MediaJob:
    """Queue `record` for a blob that is in the run folder already."""
    stored = replace(record, path=blob)
    return MediaJob(record.key, RECORD_BYTES, lambda hurry: Encoded(stored))


def _masked(text: str, key: str = "") -> str:
    return Masker().logged(storable_text(text), key)


def _caption_text(caption: Any, count: int, columns: int) -> str | None:
    """Return one text for a picture. Captions of a grid's images are laid out as the grid is."""
    if caption is None or isinstance(caption, str):
        text = caption
    else:
        captions = [str(item) for item in (caption.tolist() if hasattr(caption, "tolist") else caption)]
        if len(captions) != count:
            raise ValueError(f"it has {count} image(s) and {len(captions)} caption(s)")
        text = "\n".join(" | ".join(captions[start : start + columns]) for start in range(0, count, columns))
    if text and len(text) > MAX_CAPTION_LENGTH:
        raise ValueError(f"its caption has {len(text):,} characters, and the limit is {MAX_CAPTION_LENGTH:,}")
    return text
