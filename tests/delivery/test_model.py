"""Random logs, faults, crashes and syncs through journal and delivery, against a simple model."""

import random

import pytest

from tests.support import curve
from trackhub import Backend, RejectedError, read_run
from trackhub.delivery.target import Target
from trackhub.delivery.transfer import Transfer
from trackhub.journal.encoding import encode
from trackhub.journal.reader import end_position, read_status
from trackhub.journal.records import End, Scalars, Text
from trackhub.journal.writer import JournalWriter


class Crash(BaseException):
    pass


class Tracker:
    def __init__(self, rng):
        self.rng, self.healthy = rng, False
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


def sync(folder, tracker):
    backend = Flaky()
    backend.tracker = tracker
    transfer = Transfer(folder, folder.read_manifest().id, Target.of(backend))
    assert transfer.claim()
    try:
        while True:
            try:
                if not transfer.is_open:
                    transfer.open()
                list(transfer.deliver(end_position(folder)))
                return transfer.close(*read_status(folder))
            except OSError:
                continue
    except Crash:
        return None
    finally:
        transfer.let_go()


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
@pytest.mark.parametrize("seed", range(60))
def test_the_end_state_is_the_models(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("trackhub.journal.reader.CHUNK_BYTES", rng.choice([1, 200, 10_000]))
    tracker = Tracker(rng)
    tracker.uncertain = seed % 2
    logged, curves, step = [], {}, 0
    for _ in range(rng.randint(1, 4)):
        writer, step, seen = JournalWriter("run", None, []), max(0, step - rng.randint(0, 6)), set()
        for _ in range(rng.randint(0, 25)):
            step += rng.randint(0, 2)
            keys = rng.sample("abcdef", rng.randint(1, 6))
            values = {
                key: (len(logged) + index + 1) * (-1 if rng.random() < 0.05 else 1) for index, key in enumerate(keys)
            }
            writer.append([Scalars(1.0, step, values), Text(1.0, "text", step, f"{len(logged)}.5")])
            logged += [("text", step, len(logged) + 0.5), *((key, step, value) for key, value in values.items())]
            for key, value in values.items():
                if key not in seen:
                    curves[key] = {at: old for at, old in curves.get(key, {}).items() if at < step}
                curves[key][step] = value
            seen.update(values)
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
    assert {key: curve(run, key) for key in run.scalars} == {key: sorted(curves[key].items()) for key in curves}
    assert run.status == tracker.status == status
    arrived = set(tracker.received) if tracker.uncertain else tracker.received
    accepted = [point for point in logged if point[2] >= 0]
    # A point that was passed over is not sent once a later value for its step has arrived, which it would replace.
    latest = {point[:2]: point for point in accepted}
    overtaken = {point for point in accepted if latest[point[:2]] != point} - set(arrived)
    assert sorted(arrived) == sorted(set(accepted) - overtaken)
