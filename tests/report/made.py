"""Run folders with exactly the records that a test needs."""

import time

from trackhub.journal.records import End, Params, Scalars
from trackhub.journal.writer import JournalWriter

HOSTILE = "</script><img src=x onerror=alert(1)><a href='http://127.0.0.1:9'><b>%{x}</b></a> $$x$$ ${title} &amp;"


def make_run(path, curves=None, *, params=None, name=None, first=0, status="finished", more=None, seconds=0.0):
    """Each curve's values go to consecutive steps, `seconds` apart. `more(writer)` gives further records."""
    writer = JournalWriter(path, name, [])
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
