"""Faults injected into a backend in memory. test_outages.py does the same to a real server."""

import json
import math
import threading
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import Faulty, identity, log_steps, points
from tests.servers import wait_for
from trackhub import Backend, BaseLogger, RejectedError, TrackhubWarning, read_run
from trackhub.backends.errors import UnavailableError
from trackhub.cli.main import main
from trackhub.delivery.call_queue import FAILURES_PER_ROUND
from trackhub.delivery.cursor import CursorStore
from trackhub.delivery.sync import ExitCode, Sync
from trackhub.delivery.target import Target
from trackhub.journal.folder import RunFolder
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


def test_a_wrong_setting_that_is_named_late_raises_at_the_end_with_all_recorded():
    answering = threading.Event()
    slow = Faulty(lambda call, _: answering.wait() and failing(ValueError("no such project"), "open")(call, None))
    slow.open_wait = 0.05
    with (
        pytest.warns(TrackhubWarning),
        pytest.raises(ValueError, match="no such project"),
        BaseLogger(slow, run_dir="run") as logger,
    ):
        log_steps(logger, [1])
        answering.set()
    assert (read_run("run").status, len(read_run("run").scalars["loss"])) == ("finished", 1)


class Uploading(MemoryBackend):
    """Reads a file byte by byte, for as long as the server takes any."""

    def __init__(self, pause, hangs=None):
        super().__init__()
        self.pause, self.hangs = pause, hangs

    def write_artifact(self, artifact):
        with open(artifact.path, "rb", buffering=0) as file:
            while file.read(1):
                time.sleep(self.pause)
                if self.hangs:
                    self.hangs.wait()
        super().write_artifact(artifact)


def test_close_sees_a_moving_upload_through_and_gives_up_on_one_that_hangs(capsys):
    Path("model.pt").write_bytes(bytes(250))
    moving, stuck = Uploading(0.02), Uploading(0, threading.Event())
    for backend, timeout in ((moving, 3), (stuck, 0.5)):
        with BaseLogger(backend, close_timeout=timeout) as logger:
            logger.log_artifact("model.pt")
    assert (len(moving.artifacts), moving.status, stuck.artifacts) == (1, "finished", [])
    assert capsys.readouterr().err.count("To deliver it") == 1
    stuck.hangs.set()


def test_flush_is_false_until_a_tracker_that_confirms_late_has():
    backend = type("Late", (MemoryBackend,), {"settle_time": 0.01})()
    with BaseLogger(backend) as logger:
        log_steps(logger, [1])
        assert not logger.flush() and points(backend, "loss") == [(1, 1)]
    assert logger.flush()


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


@pytest.fixture
def quick_retries(monkeypatch):
    for name in ("FIRST_RETRY", "LONGEST_RETRY", "LONGEST_RETRY_AT_THE_END"):
        monkeypatch.setattr(f"trackhub.delivery.worker.{name}", 0.001)


def sync(backend, **options):
    return Sync(RunFolder("run"), [Target.of(backend)], **options).finish(30)


def test_what_was_skipped_is_never_reported_as_delivered(capsys):
    backend = Faulty(failing(RejectedError("no"), "write"))
    with pytest.warns(TrackhubWarning), BaseLogger(backend, run_dir="run") as logger:
        log_steps(logger, [1])
        assert not logger.flush()
    assert (logger.flush(), sync(Faulty()), main(["ls", "run"])) == (False, ExitCode.SKIPPED, 0)
    assert "Faulty: 1 rejected" in capsys.readouterr().out


@pytest.mark.parametrize("error", [TypeError("unknown keyword"), ValueError("unpack"), AttributeError("renamed")])
@pytest.mark.parametrize("steps", [1, 3000])
def test_a_bug_in_an_adapter_is_reported_as_one_and_skips_nothing(error, steps, quick_retries, capsys):
    with pytest.warns(TrackhubWarning, match="bug in"), BaseLogger(broken := Faulty(), run_dir="run") as logger:
        broken.fault = failing(error, "write")
        log_steps(logger, range(steps))
        assert not logger.flush()
    assert "a bug in its adapter" in capsys.readouterr().err
    mended = Faulty()
    assert (sync(mended), points(mended, "loss")) == (ExitCode.ARRIVED, identity(range(steps)))


def picky(error, steps):
    def fault(call, batch):
        if call == "write" and any(record.values.get("picky") in steps for record in batch):
            raise error

    return Faulty(fault)


