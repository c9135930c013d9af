import itertools
import json
import math
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil
import pytest
import torch
import wandb

from tests.backends.readers import read_wandb, wandb_records
from tests.backends.wandb_server import WandBServer
from tests.helpers import everything_in, identity, log_steps, open_to_others, points, run_script, start_script
from tests.servers import wait_for
from trackhub import HubLogger, TrackhubWarning, WandBLogger, import_runs, read_run, read_runs
from trackhub.backends.wandb import WandBBackend
from trackhub.cli.main import main
from trackhub.compat import wandb as drop_in
from trackhub.delivery.cursor import CursorStore
from trackhub.journal.folder import RunFolder
from trackhub.testing import BackendContract


class TestContract(BackendContract):
    lacks = {"killed", "once", "rewind", "verify"}

    def make_backend(self, folder):
        return WandBBackend(project="contract")

    def read_back(self, folder, run):
        return read_wandb(run.path, run.id)


def test_the_users_own_calls_reach_the_named_loggers_run():
    with WandBLogger(project="p", config={"optimizer": {"lr": 0.1}}, run_dir="run") as logger:
        model = torch.nn.Linear(1, 1)
        logger.watch(model, log="parameters", log_freq=1)
        wandb.log({"direct": 1})
        assert wandb.run is logger.run and wandb.config.optimizer == {"lr": 0.1}
        logger.log_params({"optimizer": {"decay": 2}, "model": {"depth": 3}})
        log_steps(logger, [5])
    assert wandb.run is None
    (file,) = Path("run").glob("wandb/offline-*/*.wandb")
    rows = [record["history"]["item"] for record in wandb_records(file) if record["type"] == "history"]
    assert [row.get("direct", row.get("loss")) for row in rows] == [1, 5]
    assert read_wandb("run", read_run("run").id).params == {"optimizer": {"lr": 0.1, "decay": 2}, "model.depth": 3}


def test_the_sdk_gives_away_neither_the_host_nor_a_path(tmp_path):
    source = """
        import socket, trackhub
        socket.gethostname = lambda: "hidden-node"
        trackhub.WandBLogger(run_dir="run", mode="offline").close()
    """
    assert run_script(source).returncode == 0
    (file,) = Path("run").glob("wandb/offline-*/*.wandb")
    assert b"hidden-node" not in file.read_bytes()
    assert str(tmp_path).encode() not in open_to_others("run")


def test_the_config_reaches_only_the_run_that_it_trains():
    def attempt(lr, key, steps):
        with WandBLogger(config={"optimizer": {"lr": lr}, f"with {key}": 1}, run_dir="run", notes=key) as logger:
            assert wandb.config.optimizer == {"lr": lr}
            log_steps(logger, steps, key)
            assert wandb.config.optimizer == {"lr": lr} and wandb.run is logger.run
            wandb.summary[f"own {lr}"] = 1

    attempt(1, "loss", [1, 2, 3])
    attempt(2, "score", [3])
    attempt(3, "loss", [1, 2])
    earlier, latest = (read_wandb(run, read_run(run).id) for run in ("run~1", "run"))
    assert earlier.params == {"optimizer": {"lr": 1}, "with loss": 1, "with score": 1}
    assert latest.params == {"optimizer": {"lr": 3}, "with loss": 1}
    assert ["own 3" in stored.summary for stored in (earlier, latest)] == [False, True]


def test_a_run_that_the_user_started_is_adopted_and_left_open():
    with wandb.init(dir="own") as own:
        with WandBLogger() as logger:
            log_steps(logger, [1])
        own.log({"still": "open"})
    assert points(read_wandb("own", own.id), "loss") == [(1, 1)]


def test_five_loggers_make_five_runs():
    kept = [WandBLogger(run_dir=f"run{index}", params={"index": index}) for index in range(2)]
    for index in range(2, 5):
        with WandBLogger(run_dir=f"run{index}", params={"index": index}) as logger:
            log_steps(logger, [index])
    for index, logger in enumerate(kept):
        log_steps(logger, [index])
        logger.finish()
    for index in range(5):
        stored = read_wandb(f"run{index}", read_run(f"run{index}").id)
        assert (stored.params, points(stored, "loss")) == ({"index": index}, [(index, index)])


