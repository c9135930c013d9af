import math
import os
import random
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import mlflow
import pytest

from tests.backends.readers import mlflow_run, read_mlflow
from tests.helpers import everything_in, identity, log_steps, points, run_script
from trackhub import HubLogger, MLflowLogger, TrackhubWarning, read_run
from trackhub.backends.mlflow import MLflowBackend
from trackhub.cli.main import main
from trackhub.testing import BackendContract


class TestContract(BackendContract):
    lacks = {"infinity", "rewind"}

    @pytest.fixture(autouse=True)
    def server(self, mlflow_server):
        self.url = mlflow_server.url

    def make_backend(self, folder):
        return MLflowBackend(self.url)

    def read_back(self, folder, run):
        return read_mlflow(self.url, run, artifacts=True)


@pytest.fixture(autouse=True)
def no_address_is_left_behind():
    yield
    assert (mlflow.active_run(), mlflow.is_tracking_uri_set()) == (None, False)


def test_with_no_options_it_works_on_local_sqlite():
    with MLflowLogger(run_dir="run") as logger:
        log_steps(logger, [1])
    assert points(read_mlflow(f"sqlite:///{Path('mlflow.db').resolve()}", read_run("run")), "loss") == [(1, 1)]


def test_the_users_own_calls_follow_a_training_that_starts_over(mlflow_server):
    for value in (1, 2):
        with MLflowLogger(mlflow_server.url, run_dir="run") as logger:
            log_steps(logger, [1, 2])
            mlflow.log_param("global", value)
            logger.set_tag("own", value)
    for run, value in [("run~1", "1"), ("run", "2")]:
        _, remote = mlflow_run(mlflow_server.url, read_run(run))
        assert (remote.data.params["global"], remote.data.tags["own"]) == (value, value)


def test_a_late_score_leaves_the_end_time(mlflow_server):
    endings = []
    for key, status in [("loss", "failed"), ("score", "finished")]:
        logger = MLflowLogger(mlflow_server.url, run_dir="run")
        log_steps(logger, [1, 2], key)
        logger.close(status=status)
        _, remote = mlflow_run(mlflow_server.url, read_run("run"))
        endings.append((remote.info.status, remote.info.end_time))
    assert endings[0] == endings[1] and endings[0][0] == "FAILED"


@pytest.mark.filterwarnings("error::trackhub.TrackhubWarning")
@pytest.mark.parametrize("how", ["started", "new id", "same id"])
@pytest.mark.parametrize(
    "make", [MLflowLogger, lambda url, **more: HubLogger({"mlflow": {"tracking_uri": url}}, **more)]
)
def test_a_run_that_the_user_provides_holds_one_training(mlflow_server, monkeypatch, how, make):
    client, ids = mlflow.MlflowClient(mlflow_server.url), []
    for value in (1, 2):
        monkeypatch.setattr("trackhub.backends.identity._holders", {})  # Each is a process of its own.
        ids.append(ids[0] if ids and how == "same id" else client.create_run("0").info.run_id)
        with ExitStack() as stack:
            if how == "started":
                mlflow.set_tracking_uri(mlflow_server.url)
                stack.callback(mlflow.set_tracking_uri, None)
                stack.enter_context(mlflow.start_run(ids[-1]))
            else:
                monkeypatch.setenv("MLFLOW_RUN_ID", ids[-1])
            logger = stack.enter_context(make(mlflow_server.url, run_dir="run"))
            for step in (1, 2):
                logger.log_metrics({"loss": value}, step)
    if how == "same id":
        ids[1] = mlflow_run(mlflow_server.url, read_run("run"))[1].info.run_id
    assert [[point.value for point in client.get_metric_history(one, "loss")] for one in ids] == [[1, 1], [2, 2]]
    assert main(["sync", "run~1"]) == 0
    assert [len(client.get_metric_history(one, "loss")) for one in ids] == [2, 2]


