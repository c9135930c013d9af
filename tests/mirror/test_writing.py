import json
import os
import shutil
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import trackhub.cli.main
from tests.backends.readers import read_mlflow, read_tensorboard
from tests.helpers import curve, identity, log_steps
from tests.mirror.machines import Machine, tell
from tests.servers import S3_KEYS, wait_for
from trackhub import HubLogger, TrackhubWarning, read_run, read_runs
from trackhub.mirror import copy, trees
from trackhub.mirror.bucket import Bucket
from trackhub.mirror.pieces import piece_name


@pytest.fixture
def url(bucket):
    return f"{bucket}/a"


def test_a_run_is_whole_on_another_machine(url, elsewhere):
    Path("model").mkdir()
    Path("model/weights [1].bin").write_bytes(b"\0\1\2")
    with HubLogger(run_dir=url, params={"lr": 0.1, "api_key": "made-up-key-123456"}, tags="first") as logger:
        print("a private line")
        log_steps(logger, range(100))
        logger.log_image("sample", np.zeros((4, 4, 3), "uint8"), 3)
        logger.log_table("rows", [{"a": 1}], 3)
        logger.log_artifact("model")
        assert logger.run_dir.is_dir()
        assert logger.flush()
    elsewhere()
    run = read_run(url)
    assert (run.status, run.params["lr"], run.tags, run.name) == ("finished", 0.1, ["first"], "a")
    assert curve(run, "loss") == identity(range(100))
    assert run.tables["rows"][0].rows == [[1]]
    assert Path(run.images["sample"][0].path).read_bytes().startswith(b"\x89PNG")
    assert not list(run.path.glob("blobs/*/model"))
    assert Path(run.artifacts["model"][0].path, "weights [1].bin").read_bytes() == b"\0\1\2"
    assert (run.console, run.damaged_lines) == ("", 0)
    assert len([name for name in Bucket(url).files() if not name.startswith("blobs/")]) <= 2
    stored = b"".join(path.read_bytes() for path in run.path.parents[3].rglob("*") if path.is_file())
    for secret in (S3_KEYS["AWS_SECRET_ACCESS_KEY"], "made-up-key-123456", "a private line"):
        assert secret.encode() not in stored


@pytest.mark.parametrize("setting", ["TRACKHUB_ROOT", "TRACKHUB_RUN_DIR", "file"])
def test_the_root_and_the_variable_may_be_urls(bucket, setting, monkeypatch, elsewhere, capsys):
    if setting == "file":
        Path("trackhub.toml").write_text(f'root = "{bucket}"')
    else:
        monkeypatch.setenv(setting, bucket)
    with HubLogger() as logger:
        log_steps(logger, range(3))
    assert f"recording a new run in {bucket}" in capsys.readouterr().err
    elsewhere()
    (run,) = read_runs(bucket if setting == "TRACKHUB_RUN_DIR" else None)
    assert curve(run, "loss") == identity(range(3))


def test_what_is_missing_is_an_error_at_the_start(url, monkeypatch):
    with pytest.raises(FileNotFoundError, match="does not exist: create it"):
        HubLogger(run_dir="s3://missing/a")
    with pytest.raises(ValueError, match="no kind of store"):
        HubLogger(run_dir="s4://lab/a")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    for if_exists in (None, "join"):
        with pytest.raises(PermissionError, match="set AWS_ACCESS_KEY_ID"):
            HubLogger(run_dir=url, if_exists=if_exists)
    refusal = Machine("bare", url).run("""
        sys.modules["s3fs"] = None
        try:
            trackhub.HubLogger(run_dir=url)
        except ImportError as error:
            say(error)
    """)
    assert "pip install s3fs" in refusal.stdout