@pytest.mark.parametrize(("options", "error"), [({"project": "a/b"}, ValueError), ({"projekt": "a"}, ValueError)])
def test_a_wrong_setting_raises_at_the_call(options, error):
    with pytest.raises(error, match=r"(?i)proje"):
        WandBLogger(**options)


def test_a_full_disk_is_noticed_and_made_good():
    result = run_script("""
        import resource, psutil, trackhub
        logger = trackhub.WandBLogger(run_dir="run")
        (core,) = [child for child in psutil.Process().children() if "wandb" in child.name()]
        for first, size in [(0, resource.RLIM_INFINITY), (50, 1), (400, resource.RLIM_INFINITY)]:
            resource.prlimit(core.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
            for step in range(first, {0: 50, 50: 400, 400: 600}[first]):
                logger.log_metrics({"loss": step}, step)
            logger.flush()
    """)
    assert result.returncode == 0 and "did not write" in result.stderr, result.stderr
    assert sorted(set(points(read_wandb("run", read_run("run").id), "loss"))) == identity(range(600))


ONLINE = """
import os, sys, trackhub
os.environ.update(WANDB_MODE="online", WANDB_BASE_URL=sys.argv[1], HOME=os.getcwd(), SOME_TOKEN="made-up-marker")
os.environ.update({"WANDB_API_KEY": "k" * 40} if sys.argv[2] == "key" else {})
logger = trackhub.WandBLogger(run_dir="run", params={"argv": sys.argv}, config={"opt": {"lr": 1}}, close_timeout=120)
print("made-up-marker")
for step in range(int(sys.argv[3]), int(sys.argv[3]) + 50):
    logger.log_metrics({"loss": step}, step)
assert step < 160
"""


def test_online_a_refused_run_is_kept_and_a_resume_delivers_it_all_without_secrets():
    with WandBServer() as server:
        result = run_script(ONLINE, server.url, "no key", "0")
        assert result.returncode == 0 and "wandb login" in result.stderr and "did not reach" in result.stderr
        server.status = 401
        result = run_script(ONLINE, server.url, "key", "50")
        assert result.returncode == 0 and "refuses delivery" in result.stderr, result.stderr
        server.status = 200
        run_script(ONLINE, server.url, "key", "100", "--token", "made-up-flag")
        run_id = read_run("run").id
        assert server.exit_codes == {run_id: 0}
        assert run_script(ONLINE, server.url, "key", "150", "--token=made-up-flag").returncode == 1
    assert server.exit_codes == {run_id: 1}
    assert [(row["global_step"], row["loss"]) for row in server.rows[run_id]] == identity(range(200))
    assert rb"\"opt\":{\"value\":{\"lr\":1}}" in b"".join(server.bodies)
    assert b"made-up" not in b"".join(server.bodies) + everything_in("run") and b"k" * 40 not in everything_in("run")


def test_online_a_service_that_is_down_at_the_start_gets_the_run_later(monkeypatch):
    with WandBServer() as server, pytest.warns(TrackhubWarning, match=r"cannot be reached|recovered"):
        for name, value in {"WANDB_MODE": "online", "WANDB_BASE_URL": server.url, "WANDB_API_KEY": "k" * 40}.items():
            monkeypatch.setenv(name, value)
        server.status = 503
        with WandBLogger(settings={"init_timeout": 3}, run_dir="run", close_timeout=120) as logger:
            log_steps(logger, range(10))
            server.status = 200
    assert [[row["loss"] for row in rows] for rows in server.rows.values()] == [list(range(10))]


