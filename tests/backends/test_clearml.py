import importlib
import json
import math
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from tests.backends.clearml_server import ClearMLServer, read_session, settings
from tests.backends.over_http import TRAINED, OverHttp, curve, line, log_line, run_script, train
from tests.servers import FaultyProxy, free_port, wait_for
from trackhub import ClearMLLogger, TrackhubWarning, read_run, setup_clearml_logging, setup_trains_logging
from trackhub.backends.clearml import ClearMLBackend
from trackhub.cli.main import main
from trackhub.testing import BackendContract

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:clearml")


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory):
    """One for all, since the SDK keeps its first session for the life of the process."""
    home = tmp_path_factory.mktemp("clearml")
    (home / "clearml.conf").write_text("sdk.development.report_use_subprocess: false")
    with ClearMLServer() as server, pytest.MonkeyPatch.context() as patch:
        point_at(server.url, patch)
        patch.setenv("CLEARML_CONFIG_FILE", str(home / "clearml.conf"))
        patch.setenv("CLEARML_CACHE_DIR", str(home))
        yield server


def point_at(url, patch):
    for name, value in settings(url).items():
        patch.setenv(name, value)


def stored_on(server, run_dir="run"):
    return server.read(server.task_of(read_run(run_dir)))


def imported(server, folder):
    from clearml import Task

    return server.tasks[Task.import_offline_session(str(folder))]


class TestContract(BackendContract):
    lacks = {"nan", "infinity", "rewind"}

    @pytest.fixture(autouse=True)
    def imitation(self, server):
        self.server = server

    def make_backend(self, folder):
        return ClearMLBackend("contract")

    def read_back(self, folder, run):
        return self.server.read(self.server.task_of(run))


class TestOfflineContract(TestContract):
    """Read back after the SDK has imported the session."""

    lacks = TestContract.lacks - {"rewind"} | {"status", "killed", "source", "verify"}

    def make_backend(self, folder):
        return ClearMLBackend("contract", offline=True)

    def read_back(self, folder, run):
        return self.server.read(imported(self.server, run.path / "clearml"))


class TestOverHttp(OverHttp):
    name, options = "clearml", {"project_name": "over http"}
    sdk_call = """
from trackhub import ClearMLLogger
ClearMLLogger(close_timeout=1).clearml_logger.report_scalar("never answered", "own call", 1, 1)
"""

    @pytest.fixture(autouse=True)
    def through_proxy(self, server, monkeypatch):
        with FaultyProxy(server.port) as self.proxy:
            self.server = server
            point_at(self.proxy.url, monkeypatch)
            yield

    def stored(self, run):
        return self.server.read(self.server.task_of(run))

    def test_each_request_fits_the_schema_that_the_sdk_carries(self, monkeypatch):
        import jsonschema

        monkeypatch.setattr(sys.modules["__main__"], "__file__", str(Path("train.py").absolute()), raising=False)
        Path("model.pt").write_bytes(b"weights")
        for status in ("killed", "failed", "finished"):
            logger = ClearMLLogger("schemas", tags="tag", run_dir="run", params={"a": None, "b": [1]}, output_uri=True)
            log_line(logger, 1)
            logger.log_text("notes", "text", 1)
            logger.log_histogram("weights", [1, 2], 1)
            logger.log_image("sample", np.zeros((2, 2)), 1)
            logger.log_artifact("model.pt")
            logger.close(timeout=120, status=status)
        checked = set()
        for path, body in self.proxy.requests:
            service, _, action = path[1:].partition(".")
            if service not in ("tasks", "projects", "events"):
                continue
            module = importlib.import_module(f"clearml.backend_api.services.v2_23.{service}")
            for item in map(json.loads, body.splitlines()):
                kinds = {"log": "TaskLog", "plot": "MetricsPlot", "training_debug_image": "MetricsImage"}
                request = f"{action.title().replace('_', '')}Request"
                kind = f"{kinds.get(item['type'], 'MetricsScalar')}Event" if service == "events" else request
                schema = {"definitions": {"log_level_enum": {}}, "additionalProperties": False}
                jsonschema.validate(item, schema | getattr(module, kind)._schema)
                checked.add((service, kind))
        assert len(checked) == 16


