"""The page's text, images and histograms: as many steps of each as there is room for."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import PIL.Image

from trackhub.analysis.runs import clipped
from trackhub.journal.records import Histogram, Image, Text
from trackhub.journal.run import Run
from trackhub.support.keys import natural_order

MAX_STEPS = 33
MAX_CHARACTERS = 50_000
MAX_SIDE = 800
MAX_LOSSLESS_PIXELS = 256 * 256
LOSSY_QUALITY = 85
EVEN_EDGE_TOLERANCE = 1e-6  # Of a histogram's range.

# The bytes of the page that each kind may take.
IMAGE_ROOM = 2_000_000
HISTOGRAM_ROOM = 1_000_000
TEXT_ROOM = 500_000

Stepped = TypeVar("Stepped", Text, Histogram, Image)


def describe_media(runs: Sequence[Run]) -> dict[str, list[dict[str, Any]]]:
    """Return the runs' images, histograms and texts in the form that `media.js` shows."""
    return {
        "images": _sample([run.images for run in runs], _describe_image, IMAGE_ROOM),
        "histograms": _sample([run.histograms for run in runs], _describe_histogram, HISTOGRAM_ROOM),
        "texts": _sample([run.texts for run in runs], _describe_text, TEXT_ROOM),
    }


def _sample(
    runs: Sequence[Mapping[str, list[Stepped]]], describe: Callable[[Stepped], dict[str, Any]], room: int
) -> list[dict[str, Any]]:
    """Describe each key of each run, with as many of its records as fit in `room` bytes.

    Every series gets its last step before any gets its first, and then ever finer steps between.
    """
    keys = sorted({key for run in runs for key in run}, key=lambda key: (natural_order(key), key))
    all_series: list[dict[str, Any]] = []
    candidates = []
    for key in keys:
        for run_number, run in enumerate(runs):
            if key not in run:
                continue
            records = run[key]
            items: list[dict[str, Any]] = []
            all_series.append({"key": key, "run": run_number, "logged": len(records), "items": items})
            for turn, index in enumerate(_coarse_to_fine(len(records))):
                candidates.append((turn, records[index], items))

    for _, record, items in sorted(candidates, key=lambda candidate: candidate[0]):
        item = {"step": record.step, **describe(record)}
        room -= len(script_json(item))
        if room < 0:
            break
        items.append(item)
    for series in all_series:
        series["items"].sort(key=lambda item: item["step"])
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
    return {"text": clipped(record.text, MAX_CHARACTERS), "clipped": len(record.text) > MAX_CHARACTERS}


def _describe_histogram(record: Histogram) -> dict[str, Any]:
    """Describe a histogram. Of edges that are evenly spaced, only the outer two are given."""
    low = record.edges[0]
    high = record.edges[-1]
    bins = len(record.counts)
    offsets = (abs(edge - low - (high - low) * index / bins) for index, edge in enumerate(record.edges))
    is_even = all(offset <= (high - low) * EVEN_EDGE_TOLERANCE for offset in offsets)
    return {"edges": [low, high] if is_even else record.edges, "counts": record.counts, "nonFinite": record.non_finite}


def _describe_image(record: Image) -> dict[str, Any]:
    """Describe an image by a data URL of a small copy, or by None if its file is damaged."""
    encoded = io.BytesIO()
    try:
        with PIL.Image.open(record.path, formats=["PNG"]) as picture:
            picture.thumbnail((MAX_SIDE, MAX_SIDE))
            is_small = picture.width * picture.height <= MAX_LOSSLESS_PIXELS
            picture.save(encoded, "WEBP", lossless=is_small, quality=LOSSY_QUALITY)
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError):
        return {"source": None}
    return {"source": f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}"}
