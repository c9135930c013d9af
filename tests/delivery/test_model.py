"""Random logs, faults, crashes and syncs through journal and delivery, against a simple model."""

import math
import random
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.helpers import curve
from trackhub import Backend, RejectedError, read_run
from trackhub.delivery.feed import JournalFeed
from trackhub.delivery.target import Target
from trackhub.journal.encoding import encode
from trackhub.journal.folder import RunFolder
from trackhub.journal.labels import LabelChange, change_labels
from trackhub.journal.reader import end_position
from trackhub.journal.records import (
    Axis,
    End,
    Logged,
    Place,
    Resume,
    Scalars,
    Start,
    Summary,
    SystemMetrics,
    Table,
    Text,
)
from trackhub.journal.writer import JournalWriter
from trackhub.runs.overview_reader import read_overview


class Crash(BaseException):
    pass


class Tracker:
    def __init__(self, rng):
        self.rng, self.healthy = rng, False
        self.tags = []
        self.received, self.uncertain, self.status = [], False, None

    def maybe(self, error, chance):
        if not self.healthy and self.rng.random() < chance:
            raise error


class Flaky(Backend):
    """Buffers until `flush`, rejects negative values, and fails before or after it has stored a batch."""

    batch_points = 4

    def __init__(self):
        self.buffer = []

    def open(self, run):
        self.tracker.maybe(ConnectionError(), 0.2)

    def write_scalars(self, batch):
        self.add([(key, record.step, value) for record in batch for key, value in record.values.items()])

    def take_back(self, first_steps, results):
        self.tracker.maybe(ConnectionError(), 0.2)
        kept = [point for point in self.tracker.received if point[1] < first_steps.get(point[0], math.inf)]
        self.tracker.received = kept

    def take_back_media(self, first_steps):
        self.take_back(first_steps, [])

    def write_text(self, text):
        self.add([(text.key, text.step, float(text.text))])

    def write_summary(self, summary):
        self.add([(key, 0, value) for key, value in summary.values.items()])

    def write_params(self, params):
        self.add([(key, 0, float(value)) for key, value in params.values.items()])

    def write_artifact(self, artifact):
        self.add([(artifact.key, artifact.step, float(Path(artifact.path).read_text()))])

    def write_labels(self, labels):
        self.tracker.maybe(ConnectionError(), 0.2)
        self.tracker.tags = labels.tags

    def add(self, points):
        self.tracker.maybe(PermissionError(), 0.1)
        if any(value < 0 for *_, value in points):
            raise RejectedError("negative")
        self.buffer += points

    def flush(self):
        points, self.buffer = self.buffer, []
        self.tracker.maybe(ConnectionError(), 0.1)
        self.tracker.received += points
        if self.tracker.uncertain:
            self.tracker.maybe(TimeoutError(), 0.1)
            self.tracker.maybe(Crash(), 0.1)

    def close(self, status):
        self.tracker.maybe(ConnectionError(), 0.2)
        self.tracker.status = status


def another_kind(rng, writer, step, value):
    """A record, and the point that the tracker makes of it, natively or by its fallback."""
    kind = rng.choice(["text", "table", "summary", "axis", "system"])
    if kind == "table":
        path = writer.add_blob("table.csv", lambda path: path.write_text(str(value)))
        return Table(1.0, "table", step, path, ["a"], [[value]]), ("table", step, value)
    return {
        "text": (Text(1.0, "text", step, str(value)), ("text", step, value)),
        "summary": (Summary(1.0, {"summary": value}), ("summary", 0, value)),
        "axis": (Axis(1.0, "*", str(value)), ("axis.*", 0, value)),
        "system": (SystemMetrics(1.0, step, {"system": value}), ("system", step, value)),
    }[kind]


