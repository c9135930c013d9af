"""The page's text, images and histograms: as many steps of each as there is room for."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import PIL.Image

from trackhub.analysis.runs import clipped
from trackhub.journal.records import Histogram, Image, Text
from trackhub.journal.run import Run, Stepped
from trackhub.support.keys import natural_order

MAX_STEPS = 33
MAX_CHARACTERS = 50_000
MAX_SIDE = 800
MAX_LOSSLESS_PIXELS = 256 * 256
IMAGE_ROOM, HISTOGRAM_ROOM, TEXT_ROOM = 2_000_000, 1_000_000, 500_000


def describe_media(runs: Sequence[Run]) -> dict[str, list[dict[str, Any]]]:
    return {
        "images": _sample([run.images for run in runs], _image, IMAGE_ROOM),
        "histograms": _sample([run.histograms for run in runs], _histogram, HISTOGRAM_ROOM),
        "texts": _sample([run.texts for run in runs], _text, TEXT_ROOM),
    }


def _sample(
    runs: Sequence[Mapping[str, list[Stepped]]], describe: Callable[[Stepped], dict[str, Any]], room: int
) -> list[dict[str, Any]]:
    """Every series gets its last step before any gets its first, and then ever finer steps between."""
    keys = sorted({key for run in runs for key in run}, key=lambda key: (natural_order(key), key))
    series: list[dict[str, Any]] = [
        {"key": key, "run": number, "logged": len(run[key]), "items": []}
        for key in keys
        for number, run in enumerate(runs)
        if key in run
    ]
    turns = sorted(
        (turn, place, index) for place, one in enumerate(series) for turn, index in enumerate(_spread(one["logged"]))
    )
    for _, place, index in turns:
        one = series[place]
        record = runs[one["run"]][one["key"]][index]
        item = {"step": record.step, **describe(record)}
        room -= len(script_json(item))
        if room < 0:
            break
        one["items"].append(item)
    for one in series:
        one["items"].sort(key=lambda item: item["step"])
    return series


def _spread(count: int) -> list[int]:
    places = sorted(range(1, MAX_STEPS - 1), key=lambda place: -(place & -place))
    return list(dict.fromkeys((count - 1) * place // (MAX_STEPS - 1) for place in [MAX_STEPS - 1, 0, *places]))


def script_json(value: object) -> bytes:
    """JSON that cannot end the script element that holds it. Numbers that are not finite become null."""
    return msgspec.json.encode(value).replace(b"<", rb"\u003c")


def _text(record: Text) -> dict[str, Any]:
    return {"text": clipped(record.text, MAX_CHARACTERS), "clipped": len(record.text) > MAX_CHARACTERS}


def _histogram(record: Histogram) -> dict[str, Any]:
    low, high, bins = record.edges[0], record.edges[-1], len(record.counts)
    offsets = (abs(edge - low - (high - low) * index / bins) for index, edge in enumerate(record.edges))
    is_even = all(offset <= (high - low) * 1e-6 for offset in offsets)
    return {"edges": [low, high] if is_even else record.edges, "counts": record.counts, "nonFinite": record.non_finite}


def _image(record: Image) -> dict[str, Any]:
    encoded = io.BytesIO()
    try:
        with PIL.Image.open(record.path, formats=["PNG"]) as picture:
            picture.thumbnail((MAX_SIDE, MAX_SIDE))
            picture.save(encoded, "WEBP", lossless=picture.width * picture.height <= MAX_LOSSLESS_PIXELS, quality=85)
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError):
        return {"source": None}
    return {"source": f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}"}