def test_a_job_goes_on_after_its_machine_has_vanished(url, bucket_proxy, mlflow_server):
    script = f"""
        logger = trackhub.HubLogger({{"mlflow": {{"tracking_uri": "{mlflow_server.url}"}}}}, run_dir=url)
    """
    first = Machine("first", url)
    process = first.start(
        script
        + """
        log(logger, range(50))
        mark = logger.state_dict()
        log(logger, range(50, 80), times=-1)
        assert logger.flush()
        say(json.dumps(mark))
        for step in range(80, 10**9):
            log(logger, [step], times=-1)
            time.sleep(0.01)
        """
    )
    wait_for(lambda: len(read_run(url).scalars["loss"]) > 100)
    assert read_run(url).status == "running"
    first.vanish(process)
    resume = """
        logger.load_state_dict(json.loads(sys.argv[2]))
        log(logger, range(50, 70))
        assert logger.flush()
        logger.close()
    """
    Machine("second", url).run(script + resume, process.first_line)
    run = read_run(url)
    assert (run.status, len(run.start_times), curve(run, "loss")) == ("finished", 2, identity(range(70)))
    stored = read_mlflow(mlflow_server.url, run)
    assert [(point.step, point.value) for point in stored.scalars["loss"]] == identity(range(70))
    assert stored.status == "finished"


def test_going_on_fetches_neither_the_media_nor_all_the_points(url, bucket_proxy):
    first = Machine("first", url)
    process = first.start("""
        logger = trackhub.HubLogger(run_dir=url)
        noise = np.random.default_rng(0)
        logger.log_image("noise", noise.integers(256, size=(300, 300, 3), dtype="uint8"), 0)
        for step, row in enumerate(noise.random((20_000, 40)).tolist()):
            logger.log_metrics({"loss": step, **{f"k{index}": value for index, value in enumerate(row)}}, step)
        mark = logger.state_dict()
        log(logger, range(20_000, 20_010), times=-1)
        assert logger.flush()
        say(json.dumps(mark))
        input()
    """)
    first.vanish(process)
    bucket_proxy.exchanges.clear()
    script = """
        with trackhub.HubLogger(run_dir=url) as logger:
            logger.load_state_dict(json.loads(sys.argv[2]))
            log(logger, range(20_000, 20_005))
    """
    Machine("second", url).run(script, process.first_line)
    (summary,) = json.loads(Machine("third", url).command("ls", url, "--json").stdout)
    assert summary["step"] == 20_004
    assert not [path for _, path, _, _ in bucket_proxy.exchanges if "/blobs/" in path]
    assert sum(received for *_, received in bucket_proxy.exchanges) < 6.4e6 / 4
    assert curve(read_run(url, keys="loss"), "loss") == identity(range(20_005))


def test_a_second_owner_is_refused_and_one_that_wakes_up_changes_nothing(url, mlflow_server):
    opening = f"""
        logger = trackhub.HubLogger({{"mlflow": {{"tracking_uri": "{mlflow_server.url}"}}}}, run_dir=url)
    """
    old = Machine("old", url)
    process = old.start(
        opening
        + """
        log(logger, range(10))
        assert logger.flush()
        say(json.dumps(logger.state_dict()))
        input()
        log(logger, range(10, 30), times=-1)
        say(logger.flush(1))
        logger.close(status="failed")
        """
    )
    with pytest.raises(RuntimeError, match=f"another logger is writing to {url}"):
        HubLogger(run_dir=url)
    process.send_signal(signal.SIGSTOP)
    resume = """
        logger.load_state_dict(json.loads(sys.argv[2]))
        log(logger, range(10, 20))
        logger.close()
    """
    Machine("new", url).run(opening + resume, process.first_line)
    process.send_signal(signal.SIGCONT)
    assert tell(process) == "False"
    _, errors = process.communicate()
    run = read_run(url)
    assert (run.status, curve(run, "loss")) == ("finished", identity(range(20)))
    stored = read_mlflow(mlflow_server.url, run)
    assert ([point.value for point in stored.scalars["loss"]], stored.status) == (list(range(20)), "finished")
    assert "another job has taken over" in errors
    (kept,) = read_runs(old.disk / "state" / "trackhub" / "unsent")
    assert str(kept.path) in errors
    assert kept.scalars["loss"].values[-1] == -29