@pytest.mark.parametrize("adopted", [False, True])
def test_finishing_the_sdks_run_first_loses_nothing(adopted, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    if adopted:
        wandb.init()
    with WandBLogger() as logger:
        run_id = logger.run.id
        wandb.finish()
        log_steps(logger, range(5))
    assert points(read_wandb(".", run_id), "loss") == identity(range(5))


def test_online_an_outage_at_the_end_cannot_hold_the_exit_and_sync_sends_the_rest(monkeypatch):
    script = (
        "import trackhub\nlogger = trackhub.WandBLogger(run_dir='run', close_timeout=2)\nprint(flush=True)\ninput()"
    )
    with WandBServer() as server:
        for name, value in {"WANDB_MODE": "online", "WANDB_BASE_URL": server.url, "WANDB_API_KEY": "k" * 40}.items():
            monkeypatch.setenv(name, value)
        with start_script(script + "\nlogger.log_metrics({'loss': 1}, 1)") as process:
            process.stdout.readline()
            server.status = 503
            assert "1 point and the run's status did not reach wandb" in process.communicate("\n", timeout=200)[1]
        server.status = 200
        assert main(["sync", "run", "--timeout=120"]) == 0
    assert [[row["loss"] for row in rows] for rows in server.rows.values()] == [[1]]


def test_under_a_sweep_the_run_folder_has_the_trials_values(monkeypatch, tmp_path):
    Path("trial.yaml").write_text("wandb_version: 1\nlr:\n  value: 0.5\nwidth:\n  value: 64\n")
    for name, value in {"SWEEP_ID": "sweep", "RUN_ID": "trial", "SWEEP_PARAM_PATH": tmp_path / "trial.yaml"}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    with WandBLogger(config={"lr": 0.001, "epochs": 3}, run_dir="run"):
        assert (wandb.config.lr, wandb.config.epochs) == (0.5, 3)
    assert read_run("run").params == {"lr": 0.5, "width": 64, "epochs": 3}


@pytest.mark.filterwarnings("error::trackhub.TrackhubWarning")
def test_disabled_mode_takes_everything_and_stores_nothing(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    Path("model.pt").write_text("weights")
    with WandBLogger(config={"lr": 0.1}, tags=["a"], notes="n", run_dir="run") as logger:
        log_steps(logger, range(5))
        logger.log_text("note", "text", 1)
        logger.log_image("sample", torch.zeros(2, 2), 1)
        logger.log_artifact("model.pt")
        assert wandb.config.lr == 0.1
    assert main(["sync", "run"]) == 0 and not list(Path().rglob("*.wandb"))
    wandb.teardown()  # The SDK keeps the variables that it first saw, though it has started no service.


def test_online_two_loggers_are_open_at_once_and_write_no_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "config"))
    with WandBServer() as server:
        options = {"mode": "online", "settings": {"base_url": server.url}}
        with WandBLogger(run_dir="a", **options) as first, WandBLogger(run_dir="b", **options) as second:
            log_steps(first, [1])
            log_steps(second, [2])
    assert [[row["loss"] for row in server.rows[read_run(name).id]] for name in "ab"] == [[1], [2]]
    assert not list(tmp_path.glob("config/*"))


def test_the_command_wandb_offline_leaves_the_service_owed_everything(monkeypatch):
    with WandBServer() as server:
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
        subprocess.run([sys.executable, "-m", "wandb", "offline"], check=True, capture_output=True)
        with WandBLogger(run_dir="run") as logger:
            log_steps(logger, [1])
        assert not server.rows
        assert main(["sync", "run", "--option=mode=online"]) == 0
    assert [[row["loss"] for row in rows] for rows in server.rows.values()] == [[1]]


def test_a_run_id_from_the_environment_serves_one_run(monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "given")
    for step, fold in enumerate(["first", "second"]):
        with WandBLogger(run_dir=fold) as logger:
            log_steps(logger, [step])
    assert points(read_wandb("first", "given"), "loss") == [(0, 0)]
    assert points(read_wandb("second", read_run("second").id), "loss") == [(1, 1)]


