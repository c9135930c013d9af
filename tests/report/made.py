"""Run folders with exactly the records that a test needs."""

import time
import uuid

from trackhub.journal.folder import RunFolder
from trackhub.journal.lineage import numbers
from trackhub.journal.records import End, Logged, Params, Place, Resume, Scalars, Start
from trackhub.journal.writer import JournalWriter

HOSTILE = "</script><img src=x onerror=alert(1)><a href='http://127.0.0.1:9'><b>%{x}</b></a> $$x$$ ${title} &amp;"


class Writer(JournalWriter):
    """An attempt that trains. It numbers its records, and hides none unless it is given a `Resume`."""

    def __init__(self, path, name=None, targets=()):
        super().__init__(RunFolder(path), Start(time.time(), uuid.uuid4().hex), name, targets)
        self.numbers = numbers()
        self.begin = Place(self.position.segment, 0)
        if self.begin.attempt > 1:
            self.append([Resume(time.time(), self.begin, self.begin, 0)])

    def append(self, records):
        for record in records:
            if isinstance(record, Logged):
                record.seq = next(self.numbers)
        super().append([self.seal_blob(record) if getattr(record, "rows", None) else record for record in records])


def make_run(path, curves=None, *, params=None, name=None, first=0, status="finished", more=None, seconds=0.0):
    """Each curve's values go to consecutive steps, `seconds` apart. `more(writer)` gives further records."""
    writer = Writer(path, name)
    now = time.time()
    rows = {}
    for key, values in (curves or {}).items():
        for index, value in enumerate(values):
            rows.setdefault(index, {})[key] = float(value)
    writer.append([Params(now, params or {})])
    writer.append([Scalars(now + index * seconds, first + index, row) for index, row in rows.items()])
    writer.append(more(writer) if more else [])
    if status != "killed":
        writer.append([End(time.time(), status)])
    writer.close()
    return path