@pytest.mark.filterwarnings("ignore:setup_trains_logging was renamed")
@pytest.mark.parametrize("setup", [setup_clearml_logging, setup_trains_logging])
def test_the_helpers_log_an_engine(server, setup):
    train(setup, project_name="a.b (c)", task_name="first", task_type="testing", tags=["x"], auto_connect_streams=False)
    task, stored = server.task_of(read_run("run")), stored_on(server)
    assert {key: curve(stored, key) for key in stored.scalars} == TRAINED
    assert ("training_stats_scalar", "4-training-loss") in server.events[task["id"]]
    assert (task["name"], task["type"], task["tags"]) == ("first", "testing", ["x"])
    assert [item["id"] for item in server.projects.values() if item["name"] == "a.b (c)"] == [task["project"]]


def test_the_sdk_reads_what_arrived_and_its_own_calls_reach_the_same_task(server):
    Path("folder").mkdir()
    Path("folder", "poids é.bin").write_bytes(b"weights")
    with ClearMLLogger(run_dir="run", params={"optimizer": {"lr": 0.5}, "layers": [1, 2]}) as logger:
        logger.log_artifact("folder", step=3)
        logger.log_artifact("folder/poids é.bin")
        wait_for(logger.flush)
        task = logger.get_task()
        assert task.get_parameters(cast=True) == {"General/optimizer.lr": 0.5, "General/layers": [1, 2]}
        assert Path(task.artifacts["folder/step_3"].get_local_copy(), "poids é.bin").read_bytes() == b"weights"
        file = Path(task.artifacts["poids é.bin"].get_local_copy())
        assert (file.suffix, file.read_bytes()) == (".bin", b"weights")
        logger.clearml_logger.report_scalar("own", "call", 1.5, 7)
    assert curve(stored_on(server), "own/call") == [(7, 1.5)]


def test_artifacts_go_to_the_output_uri(server, tmp_path):
    Path("model.pt").write_bytes(b"weights")
    with ClearMLLogger(run_dir="run", output_uri=(tmp_path / "bucket").as_uri(), close_timeout=120) as logger:
        logger.log_artifact("model.pt")
    assert [path.name for path in Path("bucket").rglob("*") if path.is_file()] == ["model.pt"]
    assert stored_on(server).files == {"model.pt/model.pt": b"weights"}


def test_keys_that_look_alike_get_series_of_their_own(server):
    values = {"a": 1, "a/a": 2, "a/a/a": 3, "a/a/a/a": 4, "a/": 5}
    with ClearMLLogger(run_dir="run") as logger:
        logger.log_metrics(values, 1)
    assert {key: points[0].value for key, points in stored_on(server).scalars.items()} == values


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"task_type": "cooking"}, ValueError, "task_type must be one of"),
        ({"task_id": "missing"}, ValueError, "no task missing"),
        ({"auto_connect_frameworks": {"pytorch": True}}, ValueError, "auto_connect_frameworks needs Task.init"),
        ({"continue_last_task": True}, ValueError, "continue_last_task needs Task.init"),
        ({"api_host": "http://127.0.0.1:9"}, ValueError, "credentials are for"),
        ({"output_uri": "http://ada:made-up@127.0.0.1:9"}, ValueError, "login belongs in clearml.conf"),
        ({"projekt": "demo"}, TypeError, "no option 'projekt'"),
    ],
)
def test_a_wrong_setting_raises_at_the_call(options, error, words):
    with pytest.raises(error, match=words):
        ClearMLLogger(**options)


def test_missing_credentials_raise_and_wrong_ones_park(monkeypatch):
    monkeypatch.setenv("CLEARML_API_SECRET_KEY", "made-up-mistake")
    with pytest.warns(TrackhubWarning, match="refuses delivery.*401"):
        ClearMLLogger().close()
    monkeypatch.delenv("CLEARML_API_ACCESS_KEY")
    monkeypatch.delenv("CLEARML_API_SECRET_KEY")
    with pytest.raises(ValueError, match="clearml-init"):
        ClearMLLogger()


