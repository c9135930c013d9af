"""Child processes, jobs that join and closed loggers, which log into a run that another logger owns."""

import multiprocessing
import os
import pickle
import random
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from tests.backends.readers import read_mlflow, read_tensorboard
from tests.helpers import curve, everything_in, identity, log_steps, points, run_script, start_script
from tests.servers import wait_for
from trackhub import BaseLogger, HubLogger, TrackhubWarning, read_run
from trackhub.delivery import guests
from trackhub.journal.folder import CACHE_FOLDER, RunFolder
from trackhub.runs.loading import RunReader
from trackhub.runs.overview_reader import OverviewReader
from trackhub.session import lifetime
from trackhub.testing import MemoryBackend

BOARD = {"tensorboard": {"log_dir": "board"}}


def join(**options):
    return HubLogger([], run_dir="run", if_exists="join", **options)


def own(backends=(), **options):
    return HubLogger(backends, run_dir="run", provenance=False, **options)


def log_every_kind(logger):
    Path("notes.txt").write_text("notes")
    logger.log_metrics({"actor/return": 2.0}, 3)
    logger.log_summary({"actor/best": 2.0})
    logger.log_params({"actor": {"seed": 1}, "lr": 99})
    logger.log_text("actor/text", "hello", 3)
    logger.log_histogram("actor/histogram", [1, 2, 3], 3)
    logger.log_image("actor/image", np.zeros((4, 4)), 3)
    logger.log_table("actor/table", [{"a": 1}], 3)
    logger.log_audio("actor/audio", np.zeros(100), 3)
    logger.log_artifact("notes.txt", step=3)
    raise SystemExit(1)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_logs_every_kind_and_has_no_say_in_the_status(method, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    backend = MemoryBackend()
    with BaseLogger(backend, run_dir="run", params={"lr": 0.1}) as logger:
        child = multiprocessing.get_context(method).Process(target=log_every_kind, args=(logger,))
        child.start()
        child.join()
        assert logger.flush()
        assert points(backend, "actor/return") == [(3, 2.0)]
        assert read_run("run").status == "running"
    run = read_run("run")
    assert (run.status, run.error, len(run.start_times)) == ("finished", None, 1)
    assert (run.params, run.summary) == ({"lr": 0.1, "actor.seed": 1}, {"actor/best": 2.0})
    assert run.tables["actor/table"][0].rows == [[1]]
    assert all((run.texts, run.histograms, run.images, run.audio, run.artifacts))
    assert (backend.params["lr"], len(backend.images), backend.status) == (0.1, 1, "finished")


def test_a_child_that_is_terminated_as_it_starts_dies_and_leaves_the_run_alone():
    result = run_script("""
        import multiprocessing, os, signal, time

        os.register_at_fork(after_in_child=lambda: os.kill(os.getpid(), signal.SIGTERM))
        import trackhub

        with trackhub.HubLogger([], run_dir="run") as logger:
            for _ in range(10):
                child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
                child.start()
                child.terminate()
                child.join()
                assert child.exitcode == -signal.SIGTERM
            assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())
    """)
    assert (result.returncode, result.stderr) == (0, "trackhub: recording a new run in run\n")
    assert read_run("run").status == "finished"


@pytest.mark.parametrize(
    ("method", "waiting"), [("fork", "Event().wait()"), ("spawn", "Event().wait()"), ("fork", "spin()")]
)
def test_a_guest_whose_main_thread_misses_sigterm_keeps_its_points_and_dies(method, waiting):
    result = run_script(f"""
        import multiprocessing, signal, time, trackhub
        from threading import Event

        def spin():
            while True:
                time.sleep(0.01)

        def work(logger, pipe):
            logger.log_metrics({{"reward": 1}}, 0)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # So another thread catches it.
            pipe.send("ready")
            {waiting}

        if __name__ == "__main__":
            with trackhub.HubLogger([], run_dir="run") as logger:
                here, there = multiprocessing.Pipe()
                child = multiprocessing.get_context("{method}").Process(target=work, args=[logger, there])
                child.start()
                here.recv()
                time.sleep(0.2)
                child.terminate()
                child.join()
                assert child.exitcode == -signal.SIGTERM
    """)
    assert result.returncode == 0, result.stderr
    assert curve(read_run("run"), "reward") == [(0, 1)]


def test_a_worker_that_gets_a_copy_with_every_task_keeps_one_log(monkeypatch):
    monkeypatch.setattr(lifetime, "DROPPED_WAIT", 600)
    with HubLogger([], run_dir="run") as logger:
        for step in range(0, 100, 2):
            logger.log_metrics({"loss": step}, step)
            pickle.loads(pickle.dumps(logger)).log_metrics({"reward": step + 1})
        with pickle.loads(pickle.dumps(logger)) as kept, pickle.loads(pickle.dumps(logger)) as other:
            kept.log_metrics({"kept": 1}, 0)
            other.log_metrics({"other": 1}, 0)
    assert curve(read_run("run"), "reward") == identity(range(1, 100, 2))
    assert len(RunFolder("run").guest_logs()) == 2


def test_a_worker_that_logs_nothing_opens_nothing():
    with own() as logger:
        threads = threading.active_count()
        copy = pickle.loads(pickle.dumps(logger))
        assert (copy.run_dir, threading.active_count() <= threads) == (logger.run_dir, True)
    assert not RunFolder("run").guest_logs()


def test_a_pickled_logger_holds_no_option_of_its_backends():
    with own({"mlflow": {"tracking_uri": "http://me:hunter2@127.0.0.1:9"}}, delivery="manual") as logger:
        assert b"hunter2" not in pickle.dumps(logger)


def test_a_closed_logger_still_reaches_its_run_and_its_trackers():
    backend = MemoryBackend()
    with pytest.raises(MemoryError), BaseLogger(backend, run_dir="run") as logger:
        log_steps(logger, [1])
        raise MemoryError
    ended = read_run("run").end_time
    logger.log_metrics({"test/accuracy": 0.5})
    assert logger.flush()
    assert (points(backend, "test/accuracy"), backend.status) == ([(2, 0.5)], "failed")
    logger.close()
    assert (read_run("run").status, read_run("run").end_time) == ("failed", ended)


def test_what_an_exit_hook_logs_is_kept():
    script = """
        import atexit, trackhub
        logger = trackhub.HubLogger([], run_dir="run")
        atexit.register(logger.log_summary, {"seconds": 3})
    """
    assert run_script(script).returncode == 0
    assert read_run("run").summary == {"seconds": 3}


def test_a_late_job_reaches_the_trackers_of_the_run_without_naming_them(mlflow_server):
    with own({"mlflow": {"tracking_uri": mlflow_server.url}, **BOARD}) as logger:
        log_steps(logger, [1, 2])
    with join() as guest:
        log_steps(guest, [2], "score")
        assert guest.flush()
    for stored in (read_mlflow(mlflow_server.url, read_run("run")), read_tensorboard("board")):
        assert (points(stored, "score"), points(stored, "loss")) == ([(2, 2)], identity([1, 2]))
        assert stored.status == "finished"


def test_a_guest_that_outlives_the_owner_delivers_unasked_and_lets_the_next_owner_in(monkeypatch):
    monkeypatch.setattr(guests, "SENDING_INTERVAL", 0.1)
    with own(BOARD) as logger:
        log_steps(logger, [1])
        guest = join()
        log_steps(guest, [1], "score")
        assert guest.flush()
    log_steps(guest, [2], "score")
    wait_for(lambda: points(read_tensorboard("board"), "score") == identity([1, 2]))
    with own(BOARD) as logger:
        log_steps(logger, [2, 3])
        log_steps(guest, [3], "score")
        guest.close()
    assert points(read_tensorboard("board"), "score") == curve("run", "score") == identity([1, 2, 3])


def test_a_guest_may_come_before_the_owner():
    with join(params={"lr": 5}) as guest:
        log_steps(guest, [0], "score")
        guest.flush()
        assert read_run("run").status == "running"
    with own(BOARD, name="first", if_exists="error", params={"lr": 1}) as logger:
        log_steps(logger, [0, 1])
    run = read_run("run")
    assert (run.name, run.params, curve(run, "score")) == ("first", {"lr": 1}, [(0, 0)])
    assert points(read_tensorboard("board"), "score") == [(0, 0)]


def test_a_second_owner_is_told_how_to_join_and_a_guest_needs_a_folder():
    with own(), pytest.raises(RuntimeError, match="if_exists='join'"):
        own()
    with pytest.raises(ValueError, match="run_dir"):
        HubLogger([], if_exists="join")


def test_a_guest_cannot_rewind():
    with own() as logger, join() as guest:
        log_steps(logger, range(1, 5))
        with pytest.warns(TrackhubWarning, match="guest"):
            guest.rewind(2)
    assert curve("run", "loss") == identity(range(1, 5))


def test_a_resume_takes_back_what_guests_logged_on_tensorboard_too():
    with own(BOARD) as logger, pickle.loads(pickle.dumps(logger)) as child, join() as job:
        for step in range(1, 7):
            log_steps(logger, [step])
            log_steps(child, [1000 * step], "episodes")
            log_steps(job, [step], "score")
            if step == 3:
                mark = logger.state_dict()
    with own(BOARD) as logger:
        logger.load_state_dict(mark)
        log_steps(logger, [4])
    for key, steps in {"episodes": [1000, 2000, 3000], "score": [1, 2, 3], "loss": [1, 2, 3, 4]}.items():
        assert curve("run", key) == points(read_tensorboard("board"), key) == identity(steps)


def test_guests_stay_with_their_training_when_it_is_set_aside():
    loggers = []
    for value in (1, 2):
        with own() as logger, pickle.loads(pickle.dumps(logger)) as child:
            child.log_image("picture", np.zeros((2, 2)), value)
            child.flush()
            log_steps(logger, range(3))
            loggers.append(logger)
    with loggers[0] as first:
        first.log_image("picture", np.zeros((2, 2)), 7)
    assert [image.step for image in read_run("run~1").images["picture"]] == [1, 7]
    assert [image.step for image in read_run("run").images["picture"]] == [2]


def test_a_training_that_only_a_child_logs_starts_over_too():
    for _ in range(2):
        with own() as logger, pickle.loads(pickle.dumps(logger)) as child:
            log_steps(child, range(3))
    assert curve("run", "loss") == curve("run~1", "loss") == identity(range(3))


def test_a_deleted_folder_gets_a_live_guests_points_back():
    with pytest.warns(TrackhubWarning, match="deleted"), own() as logger, join() as guest:
        log_steps(guest, [1], "score")
        assert guest.flush() and logger.flush()
        shutil.rmtree("run")
        log_steps(guest, [2], "score")
    assert curve("run", "score") == identity([1, 2])
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_a_killed_guest_costs_only_its_last_moment():
    script = """
        import time, trackhub
        guest = trackhub.HubLogger([], run_dir="run", if_exists="join")
        guest.log_metrics({"score": 1}, 1)
        time.sleep(600)
    """
    with own(BOARD) as logger, start_script(script) as process:
        wait_for(lambda: "score" in read_run("run").scalars)
        process.kill()
        process.wait()
        (log,) = RunFolder("run").guest_logs()
        with Path("run", log.name).open("ab") as file:
            file.write(b'{"kind":"scalars","ti')
        assert logger.flush()
    assert (read_run("run").status, points(read_tensorboard("board"), "score")) == ("finished", [(1, 1)])


CROWD = """
    import fcntl, multiprocessing, sys, trackhub

    def refuse(*arguments):
        raise OSError("no locks here")

    def work(number):
        with trackhub.HubLogger([], run_dir="run", if_exists="join") as guest:
            for step in range(20):
                guest.log_metrics({"shared": number, f"own/{number}": step}, step)
                if step in (9, 14):
                    guest.flush()
                    together.wait()

    if sys.argv[1] == "no flock":
        fcntl.flock = refuse
    trackhub.HubLogger, trackhub.read_run
    forking = multiprocessing.get_context("fork")
    together = forking.Barrier(65)
    jobs = [forking.Process(target=work, args=(number,)) for number in range(64)]
    for job in jobs:
        job.start()
    together.wait()
    with trackhub.HubLogger({"tensorboard": {"log_dir": "board"}}, run_dir="run", close_timeout=120) as logger:
        logger.log_metrics({"loss": 1}, 1)
        together.wait()
    for job in jobs:
        job.join()
    sys.exit(any(job.exitcode for job in jobs))
"""


@pytest.mark.parametrize("locks", ["flock", "no flock"])
def test_64_guests_arrive_once_before_with_and_after_the_owner(locks):
    done = run_script(CROWD, locks)
    assert done.returncode == 0, done.stderr
    run, stored = read_run("run"), read_tensorboard("board")
    assert sorted(curve(run, "shared")) == [(step, number) for step in range(20) for number in range(64)]
    assert {key: sorted(points(stored, key)) for key in run.scalars} == {
        key: sorted(curve(run, key)) for key in run.scalars
    }


def test_a_link_among_the_logs_is_not_followed():
    with join() as guest:
        log_steps(guest, [1])
    (log,) = RunFolder("run").guest_logs()
    Path("run", log.name).rename("outside.jsonl")
    os.symlink(Path("outside.jsonl").resolve(), Path("run", log.name))
    assert not read_run("run").scalars and b"loss" in everything_in(".")


@pytest.mark.parametrize("seed", range(8))
def test_random_histories_match_a_plain_model_for_every_reader(seed):
    """A child's points go with the owner's branch. A job's stay up to the step at which the branches part."""
    rng = random.Random(seed)
    logger, job = own(), join()
    child = pickle.loads(pickle.dumps(logger))
    curves, overviews = RunReader(RunFolder("run"), lambda key: True), OverviewReader(RunFolder("run"))
    branch, episodes, scores, checkpoints = [], [], [], []
    for value in range(1, 80):
        action = rng.choice(["train"] * 5 + ["episode", "score"] * 2 + ["save", "resume", "requeue"])
        if action == "train" or not branch:
            branch = [*branch, (len(branch) + 1, value)]
            logger.log_metrics({"loss": value}, len(branch))
        elif action == "episode":
            episodes = [*episodes, (rng.randrange(3), value)]
            child.log_metrics({"episodes": value}, episodes[-1][0])
        elif action == "score":
            scores.append((branch[: rng.randint(1, len(branch))], value))
            job.log_metrics({"score": value}, len(scores[-1][0]))
            job.flush()
        elif action == "save":
            checkpoints.append((logger.state_dict(), branch, episodes))
        elif checkpoints:
            if action == "requeue":
                logger.close(status="killed")
                child.close()
                logger = own()
                child = pickle.loads(pickle.dumps(logger))
            mark, branch, episodes = rng.choice(checkpoints)
            logger.load_state_dict(mark)
            branch = [*branch, (len(branch) + 1, value)]
            logger.log_metrics({"loss": value}, len(branch))
            logger.flush()
            curves.read(), overviews.read()
    for writer in (child, job, logger):
        writer.close()
    kept = [(len(scored), value) for scored, value in scores if scored == branch[: len(scored)]]
    expected = {"loss": branch, "episodes": sorted(episodes), "score": sorted(kept)}
    followed, overview = curves.read(), overviews.read()
    shutil.rmtree(Path("run", CACHE_FOLDER))
    for run in (followed, read_run("run")):
        assert {key: curve(run, key) for key in run.scalars} == {key: kept for key, kept in expected.items() if kept}
    assert {key: outline.last[::-1] for key, outline in overview.logged.items()} == {
        key: kept[-1] for key, kept in expected.items() if kept
    }


@pytest.mark.parametrize(("died_in", "says"), [(7, "nothing"), (7, "rewind"), (5, "rewind")])
@pytest.mark.parametrize("scale", [1, 1000])
def test_a_checkpoint_without_a_mark_supersedes_the_rollout_that_followed_it(died_in, says, scale):
    def train(updates, status):
        backend = {"tensorboard": {"log_dir": "board"}}
        with own(backend) as logger, pickle.loads(pickle.dumps(logger)) as actor:
            if updates[0] > 1 and says == "rewind":
                logger.rewind(4)
            for update in updates:
                actor.log_metrics({"return": update * scale}, update * scale)
                if (update, status) != (died_in, "killed"):
                    logger.log_metrics({"loss": update}, update)
                actor.log_metrics({"score": update}, update)
            actor.flush()
            logger.close(status=status)

    train(range(1, died_in + 1), "killed")
    train(range(5, 9), "finished")
    expected = {"return": identity(range(scale, 9 * scale, scale)), "score": identity(range(1, 9))}
    for key, points_in_force in expected.items():
        assert curve("run", key) == points(read_tensorboard("board"), key) == points_in_force