def record(keys, steps):
    with BaseLogger(run_dir="run", provenance=False) as logger:
        for step in steps:
            logger.log_metrics(dict.fromkeys(keys, step), step)


def cursor():
    (found,) = CursorStore(RunFolder("run"), read_run("run").id).read_all().values()
    return found


@pytest.mark.parametrize("error", [OSError("500"), ConnectionResetError(), TimeoutError(), ValueError()])
def test_points_that_fail_alone_while_others_pass_are_skipped_and_sent_by_a_restart(error, quick_retries, capsys):
    record(["picky"], range(200))
    backend = picky(error, range(50, 120))
    with pytest.warns(TrackhubWarning):
        assert sync(backend) is ExitCode.SKIPPED
    assert (points(backend, "picky"), backend.status) == (identity([*range(50), *range(120, 200)]), "finished")
    assert "skipped 70 rejected" in capsys.readouterr().err
    mended = Faulty()
    assert (sync(mended, restart=True), points(mended, "picky")) == (ExitCode.ARRIVED, identity(range(200)))


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
def test_a_key_that_always_fails_holds_back_neither_other_keys_nor_the_cursor(quick_retries, monkeypatch):
    monkeypatch.setattr("trackhub.journal.reader.CHUNK_BYTES", 500)
    with BaseLogger(run_dir="run", provenance=False) as logger:
        for step in range(1500):
            logger.log_metrics({"loss": step, "picky": step}, step)
            if step % 100 == 0:  # A cursor stops only between lines, and what is written together shares one.
                logger.flush()
    backend = picky(ValueError(), range(1500))
    assert sync(backend) is ExitCode.LEFT  # Nothing comes after the last two, to show who is at fault.
    assert (points(backend, "loss"), cursor().rejected) == (identity(range(1500)), 1498)
    assert 2 <= cursor().points_left(RunFolder("run")) < 500
    assert backend.status == "finished"


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
def test_a_bug_that_only_some_points_meet_skips_none(quick_retries):
    record(["picky"], range(100))
    assert (sync(picky(KeyError("x"), [50])), cursor().rejected) == (ExitCode.LEFT, 0)
    mended = Faulty()
    assert (sync(mended), points(mended, "picky")) == (ExitCode.ARRIVED, identity(range(100)))


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
@pytest.mark.parametrize("passes_between", [1, 2, 5])
@pytest.mark.parametrize("length", [4, 9, 12, 17, 40, 100])
def test_outages_that_begin_and_end_during_the_halving_skip_nothing(length, passes_between, quick_retries):
    is_down = iter([True] * length + [False] * passes_between + [True] * length)

    def fault(call, batch):
        if call == "write" and next(is_down, False):
            raise OSError("500")

    record(["loss", "other"], range(100))
    backend = Faulty(fault)
    assert sync(backend) is ExitCode.ARRIVED
    assert sorted(points(backend, "loss")) == sorted(points(backend, "other")) == identity(range(100))


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
def test_a_nan_that_an_adapter_leaves_out_is_no_sign_that_an_outage_has_ended(quick_retries):
    failures = iter(range(300))

    def fault(call, batch):
        if call == "write" and any("lr" in record.values for record in batch) and next(failures, None) is not None:
            raise OSError("500")

    backend = Faulty(fault)
    with BaseLogger(backend) as logger:
        for step in range(20):
            logger.log_metrics({"lr": step, "loss": math.nan}, step)
    assert points(backend, "lr") == identity(range(20))


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
def test_a_param_that_was_set_aside_does_not_replace_its_later_value(quick_retries):
    class DownUntilTheSecond(MemoryBackend):
        def write_params(self, params):
            if not self.params and params.values == {"lr": 1}:
                raise OSError("500")
            super().write_params(params)

    with BaseLogger(backend := DownUntilTheSecond()) as logger:
        logger.log_params({"lr": 1})
        logger.log_params({"lr": 2})
    assert (backend.params, logger.flush()) == ({"lr": 2}, True)


def test_the_held_lines_of_a_stored_cursor_are_sent_once_or_counted():
    record(["loss"], [2])
    assert sync(Faulty()) is ExitCode.ARRIVED
    (path,) = Path("run/delivery").glob("*.json")
    held = {
        "values": ['{"kind":"scalars","time":1,"step":1,"values":{"loss":1}}', '{"kind":"future","time":1}'],
        "media": ['{"kind":"text","time":1,"key":"note","step":1,"text":"late"}'],
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | {"held": held}))
    assert cursor().points_left(RunFolder("run")) == 3
    backend = Faulty()
    with pytest.warns(TrackhubWarning, match="upgrade first"):
        assert [sync(backend), sync(backend)] == [ExitCode.SKIPPED] * 2
    assert (points(backend, "loss"), [text.text for text in backend.texts]) == ([(1, 1)], ["late"])
    assert (cursor().rejected, cursor().held) == (1, {})


