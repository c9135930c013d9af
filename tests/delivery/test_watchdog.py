"""Jobs that die without a word. Killing a job's watchdog with it stands for the loss of its machine."""

import os
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.backends.readers import read_mlflow, read_tensorboard
from tests.helpers import everything_in, identity, log_steps, points, start_script
from tests.servers import wait_for
from trackhub import HubLogger, read_run
from trackhub.cli.main import main
from trackhub.delivery.child import _deliver
from trackhub.delivery.notes import notes_in, read_note
from trackhub.delivery.orders import order_for
from trackhub.delivery.sync import ExitCode
from trackhub.delivery.target import Target
from trackhub.delivery.trust import address_of, may_get_credentials_of
from trackhub.journal.folder import RunFolder
from trackhub.runs.overview_reader import read_overview


@contextmanager
def job(backend="tensorboard"):
    """Yield the watchdog of a job that has delivered 3 points of its 6, and then kill the job."""
    script = f"""
        import time, trackhub
        from trackhub.delivery import worker
        worker.INTERVAL = 600
        logger = trackhub.HubLogger({backend!r}, run_dir="runs/a", provenance=False)
        for step in range(6):
            logger.log_metrics({{"loss": step}}, step)
            if step == 2:
                logger.flush(120)
        logger.state_dict()
        print(flush=True)
        time.sleep(600)
    """
    with start_script(script) as process:
        try:
            assert process.stdout.readline(), process.stderr.read()
            wait_for(notes)
            (watchdog,) = watchdogs(process.pid)
            yield watchdog
        finally:
            process.kill()


def watchdogs(pid=None):
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.Error):
            found += [child] if "trackhub-watchdog" in child.cmdline() else []
    return found


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def notes():
    return list(notes_in(Path("runs")))


def in_tensorboard(run="runs/a"):
    stored = read_tensorboard(f"{run}/tensorboard")
    return stored.status, points(stored, "loss")


def test_after_kill_9_the_tracker_gets_the_rest_with_a_login_that_was_stored_nowhere(mlflow_server):
    uri = mlflow_server.url.replace("//", "//ann:made-up-password@")
    with job({"mlflow": {"tracking_uri": uri}}) as watchdog:
        assert "made-up" not in str((watchdog.cmdline(), watchdog.environ()))
    wait_for(lambda: has_ended(watchdog))
    stored = read_mlflow(mlflow_server.url, read_run("runs/a"))
    assert (stored.status, points(stored, "loss")) == ("killed", identity(range(6)))
    assert b"made-up" not in everything_in("runs") and not notes()


def test_sync_beside_the_watchdog_sends_nothing_twice():
    with job() as watchdog:
        pass
    wait_for(lambda: Path("runs/a/delivery/settling.lock").exists())
    assert main(["sync", "runs/a", "--timeout=120"]) == 0
    assert in_tensorboard() == ("killed", identity(range(6)))
    wait_for(lambda: has_ended(watchdog))
    assert in_tensorboard() == ("killed", identity(range(6)))


def test_the_watchdog_gives_way_to_a_job_that_resumes():
    with job() as watchdog:
        pass
    with HubLogger("tensorboard", run_dir="runs/a") as logger:
        logger.rewind(5)
        log_steps(logger, [6])
        wait_for(lambda: has_ended(watchdog))
        assert read_run("runs/a").status == "running"
    assert in_tensorboard() == ("finished", identity(range(7))) and not notes()


def test_the_next_job_in_the_root_settles_a_lost_machine():
    with job() as watchdog:
        shutil.copytree("runs", "copy")
        watchdog.kill()
    assert [read_note(path) for path in notes_in(Path("copy"))] == [None]
    assert in_tensorboard()[1] == identity(range(3))
    HubLogger().close()
    wait_for(lambda: not notes())
    assert in_tensorboard() == ("killed", identity(range(6)))


@pytest.mark.parametrize(
    ("backends", "delivery", "count"), [("tensorboard", "thread", 1), ("tensorboard", "manual", 0), (None, "thread", 0)]
)
def test_only_an_open_logger_that_delivers_has_a_watchdog(backends, delivery, count):
    before = watchdogs()
    with HubLogger(backends, delivery=delivery):
        assert len(set(watchdogs()) - set(before)) == count
    assert set(watchdogs()) <= set(before)
    wait_for(lambda: not notes())


def test_a_later_jobs_credentials_go_to_no_other_server_than_its_own(monkeypatch):
    dead, other = (Target.named("mlflow", {"tracking_uri": f"http://127.0.0.1:{port}"}) for port in (1, 2))
    local = Target.named("mlflow", {"tracking_uri": "mlruns"})
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    assert may_get_credentials_of([], {}, dead)
    assert may_get_credentials_of([("mlflow", address_of(each)) for each in (other, dead)], {}, dead)
    assert may_get_credentials_of([("mlflow", address_of(other))], {}, local)
    assert not may_get_credentials_of([("mlflow", address_of(other))], {}, dead)
    assert not may_get_credentials_of([], other.options, dead)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:2")
    assert may_get_credentials_of([], {}, other) and not may_get_credentials_of([], {}, dead)


def test_a_server_that_only_the_job_knew_is_not_replaced_by_another(monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:1")
    plain = Target.named("wandb", {}).destination
    assert Target.named("wandb", {"settings": wandb.Settings(silent=True)}).destination == plain
    target = Target.named("wandb", {"settings": wandb.Settings(base_url="http://127.0.0.1:2")})
    HubLogger(run_dir="run").close()
    folder = RunFolder("run")
    run = read_overview(folder)
    monkeypatch.setattr("trackhub.delivery.child._show_life", lambda: None)
    assert _deliver(order_for(folder, run.id, run.attempts[0].id, [target], 5)) is ExitCode.MISTAKE
    assert not os.path.exists("run/wandb")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:2")
    assert Target.named("wandb", {}).destination != plain
    assert not Target.named("mlflow", {"tags": object()}).can_be_handed_over