def test_a_store_that_ignores_the_condition_is_noticed(url, bucket_proxy):
    bucket_proxy.changed_statuses = {412: 200}
    with pytest.warns(TrackhubWarning, match="ignores create-if-absent"), HubLogger(run_dir=url) as logger:
        log_steps(logger, range(3))
    assert read_run(url).status == "finished"


@pytest.mark.parametrize("fault", [403, 500, "drop"])
def test_an_outage_loses_nothing_and_sync_sends_the_rest(url, bucket_proxy, fault, capsys, elsewhere):
    logger = HubLogger(run_dir=url, close_timeout=1)
    bucket_proxy.fault = lambda path, body: fault
    log_steps(logger, range(5))
    logger.log_image("sample", np.zeros((4, 4, 3), "uint8"), 3)
    with warnings.catch_warnings(action="ignore"):
        assert not logger.flush()
        logger.close()
        assert curve(logger.run_dir, "loss") == identity(range(5))
    assert f"trackhub sync {url}" in capsys.readouterr().err
    bucket_proxy.fault = lambda path, body: None
    assert trackhub.cli.main.main(["sync", url]) == 0
    elsewhere()
    run = read_run(url)
    assert (run.status, curve(run, "loss"), len(run.images["sample"])) == ("finished", identity(range(5)), 1)


def test_a_job_that_starts_in_an_outage_hides_no_run(url, bucket_proxy, elsewhere, monkeypatch):
    with HubLogger(run_dir=url) as logger:
        log_steps(logger, range(5))
    elsewhere()
    monkeypatch.setattr("trackhub.session.owner.BUCKET_WAIT", 0.5)
    bucket_proxy.fault = lambda path, body: 500
    with pytest.warns(TrackhubWarning, match="cannot be reached|recovered"), HubLogger(run_dir=url) as logger:
        log_steps(logger, range(8))
        assert not logger.flush()
        bucket_proxy.fault = lambda path, body: None
        assert logger.flush()
    elsewhere()
    assert [len(read_run(place).scalars["loss"]) for place in (url, f"{url}~1")] == [8, 5]


def test_a_job_that_starts_in_an_outage_still_resumes_its_run(bucket, url, bucket_proxy, elsewhere, monkeypatch):
    with HubLogger(run_dir=url) as logger:
        log_steps(logger, range(5))
        mark = logger.state_dict()
    elsewhere()
    monkeypatch.setattr("trackhub.session.owner.BUCKET_WAIT", 0.5)
    bucket_proxy.fault = lambda path, body: 503
    with warnings.catch_warnings(action="ignore"), HubLogger(run_dir=url) as logger:
        bucket_proxy.fault = lambda path, body: None
        logger.load_state_dict(mark)
        log_steps(logger, range(5, 8))
    elsewhere()
    (run,) = read_runs(bucket)
    assert (run.id, curve(run, "loss")) == (mark["run"], identity(range(8)))


def test_a_kill_and_a_sigterm_cost_nothing_while_the_machine_lives(bucket):
    script = """
        logger = trackhub.HubLogger(run_dir=url)
        log(logger, range(10))
        time.sleep(0.5)
        say("logged")
        input()
    """
    for number in (signal.SIGTERM, signal.SIGKILL):
        process = Machine("job", f"{bucket}/{number}", interval=1000).start(script)
        process.send_signal(number)
        process.communicate()
        wait_for(lambda: (run := read_run(f"{bucket}/{number}")).status == "killed" and run.scalars)  # noqa: B023
        assert curve(read_run(f"{bucket}/{number}"), "loss") == identity(range(10))


