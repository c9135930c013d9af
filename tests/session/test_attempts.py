"""An attempt starts over, resumes or adds. What is checked here is what each does to the run as a whole."""

import errno
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import curve, identity, log_steps, run_script
from trackhub import Engine, HubLogger, read_run, read_runs, setup_logging
from trackhub.journal import moving
from trackhub.support.waiting import wait_until
from trackhub.testing import MemoryBackend

pytestmark = pytest.mark.filterwarnings("error::trackhub.TrackhubWarning")


def train(lr, steps=(1, 2, 3), status=None, **options):
    logger = HubLogger(run_dir="runs/a", params={"lr": lr}, **options)
    logger.log_image("picture", np.full((2, 2), lr), 0)
    for step in steps:
        logger.log_metrics({"loss": lr}, step)
    logger.log_summary({"test": lr})
    logger.close(status=status)


def results(path):
    run = read_run(path)
    return run.params["lr"], set(run.scalars["loss"].values), run.summary["test"], len(run.images["picture"])


@pytest.mark.parametrize("status", ["finished", "killed"])
def test_a_script_that_is_run_again_sets_the_earlier_run_aside_whole(status, capsys):
    train(0.1, status=status, name="first", tags=["old"])
    Path("runs/a/notes.txt").write_text("the user's own")
    capsys.readouterr()
    train(0.5, name="second")
    assert capsys.readouterr().err.splitlines() == [
        "trackhub: training starts over, so runs/a is a new run (lr is 0.5, not 0.1); the earlier one is now runs/a~1"
    ]
    train(0.9)
    assert list(map(results, ["runs/a~1", "runs/a~2", "runs/a"])) == [(lr, {lr}, lr, 1) for lr in (0.1, 0.5, 0.9)]
    labels = [(run.name, run.tags, run.status, len(run.provenance)) for run in read_runs("runs")]
    assert labels == [("a", [], "finished", 1), ("first", ["old"], status, 1), ("second", [], "finished", 1)]
    assert len({run.id for run in read_runs("runs")}) == 3 and Path("runs/a/notes.txt").exists()


def test_a_script_that_now_logs_at_another_interval_starts_over_too():
    train(0.1, range(1, 31))
    train(0.5, [10, 20, 30])
    assert list(map(results, ["runs/a~1", "runs/a"])) == [(lr, {lr}, lr, 1) for lr in (0.1, 0.5)]


@pytest.mark.parametrize(("earlier_steps", "status"), [([0], None), ([0, 1, 2], None), ([0, 1, 2], "killed")])
def test_a_script_that_ends_after_its_first_point_starts_over_too(earlier_steps, status):
    train(0.1, earlier_steps)
    train(0.5, [0], status)
    assert list(map(results, ["runs/a~1", "runs/a"])) == [(lr, {lr}, lr, 1) for lr in (0.1, 0.5)]


@pytest.mark.parametrize(
    ("if_exists", "status", "expected"),
    [("continue", "finished", {0.1, 0.5}), ("continue", "killed", {0.5}), ("append", "killed", {0.1, 0.5})],
)
def test_continue_and_append_never_set_a_run_aside(if_exists, status, expected):
    train(0.1, status=status)
    train(0.5, if_exists=if_exists)
    assert (os.listdir("runs"), results("runs/a")[:2], read_run("runs/a").status) == (
        ["a"],
        (0.5, expected),
        "finished",
    )


def test_a_trainer_that_starts_from_0_starts_over_whatever_it_logs():
    train(0.1)
    trainer = Engine(lambda engine, batch: {"other": 1.0})
    with setup_logging(trainer, run_dir="runs/a"):
        trainer.run([0])
    assert (list(read_run("runs/a").scalars), results("runs/a~1")) == (["training/other"], (0.1, {0.1}, 0.1, 1))


def test_a_checkpoint_from_before_the_first_point_starts_over():
    train(0.1, [10, 20])
    with HubLogger(run_dir="runs/a") as logger:
        logger.rewind(5)
        log_steps(logger, [10])
    assert (curve("runs/a", "loss"), curve("runs/a~1", "loss")) == ([(10, 10)], [(10, 0.1), (20, 0.1)])


def test_another_runs_checkpoint_starts_over_as_a_fork():
    train(0.1)
    with HubLogger(run_dir="other") as other:
        log_steps(other, [1, 2])
        state = other.state_dict()
    with HubLogger(run_dir="runs/a") as logger:
        logger.load_state_dict(state)
        log_steps(logger, [3])
    assert (curve("runs/a", "loss"), results("runs/a~1")) == ([(1, 1), (2, 2), (3, 3)], (0.1, {0.1}, 0.1, 1))


def test_a_baseline_of_many_batches_before_the_checkpoint_is_loaded_costs_no_run():
    state = {}
    for step in (1, 2):
        with HubLogger(run_dir="runs/a") as logger:
            log_steps(logger, range(5), "baseline")
            logger.load_state_dict(state)
            logger.log_metrics({"loss": 1}, step)
            state = logger.state_dict()
    assert os.listdir("runs") == ["a"]
    assert (curve("runs/a", "baseline"), curve("runs/a", "loss")) == (identity(range(5)), [(1, 1), (2, 1)])


