"""The drop-ins in child processes and in jobs that join."""

import multiprocessing
from pathlib import Path

import pytest

from tests.backends.readers import read_tensorboard
from tests.helpers import curve, points
from trackhub import read_run
from trackhub.compat import SummaryWriter, wandb


@pytest.fixture(autouse=True)
def no_backends(monkeypatch):
    monkeypatch.setenv("TRACKHUB_BACKENDS", "")
    monkeypatch.syspath_prepend(Path(__file__).parents[2])


def use_both(run, writer):
    run.log({"return": 2.0}, step=5)
    run.config.actor = "a"
    run.summary["best"] = 2.0
    run.finish()
    writer.add_scalar("return", 2.0, 5)
    writer.add_text("note", "**bold**", 5)
    writer.close()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_logs_through_a_run_and_a_writer_and_ends_neither(method):
    with wandb.init(project="p", id="job") as run, SummaryWriter("tb") as writer:
        child = multiprocessing.get_context(method).Process(target=use_both, args=(run, writer))
        child.start()
        child.join()
        assert child.exitcode == 0
        assert read_run("runs/p/job").status == read_run("tb/trackhub").status == "running"
    stored = read_run("runs/p/job")
    assert (curve(stored, "return"), stored.params, stored.summary) == ([(5, 2)], {"actor": "a"}, {"best": 2})
    assert curve("tb/trackhub", "return") == points(read_tensorboard("tb"), "return") == [(5, 2)]


@pytest.mark.parametrize("settings", [{"x_primary": False}, {}])
def test_shared_mode_joins_a_live_run(settings):
    with wandb.init(project="p", id="job", mode="shared") as run:
        run.log({"loss": 1.0}, step=7)
        run.logger.flush()
        guest = wandb.init(project="p", id="job", reinit="create_new", mode="shared", settings=settings)
        guest.log({"score": 2.0})
        guest.finish(exit_code=1)
    assert (read_run("runs/p/job").status, curve("runs/p/job", "score")) == ("finished", [(7, 2)])