def test_a_run_that_is_left_open_is_closed_in_the_bucket(url, s3_server):
    by_name = s3_server.url.replace("127.0.0.1", "localhost")
    Machine("job", url, interval=1000, AWS_ENDPOINT_URL=by_name).run("""
        logger = trackhub.HubLogger(run_dir=url)
        for step in range(3):
            logger.log_image("sample", np.zeros((4, 4, 3), "uint8"), step)
    """)
    run = read_run(url)
    assert (run.status, len(run.images["sample"])) == ("finished", 3)


def test_starting_over_sets_the_earlier_run_aside_and_its_checkpoint_brings_it_back(bucket, url, elsewhere):
    def train(steps, shade, mark=None):
        with HubLogger(run_dir=url) as logger:
            logger.load_state_dict(mark or {})
            log_steps(logger, steps)
            logger.log_image("sample", np.full((2, 2, 3), shade, "uint8"), steps[-1])
            return logger.state_dict()

    def lengths():
        result = Machine("laptop", bucket).run("""
            runs = trackhub.read_runs(url)
            say({run.path.name: (len(run.scalars["loss"]), len(run.images["sample"])) for run in runs})
        """)
        return eval(result.stdout)

    mark = train(range(10), 0)
    assert lengths() == {"a": (10, 1)}
    elsewhere()
    train(range(4), 100)
    assert lengths() == {"a": (4, 1), "a~1": (10, 1)}
    elsewhere()
    train(range(10, 12), 200, mark)
    assert lengths() == {"a": (12, 2), "a~2": (4, 1)}
    with pytest.raises(ValueError, match="was set aside"):
        HubLogger(run_dir=f"{url}~2")


def test_a_branch_finds_its_parent_in_the_bucket(bucket, elsewhere, monkeypatch, tmp_path):
    with HubLogger(run_dir=f"{bucket}/trunk") as logger:
        log_steps(logger, range(5))
        mark = logger.state_dict()
        log_steps(logger, range(5, 9))
    elsewhere()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
    with HubLogger(run_dir=f"{bucket}/branch") as logger:
        logger.load_state_dict(mark)
        log_steps(logger, range(5, 7))
    elsewhere()
    run = read_run(f"{bucket}/branch")
    assert (run.parent.name, curve(run, "loss")) == ("trunk", identity(range(7)))


def test_guests_on_other_machines_reach_the_run_and_its_tracker(url, mlflow_server, monkeypatch):
    monkeypatch.setattr(copy, "INTERVAL", 0.3)
    guest = """
        with trackhub.HubLogger(run_dir=url, if_exists="join") as logger:
            log(logger, range(3), sys.argv[2])
            logger.log_image(sys.argv[2], np.zeros((4, 4, 3), "uint8"), 0)
            say(logger.flush())
    """
    Machine("early", url).run(guest, "early")
    with HubLogger({"mlflow": {"tracking_uri": mlflow_server.url}}, run_dir=url) as logger:
        log_steps(logger, range(5))
        assert logger.flush()
        assert Machine("evaluator", url).run(guest, "during").stdout.strip() == "True"
    late = guest.replace("(run_dir", f'({{"mlflow": {{"tracking_uri": "{mlflow_server.url}"}}}}, run_dir')
    assert Machine("late", url).run(late, "late").stdout.strip() == "True"
    run = read_run(url)
    stored = read_mlflow(mlflow_server.url, run)
    for key in ("early", "during", "late"):
        assert curve(run, key) == [(point.step, point.value) for point in stored.scalars[key]] == identity(range(3))
        assert len(run.images[key]) == 1
    assert run.status == stored.status == "finished"


def test_a_rank_on_another_machine_goes_back_with_rank_0(url):
    script = """
        with trackhub.HubLogger(run_dir=url, every_rank=True) as logger:
            say("open")
            start = int(input())
            if start:
                logger.rewind(start - 1)
            log(logger, range(start, 10), times=-1 if start else 1)
            logger.flush()
            say("done")
            input()
    """
    for start in (0, 5):
        machines = [Machine(f"node-{start}-{rank}", url, RANK=str(rank), WORLD_SIZE="2") for rank in range(2)]
        ranks = [machine.start(script) for machine in machines]
        ranks[1].stdin.write(f"{start}\n")
        ranks[1].stdin.flush()
        assert tell(ranks[0], start) == ranks[1].stdout.readline().strip() == "done"
        for rank in ranks:
            rank.communicate("\n")
    run = read_run(url)
    expected = [(step, step if step < 5 else -step) for step in range(10)]
    assert curve(run, "loss") == curve(run, "rank_1/loss") == expected