def test_a_long_spell_of_server_errors_keeps_the_points_in_order(quick_retries):
    failures = iter(range(3 + 4 * FAILURES_PER_ROUND + 3))  # It ends between two rounds.

    def fault(call, batch):
        if call == "write" and next(failures, None) is not None:
            raise OSError("500")

    backend = Faulty(fault)
    with pytest.warns(TrackhubWarning), BaseLogger(backend) as logger:
        log_steps(logger, range(500))
    assert points(backend, "loss") == identity(range(500))


def test_retry_after_is_honoured_even_at_close(quick_retries):
    calls = []

    def fault(call, batch):
        if call == "write":
            calls.append(time.monotonic())
            if len(calls) == 1:
                raise UnavailableError("busy", retry_after=0.5)

    with pytest.warns(TrackhubWarning, match="busy"), BaseLogger(Faulty(fault)) as logger:
        log_steps(logger, [1])
        logger.flush()
    assert len(calls) == 2 and calls[1] - calls[0] >= 0.5


def test_a_worker_that_is_given_up_on_lets_go_of_its_target():
    asked, answering = threading.Event(), threading.Event()
    hung = Faulty(lambda call, _: call == "write" and (asked.set() or answering.wait()))
    with BaseLogger(hung, run_dir="run") as logger:
        log_steps(logger, [1])
        logger.flush(0)
        assert asked.wait(120)
        logger.close(0.1)
    backend = Faulty()
    assert (sync(backend), points(backend, "loss")) == (ExitCode.ARRIVED, [(1, 1)])
    answering.set()


def test_a_kind_from_a_later_version_does_not_count_as_delivered():
    with BaseLogger(run_dir="run") as logger:
        log_steps(logger, [1])
    journal = Path("run/journal/0001.jsonl")
    *lines, end = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join([*lines, '{"kind":"future","time":1,"seq":9,"step":2,"values":{"loss":2}}\n', end]))
    with pytest.warns(TrackhubWarning, match="upgrade"):
        assert read_run("run").unknown_lines == 1
    backend = Faulty()
    with pytest.warns(TrackhubWarning, match="upgrade first"):
        assert [sync(backend), sync(backend)] == [ExitCode.SKIPPED] * 2
    journal.write_text(journal.read_text().replace("future", "scalars"))  # As a version that knows the kind reads it.
    upgraded = Faulty()
    assert (sync(upgraded, restart=True), points(upgraded, "loss")) == (ExitCode.ARRIVED, identity([1, 2]))


def test_a_backend_gets_a_kind_if_it_has_the_method_and_else_the_fallback():
    class Native(MemoryBackend):
        shows_captions = True

        def write_summary(self, record):
            if "declined" in record.values:
                raise NotImplementedError
            called.append(record.values)

    called, plain, native = [], MemoryBackend(), Native()
    with BaseLogger(plain, native, provenance=False) as logger:
        logger.log_summary({"best": 1})
        logger.log_summary({"declined": 2})
        logger.log_image("sample", np.zeros((2, 2), np.uint8), 1, caption="a cat")
    assert (called, native.params) == ([{"best": 1}], {"summary.declined": 2})
    assert plain.params == {"summary.best": 1, "summary.declined": 2}
    assert ([text.text for text in plain.texts], native.texts, native.images[0].caption) == (["a cat"], [], "a cat")


def test_a_sweep_hears_once_of_a_renamed_key_and_never_of_a_renamed_axis():
    class Strict(MemoryBackend):
        def name_for(self, key):
            return key.replace("@", "_").replace("*", "_")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", TrackhubWarning)
        for backend in (Strict(), Strict()):
            with BaseLogger(backend, provenance=False) as logger:
                logger.set_axis("val/*", "epoch")
                logger.log_metrics({"hits@1": 1}, 1)
            assert backend.params == {"axis.val/_": "epoch"}
    assert [str(item.message) for item in caught] == [
        "Strict does not allow some names, so there 'hits@1' is 'hits_1'. To choose the name, change the key."
    ]
