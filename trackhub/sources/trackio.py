"""The source for Trackio's databases, and for the inbox in which it leaves rows on a network file system."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trackhub.journal.records import Artifact, Audio, Entry, Image, Labels, Params, Scalars, Text, Video
from trackhub.sources.base import Source, SourceRun
from trackhub.sources.files import Database, Databases, file_within, leave_out, small_text, version_of, walk_folders
from trackhub.sources.values import dotted_items, histogram_of, is_number, own_params, seconds_of, table_of

INBOX = "inbox"
_OTHER_KINDS = {
    "system_metric": "system metric readings",
    "alert": "alerts",
    "trace": "traces",
    "run_artifact_link": "artifacts",
}
"""What is counted and left out, by the name of its table less the `s`."""


@dataclass
class _Rows:
    """Where a run's rows are. Older databases know a run by its name alone."""

    home: Path
    project: str
    value: str
    database: Database | None = None
    column: str = "run_id"
    fragments: list[Path] = field(default_factory=list)


class TrackioSource(Source):
    """Trackio's folder, or one project's database in it."""

    def __init__(self) -> None:
        self._databases = Databases(["metrics", "configs"])
        self._names: dict[Path, dict[tuple[str, str], str]] = {}
        """The runs in each file of an inbox, which never changes: their names by project and id."""

    def find(self, location: str) -> Iterator[SourceRun]:
        runs = {run.id: run for run in self._databases.runs_at(location, _runs_in)}
        is_one_project = bool(runs) and os.path.isfile(location)
        for path in _fragments_at(str(Path(location).with_name(INBOX)) if is_one_project else location):
            if path not in self._names:
                self._names[path] = {_run_of(row): row["run"] for row in _rows_of(path) if row}
            for (project, run_id), name in self._names[path].items():
                if is_one_project and project != Path(location).stem:
                    continue
                rows = _Rows(path.parents[2], project, run_id)
                new = SourceRun(f"{project} {run_id}", name, rows.home, version="", details=rows, origin=run_id)
                run = runs.setdefault(new.id, new)
                run.details.fragments.append(path)
        for run in runs.values():
            if run.details and run.details.fragments:
                run.version = f"{run.version} {version_of(run.details.fragments)}"
        return iter(runs.values())

    def read(self, run: SourceRun) -> Iterator[Entry]:
        rows: _Rows = run.details
        waiting = [row for path in rows.fragments for row in _rows_of(path)]
        own = [row for row in waiting if row and _run_of(row) == (rows.project, rows.value)]
        configs = [json.loads(row["config"]) for row in _stored(rows, "configs")]
        configs += [row["config"] for row in own if row.get("config")]
        yield from _settings(configs[-1] if configs else {}, run, rows.project)
        if not run.state:
            run.left_out["damaged rows"] += waiting.count(None)
            for kind, words in _OTHER_KINDS.items():
                run.left_out[words] += sum(row["kind"] == kind for row in own) + len(list(_stored(rows, f"{kind}s")))

        # Trackio's dashboard moves rows from the inbox to the database, and they keep their `log_id`.
        from_inbox, in_database = run.state.setdefault("from_inbox", {}), set()
        for row in _stored(rows, "metrics", "ORDER BY id"):
            in_database.add(row.get("log_id") if own else None)
            if row["id"] > run.state.get("row", -1) and row.get("log_id") not in from_inbox:
                yield from _records_in(row, run)
            run.state["row"] = max(row["id"], run.state.get("row", -1))
        for row in sorted(own, key=lambda row: str(row.get("timestamp"))):
            log_id = row.get("log_id") or f"{row.get('timestamp')} {row.get('step')}"
            if row["kind"] == "metric" and log_id not in from_inbox and log_id not in in_database:
                yield from _records_in(row, run)
                from_inbox[log_id] = True


def _runs_in(database: Database) -> Iterator[SourceRun]:
    column = "run_id" if "run_id" in database.columns("metrics") else "run_name"
    project = database.path.stem if column == "run_id" else database.path.resolve()
    # With MAX, SQLite takes the name from the run's last row.
    for value, name, _ in list(database.rows(f"SELECT {column}, run_name, MAX(id) FROM metrics GROUP BY {column}")):
        rows = _Rows(database.path.parent, database.path.stem, value, database, column)
        origin = value if column == "run_id" and value != name else None
        yield SourceRun(f"{project} {value}", name, rows.home, version=database.version, details=rows, origin=origin)


def _stored(rows: _Rows, table: str, order: str = "") -> Iterator[dict[str, Any]]:
    if rows.database is not None and rows.column in rows.database.columns(table):
        yield from map(dict, rows.database.rows(f"SELECT * FROM {table} WHERE {rows.column} = ? {order}", rows.value))


def is_fragment(path: Path) -> bool:
    """Return whether a file is where Trackio leaves rows for its dashboard."""
    return path.suffix == ".jsonl" and path.stem.isdecimal() and path.parent.parent.name == INBOX


def _fragments_at(location: str) -> Iterator[Path]:
    return (path for folder in walk_folders(location) for path in folder.files if is_fragment(path))


def _rows_of(fragment: Path) -> Iterator[dict[str, Any] | None]:
    """Yield a fragment's rows, and None for each that is damaged. The dashboard may have just taken the file."""
    for line in small_text(fragment).rstrip("\n").split("\n") if fragment.is_file() else ():
        try:
            row = json.loads(line)
            yield row if all(isinstance(row[field], str) for field in ("kind", "project", "run")) else None
        except (ValueError, TypeError, KeyError):
            yield None


def _run_of(row: dict[str, Any]) -> tuple[str, str]:
    """Return a row's project as its database would be named, and its run's id."""
    return "".join(char for char in row["project"] if char.isalnum() or char in "-_"), row.get("run_id") or row["run"]


def _records_in(row: dict[str, Any], run: SourceRun) -> Iterator[Entry]:
    try:
        values = row["metrics"] if isinstance(row["metrics"], dict) else json.loads(row["metrics"])
        time = seconds_of(row["timestamp"]) if row["timestamp"] else 0
        step = run.state.get("step", -1) + 1 if row["step"] is None else int(row["step"])
        yield from _row(values, time, step, run.details.home / "media", run)
        run.state["step"] = step
    except (ValueError, TypeError, AttributeError, KeyError):
        run.left_out["damaged rows"] += 1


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
            except (ValueError, TypeError, KeyError) as error:
                leave_out(run, "media that is missing, damaged or of an unknown kind", error)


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
