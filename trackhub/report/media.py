"""The page's text, images, histograms, tables, audio and video: as many steps of each as there is room for."""

import base64
import io
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec
import PIL.Image

from trackhub.analysis.runs import clipped
from trackhub.journal.records import Audio, Histogram, Image, Table, Text, Video
from trackhub.report.markdown import markdown_html
from trackhub.runs import Run
from trackhub.support.keys import natural_order

MAX_STEPS = 1025
MAX_CHARACTERS = 50_000
MAX_ROWS = 200
MAX_COLUMNS = 50
MAX_CELL_CHARACTERS = 1000
MAX_CAPTION_CHARACTERS = 2000
MAX_MISFITS = 20  # After this many records that do not fit, no smaller one is looked for.
MAX_SIDE = 800
MAX_LOSSLESS_PIXELS = 256 * 256
MAX_LOSSLESS_BYTES = 30_000
LOSSY_QUALITY = 80
REMEMBERED_IMAGES = 512
EVEN_EDGE_TOLERANCE = 1e-6  # Of a histogram's range.

# The bytes of the page that each kind may take.
IMAGE_ROOM = 2_000_000
HISTOGRAM_ROOM = 1_000_000
TEXT_ROOM = 500_000
TABLE_ROOM = 1_000_000
AUDIO_ROOM = 4_000_000
VIDEO_ROOM = 8_000_000
MAX_AUDIO_BYTES = 2_900_000  # A file grows by a third in the page.
MAX_VIDEO_BYTES = 5_900_000

# What browsers play, by suffix. `mimetypes` would answer differently on each machine.
MEDIA_TYPES = {
    ".wav": "audio/wav",
    ".mp3": "audio/mpeg",
    ".flac": "audio/flac",
    ".ogg": "audio/ogg",
    ".opus": "audio/ogg",
    ".m4a": "audio/mp4",
    ".aac": "audio/aac",
    ".mp4": "video/mp4",
    ".m4v": "video/mp4",
    ".mov": "video/mp4",
    ".webm": "video/webm",
    ".ogv": "video/ogg",
    ".gif": "image/gif",
}


def describe_media(runs: Mapping[int, Run]) -> dict[str, list[dict[str, Any]]]:
    """Return the media of runs, by their numbers."""

    return {
        "images": _sample(runs, "images", describe_image, IMAGE_ROOM),
        "histograms": _sample(runs, "histograms", describe_histogram, HISTOGRAM_ROOM),
        "texts": _sample(runs, "texts", _describe_text, TEXT_ROOM),
        "tables": _sample(runs, "tables", _describe_table, TABLE_ROOM),
        "audio": _sample(runs, "audio", partial(_describe_recording, limit=MAX_AUDIO_BYTES), AUDIO_ROOM),
        "videos": _sample(runs, "videos", partial(_describe_recording, limit=MAX_VIDEO_BYTES), VIDEO_ROOM),
    }


def _sample(
    runs: Mapping[int, Run], kind: str, describe: Callable[[Any], dict[str, Any]], room: int
) -> list[dict[str, Any]]:
    """Describe each run's series of one kind, with as many of their records as fit in `room` bytes.

    Every series gets its last step before any gets its first, and then ever finer steps between. At each of these,
    every key gets one run before any gets two.
    """
    owners_by_key = defaultdict(list)
    for number, run in runs.items():
        for key, records in getattr(run, kind).items():
            owners_by_key[key].append((number, records))
    all_series: list[dict[str, Any]] = []
    candidates = []
    for key in sorted(owners_by_key, key=lambda key: (natural_order(key), key)):
        for place, (run_number, records) in enumerate(owners_by_key[key]):
            items: dict[int, dict[str, Any]] = {}
            all_series.append({"key": key, "run": run_number, "logged": len(records), "items": items})
            for turn, index in enumerate(_coarse_to_fine(len(records))):
                candidates.append(((turn, place), index, records[index], items))

    misfits = 0
    for _, index, record, items in sorted(candidates, key=lambda candidate: candidate[0]):
        item = {"step": record.step, **describe(record)}
        size = len(script_json(item))
        if size <= room:
            room -= size
            items[index] = item
        else:
            misfits += 1
        if misfits == MAX_MISFITS:
            break
    for series in all_series:
        series["items"] = [item for _, item in sorted(series["items"].items())]
    return all_series


