import atexit
import itertools
import json
import shutil
from pathlib import Path

import pytest

import trackhub
from tests.backends.offline_promises import SECRETS, Promises, curve
from tests.backends.offline_readers import read_polyaxon, read_polyaxon_files
from tests.backends.polyaxon_server import PolyaxonImitation
from tests.helpers import log_steps
from tests.servers import FaultyProxy
from trackhub import PolyaxonLogger, TrackhubWarning
from trackhub.backends.polyaxon.backend import CAPTURES, PolyaxonBackend
from trackhub.cli.main import main
from trackhub.testing import BackendContract

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
UUID = "ab" * 16


class TestContract(BackendContract):
    lacks = {"verify"}

    def make_backend(self, folder):
        return PolyaxonBackend(is_offline=True)

    def read_back(self, folder, run):
        return read_polyaxon(run.path)


class TestPromises(Promises):
    name, helper, read = "polyaxon", trackhub.setup_plx_logging, staticmethod(read_polyaxon)
    offline, secret_option, slash, data_file = {"is_offline": True}, "token", "__", "loss.plx"

    def online(self, url):
        return {"project": "demo", "host": url, "token": SECRETS[3]}


@pytest.fixture
def server(tmp_path, monkeypatch):
    with PolyaxonImitation(tmp_path / "server") as server, FaultyProxy(server.server_port) as server.proxy:
        monkeypatch.setenv("POLYAXON_HOST", server.proxy.url)
        yield server


def log(steps, **options):
    with PolyaxonLogger(**{"project": "demo", "run_dir": "run"} | options) as logger:
        for step in steps:
            logger.log_metrics({"loss": step}, step)


def held_by(server):
    (run,) = server.runs.values()
    return [step for step, _ in curve(read_polyaxon_files(server.folder))], run["status"]


def test_a_ported_call_reaches_the_sdk():
    options = {"is_offline": True, "tags": "a,b", "name": "first", "track_code": False, "artifacts_path": "mine"}
    with PolyaxonLogger("team", "demo", **options) as logger:
        logger.log_inputs(depth=3)
        logger.experiment.log_metric("native", 0.5, step=7)
        logger.log_metrics({"loss": 2}, 1)
        with pytest.raises(TypeError):
            logger.log_metrics(step=1, loss=2)
    stored, (file,) = read_polyaxon("mine"), Path("mine").glob("*/run.plx.json")
    assert (stored.params, curve(stored, "native")) == ({"depth": 3}, [(7, 0.5)])
    run = json.loads(file.read_text())
    assert [run[key] for key in ("owner", "name", "tags", "outputs")] == ["team", "first", ["a", "b"], {"loss": 2}]
    assert {entry["name"] for entry in json.loads(file.with_name("lineages.plx.json").read_text())} == {
        "loss",
        "native",
    }


@pytest.mark.parametrize("passed", [True, False])
def test_a_users_run_is_adopted_and_left_open(passed, monkeypatch):
    from traceml import tracking

    monkeypatch.setattr("sys.excepthook", print)
    run = tracking.Run(is_offline=True, artifacts_path=str(Path("mine").resolve()), **dict.fromkeys(CAPTURES, False))
    atexit.unregister(run._exit_handler)
    monkeypatch.setattr(tracking, "TRACKING_RUN", None if passed else run)
    with PolyaxonLogger(run=run if passed else None, params={"lr": 0.5}) as logger:
        assert logger.experiment is run
        logger.log_metrics({"loss": 1}, 1)
    assert run.status == "running"
    run.log_metric("loss", 2, step=2)
    run._event_logger.close()
    stored = read_polyaxon("mine")
    assert (curve(stored), stored.params) == ([(1, 1), (2, 2)], {"lr": 0.5})


def test_a_managed_job_leaves_uploads_and_the_status_to_the_cluster(server, monkeypatch):
    server.runs[UUID] = {"uuid": UUID, "status": "running"}
    monkeypatch.setenv("POLYAXON_IS_MANAGED", "true")
    monkeypatch.setenv("POLYAXON_RUN_INSTANCE", f"default.demo.runs.{UUID}")
    monkeypatch.setattr("polyaxon._contexts.paths.CONTEXT_MOUNT_ARTIFACTS_FORMAT", str(Path("mount/{}").resolve()))
    log([1, 2], project=None, params={"lr": 0.5})
    assert curve(read_polyaxon_files(Path("mount", UUID))) == [(1, 1), (2, 2)]
    assert (server.runs[UUID]["status"], server.runs[UUID]["inputs"]) == ("running", {"lr": 0.5})
    assert not server.folder.exists()
    monkeypatch.setattr("trackhub.backends.identity._holders", {})  # As in another process.
    log([7], project=None, run_dir="second")
    assert curve(read_polyaxon_files(Path("mount", UUID))) == [(1, 1), (2, 2)]
    assert (len(server.runs), curve(read_polyaxon_files(server.folder))) == (2, [(7, 7)])


