"""What a user relies on, whichever of Neptune and Polyaxon is the tracker."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import trackhub
from tests.backends.readers import files_below
from tests.servers import free_port
from trackhub.cli.main import main

SECRETS = [f"made-up-secret-{place}" for place in ("flag", "equals", "environment", "option", "label")]
SCRIPT = """
import json, os, random, signal, sys
import trackhub

def process():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGABRT)]
    return sys.stdout, sys.stderr, sys.excepthook, handlers, random.getstate()

def started():
    return trackhub.HubLogger(json.loads(os.environ["CHOICE"]), run_dir="run", close_timeout=int(os.environ["WAIT"]))

"""


def run_script(choice, body, wait=300):
    Path("script.py").write_text(SCRIPT + body)
    environment = os.environ | {"CHOICE": json.dumps(choice), "WAIT": str(wait), "SERVICE_TOKEN": SECRETS[2]}
    command = [sys.executable, "script.py", "--api-key", SECRETS[0], f"--token={SECRETS[1]}"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)


def curve(stored, key="loss"):
    return [(point.step, point.value) for point in stored.scalars[key]]


def assert_no_secret(*more):
    for path, content in files_below(".").items():
        assert not [secret for secret in [*SECRETS, *more] if secret.encode() in content], path


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
class Promises:
    """A subclass gives `name`, `helper`, `read`, `offline`, `secret_option`, `slash` and `online(url)`."""

    def test_the_helper_logs_a_trainer_and_its_evaluator(self):
        trainer = trackhub.Engine(lambda engine, batch: {"loss": batch / 2})
        evaluator = trackhub.Engine(lambda engine, batch: engine.state.metrics.update(accuracy=trainer.state.epoch))
        trainer.add_event_handler(trackhub.Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
        with type(self).helper(trainer, None, evaluator, 2, run_dir="run", **self.offline):
            trainer.run([1, 2], max_epochs=2)
        stored = self.read("run")
        assert curve(stored, f"training{self.slash}loss") == [(2, 1), (4, 1)]
        assert curve(stored, f"validation{self.slash}accuracy") == [(2, 1), (4, 2)]
        assert stored.status == "finished"

    def test_a_crash_and_a_resume_in_a_new_process(self):
        choice = {self.name: self.offline | {self.secret_option: SECRETS[3], "description": f"password={SECRETS[4]}"}}
        crash = """
before = process()
with started() as logger:
    logger.log_metrics({"loss": 1}, 1)
    print(sys.argv, os.environ["SERVICE_TOKEN"])
assert process() == before
logger = started()
logger.log_metrics({"loss": 2}, 2)
raise KeyError(sys.argv)
"""
        result = run_script(choice, crash)
        assert result.returncode == 1 and "KeyError" in result.stderr, result.stderr
        assert self.read("run").status == "failed"
        resume = """
logger = started()
logger.log_metrics({"loss": 3}, 3)
logger.flush()
logger.log_metrics({"loss": 4}, 4)
signal.raise_signal(signal.SIGTERM)
"""
        assert run_script(choice, resume).returncode == -signal.SIGTERM
        stored = self.read("run")
        assert (curve(stored), stored.status) == ([(1, 1), (2, 2), (3, 3), (4, 4)], "killed")
        assert_no_secret()
        assert sorted(os.listdir()) == ["run", "script.py"]

    def test_a_server_that_is_down_holds_up_neither_training_nor_the_exit(self):
        options = self.online(f"http://127.0.0.1:{free_port()}")
        # Neptune's client is silent for a minute. Polyaxon's fails at once, which a busy machine may take long to see.
        waiting = f"trackhub.Backend.open_wait = {5 if self.name == 'neptune' else 120}\n"
        result = run_script({self.name: options}, waiting + "started().log_metrics({'loss': 1}, 1)", wait=1)
        assert result.returncode == 0, result.stderr
        assert result.stderr.count("TrackhubWarning") == 1
        assert "did not reach" in result.stderr and "trackhub sync" in result.stderr
        assert trackhub.read_run("run").scalars["loss"].steps.tolist() == [1]
        assert_no_secret(options[self.secret_option])

    def sync(self):
        options = [f"--option={key}={json.dumps(value)}" for key, value in self.offline.items()]
        return main(["sync", "run", "--to", self.name, *options])

    def record(self, step):
        with trackhub.HubLogger([], run_dir="run", params={"lr": 0.5}) as logger:
            logger.log_metrics({"loss": step}, step)

    def test_sync_delivers_a_run_recorded_with_no_tracker(self):
        self.record(1)
        assert self.sync() == self.sync() == 0
        stored = self.read("run")
        assert (curve(stored), stored.params, stored.status) == ([(1, 1)], {"lr": 0.5}, "finished")
        assert stored.scalars["loss"][0].time == pytest.approx(trackhub.read_run("run").scalars["loss"].times[0], 1e-12)

    def test_sync_follows_no_link_out_of_the_run_folder(self, capsys):
        self.record(1)
        self.sync()
        Path("private").write_text("mine")
        file = next(Path("run", self.name).rglob(self.data_file))
        file.unlink()
        file.symlink_to(Path("private").resolve())
        self.record(2)
        assert self.sync() == 1
        assert "holds a link" in capsys.readouterr().err and Path("private").read_text() == "mine"

    def test_manual_delivery_needs_no_sdk(self, monkeypatch):
        for module in ("neptune", "polyaxon", "traceml", "traceml.tracking"):
            monkeypatch.setitem(sys.modules, module, None)
        options = self.online("http://127.0.0.1:9")
        trackhub.HubLogger({self.name: options}, run_dir="run", delivery="manual").close()
        assert json.loads(Path("run/run.json").read_text())["backends"][0]["options"]["project"] == options["project"]
        assert_no_secret(options[self.secret_option])
