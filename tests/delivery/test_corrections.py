"""A tracker shows what `read_run` shows, whatever the resumes and wherever delivery is cut off."""

import random
from pathlib import Path

import pytest

from tests.backends.readers import mlflow_run, read_mlflow, read_tensorboard
from tests.helpers import curve, identity, log_steps, points
from trackhub import Backend, BaseLogger, HubLogger, read_run
from trackhub.delivery import successors, transfer
from trackhub.delivery.feed import JournalFeed
from trackhub.delivery.sync import ExitCode, Sync
from trackhub.delivery.target import Target
from trackhub.journal.folder import RunFolder
from trackhub.journal.reader import end_position
from trackhub.testing import MemoryBackend


class Killed(BaseException):
    pass


class Server:
    """Runs by id. A point that comes again with the same time is stored once."""

    def __init__(self):
        self.runs, self.log, self.calls_left = {}, [], None

    def call(self):
        if self.calls_left is not None:
            self.calls_left -= 1
            if self.calls_left < 0:
                raise Killed

    @property
    def current(self):
        (run,) = [run for run in self.runs.values() if "abandoned" not in run["tags"]]
        return run

    def curves(self):
        found = {}
        for key, step, _, value in sorted(self.current["points"]):
            found.setdefault(key, []).append((step, value))
        return found


class Plugin(Backend):
    """It knows nothing of corrections."""

    batch_points = 3

    def __init__(self, server):
        self.server = server

    @classmethod
    def locate(cls, options):
        return {}

    def open(self, run):
        self.server.call()
        empty = {"points": set(), "tags": [], "files": [], "texts": [], "params": {}}
        self.run = self.server.runs.setdefault(run.id, empty)
        self.server.call()

    def write_scalars(self, batch):
        new = [(key, record.step, record.time, value) for record in batch for key, value in record.values.items()]
        self.run["points"].update(new)
        self.server.log += [(step, value) for _, step, _, value in new]
        self.server.call()

    def write_params(self, params):
        self.run["params"] |= params.values

    def write_text(self, text):
        self.run["texts"].append((text.key, text.step, text.text))
        self.server.call()

    def write_labels(self, labels):
        self.run.update(tags=labels.tags, name=labels.name, notes=labels.notes)
        self.server.call()

    def write_artifact(self, artifact):
        self.run["files"].append(artifact.key)

    def close(self, status):
        self.server.call()
        self.run["status"] = status


class InAnyOrder(Plugin):
    takes_any_order = True


class InPlace(InAnyOrder):
    def take_back(self, first_steps, results):
        self.run["points"] -= {point for point in self.run["points"] if point[1] >= first_steps.get(point[0], 1e99)}
        self.server.call()

    def take_back_media(self, first_steps):
        self.run["texts"] = [text for text in self.run["texts"] if text[1] < first_steps.get(text[0], 1e99)]
        self.server.call()


def open_run(backends=(), **options):
    return BaseLogger(*backends, run_dir="run", provenance=False, **options)


def train(logger, first, last, value):
    logger.rewind(first - 1)
    for step in range(first, last + 1):
        logger.log_metrics({"loss": value}, step)


def deliver(backend, status):
    """One delivery on this thread, which a kill ends with no cleaning up."""
    folder = RunFolder("run")
    feed = JournalFeed(folder, folder.read_manifest().id, Target.of(backend))
    try:
        feed.claim()
        feed.open()
        list(feed.deliver(end_position(folder), status))
        feed.close(status, None)
    except Killed:
        pass
    finally:
        feed.let_go()


@pytest.mark.parametrize("kind", [Plugin, InAnyOrder, InPlace])
@pytest.mark.parametrize("seed", [*range(6), 24, 49, 97])
def test_random_resumes_and_kills_leave_one_current_run_with_the_curves_in_force(kind, seed):
    rng, server = random.Random(seed), Server()
    step, marks = 0, []
    with open_run() as logger:
        for number in range(60):
            action = rng.choice(["train"] * 8 + ["save", "save", "resume", "deliver", "kill"])
            if action == "train":
                step += 1
                logger.log_metrics({"loss": rng.choice([1] * 9 + [2]), "same": 0}, step)
                logger.log_metrics({"tokens": 0}, 100 * step)
                logger.log_text(rng.choice("ab"), str(number), rng.choice([step, step, 0]))
            elif action == "save":
                marks.append((logger.state_dict(), step))
            elif action == "resume" and marks:
                mark, step = rng.choice(marks)
                logger.load_state_dict(mark)
            else:
                logger.flush()
                server.calls_left = rng.randrange(12) if action == "kill" else None
                deliver(kind(server), "running")
    for server.calls_left in (rng.randrange(6), rng.randrange(12), None):
        deliver(kind(server), "finished")
    run = read_run("run")
    assert server.curves() == {key: curve(run, key) for key in run.scalars}
    assert server.current["status"] == "finished"
    if kind is InPlace:
        texts = [(key, text.step, text.text) for key, series in run.texts.items() for text in series]
        assert (len(server.runs), sorted(server.current["texts"])) == (1, sorted(texts))


def test_what_was_superseded_before_it_was_sent_is_never_sent():
    for first, last, value in [(1, 5, 9), (3, 4, 1)]:
        with open_run(params={"lr": value}) as logger:
            train(logger, first, last, value)
    server = Server()
    assert Sync(RunFolder("run"), [Target.of(Plugin(server))]).finish(60) == ExitCode.ARRIVED
    assert (server.log, len(server.runs), server.current["params"]) == (curve("run", "loss"), 1, {"lr": 1})


