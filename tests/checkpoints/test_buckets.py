"""Checkpoints in a real bucket. Another machine is another cache folder."""

import itertools
import os
import re
import shutil
import signal
import threading
import warnings
from pathlib import Path
from unittest import mock
from urllib.parse import unquote

import pytest
import torch
from torch import nn

import trackhub
from tests.helpers import run_script
from tests.servers import wait_for
from tests.training.toys import batches, echo, linear, trainer_for, weights
from trackhub import Checkpoint, DiskSaver, Events
from trackhub.checkpoints import folders, orders, outbox
from trackhub.cli.main import main
from trackhub.mirror import copy
from trackhub.mirror.bucket import Bucket
from trackhub.support.urls import local_path


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(outbox, "RETRY_PAUSE", 0.05)
    yield
    for folder in folders._in_buckets.values():
        folder.outbox.cancel(folder.outbox.orders.copy())
        wait_for(lambda: not folder.outbox._is_sending)  # noqa: B023
        folder.outbox.wait()
    folders._in_buckets.clear()


@pytest.fixture
def new_machine(tmp_path, monkeypatch):
    numbers = itertools.count()
    return lambda: monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"machine-{next(numbers)}"))


def refuse_all(path, body):
    return 403  # Unlike a 500, s3fs does not try it again for seconds.


def no_fault(path, body):
    return None


def saved_in(url):
    return sorted(name for name in Bucket(url).files() if ".jobs/" not in name)


def on_disk():
    return sorted(path.name for path in Path().rglob("*.pt"))


def job(url, seed=0, **options):
    model = linear(seed)
    trainer = trainer_for(model, deterministic=True)
    options = {"save_every_iters": 2, "resume_from": "auto", "with_pbars": False, **options}
    trackhub.setup_common_training_handlers(trainer, to_save={"model": model}, output_path=url, **options)
    return trainer, model


def train(url, steps=8, stop_at=None, **options):
    trainer, model = job(url, **options)
    if stop_at:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=stop_at), trainer.terminate)
    trainer.run(batches(steps))
    return weights(model)


def iteration_in(url):
    return folders.read_checkpoint(url)["trainer"]["iteration"]


@pytest.mark.parametrize(("pattern", "background"), [(None, True), ("last.pt", True), ("{global_step}/[a].pt", False)])
def test_a_new_machine_resumes_and_keeps_no_copy(bucket, new_machine, background, pattern):
    options = {"background": background, "filename_pattern": pattern}
    train(bucket, stop_at=4, **options)
    new_machine()
    resumed = train(bucket, seed=5, **options)
    assert saved_in(bucket) == [(pattern or "training_checkpoint_8.pt").format(global_step=8)]
    assert on_disk() == []
    assert resumed == train("unbroken")


def test_only_the_chosen_checkpoint_is_fetched(bucket, bucket_proxy, new_machine):
    def command():
        model, trainer = nn.Linear(256, 256), echo()
        options = {"save_every_iters": 1, "n_saved": None, "resume_from": "auto", "with_pbars": False}
        trackhub.setup_common_training_handlers(trainer, to_save={"model": model}, output_path=bucket, **options)
        return trainer

    command().run(range(5))
    new_machine()
    bucket_proxy.exchanges.clear()
    assert command().state.iteration == 5
    assert sum(received for *_, received in bucket_proxy.exchanges) < 1.5 * 4 * 256 * 256


def test_resuming_and_loading_by_url(bucket, new_machine):
    final = train(bucket, n_saved=None)
    new_machine()
    assert job("elsewhere", resume_from=f"{bucket}/training_checkpoint_4.pt")[0].state.iteration == 4
    assert job("elsewhere", resume_from=bucket)[0].state.iteration == 8
    Checkpoint.load_objects({"model": (model := linear(3))}, f"{bucket}/training_checkpoint_8.pt")
    assert weights(model) == final
    with pytest.raises(FileNotFoundError, match=f"there is none at {bucket}/typo"):
        job("elsewhere", resume_from=f"{bucket}/typo")
    with pytest.raises(FileNotFoundError, match=f"there is no checkpoint {bucket}/typo.pt"):
        Checkpoint.load_objects({"model": model}, f"{bucket}/typo.pt")
    with pytest.raises(ValueError, match=f"{bucket} holds checkpoints already"):
        trackhub.ModelCheckpoint(bucket)


