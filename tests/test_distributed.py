import json
import socket
import subprocess
import sys

import pytest
import torch

import trackhub
from tests.quiet import ROOT
from tests.training.toys import batches, linear, trainer_for, weights
from trackhub import distributed


def torchrun(script, ranks, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    rendezvous = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous, ROOT / script]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        job = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    return job


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun("tests/two_ranks.py", 2, folder)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


def agreed(ranks, case):
    assert ranks[0][case] == ranks[1][case]
    return ranks[0][case]


def test_alone_each_is_a_no_op():
    tensor = torch.ones(2)
    distributed.barrier()
    assert (distributed.get_rank(), distributed.get_world_size(), distributed.all_reduce(3, "MAX")) == (0, 1, 3)
    assert distributed.all_reduce(tensor) is tensor
    assert [distributed.one_rank_only(rank)(lambda: "ran")() for rank in (0, 1)] == ["ran", None]


def test_misuse():
    with pytest.raises(ValueError, match="MEAN"):
        distributed.all_reduce(1, "MEAN")
    with pytest.raises(TypeError, match="list"):
        distributed.all_reduce([1])
    with pytest.raises(TypeError, match=r"one_rank_only\(\)"):
        distributed.one_rank_only(print)


def test_it_works_without_importing_torch():
    code = "import sys, trackhub.distributed as d; d.barrier(); d.all_reduce(1); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_reductions(ranks):
    assert agreed(ranks, "sizes") == [2, 2]
    shared = {"numbers": [5, 6, 2, 3, 2, 3], "precise": [2**61 + 1, 0.2], "tensor": [[3, 7], [5, 9]], "untouched": 1}
    assert [rank["reductions"] for rank in ranks] == [shared | {"only": None}, shared | {"only": "ran"}]


def test_metrics_weigh_every_example_of_every_rank_alike(ranks):
    halves = dict.fromkeys(["ours", "theirs", "again", "restored", "running"], 0.5)
    assert agreed(ranks, "metrics") == halves | {"vectors": [1, 2]}


def test_gradients_are_exchanged_only_at_the_end_of_a_window(ranks):
    trainer_for(alone := linear(), gradient_accumulation_steps=6).run(batches(12))
    assert agreed(ranks, "accumulation") == {"exchanges": [3, 6], "weights": pytest.approx(weights(alone), rel=1e-5)}


def test_one_ranks_bad_loss_is_skipped_by_all(ranks):
    assert agreed(ranks, "skipping")["updates"] == [1, 3, 4]


def test_one_ranks_nan_stops_all_at_one_iteration(ranks, folder):
    failure = "the output was NaN or infinite at iteration 5"
    assert agreed(ranks, "nan_stop") == [[16, failure], [6, failure]]
    assert [path.name for path in (folder / "nan").iterdir()] == ["training_trainer_3.pt"]


def test_one_ranks_time_limit_stops_all(ranks):
    assert agreed(ranks, "time_limit") == [4, 20]


def test_one_ranks_sigterm_makes_all_save_together(ranks):
    assert agreed(ranks, "sigterm") == {"stopped": 10, "heard": [["training_checkpoint_10.pt"]]}


def test_a_signal_that_reaches_the_loaders_workers_too_saves_in_training_and_in_validation(ranks):
    seen = agreed(ranks, "whole_job_signals")
    assert seen["heard"] == [[f"training_checkpoint_{stop}.pt"] for stop in seen["stops"]]
    assert [stop <= 10 for stop in seen["stops"]] == [True, False, True]
    assert seen["stops"][1] == 30


def test_a_sigterm_inside_a_window_is_resumed_exactly(ranks):
    assert agreed(ranks, "exact_resume") == {"stopped": 10, "same": True}


def test_ranks_that_find_different_checkpoints_refuse_to_go_on(ranks):
    assert "iterations 0 to 4" in agreed(ranks, "separate_folders")


def test_a_metric_that_only_rank_0_logs(ranks, folder):
    assert agreed(ranks, "extra_metric") == 6
    scalars = trackhub.read_run(folder / "extra").scalars
    assert (list(scalars["extra"].steps), list(scalars["extra"].values)) == ([1, 3, 5], [100] * 3)
    assert list(scalars["training/metrics/loss"].values) == pytest.approx([0.5] * 6)


def test_the_example_on_four_ranks_makes_one_of_everything(tmp_path):
    job = torchrun("examples/distributed.py", 4, tmp_path)
    (manifest,), (_,) = tmp_path.rglob("run.json"), tmp_path.rglob("*tfevents*")
    assert [path.name for path in tmp_path.rglob("*.pt")] == ["training_checkpoint_96.pt"]
    assert (job.stdout.count("Accuracy"), job.stderr.count("Epoch: [0/3]")) == (1, 1)
    run = trackhub.read_run(manifest.parent)
    assert run.status == "finished"
    assert list(run.scalars["training/loss"].steps) == list(range(1, 97))
    assert list(run.scalars["validation/accuracy"].steps) == [32, 64, 96]
    assert run.scalars["validation/accuracy"].values[-1] > 0.9


def test_a_checkpoint_on_rank_0_alone_waits_for_nobody(ranks):
    assert agreed(ranks, "on_rank_0_alone") == ["model_2.pt"] * 2


def test_a_rank_that_comes_late_hears_of_the_first_save_too(ranks):
    assert agreed(ranks, "late_rank") == [1, 3]


def test_the_writers_score_decides_for_all_before_any_state_is_gathered(ranks):
    shared = {"gathered": [1, 2, 4], "events": [1, 2, 4], "best": "mean_3.pt"}
    saved = [["mean_1.pt", "mean_2.pt", "mean_3.pt"], []]
    assert [rank["uneven_scores"] for rank in ranks] == [shared | {"saved": names} for names in saved]