def test_on_sagemaker_a_resume_keeps_its_id_and_the_jobs_settings_stay_out(monkeypatch):
    monkeypatch.setattr("wandb.integration.sagemaker.is_using_sagemaker", lambda: True)
    monkeypatch.setattr("wandb.integration.sagemaker.parse_sm_config", lambda: {"hf_token": "made-up"})
    monkeypatch.setenv("TRAINING_JOB_NAME", "job")
    resumes = []
    for step in (1, 2):
        with WandBLogger(run_dir="run") as logger:
            resumes.append(logger.run.settings.resume)
            log_steps(logger, [step])
    assert points(read_wandb("run", read_run("run").id), "loss") == identity([1, 2])
    assert resumes == [None, "allow"] and b"made-up" not in everything_in("run")


@pytest.fixture
def service(monkeypatch):
    with WandBServer() as server:
        for name, value in {"WANDB_MODE": "online", "WANDB_BASE_URL": server.url, "WANDB_API_KEY": "k" * 40}.items():
            monkeypatch.setenv(name, value)
        yield server


def losses_on(service):
    return {run_id: [row["loss"] for row in rows] for run_id, rows in service.rows.items()}


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
@pytest.mark.parametrize("status", [403, 413])
def test_online_rows_that_the_service_refuses_stay_owed(status, service, capsys):
    service.refusal = lambda path, body: (status, "no") if path.endswith("file_stream") else None
    with WandBLogger(run_dir="run") as logger:
        log_steps(logger, range(5))
    assert "5 points and the run's status did not reach wandb" in capsys.readouterr().err
    service.refusal = lambda path, body: None
    assert main(["sync", "run"]) == 0
    assert losses_on(service) == {read_run("run").id: [*range(5)]}


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
def test_online_verify_sends_a_lost_run_again_and_a_deleted_one_needs_a_new_id(service, capsys):
    with WandBLogger(run_dir="run") as logger:
        log_steps(logger, [1])
    run_id = read_run("run").id
    for _ in ("still there", "lost"):
        assert main(["sync", "run", "--verify"]) == 0
        assert losses_on(service) == {run_id: [1]}
        service.rows.clear()
    if "stop_fn" not in wandb.Settings.model_fields:  # An older SDK reports a timeout, and no cause.
        return
    deleted = 409, f"run {run_id} was previously created and deleted; try a new run name"
    service.refusal = lambda path, body: deleted if b"upsertBucket" in body and run_id.encode() in body else None
    assert main(["sync", "run", "--verify", '--option=settings={"init_timeout": 1}']) == 1
    assert "--option id=A_NEW_ID" in capsys.readouterr().err
    assert main(["sync", "run", "--option=id=new"]) == 0
    assert losses_on(service) == {"new": [1]}


@pytest.mark.parametrize("option", ["fork_from", "resume_from"])
def test_online_a_fork_or_a_rewind_happens_once(option, service):
    for step in (1, 2):
        with WandBLogger(run_dir="run", **{option: "earlier?_step=0"}) as logger:
            assert (getattr(logger.run.settings, option) is None) == (step == 2)
            log_steps(logger, [step])
    assert losses_on(service) == {"earlier" if option == "resume_from" else read_run("run").id: [1, 2]}


def is_delivering_here(process):
    with suppress(psutil.Error):  # An earlier test's may be ending.
        return "trackhub.delivery.child" in process.cmdline() and Path(process.cwd()) == Path.cwd()
    return False


def test_the_child_outlives_the_stop_button_and_takes_the_given_id_once(monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "for-one-child")
    loggers = [WandBLogger(run_dir="first", delivery="process", close_timeout=120)]
    (child,) = [child for child in psutil.Process().children() if is_delivering_here(child)]
    loggers.append(WandBLogger(run_dir="second", delivery="process", close_timeout=120))
    wait_for(lambda: list(Path("first").glob("wandb/offline-*/*.wandb")))
    child.send_signal(signal.SIGINT)  # As the SDK does.
    for step, logger in enumerate(loggers):
        log_steps(logger, [step])
        logger.close()
    assert points(read_wandb("first", "for-one-child"), "loss") == [(0, 0)]
    assert points(read_wandb("second", read_run("second").id), "loss") == [(1, 1)]