def test_the_path_of_a_copy_stands_for_its_url(bucket):
    checkpoint = Checkpoint({"model": linear()}, local_path(bucket, "") / "checkpoints")
    checkpoint(echo())
    assert (saved_in(bucket), on_disk()) == (["checkpoints/model_0.pt"], [])
    assert checkpoint.last_checkpoint == f"{bucket}/checkpoints/model_0.pt"
    checkpoint.reload_objects({"model": (model := linear(3))}, global_step=0)
    assert weights(model) == weights(linear())


def test_a_logger_saver_keeps_its_folder_in_a_bucket(bucket):
    with trackhub.HubLogger(run_dir="run") as logger:
        Checkpoint({"model": linear()}, trackhub.LoggerSaver(logger, bucket))(echo())
    assert saved_in(bucket) == list(trackhub.read_run("run").artifacts) == ["model_0.pt"]


def test_the_best_stay_in_the_contest_on_a_new_machine(bucket, new_machine):
    def command(stop_at):
        (trainer, model), evaluator = job(bucket), echo()
        evaluator.on(Events.STARTED)(lambda: evaluator.state.metrics.update(score=scores[trainer.state.iteration - 1]))
        best = trackhub.save_best_model_by_val_score(bucket, evaluator, model, "score", 2)
        trainer.on(Events.ITERATION_COMPLETED)(lambda: evaluator.run([0]))
        trainer.on(Events.ITERATION_COMPLETED(once=stop_at))(trainer.terminate)
        trainer.run(batches(6))
        return best.last_checkpoint

    scores = [0.1, 0.9, 0.5, 0.2, 0.7, 0.3]
    command(stop_at=4)
    new_machine()
    assert command(stop_at=6) == f"{bucket}/best_model_val_score=0.9000.pt"
    assert saved_in(bucket)[:-1] == ["best_model_val_score=0.7000.pt", "best_model_val_score=0.9000.pt"]


def test_a_new_training_sets_the_checkpoints_of_another_aside(bucket, new_machine, capsys):
    first = train(bucket, filename_pattern="last.pt")
    new_machine()
    second = train(bucket, seed=1, filename_pattern="last.pt", resume_from=None)
    home = re.search(f"which are now in {bucket}/(.*)", capsys.readouterr().err)[1]
    assert saved_in(bucket) == [f"{home}/last.pt", "last.pt"]
    for name, expected in zip(saved_in(bucket), (first, second), strict=True):
        Checkpoint.load_objects({"model": (model := linear(3))}, f"{bucket}/{name}")
        assert weights(model) == expected


def test_what_is_wrong_at_the_start_is_an_error(bucket, bucket_proxy, monkeypatch):
    with pytest.raises(FileNotFoundError, match="does not exist: create it"):
        job("s3://missing/saved")
    bucket_proxy.fault = lambda path, body: 403 if re.search(r"/\.jobs/\d+$", path) else None
    with pytest.raises(PermissionError, match="check the credentials, and what they may do"):
        job(bucket)
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(PermissionError, match="set AWS_ACCESS_KEY_ID"):
        job(bucket)


def test_a_failure_at_any_request_never_looks_like_an_empty_folder(bucket, bucket_proxy, new_machine):
    train(bucket, steps=2)
    new_machine()
    bucket_proxy.requests.clear()
    job(bucket)
    for failing in range(len(bucket_proxy.requests)):
        new_machine()
        counter = itertools.count()
        bucket_proxy.fault = lambda path, body: 403 if next(counter) >= failing else None  # noqa: B023
        with pytest.raises(OSError):
            job(bucket)


@pytest.mark.parametrize("background", [False, True])
def test_training_goes_on_through_an_outage(bucket, bucket_proxy, s3_server, background, capsys):
    trainer, model = job(bucket, background=background)
    folder = folders.folder_at(local_path(bucket, ""))

    @trainer.on(Events.ITERATION_STARTED(once=3))
    def go_down():
        wait_for(lambda: saved_in(bucket) and not folder.outbox.orders)
        bucket_proxy.fault = refuse_all

    trainer.run(batches(8))
    assert on_disk() == ["training_checkpoint_8.pt"]
    assert s3_server.store.exists(f"{bucket}/training_checkpoint_2.pt")
    Checkpoint.load_objects({"model": (loaded := linear(3))}, f"{bucket}/training_checkpoint_8.pt")
    assert weights(loaded) == weights(model)
    bucket_proxy.fault = no_fault
    wait_for(lambda: not folder.outbox._is_sending)
    assert (saved_in(bucket), on_disk()) == (["training_checkpoint_8.pt"], [])
    told = capsys.readouterr().err
    assert (told.count("training goes on"), told.count("no more checkpoints wait")) == (1, 1)


