"""The rows of a W&B run's history, as records."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trackhub.journal.records import Artifact, Audio, Entry, Image, Scalars, Text, Video
from trackhub.sources.base import SourceRun
from trackhub.sources.files import file_within, leave_out, small_text
from trackhub.sources.values import dotted_items, histogram_of, is_number, preformatted, table_of

_LISTS_OF_MEDIA = ("audio", "videos")


def values_of(items: Iterable[Any]) -> dict[str, Any]:
    """Return the items of a record as nested values. Newer SDKs spread one piece of media over several items."""
    values: dict[str, Any] = {}
    for item in items:
        *sections, name = item.nested_key or [item.key]
        section = values
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = json.loads(item.value_json)
    return values


def records_in(row: dict[str, Any], time: float, step: int, files: Path, run: SourceRun) -> Iterator[Entry]:
    """Yield the numbers of a row, and then its texts and media, which lie below `files`."""
    values = {key: value for key, value in dotted_items(row) if not key.startswith("_") and value is not None}
    numbers = {key: float(value) for key, value in values.items() if is_number(value)}
    if numbers:
        yield Scalars(time, step, numbers)
    for key, value in values.items():
        if key in numbers:
            continue
        try:
            yield from _others(value, key, time, step, files, run)
        except (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError, OSError) as error:
            leave_out(run, "media that is missing or damaged", error)


def _others(value: Any, key: str, time: float, step: int, files: Path, run: SourceRun) -> Iterator[Entry]:
    kind = value["_type"] if isinstance(value, dict) else None
    if isinstance(value, str):
        yield Text(time, key, step, value)
    elif kind is None and value and all(map(is_number, value)):
        yield Scalars(time, step, {f"{key}/{index}": float(number) for index, number in enumerate(value)})
    elif kind is None:
        run.left_out["lists that are not of numbers"] += 1
    elif kind == "histogram":
        yield histogram_of(time, key, step, value.get("bins") or _unpacked(value), value["values"])
    elif kind == "images/separated":
        captions = value.get("captions") or [None] * len(value["filenames"])
        for index, (name, caption) in enumerate(zip(value["filenames"], captions, strict=True)):
            yield Image(time, f"{key}/{index}", step, str(file_within(files, name)), 0, 0, caption)
    elif kind in _LISTS_OF_MEDIA:
        for index, item in enumerate(value[kind]):
            yield from _others(item, f"{key}/{index}", time, step, files, run)
    elif "path" in value:
        yield _from_file(value, file_within(files, value["path"]), key, time, step)
    else:
        run.left_out[f"values of the kind {kind}"] += 1


def _from_file(value: dict[str, Any], path: Path, key: str, time: float, step: int) -> Entry:
    match value["_type"]:
        case "image-file":
            return Image(time, key, step, str(path), 0, 0, value.get("caption"))
        case "audio-file":
            return Audio(time, key, step, str(path), value.get("sample_rate"))
        case "video-file":
            return Video(time, key, step, str(path))
        case "table-file":
            table = json.loads(small_text(path))
            return table_of(time, key, step, table["columns"], table["data"])
        case "html-file":
            text = preformatted(small_text(path))
            if text is not None:
                return Text(time, key, step, text)
    return Artifact(time, key, step, str(path))


def _unpacked(histogram: dict[str, Any]) -> list[float]:
    packed = histogram["packedBins"]
    return [packed["min"] + packed["size"] * index for index in range(len(histogram["values"]) + 1)]
