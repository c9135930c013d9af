import inspect
import sys
from pathlib import Path

import ignite.contrib.engines.common
import ignite.handlers
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

import trackhub
from tests.stand_in import MetaIsTheDevice, move_model, reads_on_this_thread
from tests.training.toys import batches, collect, echo, linear, on_device, sgd, trainer_for, weights
from trackhub import Events, StepEvents, setup_common_training_handlers
from trackhub.training.supervised.step import UPDATED, training_step_of


def setup(trainer, **options):
    setup_common_training_handlers(trainer, **{"with_pbars": False, **options})
    return trainer


def saved(folder="saved"):
    return sorted(path.name for path in Path(folder).iterdir())


def test_positional_arguments_and_defaults_are_ignites():
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(each.name, each.default) for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]

    theirs = positional(ignite.contrib.engines.common.setup_common_training_handlers)
    assert positional(trackhub.setup_common_distrib_training_handlers) == theirs


def test_no_step_waits_for_the_device_and_each_value_is_its_own_steps(capsys):
    def train(model, data, run_dir):
        optimizer = sgd(model)
        trainer = trainer_for(model, optimizer)
        setup(trainer, output_names=["loss"], with_pbars=True, log_every_iters=1)
        with trackhub.setup_logging(trainer, optimizer, log_every_iters=1, run_dir=run_dir):
            trainer.run(data, max_epochs=2)
        return trackhub.read_run(run_dir).scalars

    before = reads_on_this_thread()
    device = train(move_model(linear()), on_device(batches(50)), "device")
    assert reads_on_this_thread() == before
    assert "Epoch: [2/2] 100%" in capsys.readouterr().err
    host = train(linear(), batches(50), "host")
    for name in ("training/loss", "training/metrics/loss"):
        assert list(device[name].steps) == list(range(1, 101))
        assert list(device[name].values) == pytest.approx(list(host[name].values), rel=1e-5)


def test_logging_on_the_optimizer_steps_own_counter():
    trainer = trainer_for(linear(), loss_fn=lambda y_pred, y: y_pred.sum() * 0 + 2, gradient_accumulation_steps=4)
    with trackhub.HubLogger(run_dir="run") as logger:
        event = StepEvents.OPTIMIZER_STEP_COMPLETED
        logger.attach_output_handler(trainer, event, tag="update", output_transform=lambda loss: {"loss": loss})
        trainer.run(batches(16))
    series = trackhub.read_run("run").scalars["update/loss"]
    assert (list(series.steps), list(series.values)) == ([1, 2, 3, 4], [2.0] * 4)


def test_a_nan_fails_the_run_and_leaves_the_last_good_checkpoint():
    model = linear()
    trainer = setup(trainer_for(model), to_save={"model": model}, output_path="saved", save_every_iters=2)
    with trackhub.setup_logging(trainer, run_dir="run"):
        assert trainer.run(batches(9, nan_at=4)).iteration == 4
    assert saved() == ["training_model_2.pt"]
    assert trackhub.read_run("run").status == "failed"


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
def test_skipped_batches_stop_the_run_only_when_nothing_else_comes():
    trainer = setup(trainer_for(linear(), skip_nonfinite=True), output_names=["loss"])
    assert trainer.run(batches(5, nan_at=2)).metrics["loss"] < 10
    assert (trainer.state.iteration, trainer.failure) == (5, None)
    assert trainer.run(batches(1, nan_at=1) * 200).iteration == 100
    assert isinstance(trainer.failure, FloatingPointError)


@pytest.mark.parametrize("fused", [False, True])
def test_the_scheduler_steps_only_after_a_real_update(fused):
    model, data = linear(), batches(5)
    data[2][1].fill_(3e4)
    optimizer = sgd(model, fused=fused)
    scheduler = ExponentialLR(optimizer, 0.5)
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    trainer = setup(trainer_for(model, optimizer, amp_dtype=torch.float16, scaler=scaler), lr_scheduler=scheduler)
    assert (trainer.run(data).optimizer_step, scheduler.last_epoch, trainer.failure) == (4, 4, None)