def test_a_bucket_that_hangs_in_an_upload_holds_up_neither_training_nor_the_end(bucket, monkeypatch, capsys):
    is_back, replace, uploads = threading.Event(), Bucket.replace, []

    def hanging_replace(*arguments):
        uploads.append(is_back.wait(120))
        replace(*arguments)

    trainer, _ = job(bucket)
    monkeypatch.setattr(outbox, "TIMEOUT", 0.2)
    monkeypatch.setattr(Bucket, "replace", hanging_replace)
    monkeypatch.setattr(Bucket, "check", lambda self: is_back.wait(120))
    trainer.run(batches(8))
    assert not folders.folder_at(local_path(bucket, "")).outbox.finish(0)
    assert uploads == []
    assert "training_checkpoint_8.pt did not reach" in capsys.readouterr().err
    is_back.set()
    wait_for(lambda: saved_in(bucket) == ["training_checkpoint_8.pt"])


def test_a_save_waits_for_a_slow_upload_while_the_bucket_answers(bucket, monkeypatch):
    replace, marks = Bucket.replace, set()

    def wait_until(is_done, timeout, progress):
        return wait_for(lambda: marks.add(progress()) or is_done())

    def slow_replace(*arguments):
        wait_for(lambda: len(marks) > 2)
        replace(*arguments)

    monkeypatch.setattr(outbox, "CHECK_PAUSE", 0.01)
    monkeypatch.setattr(outbox, "wait_until", wait_until)
    monkeypatch.setattr(Bucket, "replace", slow_replace)
    train(bucket, steps=2)
    assert saved_in(bucket) == ["training_checkpoint_2.pt"]


def test_the_old_one_stays_while_only_uploads_fail(bucket, bucket_proxy):
    trainer, _ = job(bucket)
    bucket_proxy.fault = lambda path, body: 403 if re.search(r"_[468]\.pt$", path) and body else None
    trainer.run(batches(8))
    tries = len(bucket_proxy.requests)
    wait_for(lambda: len(bucket_proxy.requests) > tries + 20)
    assert saved_in(bucket) == ["training_checkpoint_2.pt"]


def test_a_checkpoint_waits_for_its_curves(bucket, monkeypatch):
    monkeypatch.setattr(orders, "mirror_journals", lambda: False)
    train(bucket, steps=2)
    assert saved_in(bucket) == []
    monkeypatch.setattr(orders, "mirror_journals", lambda: True)
    wait_for(lambda: saved_in(bucket) == ["training_checkpoint_2.pt"])


@pytest.mark.parametrize("is_taken_over", [False, True])
def test_a_checkpoint_waits_for_the_curves_of_a_closed_logger(bucket, bucket_proxy, new_machine, is_taken_over):
    def refuse_the_old_run(path, body):
        return 403 if ".trackhub" in path and body else None

    trainer, _ = job(f"{bucket}/checkpoints")
    waiting = folders.folder_at(local_path(bucket, "") / "checkpoints").outbox
    logger = trackhub.setup_logging(trainer, log_every_iters=1, run_dir=bucket, close_timeout=0)
    bucket_proxy.fault = refuse_the_old_run
    with warnings.catch_warnings(action="ignore"), logger:
        trainer.run(batches(2))
    assert not waiting.finish(0)
    assert saved_in(f"{bucket}/checkpoints") == []
    if is_taken_over:
        with mock.patch.object(outbox, "RETRY_PAUSE", 600), mock.patch.object(copy, "LEASE", 0):
            bucket_proxy.fault = no_fault
            new_machine()
            trackhub.HubLogger(run_dir=bucket).close()
        wait_for(lambda: "taken over" in str(waiting._failure))
        assert saved_in(f"{bucket}/checkpoints") == []
    else:
        bucket_proxy.fault = no_fault
        wait_for(lambda: saved_in(f"{bucket}/checkpoints"))
        new_machine()
        assert [series.steps.tolist() for series in trackhub.read_run(bucket).scalars.values()] == [[1, 2]]


@pytest.mark.parametrize("pattern", [None, "last.pt"])
def test_an_old_job_that_wakes_up_changes_nothing(bucket, new_machine, pattern, capsys):
    old, _ = job(bucket, filename_pattern=pattern)

    @old.on(Events.ITERATION_STARTED(once=3))
    def sleep_through_a_takeover():
        before = os.environ["XDG_CACHE_HOME"]
        new_machine()
        thread = threading.Thread(target=train, args=[bucket, 8, 4], kwargs={"filename_pattern": pattern})
        thread.start()
        thread.join()
        os.environ["XDG_CACHE_HOME"] = before

    old.run(batches(8))
    assert saved_in(bucket) == [pattern or "training_checkpoint_4.pt"]
    new_machine()
    assert job(bucket, filename_pattern=pattern)[0].state.iteration == 4
    assert "a job that started later saves there" in capsys.readouterr().err