def test_an_axis_holds_for_earlier_and_later_keys_and_a_table_may_mix_types():
    with WandBLogger(run_dir="run") as logger:
        logger.log_metrics({"val/top1": 1, "tokens": 10, "loss": 1}, 1)
        logger.set_axis("val/top?", "tokens")
        logger.log_metrics({"val/top5": 1, "tokens": 20}, 2)
        logger.log_table("answers", [{"cell": 1}, {"cell": "text"}, {"cell": None}], 2)
    stored = read_wandb("run", read_run("run").id)
    assert stored.axes == {"val/top1": "tokens", "val/top5": "tokens"}
    assert json.loads(stored.files["table-file/answers"])["data"] == [[1], ["text"], [None]]


def log_files(logger):
    for step in (1, 2):
        Path("model.pt").write_text(f"weights {step}")
        logger.log_artifact("model.pt", step=step)
        log_steps(logger, [step])
    logger.log_image("sample", torch.zeros(2, 2), 2)


@pytest.mark.filterwarnings("error::trackhub.TrackhubWarning")
def test_online_files_media_and_long_labels_arrive_and_only_then_may_be_pruned(service):
    with WandBLogger(run_dir="run", name="n" * 200, group="g" * 200, job_type="j" * 70, tags=["t" * 70]) as logger:
        log_files(logger)
    assert service.contents("model.pt") == [b"weights 1", b"weights 2"] and len(service.contents("media/images")) == 1
    assert service.fields[read_run("run").id]["groupName"].startswith("g" * 100)
    with WandBLogger(run_dir="offline", mode="offline") as logger:
        log_files(logger)
    for run, left in [("run", 1), ("offline", 2)]:
        main(["prune", run])
        assert len(list(Path(run).rglob("model.pt"))) == left


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
@pytest.mark.parametrize("refused", ["createArtifact(", "/artifacts/", '"media/images', "/files/media", "late_param"])
def test_online_what_is_turned_down_beside_the_rows_stays_owed(refused, service, capsys):
    def refusal(path, body):
        return (403, "quota") if refused in path + body.decode() and not path.endswith("file_stream") else None

    service.refusal = refusal
    with WandBLogger(run_dir="run", close_timeout=5 if refused == "/artifacts/" else 120) as logger:
        log_files(logger)
        logger.log_params({"late_param": 1})
    assert "did not reach wandb" in capsys.readouterr().err
    main(["prune", "run"])
    service.refusal = lambda path, body: None
    assert main(["sync", "run"]) == 0
    run_id = read_run("run").id
    assert service.contents("model.pt") == [b"weights 1", b"weights 2"] and service.contents("media/images")
    assert "late_param" in service.fields[run_id]["config"]
    losses = [row["loss"] for row in service.rows[run_id] if "loss" in row]
    assert losses == [1, 2]


def test_online_close_sees_a_slow_upload_through(service):
    service.pause = 0.2
    Path("model.pt").write_bytes(bytes(50_000_000))
    with WandBLogger(run_dir="run", close_timeout=6) as logger:
        logger.log_artifact("model.pt")
    assert list(map(len, service.contents("model.pt"))) == [50_000_000]
    assert service.exit_codes == {read_run("run").id: 0}


@pytest.mark.parametrize("dead", ["/artifacts", "ArtifactType("])
def test_online_an_upload_to_a_dead_server_holds_up_neither_close_nor_the_exit(service, dead):
    service.refusal = lambda path, body: (503, "down") if dead in path + body.decode() else None
    Path("model.pt").write_bytes(bytes(1000))
    script = "import trackhub\ntrackhub.WandBLogger(run_dir='run', close_timeout=3).log_artifact('model.pt')"
    with start_script(script) as process:
        try:
            assert "did not reach wandb" in process.communicate(timeout=60)[1]
        finally:
            process.kill()