def test_options_and_the_users_own_calls(mlflow_server):
    tags = {"team": "vision", "api_key": "made-up"}
    with MLflowLogger(mlflow_server.url, experiment_name="digits", run_name="first", tags=tags, run_dir="run") as first:
        with MLflowLogger(mlflow_server.url, run_dir="other") as second:
            second.log_param("whose", "second")
        mlflow.log_param("whose", "first")
        first.set_tag("direct", "yes")
        with pytest.raises(TypeError):
            first.log_text("MLflow's own order: the text", "then/the/file.txt")
    client, remote = mlflow_run(mlflow_server.url, read_run("run"))
    assert (remote.info.run_name, client.get_experiment(remote.info.experiment_id).name) == ("first", "digits")
    assert {"team": "vision", "api_key": "***", "direct": "yes"}.items() <= remote.data.tags.items()
    assert remote.data.params == {"whose": "first"}
    assert read_mlflow(mlflow_server.url, read_run("other")).params == {"whose": "second"}


def test_a_run_that_the_user_started_is_adopted_and_never_ended(mlflow_server):
    mlflow.set_tracking_uri(mlflow_server.url)
    try:
        with mlflow.start_run() as own:
            with MLflowLogger(run_dir="run") as logger:
                log_steps(logger, [1])
            assert main(["sync", "run", "--restart"]) == 0
            remote = mlflow.get_run(own.info.run_id)
            assert (remote.info.status, remote.data.metrics) == ("RUNNING", {"loss": 1})
    finally:
        mlflow.set_tracking_uri(None)


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
@pytest.mark.parametrize("in_one_process", [True, False])
def test_later_trials_in_the_users_run_are_nested_in_it(mlflow_server, monkeypatch, in_one_process):
    mlflow.set_tracking_uri(mlflow_server.url)
    try:
        with mlflow.start_run() as own:
            for trial in (1, 2):
                if not in_one_process:
                    monkeypatch.setattr("trackhub.backends.identity._holders", {})
                with MLflowLogger(run_dir=f"trial{trial}") as logger:
                    log_steps(logger, [trial])
                    mlflow.log_param("whose", trial)
            assert mlflow.active_run() is own
        first, second = mlflow.get_run(own.info.run_id), mlflow_run(mlflow_server.url, read_run("trial2"))[1]
    finally:
        mlflow.set_tracking_uri(None)
    assert [(run.data.params["whose"], run.data.metrics["loss"]) for run in (first, second)] == [("1", 1), ("2", 2)]
    assert (second.data.tags["mlflow.parentRunId"], second.info.status) == (own.info.run_id, "FINISHED")


def test_a_given_run_id_is_continued_and_a_wrong_one_raises(mlflow_server):
    client = mlflow.MlflowClient(mlflow_server.url)
    run_id = client.create_run("0").info.run_id
    with MLflowLogger(mlflow_server.url, run_id=run_id) as logger:
        log_steps(logger, [1])
    assert (client.get_run(run_id).info.status, client.get_run(run_id).data.metrics) == ("FINISHED", {"loss": 1})
    with pytest.raises(ValueError, match="0123"):
        MLflowLogger(mlflow_server.url, run_id="0123").close()
    with pytest.raises(ValueError, match="nonsense"):
        MLflowLogger("nonsense://x").close()


def test_one_run_feeds_two_places(mlflow_server):
    places = [{"mlflow": {"tracking_uri": mlflow_server.url, "experiment_name": name}} for name in ("left", "right")]
    with HubLogger(places, run_dir="run") as logger:
        log_steps(logger, [1])
    found = mlflow.MlflowClient(mlflow_server.url)
    for name in ("left", "right"):
        (remote,) = found.search_runs([found.get_experiment_by_name(name).experiment_id])
        assert remote.data.metrics == {"loss": 1}


def test_what_mlflow_cannot_take_as_it_is_gets_one_warning_each(mlflow_server):
    with pytest.warns(TrackhubWarning) as caught, MLflowLogger(mlflow_server.url, run_dir="run") as logger:
        for step, epochs in enumerate([10, 20, 10]):
            logger.log_params({"epochs": epochs, "long": "x" * 10_000})
            logger.log_metrics({"AP@50": 1, "up": math.inf}, step)
            logger.flush()
    said = [str(item.message) for item in caught if item.category is TrackhubWarning]
    assert [sum(word in message for message in said) for word in ("'AP@50'", "infinity")] == [1, 1]
    stored = read_mlflow(mlflow_server.url, read_run("run"), artifacts=True)
    assert stored.params["epochs"] == "10" and stored.params["long"].endswith("params/long.txt)")
    assert stored.files["params/long.txt"] == b"x" * 10_000


