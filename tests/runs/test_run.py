import json
import math
import os
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import curve, identity, log_steps
from trackhub import HubLogger, TrackhubWarning, read_run
from trackhub.journal.encoding import encode
from trackhub.journal.folder import RunFolder, find_runs
from trackhub.journal.reader import Position, chunk_of, end_position, points_after, read_chunks
from trackhub.journal.records import Scalars

JOURNAL = Path("run/journal/0001.jsonl")


def record(steps):
    with HubLogger(run_dir="run", provenance=False) as logger:
        log_steps(logger, steps)


def test_a_run_is_running_until_it_is_closed():
    logger = HubLogger(name="first")
    log_steps(logger, [1, 2])
    assert logger.flush()
    live = read_run(logger.run_dir)
    logger.close()
    ended = read_run(logger.run_dir)
    assert logger.run_dir.parent == Path("runs").resolve()
    assert (live.name, live.status, live.end_time, curve(live, "loss")) == ("first", "running", None, identity([1, 2]))
    assert ended.status == "finished" and ended.end_time >= ended.scalars["loss"].times[-1] >= ended.start_times[0]


def test_every_value_at_a_repeated_or_earlier_step_counts():
    with HubLogger(run_dir="run") as logger:
        logger.log_metrics({"loss": 1}, 299)
        logger.log_metrics({"other": 0, "loss": 2}, 299)
        logger.log_metrics({"loss": 3}, 299)
        logger.log_metrics({"loss": 4}, 5)
        for step, text in [(2, "b"), (1, "a"), (2, "c")]:
            logger.log_text("note", text, step)
    assert curve("run", "loss") == [(5, 4), (299, 1), (299, 2), (299, 3)]
    assert [text.text for text in read_run("run").texts["note"]] == ["a", "b", "c"]


def test_one_curve_is_read_without_the_files_of_tables_and_images(monkeypatch):
    with HubLogger(run_dir="run") as logger:
        log_steps(logger, [1])
        logger.log_table("samples", [{"text": "a long answer"}], 1)
        logger.log_image("picture", np.zeros((2, 2)), 1)
    assert b"a long answer" not in JOURNAL.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "blob", pytest.fail)
        run = read_run("run", keys="loss")
    assert curve(run, "loss") == [(1, 1)]
    assert (run.tables["samples"][0].rows, list(run.images)) == ([["a long answer"]], ["picture"])
    assert pickle.loads(pickle.dumps(read_run("run", keys="loss"))).tables == run.tables


def test_a_table_whose_rows_are_damaged_costs_only_itself():
    with HubLogger(run_dir="run") as logger:
        logger.log_table("samples", [{"a": 1}], 1)
        logger.log_table("samples", [{"a": 2}], 2)
    Path(read_run("run").tables["samples"][0].path).with_name("rows.json").write_text("[[1, 2]]")
    with pytest.warns(TrackhubWarning, match="1 damaged"):
        assert [table.rows for table in read_run("run").tables["samples"]] == [[[2]]]


def test_values_that_are_not_finite_are_valid_json_and_come_back():
    with HubLogger(run_dir="run") as logger:
        logger.log_metrics({"null": math.nan, "up": math.inf, "down": -math.inf}, 1)
    for line in JOURNAL.read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    assert str({key: float(item.values[0]) for key, item in read_run("run").scalars.items()}) == str(
        {"null": math.nan, "up": math.inf, "down": -math.inf}
    )


def test_to_pandas():
    record([1, 2])
    assert read_run("run").to_pandas()[["key", "step", "value"]].values.tolist() == [["loss", 1, 1], ["loss", 2, 2]]


def test_a_second_writer_is_refused_and_harms_nothing():
    with HubLogger(run_dir="run") as first:
        with pytest.raises(RuntimeError, match="another logger is writing"):
            HubLogger(run_dir="run")
        log_steps(first, [1])
    assert (curve("run", "loss"), len(read_run("run").start_times)) == ([(1, 1)], 1)


def test_a_newer_format_is_refused_by_name():
    record([1])
    Path("run/run.json").write_text('{"format": 7}')
    for open_it in (read_run, lambda path: HubLogger(run_dir=path)):
        with pytest.raises(ValueError, match="format version 7"):
            open_it("run")


def test_a_folder_that_is_no_run_says_so():
    with pytest.raises(FileNotFoundError, match="not a run folder"):
        read_run(".")


