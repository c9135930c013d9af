"""The stored overview and incremental reading give exactly what a first reading of the journal gives."""

import dataclasses
import math
import os
import random
import shutil
from pathlib import Path

import pytest

from tests.helpers import curve, log_steps
from trackhub import HubLogger, read_run, read_runs
from trackhub.journal import lineage
from trackhub.journal.encoding import encode
from trackhub.journal.folder import CACHE_FOLDER, RunFolder
from trackhub.journal.records import End, Params, Place, Resume, Scalars, Start, Summary, SystemMetrics, Text
from trackhub.journal.rows import Rows
from trackhub.runs import cache
from trackhub.runs.loading import RunReader
from trackhub.runs.overview_reader import OverviewReader, read_overview
from trackhub.support.waiting import wait_until

CACHE = Path("run", CACHE_FOLDER)
JOURNAL = Path("run/journal/0001.jsonl")

pytestmark = pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")


@pytest.fixture
def unpacked(monkeypatch):
    """The number of points in each packed line that is read."""
    counts, unpack = [], Rows.unpacked
    monkeypatch.setattr(Rows, "unpacked", lambda line: counts.append(line.count) or unpack(line))
    return counts


def record(steps, status=None):
    logger = HubLogger(run_dir="run", provenance=False)
    for step in steps:
        logger.log_metrics({"loss": step, **{f"other/{number}": 0.0 for number in range(39)}}, step)
    logger.close(status=status)


def plain(run):
    curves = {key: [series.steps.tolist(), series.values.tolist()] for key, series in run.scalars.items()}
    return repr({field.name: getattr(run, field.name) for field in dataclasses.fields(run)} | {"scalars": curves})


def outlined(overview):
    """What an overview says, whatever the order in which it met the keys."""
    attempts = [(attempt.end, attempt.trains, sorted(attempt.not_finite.items())) for attempt in overview.attempts]
    facts = (overview.status, overview.params, overview.summary, overview.damaged_lines, overview.superseded_keys)
    return repr((sorted(overview.curves.items()), attempts, facts))


def without_a_cache(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cache, "CACHE_FOLDER", "run.json")  # Nothing can be read or written below a file.
        return plain(read_run("run")), outlined(read_overview(RunFolder("run")))


