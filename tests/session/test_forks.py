"""Runs that branch from another."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.backends.readers import read_mlflow, read_tensorboard
from tests.helpers import curve, everything_in, points
from trackhub import Checkpoint, Engine, Events, HubLogger, TrackhubWarning, read_run, read_runs
from trackhub.cli.main import main
from trackhub.compat import wandb
from trackhub.session import forks

BRANCHED = [(step, 1.0) for step in range(1, 7)] + [(step, 0.5) for step in range(7, 11)]


def open_run(path, backends=(), **options):
    return HubLogger(backends, run_dir=path, provenance=False, **options)


def train(logger, value, first=1):
    """Returns the mark of step 6."""
    mark = None
    for step in range(first, 11):
        logger.log_metrics({"loss": value}, step)
        logger.log_metrics({"by_tokens": value}, 1000 * step)
        mark = logger.state_dict() if step == 6 else mark
    return mark


def make_trunk(path="runs/trunk", backends=()):
    with open_run(path, backends, params={"lr": 1, "warmup": 5}) as logger:
        logger.set_axis("loss", "by_tokens")
        mark = train(logger, 1.0)
        logger.log_summary({"test": 0.9})
    return mark


def assert_branched(path):
    run = read_run(path)
    assert curve(run, "loss") == BRANCHED
    assert curve(run, "by_tokens") == [(1000 * step, value) for step, value in BRANCHED]
    assert (run.parent.name, run.parent.step, run.status) == ("trunk", 6, "finished")
    assert (run.summary, run.axes) == ({}, {"loss": "by_tokens"})
    return run


@pytest.mark.parametrize("trunk", ["runs/trunk", "far/away/trunk"])
@pytest.mark.parametrize("way", ["mark", "step"])
def test_a_fork_has_its_parents_curves_changes_nothing_there_and_outlives_it(way, trunk):
    mark = make_trunk(trunk)
    parent, before = read_run(trunk), everything_in(trunk)
    with open_run("runs/cosine", {"tensorboard": {"log_dir": "board"}}, params={"lr": 2}) as logger:
        logger.load_state_dict(mark) if way == "mark" else logger.rewind(6, parent=trunk)
        train(logger, 0.5, first=7)
    assert everything_in(trunk) == before
    shutil.rmtree(trunk)
    run = assert_branched("runs/cosine")
    assert (run.parent.id, run.params) == (parent.id, {"lr": 2})
    assert points(read_tensorboard("board"), "loss") == BRANCHED
    assert str(Path(trunk).resolve()).encode() not in everything_in("runs/cosine")


def test_a_colleague_finds_the_parent_beside_the_new_run(monkeypatch):
    mark = make_trunk()
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("other").resolve()))
    with open_run("runs/cosine") as logger:
        logger.load_state_dict(mark)
        train(logger, 0.5, first=7)
    assert_branched("runs/cosine")


def test_a_fork_is_resumed_forked_and_made_again_like_any_run():
    mark = make_trunk()
    for _ in range(2):
        with open_run("runs/cosine") as logger:
            logger.load_state_dict(mark)
            train(logger, 0.5, first=7)
    assert_branched("runs/cosine"), assert_branched("runs/cosine~1")
    with open_run("runs/twig") as logger:
        logger.rewind(8, parent="runs/cosine")
    assert (curve("runs/twig", "loss"), read_run("runs/twig").parent.name) == (BRANCHED[:8], "cosine")
    with open_run("runs/cosine") as logger:
        logger.rewind(3)
        logger.log_metrics({"loss": 0.1}, 4)
    assert curve("runs/cosine", "loss") == [*BRANCHED[:3], (4, 0.1)]


def test_a_trial_that_takes_over_a_better_ones_checkpoint_shows_that_ones_past():
    mark = make_trunk()
    with open_run("runs/trial") as logger:
        train(logger, 9.0)
        logger.load_state_dict(mark)
        train(logger, 0.5, first=7)
    assert_branched("runs/trial")


def test_a_fork_of_an_abandoned_branch_has_that_branch_and_its_guests_points():
    mark = make_trunk()
    with open_run("runs/trunk", if_exists="join") as job:
        job.log_metrics({"score": 1}, 5)
        job.log_metrics({"score": 2}, 9)
    with open_run("runs/trunk") as logger:
        logger.rewind(2)
        train(logger, 7.0, first=3)
    with open_run("runs/cosine") as logger:
        logger.load_state_dict(mark)
        train(logger, 0.5, first=7)
    assert curve(assert_branched("runs/cosine"), "score") == [(5, 1)]


def log_score(engine, logger):
    logger.log_metrics({"score": 1}, engine.state.iteration)


def test_a_trainer_that_resumes_in_a_new_folder_gets_one_whole_curve():
    for value in (1.0, 0.5):
        trainer = Engine(lambda engine, batch, value=value: {"loss": value})
        to_save = {"trainer": trainer, "model": torch.nn.Linear(1, 1)}
        with HubLogger([], provenance=False) as logger:
            logger.attach_output_handler(trainer, Events.ITERATION_COMPLETED, "training", output_transform=dict)
            if value == 1.0:
                trainer.add_event_handler(Events.ITERATION_COMPLETED(once=6), Checkpoint(to_save, "saved"))
            else:
                Checkpoint.load_objects(to_save, next(Path("saved").glob("*.pt")))
            trainer.add_event_handler(Events.EPOCH_COMPLETED, log_score, logger)
            trainer.run(range(2), max_epochs=5)
    (fork,) = [run for run in read_runs("runs") if run.parent]
    assert (curve(fork, "training/loss"), fork.parent.step) == (BRANCHED, 6)
    assert fork.scalars["score"].steps.tolist() == [2, 4, 6, 8, 10]


def test_a_parent_that_is_gone_is_said_to_be(capsys):
    mark = make_trunk()
    shutil.rmtree("runs/trunk")
    with open_run("runs/cosine") as logger:
        logger.load_state_dict(mark)
        train(logger, 0.5, first=7)
    assert capsys.readouterr().err.count("the run that made the checkpoint cannot be found") == 1
    assert curve(read_run("runs/cosine"), "loss") == BRANCHED[6:]


def test_a_parent_whose_points_are_out_of_reach_costs_the_branch_nothing_of_its_own(monkeypatch):
    def fail(*arguments, **options):
        raise ConnectionError("the bucket is down")

    mark = make_trunk()
    monkeypatch.setattr(forks, "read_chunks", fail)
    with pytest.warns(TrackhubWarning, match="lacks its parent's curves"), open_run("runs/cosine") as logger:
        logger.load_state_dict(mark)
        train(logger, 0.5, first=7)
    assert curve(read_run("runs/cosine"), "loss") == BRANCHED[6:]


def test_a_parent_that_is_no_run_is_refused_at_the_call():
    with open_run("run") as logger, pytest.raises(FileNotFoundError, match="nowhere is not a run folder"):
        logger.rewind(6, parent="nowhere")


def test_a_copy_is_a_fork_on_every_tracker_and_a_moved_run_is_not(mlflow_server):
    backends = {"mlflow": {"tracking_uri": mlflow_server.url}, "tensorboard": {}}
    mark = make_trunk(backends=backends)
    trunk = read_run("runs/trunk")
    shutil.copytree("runs/trunk", "elsewhere/cosine")
    with open_run("elsewhere/cosine", backends) as logger:
        logger.load_state_dict(mark)
        train(logger, 0.5, first=7)
    fork = assert_branched("elsewhere/cosine")
    stored = read_mlflow(mlflow_server.url, fork)
    assert (fork.name, points(stored, "loss"), stored.params["parent.name"]) == ("cosine", BRANCHED, "trunk")
    assert points(read_tensorboard("elsewhere/cosine/tensorboard"), "loss") == BRANCHED
    assert points(read_mlflow(mlflow_server.url, trunk), "loss") == curve(trunk, "loss")
    shutil.move("runs/trunk", "runs/moved")
    open_run("runs/moved").close()
    assert (read_run("runs/moved").id, read_run("runs/moved").parent) == (trunk.id, None)


def test_an_original_stays_itself_beside_its_backup():
    make_trunk()
    shutil.copytree("runs/trunk", "runs/backup")
    open_run("runs/trunk").close()
    assert read_run("runs/trunk").id == read_run("runs/backup").id


def test_the_drop_in_forks_and_show_names_the_parent(monkeypatch, capsys):
    monkeypatch.setenv("TRACKHUB_BACKENDS", "")
    with wandb.init(project="p", id="trunk") as run:
        for step in range(1, 11):
            run.log({"loss": 1.0}, step=step)
    with wandb.init(project="p", id="cosine", fork_from="trunk?_step=6") as run:
        for _ in range(4):
            run.log({"loss": 0.5})
    assert curve("runs/p/cosine", "loss") == BRANCHED
    with pytest.raises(wandb.errors.UsageError, match="no run other to fork"):
        wandb.init(project="p", fork_from="other?_step=1")
    capsys.readouterr()
    main(["show", "runs/p/cosine", "--json"])
    assert json.loads(capsys.readouterr().out)["parent"]["step"] == 6
    main(["show", "runs/p/cosine"])
    assert "after step 6" in capsys.readouterr().out
