"""What Visdom's and ClearML's tests share: the promises of a tracker that is reached over HTTP."""

import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import trackhub
from tests.helpers import everything_in, identity, log_steps, points
from tests.servers import wait_for
from trackhub import BaseLogger, HubLogger, TrackhubWarning, read_run
from trackhub.cli.main import main

MARKER = "made-up-marker"
SECOND_PROCESS = """
import builtins, json, random, signal, sys
import numpy
from trackhub import HubLogger

def process():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGSEGV, signal.SIGABRT)]
    hooks = [sys.stdout, sys.stderr, sys.exit, builtins.__import__]
    return [*handlers, sys.excepthook], hooks, random.getstate(), repr(numpy.random.get_state())

before = process()
with HubLogger(json.loads(sys.argv[1]), run_dir="run", close_timeout=120) as logger:
    logger.log_params({"command": sys.argv[2:]})
    logger.log_metrics({"loss": 3}, 3)
    assert logger.flush() and process()[1] == before[1]
assert process() == before

logger = HubLogger(json.loads(sys.argv[1]), run_dir="stuck", close_timeout=1)
logger.log_metrics({"never answered": 1}, 1)
"""


def curve(stored, key="loss"):
    return points(stored, key)


def line(last):
    return identity(range(1, last + 1))


def log_line(logger, last):
    log_steps(logger, range(1, last + 1))


def run_script(script, *arguments, **variables):
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def train(setup, **options):
    """Two epochs of four steps through a set-up helper, with an evaluator and an optimizer."""
    import torch

    trainer = trackhub.Engine(lambda engine, batch: {"loss": engine.state.iteration})
    evaluator = trackhub.Engine(lambda engine, batch: engine.state.metrics.update(accuracy=trainer.state.epoch))
    trainer.add_event_handler(trackhub.Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    with setup(trainer, optimizer, evaluator, 4, run_dir="run", close_timeout=120, **options) as logger:
        trainer.run(range(4), max_epochs=2)
    return logger


TRAINED = {
    "training/loss": [(4, 4), (8, 8)],
    "validation/accuracy": [(4, 1), (8, 2)],
    "lr/group_0": [(4, 0.5), (8, 0.5)],
}


class OverHttp:
    """A subclass sets `name`, and, in a fixture, `proxy` and the `options` that lead through it."""

    sdk_call = ""
    """A last line for the process whose requests are never answered."""

    def stored(self, run):
        raise NotImplementedError

    def logger(self, run_dir="run"):
        return HubLogger({self.name: self.options}, run_dir=run_dir, close_timeout=120)

    def sync(self, *arguments):
        return main(["sync", "run", "--timeout=120", *arguments])

    @pytest.mark.parametrize("fault", [500, 503, 429, "drop"])
    def test_an_outage_from_the_start_warns_once_and_loses_nothing(self, fault):
        self.proxy.fault = lambda path, body: fault
        with pytest.warns(TrackhubWarning) as caught, self.logger() as logger:
            log_line(logger, 30)
            assert not logger.flush()
            self.proxy.fault = lambda path, body: None
        told = [str(item.message) for item in caught if "has not answered yet" not in str(item.message)]
        assert ["cannot be reached" in text for text in told] == [True, False] and "recovered" in told[1]
        stored = self.stored(read_run("run"))
        assert (curve(stored), stored.status) == (line(30), "finished")

    @pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
    def test_the_first_reply_to_each_request_may_be_lost(self, monkeypatch):
        monkeypatch.setattr("trackhub.delivery.worker.FIRST_RETRY", 0.001)
        monkeypatch.setattr("trackhub.delivery.worker.LONGEST_RETRY_AT_THE_END", 0.01)
        self.proxy.fault = lambda path, body: (
            "drop" if self.proxy.requests.count((path, body)) == 1 and b"Content-Disposition" not in body else None
        )
        with self.logger() as logger:
            logger.log_params({"lr": 0.1})
            log_line(logger, 300)
            for step in (301, 302):
                logger.log_image("sample", np.full((2, 2), step % 256, np.uint8), step)
                logger.log_metrics({"loss": step}, step)
        stored = self.stored(read_run("run"))
        assert (curve(stored), stored.params, stored.status) == (line(302), {"lr": "0.1"}, "finished")
        assert len(stored.images) == 2

    def test_refused_access_keeps_everything_for_sync(self, capsys):
        with pytest.warns(TrackhubWarning, match=f"{self.name}.*refuses delivery.*401"), self.logger() as logger:
            wait_for(logger.flush)
            self.proxy.fault = lambda path, body: 401
            log_line(logger, 20)
        assert "20 points and the run's status did not reach" in capsys.readouterr().err
        self.proxy.fault = lambda path, body: None
        assert self.sync() == 0
        assert curve(self.stored(read_run("run"))) == line(20)

        logger = BaseLogger(run_dir="run", params={"lr": 0.1})
        log_line(logger, 50)
        logger.close(status="killed")
        command = [f"--to={self.name}", *(f"--option={key}={value}" for key, value in self.options.items())]
        assert self.sync(*command) == 0
        sent = len(self.proxy.requests)
        assert (self.sync(*command), len(self.proxy.requests)) == (0, sent)
        stored = self.stored(read_run("run"))
        assert (curve(stored), stored.params, stored.status) == (line(50), {"lr": "0.1"}, "killed")

    def test_a_new_process_resumes_keeps_its_hooks_and_secrets_and_exits(self):
        with self.logger() as logger:
            log_line(logger, 2)
        released = threading.Event()
        self.proxy.fault = lambda path, body: released.wait(600) and None if b"never answered" in body else None
        try:
            secrets = ["--api-key", f"{MARKER}-1", f"--token={MARKER}-2"]
            script, backends = SECOND_PROCESS + self.sdk_call, json.dumps({self.name: self.options})
            done = run_script(script, backends, *secrets, MY_TOKEN=f"{MARKER}-3")
        finally:
            released.set()
        assert "did not reach" in done.stderr and not done.stdout
        stored = self.stored(read_run("run"))
        assert (curve(stored), stored.status) == (line(3), "finished") and "--api-key" in stored.params["command"]
        assert not [path for path, body in self.proxy.requests if MARKER in path or MARKER.encode() in body]
        assert b"made-up" not in everything_in("run")