def test_a_tls_error_is_reported_and_not_repeated_for_ever(server, monkeypatch):
    point_at(server.url.replace("http:", "https:"), monkeypatch)
    with pytest.warns(TrackhubWarning, match="cannot be reached.*SSL"):
        ClearMLLogger().close(timeout=0)


def test_the_server_may_start_after_the_run(monkeypatch):
    port = free_port()
    point_at(f"http://127.0.0.1:{port}", monkeypatch)
    with pytest.warns(TrackhubWarning, match="cannot be reached|recovered"):
        logger = ClearMLLogger(run_dir="run")
        with pytest.raises(RuntimeError, match="not connected"):
            logger.get_task()
        log_line(logger, 10)
        with ClearMLServer(port) as server:
            logger.close(timeout=120)
    assert curve(stored_on(server)) == line(10)


def test_a_rejected_point_costs_itself_and_a_failing_database_costs_nothing(server, monkeypatch):
    failures = ["Error when indexing events batch."] * 3
    monkeypatch.setattr(
        server, "complaint", lambda event: failures.pop() if failures else "Bad iteration" * (event["iter"] == 8)
    )
    with pytest.warns(TrackhubWarning) as caught, ClearMLLogger(run_dir="run", close_timeout=120) as logger:
        log_line(logger, 8)
        logger.log_metrics({"loss": math.nan}, 9)
    told = " ".join(str(item.message) for item in caught)
    assert curve(stored_on(server)) == line(7) and "rejected a record of 'loss'" in told and "not_finite/loss" in told


def test_a_deleted_task_parks_delivery(server):
    with pytest.warns(TrackhubWarning, match="refuses delivery"), ClearMLLogger(run_dir="run") as logger:
        del server.tasks[wait_for(lambda: logger.flush() and server.task_of(read_run("run")))["id"]]
        log_line(logger, 2)


def test_an_agents_task_is_adopted_and_a_named_one_is_continued(server, monkeypatch):
    task = server.tasks[server.answer("tasks.create", '{"name": "queued", "status": "in_progress"}')["id"]]
    with monkeypatch.context() as agent:
        agent.setenv("CLEARML_TASK_ID", task["id"])
        with ClearMLLogger(run_dir="run") as logger:
            log_line(logger, 2)
    assert main(["sync", "run", "--restart"]) == 0
    assert (curve(server.read(task)), task["status"]) == (line(2), "in_progress")
    with ClearMLLogger(continue_last_task=task["id"]) as logger:
        logger.log_metrics({"loss": 3}, 3)
    assert (curve(server.read(task)), task["status"]) == (line(3), "completed")


def test_an_offline_run_survives_a_move_and_a_torn_line_and_can_be_synced(server, monkeypatch):
    Path("model.pt").write_bytes(b"weights")
    monkeypatch.setenv("CLEARML_OFFLINE_MODE", "1")
    with ClearMLLogger("demo", "offline", run_dir="first") as logger:
        logger.log_artifact("model.pt")
        log_line(logger, 2)
    shutil.move("first", "run")
    with Path("run/clearml/metrics.jsonl").open("a") as file:
        file.write('[{"type": "train')
    with ClearMLLogger("demo", "offline", run_dir="run") as logger:
        logger.log_metrics({"loss": 3}, 3)
    monkeypatch.delenv("CLEARML_OFFLINE_MODE")
    assert main(["sync", "run", "--option", "offline=false"]) == 0
    for task in (server.task_of(read_run("run")), imported(server, "run/clearml")):
        stored = server.read(task)
        assert (task["name"], curve(stored), stored.files) == ("offline", line(3), {"model.pt/model.pt": b"weights"})


def test_a_resume_brings_back_an_offline_session_that_was_deleted():
    with ClearMLLogger(run_dir="run", offline=True) as logger:
        log_line(logger, 2)
    shutil.rmtree("run/clearml")
    with pytest.warns(TrackhubWarning, match="sent again"), ClearMLLogger(run_dir="run", offline=True) as logger:
        logger.log_metrics({"loss": 3}, 3)
    assert curve(read_session("run/clearml")) == line(3)


