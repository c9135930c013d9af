import re
import threading
import time

import pytest

from tests.backends.readers import read_tensorboard
from tests.support import curve, identity, log_steps, points, run_script
from trackhub import HubLogger, TrackhubWarning, read_run
from trackhub.capture import recorder
from trackhub.journal.writer import JournalWriter

# A limit on file size makes real writes fail part of the way, as a full disk does, and needs no privileges.
FULL_DISK = """
import resource, trackhub
from trackhub.capture import recorder

def allow(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

def log(steps):
    for step in steps:
        logger.log_metrics({"loss": step}, step)
        if step % 50 == 0:
            logger.flush()

logger = trackhub.TensorboardLogger("tb", run_dir="run")
log(range(1, 51))
allow(5000)
"""
RECOVERY = "log(range(51, 401))\nallow(resource.RLIM_INFINITY)\nlogger.flush()\nlog(range(401, 601))"


def test_a_short_spell_of_full_disk_loses_nothing():
    result = run_script(FULL_DISK + RECOVERY)
    assert result.returncode == 0 and result.stderr.count("cannot be written") == 1, result.stderr
    assert "can be written again" in result.stderr
    assert curve("run", "loss") == points(read_tensorboard("tb"), "loss") == identity(range(1, 601))


def test_a_long_spell_counts_what_it_drops():
    result = run_script(FULL_DISK + "recorder.CAPACITY = 30_000\n" + RECOVERY)
    run = read_run("run")
    assert 0 < run.lost_points == 600 - len(run.scalars["loss"])
    assert f"{run.lost_points} points could not be kept" in result.stderr
    assert (run.status, run.damaged_lines, curve(run, "loss")[-200:]) == ("finished", 0, identity(range(401, 601)))


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
def test_a_disk_that_stays_full_lets_the_script_end():
    result = run_script(FULL_DISK + "log(range(51, 601))\nlogger.close(timeout=1)")
    lost = int(re.search(r"(\d+) points could not be kept", result.stderr)[1])
    assert (result.returncode, lost + len(read_run("run").scalars["loss"])) == (0, 600)


def test_a_stalled_disk_lets_training_go_on(monkeypatch):
    moving, append = threading.Event(), JournalWriter.append
    with HubLogger(run_dir="run") as logger, pytest.warns(TrackhubWarning) as caught:
        monkeypatch.setattr(JournalWriter, "append", lambda *given: moving.wait() and append(*given))
        monkeypatch.setattr(recorder, "CAPACITY", 30_000)
        monkeypatch.setattr(recorder, "STALL_WAIT", 0.2)
        log_steps(logger, range(1000))
        moving.set()
        logger.flush()
        log_steps(logger, [1000])
    run = read_run("run")
    assert [("nothing could be written" in str(item.message)) for item in caught] == [True, False]
    assert 0 < run.lost_points == 1001 - len(run.scalars["loss"]) and curve(run, "loss")[-1] == (1000, 1000)


def test_outrunning_a_working_disk_loses_nothing(monkeypatch):
    monkeypatch.setattr(recorder, "CAPACITY", 30_000)
    monkeypatch.setattr(recorder, "STALL_WAIT", 60)
    with HubLogger(run_dir="run") as logger:
        log_steps(logger, range(5000))
    assert curve("run", "loss") == identity(range(5000))


def test_the_backlog_before_a_working_disk_is_bounded(monkeypatch):
    sizes, append = [], JournalWriter.append
    monkeypatch.setattr(JournalWriter, "append", lambda *given: sizes.append(len(given[1])) or append(*given))
    monkeypatch.setattr(recorder, "BACKLOG", 100)
    monkeypatch.setattr(recorder, "STALL_WAIT", 60)
    with HubLogger(run_dir="run") as logger:
        log_steps(logger, range(5000))
    assert max(sizes) <= 102 and curve("run", "loss") == identity(range(5000))


@pytest.mark.filterwarnings("error::trackhub.TrackhubWarning")
def test_a_stall_may_fill_more_than_the_backlog_without_a_wait_or_a_warning(monkeypatch):
    moving, append = threading.Event(), JournalWriter.append
    with HubLogger(run_dir="run") as logger:
        monkeypatch.setattr(JournalWriter, "append", lambda *given: moving.wait() and append(*given))
        monkeypatch.setattr(recorder, "BACKLOG", 100)
        monkeypatch.setattr(recorder, "STALL_WAIT", 0.01)
        time.sleep(0.02)
        log_steps(logger, range(1000))
        moving.set()
    assert curve("run", "loss") == identity(range(1000))
