"""A trackhub backend that keeps many runs in one SQLite file."""

import json
import os
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

from trackhub import Backend, Params, RunInfo, Scalars, Text

TABLES = (
    "runs (run PRIMARY KEY, name, status, start_time, end_time)",
    "params (run, key, json, PRIMARY KEY (run, key))",
    "scalars (run, key, step, value, time, PRIMARY KEY (run, key, step))",  # SQLite stores NaN as NULL.
    "texts (run, key, step, text, time, PRIMARY KEY (run, key, step))",
)


class SQLiteBackend(Backend):
    """Keeps scalars, params and text. Each write replaces its rows, so sending a record twice does no harm."""

    address_options = ()
    path_options = ("path",)

    def __init__(self, path: str | os.PathLike[str] = "runs.db") -> None:
        folder = os.path.dirname(self.location["path"])  # `locate` has settled `path`.
        if not os.path.isdir(folder):
            raise ValueError(f"there is no folder {folder} for the database")

    @classmethod
    def locate(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        path = os.path.expanduser(options.get("path", "runs.db"))
        return {"path": os.path.abspath(path)}

    def open(self, run: RunInfo) -> None:
        self.run = run
        for table in TABLES:
            self.execute(f"CREATE TABLE IF NOT EXISTS {table}", [()])
        self.write_status("running")

    def write_scalars(self, batch: Sequence[Scalars]) -> None:
        rows = []
        for record in batch:
            for key, value in record.values.items():
                rows.append((self.run.id, key, record.step, value, record.time))
        self.execute("REPLACE INTO scalars VALUES (?, ?, ?, ?, ?)", rows)

    def write_params(self, params: Params) -> None:
        rows = [(self.run.id, key, json.dumps(value)) for key, value in params.values.items()]
        self.execute("REPLACE INTO params VALUES (?, ?, ?)", rows)

    def write_text(self, text: Text) -> None:
        row = (self.run.id, text.key, text.step, text.text, text.time)
        self.execute("REPLACE INTO texts VALUES (?, ?, ?, ?, ?)", [row])

    def close(self, status: str) -> None:
        self.write_status(status)

    def write_status(self, status: str) -> None:
        row = (self.run.id, self.run.name, status, self.run.start_time, self.run.end_time)
        self.execute("REPLACE INTO runs VALUES (?, ?, ?, ?, ?)", [row])

    def execute(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        """Run one transaction. A locked database or a full disk raises, and trackhub tries again."""
        with closing(sqlite3.connect(self.location["path"])) as database, database:
            for row in rows:
                database.execute(statement, row)