def test_a_resume_corrects_the_servers_curves_and_outputs_and_leaves_the_users_own(server):
    with PolyaxonLogger(project="demo", run_dir="run") as logger:
        for step in (1, 2, 3):
            logger.log_metrics({"loss": step, "rate": step} | ({"late": 1} if step == 3 else {}), step)
        logger.log_summary({"best": 3})
    (run,) = server.runs.values()
    run["outputs"]["own"] = 1
    shutil.rmtree("run/polyaxon")
    with PolyaxonLogger(project="demo", run_dir="run") as logger:
        logger.rewind(1)
        logger.log_metrics({"loss": 0.5}, 2)
    stored = read_polyaxon_files(server.folder)
    assert [curve(stored, key) for key in ("loss", "rate", "late")] == [[(1, 1), (2, 0.5)], [(1, 1)], []]
    assert [each["outputs"] for each in server.runs.values()] == [{"loss": 0.5, "rate": 1, "own": 1}]


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"project": None}, ValueError, "valid project"),
        ({"project": "no good"}, ValueError, "invalid project"),
        ({"project": "absent"}, ValueError, "no project default/absent"),
        ({"run_uuid": UUID}, ValueError, f"no run {UUID}"),
        ({"run_uuid": "../up"}, ValueError, "must be a UUID"),
        ({"track_logs": True}, ValueError, "pass it as run="),
        ({"tag": "a"}, TypeError, "no option 'tag'"),
        ({"run": UUID}, TypeError, r"must be a polyaxon\.tracking\.Run"),
    ],
)
def test_a_wrong_setting_raises_at_the_call(server, options, error, cause):
    with pytest.raises(error, match=cause):
        log([], **options)


def test_names_that_the_sdk_would_merge_stay_apart():
    keys = ["".join(letters) for length in (1, 2, 3, 4) for letters in itertools.product("a_/.- ", repeat=length)]
    assert len(set(map(PolyaxonBackend(is_offline=True).name_for, keys))) == len(keys)


def test_every_request_failing_once_leaves_one_run_and_each_point_once(server, monkeypatch):
    monkeypatch.setattr("trackhub.delivery.worker.LONGEST_RETRY_AT_THE_END", 0.01)
    faults, seen = itertools.cycle([500, "drop", 429]), set()

    def fault(path, body):
        if (request := (path, bool(body))) not in seen:
            seen.add(request)
            return "drop" if path.endswith("sync") else next(faults)
        return None

    server.proxy.fault = fault
    with pytest.warns(TrackhubWarning, match="cannot be reached|has recovered"):
        log(range(100))
    assert held_by(server) == (list(range(100)), "succeeded")


def test_refused_access_keeps_everything_for_a_sync(server, capsys):
    server.proxy.fault = lambda path, body: 401 if path.endswith("artifact") else None
    with pytest.warns(TrackhubWarning, match="refuses delivery.*401"):
        log([1, 2])
    assert "2 points and the run's status did not reach" in capsys.readouterr().err
    server.proxy.fault = lambda path, body: None
    assert main(["sync", str(shutil.move("run", "moved"))]) == 0
    assert held_by(server) == ([1, 2], "succeeded")


def test_a_resume_without_the_local_files_keeps_the_servers_history(server):
    log([1, 2])
    shutil.rmtree("run/polyaxon")
    log([3])
    assert held_by(server) == ([1, 2, 3], "succeeded")


@pytest.mark.parametrize("offline", [True, False])
def test_a_resume_brings_back_a_run_that_was_deleted(server, offline):
    log([1, 2], is_offline=offline, params={"lr": 0.5})
    server.runs.clear()
    shutil.rmtree("run/polyaxon" if offline else server.folder)
    with pytest.warns(TrackhubWarning, match="sent again"):
        log([3], is_offline=offline)
    stored = read_polyaxon("run") if offline else read_polyaxon_files(server.folder)
    params = stored.params if offline else next(iter(server.runs.values()))["inputs"]
    assert (curve(stored), params) == ([(1, 1), (2, 2), (3, 3)], {"lr": 0.5})


