"""Caches and incremental reading give exactly what a first reading of the journal gives."""

import dataclasses
import math
import os
import random
import shutil
import warnings
from pathlib import Path

import pytest
from trackhub.journal.tail import Tail

from tests.report.made import make_run
from trackhub import read_run
from trackhub.journal import bookmark
from trackhub.journal.encoding import encode
from trackhub.journal.folder import RunFolder
from trackhub.journal.records import End, Params, Restart, Rewind, Scalars, Start, Summary, SystemMetrics, Text
from trackhub.runs import cache
from trackhub.runs.loading import RunReader
from trackhub.runs.overview import OverviewReader

CACHE = Path("run", cache.FOLDER)
JOURNAL = Path("run/journal/0001.jsonl")


@pytest.fixture(autouse=True)
def caching_small_runs(monkeypatch):
    monkeypatch.setattr(cache, "MIN_JOURNAL_BYTES", 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@pytest.fixture
def decoded(monkeypatch):
    """The sizes of the pieces of journal that are decoded."""
    sizes, decode = [], bookmark.decode
    monkeypatch.setattr(bookmark, "decode", lambda lines: sizes.append(len(lines)) or decode(lines))
    return sizes


def plain(run):
    fields = {field.name: getattr(run, field.name) for field in dataclasses.fields(run)}
    curves = {key: [part.tolist() for part in dataclasses.astuple(series)] for key, series in run.scalars.items()}
    return repr(fields | {"scalars": curves})


def without_a_cache(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cache, "FOLDER", "run.json")  # Nothing can be read or written below a file.
        return plain(read_run("run")), repr(OverviewReader(RunFolder("run")).read())


class Life:
    """Things that happen to a run folder. All but `edit` are what a reader that follows the run must notice."""

    def __init__(self, seed):
        self.random, self.step, self.time = random.Random(seed), 0, 0.0
        make_run("run", status="killed")

    def segments(self):
        return sorted(Path("run/journal").iterdir())

    def append(self, *records, torn=0):
        lines = encode(records)
        with self.segments()[-1].open("ab") as file:
            file.write(lines[: len(lines) - torn])

    def log(self):
        for _ in range(self.random.randint(1, 6)):
            self.step += self.random.choice([1, 1, 1, 1, 1, 2, 0])
            self.time += 1
            keys = self.random.sample(["loss", "acc", "system/cpu"], self.random.randint(1, 2))
            values = {key: self.random.choice([math.nan, math.inf, *range(9)]) for key in keys}
            self.append(Scalars(self.time, self.step, values, at=self.random.choice([None, self.step])))

    def note(self):
        now, step = self.time, self.step
        sample = SystemMetrics(now, int(now), {"system/cpu": now, "system/ram": 1})
        others = [Params(now, {"lr": now, "big": 2**70, "none": None}), Summary(now, {"f1": math.nan}), sample, sample]
        self.append(self.random.choice([*others, Text(now, "t", step, "é"), End(now, "failed"), Restart(now, True)]))

    def resume(self):
        Path(f"run/journal/{len(self.segments()) + 1:04d}.jsonl").touch()
        self.step = self.random.randint(0, self.step)
        self.append(*[Start(self.time), Rewind(self.time, self.step)][: self.random.randint(0, 2)])

    def tear(self):
        self.append(Scalars(self.time, self.step, {"loss": 0.5}), torn=self.random.randint(1, 9))

    def truncate(self):
        segment = self.random.choice(self.segments())
        os.truncate(segment, segment.stat().st_size // 2)

    def edit(self):
        segment = self.random.choice(self.segments())
        before = segment.stat()
        with segment.open("r+b") as file:
            file.write(segment.read_bytes().replace(b'"loss":', b'"lost":', 1))
        os.utime(segment, ns=(before.st_atime_ns, before.st_mtime_ns))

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


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 12, 15])
def test_no_cache_changes_a_result(seed, monkeypatch):
    life = Life(seed)
    events = [*[life.log] * 6, life.note, life.note, life.resume, life.tear, life.truncate, life.edit]
    events += [life.damage_cache, life.bring_back_old_cache]
    folder = RunFolder("run")
    runs, overviews = RunReader(folder), OverviewReader(folder)
    for event in life.random.choices(events, k=30):
        event()
        if event == life.edit:
            runs, overviews = RunReader(folder), OverviewReader(folder)
        expected = without_a_cache(monkeypatch)
        assert (plain(runs.read(lambda key: True)), repr(overviews.read())) == expected
        if life.random.random() < 0.6:
            assert (plain(read_run("run")), repr(OverviewReader(folder).read())) == expected


def test_an_old_file_is_known_by_its_stamp_and_an_edit_is_still_seen(monkeypatch, decoded):
    monkeypatch.setattr(bookmark, "SETTLE_SECONDS", -1)
    make_run("run", {"loss": [1, 2], "other": [3]})
    read_run("run")
    decoded.clear()
    with monkeypatch.context() as patch:
        patch.setattr(bookmark, "_checksum", pytest.fail)
        run = read_run("run", keys="l*")
    assert (list(run.scalars), decoded) == (["loss"], [])
    run.scalars["loss"].values[:] = 0  # Users may change what they are given.

    before = JOURNAL.stat()
    while JOURNAL.stat().st_ctime_ns == before.st_ctime_ns:
        JOURNAL.write_bytes(JOURNAL.read_bytes().replace(b'"loss":2', b'"loss":7'))
        os.utime(JOURNAL, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read_run("run").scalars["loss"].values.tolist() == [1, 7]


def test_following_decodes_only_what_is_new(decoded):
    folder = RunFolder(make_run("run", {"loss": range(1000)}, status="killed"))
    runs, overviews, tail = RunReader(folder), OverviewReader(folder), Tail(folder)
    runs.catch_up()
    overviews.read()
    decoded.clear()
    line = encode([Scalars(1, 1000, {"loss": -1.0})])
    with JOURNAL.open("ab") as file:
        file.write(line)
    tail.read_on()
    assert len(runs.read(lambda key: True).scalars["loss"]) == 1001
    assert overviews.read().curves["loss"].lowest == (-1, 1000)
    assert (tail.values, len(tail.new), decoded) == ({"loss": -1}, 1, [len(line)] * 2)


def test_a_copy_trusts_no_cache_that_came_with_it():
    make_run("run", {"loss": [1, 2]})
    OverviewReader(RunFolder("run")).read()
    store = cache.Cache(RunFolder("run"))
    mark, overview = store.load("overview", list)
    store.save("overview", [mark, overview | {"params": {"forged": True}}])
    assert OverviewReader(RunFolder("run")).read().params == {"forged": True}
    assert OverviewReader(RunFolder(shutil.copytree("run", "copy"))).read().params == {}


def test_nothing_is_written_through_a_link_or_into_another_users_folder(monkeypatch):
    make_run("run", {"loss": [1]})
    Path("elsewhere").mkdir()
    CACHE.symlink_to(Path("elsewhere").resolve())
    assert len(read_run("run").scalars["loss"]) == 1
    assert os.listdir("elsewhere") == []
    CACHE.unlink()
    monkeypatch.setattr(os, "getuid", lambda: -1)
    assert OverviewReader(RunFolder("run")).read().curves["loss"].points == 1
    assert not CACHE.exists()
