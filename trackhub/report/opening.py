"""What a served page opens on demand, and so without a file's limits: one record of media, or a part of a console."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from trackhub.journal.records import Histogram, Image, Table, Text
from trackhub.report.markdown import markdown_html
from trackhub.report.media import MEDIA_TYPES, describe_histogram, describe_image
from trackhub.runs import Run
from trackhub.support.keys import natural_order

PAGE_ROWS = 200

Kind = Literal["images", "histograms", "texts", "tables", "audio", "videos"]


class ItemRequest(NamedTuple):
    """One record, by the `id` that `list_media` gave it. `first` is a table's first row to give."""

    run: int
    kind: Kind
    key: str
    id: int
    first: int = 0


def list_media(runs: Mapping[int, Run]) -> dict[str, list[dict[str, Any]]]:
    """Return the series that `describe_media` would, with every record, but only its step and its id."""
    listed: dict[str, list[dict[str, Any]]] = {kind: [] for kind in get_args(Kind)}
    for kind, series in listed.items():
        for number, run in runs.items():
            for key, records in getattr(run, kind).items():
                items = [{"step": record.step, "id": _id_of(record)} for record in records]
                series.append({"key": key, "run": number, "logged": len(items), "items": items})
        series.sort(key=lambda one: natural_order(one["key"]))
    return listed


def _id_of(record: Any) -> int:
    """Return a number that a record does not share with one that replaces it."""
    if isinstance(record, Histogram):
        return hash((record.step, record.time, *record.edges, *record.counts)) % 2**50
    return hash((record.step, record.time, record.text if isinstance(record, Text) else record.path)) % 2**50


def find_record(run: Run, request: ItemRequest) -> Any:
    """Return the record that is asked for, or None if the run no longer has it."""
    records = getattr(run, request.kind).get(request.key, [])
    return next((record for record in reversed(records) if _id_of(record) == request.id), None)


def describe_record(record: Any, first: int) -> dict[str, Any]:
    """Describe a record whole, or some rows of a table. The page fetches a sound's or a video's file by itself."""
    match record:
        case Text():
            return {"html": markdown_html(record.text)} if record.markdown else {"text": record.text}
        case Histogram():
            return describe_histogram(record)
        case Image():
            return describe_image(record)
        case Table():
            part = part_of(record.rows, first)
            rows = [["" if cell is None else str(cell) for cell in row] for row in part["rows"]]
            return {**part, "rows": rows, "columns": record.columns, "size": [len(record.rows), len(record.columns)]}
    media_type = media_type_of(record)
    name = Path(record.path).name
    return {"type": media_type} if media_type else {"problem": f"{name} is left out: browsers do not play its format."}


def media_type_of(record: Any) -> str | None:
    """Return the type of a record's file, if it has one that a browser can safely show."""
    if isinstance(record, Image):
        return "image/png"
    return MEDIA_TYPES.get(Path(getattr(record, "path", "")).suffix.lower())


def part_of(rows: list[Any], first: int | None) -> dict[str, Any]:
    """Return up to `PAGE_ROWS` rows from `first` on, or the last ones if that is None or past the end."""
    if first is None or not 0 <= first < len(rows):
        first = max(len(rows) - PAGE_ROWS, 0)
    return {"first": first, "total": len(rows), "rows": rows[first : first + PAGE_ROWS]}
