"""Loggers that nobody closes: in sweeps, and beside guests."""

import gc
import threading

import psutil
import pytest

from tests.helpers import curve, identity, log_steps, run_script
from tests.servers import wait_for
from trackhub import HubLogger, read_run
from trackhub.compat import SummaryWriter
from trackhub.session import lifetime


@pytest.mark.parametrize("is_sweep", [False, True])
def test_each_job_of_hydra_has_its_own_status(is_sweep):
    script = """
        import hydra, trackhub

        @hydra.main(version_base=None)
        def main(config):
            logger = trackhub.HubLogger(run_dir=f"runs/{config.x}")
            logger.log_metrics({"loss": 1}, 1)
            1 / config.x

        main()
    """
    result = run_script(script, *(["-m", "+x=1,0,2"] if is_sweep else ["+x=0"]))
    assert result.returncode == 1
    crashed = read_run("runs/0")
    assert (crashed.status, crashed.status_is_guess, crashed.error.type) == ("failed", False, "ZeroDivisionError")
    assert not is_sweep or read_run("runs/1").status == read_run("runs/2").status == "finished"


def test_each_trial_of_optuna_has_its_own_status():
    import optuna

    def objective(trial):
        logger = HubLogger(run_dir=f"runs/{trial.number}")
        log_steps(logger, [1])
        if trial.number:
            raise [KeyError, optuna.TrialPruned][trial.number - 1]
        return 1.0

    optuna.create_study().optimize(objective, n_trials=3, catch=[KeyError])
    HubLogger(run_dir="runs/1", if_exists="append").close()

    def endings():
        gc.collect()
        return [(run.status, run.tags) for run in map(read_run, ["runs/0", "runs/1", "runs/2"])]

    wait_for(lambda: all(status != "running" for status, _ in endings()))
    assert endings() == [("finished", []), ("failed", []), ("finished", ["pruned"])]


@pytest.mark.parametrize("kind", ["logger", "guest", "writer"])
def test_dropped_loggers_give_back_their_threads_and_files(kind, monkeypatch):
    def trial(number):
        if kind == "writer":
            SummaryWriter(f"runs/{number}").add_scalar("loss", 1, 1)
        else:
            if_exists = "join" if kind == "guest" else None
            log_steps(HubLogger(run_dir=f"runs/{number}/trackhub", if_exists=if_exists, provenance=False), [1])

    def in_use():
        return threading.active_count() + psutil.Process().num_fds()

    monkeypatch.setattr(lifetime, "DROPPED_WAIT", 600)
    trial(0)
    before = in_use()
    for number in range(1, 15):
        trial(number)
    wait_for(lambda: in_use() < before + 10, 30)
    lifetime.close_abandoned()
    for number in range(15):
        run = read_run(f"runs/{number}/trackhub")
        assert (run.status, curve(run, "loss")) == ("finished", identity([1]))


def test_a_dropped_logger_ends_while_the_program_goes_on(monkeypatch):
    monkeypatch.setattr(lifetime, "DROPPED_WAIT", 0)
    log_steps(HubLogger(run_dir="run"), [1])
    wait_for(lambda: read_run("run").status == "finished", 30)


def test_a_pool_that_ends_its_workers_kills_only_the_jobs_that_are_at_work():
    result = run_script("""
        import multiprocessing, time, trackhub

        forking = multiprocessing.get_context("fork")
        has_begun = forking.Event()

        def job(name):
            logger = trackhub.HubLogger(run_dir=name)
            logger.log_metrics({"loss": 1}, 1)
            if name == "busy":
                has_begun.set()
                time.sleep(600)

        with forking.Pool(2) as pool:
            pool.apply_async(job, ["busy"])
            has_begun.wait()
            pool.apply(job, ["done"])
    """)
    assert result.returncode == 0, result.stderr
    assert (read_run("done").status, read_run("busy").status) == ("finished", "killed")


def test_a_guests_ending_is_no_runs_status():
    result = run_script("""
        import os, signal, sys, trackhub
        with trackhub.HubLogger(run_dir="ended") as ended:
            ended.log_metrics({"loss": 1}, 1)
        live = trackhub.HubLogger(run_dir="live")
        live.log_metrics({"loss": 1}, 1)
        for die in (lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: sys.exit(3)):
            if not os.fork():
                for logger in (ended, live):
                    logger.log_metrics({"score": 1}, 1)
                    logger.flush()
                die()
            os.wait()
            print(trackhub.read_run("ended").status, trackhub.read_run("live").status, flush=True)
        ended.log_metrics({"score": 1}, 1)
        raise KeyError
    """)
    assert result.stdout.split() == ["finished", "running"] * 2, result.stderr
    assert (read_run("ended").status, read_run("ended").error, read_run("live").status) == ("finished", None, "failed")
    assert curve("ended", "score") == [(1, 1)] * 3
