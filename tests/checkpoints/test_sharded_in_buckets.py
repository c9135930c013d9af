"""Sharded checkpoints in a real bucket, from gloo ranks that share no disk. One launch of this file runs the cases."""

import itertools
import os
from pathlib import Path
from unittest import mock

import torch

from tests.checkpoints.test_buckets import saved_in
from tests.checkpoints.test_sharded import build, predictions, train, unsharded
from tests.servers import wait_for
from tests.training.forked_ranks import launch, run_on_ranks
from trackhub import Checkpoint, Events
from trackhub.checkpoints import outbox
from trackhub.distributed import barrier, get_rank
from trackhub.mirror.bucket import Bucket

machines = itertools.count()


def on_new_machines(folder):
    barrier()
    home = Path(f"machine-{os.getpid()}-{next(machines)}").absolute()
    os.environ["XDG_CACHE_HOME"] = str(home)
    return f"{os.environ['BUCKET']}/{folder}", home


def stop_at(iteration):
    return lambda trainer: trainer.add_event_handler(Events.ITERATION_COMPLETED(once=iteration), trainer.terminate)


def is_only(url, name):
    """An index, the two ranks' shards and their layout."""
    saved = saved_in(url)
    return len(saved) == 4 and all(each.startswith(f"{name}/") for each in saved)


def resumes_under_one_name():
    options = {"n_saved": 1, "filename_pattern": "last.pt", "resume_from": "auto", "background": True}
    train("fsdp2", on_new_machines("one")[0], before_run=stop_at(4), **options)
    url, home = on_new_machines("one")
    torch.testing.assert_close(train("fsdp2", url, seed=7, **options), unsharded("fsdp2"))
    assert is_only(url, "last.pt")
    assert [path for path in home.rglob("*") if path.is_file()] == []
    layout = next(name for name in saved_in(url) if name.endswith(".metadata"))
    assert b"machine-" not in Bucket(url).get(layout, 0, 10**6)


def a_kill_after_any_change_would_leave_a_whole_one():
    def checking(change):
        def change_and_check(*arguments):
            change(*arguments)
            saved = saved_in(url)
            homes = [name.removesuffix("/index.pt") for name in saved if name.endswith("index.pt")]
            shards = [torch.load(Bucket(url).open(f"{home}/index.pt"))["shards"] for home in homes]
            states.append([sum(f"/{folder}/" in name for name in saved) for folder in shards])

        return mock.patch.object(Bucket, change.__name__, change_and_check)

    for number, pattern in enumerate([None, "last.pt"]):
        (url, _), states = on_new_machines(f"kills-{number}"), []
        with checking(Bucket.replace), checking(Bucket.delete):
            train("fsdp2", url, n_saved=1, filename_pattern=pattern)
        from_first_save = list(itertools.dropwhile(lambda state: not state, states))
        assert get_rank() or (len(from_first_save) > 6 and all(state in ([3], [3, 3]) for state in from_first_save))


def is_whole_only_with_the_shards_of_every_rank():
    def cut_off_one_rank(trainer):
        if get_rank() == 1:
            trainer.add_event_handler(Events.ITERATION_STARTED(once=4), outage.start)

    outage = mock.patch.object(Bucket, "upload", side_effect=ConnectionError("made-up outage"))
    url, home = on_new_machines("outage")
    Bucket(url).put("training_checkpoint_1.pt/shards-1/left-by-a-kill", b"?")
    train("fsdp2", url, n_saved=1, save_every_iters=1, before_run=cut_off_one_rank)
    assert [name for name in saved_in(url) if name.endswith("index.pt")] == ["training_checkpoint_3.pt/index.pt"]
    assert len(list(home.rglob("*.distcp"))) <= 2
    barrier()
    mock.patch.stopall()
    wait_for(lambda: not list(home.glob("*/*")))
    barrier()
    assert [name for name in saved_in(url) if name.endswith("index.pt")] == ["training_checkpoint_8.pt/index.pt"]
    assert {name.partition("/")[0][-4] for name in saved_in(url)} <= {"7", "8"}


def a_new_training_sets_the_folder_of_another_aside():
    url, _ = on_new_machines("one")
    train("fsdp2", url, seed=3, n_saved=1, filename_pattern="last.pt", before_run=stop_at(3))
    (earlier,) = [name for name in Bucket(url).entries() if name.startswith("earlier-")]
    assert len(saved_in(url)) == 8
    model, _ = build("plain", seed=5)
    Checkpoint.load_objects({"model": model}, f"{url}/{earlier}/last.pt")
    torch.testing.assert_close(predictions(model), unsharded("fsdp2"))


def a_name_passes_between_a_file_and_a_folder():
    options = {"n_saved": 1, "filename_pattern": "last.pt", "resume_from": "auto"}
    train("plain", on_new_machines("mixed")[0], before_run=stop_at(3), **options)
    url, _ = on_new_machines("mixed")
    train("fsdp2", url, before_run=stop_at(6), **options)
    assert is_only(url, "last.pt"), saved_in(url)
    torch.testing.assert_close(train("plain", on_new_machines("mixed")[0], **options), unsharded("plain"))
    assert saved_in(url) == ["last.pt/index.pt"], saved_in(url)


CASES = [
    resumes_under_one_name,
    a_kill_after_any_change_would_leave_a_whole_one,
    is_whole_only_with_the_shards_of_every_rank,
    a_new_training_sets_the_folder_of_another_aside,
    a_name_passes_between_a_file_and_a_folder,
]


def test_on_two_ranks(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("BUCKET", bucket)
    outcomes = launch("tests.checkpoints.test_sharded_in_buckets", tmp_path)
    for case in CASES:
        assert outcomes.get(case.__name__) == ["ok"] * 2, "\n".join(outcomes.get(case.__name__, []))


if __name__ == "__main__":
    outbox.RETRY_PAUSE = 0.05
    build("plain")  # An optimizer imports much, which the ranks then inherit.
    run_on_ranks(2, {case.__name__: case for case in CASES})
