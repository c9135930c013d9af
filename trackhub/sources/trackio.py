"""The source for Trackio's databases."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trackhub.journal.records import Artifact, Audio, Entry, Image, Labels, Params, Scalars, Text, Video
from trackhub.sources.base import Source, SourceRun
from trackhub.sources.files import Database, Databases, file_within
from trackhub.sources.values import dotted_items, histogram_of, is_number, own_params, seconds_of, table_of


class _Rows(NamedTuple):
    """Where a run's rows are. Older databases know a run by its name alone."""

    database: Database
    column: str
    value: str


class TrackioSource(Source):
    """Trackio's folder, or one project's database in it."""

    def __init__(self) -> None:
        self._databases = Databases(["metrics", "configs"])

    def find(self, location: str) -> Iterator[SourceRun]:
        return self._databases.runs_at(location, _runs_in)

    def read(self, run: SourceRun) -> Iterator[Entry]:
        database, column, value = run.details
        config = {}
        for (text,) in database.rows(f"SELECT config FROM configs WHERE {column} = ?", value):
            config = json.loads(text)
        yield from _settings(config, run, project=database.path.stem)
        query = f"SELECT id, timestamp, step, metrics FROM metrics WHERE {column} = ? AND id > ? ORDER BY id"
        for number, timestamp, step, text in database.rows(query, value, run.state.get("row", -1)):
            try:
                yield from _row(json.loads(text), seconds_of(timestamp), step, database.path.parent / "media", run)
            except (ValueError, TypeError, AttributeError):
                run.left_out["damaged rows"] += 1
            run.state["row"] = number


def _runs_in(database: Database) -> Iterator[SourceRun]:
    column = "run_id" if "run_id" in database.columns("metrics") else "run_name"
    project = database.path.stem if column == "run_id" else database.path.resolve()
    # With MAX, SQLite takes the name from the run's last row.
    for value, name, _ in list(database.rows(f"SELECT {column}, run_name, MAX(id) FROM metrics GROUP BY {column}")):
        rows = _Rows(database, column, value)
        yield SourceRun(f"{project} {value}", name, database.path, version=database.version, details=rows)


def _settings(config: dict[str, Any], run: SourceRun, project: str) -> Iterator[Entry]:
    if isinstance(config.get("_Created"), str):
        run.start_time = seconds_of(config["_Created"])
    tags, notes = config.get("trackhub.tags") or [], config.get("trackhub.notes")
    yield Labels(0, run.name, config.get("trackhub.project") or project, config.get("_Group"), tags, notes)
    params = {key: value for key, value in config.items() if not key.startswith("_")}
    is_own = "_Username" not in config  # Trackio's own `init` always stores that.
    yield from own_params(0, params) if is_own else [Params(0, params)]


def _row(row: dict[str, Any], time: float, step: int, media: Path, run: SourceRun) -> Iterator[Entry]:
    marks = {f"not_finite/{key}" for key in row}  # trackhub adds those beside a NaN.
    values = {key: value for key, value in dotted_items(row) if value is not None and key not in marks}
    numbers = {key: float(value) for key, value in values.items() if is_number(value)}
    if numbers:
        yield Scalars(time, step, numbers)
    for key, value in values.items():
        if key not in numbers:
            try:
                yield _media(value, key, time, step, media)
            except (ValueError, TypeError, KeyError):
                run.left_out["media that is missing, damaged or of an unknown kind"] += 1


def _media(value: Any, key: str, time: float, step: int, media: Path) -> Entry:
    if isinstance(value, str):
        return Text(time, key, step, value)
    match value["_type"].removeprefix("trackio."):
        case "histogram":
            return histogram_of(time, key, step, value["bins"], value["values"])
        case "markdown":
            return Text(time, key, step, value["_value"], markdown=True)
        case "table":
            columns = list(dict.fromkeys(name for row in value["_value"] for name in row))
            first = value["_value"][0] if len(value["_value"]) == 1 else {}
            if columns == ["text"] and isinstance(first.get("text"), str):  # How trackhub stores plain text.
                return Text(time, key, step, first["text"])
            return table_of(time, key, step, columns, [map(row.get, columns) for row in value["_value"]])
        case "image":
            return Image(time, key, step, str(file_within(media, value["file_path"])), 0, 0, value.get("caption"))
        case kind:
            record_class: Any = {"audio": Audio, "video": Video}.get(kind, Artifact)
            record: Entry = record_class(time, key, step, str(file_within(media, value["file_path"])))
            return record