def test_points_that_come_out_the_same_are_not_sent_again():
    server = Server()
    for first, last in [(1, 6), (3, 8)]:
        with open_run([Plugin(server)]) as logger:
            train(logger, first, last, float("inf"))
    assert ([step for step, _ in server.log], len(server.runs)) == (list(range(1, 9)), 1)


def test_the_earlier_run_is_renamed_and_keeps_the_large_files(monkeypatch):
    monkeypatch.setattr(successors, "LARGE_FILE", 100)
    server = Server()
    Path("small").write_bytes(b"1"), Path("large").write_bytes(bytes(101))
    with open_run([Plugin(server)], name="job") as logger:
        train(logger, 1, 1, 1)
        logger.log_artifact("small", step=1), logger.log_artifact("large", step=1)
        train(logger, 2, 5, 1)
        logger.flush()
        train(logger, 3, 4, 2)
        logger.log_artifact("large", name="later")
    earlier, current = server.runs.values()
    assert (earlier["name"], earlier["status"], earlier["files"]) == ("job (abandoned 1)", "killed", ["small", "large"])
    assert list(server.runs)[1] in earlier["notes"] and "after step 2" in earlier["notes"]
    assert (current["status"], current["files"]) == ("finished", ["small", "later"])


def test_live_points_go_before_the_history():
    server = Server()
    for first, last, value in [(1, 9, 1), (8, 9, 2)]:
        server.log.clear()
        with open_run([InAnyOrder(server)]) as logger:
            train(logger, first, last, value)
    assert server.log == [(8, 2), (9, 2), *((step, 1) for step in range(1, 8))]


def test_a_superseded_result_goes():
    backend = MemoryBackend()
    with open_run([backend]) as logger:
        log_steps(logger, [1, 2])
        logger.log_summary({"kept": 1})
        mark = logger.state_dict()
        logger.log_summary({"kept": 2, "test": 0.9})
    with open_run([backend]) as logger:
        logger.load_state_dict(mark)
        log_steps(logger, [3])
    assert backend.params == {"summary.kept": 1, "summary.test": None}


def test_tensorboard_gets_a_curve_that_goes_back_in_the_order_of_its_steps():
    with HubLogger({"tensorboard": {"log_dir": "board"}}, run_dir="run") as logger:
        for steps in ([2, 3], [0], [4, 1]):
            log_steps(logger, steps)
            logger.flush()
    assert points(read_tensorboard("board"), "loss") == identity(range(5))


def mlflow_job(url, first, last, lr, **options):
    with HubLogger({"mlflow": {"tracking_uri": url, **options}}, run_dir="run", params={"lr": lr}) as logger:
        train(logger, first, last, lr)
    return read_run("run")


@pytest.mark.parametrize("has_users_file", [False, True])
def test_mlflow_bins_the_earlier_run_if_the_successor_has_all_that_it_had(mlflow_server, has_users_file):
    client, earlier = mlflow_run(mlflow_server.url, mlflow_job(mlflow_server.url, 1, 5, 9.0))
    earlier_id = earlier.info.run_id
    client.log_param(earlier_id, "own", "param"), client.log_metric(earlier_id, "own", 3, step=7)
    if has_users_file:
        client.log_text(earlier_id, "weights", "model/weights.txt")
    run = mlflow_job(mlflow_server.url, 3, 4, 0.5)
    _, current = mlflow_run(mlflow_server.url, run)
    assert (current.data.params, current.data.metrics) == ({"lr": "0.5", "own": "param"}, {"loss": 0.5, "own": 3})
    assert points(read_mlflow(mlflow_server.url, run), "loss") == curve(run, "loss")
    earlier = client.get_run(earlier_id)
    assert (earlier.info.run_name, current.info.run_name) == ("run (abandoned 1)", "run")
    assert earlier.info.lifecycle_stage == ("active" if has_users_file else "deleted")
    assert earlier.data.tags["trackhub.successor"] == current.info.run_id


def test_mlflow_gets_a_param_that_changes_by_the_end(mlflow_server):
    with HubLogger({"mlflow": {"tracking_uri": mlflow_server.url}}, run_dir="run") as logger:
        for value in (9, 3, 1):
            logger.log_params({"batch": value})
            logger.log_metrics({"loss": value}, 1)
            logger.log_metrics({"loss": value / 2}, 1)
            logger.flush()
    _, current = mlflow_run(mlflow_server.url, read_run("run"))
    assert (current.data.params, current.data.metrics) == ({"batch": "1"}, {"loss": 0.5})


def test_a_run_whose_id_the_user_chose_is_tagged_and_never_replaced(mlflow_server, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setattr(transfer, "LONGEST_TURN", 0)
    client = MlflowClient(mlflow_server.url)
    run_id = client.create_run("0").info.run_id
    for first, last, lr in [(1, 5, 9.0), (3, 4, 0.5)]:
        mlflow_job(mlflow_server.url, first, last, lr, run_id=run_id)
    remote = client.get_run(run_id)
    assert (remote.info.lifecycle_stage, remote.data.tags["mixed-after-step"]) == ("active", "2")
    assert (len(client.get_metric_history(run_id, "loss")), remote.data.tags["current.lr"]) == (7, "0.5")