def sync(folder, tracker):
    backend = Flaky()
    backend.tracker = tracker
    feed = JournalFeed(folder, folder.read_manifest().id, Target.of(backend))
    assert feed.claim()
    try:
        while True:
            try:
                if not feed.is_open:
                    feed.open()
                run = read_overview(folder)
                list(feed.deliver(end_position(folder), run.status))
                return feed.close(run.status, run.end_time)
            except OSError:
                continue
    except Crash:
        return None
    finally:
        feed.let_go()


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
@pytest.mark.parametrize("seed", [*range(60), 76, 198])
def test_the_end_state_is_the_models(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("trackhub.journal.reader.CHUNK_BYTES", rng.choice([1, 200, 10_000]))
    tracker = Tracker(rng)
    tracker.uncertain = seed % 2
    logged, history, step, tags = [], [], 0, {}  # `history` is the scalars that are not superseded, in order.
    for attempt in range(1, rng.randint(2, 5)):
        writer = JournalWriter(RunFolder("run"), Start(1.0, f"{attempt:032x}"), None, [])
        step, start = max(0, step - rng.randint(0, 6)), Place(attempt, 0)
        to = next((place for place, _, at, _ in history if at > step), start) if rng.random() < 0.5 else start
        writer.append([Resume(1.0, start, to, step)])
        history = [point for point in history if point[0] < to]
        for _ in range(rng.randint(0, 25)):
            step += rng.randint(0, 2)
            keys = ["steps", *rng.sample("abcdef", rng.randint(1, 6))]
            values = {
                key: (len(logged) + index + 1) * (-1 if rng.random() < 0.05 else 1) for index, key in enumerate(keys)
            }
            place = Place(attempt, 2 * len(logged) + 1)
            writer.append([Scalars(1.0, step, values, seq=place.seq)])
            logged += [(key, step, value) for key, value in values.items()]
            history += [(place, key, step, value) for key, value in values.items()]
            record, point = another_kind(rng, writer, step, len(logged) + 0.5)
            writer.append([replace(record, seq=place.seq) if isinstance(record, Logged) else record])
            logged.append(point)
            if rng.random() < 0.1:
                tag, is_added = rng.choice("xyz"), rng.random() < 0.7
                change_labels(writer.folder, LabelChange(**{"add_tags" if is_added else "remove_tags": [tag]}))
                tags[tag] = is_added
            if rng.random() < 0.15:
                sync(writer.folder, tracker)
        status = rng.choice(["finished", "failed", "killed", "torn"])
        if status == "torn":
            writer.unwritten, status = encode([Scalars(1.0, step, {"a": 0.0})])[: rng.randint(0, 40)], "killed"
            writer.append([])
        else:
            writer.append([End(2.0, status)])
        writer.close()
        if rng.random() < 0.5:
            sync(writer.folder, tracker)
    tracker.healthy = True
    sync(writer.folder, tracker)

    run = read_run("run")
    curves = {key: [(at, value) for _, other, at, value in history if other == key] for _, key, _, _ in history}
    found = {key: curve(run, key) for key in run.scalars if key != "system"}
    assert found == {key: sorted(curves[key], key=lambda point: point[0]) for key in curves}
    assert run.tags == tracker.tags and set(run.tags) == {tag for tag, is_added in tags.items() if is_added}
    assert run.status == tracker.status == status
    shown = [point[1:] for point in history]
    shown += [point for point in logged if point[0] in ("system", "axis.*")]
    shown += [("text", text.step, float(text.text)) for text in run.texts.get("text", [])]
    shown += [("table", table.step, table.rows[0][0]) for table in run.tables.get("table", [])]
    shown += [("summary", 0, value) for value in run.summary.values()]
    # The earlier values of a result stay.
    arrived = [point for point in tracker.received if point in shown or point[0] != "summary"]
    if tracker.uncertain:
        arrived = set(arrived)
    else:  # A result that a resume brings back is sent again.
        arrived = [point for point in arrived if point[0] != "summary"] + [*{p for p in arrived if p[0] == "summary"}]
    accepted = [point for point in shown if point[2] >= 0]
    # A point that was passed over is not sent once a later value for its step has arrived, which it would replace.
    latest = {point[:2]: point for point in accepted}
    overtaken = {point for point in accepted if latest[point[:2]] != point} - set(arrived)
    assert sorted(arrived) == sorted(set(accepted) - overtaken)