def test_a_step_of_the_users_own_schedules_each_iteration():
    optimizer = sgd(linear())
    scheduler = ExponentialLR(optimizer, 0.5)
    trainer_for(linear())  # Registers the step's events, on another engine.
    setup(trackhub.Engine(lambda *_: optimizer.step()), lr_scheduler=scheduler).run(range(3))
    assert scheduler.last_epoch == 3


def test_ignites_param_scheduler():
    optimizer = sgd(linear())
    trainer = setup(echo(), lr_scheduler=ignite.handlers.PiecewiseLinear(optimizer, "lr", [(0, 0.0), (2, 1.0)]))
    rates = collect(trainer, Events.ITERATION_COMPLETED, lambda _: optimizer.param_groups[0]["lr"])
    trainer.run(range(3))
    assert rates == [0, 0.5, 1]


@pytest.mark.parametrize("output", [(1, 2), {"b": 2, "a": 1}])
def test_output_names(output):
    assert setup(echo(), output_names=["a", "b"]).run([output]).metrics == {"a": 1, "b": 2}
    with pytest.raises(LookupError, match="'c'"):
        setup(echo(), output_names=["a", "b", "c"]).run([output])


@pytest.mark.parametrize("where", ["passed", "sampler", "batch_sampler"])
def test_a_distributed_sampler_learns_the_epoch(where):
    sampler = DistributedSampler(range(4), num_replicas=2, rank=0)
    options = {"sampler": sampler, "batch_sampler": BatchSampler(sampler, 2, False)}
    loader = DataLoader(range(4), **{where: options[where]} if where in options else {})
    trainer = setup(echo(), train_sampler=sampler if where == "passed" else None)
    epochs = collect(trainer, Events.EPOCH_COMPLETED, lambda _: sampler.epoch)
    trainer.run(loader, max_epochs=3)
    assert epochs == [0, 1, 2]


def test_a_save_event_and_options_for_the_checkpoint():
    event = Events.EPOCH_COMPLETED(every=2) | Events.COMPLETED
    trainer = setup(echo(), to_save={"model": linear()}, output_path="saved", save_event=event, n_saved=None)
    trainer.run([0], max_epochs=5)
    assert saved() == [f"training_model_{iteration}.pt" for iteration in (2, 4, 5)]


def test_a_save_handler():
    names = []
    setup(echo(), to_save={"model": linear()}, save_handler=lambda _, name: names.append(name)).run(range(2000))
    assert names == [
        "training_model_1000.pt",
        "training_model_2000.pt",
        "training_model_2000.pt",
    ]  # The last: at the end.


class Crash(Exception):
    pass


def crash():
    raise Crash