def test_an_offline_session_follows_no_link_out_of_the_run_folder(tmp_path):
    ClearMLLogger(run_dir="run", offline=True).close()
    Path("run/clearml/metrics.jsonl").rename("outside")
    Path("run/clearml/metrics.jsonl").symlink_to(tmp_path / "outside")
    with pytest.warns(TrackhubWarning, match="leads out"), ClearMLLogger(run_dir="run", offline=True) as logger:
        log_line(logger, 1)
    assert Path("outside").read_text() == "[]\n"


USERS_TASKS = """
import json, sys
from clearml import Task
from clearml.utilities.check_updates import CheckPackageUpdates
from torch.utils.tensorboard import SummaryWriter
from trackhub import ClearMLLogger, HubLogger

CheckPackageUpdates._package_version_checked = True
quiet = {"auto_connect_frameworks": {"detect_repository": False}, "auto_resource_monitoring": False}

def beside_tensorboard(run_dir):
    task = Task.init("users", "own", reuse_last_task_id=False, **quiet)
    with HubLogger(["clearml", "tensorboard"], run_dir=run_dir, params={"ours": 1}, close_timeout=120) as logger:
        logger.log_metrics({"train/loss": 1}, 1)
        with SummaryWriter("own") as writer:
            writer.add_scalar("captured/value", 2, 2)
    with ClearMLLogger(run_dir=run_dir, auto_connect_frameworks=True) as logger:
        assert logger.get_task() is task
    task.set_parameter("theirs", 2)
    return task

task = beside_tensorboard("online")
assert task.status == "in_progress"
task.close()
found = {"online": task.id}

Task.set_offline(True)
with ClearMLLogger("demo", "bypass", run_dir="ours", params={"before": 1}) as logger:
    logger.get_task().connect({"theirs": 2})
    logger.log_params({"after": 3})
    logger.flush()
    logger.get_task().add_tags(["tag"])
    logger.clearml_logger.report_scalar("own", "call", 1.5, 7)
task = beside_tensorboard("offline")
found["offline"] = str(task.get_offline_mode_folder())
json.dump(found, open("found.json", "w"))
"""


def test_a_users_task_is_adopted_and_nothing_comes_twice_beside_tensorboard(server, monkeypatch):
    sent = []
    monkeypatch.setattr(server, "complaint", sent.append)
    run_script(USERS_TASKS)
    found = json.loads(Path("found.json").read_text())
    assert sorted(event["metric"] for event in sent if "value" in event) == ["captured", "train"]
    for stored in (server.read(server.tasks[found["online"]]), read_session(found["offline"])):
        assert {key: curve(stored, key) for key in stored.scalars} == {
            "train/loss": [(1, 1)],
            "captured/value": [(2, 2)],
        }
        assert stored.params == {"ours": "1", "theirs": "2"}
    task = imported(server, "ours/clearml")
    assert (task["tags"], curve(server.read(task), "own/call")) == (["tag"], [(7, 1.5)])
    assert server.read(task).params == {"before": "1", "theirs": "2", "after": "3"}


def test_a_task_that_the_server_stopped_takes_params_and_files_again(server):
    Path("model.pt").write_bytes(b"weights")
    with ClearMLLogger(run_dir="run") as logger:
        for log in (lambda: logger.log_params({"lr": 0.1}), lambda: logger.log_artifact("model.pt")):
            assert logger.flush()
            server.task_of(read_run("run"))["status"] = "stopped"
            log()
        log_line(logger, 5)
    stored = stored_on(server)
    assert (curve(stored), stored.params, stored.status) == (line(5), {"lr": "0.1"}, "finished")
    assert list(stored.files.values()) == [b"weights"]


def test_an_agents_task_that_has_ended_gets_the_run_and_keeps_its_status(server, monkeypatch):
    task = server.tasks[server.answer("tasks.create", json.dumps({"name": "the agent's"}))["id"]]
    task["status"] = "failed"
    monkeypatch.setenv("CLEARML_TASK_ID", task["id"])
    with ClearMLLogger(params={"lr": 0.1}) as logger:
        log_line(logger, 5)
    stored = server.read(task)
    assert (curve(stored), stored.params, stored.status) == (line(5), {"lr": "0.1"}, "failed")