def test_a_long_series_is_not_uploaded_after_every_point(server):
    Path("model.bin").write_bytes(b"\0weights")
    with PolyaxonLogger(project="demo") as logger:
        for step in range(10_003):
            logger.log_metrics({"loss": step}, step)
            if step >= 10_000:
                assert logger.flush() == (len(held_by(server)[0]) == step + 1)
        assert len(held_by(server)[0]) < 10_003
        assert not logger.flush()
        for step in range(10_003, 10_500):
            logger.log_metrics({"loss": step}, step)
        assert logger.flush() == (len(held_by(server)[0]) == 10_500)
        logger.log_artifact("model.bin")
    assert held_by(server) == (list(range(10_500)), "succeeded")
    assert list(read_polyaxon_files(server.folder).files.values()) == [b"\0weights"]


def test_a_torn_line_is_mended_when_its_point_is_sent_again():
    log([1, 2], is_offline=True)
    file = next(Path("run").rglob("loss.plx"))
    file.write_bytes(file.read_bytes()[:-12])
    assert main(["sync", "run", "--restart"]) == 0
    assert curve(read_polyaxon("run")) == [(1, 1), (2, 2)]


def test_params_keep_their_form_and_huge_integers_become_text():
    log([1], is_offline=True, params={"seeds": [1, 2**70], "none": None, "reset": True})
    assert read_polyaxon("run").params == {"seeds": [1, str(2**70)], "none": None, "reset": True}


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
def test_a_series_over_the_upload_limit_stays_owed(server, monkeypatch, capsys):
    monkeypatch.setenv("POLYAXON_UPLOAD_SIZE", "1000")
    log(range(100))
    said = capsys.readouterr().err
    assert "did not reach" in said and "loss.plx: raise POLYAXON_UPLOAD_SIZE" in said
    assert main(["sync", "run"]) == 1
    monkeypatch.delenv("POLYAXON_UPLOAD_SIZE")
    assert main(["sync", "run"]) == 0
    assert held_by(server) == (list(range(100)), "succeeded")


def test_a_name_becomes_a_slug_and_verify_sends_a_lost_run_again(server):
    with PolyaxonLogger(project="demo", run_dir="runs/lr0.1/seed 0") as logger:
        logger.log_metrics({"loss": 1}, 1)
    assert main(["sync", "--verify"]) == 0
    server.runs.clear()
    shutil.rmtree(server.folder)
    with pytest.warns(TrackhubWarning, match="sent again"):
        assert main(["sync", "--verify"]) == 0
    assert [(run["name"], run["status"]) for run in server.runs.values()] == [("lr0_1-seed_0", "succeeded")]
    assert [point.value for point in read_polyaxon_files(server.folder).scalars["loss"]] == [1]


def test_points_that_wait_for_an_upload_are_owed_and_outlive_the_disk(server, capsys):
    with PolyaxonLogger(project="demo", run_dir="run") as logger:
        for steps in (range(10_000), range(10_000, 10_003)):
            log_steps(logger, steps)
            logger.flush(120)
        missing = 10_003 - len(held_by(server)[0])
        capsys.readouterr()
        assert main(["ls", "run", "--json"]) == 0
        ((tracker,),) = [run["trackers"] for run in json.loads(capsys.readouterr().out)]
        assert tracker["points"] >= missing > 0 and not tracker["complete"]
        # As a bucket has the run when its machine is lost.
        shutil.copytree("run", "elsewhere", ignore=shutil.ignore_patterns("polyaxon", ".*", "*.lock", "*.lease"))
        shutil.copytree(server.folder, "served")
    shutil.rmtree(server.folder)
    shutil.move("served", server.folder)
    assert main(["sync", "elsewhere"]) == 0
    assert held_by(server)[0] == list(range(10_003))


def test_a_resume_takes_media_from_the_server_too(server):
    for steps in ([1, 2, 3], [2]):
        with PolyaxonLogger(project="demo", run_dir="run") as logger:
            logger.rewind(steps[0] - 1)
            for step in steps:
                log_steps(logger, [step])
                logger.log_text("late" if step == 3 else "notes", f"{steps[0]} {step}", step)
        shutil.rmtree("run/polyaxon")
    assert read_polyaxon_files(server.folder).texts == ["1 1", "2 2"]
