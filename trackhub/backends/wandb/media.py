"""Media as the SDK's objects."""

import html
from pathlib import Path
from typing import Any

from trackhub.backends.failures import rejecting
from trackhub.journal.records import Audio, Histogram, Image, Table, Text, Video

Medium = Text | Histogram | Image | Table | Audio | Video
VIDEO_FORMATS = (".gif", ".mp4", ".webm", ".ogg")


def sdk_value(record: Medium) -> Any:
    """Return what stands for a record in a row. `NotImplementedError` asks to have it as an artifact."""
    import PIL.Image
    import wandb

    with rejecting("W&B", PIL.UnidentifiedImageError, PIL.Image.DecompressionBombError):
        match record:
            case Text():
                markup = f"<pre>{html.escape(record.text, quote=False)}</pre>"
                return wandb.Html(markup, inject=False, data_is_not_path=True)
            case Histogram():
                return wandb.Histogram(np_histogram=(record.counts, record.edges))
            case Image():
                return wandb.Image(record.path, caption=record.caption)
            case Table() if len(record.rows) <= wandb.Table.MAX_ROWS:  # The SDK would cut a longer one.
                return wandb.Table(record.columns, record.rows, allow_mixed_types=True)
            case Audio():
                return wandb.Audio(record.path, record.sample_rate)
            case Video() if (suffix := Path(record.path).suffix) in VIDEO_FORMATS:
                return wandb.Video(record.path, format=suffix.removeprefix("."))
    raise NotImplementedError
