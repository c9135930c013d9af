"""Bringing a source's texts and files into a run folder."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import PIL.Image
from msgspec.structs import replace

from trackhub.capture.limits import MAX_ARTIFACT_BYTES, MAX_IMAGE_PIXELS, MAX_TEXT_LENGTH, storable_text
from trackhub.capture.media.jobs import Stamp
from trackhub.capture.media.tables import table_job
from trackhub.journal.records import Image, Table, Text, Video
from trackhub.sources.base import SourceRun
from trackhub.support.notices import WarnOnce
from trackhub.support.secrets import Masker

IMAGE_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "WEBP")
"""Pillow has others that run a program."""
AddBlob = Callable[[str, Callable[[Path], object]], str]
_warn = WarnOnce()


def stored(record: Any, run: SourceRun, add_blob: AddBlob) -> Any:
    """Return a record with a key as it goes into the journal: masked, and with its file copied.

    Raises `ValueError` if it cannot be taken.
    """
    if isinstance(record, Text):
        return replace(record, text=_masked(record.text, record.key))
    if isinstance(record, Table):
        stamp = Stamp(record.time, record.key, record.step, None, -1)
        table, content = table_job(stamp, record.rows, record.columns, _warn).encode(False)
        return replace(table, path=add_blob("table.csv", lambda path: path.write_bytes(content or b"")))
    if not record._has_blob:
        return record
    source = _checked_path(record.path, run)
    try:
        if isinstance(record, Image):
            return _stored_image(record, source, add_blob)
        return replace(record, path=add_blob(source.name, lambda path: shutil.copyfile(source, path)))
    finally:
        if _is_scratch(source, run):
            source.unlink()


def _stored_image(record: Image, source: Path, add_blob: AddBlob) -> Image | Video:
    try:
        with PIL.Image.open(source, formats=IMAGE_FORMATS) as picture:
            if picture.width * picture.height > MAX_IMAGE_PIXELS:
                raise ValueError("the image is too large")
            picture.load()
            is_film = picture.format == "GIF" and getattr(picture, "is_animated", False)
            converted = None if picture.format == "PNG" or is_film else picture.convert("RGBA")
    except (OSError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise ValueError(f"the image is damaged: {error}") from None
    if is_film:  # TensorBoard keeps a video so.
        return Video(
            record.time, record.key, record.step, add_blob("video.gif", lambda path: shutil.copyfile(source, path))
        )
    path = add_blob("image.png", converted.save if converted else lambda path: shutil.copyfile(source, path))
    caption = None if record.caption is None else _masked(str(record.caption))
    return replace(record, path=path, width=picture.width, height=picture.height, caption=caption)


def _checked_path(named: str, run: SourceRun) -> Path:
    """Return a file that a record names, unless it lies outside the run: a source's files are untrusted."""
    path = Path(os.path.realpath(named))
    home = run.path and (run.path if run.path.is_dir() else run.path.parent)
    places = [*run._elsewhere, *([home] if home else [])]
    is_inside = _is_scratch(path, run) or any(path.is_relative_to(os.path.realpath(place)) for place in places)
    if not is_inside or not path.is_file() or path.stat().st_size > MAX_ARTIFACT_BYTES:
        raise ValueError(f"{named} is missing, too large, or outside the run")
    return path


def _is_scratch(path: Path, run: SourceRun) -> bool:
    return run._scratch is not None and path.is_relative_to(os.path.realpath(run.scratch_folder()))


def _masked(text: str, key: str = "") -> str:
    if len(text) > MAX_TEXT_LENGTH:
        raise ValueError("the text is too long")
    return Masker().logged(storable_text(text), key)