def test_online_an_upload_that_was_given_up_is_sent_by_sync_in_the_same_process(service):
    has_begun, others = threading.Event(), set(threading.enumerate())
    service.refusal = lambda path, body: has_begun.set() or (503, "down") if path.startswith("/artifacts") else None
    with WandBLogger(run_dir="run", close_timeout=2) as logger:
        log_files(logger)
        assert has_begun.wait(120)
    service.refusal = lambda path, body: None
    wait_for(lambda: not [thread for thread in set(threading.enumerate()) - others if thread.name == "trackhub-wandb"])
    assert wandb.run is None and main(["sync", "run"]) == 0
    assert service.contents("model.pt") == [b"weights 1", b"weights 2"]


def test_online_a_sync_of_a_live_run_does_not_end_it(service):
    from wandb.proto.wandb_internal_pb2 import RunExitRecord

    if not hasattr(RunExitRecord(), "not_complete"):
        pytest.skip("this SDK cannot leave a run unfinished")
    with HubLogger("wandb", run_dir="run", delivery="manual") as logger:
        log_steps(logger, [1])
        logger.flush()
        main(["sync", "run"])
        assert (losses_on(service), service.exit_codes) == ({read_run("run").id: [1]}, {})
    assert main(["sync", "run"]) == 0 and service.exit_codes == {read_run("run").id: 0}


def test_online_an_id_from_the_environment_serves_one_run_across_processes(service, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "shared")
    for step, name in enumerate(["first", "second", "first"]):
        monkeypatch.setattr("trackhub.backends.identity._holders", {})
        with WandBLogger(run_dir=name) as logger:
            log_steps(logger, [step])
    assert losses_on(service) == {"shared": [0, 2], read_run("second").id: [1]}


def test_a_run_that_the_user_started_holds_one_training():
    with wandb.init(dir="own") as own:
        for step in (1, 2):
            with WandBLogger(run_dir=f"trial{step}") as logger:
                log_steps(logger, [step])
        assert wandb.run is own
    assert points(read_wandb("own", own.id), "loss") == [(1, 1)]
    assert points(read_wandb("trial2", read_run("trial2").id), "loss") == [(2, 2)]


def test_online_the_scripts_own_calls_never_fail_while_a_successor_takes_over(service):
    with WandBLogger(run_dir="run") as logger:
        log_steps(logger, [1, 2, 3])
    first, done = read_run("run").id, threading.Event()
    with WandBLogger(run_dir="run", config={"lr": 1}, close_timeout=120) as logger, ThreadPoolExecutor(1) as pool:
        held, log = logger.run, wandb.log

        def keep_logging():
            count = 0
            while not done.wait(0.01):
                count += 1
                (held.log, log, wandb.log)[count % 3]({"own": wandb.config.lr})
            return count

        calls = pool.submit(keep_logging)
        logger.rewind(1)
        logger.log_metrics({"loss": 0.5}, 2)
        try:
            wait_for(lambda: logger.flush() or (held.id != first and service.exit_codes[first] == 255))
        finally:
            done.set()
        held.summary["mine"], successor = 1, held.id
        assert wandb.run is held is logger.run
    assert wandb.run is None and '"mine"' in service.summaries[successor]
    assert sum("own" in row for rows in service.rows.values() for row in rows) == calls.result()
    assert [row["loss"] for row in service.rows[successor] if "loss" in row] == [1, 0.5]
    assert service.fields[first]["displayName"] == "run (abandoned 1)" and '"lr"' in service.fields[successor]["config"]
    assert (service.fields[successor]["displayName"], service.exit_codes[successor]) == ("run", 0)


@pytest.mark.parametrize("chosen", [None, "chosen"])
def test_the_drop_in_gets_a_successor_unless_the_script_chose_the_id(chosen):
    with drop_in.init(project="p", id=chosen, name="job") as run:
        for loss in (1, 9, 9):
            run.log({"loss": loss, "system/load": 1})
    with drop_in.init(project="p", resume_from=f"{run.id}?_step=0") as run:
        run.log({"loss": 0.5})
    shutil.copytree(run.logger.run_dir / "wandb", "offline", symlinks=True)
    shutil.rmtree("runs")  # An import skips the runs that are at hand.
    import_runs("offline", into="imported")
    found = {each.name: each for each in read_runs("imported")}
    if chosen:
        assert {name: each.tags for name, each in found.items()} == {"job": ["mixed-after-step=0"]}
    else:
        curves = {name: each.scalars["loss"].values.tolist() for name, each in found.items()}
        assert curves == {"job": [1, 0.5], "job (abandoned 1)": [1, 9, 9]}
        assert found["job"].scalars["system/load"].values.tolist() == [1]


