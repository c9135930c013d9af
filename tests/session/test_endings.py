"""Real processes and real signals. TensorBoard stands for the trackers, since it starts fastest."""

import os
import signal
import sys

import pytest

from tests.backends.readers import read_mlflow, read_tensorboard, read_wandb
from tests.helpers import curve, identity, points, run_script, start_script
from tests.servers import wait_for
from trackhub import HubLogger, read_run
from trackhub.cli.main import main

PRELUDE = """
import os, signal, sys, time, trackhub

def train(at_7=lambda: None, **options):
    global logger
    trainer = trackhub.Engine(lambda engine, batch: (batch == 7 and at_7()) or batch)
    logger = trackhub.setup_tb_logging("tb", trainer, log_every_iters=1, run_dir="run", **options)
    trainer.run(range(1, 11))

def fail():
    raise RuntimeError("the original error")

def send(number):
    return lambda: os.kill(os.getpid(), number)

signal.signal(signal.SIGINT, signal.default_int_handler)
"""
OWN_HANDLER = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))\n"
ENDINGS = {
    "forgotten close": ("train()", 0, "finished", 10),
    "exception": ("train(fail)", 1, "failed", 6),
    "exception after training": ("train(); fail()", 1, "failed", 10),
    "exception inside with": ("train()\nwith logger: fail()", 1, "failed", 10),
    "exception with finally": ("train()\ntry: fail()\nfinally: logger.close()", 1, "failed", 10),
    "exception turned into an exit code": ("try: train(fail)\nexcept RuntimeError: sys.exit(5)", 5, "failed", 6),
    "exit code with the logger left open": ("sys.exit(train() or 3)", 3, "failed", 10),
    "exit 0 inside with": ("train()\nwith logger: sys.exit(0)", 0, "finished", 10),
    "ctrl-c": ("train(send(signal.SIGINT))", -signal.SIGINT, "killed", 6),
    "sigterm": ("train(send(signal.SIGTERM))", -signal.SIGTERM, "killed", 6),
    "sigterm with a handler that exits": (OWN_HANDLER + "train(send(signal.SIGTERM))", 42, "killed", 6),
    "sigterm with a handler that goes on": (
        "signal.signal(signal.SIGTERM, lambda *_: None)\ntrain(send(signal.SIGTERM))",
        *(0, "killed", 10),
    ),
    "a forked child that exits": ("train(lambda: None if os.fork() and os.wait() else sys.exit(3))", 0, "finished", 10),
    "on a thread that outlives the main one": (
        "import threading\nthreading.Thread(target=train, args=[lambda: threading.main_thread().join()]).start()"
        "\nwhile 'logger' not in globals(): time.sleep(0.01)",
        *(0, "finished", 10),
    ),
    "exception in a worker process": (
        "import multiprocessing as mp\nmp.get_context('fork').Process(target=lambda: (train(), 1 / 0)).start()",
        *(0, "failed", 10),
    ),
    "in a thread pool that is not waited for": (
        "from concurrent.futures import ThreadPoolExecutor\nThreadPoolExecutor().submit(train, lambda: time.sleep(1))"
        "\nwhile 'logger' not in globals(): time.sleep(0.01)",
        *(0, "finished", 10),
    ),
    "in a forked worker": (
        "import multiprocessing as mp\nworker = mp.get_context('fork').Process(target=train)\nworker.start()",
        *(0, "finished", 10),
    ),
}


@pytest.mark.parametrize(("script", "code", "status", "last"), ENDINGS.values(), ids=ENDINGS)
def test_the_true_status_and_every_point_arrive(script, code, status, last):
    result = run_script(PRELUDE + script)
    run, stored = read_run("run"), read_tensorboard("tb")
    assert (result.returncode, run.status, stored.status) == (code, status, status), result.stderr
    assert curve(run, "training/loss") == points(stored, "training/loss") == identity(range(1, last + 1))
    assert not run.status_is_guess
    assert run.end_time and ("RuntimeError: the original error" in result.stderr) == (code == 1)


def test_the_handler_before_ours_is_back_after_close():
    # In a process of its own, since other tests' dropped loggers leave ours in place.
    result = run_script("""
        import signal, trackhub

        signal.signal(signal.SIGTERM, print)
        with trackhub.HubLogger(), trackhub.HubLogger():
            assert signal.getsignal(signal.SIGTERM) is not print
        assert signal.getsignal(signal.SIGTERM) is print
    """)
    assert result.returncode == 0, result.stderr


