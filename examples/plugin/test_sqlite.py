import json
import math
import sqlite3
from contextlib import closing

from trackhub_sqlite import SQLiteBackend

from trackhub.testing import BackendContract, Point, Stored


class TestContract(BackendContract):
    lacks = {"histograms", "images", "artifacts", "rewind", "kinds", "labels", "source", "verify"}

    def make_backend(self, folder):
        return SQLiteBackend(folder / "runs.db")

    def read_back(self, folder, run):
        def select(columns, table):
            with closing(sqlite3.connect(folder / "runs.db")) as database:
                return database.execute(f"SELECT {columns} FROM {table} WHERE run = ?", [run.id]).fetchall()

        ((status,),) = select("status", "runs")
        stored = Stored(status=status, texts=[text for (text,) in select("text", "texts")])
        stored.params = {key: json.loads(value) for key, value in select("key, json", "params")}
        for key, step, value, time in select("key, step, value, time", "scalars"):
            stored.scalars.setdefault(key, []).append(Point(step, math.nan if value is None else value, time))
        return stored