def test_no_secret_reaches_a_file_or_a_request(proxy):
    script = """
        import os, sys, trackhub
        params = {"argv": sys.argv, "command": " ".join(sys.argv), "env": dict(os.environ)}
        with trackhub.HubLogger({"mlflow": {"tracking_uri": sys.argv[1]}, "tensorboard": {}}, run_dir="run") as logger:
            logger.log_params(params)
    """
    uri = proxy.url.replace("//", "//ann:made-up-1@")
    result = run_script(
        script, uri, "--token", "made-up-2", "--api-key=made-up-3", env=os.environ | {"A_TOKEN": "made-up-4"}
    )
    bodies = b"".join(body for _, body in proxy.requests)
    assert result.returncode == 0 and b"--token" in bodies
    assert b"made-up" not in bodies + everything_in("run") + result.stderr.encode()


def test_a_resume_under_another_run_of_the_users_gives_that_one_everything(mlflow_server):
    mlflow.set_tracking_uri(mlflow_server.url)
    try:
        with pytest.warns(TrackhubWarning, match="sent again"):
            for step in (1, 2):
                with mlflow.start_run() as own, MLflowLogger(run_dir="run") as logger:
                    log_steps(logger, [step])
        assert [point.step for point in mlflow.MlflowClient().get_metric_history(own.info.run_id, "loss")] == [1, 2]
    finally:
        mlflow.set_tracking_uri(None)


def test_the_project_is_the_experiment_and_the_options_name_and_tags_stay(mlflow_server, capsys):
    options = {"run_name": "given", "tags": {"team": "vision"}, "project": "labelled", "group": "g"}
    MLflowLogger(mlflow_server.url, run_dir="run", **options).close()
    client, remote = mlflow_run(mlflow_server.url, run := read_run("run"))
    stored = read_mlflow(mlflow_server.url, run, artifacts=True)
    assert client.get_experiment(remote.info.experiment_id).name == "labelled"
    assert (stored.labels["name"], stored.labels["tags"], stored.texts) == ("given", ["team=vision"], [])
    assert f"/#/experiments/{remote.info.experiment_id}/runs/{remote.info.run_id}" in capsys.readouterr().err
    with pytest.warns(TrackhubWarning, match="send both 'one' and 'two'"):
        for name in ("one", "two"):
            MLflowLogger(mlflow_server.url, run_id=remote.info.run_id, run_dir=name).close()


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
def test_a_proxys_empty_reply_is_no_success(mlflow_server, proxy, monkeypatch):
    answered = set()

    class EmptyAtFirst(proxy.RequestHandlerClass):
        def do_POST(self):
            if self.path in answered:
                return self.forward()
            answered.add(self.path)
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            return self.end_headers()

    monkeypatch.setattr("trackhub.delivery.worker.FIRST_RETRY", 0.001)
    with MLflowLogger(proxy.url, run_dir="run") as logger:
        assert logger.flush()
        proxy.RequestHandlerClass = EmptyAtFirst
        logger.log_params({"lr": 0.1})
        log_steps(logger, range(5))
    stored = read_mlflow(mlflow_server.url, read_run("run"), artifacts=True)
    assert (points(stored, "loss"), stored.params) == (identity(range(5)), {"lr": "0.1"})
    assert stored.status == "finished" and len(answered) == 2


def test_a_param_that_is_always_refused_blocks_no_curve(mlflow_server, proxy, monkeypatch):
    monkeypatch.setattr("trackhub.delivery.worker.FIRST_RETRY", 0.001)
    proxy.fault = lambda path, body: 500 if b"unwelcome" in body else None
    params = {"unwelcome": 1, "lr": 0.1}
    with pytest.warns(TrackhubWarning) as caught, MLflowLogger(proxy.url, run_dir="run", params=params) as logger:
        log_steps(logger, range(100))
    stored = read_mlflow(mlflow_server.url, read_run("run"))
    assert (points(stored, "loss"), stored.params, stored.status) == (identity(range(100)), {"lr": "0.1"}, "finished")
    assert any("'unwelcome' keeps failing" in str(item.message) for item in caught)


def test_a_run_id_from_the_environment_serves_one_run(mlflow_server, monkeypatch):
    client = mlflow.MlflowClient(mlflow_server.url)
    given = client.create_run("0").info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", given)
    for step, fold in enumerate(["first", "second", "first"]):
        with MLflowLogger(mlflow_server.url, run_dir=fold) as logger:
            log_steps(logger, [step])
    monkeypatch.delenv("MLFLOW_RUN_ID")
    assert main(["sync", "second", "--restart"]) == 0
    assert sorted(point.step for point in client.get_metric_history(given, "loss")) == [0, 2]
    assert points(read_mlflow(mlflow_server.url, read_run("second")), "loss") == [(1, 1)]


