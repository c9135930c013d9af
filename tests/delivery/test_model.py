"""Random logs, faults, crashes and syncs through journal and delivery, against a simple model."""

import random
from pathlib import Path

import pytest

from tests.helpers import curve
from trackhub import Backend, RejectedError, read_run
from trackhub.delivery.feed import JournalFeed
from trackhub.delivery.target import Target
from trackhub.journal.encoding import encode
from trackhub.journal.labels import LabelChange, change_labels
from trackhub.journal.reader import end_position, read_status
from trackhub.journal.records import Axis, End, Rewind, Scalars, Summary, SystemMetrics, Table, Text
from trackhub.journal.writer import JournalWriter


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
                list(feed.deliver(end_position(folder)))
                return feed.close(*read_status(folder))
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
    for _ in range(rng.randint(1, 4)):
        writer, step, seen = JournalWriter("run", None, []), max(0, step - rng.randint(0, 6)), set()
        has_rewound = rng.random() < 0.5
        if has_rewound:
            writer.append([Rewind(1.0, step, "steps")])
            past = (index for index, (key, at, _) in enumerate(history) if key == "steps" and at > step)
            history = history[: next(past, None)]
        for _ in range(rng.randint(0, 25)):
            step += rng.randint(0, 2)
            keys = ["steps", *rng.sample("abcdef", rng.randint(1, 6))]
            values = {
                key: (len(logged) + index + 1) * (-1 if rng.random() < 0.05 else 1) for index, key in enumerate(keys)
            }
            writer.append([Scalars(1.0, step, values)])
            logged += [(key, step, value) for key, value in values.items()]
            for key, value in values.items():
                if key not in seen and not has_rewound:
                    history = [point for point in history if point[0] != key or point[1] < step]
                history.append((key, step, value))
            seen.update(values)
            record, point = another_kind(rng, writer, step, len(logged) + 0.5)
            writer.append([record])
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
    curves = {key: {at: value for other, at, value in history if other == key} for key, _, _ in history}
    found = {key: curve(run, key) for key in run.scalars if key != "system"}
    assert found == {key: sorted(curves[key].items()) for key in curves}
    assert run.tags == tracker.tags and set(run.tags) == {tag for tag, is_added in tags.items() if is_added}
    assert run.status == tracker.status == status
    arrived = set(tracker.received) if tracker.uncertain else tracker.received
    accepted = [point for point in logged if point[2] >= 0]
    # A point that was passed over is not sent once a later value for its step has arrived, which it would replace.
    latest = {point[:2]: point for point in accepted}
    overtaken = {point for point in accepted if latest[point[:2]] != point} - set(arrived)
    assert sorted(arrived) == sorted(set(accepted) - overtaken)