def start_waiting_trainer(delivery):
    wait = "lambda: print(flush=True) or time.sleep(300)"
    process = start_script(PRELUDE + f"train({wait}, delivery={delivery!r})")
    process.stdout.readline()
    wait_for(lambda: len(read_run("run").scalars.get("training/loss", [])) == 6)
    assert read_run("run").status == "running"
    return process


@pytest.mark.parametrize("delivery", ["thread", "manual"])
def test_after_kill_9_the_run_says_killed_and_sync_finishes_the_job(delivery):
    with start_waiting_trainer(delivery) as process:
        process.kill()
    assert read_run("run").status == "killed"
    assert main(["sync", "run"]) == 0
    stored = read_tensorboard("tb")
    assert (stored.status, points(stored, "training/loss")) == ("killed", identity(range(1, 7)))


def test_the_delivering_process_outlives_a_killed_trainer():
    with start_waiting_trainer("process") as process:
        process.kill()
        process.stderr.read()  # Ends when the child, which shares it, does.
    stored = read_tensorboard("tb")
    assert (stored.status, points(stored, "training/loss")) == ("killed", identity(range(1, 7)))


def test_a_forked_child_does_not_keep_a_killed_run_alive():
    script = PRELUDE + "train(lambda: print(os.fork() or time.sleep(300), flush=True) or time.sleep(300))"
    with start_script(script) as process:
        child = int(process.stdout.readline())
        try:
            process.kill()
            process.wait()
            wait_for(lambda: read_run("run").status == "killed", 30)
        finally:
            os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("ending", ["logger.close(timeout=1)", "", "os.kill(os.getpid(), signal.SIGTERM)"])
def test_a_tracker_that_never_answers_cannot_hold_the_exit(ending):
    result = run_script(f"""
        import os, signal, threading, trackhub
        from trackhub.support import shutdown
        shutdown.FLUSH_SECONDS = 0.2
        class Hung(trackhub.Backend):
            def write_scalars(self, batch):
                threading.Event().wait()
        logger = trackhub.BaseLogger(Hung(), run_dir="run", close_timeout=1)
        logger.log_metrics({{"a": 1, "b": 2}}, 1)
        {ending}
    """)
    assert result.returncode == (-signal.SIGTERM if "kill" in ending else 0)
    assert "2 points and the run's status did not reach Hung" in result.stderr and "trackhub sync " in result.stderr
    assert curve("run", "b") == [(1, 2)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_delivering_process_gets_its_secrets_off_the_command_line(proxy):
    uri = proxy.url.replace("//", "//ann:made-up-password@")
    with HubLogger({"mlflow": {"tracking_uri": uri}}, run_dir="run", delivery="process", close_timeout=120) as logger:
        logger.log_metrics({"loss": 1}, 1)
        assert logger.flush()
        with open(f"/proc/{logger._session._outlet._delivery._child.pid}/cmdline", "rb") as command:
            assert b"made-up" not in command.read()
    assert any(b'"FINISHED"' in body for _, body in proxy.requests)


@pytest.mark.parametrize(
    ("ending", "code", "status"),
    [
        ("pass", 0, "finished"),
        ("raise RuntimeError", 1, "failed"),
        ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT, "killed"),
        ("signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM, "killed"),
        ("logger.flush(); signal.raise_signal(signal.SIGKILL)", -signal.SIGKILL, "killed"),
    ],
)
def test_each_ending_reaches_mlflow_and_wandb(mlflow_server, ending, code, status):
    result = run_script(f"""
        import signal, trackhub
        signal.signal(signal.SIGINT, signal.default_int_handler)
        backends = [{{"mlflow": {{"tracking_uri": "{mlflow_server.url}"}}}}, "wandb"]
        logger = trackhub.HubLogger(backends, run_dir="run")
        for step in range(50):
            logger.log_metrics({{"loss": step}}, step)
        {ending}
    """)
    assert result.returncode == code, result.stderr
    if code == -signal.SIGKILL:
        assert main(["sync", "run"]) == 0
    run = read_run("run")
    mlflow, wandb = read_mlflow(mlflow_server.url, run), read_wandb("run", run.id)
    assert (mlflow.status, wandb.status) == (status, status.replace("killed", "failed"))
    assert points(mlflow, "loss") == sorted(set(points(wandb, "loss"))) == identity(range(50))