def _coarse_to_fine(count: int) -> list[int]:
    """Return up to `MAX_STEPS` indices below `count`: the last, the first, the middle, the quarters and so on."""
    last = MAX_STEPS - 1  # A power of two.
    places = [last, 0]
    stride = last
    while stride > 1:
        places += range(stride // 2, last, stride)
        stride //= 2
    indices = ((count - 1) * place // last for place in places)
    return list(dict.fromkeys(indices))


def script_json(value: object) -> bytes:
    """Return JSON that cannot end the script element that holds it. Numbers that are not finite become null."""
    return msgspec.json.encode(value).replace(b"<", rb"\u003c")


def _describe_text(record: Text) -> dict[str, Any]:
    text = clipped(record.text, MAX_CHARACTERS)
    shown = {"html": markdown_html(text)} if record.markdown else {"text": text}
    return {**shown, "clipped": len(record.text) > MAX_CHARACTERS}


def _describe_table(record: Table) -> dict[str, Any]:
    """Describe a table's first rows and columns as text, which keeps every digit of a number."""
    rows = []
    characters = 0
    for row in record.rows[:MAX_ROWS]:
        rows.append(_cell_texts(row))
        characters += sum(map(len, rows[-1]))
        if characters > MAX_CHARACTERS:
            break
    return {"columns": _cell_texts(record.columns), "rows": rows, "size": [len(record.rows), len(record.columns)]}


def _cell_texts(row: Sequence[object]) -> list[str]:
    return ["" if cell is None else clipped(str(cell), MAX_CELL_CHARACTERS) for cell in row[:MAX_COLUMNS]]


def _describe_recording(record: Audio | Video, limit: int) -> dict[str, Any]:
    """Describe a sound or a video by a data URL of its file, or by why it is left out."""
    path = Path(record.path)
    media_type = MEDIA_TYPES.get(path.suffix.lower())
    if media_type is None:
        return {"problem": f"{path.name} is left out: browsers do not play its format."}
    try:
        if path.stat().st_size > limit:
            return {"problem": f"{path.name} is left out: it is over {limit / 1e6:g} MB. The run folder has it."}
        return {"source": _data_url(media_type, path.read_bytes())}
    except OSError as error:
        return {"problem": f"{path.name} cannot be read: {error.strerror}."}


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def describe_histogram(record: Histogram) -> dict[str, Any]:
    """Describe a histogram. Of edges that are evenly spaced, only the outer two are given."""
    low = record.edges[0]
    high = record.edges[-1]
    bins = len(record.counts)
    offsets = (abs(edge - low - (high - low) * index / bins) for index, edge in enumerate(record.edges))
    is_even = all(offset <= (high - low) * EVEN_EDGE_TOLERANCE for offset in offsets)
    return {"edges": [low, high] if is_even else record.edges, "counts": record.counts, "nonFinite": record.non_finite}


def describe_image(record: Image) -> dict[str, Any]:
    """Describe an image by a data URL of a small copy, or by None if its file is damaged."""
    caption = {"caption": clipped(record.caption, MAX_CAPTION_CHARACTERS)} if record.caption else {}
    return {"source": _small_copy(record.path), **caption}


@lru_cache(maxsize=REMEMBERED_IMAGES)  # The server is asked for the same ones again and again, and no blob changes.
def _small_copy(path: str) -> str | None:
    try:
        with PIL.Image.open(path, formats=["PNG"]) as picture:
            picture.thumbnail((MAX_SIDE, MAX_SIDE))
            is_small = picture.width * picture.height <= MAX_LOSSLESS_PIXELS
            is_exact = is_small and Path(path).stat().st_size <= MAX_LOSSLESS_BYTES
            encoded = io.BytesIO()
            picture.save(encoded, "WEBP", lossless=is_exact, quality=LOSSY_QUALITY)
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError):
        return None
    return _data_url("image/webp", encoded.getvalue())