def test_each_thread_has_its_own_active_run(mlflow_server):
    both = threading.Barrier(2, timeout=60)

    def trial(name):
        with MLflowLogger(mlflow_server.url, run_dir=name):
            both.wait()
            mlflow.log_param("whose", name)
            both.wait()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(trial, "ab"))
    assert [read_mlflow(mlflow_server.url, read_run(name)).params["whose"] for name in "ab"] == ["a", "b"]


def test_jobs_that_start_together_share_a_new_database():
    result = run_script("""
        import multiprocessing, mlflow.store.tracking.sqlalchemy_store, trackhub
        def job(number):
            together.wait()
            with trackhub.MLflowLogger(experiment_name="sweep") as logger:
                logger.log_metrics({"loss": number}, 1)
        context = multiprocessing.get_context("fork")
        together = context.Barrier(3)
        for number in range(3):
            context.Process(target=job, args=(number,)).start()
    """)
    values = sqlite3.connect("mlflow.db").execute("select value from metrics order by value").fetchall()
    assert values == [(0,), (1,), (2,)], result.stderr


def test_options_that_an_adopted_run_overrules_are_named(mlflow_server):
    mlflow.set_tracking_uri(mlflow_server.url)
    try:
        with mlflow.start_run(), pytest.warns(TrackhubWarning, match="its own run_name and experiment_name"):
            MLflowLogger(experiment_name="elsewhere", run_name="mine").close()
    finally:
        mlflow.set_tracking_uri(None)


def test_the_workspace_is_part_of_where_a_run_goes(proxy, monkeypatch):
    pytest.importorskip("mlflow.utils.workspace_context")
    workspaces = set()

    class Noting(proxy.RequestHandlerClass):
        def do_POST(self):
            workspaces.add(self.headers["X-MLFLOW-WORKSPACE"])
            del self.headers["X-MLFLOW-WORKSPACE"]  # The tests' server has no workspaces.
            self.forward()

        def do_GET(self):
            if "server-info" not in self.path:
                return self.do_POST()
            self.send_response(200)
            self.end_headers()
            return self.wfile.write(b'{"workspaces_enabled": true}')

    proxy.RequestHandlerClass = Noting
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_WORKSPACE", "vision")
        MLflowLogger(proxy.url, run_dir="run").close()
    assert main(["sync", "run", "--restart"]) == 0
    assert workspaces == {"vision"} and "MLFLOW_WORKSPACE" not in os.environ


def test_nested_runs_hang_below_their_parent_and_keep_their_own_calls(mlflow_server):
    with MLflowLogger(mlflow_server.url, experiment_name="nest", run_dir="parent") as parent:
        with MLflowLogger(mlflow_server.url, nested=True, run_dir="now"):
            mlflow.log_param("whose", "now")
        MLflowLogger(mlflow_server.url, nested=True, run_dir="later", delivery="manual").close()
        mlflow.log_param("whose", "parent")
        parent_id = parent.run_id
    assert main(["sync", "later"]) == 0
    runs = {name: mlflow_run(mlflow_server.url, read_run(name))[1] for name in ("parent", "now", "later")}
    assert [run.data.tags.get("mlflow.parentRunId") for run in runs.values()] == [None, parent_id, parent_id]
    assert [run.data.params.get("whose") for run in runs.values()] == ["parent", "now", None]
    assert len({run.info.experiment_id for run in runs.values()}) == 1


