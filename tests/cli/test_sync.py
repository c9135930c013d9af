import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.backends.readers import mlflow_run, read_mlflow, read_tensorboard
from tests.helpers import everything_in, identity, log_steps, points, run_script
from tests.servers import wait_for
from trackhub import HubLogger, read_run
from trackhub.cli.main import main
from trackhub.delivery.sync import Sync


def record(steps, backends=(), run_dir="run", **options):
    with HubLogger(backends, run_dir=run_dir, delivery="manual", **options) as logger:
        log_steps(logger, steps)


def start(*arguments):
    return subprocess.Popen([sys.executable, "-m", "trackhub", *arguments], stderr=subprocess.PIPE, text=True)


def listing(capsys, *paths):
    capsys.readouterr()
    assert main(["ls", "--json", *paths]) == 0
    return json.loads(capsys.readouterr().out)


def test_manual_delivery_needs_no_sdk_and_says_what_to_do():
    result = run_script("""
        import sys, trackhub
        names = ["tensorboard", "mlflow", "wandb", "clearml", "neptune", "visdom", "polyaxon"]
        sys.modules.update(dict.fromkeys([*names, "traceml", "torch"]))
        sys.addaudithook(lambda event, _: event == "socket.connect" and print("connected"))
        with trackhub.HubLogger(names, run_dir="run", delivery="manual") as logger:
            logger.log_metrics({"loss": 1}, 1)
    """)
    assert (result.returncode, result.stdout) == (0, "") and "trackhub sync " in result.stderr, result.stderr


def test_a_resumed_and_moved_folder_synced_twice(mlflow_server, proxy, capsys):
    for steps in (range(1, 51), range(51, 101)):
        record(steps, {"mlflow": {"tracking_uri": proxy.url}}, params={"lr": 0.1})
    shutil.move("run", "moved")
    assert main(["sync", "moved"]) == 0
    assert f"moved -> mlflow (tracking_uri={proxy.url})" in capsys.readouterr().err
    requests = len(proxy.requests)
    assert main(["sync", "moved"]) == 0
    assert len(proxy.requests) == requests
    run = read_run("moved")
    stored, info = read_mlflow(mlflow_server.url, run), mlflow_run(mlflow_server.url, run)[1].info
    assert (stored.status, stored.params, points(stored, "loss")) == (
        "finished",
        {"lr": "0.1"},
        identity(range(1, 101)),
    )
    assert [point.time for point in stored.scalars["loss"]] == pytest.approx(run.scalars["loss"].times, abs=1e-3, rel=0)
    assert (info.start_time / 1000, info.end_time / 1000) == pytest.approx(
        (run.start_times[0], run.end_time), abs=1, rel=0
    )


def test_copies_of_a_folder_make_one_run(mlflow_server):
    record(range(10), {"mlflow": {"tracking_uri": mlflow_server.url}})
    shutil.copytree("run", "copy")
    assert main(["sync", "run", "copy"]) == 0
    assert points(read_mlflow(mlflow_server.url, read_run("run")), "loss") == identity(range(10))


def test_replay_into_a_tracker_that_the_run_never_used_and_at_two_places():
    record(range(10), {"mlflow": {"tracking_uri": "http://127.0.0.1:9"}})
    for place in ("one", "2"):
        assert main(["sync", "run", "--to", "tensorboard", "--option", f"log_dir={place}"]) == 0
        assert points(read_tensorboard(place), "loss") == identity(range(10))


def test_restart_sends_everything_again():
    record(range(10), ["tensorboard"])
    assert main(["sync", "run"]) == 0
    shutil.rmtree("run/tensorboard")
    assert main(["sync", "run", "--restart"]) == 0
    assert points(read_tensorboard("run/tensorboard"), "loss") == identity(range(10))


