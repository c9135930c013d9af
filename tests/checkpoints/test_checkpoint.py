import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import ignite.engine
import ignite.handlers
import numpy as np
import pytest
import torch
from torch import nn

from trackhub import (
    BaseSaveHandler,
    Checkpoint,
    DiskSaver,
    Engine,
    Events,
    ModelCheckpoint,
    TerminateOnNan,
    TrackhubWarning,
)

FOLDER = Path("saved")


def files():
    return sorted(os.listdir(FOLDER))


def handler(to_save=None, **options):
    """A handler as a freshly started process would build it."""
    return Checkpoint(to_save or {"model": nn.Linear(1, 1)}, DiskSaver(FOLDER, require_empty=False), **options)


def best(n_saved, **options):
    return handler(n_saved=n_saved, score_function=lambda engine: engine.state.output, **options)


def feed(checkpoint, outputs, after=0):
    """Call the handler once per output, at iterations `after` + 1 and on."""
    engine = Engine(lambda engine, batch: batch)
    engine.load_state_dict({"epoch": after, "epoch_length": 1, "max_epochs": after + len(outputs)})
    engine.add_event_handler(Events.ITERATION_COMPLETED, checkpoint)
    engine.run(iter(outputs))
    return checkpoint


def same_weights(one, other):
    return all(torch.equal(a, b) for a, b in zip(one.state_dict().values(), other.state_dict().values(), strict=True))


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_saved": None, "filename_prefix": "run"},
        {"n_saved": 2, "global_step_transform": lambda engine, event: 10 * engine.state.iteration},
        {"n_saved": 2, "score_function": lambda engine: engine.state.output},
        {"score_function": lambda engine: int(10 * engine.state.output), "score_name": "hits"},
        {"score_name": "acc", "global_step_transform": lambda engine, event: engine.state.iteration},
        {"score_name": "acc", "global_step_transform": lambda e, event: e.state.iteration, "greater_or_equal": True},
        {"n_saved": 2, "filename_pattern": "{global_step:04d}-{name}.pth"},
        {"filename_pattern": "latest.{ext}"},
    ],
)
def test_names_layout_and_metadata_are_those_of_ignite(options, several):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    to_save = {"model": model, "more": {"optimizers": [optimizer]}} if several else {"model": model}
    results = []
    for engine_class, checkpoint_class in ((Engine, Checkpoint), (ignite.engine.Engine, ignite.handlers.Checkpoint)):
        folder, calls = Path(checkpoint_class.__module__), []
        engine = engine_class(lambda engine, batch: engine.state.metrics.update(acc=batch) or batch)
        on_disk = checkpoint_class(to_save, folder, **options)
        in_calls = checkpoint_class(to_save, lambda *call, calls=calls: calls.append(call[1:]), **options)
        engine.add_event_handler("ITERATION_COMPLETED", on_disk)
        engine.add_event_handler("ITERATION_COMPLETED", in_calls)
        engine.run([0.5, -0.25, 0.75, 0.75, 0.6])
        stored = repr(torch.load(on_disk.last_checkpoint, weights_only=True))
        results.append((sorted(os.listdir(folder)), on_disk.last_checkpoint.name, stored, calls, on_disk.state_dict()))
        Checkpoint.load_objects(to_save, on_disk.last_checkpoint)
        ignite.handlers.Checkpoint.load_objects(to_save, on_disk.last_checkpoint)
    assert results[0] == results[1]


@pytest.mark.parametrize("atomic", [True, False])
def test_a_save_that_fails_halfway_leaves_the_last_checkpoint(monkeypatch, atomic):
    def fill_the_disk(checkpoint, file):
        file.write(b"PK\x03\x04 and no more")
        raise OSError("No space left on device")

    model = nn.Linear(1, 1)
    checkpoint = feed(Checkpoint({"model": model}, DiskSaver(FOLDER, atomic=atomic)), [0])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(torch, "save", fill_the_disk)
        feed(checkpoint, [0], after=1)
    assert files() == ["model_1.pt"]
    Checkpoint.load_objects({"model": model}, checkpoint.last_checkpoint)
    feed(checkpoint, [0], after=2)
    assert files() == ["model_3.pt"]


