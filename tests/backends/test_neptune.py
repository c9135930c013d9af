import base64
import json
import math
import shutil
import threading
from pathlib import Path

import pytest

import trackhub
from tests.backends.offline_promises import Promises, curve
from tests.backends.offline_readers import neptune_fields, read_neptune
from tests.helpers import identity, log_steps
from trackhub import NeptuneLogger, TrackhubWarning
from trackhub.backends.neptune import NeptuneBackend
from trackhub.backends.neptune.private import QUIET
from trackhub.testing import BackendContract

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def token_for(url):
    return base64.b64encode(json.dumps({"api_address": url, "api_url": url, "api_key": "made-up"}).encode()).decode()


def offline(**options):
    return NeptuneLogger(mode="offline", run_dir="run", **options)


def accepted(folder="run"):
    fields, refused = neptune_fields(folder)
    assert not refused
    return fields


class TestContract(BackendContract):
    lacks = {"nan", "infinity", "once", "verify"}

    def make_backend(self, folder):
        return NeptuneBackend(mode="offline")

    def read_back(self, folder, run):
        return read_neptune(run.path)


class TestPromises(Promises):
    name, helper, read = "neptune", trackhub.setup_neptune_logging, staticmethod(read_neptune)
    offline, secret_option, slash, data_file = {"mode": "offline"}, "api_token", "/", "data-*.log"

    def online(self, url):
        return {"api_token": token_for(url), "project": "team/demo"}


def test_a_ported_call_reaches_the_client():
    with NeptuneLogger(None, "team/demo", mode="offline", name="first", tags=["a"], run_dir="run") as logger:
        logger["config/depth"] = 3
        logger.experiment["notes"].append("hello")
        assert logger.exists("notes")
    fields = accepted()
    assert [fields[path] for path in ("sys/name", "sys/tags", "config/depth")] == ["first", {"a"}, 3]


def test_a_users_run_is_adopted_and_left_open(monkeypatch):
    import neptune

    monkeypatch.setattr("sys.excepthook", print)
    with neptune.init_run(mode="offline", **QUIET) as run:
        run["loss"] = "mine"
        with pytest.warns(TrackhubWarning, match="extra/1/loss"), pytest.raises(KeyError):  # noqa: SIM117
            with NeptuneLogger(run=run, run_dir="run") as logger:
                assert logger.experiment is run
                logger.log_metrics({"loss": 1, "accuracy": 2}, 5)
                raise KeyError
        run["later"] = 1
    fields = accepted(".")
    assert (fields["loss"], fields["later"], fields["sys/failed"]) == ("mine", 1, False)
    assert fields["accuracy"][0][:2] == (5, 2) and fields["extra/1/loss"][0][:2] == (5, 1)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({}, ValueError, "needs a valid api_token.*reported closed"),
        ({"api_token": "garbled", "project": "a/b"}, ValueError, "needs a valid api_token"),
        ({"api_token": token_for("http://127.0.0.1:9")}, ValueError, "needs project="),
        ({"mode": "read-only"}, ValueError, "mode must be"),
        ({"mode": "offline", "custom_run_id": "x" * 37}, ValueError, "36 characters"),
        ({"mode": "offline", "with_id": "DEMO-1"}, ValueError, "DEMO-1"),
        ({"mode": "offline", "tag": "a"}, ValueError, "tag"),
        ({"run": "DEMO-1"}, TypeError, r"must be a neptune\.Run"),
    ],
)
def test_a_wrong_setting_raises_at_the_call(options, error, cause):
    with pytest.raises(error, match=cause):
        NeptuneLogger(**options)


@pytest.mark.parametrize("token", ["ANONYMOUS", token_for("https://app.neptune.ai")])
def test_choosing_the_hosted_service_gives_a_notice(token):
    with pytest.warns(TrackhubWarning, match="reported closed since March 2026.*sync RUN --to"):
        NeptuneBackend(token, "team/demo")  # Built and never opened, so nothing is contacted.


@pytest.mark.filterwarnings("error::trackhub.TrackhubWarning")
def test_another_server_gives_no_notice_and_has_its_own_cursor():
    backend = NeptuneBackend(token_for("http://127.0.0.1:9"), "team/demo")
    assert backend.location == {"project": "team/demo", "server": "http://127.0.0.1:9"}


def test_a_resume_leaves_one_series_and_a_late_point_is_sorted_in():
    with offline() as logger:
        for step in (1, 2, 3):
            logger.log_metrics({"loss": 1}, step)
        logger.log_summary({"best": 1})
        logger["own"].append(7, step=3)
    with offline() as logger:
        logger.rewind(1)
        for step in (2, 4):
            logger.log_metrics({"loss": 2}, step)
    with pytest.warns(TrackhubWarning, match="extra/1/loss"), offline(if_exists="append") as logger:
        logger.log_metrics({"loss": 3}, 3)
    fields = accepted()
    assert [point[:2] for point in fields["loss"]] == [(1, 1), (2, 2), (3, 3), (4, 2)]
    assert fields["own"][0][:2] == (3, 7) and not [path for path in fields if path.startswith(("extra", "summary"))]


def test_a_users_run_holds_one_training_and_keeps_the_series_that_it_had(monkeypatch):
    import neptune

    monkeypatch.setattr("sys.excepthook", print)
    with neptune.init_run(mode="offline", **QUIET) as run:
        run["loss"].append(7, step=0)
        for folder, steps in [("first", [1, 2]), ("second", [5])]:
            with NeptuneLogger(run=run, run_dir=folder) as logger:
                log_steps(logger, steps)
        with NeptuneLogger(run=run, run_dir="first") as logger:
            logger.rewind(1)
            logger.log_metrics({"loss": 9}, 2)
    assert curve(read_neptune("second")) == [(5, 5)]
    shutil.rmtree("second")
    fields = accepted(".")
    assert [point.value for point in fields["loss"]] == [7, 1, 2] and fields["sys/tags"] == {"mixed-after-step=1"}


