"""Checkpoints of sharded models. The cases run on real gloo ranks, all in one launch of this file."""

import errno
import math
import os
import pickle
import shutil
import signal
import types
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import BytesStorageMetadata, FileSystemWriter
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import trackhub
from tests.training.forked_ranks import launch, run_on_ranks
from tests.training.toys import collect, echo
from trackhub import Checkpoint, DiskSaver, Events
from trackhub.checkpoints import files
from trackhub.distributed import barrier, get_rank, get_world_size

KINDS = ["fsdp2", "parallel", "fsdp1", "fsdp1_original", "fsdp2_rows"]


class RowMomentum(torch.optim.Optimizer):
    """Keeps state of another shape than its parameters'."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            rows = weight.grad.sum(1, keepdim=True) if weight.ndim == 2 else weight.grad.clone()
            if self.state[weight]:
                rows = rows + self.state[weight]["rows"] / 2
            self.state[weight]["rows"] = rows
            weight.sub_(rows * self.defaults["lr"])


def build(kind, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 5))
    if kind.startswith("fsdp2"):
        mesh = init_device_mesh("cpu", (get_world_size(),))
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    elif kind == "parallel":
        mesh = init_device_mesh("cpu", (get_world_size(),))
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    elif kind.startswith("fsdp1"):
        wrap = partial(FullyShardedDataParallel, device_id=torch.device("cpu"), use_orig_params="original" in kind)
        model[2] = wrap(model[2])
        model = wrap(model)
    optimizer = RowMomentum if "rows" in kind else torch.optim.Adam
    return model, optimizer(model.parameters(), lr=0.05)


def data(count):
    """The same batches for every rank, so that the number of ranks does not change what is learnt."""
    random = torch.Generator().manual_seed(1)
    return [(torch.randn(3, 4, generator=random), torch.randn(3, 5, generator=random)) for _ in range(count)]


def predictions(model):
    return model(torch.eye(4)).detach()


def train(kind, folder, seed=0, step_options=None, before_run=lambda trainer: None, **options):
    model, optimizer = build(kind, seed)
    step_options = {"deterministic": True, **(step_options or {})}
    trainer = trackhub.create_supervised_trainer(model, optimizer, nn.MSELoss(), **step_options)
    options = {"save_every_iters": 3, "n_saved": None, "with_pbars": False, **options}
    to_save = {"model": model, "optimizer": optimizer, "trainer": trainer}
    trackhub.setup_common_training_handlers(trainer, to_save=to_save, output_path=folder, **options)
    before_run(trainer)
    trainer.run(data(8))
    barrier()
    return predictions(model)


def resume(kind, source, **options):
    path = f"{source}/training_checkpoint_3.pt"
    return train(kind, f"{source}-on-{get_world_size()}", seed=7, resume_from=path, **options)


def unsharded(kind, **options):
    """What one plain model learns from the same batches."""
    model, optimizer = build("plain_rows" if "rows" in kind else "plain")
    trackhub.create_supervised_trainer(model, optimizer, nn.MSELoss(), **options).run(data(8))
    return predictions(model)


def listing(folder):
    barrier()
    names = sorted(os.listdir(folder))
    barrier()
    return names


def resumes_exactly(kind):
    unbroken = train(kind, kind)
    torch.testing.assert_close(unbroken, unsharded(kind))
    assert torch.equal(resume(kind, kind), unbroken)
    assert torch.equal(train(kind, kind, seed=7, resume_from="auto"), unbroken)
    assert torch.equal(train(kind, f"{kind}-background", background=True), unbroken)
    assert torch.equal(resume(kind, f"{kind}-background"), unbroken)


def resumes_on_other_ranks(kind):
    torch.testing.assert_close(resume(kind, kind), unsharded(kind))


def what_one_rank_saved_resumes_on_more():
    path = "fsdp2-on-1/training_checkpoint_6.pt"
    torch.testing.assert_close(train("fsdp2", "from-1", seed=7, resume_from=path), unsharded("fsdp2"))


def loads_into_a_plain_model(kind):
    model, _ = build("plain", seed=7)
    Checkpoint.load_objects({"model": model}, f"{kind}/training_checkpoint_8.pt")
    torch.testing.assert_close(predictions(model), unsharded(kind))


def clips_and_accumulates_as_one_model(kind):
    def norms_and_predictions(kind):
        model, _ = build(kind)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        options = {"max_grad_norm": 0.1, "gradient_accumulation_steps": 2}
        trainer = trackhub.create_supervised_trainer(model, optimizer, nn.MSELoss(), **options)
        norms = collect(trainer, Events.ITERATION_COMPLETED(every=2), lambda state: state.grad_norm.item())
        trainer.run(data(6))
        return torch.tensor(norms), predictions(model)

    torch.testing.assert_close(norms_and_predictions(kind), norms_and_predictions("plain"))


def applies_a_short_window_that_it_could_not_foresee(kind):
    def learn(model, batches):
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        options = {"max_grad_norm": 0.5, "gradient_accumulation_steps": 3, "update_at_epoch_end": True}
        trackhub.create_supervised_trainer(model, optimizer, nn.MSELoss(), **options).run(batches)
        return predictions(model)

    model = nn.parallel.DistributedDataParallel(build("plain")[0]) if kind == "ddp" else build(kind)[0]
    pairs = list(zip(data(10)[::2], data(10)[1::2], strict=True))
    joined = [tuple(map(torch.cat, zip(*pair, strict=True))) for pair in pairs]
    torch.testing.assert_close(learn(model, (pair[get_rank()] for pair in pairs)), learn(build("plain")[0], joined))


def resumes_inside_a_window():
    window = {"gradient_accumulation_steps": 2}
    unbroken = train("fsdp2", "window", step_options=window)
    with warnings.catch_warnings(action="error", category=trackhub.TrackhubWarning):
        assert torch.equal(resume("fsdp2", "window", step_options=window), unbroken)
    train("fsdp1", "window1", step_options=window)
    with pytest.warns(trackhub.TrackhubWarning, match="not exact"):
        resume("fsdp1", "window1", step_options=window)


def a_whole_checkpoint_resumes_sharded():
    train("plain", "whole")
    assert Path("whole/training_checkpoint_3.pt").is_file()
    torch.testing.assert_close(resume("fsdp2", "whole"), unsharded("fsdp2"))


def feed(checkpoint, scores):
    engine = echo()
    engine.register_events(Checkpoint.SAVED_CHECKPOINT)
    saves = collect(engine, Checkpoint.SAVED_CHECKPOINT, lambda state: None)
    engine.add_event_handler(Events.ITERATION_COMPLETED, checkpoint)
    engine.run(scores)
    return len(saves)


def best(model, folder, **options):
    saver = DiskSaver(folder, require_empty=False)
    checkpoint = Checkpoint({"model": model}, saver, score_function=lambda engine: engine.state.output, **options)
    checkpoint.load_state_dict({"_saved": []})  # As after a resume.
    return checkpoint


def the_writers_scores_decide_for_all(background):
    model, _ = build("fsdp2")
    folder = f"best{background}"
    gathered = []
    model.register_state_dict_pre_hook(lambda *_: gathered.append(1))
    scores = [[0.5, 0.75, 0.25, 0.625], [0.5, math.nan, 0.9, 0.1]][get_rank()]
    assert feed(best(model, folder, n_saved=2, background=background), scores) == len(gathered) == 3
    assert listing(folder) == ["model_0.6250.pt", "model_0.7500.pt"]
    Path(folder, ".model_0.9000.pt.partial", "shards-killed").mkdir(parents=True, exist_ok=True)
    barrier()
    restarted = best(model, folder, n_saved=2, background=background)
    assert feed(restarted, [0.6, 0.7]) == 1
    assert (listing(folder), restarted.last_checkpoint.name) == (
        ["model_0.7000.pt", "model_0.7500.pt"],
        "model_0.7500.pt",
    )


def a_new_training_sets_the_folders_of_another_aside():
    for seed in (0, 1):
        train("fsdp2", "twice", seed=seed, n_saved=1)
    earlier, latest = listing("twice")
    assert [latest] == listing(f"twice/{earlier}") == ["training_checkpoint_8.pt"]


def one_ranks_nan_saves_nothing():
    model, _ = build("fsdp2")
    if get_rank() == 1:
        model[0].weight.to_local().detach()[0, 0] = math.nan
    with pytest.warns(trackhub.TrackhubWarning, match="0.weight is not finite"):
        assert feed(best(model, "nan"), [1.0]) == 0
    assert listing("nan") == []


def a_failure_on_one_rank_is_raised_on_all_and_costs_nothing(background):
    full = OSError(errno.ENOSPC, "No space left on device")
    for rank, owner, step in [(1, FileSystemWriter, "write_data"), (0, files, "write_index")]:
        for pattern in ("last.pt", "{score}.pt"):
            folder = f"failed{background}{rank}{len(pattern)}"
            first, second, loaded = build("fsdp2")[0], build("fsdp2", seed=1)[0], build("plain", seed=2)[0]
            options = {"filename_pattern": pattern, "background": background}
            feed(best(first, folder, **options), [1])
            failure = mock.patch.object(owner, step, side_effect=full) if get_rank() == rank else nullcontext()
            with failure, pytest.raises(OSError, match=r"\.pt cannot be written \(No space"):
                feed(best(second, folder, **options), [2])
            Checkpoint.load_objects({"model": loaded}, best(second, folder, **options).last_checkpoint)
            assert torch.equal(predictions(loaded), predictions(first))

            feed(best(second, folder, **options), [3])
            (name,) = listing(folder)
            assert len(listing(f"{folder}/{name}")) == 2  # The index, and one set of shards.
            Checkpoint.load_objects({"model": loaded}, f"{folder}/{name}")
            assert torch.equal(predictions(loaded), predictions(second))


def a_name_passes_between_a_file_and_a_folder():
    for score, kind in enumerate(["plain", "fsdp2", "plain"]):
        model, loaded = build(kind, seed=score)[0], build("plain", seed=9)[0]
        feed(best(model, "both", filename_pattern="last.pt"), [score])
        assert listing("both") == ["last.pt"]
        Checkpoint.load_objects({"model": loaded}, "both/last.pt")
        assert torch.equal(predictions(loaded), predictions(model))
        barrier()


def sigterm_waits_for_a_background_save():
    def signal_rank_1(trainer):
        if get_rank() == 1:
            trainer.on(Events.ITERATION_STARTED(once=1))(lambda: signal.raise_signal(signal.SIGTERM))

    heard = []
    signal.signal(signal.SIGTERM, lambda *_: heard.append(os.listdir("signalled")))
    train("fsdp2", "signalled", before_run=signal_rank_1, save_on_sigterm=True, background=True, n_saved=1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    assert heard == [["training_checkpoint_4.pt"]]


def an_object_of_the_users_holds_shards():
    def average_of(model):
        return types.SimpleNamespace(state_dict=lambda: {"parts": [model.state_dict()]}, load_state_dict=loaded.append)

    loaded = []
    model, other = build("fsdp2")[0], build("fsdp2", seed=1)[0]
    feed(Checkpoint({"average": average_of(model)}, "own"), [0])
    Checkpoint.load_objects({"average": average_of(other)}, "own/average_1.pt")
    assert torch.equal(loaded[0]["parts"][0]["0.weight"].to_local(), model[0].weight.to_local())


def what_would_be_wrong_is_refused():
    model, _ = build("fsdp2")
    older, optimizer = build("fsdp1")
    shard = f"shard{get_rank()}.pt"
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, shard)
    for to_load in ({"model": model}, {"model": build("plain")[0]}, {"optimizer": optimizer}):
        with pytest.raises(ValueError, match="only one rank's part") as refusal:
            Checkpoint.load_objects(to_load, shard)
        assert shard in refusal.value.__notes__[0]
    with pytest.raises(ValueError, match="give a folder that all ranks share"):
        Checkpoint({"model": model}, lambda checkpoint, filename: None)
    with pytest.raises(ValueError, match="together with its model"):
        feed(Checkpoint({"optimizer": optimizer}, "lone"), [0])
    with pytest.raises(ValueError, match="wrap the model likewise"):
        Checkpoint.load_objects({"optimizer": build("plain")[1]}, "fsdp1/training_checkpoint_3.pt")
    wider = fully_shard(nn.Sequential(nn.Linear(4, 8)), mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(RuntimeError, match=r"0.weight has the shape \[6, 4\]"):
        Checkpoint.load_objects({"model": wider}, "fsdp2/training_checkpoint_3.pt", strict=False)
    feed(Checkpoint({"model": older}, "gathered"), [0])
    assert listing("gathered") == ["model_1.pt"]
    assert torch.load("gathered/model_1.pt")["0.weight"].shape == (6, 4)


def marks_reach_the_writer():
    def train(folder, kind, writer, branch, origin=None):
        trainer = trackhub.Engine(lambda *_: {"branch": branch})
        with trackhub.setup_logging(trainer, log_every_iters=1, backends=[], run_dir=f"{folder}/run") as logger:
            to_save = {"model": build(kind)[0], "trainer": trainer, "logger": logger}
            saver = Checkpoint(to_save, f"{folder}/{branch}", n_saved=None, save_on_rank=writer)
            trainer.add_event_handler(Events.ITERATION_COMPLETED(every=2), saver)
            if origin:
                Checkpoint.load_objects(to_save, f"{folder}/1/checkpoint_{origin}.pt")
            trainer.run(range(6))
        barrier()

    for kind, writer in (("plain", 1), ("fsdp2", 0), ("fsdp2", 1)):
        folder = f"marks-{kind}-{writer}"
        for branch, origin in ((1, None), (2, 2), (3, 4)):
            train(folder, kind, writer, branch, origin)
        assert trackhub.read_run(f"{folder}/run").scalars["training/branch"].values.tolist() == [1, 1, 1, 1, 3, 3]


def each(case, values, note=""):
    return {f"{case.__name__}-{value}{note}": partial(case, value) for value in values}


ON_TWO = {
    **each(resumes_exactly, KINDS),
    **each(clips_and_accumulates_as_one_model, ["fsdp2", "fsdp1", "fsdp1_original"]),
    **each(applies_a_short_window_that_it_could_not_foresee, ["ddp", "fsdp2", "fsdp1"]),
    **each(the_writers_scores_decide_for_all, [False, True]),
    **each(a_failure_on_one_rank_is_raised_on_all_and_costs_nothing, [False, True]),
    **{
        case.__name__: case
        for case in (
            resumes_inside_a_window,
            a_whole_checkpoint_resumes_sharded,
            one_ranks_nan_saves_nothing,
            a_new_training_sets_the_folders_of_another_aside,
            a_name_passes_between_a_file_and_a_folder,
            sigterm_waits_for_a_background_save,
            an_object_of_the_users_holds_shards,
            what_would_be_wrong_is_refused,
            marks_reach_the_writer,
        )
    },
}
CASES = {
    2: ON_TWO,
    1: each(resumes_on_other_ranks, KINDS, "-1"),
    3: {**each(resumes_on_other_ranks, KINDS, "-3"), "from-1": what_one_rank_saved_resumes_on_more},
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    return types.SimpleNamespace(folder=folder, outcomes=launch("tests.checkpoints.test_sharded", folder))


@pytest.mark.parametrize(("ranks", "case"), [(ranks, case) for ranks, cases in CASES.items() for case in cases])
def test_on_ranks(job, ranks, case):
    outcomes = job.outcomes.get(case, ["not reached"])
    assert outcomes == ["ok"] * ranks, "\n".join(outcomes)


@pytest.mark.parametrize("kind", [*KINDS, "fsdp2-on-1"])
def test_one_process_loads_the_weights_into_a_plain_model(job, kind, monkeypatch):
    monkeypatch.chdir(job.folder)
    with warnings.catch_warnings(action="error"):
        loads_into_a_plain_model(kind)


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("content", [MakesFolder(), BytesStorageMetadata()])
def test_the_layout_of_shards_runs_no_code(job, content):
    shutil.copytree(job.folder / "fsdp2/training_checkpoint_8.pt", "copy.pt")
    (metadata,) = Path("copy.pt").glob("*/.metadata")
    metadata.write_bytes(pickle.dumps(content))
    with pytest.raises(pickle.UnpicklingError, match="refused as unsafe"):
        Checkpoint.load_objects({"model": build("plain")[0]}, "copy.pt")
    assert not Path("ran").exists()


def test_a_layout_with_its_folders_path_still_loads(job):
    shutil.copytree(job.folder / "fsdp2/training_checkpoint_8.pt", "copy.pt")
    (path,) = Path("copy.pt").glob("*/.metadata")
    metadata = pickle.loads(path.read_bytes())
    metadata.storage_meta = FileSystemWriter(path.parent).storage_meta()
    path.write_bytes(pickle.dumps(metadata))
    loaded, expected = build("plain", seed=7)[0], build("plain", seed=8)[0]
    Checkpoint.load_objects({"model": loaded}, "copy.pt")
    Checkpoint.load_objects({"model": expected}, job.folder / "fsdp2/training_checkpoint_8.pt")
    assert torch.equal(predictions(loaded), predictions(expected))


if __name__ == "__main__":
    build("plain")  # An optimizer imports much, which the ranks then inherit.
    for ranks, cases in CASES.items():
        run_on_ranks(ranks, cases)