def fail_in_training():
    with suppress(MemoryError), HubLogger(run_dir="runs/a", params={"lr": 0.1}, name="first") as logger:
        log_steps(logger, range(5))
        raise MemoryError("out of memory")
    return read_run("runs/a")


def test_an_attempt_that_only_adds_has_no_say_in_the_status_or_the_params(capsys):
    before = fail_in_training()
    with HubLogger(run_dir="runs/a", params={"lr": 1, "shots": 5}) as logger:
        log_steps(logger, [4, 2], "benchmark")
        logger.log_summary({"test": 0.3})
        assert logger.flush() and read_run("runs/a").status == "failed"
    run = read_run("runs/a")
    assert (run.status, run.error, run.end_time) == ("failed", before.error, before.end_time)
    assert (run.params, run.summary, curve(run, "benchmark")) == (
        {"lr": 0.1, "shots": 5},
        {"test": 0.3},
        identity([2, 4]),
    )
    assert (
        "adds to the failed run 'first' in runs/a, and keeps its params (lr is 1, not 0.1 here)"
        in capsys.readouterr().err
    )


def test_a_job_that_crashes_before_it_logs_leaves_the_run_as_it_was():
    before = fail_in_training()
    with suppress(KeyError), HubLogger(run_dir="runs/a", params={"lr": 1, "new": 2}, name="second"):
        raise KeyError("typo")
    run = read_run("runs/a")
    assert (run.name, run.params, run.error, run.end_time) == ("first", {"lr": 0.1}, before.error, before.end_time)


def test_an_attempt_that_carries_a_curve_further_trains():
    fail_in_training()
    with HubLogger(run_dir="runs/a", params={"lr": 1}) as logger:
        log_steps(logger, [5])
        assert logger.flush() and read_run("runs/a").status == "running"
    run = read_run("runs/a")
    assert (run.status, run.error, run.params) == ("finished", None, {"lr": 1})
    assert [record.values for record in run.param_history] == [{"lr": 0.1}, {"lr": 1}]


def test_a_finished_job_that_is_submitted_again_changes_nothing():
    with HubLogger(run_dir="runs/a", params={"lr": 0.1}) as logger:
        log_steps(logger, [1, 2])
        state = logger.state_dict()
        logger.log_summary({"test": 0.9})
    before = read_run("runs/a")
    with HubLogger(run_dir="runs/a", params={"lr": 0.3}) as logger:
        logger.load_state_dict(state)
    run = read_run("runs/a")
    assert (run.params, run.summary, run.end_time) == ({"lr": 0.1}, {"test": 0.9}, before.end_time)


def test_a_tracker_hears_nothing_until_it_is_known_which_run_is_meant(monkeypatch):
    monkeypatch.setattr("trackhub.session.writer.PUBLISH_AFTER", 0.0)
    train(0.1)
    with HubLogger(backend := MemoryBackend(), run_dir="runs/a", params={"lr": 0.5}) as logger:
        log_steps(logger, [1])
        logger.state_dict()
        assert (backend.status, backend.params) == (None, {})
        log_steps(logger, [7], "benchmark")  # An evaluator's score must not wait for a second one.
        assert wait_until(lambda: "benchmark" in backend.scalars, 60)


def test_a_folder_with_no_room_beside_it_keeps_the_earlier_run_inside(monkeypatch):
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path).name == "a")
    train(0.1)
    train(0.5)
    assert list(map(results, ["runs/a/a~1", "runs/a"])) == [(lr, {lr}, lr, 1) for lr in (0.1, 0.5)]
    assert len(read_runs("runs")) == 2


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
@pytest.mark.parametrize("failing", range(1, 9))
def test_a_disk_error_while_a_run_is_moved_loses_nothing(failing, monkeypatch):
    train(0.1)
    calls = iter(range(1, 10**6))

    def move(path, target):
        if not path.name.startswith((".writer.lease", ".run.json", ".place.json")) and next(calls) == failing:
            raise OSError(errno.EIO, "Input/output error")
        os.replace(path, target)

    monkeypatch.setattr(Path, "replace", move)
    monkeypatch.setattr(Path, "rename", move)
    train(0.5)
    assert next(calls) > failing
    assert sorted(results(run.path) for run in read_runs("runs")) == [(lr, {lr}, lr, 1) for lr in (0.1, 0.5)]


@pytest.mark.parametrize("last_moved", ["0001.jsonl", "labels", "run.json"])
def test_after_a_kill_while_a_run_is_moved_the_next_logger_moves_the_rest(last_moved):
    train(0.1, tags=["old"])
    killed = run_script(f"""
        import os, pathlib, trackhub
        replace = pathlib.Path.replace
        def replace_and_die(path, target):
            replace(path, target)
            if path.name == {last_moved!r}:
                os._exit(9)
        pathlib.Path.replace = replace_and_die
        with trackhub.HubLogger(run_dir="runs/a") as logger:
            logger.rewind(0)
    """)
    assert killed.returncode == 9 and Path("runs/a", moving.MOVE_NOTE).exists()
    train(0.5)
    assert list(map(results, ["runs/a~1", "runs/a"])) == [(lr, {lr}, lr, 1) for lr in (0.1, 0.5)]
    assert read_run("runs/a~1").tags == ["old"]
