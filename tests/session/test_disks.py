import os
import re
import shutil
import threading
import time
import warnings
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from tests.backends.readers import read_tensorboard
from tests.helpers import curve, identity, log_steps, points, run_script, start_script
from trackhub import HubLogger, TrackhubWarning, read_run
from trackhub.capture import recorder
from trackhub.journal.encoding import encode
from trackhub.journal.writer import JournalWriter

# A limit on file size makes real writes fail part of the way, as a full disk does, and needs no privileges.
FULL_DISK = """
import os, resource, trackhub
from trackhub.capture import recorder
from trackhub.session import session

def allow(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

def log(steps):
    for step in steps:
        logger.log_metrics({"loss": step}, step)
        if step % 50 == 0:
            logger.flush()

logger = trackhub.TensorboardLogger("tb", run_dir="run")
log(range(1, 51))
allow(os.path.getsize("run/journal/0001.jsonl") + 100)  # In the middle of a line with many points.
"""
RECOVERY = "log(range(51, 401))\nallow(resource.RLIM_INFINITY)\nlogger.flush()\nlog(range(401, 601))"


def test_a_short_spell_of_full_disk_loses_nothing():
    result = run_script(FULL_DISK + RECOVERY)
    assert result.returncode == 0 and result.stderr.count("run cannot be written") == 1, result.stderr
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


def test_close_uses_its_timeout_on_a_full_disk():
    freeing = "import threading\nthreading.Timer(1, allow, [resource.RLIM_INFINITY]).start()\n"
    freeing += "session.LEAST_DISK_TIMEOUT = 0.1\n"
    result = run_script(FULL_DISK + "log(range(51, 601))\n" + freeing + "logger.close()")
    run = read_run("run")
    assert (run.status, curve(run, "loss")) == ("finished", identity(range(1, 601)))
    assert "could not be kept" not in result.stderr


@pytest.fixture
def hung_mount(monkeypatch):
    """Once the event is cleared, whatever looks at a path in the run folder blocks, on any thread."""
    answering, realpath, stat = threading.Event(), os.path.realpath, os.stat

    def hanging(call):
        def wrapper(path, *args, **kwargs):
            if f"{os.sep}run{os.sep}" in f"{path}{os.sep}":
                answering.wait()
            return call(path, *args, **kwargs)

        return wrapper

    answering.set()
    monkeypatch.setattr(os.path, "realpath", hanging(realpath))
    monkeypatch.setattr(os, "stat", hanging(stat))
    yield answering
    answering.set()


LEAST_WAITS = (
    "session.session.LEAST_DISK_TIMEOUT",
    "session.owner.LEAST_OPEN_TIMEOUT",
    "capture.provenance.SHORT_WAIT",
    "delivery.leftovers.COUNT_TIMEOUT",
    "delivery.modes.CURSOR_TIMEOUT",
    "delivery.modes.STATUS_WAIT",
    "journal.lock.RELEASE_WAIT",
)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("delivery", ["thread", "process"])
def test_every_call_returns_on_a_mount_that_hangs(hung_mount, delivery, capsys, monkeypatch):
    Path("file").write_text("content")
    logger = HubLogger({"tensorboard": {"log_dir": "tb"}}, run_dir="run", delivery=delivery)
    logger._session.copier._timeout = 0.2
    for name in LEAST_WAITS:
        monkeypatch.setattr(f"trackhub.{name}", 0.2)
    hung_mount.clear()
    with pytest.warns(TrackhubWarning, match="did not answer"):
        for _ in range(1000):  # Only the first waits.
            logger.log_artifact("file")
    logger.log_image("image", np.zeros((2, 2)), 1)
    assert not logger.flush(0.1)
    logger.close(0.1)
    assert "the run's status and 1,001 points could not be kept" in capsys.readouterr().err
    with pytest.raises(TimeoutError, match="run_dir"):
        HubLogger(run_dir="run", close_timeout=0)


def test_an_interrupted_close_reports_what_is_lost(monkeypatch, capsys):
    def append_when_moving(writer, records):
        writer.unwritten += encode(records)  # As the real one has, by the time that it waits for the disk.
        moving.wait()
        append(writer, [])

    moving, append = threading.Event(), JournalWriter.append
    logger = HubLogger(run_dir="run", provenance=False)
    monkeypatch.setattr(JournalWriter, "append", append_when_moving)
    monkeypatch.setattr(recorder, "wait_until", Mock(side_effect=KeyboardInterrupt))
    log_steps(logger, range(10))
    with pytest.raises(KeyboardInterrupt):
        logger.close()
    moving.set()
    assert re.search("10 points could not be kept.*interrupted", capsys.readouterr().err)


@pytest.mark.parametrize("delivery", ["thread", "process"])
@pytest.mark.parametrize("mishap", ["deleted", "moved", "replaced"])
def test_a_folder_that_vanishes_under_a_live_logger_is_made_again(mishap, delivery):
    with HubLogger(run_dir="run") as logger:
        log_steps(logger, range(10))
    with HubLogger("tensorboard", run_dir="run", delivery=delivery, tags=["kept"]) as logger:
        logger.log_image("image", np.zeros((2, 2)), 1)
        log_steps(logger, range(10, 20))
        assert logger.flush()
        with pytest.warns(TrackhubWarning, match="deleted or moved"):
            if mishap == "replaced":
                HubLogger(run_dir="other").close()
            os.rename("run", "elsewhere")
            if mishap == "replaced":
                os.rename("other", "run")
            if mishap == "deleted":
                shutil.rmtree("elsewhere")
            log_steps(logger, range(20, 30))
            logger.flush()
    with warnings.catch_warnings(action="ignore"):
        run = read_run(logger.run_dir)
    assert (run.status, run.tags, list(run.images)) == ("finished", ["kept"], [] if mishap == "deleted" else ["image"])
    assert curve(run, "loss") == points(read_tensorboard(run.path / "tensorboard"), "loss") == identity(range(30))
    assert mishap != "replaced" or read_run("run").scalars == {}


WITHOUT_FLOCK = """
import errno, fcntl, os, socket, sys
from trackhub.journal import lock, writer

def flock(*_):
    if sys.argv[1] != "local":  # A lock that is local to each machine is always free.
        raise OSError(getattr(errno, sys.argv[1]), "no locks here")

fcntl.flock, socket.gethostname = flock, lambda: sys.argv[2]
lock.RENEW_INTERVAL, lock.TAKEOVER_SECONDS, writer.LOCK_WAIT = 0.05, 2, 0.1
import trackhub
print(trackhub.read_run("run").status if os.path.exists("run") else "new", flush=True)
logger = trackhub.HubLogger(run_dir="run")
logger.log_metrics({"loss": 1})
print(logger.flush(), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(("locks", "node"), [("ENOSYS", "node2"), ("ENOLCK", "node1"), ("local", "node2")])
def test_without_flock_a_run_is_live_to_others_and_resumes_after_a_kill(locks, node):
    with start_script(WITHOUT_FLOCK, locks, "node1") as first:
        try:
            assert [first.stdout.readline(), first.stdout.readline()] == ["new\n", "True\n"]
            second = run_script(WITHOUT_FLOCK, locks, node)
            assert second.stdout == "running\n" and "another logger is writing" in second.stderr
        finally:
            first.kill()
    assert run_script(WITHOUT_FLOCK, locks, node).returncode == 0
    assert (read_run("run").status, curve("run", "loss")) == ("finished", [(0, 1), (1, 1)])