def test_a_folder_of_runs_with_a_bad_one_among_them(capsys):
    for name in ("a", "b", "deep/c"):
        record(range(3), ["tensorboard"], f"runs/{name}")
    Path("runs/b/run.json").write_text('{"format": 99}')
    assert [[item["points"] for item in run.get("trackers", [])] for run in listing(capsys)] == [[3], [], [3]]
    assert main(["sync", "runs"]) == 2
    assert "format version 99" in capsys.readouterr().err
    assert points(read_tensorboard("runs/deep/c/tensorboard"), "loss") == identity(range(3))
    assert main(["ls"]) == 0
    assert capsys.readouterr().out.count("tensorboard: up to date") == 2
    assert [run["status"] for run in listing(capsys)] == ["finished", "unreadable", "finished"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere", "no run folder at or below nowhere"),
        ("run", "choose one with --to"),
        ("run --to tensorbord", "did you mean 'tensorboard'"),
        ("run --to mlflow --option uri", "KEY=VALUE"),
        ("run --to mlflow --option tracking_url=x", "did you mean 'tracking_uri'"),
        ("run --to mlflow --to wandb --option project=x", "NAME.project"),
    ],
)
def test_mistakes_are_named(arguments, message, capsys):
    record([1])
    assert main(["sync", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_follow_keeps_up_with_a_live_run_and_ends_with_it():
    logger = HubLogger({"tensorboard": {"log_dir": "tb"}}, run_dir="run", delivery="manual")
    with start("sync", "run", "--follow") as follower:
        try:
            for step in (1, 2):
                log_steps(logger, [step])
                wait_for(lambda n=step: Path("tb").exists() and len(points(read_tensorboard("tb"), "loss")) == n)
        finally:
            logger.close(status="failed")
            follower.communicate()
    assert (follower.returncode, read_tensorboard("tb").status) == (0, "failed")


def test_a_followed_run_that_lacks_a_target_is_not_up_to_date(capsys, monkeypatch):
    logger = HubLogger(["tensorboard", "wandb"], run_dir="run", delivery="manual")
    monkeypatch.setattr("trackhub.backends.wandb.WandBBackend.requires", {"no_such_module": "some-sdk"})
    follow = Sync.follow
    monkeypatch.setattr(Sync, "follow", lambda sync: (follow(sync), logger.close()))
    assert main(["sync", "run", "--follow", "--timeout=200"]) == 2
    assert "up to date" not in capsys.readouterr().err


def test_sync_of_a_live_run_leaves_it_running(mlflow_server):
    with HubLogger({"mlflow": {"tracking_uri": mlflow_server.url}}, run_dir="run", delivery="manual") as logger:
        log_steps(logger, [1])
        logger.flush()
        assert main(["sync", "run"]) == 0
        stored = read_mlflow(mlflow_server.url, read_run("run"))
    assert (stored.status, points(stored, "loss")) == ("running", [(1, 1)])


def test_sync_beside_the_live_loggers_own_delivery():
    with HubLogger(["tensorboard"], run_dir="run") as logger:
        log_steps(logger, [1])
        logger.flush()
        assert main(["sync", "run"]) == 0
    assert len(list(Path("run/tensorboard").iterdir())) == 1


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_sync_and_two_at_once(mlflow_server, proxy, number):
    record(range(3000), {"mlflow": {"tracking_uri": proxy.url}})
    reached, interrupted = threading.Event(), threading.Event()

    def hold_the_second_batch(path, body):
        if b'"step":1500' in body:
            reached.set()
            interrupted.wait()

    proxy.fault = hold_the_second_batch
    with start("sync", "run") as first:
        try:
            assert reached.wait(200)
            first.send_signal(number)
            assert first.wait(60) in (-signal.SIGKILL, 130)
        finally:
            interrupted.set()
    proxy.requests.clear()
    with start("sync", "run", "--timeout=200") as second:
        assert main(["sync", "run", "--timeout=200"]) == second.wait() == 0
    assert sum("log-batch" in path for path, _ in proxy.requests) <= 4
    stored = read_mlflow(mlflow_server.url, read_run("run"))
    assert (stored.status, points(stored, "loss")) == ("finished", identity(range(3000)))


def test_someone_elses_folder_is_data(capsys):
    record([1], ["tensorboard"])
    Path("private.yaml").write_text("mine: {value: private-marker}")
    Path("run/sitecustomize.py").write_text("open('ran', 'w')")
    manifest = json.loads(Path("run/run.json").read_text())

    def sync(backend, options, *flags):
        Path("run/run.json").write_text(json.dumps(manifest | {"backends": [{"backend": backend, "options": options}]}))
        return main(["sync", "run", *flags])

    assert sync("sitecustomize:Backend", {}) == 2
    assert sync("wandb", {"config": str(Path("private.yaml").resolve())}) == 0
    assert b"private-marker" not in everything_in("run") and not Path("ran").exists()
    assert sync("tensorboard", {"log_dir": "\x1b[2Jelsewhere"}, "--dry-run") == 0
    assert "\\x1b[2Jelsewhere" in capsys.readouterr().err and not list(Path().glob("*elsewhere"))


def test_backends_lists_what_is_missing(monkeypatch, capsys):
    monkeypatch.setattr("trackhub.backends.wandb.WandBBackend.requires", {"no_such_module": "some-sdk"})
    assert main(["backends", "--json"]) == 0
    states = {row["backend"]: row["state"] for row in json.loads(capsys.readouterr().out)}
    assert (states["tensorboard"], states["wandb"]) == ("ready", "needs: pip install some-sdk")
    with pytest.raises(ModuleNotFoundError, match="pip install some-sdk"):
        HubLogger(["wandb"])


def test_a_copy_that_was_cut_mid_line_and_copied_again_loses_nothing():
    record(range(10), {"tensorboard": {"log_dir": "tb"}})
    journal = Path("run/journal/0001.jsonl")
    whole = journal.read_bytes()
    for content in (whole[: whole.index(b'"step":9')], whole):
        journal.write_bytes(content)
        assert main(["sync", "run"]) == 0
    stored = read_tensorboard("tb")
    assert (stored.status, points(stored, "loss")) == ("finished", identity(range(10)))


def test_a_destination_that_looks_like_a_password_in_the_environment_stays_whole(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "research")
    record([1], {"tensorboard": {"log_dir": "research"}})
    assert main(["sync", "run"]) == 0
    assert points(read_tensorboard("research"), "loss") == [(1, 1)]


def test_a_wrong_setting_leaves_an_earlier_run_as_it_was(capsys):
    HubLogger({"tensorboard": {"log_dir": "tb"}}, run_dir="run").close()
    with pytest.raises(ValueError, match="log_dir"):
        HubLogger({"tensorboard": {"log_dir": "run/run.json"}}, run_dir="run")
    (run,) = listing(capsys, "run")
    assert (run["status"], [tracker["complete"] for tracker in run["trackers"]]) == ("finished", [True])


def test_a_folder_whose_line_ends_were_changed_syncs_on_from_its_cursor(capsys):
    record(range(2000), {"tensorboard": {"log_dir": "tb"}})
    assert main(["sync", "run"]) == 0
    record([2000])
    for path in [*Path("run").rglob("*.json"), *Path("run").rglob("*.jsonl")]:
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert [tracker["points"] for tracker in listing(capsys, "run")[0]["trackers"]] == [1]
    assert (main(["sync", "run"]), read_run("run").damaged_lines) == (0, 0)
    assert points(read_tensorboard("tb"), "loss") == identity(range(2001))


def test_a_run_that_names_no_backend_goes_on_only_to_where_it_was_sent(monkeypatch, capsys):
    monkeypatch.setenv("TRACKHUB_BACKENDS", "tensorboard")
    for name in ("private", "secret", "sent"):
        record([1], run_dir=f"runs/{name}")
    assert main(["sync", "runs/sent", "--to", "tensorboard"]) == 0
    record([2], run_dir="runs/sent")
    capsys.readouterr()
    assert main(["sync"]) == 2
    assert "runs/private and 1 more name no backend: choose one with --to" in capsys.readouterr().err
    assert [path.parent.name for path in Path("runs").glob("*/tensorboard")] == ["sent"]
    assert points(read_tensorboard("runs/sent/tensorboard"), "loss") == identity([1, 2])


def test_a_read_only_folder_is_replayed_once_and_left_as_it_is(monkeypatch, tmp_path, capsys):
    record(range(10))
    before, access = everything_in("run"), os.access
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    # Permissions do not bind root, who may be running the tests.
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != tmp_path / "run" and access(path, mode))
    for _ in range(2):
        assert main(["sync", "run", "--to", "tensorboard", "--option", "log_dir=tb"]) == 0
    assert points(read_tensorboard("tb"), "loss") == identity(range(10)) and len(list(Path("tb").glob("events*"))) == 1
    assert everything_in("run") == before and listing(capsys, "run")[0]["trackers"][0]["complete"]


def test_many_runs_get_a_total_and_no_progress_bars_in_a_pipe(capsys):
    for name in "abc":
        record([1], ["tensorboard"], f"runs/{name}")
    capsys.readouterr()
    assert main(["sync", "runs"]) == 0
    lines = capsys.readouterr().err.splitlines()
    assert (len(lines), lines[-1]) == (7, "trackhub: 3 of 3 runs are up to date")