class Life:
    """Things that happen to a run folder."""

    def __init__(self, seed):
        self.random, self.step, self.time = random.Random(seed), 0, 0.0
        self.seq, self.places = lineage.numbers(), [Place(1, 0)]
        record([])

    def segments(self):
        return sorted(Path("run/journal").iterdir())

    def append(self, *records, torn=0):
        lines = encode(records)
        with self.segments()[-1].open("ab") as file:
            file.write(lines[: len(lines) - torn])

    def here(self):
        self.places.append(Place(len(self.segments()), next(self.seq)))
        return self.places[-1]

    def log(self):
        rows = []
        for _ in range(self.random.choice([1, 5, 40])):
            self.step += self.random.choice([1, 1, 1, 1, 1, 2, 0, -3])
            self.time += 1
            keys = self.random.sample(["loss", "acc", "system/cpu"], self.random.randint(1, 2))
            values = {key: self.random.choice([math.nan, math.inf, *range(9)]) for key in keys}
            rows.append(Scalars(self.time, self.step, values, seq=self.here().seq))
        self.append(*rows)

    def note(self):
        now, seq = self.time, self.here().seq
        sample = SystemMetrics(now, int(now), {"system/cpu": now, "system/ram": 1})
        others = [Params(now, {"lr": now, "none": None}), Summary(now, {"f1": now}, seq=seq), sample, sample]
        self.append(self.random.choice([*others, Text(now, "t", self.step, "é", seq=seq), End(now, "failed")]))

    def resume(self):
        Path(f"run/journal/{len(self.segments()) + 1:04d}.jsonl").touch()
        self.step = self.random.randint(0, abs(self.step))
        to = self.random.choice(self.places)
        self.append(*[Start(self.time), Resume(self.time, self.here(), to, self.step)][: self.random.randint(0, 2)])

    def tear(self):
        self.append(Scalars(self.time, self.step, {"loss": 0.5}), torn=self.random.randint(1, 9))

    def truncate(self):
        segment = self.random.choice(self.segments())
        os.truncate(segment, segment.stat().st_size // 2)

    def edit(self):
        segment = self.random.choice(self.segments())
        modified = segment.stat().st_mtime_ns
        segment.write_bytes(segment.read_bytes().replace(b'"loss":', b'"lost":', 1))
        os.utime(segment, ns=(0, modified + 10**6))  # File times are coarse.

    def damage_cache(self):
        for path in CACHE.glob("[co]*"):
            content = bytearray(path.read_bytes())
            if content:
                content[self.random.randrange(len(content))] ^= 1 << self.random.randrange(8)
            path.write_bytes(self.random.choice([content, content, content[:20], path.read_bytes()]))

    def bring_back_old_cache(self):
        if Path("old").exists():
            shutil.copy(self.random.choice(sorted(Path("old").iterdir())), CACHE)
        elif CACHE.exists():
            shutil.copytree(CACHE, "old")


@pytest.mark.parametrize("seed", range(8))
def test_no_cache_changes_a_result(seed, monkeypatch):
    life = Life(seed)
    events = [*[life.log] * 6, life.note, life.note, life.resume, life.resume, life.tear, life.truncate, life.edit]
    events += [life.damage_cache, life.bring_back_old_cache]
    folder = RunFolder("run")
    runs, overviews = RunReader(folder, bool), OverviewReader(folder)
    for event in life.random.choices(events, k=30):
        event()
        if event in (life.edit, life.truncate):  # An old cache could take the file for one that has only grown.
            shutil.rmtree("old", ignore_errors=True)
        expected = without_a_cache(monkeypatch)
        if life.random.random() < 0.6:
            assert (plain(read_run("run")), outlined(read_overview(folder))) == expected
        assert (plain(runs.read()), outlined(overviews.read())) == expected


def test_the_first_look_at_an_ended_run_reads_no_point_also_in_a_copy(unpacked):
    record(range(100))
    shutil.copytree("run", "copy")
    unpacked.clear()
    assert read_runs(["run", "copy"]).to_pandas()["loss:max"].tolist() == [99, 99]
    assert unpacked == []


def test_continuing_a_run_reads_none_of_its_points(unpacked):
    record(range(100), "killed")
    unpacked.clear()
    with HubLogger(run_dir="run") as logger:
        logger.log_metrics({"loss": 0.5})
    assert unpacked == []
    assert curve("run", "loss")[-2:] == [(99, 99), (100, 0.5)]


def test_the_writer_stores_the_overview_while_the_run_is_live(monkeypatch):
    monkeypatch.setattr("trackhub.session.keeper.INTERVAL", 0.01)
    with HubLogger(run_dir="run") as logger:
        log_steps(logger, [1])
        assert wait_until((CACHE / "overview").exists, 60)


def test_following_reads_only_what_is_new(unpacked):
    record(range(100))
    runs, overviews = RunReader(RunFolder("run"), bool), OverviewReader(RunFolder("run"))
    runs.read()
    overviews.read()
    unpacked.clear()
    with JOURNAL.open("ab") as file:
        file.write(encode([Scalars(1, 100 + step, {"loss": -1.0}, seq=1001 + 2 * step) for step in range(50)]))
    assert len(runs.read().scalars["loss"]) == 150
    assert overviews.read().curves["loss"].lowest == (-1, 100)
    assert set(unpacked) == {50}


def test_nothing_is_written_through_a_link_or_into_another_users_folder(monkeypatch):
    record([1])
    shutil.rmtree(CACHE)
    Path("elsewhere").mkdir()
    CACHE.symlink_to(Path("elsewhere").resolve())
    assert len(read_run("run").scalars["loss"]) == 1
    assert os.listdir("elsewhere") == []
    CACHE.unlink()
    monkeypatch.setattr(os, "getuid", lambda: -1)
    assert OverviewReader(RunFolder("run")).read().curves["loss"].points == 1
    assert not CACHE.exists()