def test_a_value_past_float32_is_marked(server):
    with pytest.warns(TrackhubWarning, match="not_finite/loss"), ClearMLLogger(run_dir="run") as logger:
        logger.log_metrics({"loss": math.exp(100)}, 0)
        log_line(logger, 2)
    assert (curve(stored_on(server)), curve(stored_on(server), "not_finite/loss")) == (line(2), [(0, 1)])


def test_a_task_that_the_script_holds_follows_to_the_successor(server):
    with ClearMLLogger(run_dir="run") as logger:
        log_line(logger, 3)
    earlier = server.task_of(read_run("run"))
    with ClearMLLogger(run_dir="run", close_timeout=120) as logger:
        task, reporter = logger.get_task(), logger.clearml_logger
        task.set_parameter("before", 1)
        logger.rewind(1)
        logger.log_metrics({"loss": 0.5}, 2)
        wait_for(logger.flush)
        task.set_parameter("after", 2)
        reporter.report_scalar("own", "call", 1.5, 7)
    stored = server.read(server.tasks[task.id])
    assert (curve(stored), curve(stored, "own/call")) == ([(1, 1), (2, 0.5)], [(7, 1.5)])
    assert (stored.params, stored.status) == ({"before": "1", "after": "2"}, "finished")
    assert (earlier["name"], earlier["tags"], earlier["status"]) == ("run (abandoned 1)", ["abandoned"], "stopped")


def test_an_agents_task_holds_one_training_and_the_next_is_its_child(server, monkeypatch):
    task = server.tasks[server.answer("tasks.create", '{"name": "queued", "status": "in_progress"}')["id"]]
    monkeypatch.setenv("CLEARML_TASK_ID", task["id"])
    for last in (1, 2):
        monkeypatch.setattr("trackhub.backends.identity._holders", {})  # Each is a process of its own.
        with ClearMLLogger(run_dir=f"run{last}") as logger:
            log_line(logger, last)
    child = server.task_of(read_run("run2"))
    assert (curve(server.read(task)), task["status"]) == (line(1), "in_progress")
    assert (curve(server.read(child)), child["status"], child["parent"]) == (line(2), "completed", task["id"])


def test_short_names_a_final_slash_and_the_projects_destination(server, tmp_path):
    ClearMLLogger("team/vision/", run_dir="1").close()
    first = server.task_of(read_run("1"))
    server.projects[first["project"]]["default_output_destination"] = (tmp_path / "bucket").as_uri()
    Path("model.pt").write_bytes(b"weights")
    with ClearMLLogger("team/vision/", run_dir="2", close_timeout=120) as logger:
        logger.log_artifact("model.pt")
    assert (first["name"], server.task_of(read_run("2"))["project"]) == ("run 1", first["project"])
    assert [file.read_bytes() for file in Path("bucket").rglob("model.pt/model.pt")] == [b"weights"]


def test_keys_that_the_server_would_join_alike_stay_apart(server):
    for step, keys in enumerate([["val-top/1"], ["val/top-1", "val-top/1"]]):
        with warnings.catch_warnings(record=True) as caught, ClearMLLogger(run_dir="run") as logger:
            logger.log_metrics({key: key.index("/") for key in keys}, step)
    assert any("takes 'val/top-1' for 'val-top/1'" in str(item.message) for item in caught)
    values = {key[:10]: [point.value for point in series] for key, series in stored_on(server).scalars.items()}
    assert values == {"val-top/1": [7, 7], "val/top-1_": [3]}


def test_abort_is_told_and_kept_in_the_status_and_verify_replaces_a_deleted_task(server):
    with pytest.warns(TrackhubWarning, match="was aborted in ClearML"), ClearMLLogger(run_dir="run") as logger:
        task = server.task_of(read_run("run"))
        task.update(status="stopped", status_reason="by hand")
        logger.log_metrics({"loss": 1}, 1)
    assert task["status"] == "completed" and "aborted here" in task["status_message"]
    del server.tasks[task["id"]]
    with pytest.warns(TrackhubWarning, match="sent again"):
        assert main(["sync", "run", "--verify"]) == 0
    assert [point.value for point in stored_on(server).scalars["loss"]] == [1]