def test_an_unchanged_program_is_recorded_in_the_bucket_and_resumes_there(bucket):
    Path("train.py").write_text(
        "import sys, wandb\n"
        "run = wandb.init(project='p', id='job', resume='allow')\n"
        "run.log({'loss': run.step})\n"
        "sys.exit(int(sys.argv[1]))\n"
    )
    for code in (1, 0):
        machine = Machine(f"machine-{code}", bucket, TRACKHUB_ROOT=bucket)
        assert machine.command("exec", "--", sys.executable, "train.py", str(code)).returncode == code
    run = read_run(f"{bucket}/p/job")
    assert (run.status, curve(run, "loss")) == ("finished", identity(range(2)))


def test_tasks_that_share_a_url_are_one_run(url):
    script = """
        with trackhub.HubLogger(run_dir=url) as logger:
            log(logger, range(3))
            say(logger.run_dir is not None)
            input()
    """
    job = {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}
    tasks = [Machine(f"node-{task}", url, SLURM_PROCID=str(task), **job).start(script) for task in range(2)]
    assert [task.first_line.strip() for task in tasks] == ["True", "False"]
    for task in tasks:
        task.communicate("\n")
    assert curve(read_run(url), "loss") == identity(range(3))


def test_forked_workers_log_without_reaching_for_the_bucket(url):
    Machine("job", url).run("""
        from trackhub.mirror.bucket import Bucket

        with trackhub.HubLogger(run_dir=url) as logger:
            if not (worker := os.fork()):
                Bucket._request = lambda self: os._exit(1)
                log(logger, range(3), "worker")
                time.sleep(1)
                logger.close()
                os._exit(0)
            assert os.waitpid(worker, 0)[1] == 0
    """)
    assert curve(read_run(url), "worker") == identity(range(3))


def test_a_long_run_stays_few_objects_and_each_piece_costs_two_requests(url, bucket_proxy):
    with HubLogger(run_dir=url, provenance=False) as logger:
        bucket_proxy.exchanges.clear()
        for start in range(0, 1500, 10):
            log_steps(logger, range(start, start + 10))
            assert logger.flush()
        assert len(bucket_proxy.exchanges) < 2.1 * 150
        assert len(Bucket(url).files()) < 32 + 3 * 8
    assert len(Bucket(url).files()) <= 5
    journal = (logger.run_dir / "journal" / "0001.jsonl").stat().st_size
    assert sum(sent for _, _, sent, _ in bucket_proxy.exchanges) < 4 * journal + 150 * 1500
    assert curve(read_run(url), "loss") == identity(range(1500))


def test_a_live_run_outlives_the_deletion_of_either_side(url, elsewhere):
    with pytest.warns(TrackhubWarning, match="was deleted"), HubLogger(run_dir=url) as logger:
        log_steps(logger, range(5))
        assert logger.flush()
        shutil.rmtree(os.environ["XDG_CACHE_HOME"])
        log_steps(logger, range(5, 10))
        assert logger.flush()
        Bucket(url).delete(Bucket(url).files())
        log_steps(logger, range(10, 15))
        assert logger.flush()
        elsewhere_run = Machine("laptop", url).run("say(len(trackhub.read_run(url).scalars['loss']))")
    assert elsewhere_run.stdout.strip() == "15"


