"""Faults injected into a backend in memory. test_outages.py does the same to a real server."""

import threading
import tracemalloc
import warnings

import pytest

from tests.servers import wait_for
from tests.support import Faulty, identity, log_steps, points
from trackhub import Backend, BaseLogger, TrackhubWarning, read_run
from trackhub.testing import MemoryBackend


def failing(error, *calls):
    def fault(call, argument):
        if call in calls:
            raise error

    return fault


def test_a_hung_tracker_holds_up_neither_training_nor_another():
    answering = threading.Event()
    hung, healthy = Faulty(lambda call, _: call == "write" and answering.wait()), MemoryBackend()
    with BaseLogger(hung, healthy) as logger:
        log_steps(logger, range(5000))
        wait_for(lambda: len(points(healthy, "loss")) == 5000)
        assert hung.scalars == {}
        answering.set()
    assert points(hung, "loss") == identity(range(5000)) and hung.batches < 20


def test_an_open_that_takes_long_is_left_behind():
    answering = threading.Event()
    slow = Faulty(lambda call, _: answering.wait())
    slow.open_wait = 0.05
    with pytest.warns(TrackhubWarning, match="has not answered"), BaseLogger(slow) as logger:
        log_steps(logger, [1])
        answering.set()
    assert points(slow, "loss") == [(1, 1)]


def test_a_wrong_setting_raises_at_the_call_and_frees_the_folder():
    healthy = MemoryBackend()
    with warnings.catch_warnings(record=True) as caught, pytest.raises(ValueError, match="no such project"):
        BaseLogger(healthy, Faulty(failing(ValueError("no such project"), "open")), run_dir="run")
    assert (read_run("run").status, healthy.status, caught) == ("failed", "failed", [])
    BaseLogger(run_dir="run").close()


def test_a_rejected_value_costs_only_itself(capsys):
    def fault(call, batch):
        if call == "write" and any(record.values.get("picky") == 77 for record in batch):
            raise ValueError("77 is unlucky")

    backend = Faulty(fault)
    with pytest.warns(TrackhubWarning, match="'picky'.*unlucky"), BaseLogger(backend) as logger:
        for step in range(200):
            logger.log_metrics({"loss": step, "picky": step, "other": step}, step)
    assert points(backend, "loss") == points(backend, "other") == identity(range(200))
    assert points(backend, "picky") == identity(step for step in range(200) if step != 77)
    assert "skipped 1 rejected" in capsys.readouterr().err


def test_a_kind_that_the_backend_lacks_warns_once():
    class ScalarsOnly(Backend):
        def write_scalars(self, batch):
            received.extend(record.step for record in batch)

    received = []
    with pytest.warns(TrackhubWarning, match="takes no text") as caught, BaseLogger(ScalarsOnly()) as logger:
        for step in (1, 2):
            logger.log_text("note", "text", step)
            log_steps(logger, [step])
    assert (received, len(caught)) == ([1, 2], 1)


def test_a_flapping_tracker_warns_once_and_gets_each_point_once():
    calls = iter(range(10**6))

    def fault(call, argument):
        if next(calls) % 2:
            raise ConnectionError("flap")

    backend = Faulty(fault)
    with pytest.warns(TrackhubWarning) as caught, BaseLogger(backend) as logger:
        for step in range(5):
            log_steps(logger, [step])
            wait_for(logger.flush)
    assert (points(backend, "loss"), backend.status, len(caught)) == (identity(range(5)), "finished", 2)


def test_what_only_close_confirms_is_sent_again_when_close_fails():
    class Buffering(Faulty):
        settle_time = 60.0

    failures = [TimeoutError("upload")]
    backend = Buffering(lambda call, _: call == "close" and failures and failing(failures.pop(), call)(call, None))
    with pytest.warns(TrackhubWarning), BaseLogger(backend) as logger:
        log_steps(logger, [1, 2])
    assert (points(backend, "loss"), backend.status) == (identity([1, 2, 1, 2]), "finished")


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
def test_an_outage_keeps_its_backlog_on_disk_and_not_in_memory():
    logger = BaseLogger(Faulty(failing(ConnectionError(), "write")))
    held = []
    tracemalloc.start()
    for start in range(0, 60_000, 20_000):
        log_steps(logger, range(start, start + 20_000))
        logger.flush()
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    logger.close(timeout=0)
    assert held[2] - held[1] < 20_000 * 20  # A record in memory takes over 200 bytes.