def test_what_the_client_would_drop_or_cut_is_kept_or_reported():
    params = {"big": 2**40, "none": None, "list": [1, "a"], "long": "p" * 20_000, "changes": 1}
    with pytest.warns(TrackhubWarning, match="not_finite/odd"), offline(params=params) as logger:
        logger.log_params({"changes": "kind"})
        logger.log_text("notes", "t" * 2000, 1)
        logger.log_metrics({"odd": math.nan, "sys/name": 1}, 1)
    fields = accepted()
    found = [fields[f"params/{key}"] for key in ("big", "none", "list", "changes")]
    assert found == [str(2**40), "null", '[1, "a"]', "kind"]
    assert fields["notes"][0].value.endswith("the whole is in whole/notes/step_1)")
    assert (fields["whole/notes/step_1"], fields["whole/params/long"]) == (b"t" * 2000, b"p" * 20_000)
    assert fields["extra/1/sys/name"][0].value == 1


def test_the_client_reads_a_resumed_queue_as_one_run_even_after_a_torn_line():
    from neptune.cli.collect import collect_offline_containers

    for step in (1, 2):
        with offline() as logger:
            logger.log_metrics({"loss": step}, step)
        if step == 1:
            with next(Path("run").rglob("data-*.log")).open("a") as queue:
                queue.write('{"obj": {"ty')
    assert len(list(collect_offline_containers(path=Path("run/neptune/.neptune")))) == 1
    assert curve(read_neptune("run")) == [(1, 1), (2, 2)]


def test_online_the_cursor_waits_for_the_server_and_the_users_calls_do_not(monkeypatch):
    from neptune.internal.backends.neptune_backend_mock import NeptuneBackendMock

    class Server(NeptuneBackendMock):
        def execute_operations(self, *args, **kwargs):
            asked.set()
            answers.wait()
            return super().execute_operations(*args, **kwargs)

    asked, answers = threading.Event(), threading.Event()
    monkeypatch.setattr("neptune.metadata_containers.metadata_container.get_backend", lambda **options: Server())
    with NeptuneLogger(token_for("http://127.0.0.1:9"), "team/demo") as logger:
        try:
            logger.log_metrics({"loss": 0.5}, 1)
            assert not logger.flush(timeout=0.5)
            assert asked.wait(120)
            logger["note"] = "not held up"
        finally:
            answers.set()
        assert logger.flush()
        assert logger["loss"].fetch_last() == 0.5
        run = logger.experiment
    assert run.get_state() == "stopped"


@pytest.fixture
def server(monkeypatch):
    from tests.backends.neptune_server import NeptuneImitation

    server = NeptuneImitation()
    monkeypatch.setattr("neptune.metadata_containers.metadata_container.get_backend", lambda **options: server)
    monkeypatch.setenv("NEPTUNE_API_TOKEN", token_for("http://127.0.0.1:9"))
    return server


def online(mode):
    return NeptuneLogger(project="team/demo", mode=mode, run_dir="run", close_timeout=120, provenance=False)


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.parametrize("refused", ["picky", "params/lr", "notes", "files/model.pt/model.pt"])
def test_online_what_the_server_refuses_is_counted_and_costs_only_itself(server, mode, refused, capsys):
    server.refuses = lambda operation: "/".join(operation.path) == refused
    Path("model.pt").write_text("weights")
    with online(mode) as logger:
        log_steps(logger, range(5))
        logger.log_metrics({"loss": 5, "picky": 1}, 5)
        logger.log_params({"lr": 0.1})
        logger.log_text("notes", "text", 5)
        logger.log_artifact("model.pt")
        assert not logger.flush()
    assert "skipped 1 rejected" in capsys.readouterr().err
    assert server.curves.keys() <= {"loss", "picky"} and server.curves["loss"] == identity(range(6))


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_online_a_repeat_is_no_loss_and_a_step_that_the_server_has_passed_moves_aside(server, mode):
    server.curves["loss"] = [*identity(range(150)), (150, -1), (152, 152)]
    with pytest.warns(TrackhubWarning, match="extra/1/loss"), online(mode) as logger:
        log_steps(logger, range(120, 300))
        assert logger.flush()
    assert server.curves["loss"] == [*identity(range(150)), (150, -1), *identity(range(152, 300))]
    assert server.curves["extra/1/loss"] == identity([150, 151])


def test_online_a_refusal_of_the_users_own_call_is_not_counted(server):
    server.refuses = lambda operation: operation.path == ["own"]
    with online("async") as logger:
        assert logger.flush()
        logger["own"] = 1
        log_steps(logger, [1])
        assert logger.flush()


def test_a_resume_takes_back_the_files_of_tables_and_leaves_artifacts():
    Path("model.pt").write_text("weights")
    with offline() as logger:
        for step in (1, 2):
            log_steps(logger, [step])
            logger.log_table("both", [{"step": step}], step)
        logger.log_artifact("model.pt", name="both", step=2)
    with offline() as logger:
        logger.rewind(1)
        log_steps(logger, [2])
    files = sorted(path for path in accepted() if path.startswith("files/"))
    assert [(path.split("/")[2], Path(path).suffix) for path in files] == [("step_1", ".csv"), ("step_2", ".pt")]