def test_an_axis_with_a_dot_gets_no_false_value(service):
    with WandBLogger(run_dir="run") as logger:
        logger.set_axis("*loss", "train.tokens")
        logger.log_metrics({"loss": 1, "train.tokens": 10}, 1)
        logger.log_metrics({"val/loss": 2}, 2)
    (rows,) = service.rows.values()
    assert [(row["train.tokens"], row.get("train")) for row in rows] == [(10, None), (10, None)]


@pytest.mark.parametrize("is_adopted", [False, True])
def test_online_the_scripts_own_step_is_kept_behind_the_loggers_rows(is_adopted, service):
    with wandb.init() if is_adopted else nullcontext(), WandBLogger(run_dir="run") as logger:
        log_steps(logger, range(10))
        wait_for(lambda: logger.flush() or logger.run.step >= 10)
        wandb.log({"own": 0.5}, step=3)
        logger.run.log({"own": 0.25}, 4)
    (rows,) = service.rows.values()
    assert [(row["global_step"], row["own"]) for row in rows if "own" in row] == [(3, 0.5), (4, 0.25)]


def test_online_rows_stay_owed_however_long_an_outage_lasts(service, monkeypatch):
    def owed_after_a_kill():
        logger.flush()
        folder = RunFolder(logger.run_dir)
        (cursor,) = CursorStore(folder, read_run("run").id).read_all().values()
        return cursor.points_left(folder)

    monkeypatch.setattr(WandBBackend, "settle_time", 0.2)
    is_back, is_asked = threading.Event(), threading.Event()

    def hang(path, body):
        if path.endswith("file_stream"):
            is_asked.set()
            is_back.wait(100)

    service.refusal = hang
    with WandBLogger(run_dir="run", settings={"x_file_stream_transmit_interval": 1}) as logger:
        try:
            log_steps(logger, [0])
            assert is_asked.wait(100)
            log_steps(logger, range(1, 6))
            owed_after_a_kill()
            time.sleep(3 * WandBBackend.settle_time)
            assert owed_after_a_kill() >= 5
        finally:
            is_back.set()
        steps = itertools.count(6)
        wait_for(lambda: log_steps(logger, [next(steps)]) or owed_after_a_kill() < logger.run.step - 5)


@pytest.mark.parametrize(("arrived", "last"), [(0, 5), (2, 6), (5, 6), (7, 5)])
def test_online_rows_that_arrived_before_the_machine_was_lost_are_not_sent_twice(service, arrived, last, monkeypatch):
    monkeypatch.setattr("trackhub.backends.wandb.arrived.PAGE", 2)
    logged = [(1, 1), (2, 2), (2, 2), (2, 2), (3, math.inf), (4, 4), (5, 5)]
    with WandBLogger(run_dir="run", close_timeout=120) as logger:
        (path,) = Path("run/delivery").glob("*.json")
        at_first = path.read_bytes()
        for step, value in logged:
            logger.log_metrics({"loss": value}, step)
        logger.close(status="killed")
    (rows,) = service.rows.values()
    del rows[arrived:]
    shutil.rmtree("run/wandb")
    path.write_bytes(at_first)
    service.summaries.clear()
    with WandBLogger(run_dir="run", close_timeout=120) as logger:
        logger.rewind(4)
        log_steps(logger, range(5, last + 1))
    ((run_id, rows),) = service.rows.items()
    assert [(row["global_step"], float(row["loss"])) for row in rows] == logged + identity(range(6, last + 1))
    assert json.loads(service.summaries[run_id])["loss"] == last