@pytest.mark.parametrize("pattern", [None, "last.pt"])
def test_an_upload_that_arrives_after_the_takeover_overshadows_nothing(bucket, bucket_proxy, new_machine, pattern):
    held, released = threading.Event(), threading.Event()

    def hold_one_upload(path, body):
        if unquote(path).endswith(".pt") and body and not held.is_set():
            held.set()
            released.wait(60)

    old, _ = job(bucket, filename_pattern=pattern, save_every_iters=3)
    old.on(Events.ITERATION_STARTED(once=4))(lambda: setattr(bucket_proxy, "fault", hold_one_upload))
    sleeper = threading.Thread(target=old.run, args=[batches(8)])
    sleeper.start()
    assert held.wait(60)
    new_machine()
    train(bucket, stop_at=4, filename_pattern=pattern)
    released.set()
    sleeper.join()
    new_machine()
    assert job(bucket, filename_pattern=pattern)[0].state.iteration == 4


def test_jobs_with_names_of_their_own_share_a_folder(bucket, new_machine):
    first = job(bucket, filename_prefix="fold0")[0]
    new_machine()
    train(bucket, filename_prefix="fold1")
    first.run(batches(8))
    assert saved_in(bucket) == ["fold0_checkpoint_8.pt", "fold1_checkpoint_8.pt"]


def test_names_from_a_bucket_lead_nowhere_else(bucket):
    torch.save({"state": {"model": {"weight": torch.empty(1, device="meta")}}, "shards": "../../x"}, "index.pt")
    Bucket(bucket).upload(Path("index.pt"), "odd.pt/index.pt")
    with pytest.raises(ValueError, match="names shards outside itself"):
        Checkpoint.load_objects({"model": linear()}, f"{bucket}/odd.pt")
    with pytest.raises(ValueError, match="no name for a checkpoint inside"):
        DiskSaver(bucket, require_empty=False)({}, "../outside.pt")


JOB = """
    import os, signal, sys, urllib.request
    import torch, trackhub
    from tests.training.toys import batches, linear, trainer_for
    from trackhub.checkpoints import outbox

    outbox.EXIT_PATIENCE = outbox.RETRY_PAUSE = 0.1
    url, ending = sys.argv[1:]
    model = linear()
    trainer = trainer_for(model, deterministic=True)
    options = dict(output_path=url, resume_from="auto", save_every_iters=2, with_pbars=False, background=True)
    trackhub.setup_common_training_handlers(trainer, to_save={"model": model}, **options)
    if ending == "signal":
        trainer.on(trackhub.Events.ITERATION_STARTED(once=5))(lambda: os.killpg(0, signal.SIGTERM))
    loader = torch.utils.data.DataLoader(batches(4), None, num_workers=1, multiprocessing_context="fork")
    trainer.run(loader, max_epochs=2)
"""


def test_the_save_on_sigterm_outlasts_a_short_outage(bucket, bucket_proxy):
    refusals = itertools.count()
    bucket_proxy.fault = lambda path, body: 403 if path.endswith("_5.pt") and body and next(refusals) < 3 else None
    result = run_script(JOB, bucket, "signal")
    assert result.returncode == -signal.SIGTERM, result.stderr
    assert f"the checkpoint to resume from is {bucket}/training_checkpoint_5.pt" in result.stderr
    assert (saved_in(bucket), on_disk()) == (["training_checkpoint_5.pt"], [])


def test_what_a_job_leaves_is_told_and_sent_by_sync_or_the_next_start(bucket, bucket_proxy):
    bucket_proxy.fault = lambda path, body: 403 if re.search(r"_[468]\.pt$", path) and body else None
    result = run_script(JOB, bucket, "exit")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count(f"training_checkpoint_8.pt did not reach {bucket}") == 1
    assert result.stderr.endswith(f"trackhub sync {bucket}\n")
    assert main(["sync", bucket]) == 1
    bucket_proxy.fault = no_fault
    shutil.copytree(outbox.outboxes_folder(), "left")
    assert main(["sync", bucket]) == 0
    assert saved_in(bucket) == ["training_checkpoint_8.pt"]
    assert list(outbox.outboxes_folder().iterdir()) == []

    Bucket(bucket).delete(saved_in(bucket))
    Path("left").replace(outbox.outboxes_folder())
    assert job(bucket)[0].state.iteration == 8
    assert on_disk() == []