def command(folder, deterministic, limit, crash_at=None, resume_from="auto"):
    """One training script. Returns the iterations that it ran, with their running loss, and the final weights."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(0.5 if deterministic else 0), linear())
    optimizer = sgd(model, momentum=0.9)
    data = DataLoader(TensorDataset(*map(torch.cat, zip(*batches(10), strict=True))), 4, shuffle=deterministic)
    trainer = trainer_for(model, optimizer, deterministic=deterministic, gradient_accumulation_steps=3)
    to_save = {"model": model, "optimizer": optimizer}
    options = {"lr_scheduler": ExponentialLR(optimizer, 0.9), "output_names": ["loss"], "save_every_iters": 7}
    setup(trainer, to_save=to_save, output_path=folder, resume_from=resume_from, **options)
    curve = collect(trainer, Events.ITERATION_COMPLETED, lambda state: (state.iteration, state.metrics["loss"]))
    if crash_at:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=crash_at), crash)
    trainer.run(data, **limit)
    return curve, weights(model)


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_iters": 25}], ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
def test_auto_resume_starts_continues_and_then_does_nothing(deterministic, limit):
    curve, final = command("unbroken", deterministic, limit)
    with pytest.raises(Crash):
        command("broken", deterministic, limit, crash_at=16)
    assert command("broken", deterministic, limit) == (curve[14:], final)
    assert command("broken", deterministic, limit) == ([], final)
    assert saved("broken") == [f"training_checkpoint_{len(curve)}.pt"]
    longer = {name: value + 1 for name, value in limit.items()}
    assert command("broken", deterministic, longer)[0][0][0] == len(curve) + 1


def stopping_command(folder, deterministic, stopper_first, crash_at=None, resume_from="auto"):
    """The score is best after epoch 2, so a patience of 3 runs out after epoch 5. Returns the epochs validated."""
    trainer, evaluator = trainer_for(model := linear(), deterministic=deterministic), echo()
    trackhub.Average().attach(evaluator, "score")
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([-abs(trainer.state.epoch - 2)]))
    options = {"to_save": {"model": model}, "output_path": folder, "save_every_iters": 4, "resume_from": resume_from}
    calls = [
        lambda: setup(trainer, **options),
        lambda: trackhub.add_early_stopping_by_val_score(3, evaluator, trainer, "score"),
    ]
    for call in reversed(calls) if stopper_first else calls:
        call()
    epochs = collect(evaluator, Events.COMPLETED, lambda _: trainer.state.epoch)
    if crash_at:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=crash_at), crash)
    trainer.run(batches(4), max_epochs=9)
    return epochs


@pytest.mark.parametrize("stopper_first", [False, True])
@pytest.mark.parametrize("deterministic", [False, True])
def test_early_stopping_counts_on_after_restarts_and_finishes_the_run(deterministic, stopper_first):
    for crash_at in (10, 14, 18):
        with pytest.raises(Crash):
            stopping_command("saved", deterministic, stopper_first, crash_at)
    assert stopping_command("saved", deterministic, stopper_first) == ([4, 5] if deterministic else [5])
    assert stopping_command("saved", deterministic, stopper_first) == []
    assert saved() == ["training_checkpoint_20.pt"]
    named = "saved/training_checkpoint_20.pt"
    assert stopping_command("elsewhere", deterministic, stopper_first, resume_from=named) == [6]


def test_any_other_stop_is_continued():
    def run():
        trainer = setup(echo(), to_save={"model": linear()}, output_path="saved", resume_from="auto")
        trainer.add_event_handler(Events.ITERATION_COMPLETED(every=3), trainer.terminate)
        return trainer.run(range(10)).iteration

    assert [run() for _ in range(5)] == [3, 6, 9, 10, 10]


@pytest.mark.parametrize("other_event", [Events.EPOCH_COMPLETED, Events.INTERRUPT])
def test_a_save_at_an_epochs_last_step_is_renewed_once_after_the_epoch(other_event):
    trainer, model, biases = echo(), linear(), []
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: model.bias.data.fill_(7))
    options = {"save_event": Events.ITERATION_COMPLETED(every=2) | other_event, "save_on_sigterm": True}
    setup(trainer, to_save={"m": model}, save_handler=lambda s, _: biases.append(s["m"]["bias"].item()), **options)
    before_the_end = collect(trainer, Events.EPOCH_STARTED(once=2), lambda _: list(biases))
    trainer.run(range(2), max_epochs=2)
    assert before_the_end == [[linear().bias.item(), 7]]


def test_every_point_up_to_a_checkpoint_is_on_disk_before_it():
    trainer, on_disk = trainer_for(linear()), []

    def save(checkpoint, name):
        on_disk.append(list(trackhub.read_run("run").scalars["training/loss"].steps))

    setup(trainer, to_save={"trainer": trainer}, save_handler=save, save_every_iters=2)
    with trackhub.setup_logging(trainer, log_every_iters=1, run_dir="run"):
        trainer.run(batches(5))
    assert on_disk == [[1, 2], [1, 2, 3, 4], [1, 2, 3, 4, 5]]


def test_resuming_from_bare_weights_says_that_the_trainer_starts_over():
    torch.save(linear(seed=3).state_dict(), "weights.pt")
    with pytest.warns(trackhub.TrackhubWarning, match="no trainer"):
        setup(echo(), to_save={"model": (model := linear())}, output_path="saved", resume_from="weights.pt")
    assert weights(model) == weights(linear(seed=3))


@pytest.fixture
def fused_on_the_stand_in(monkeypatch):
    for name in ("sgd", "adam"):
        monkeypatch.setattr(sys.modules[f"torch.optim.{name}"], "_device_dtype_check_for_fused", lambda *_: None)
    with MetaIsTheDevice():
        yield


@pytest.mark.usefixtures("fused_on_the_stand_in")
@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
@pytest.mark.parametrize("listening", [False, True])
@pytest.mark.parametrize(("scaling", "skipping"), [(True, False), (False, True), (True, True)])
def test_a_fused_optimizer_skips_without_a_wait_unless_a_handler_must_know(scaling, skipping, listening):
    def train(model, data, device):
        options = {"skip_nonfinite": skipping, "scaler": scaling and torch.amp.GradScaler(device, init_scale=8.0)}
        trainer = trainer_for(model, sgd(model, fused=True), amp_mode="amp" if scaling else None, **options)
        training_step_of(trainer).forward.uses_amp = False  # The stand-in has no autocast.
        setup(trainer, output_names=["loss"], stop_on_nan=skipping)
        reads = collect(trainer, Events.ITERATION_STARTED, lambda _: reads_on_this_thread())
        counts = collect(trainer, Events.ITERATION_COMPLETED, lambda state: state.optimizer_step)
        heard = collect(trainer, UPDATED, lambda state: state.optimizer_step) if listening else [1, 2, 3, 4]
        assert repr([trainer.run(data).optimizer_step, *heard]) == "[4, 1, 2, 3, 4]"
        assert list(map(int, counts)) == [1, 2, 2, 3, 4]
        return reads[-1] - reads[0], weights(model)

    reads, on_the_device = train(move_model(linear()), on_device(batches(5, nan_at=3)), "meta")
    assert bool(reads) == listening
    assert on_the_device == pytest.approx(train(linear(), batches(5, nan_at=3), "cpu")[1])


@pytest.mark.usefixtures("fused_on_the_stand_in")
def test_skips_on_the_device_spare_momentum_and_batch_norm_warn_and_stop_a_stuck_run():
    def train(data):
        model = move_model(nn.Sequential(nn.BatchNorm1d(3), linear()))
        trainer = setup(trainer_for(model, sgd(model, momentum=0.9, fused=True), skip_nonfinite=True))
        trainer.run(on_device(data))
        return trainer.failure, [value.tolist() for value in model.state_dict().values()]

    good, bad = batches(3), batches(1, nan_at=1)
    with pytest.warns(trackhub.TrackhubWarning, match="at iteration 1"):
        assert train(bad + good[:2] + bad + good[2:]) == train(good)
    with pytest.warns(trackhub.TrackhubWarning, match="by iteration"):
        assert "iteration 103" in str(train(good + bad * 120)[0])


def test_resuming_from_a_named_checkpoint():
    curve, final = command("unbroken", False, {"max_epochs": 2})
    with pytest.raises(Crash):
        command("broken", False, {"max_epochs": 2}, crash_at=9)
    assert command("elsewhere", False, {}, resume_from="broken/training_checkpoint_7.pt") == (curve[7:], final)
    with pytest.raises(FileNotFoundError, match=r"missing\.pt"):
        command("broken", False, {}, resume_from="broken/missing.pt")


def test_the_profiler_reports_after_the_first_epoch_and_at_the_end(capsys):
    trainer = setup(echo(), with_profiler=True)
    tables = collect(trainer, Events.EPOCH_COMPLETED | Events.COMPLETED, lambda _: capsys.readouterr().out)
    trainer.run(range(2), max_epochs=3)
    assert [table.count("Data loading") for table in tables] == [1, 0, 0, 1]


def test_an_end_event_of_the_users_own(capsys):
    trainer = echo()
    trainer.register_events("done")
    options = {"with_profiler": True, "with_pbars": True, "resume_from": "auto", "end_event": "done"}
    setup(trainer, to_save={"model": linear()}, output_path="saved", **options).run(range(3))
    assert (saved(), capsys.readouterr().out.count("Data loading")) == ([], 1)
    trainer.fire_event("done")
    assert (saved(), capsys.readouterr().out.count("Data loading")) == (["training_checkpoint_3.pt"], 1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"output_path": "a", "save_handler": print}, ValueError, "not both"),
        ({"to_save": {"model": linear()}}, ValueError, "output_path"),
        ({"resume_from": "auto"}, ValueError, "to_save"),
        ({"to_save": {"model": linear()}, "save_handler": print, "resume_from": "auto"}, ValueError, "folder"),
        ({"lr_scheduler": 0.1}, TypeError, "float"),
        ({"lr_scheduler": ReduceLROnPlateau(sgd(linear()))}, TypeError, "score"),
        ({"log_every_iters": 0, "with_pbars": True}, ValueError, "every"),
    ],
)
def test_misuse_is_refused_at_the_call(options, error, message):
    with pytest.raises(error, match=message):
        setup(echo(), **options)


def test_what_ignite_accepts_is_accepted():
    loader = DataLoader([1.0, 1.0], shuffle=True)
    with pytest.warns(trackhub.TrackhubWarning, match=r"\['device'\] have no effect"):
        trainer = setup(echo(), train_sampler=loader.sampler, output_names="loss", log_every_iters=None, device="cpu")
    assert trainer.run(loader).metrics == {"loss": 1}


def test_a_metric_that_was_not_saved_sits_out_the_epoch_that_a_resume_completes():
    def make():
        trainer = trackhub.DeterministicEngine(lambda engine, batch: float(engine.state.epoch))
        trackhub.Average().attach(trainer, "mean")
        return trainer

    first, saved = make(), []
    first.on(trackhub.Events.ITERATION_COMPLETED(once=2))(lambda: saved.append(first.state_dict()))
    first.run([0, 1], max_epochs=2)
    second = make()
    second.load_state_dict(saved[0])
    assert second.run([0, 1]).metrics == {"mean": 2}


def test_a_job_that_dies_in_a_validation_resumes_with_that_epochs_end():
    def rates_of_job(dies):
        model = linear()
        optimizer = sgd(model, lr=1)
        trainer, scheduler = trainer_for(model, optimizer), torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: 1 / (not dies))
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step())
        to_save = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        setup(trainer, to_save=to_save, output_path="saved", save_every_iters=2, resume_from="auto")
        rates = collect(trainer, Events.EPOCH_STARTED, lambda _: scheduler.get_last_lr()[0])
        trainer.run(batches(2), max_epochs=3)
        return rates

    with pytest.raises(ZeroDivisionError):
        rates_of_job(dies=True)
    assert rates_of_job(dies=False) == [0.5, 0.25]


def test_a_checkpoint_that_comes_before_the_loggers_has_its_own_step_synced(monkeypatch):
    monkeypatch.setattr("trackhub.capture.recorder.WRITE_INTERVAL", 60)
    trainer = echo()
    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=2), trackhub.Checkpoint({"trainer": trainer}, "saved"))
    with trackhub.setup_logging(trainer, log_every_iters=1, run_dir="run"):
        read = lambda _: list(trackhub.read_run("run").scalars["training/loss"].steps)  # noqa: E731
        on_disk = collect(trainer, Events.ITERATION_STARTED(once=[3, 5]), read)
        trainer.run([1.0] * 5)
    assert on_disk == [[1, 2], [1, 2, 3, 4]]