def test_mlflows_own_address_is_as_it_was_afterwards(mlflow_server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:9")
        MLflowLogger(mlflow_server.url).close()
        assert mlflow.get_tracking_uri() == os.environ["MLFLOW_TRACKING_URI"] == "http://127.0.0.1:9"
    assert not mlflow.is_tracking_uri_set()
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", mlflow_server.url)
        patch.delattr(mlflow, "set_tracking_uri")
        MLflowLogger().close()


def test_with_no_experiment_mlflows_plugins_choose(mlflow_server, monkeypatch):
    from mlflow.tracking.default_experiment import registry

    chosen = mlflow.MlflowClient(mlflow_server.url).create_experiment("of the notebook")
    provider = SimpleNamespace(in_context=lambda: True, get_experiment_id=lambda: chosen)
    monkeypatch.setattr(registry, "_default_experiment_provider_registry", [provider])
    MLflowLogger(mlflow_server.url, run_dir="run").close()
    assert mlflow_run(mlflow_server.url, read_run("run"))[1].info.experiment_id == chosen


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
def test_databricks_needs_an_experiment_and_its_retries_leave_the_random_state_alone(mlflow_server, proxy, monkeypatch):
    for name, value in {"HOST": proxy.url, "TOKEN": "made-up", "AUTH_TYPE": "pat"}.items():
        monkeypatch.setenv(f"DATABRICKS_{name}", value)
    with pytest.raises(ValueError, match="pass experiment_name"):
        HubLogger({"mlflow": {"tracking_uri": "databricks"}}).close()
    faults = [429]
    with HubLogger({"mlflow": {"tracking_uri": "databricks", "experiment_id": "0"}}, run_dir="run") as logger:
        before = random.getstate()
        proxy.fault = lambda path, body: faults.pop() if faults and b"loss" in body else None
        log_steps(logger, [1])
    assert not faults and random.getstate() == before
    assert points(read_mlflow(mlflow_server.url, read_run("run")), "loss") == [(1, 1)]


def test_sync_finds_a_relative_file_store_from_another_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    HubLogger({"mlflow": {"tracking_uri": "store"}}, run_dir="run").close()
    monkeypatch.chdir("run")
    assert main(["label", ".", "--name", "renamed"]) == main(["sync", ".", "--verify"]) == 0
    assert read_mlflow(str(tmp_path / "store"), read_run(".")).labels["name"] == "renamed"
    assert not Path("store").exists()


def test_a_replay_keeps_the_times_and_tells_nested_runs_apart_and_a_table_is_mlflows(mlflow_server):
    with pytest.raises(ZeroDivisionError), HubLogger([], run_dir="runs/lr0.1/seed0"):
        raise ZeroDivisionError
    to_mlflow = ["sync", "--to=mlflow", f"--option=tracking_uri={mlflow_server.url}"]
    assert main(to_mlflow) == 0
    assert read_mlflow(mlflow_server.url, read_run("runs/lr0.1/seed0")).failure == "ZeroDivisionError"
    with HubLogger([], run_dir="runs/lr0.1/seed0", tags=["again"]) as logger:
        logger.log_table("answers", [{"question": "a", "score": 0.5}], 1)
    before_sync = time.time()
    assert main(to_mlflow) == 0
    client, remote = mlflow_run(mlflow_server.url, read_run("runs/lr0.1/seed0"))
    assert remote.info.run_name == "lr0.1/seed0" and "trackhub.failure" not in remote.data.tags
    assert remote.info.start_time < remote.info.end_time <= before_sync * 1000 + 1
    with mock.patch.dict(os.environ, MLFLOW_TRACKING_URI=mlflow_server.url):  # Early versions go by this alone.
        table = client.load_table("0", "tables/answers/step_1.json", [remote.info.run_id])
    assert table.to_dict("records") == [{"question": "a", "score": 0.5}]


def test_verify_reports_a_deleted_run(mlflow_server, capsys):
    MLflowLogger(mlflow_server.url, run_dir="run").close()
    client, remote = mlflow_run(mlflow_server.url, read_run("run"))
    client.delete_run(remote.info.run_id)
    assert main(["sync", "run"]) == 0
    capsys.readouterr()
    with pytest.warns(TrackhubWarning, match="is deleted"):
        assert main(["sync", "run", "--verify"]) == 1
    assert "has not confirmed that it still has the run" in capsys.readouterr().err


def test_equal_values_of_two_processes_in_one_millisecond_both_arrive(mlflow_server):
    moment = int(time.time())
    for number, if_exists in enumerate([None, "join"]):
        with HubLogger([], run_dir="run", if_exists=if_exists) as logger:
            for step in (1, 2):
                logger.log_metrics({"return": 1.0}, step, time=moment + step + number / 10_000)
    for flags in ([], ["--restart"]):
        assert main(["sync", "run", "--to", "mlflow", "--option", f"tracking_uri={mlflow_server.url}", *flags]) == 0
        assert sorted(points(read_mlflow(mlflow_server.url, read_run("run")), "return")) == [
            (1, 1),
            (1, 1),
            (2, 1),
            (2, 1),
        ]