KILLED_WRITER = """
import os, sys, time, torch, trackhub
import trackhub.checkpoints.checkpoint

def wait_for_the_kill():
    print(os.getpid(), flush=True)
    time.sleep(600)

def write_half(checkpoint, file, save=torch.save):
    save(checkpoint, file)
    file.truncate(file.tell() // 2)
    wait_for_the_kill()

for moment in sys.stdin:
    if os.fork() == 0:
        saver = trackhub.DiskSaver(moment.strip(), atomic="in_place" not in moment)
        to_save = {"model": torch.nn.Linear(64, 64)}
        checkpoint = trackhub.Checkpoint(to_save, saver, score_function=lambda e: e.state.output)
        def step(engine, score):
            if score == 0.7 and "write" in moment:
                torch.save = write_half
            elif score == 0.7:
                saver.remove = lambda filename: wait_for_the_kill()
            return score
        engine = trackhub.Engine(step)
        engine.add_event_handler(trackhub.Events.ITERATION_COMPLETED, checkpoint)
        engine.run([0.5, 0.6, 0.7])
        os._exit(1)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_kill_9_at_each_stage_of_a_save_leaves_the_best_whole_checkpoint():
    kept = {"write": "model_0.6000.pt", "write_in_place": "model_0.6000.pt", "removal": "model_0.7000.pt"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", KILLED_WRITER], **pipes) as parent:
        for moment in kept:
            print(moment, file=parent.stdin, flush=True)
            writer = int(parent.stdout.readline())
            assert writer > 1, "the writer ended before the kill"
            os.kill(writer, signal.SIGKILL)
            assert int(parent.stdout.readline()) == -signal.SIGKILL

    for moment, name in kept.items():
        assert len(os.listdir(moment)) == 2
        to_save = {"model": nn.Linear(64, 64)}
        checkpoint = Checkpoint(
            to_save, DiskSaver(moment, require_empty=False), score_function=lambda e: e.state.output
        )
        assert checkpoint.last_checkpoint == Path(moment, name)
        feed(checkpoint, [0.4, 0.45, 0.3], after=3)
        Checkpoint.load_objects(to_save, checkpoint.last_checkpoint)
        assert checkpoint.last_checkpoint.name == name
        # A file torn in place cannot be told from one that another process is writing, so it stays.
        assert moment == "write_in_place" or os.listdir(moment) == [name]


def test_a_nan_score_is_never_the_best():
    with pytest.warns(TrackhubWarning, match="NaN") as caught:
        feed(best(1), [math.nan, 0.5, torch.tensor(0.7), np.float32("nan")])
    assert (files(), len(caught)) == (["model_0.7000.pt"], 1)


def test_the_best_are_known_after_a_restart_and_other_files_are_untouched():
    feed(best(2), [0.8, 0.9])
    feed(handler(), [0])
    feed(best(1, filename_prefix="other"), [0.1])
    for name in ("notes.txt", "model_final.pt", ".other_model_0.2000.pt.partial"):
        (FOLDER / name).write_text("mine")
    others = [name for name in files() if name not in ("model_0.8000.pt", "model_0.9000.pt")]
    assert feed(best(2), [0.7, 0.85], after=2).last_checkpoint == FOLDER / "model_0.9000.pt"
    assert files() == sorted([*others, "model_0.8500.pt", "model_0.9000.pt"])


@pytest.mark.parametrize("pattern", [None, "best.pt"])
def test_scores_survive_a_restart_more_exactly_than_the_name_shows(pattern):
    feed(best(1, filename_pattern=pattern), [-2e-6])
    assert feed(best(1, filename_pattern=pattern), [-3e-6], after=1).state_dict()["_saved"][0][0] == -2e-6
    assert feed(best(1, filename_pattern=pattern), [-1e-6], after=2).state_dict()["_saved"][0][0] == -1e-6
    assert len(files()) == 1


def test_the_latest_are_known_after_a_restart_even_if_ignite_wrote_them():
    assert handler().last_checkpoint is None
    engine = ignite.engine.Engine(lambda engine, batch: None)
    engine.add_event_handler(
        "ITERATION_COMPLETED", ignite.handlers.Checkpoint({"model": nn.Linear(1, 1)}, FOLDER, n_saved=2)
    )
    engine.run(range(10))
    (FOLDER / "model_12.pt").touch()
    assert handler(n_saved=2).last_checkpoint == FOLDER / "model_10.pt"
    feed(handler(n_saved=2), [0], after=10)
    assert files() == ["model_10.pt", "model_11.pt", "model_12.pt"]


def test_a_run_behind_the_folder_saves_and_deletes_nothing_ahead_of_it():
    feed(handler(), [0], after=99)
    with pytest.warns(TrackhubWarning, match="model_100.pt came from later steps"):
        feed(handler(), [0], after=1)
    assert files() == ["model_100.pt", "model_2.pt"]
    assert handler().last_checkpoint == FOLDER / "model_2.pt"


def test_a_restored_list_is_checked_against_the_disk():
    first = feed(best(1), [0.5])
    stale = first.state_dict()
    feed(first, [0.7])
    second = best(1)
    second.load_state_dict(stale)
    assert feed(second, [0.6]).last_checkpoint == FOLDER / "model_0.7000.pt"
    assert feed(second, [0.8]).last_checkpoint == FOLDER / "model_0.8000.pt"
    assert len(files()) == 1


def test_a_custom_saver_stores_before_it_removes_and_include_self_carries_its_list():
    class Remote(BaseSaveHandler):
        def __call__(self, checkpoint, filename):
            calls.append(("store", filename))
            self.last = checkpoint

        def remove(self, filename):
            calls.append(("remove", filename))

    calls, remote, model = [], Remote(), nn.Linear(1, 1)
    feed(Checkpoint({"model": model}, remote, include_self=True), [0])
    restarted = Checkpoint({"model": model}, remote, include_self=True)
    Checkpoint.load_objects({"model": model, "checkpointer": restarted}, remote.last)
    assert feed(restarted, [0], after=1).last_checkpoint == "model_2.pt"
    assert calls == [("store", "model_1.pt"), ("store", "model_2.pt"), ("remove", "model_1.pt")]
    restarted.reset()
    assert restarted.last_checkpoint is None


@pytest.mark.parametrize("stop_first", [True, False])
def test_nothing_is_saved_on_the_iteration_of_a_nan_stop(stop_first):
    engine, handlers = Engine(lambda engine, batch: batch), [TerminateOnNan(), handler()]
    for each in handlers if stop_first else reversed(handlers):
        engine.add_event_handler(Events.ITERATION_COMPLETED, each)
    engine.run([1.0, math.nan, 1.0])
    assert files() == ["model_1.pt"]


def test_an_evaluator_does_not_save_a_trainer_that_stopped_on_nan():
    trainer = Engine(lambda engine, batch: batch)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan())
    trainer.run([math.nan])
    feed(handler({"trainer": trainer}), [0])
    assert files() == []


@pytest.mark.parametrize(("name", "value"), [("weight", math.inf), ("bias", math.nan), ("running_var", math.nan)])
def test_weights_that_are_not_finite_replace_nothing(name, value):
    model = nn.BatchNorm1d(2)
    model.register_buffer("mask", torch.tensor(-math.inf))
    checkpoint = feed(handler({"model": model}), [0])
    getattr(model, name).data[0] = value
    with pytest.warns(TrackhubWarning, match=f"{name} is not finite"):
        feed(checkpoint, [0], after=1)
    assert files() == ["model_1.pt"]
    feed(handler({"model": model}, require_finite=False), [0], after=2)
    assert files() == ["model_3.pt"]


def plain():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)).eval()


def compiled():
    return torch.compile(plain(), backend="eager")


def with_compiled_child():
    model = plain()
    model[1] = torch.compile(model[1], backend="eager")
    return model


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize(
    "make", [compiled, with_compiled_child, lambda: nn.parallel.DistributedDataParallel(compiled())]
)
def test_wrapped_models_load_strictly_into_plain_ones_and_back(make):
    wrapped, bare, again, inputs = make(), plain(), make(), torch.randn(4, 3)
    bare.load_state_dict(torch.load(feed(handler({"model": wrapped}), [0]).last_checkpoint, weights_only=True))
    Checkpoint.load_objects({"model": again}, feed(handler({"model": bare}), [0], after=1).last_checkpoint)
    assert torch.equal(wrapped(inputs), bare(inputs))
    assert torch.equal(wrapped(inputs), again(inputs))


def test_a_state_dict_taken_from_a_compiled_model_loads_too():
    source, target = compiled(), plain()
    Checkpoint.load_objects({"model": target}, source.state_dict())
    assert same_weights(source, target)


def test_numpy_scalars_do_not_spoil_weights_only_and_other_objects_are_refused():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=np.float64(0.5))
    checkpoint = feed(handler({"optimizer": optimizer}), [0])
    assert torch.load(checkpoint.last_checkpoint, weights_only=True)["param_groups"][0]["lr"] == 0.5
    optimizer.param_groups[0]["source"] = Path("data")
    with pytest.raises(TypeError, match=r"could not be resumed: .* pathlib"):
        feed(checkpoint, [0], after=1)


def test_loading_passes_options_and_loads_nothing_if_a_part_is_missing():
    source, target = plain(), plain()
    with pytest.raises(ValueError, match=r"nothing for 'extra\.second'"):
        saved = {"model": source.state_dict(), "extra": {}}
        Checkpoint.load_objects({"model": target, "extra": {"second": plain()}}, saved)
    assert not same_weights(source, target)
    with pytest.raises(FileNotFoundError):
        Checkpoint.load_objects({"model": target}, "missing.pt")
    Checkpoint.load_objects({"model": target}, {**source.state_dict(), "unknown": 1}, strict=False)
    assert same_weights(source, target)


def test_model_checkpoint_restarts_reloads_and_announces_its_saves():
    model, engine, events = plain(), Engine(lambda engine, batch: None), []
    engine.register_events(Checkpoint.SAVED_CHECKPOINT)
    engine.add_event_handler(Events.EPOCH_COMPLETED, ModelCheckpoint(FOLDER, "run", n_saved=2), {"net": model})
    engine.add_event_handler(
        Checkpoint.SAVED_CHECKPOINT | Events.EPOCH_COMPLETED, lambda e: events.append(e.last_event_name)
    )
    engine.run("ab", max_epochs=3)
    assert events == ["SAVED_CHECKPOINT", "EPOCH_COMPLETED"] * 3

    restarted, target = ModelCheckpoint(FOLDER, "run", require_empty=False), plain()
    assert restarted.last_checkpoint == FOLDER / "run_net_6.pt"
    restarted.reload_objects({"net": target}, name="net", global_step=4)
    assert same_weights(model, target)
    with pytest.raises(RuntimeError, match="nothing to save"):
        restarted(engine, {})


def test_a_slash_in_a_score_name_makes_no_folder_but_one_in_a_pattern_does():
    feed(best(1, score_name="val/acc"), [0.5])
    for after in (0, 1):
        feed(handler(filename_pattern="steps/{global_step}.pt"), [0], after)
    assert (files(), os.listdir(FOLDER / "steps")) == (["model_val_acc=0.5000.pt", "steps"], ["2.pt"])


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: Checkpoint(plain(), FOLDER), TypeError, "to_save must map"),
        (lambda: handler({"rate": 0.1}), TypeError, "float has none"),
        (lambda: Checkpoint({"model": plain()}, 3), TypeError, "save_handler"),
        (lambda: handler(global_step_transform=3), TypeError, "global_step_transform"),
        (lambda: handler(n_saved=0), ValueError, "n_saved"),
        (lambda: handler({"checkpointer": plain()}, include_self=True), ValueError, "checkpointer"),
        (lambda: handler(filename_pattern="{epoch}.pt"), ValueError, "'epoch'"),
        (lambda: feed(best(1), ["good"]), ValueError, "one number"),
        (lambda: feed(handler(score_name="acc"), [0]), KeyError, "no metric 'acc'"),
        (lambda: Checkpoint.get_default_score_fn("acc", 2), ValueError, "score_sign"),
        (lambda: Checkpoint.load_objects({"model": plain()}, None), TypeError, "path or a mapping"),
        (lambda: Checkpoint.setup_filename_pattern(with_score=False), ValueError, "with_score"),
    ],
)
def test_misuse_names_its_cause(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()


def test_scores_that_round_alike_get_names_of_their_own():
    feed(best(3), [0.50002, 0.50001, 0.500011])
    assert files() == ["model_0.5000.pt", "model_0.50001.pt", "model_0.500011.pt"]
    assert [score for score, _ in feed(best(3), [0.6], after=3).state_dict()["_saved"]] == [0.500011, 0.50002, 0.6]
    assert files() == ["model_0.5000.pt", "model_0.500011.pt", "model_0.6000.pt"]