def test_a_damaged_line_and_a_torn_end_cost_themselves_and_an_unknown_kind_nothing():
    record([1, 2, 3, 4])
    start, one, two, three, four, _ = JOURNAL.read_bytes().splitlines(keepends=True)
    JOURNAL.write_bytes(start + one + two[:20] + b"\xff\n" + b'{"kind":"hologram"}\n' + three + four[:30])
    assert read_run_with_damage().status == "killed"
    record([5])
    run = read_run_with_damage()
    assert (curve(run, "loss"), run.damaged_lines) == (identity([1, 3, 5]), 2)


def read_run_with_damage():
    with pytest.warns(TrackhubWarning, match="2 damaged"):
        return read_run("run")


def test_a_line_being_written_is_left_for_later():
    with HubLogger(run_dir="run") as logger:
        logger.flush()
        whole = JOURNAL.stat().st_size
        with JOURNAL.open("ab") as file:
            file.write(b'{"kind":"scal')
        folder = RunFolder("run")
        assert [(chunk.damaged, chunk.end) for chunk in read_chunks(folder, Position())] == [(0, Position(1, whole))]
        assert end_position(folder) == Position(1, whole)


def test_a_long_backlog_is_estimated(monkeypatch):
    record([])
    rows = [Scalars(1, step, {"loss": 0.5}, seq=step) for step in range(10_000, 30_000)]
    JOURNAL.write_bytes(b"".join(encode([row]) for row in rows))
    assert points_after(RunFolder("run"), Position()) == 20_000
    monkeypatch.setattr("trackhub.journal.reader.EXACT_COUNT_CHUNKS", 1)
    assert points_after(RunFolder("run"), Position()) == pytest.approx(20_000, rel=0.02)


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
def test_fuzzed_journals_lose_only_the_lines_that_were_hit():
    with HubLogger(run_dir="run", params={"a": [1]}) as logger:
        for step in range(40):
            logger.log_metrics({f"key{step}": step}, step)
            logger.log_text("note", "text", step)
            if step % 4 == 0:
                logger.log_metrics({f"wide{step}": [0.5] * 40}, step)
            logger.log_params({"ends the line": step})
    lines = JOURNAL.read_bytes().splitlines(keepends=True)
    splices = [b"", b"\0" * 9, b"\n", b"null", b"-", b"1e999", b"9" * 30, b"[" * 5000, b'"', b"\xc3", b'"nan"', b"{}"]
    for seed in range(150):
        rng, damaged = random.Random(seed), list(lines)
        hit = rng.sample(range(len(lines)), rng.randint(1, 8))
        for index in hit:
            line, at = damaged[index][:-1], rng.randrange(len(lines[index]))
            splice = rng.choice([*splices, rng.randbytes(4)])
            damaged[index] = line[:at] + splice + line[at + rng.randint(0, 20) :] + b"\n"
        JOURNAL.write_bytes(b"".join(damaged))
        run = read_run("run")
        spared = [line for index, line in enumerate(lines) if index not in hit]
        for record in chunk_of(spared).records:
            if isinstance(record, Scalars):
                assert all((record.step, value) in curve(run, key) for key, value in record.values.items()), seed
        assert all(series.values.tolist() == [0.5] for key, series in run.scalars.items() if "wide" in key)


@pytest.mark.parametrize("way", ["path", "absolute", "link", "link in folder", "not a blob"])
def test_a_record_cannot_name_a_file_outside_the_blobs(way):
    Path("private").mkdir()
    Path("private/file").write_text("private")
    record([1])
    Path("run/blobs/a/folder").mkdir(parents=True)
    os.symlink(Path("private/file").resolve(), "run/blobs/a/link")
    os.symlink(Path("private").resolve(), "run/blobs/a/folder/link")
    path = {
        "path": "blobs/../../private/file",
        "absolute": str(Path("private/file").resolve()),
        "link": "blobs/a/link",
        "link in folder": "blobs/a/folder",
        "not a blob": "run.json",
    }[way]
    with JOURNAL.open("a") as file:
        print(json.dumps({"kind": "artifact", "time": 1, "key": "x", "step": None, "path": path, "seq": 9}), file=file)
    with pytest.warns(TrackhubWarning, match="1 damaged"):
        assert read_run("run").artifacts == {}


def test_a_journal_cannot_be_a_link_to_elsewhere():
    record([1])
    shutil.move(JOURNAL, "elsewhere")
    os.symlink(Path("elsewhere").resolve(), JOURNAL)
    with pytest.raises(ValueError, match="inside the run folder"):
        read_run("run")


def test_numbered_runs_are_found_in_the_order_of_their_numbers():
    for name in ("10", "2", "1"):
        HubLogger(run_dir=f"sweep/{name}", provenance=False).close()
    assert [folder.path.name for folder in find_runs("sweep")] == ["1", "2", "10"]