def test_a_run_that_was_deleted_in_the_bucket_is_gone(bucket, url):
    with HubLogger(run_dir=url) as logger:
        log_steps(logger, range(5))
    Bucket(url).delete(Bucket(url).files())
    with pytest.raises(FileNotFoundError, match="no run folder"):
        read_runs(bucket)
    with HubLogger(run_dir=url) as logger:
        log_steps(logger, range(2))
    assert [len(run.scalars["loss"]) for run in read_runs(bucket)] == [2]


def test_an_unused_copy_goes_once_the_bucket_has_it(bucket, bucket_proxy, monkeypatch):
    with HubLogger(run_dir=f"{bucket}/sent") as sent:
        log_steps(sent, range(3))
        (sent.run_dir / "mine.txt").write_text("the user's own")
    with warnings.catch_warnings(action="ignore"), HubLogger(run_dir=f"{bucket}/unsent", close_timeout=0) as unsent:
        bucket_proxy.fault = lambda path, body: 403
        log_steps(unsent, range(3))
    monkeypatch.setattr(trees, "DAY", 0)
    trees.clean_up()
    assert (sent.run_dir / "journal").exists()
    monkeypatch.setattr(trees, "KEPT_FOR", 0)
    trees.clean_up()
    assert {path.name for path in sent.run_dir.iterdir()} <= {"mine.txt", "writer.lock", ".trackhub-private"}
    assert (sent.run_dir / "mine.txt").exists() and (unsent.run_dir / "journal").exists()
    bucket_proxy.fault = lambda path, body: None
    assert curve(read_run(f"{bucket}/sent"), "loss") == identity(range(3))


def test_a_bucket_that_hangs_leaves_a_killed_job_time_for_its_trackers(url, bucket_proxy, monkeypatch, capsys):
    monkeypatch.setattr("trackhub.session.outlet.WAIT_WHEN_KILLED", 0.2)
    logger = HubLogger({"tensorboard": {"log_dir": "board"}}, run_dir=url, close_timeout=600)
    assert logger.flush()
    seen = []

    def hang_until_the_tracker_has_all(path, body):
        if not seen:
            seen.append(wait_for(lambda: read_tensorboard("board").scalars.get("loss"), 60))

    bucket_proxy.fault = hang_until_the_tracker_has_all
    log_steps(logger, range(5))
    logger.close(status="killed")
    assert "(no progress in time)" in capsys.readouterr().err
    assert seen and read_run(url).status == "killed"


def test_a_long_upload_counts_as_progress_while_the_bucket_answers(url, monkeypatch):
    upload, marks = Bucket.upload, set()

    def wait_until(is_done, timeout, progress):
        return wait_for(lambda: (is_uploading and marks.add(repr(progress()))) or is_done())

    def slow_upload(*arguments):
        nonlocal is_uploading
        is_uploading = True
        wait_for(lambda: len(marks) > 5)
        upload(*arguments)

    is_uploading = False
    monkeypatch.setattr(copy, "INTERVAL", 0.1)
    monkeypatch.setattr(Bucket, "upload", slow_upload)
    Path("model.pt").write_text("weights")
    with HubLogger(run_dir=url) as logger:
        monkeypatch.setattr("trackhub.mirror.worker.wait_until", wait_until)
        logger.log_artifact("model.pt")
    assert len(Bucket(url).files("blobs")) == 1


def test_a_piece_that_arrived_empty_costs_nothing(url, elsewhere):
    def cut_off_the_next_piece():
        number = max(int(name[-10:]) for name in Bucket(url).files() if "owner-" in name)
        Bucket(url).create(piece_name("owner", number + 1), b"")

    with HubLogger(run_dir=url) as logger:
        cut_off_the_next_piece()
        log_steps(logger, range(3))
        assert logger.flush()
    cut_off_the_next_piece()
    elsewhere()
    assert curve(read_run(url), "loss") == identity(range(3))
    elsewhere()
    with HubLogger(run_dir=url) as logger:
        log_steps(logger, range(3, 6))
    elsewhere()
    assert curve(read_run(url), "loss") == identity(range(6))
    assert all(Bucket(url).files().values())
