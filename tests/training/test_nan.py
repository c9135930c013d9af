import dataclasses
import math
from pathlib import Path

import numpy
import pytest
import torch

import trackhub
from tests.stand_in import OnDevice, move_model, reads_on_this_thread
from tests.training.toys import batches, echo, linear, on_device, trainer_for
from trackhub import Checkpoint, Events, TerminateOnNan

Box = dataclasses.make_dataclass("Box", ["loss"])


def guarded(engine, **options):
    engine.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan(**options))
    return engine


def saving(to_save, **options):
    """A checkpoint with only the NaN stop to protect it."""
    return Checkpoint(to_save, "saved", n_saved=None, require_finite=False, **options)


def saved():
    return sorted(path.name for path in Path("saved").iterdir())


@pytest.mark.parametrize(
    "bad",
    [
        math.nan,
        -math.inf,
        numpy.float32("nan"),
        numpy.array([1, math.inf]),
        torch.tensor(math.inf),
        torch.tensor([1, math.nan], dtype=torch.bfloat16),
        torch.tensor(complex(0, math.nan)),
        {"name": "text", "parts": (1, [torch.ones(2), math.nan])},
        Box(math.nan),
    ],
    ids=repr,
)
def test_on_the_host_it_stops_at_once(bad, capsys):
    engine = guarded(echo())
    healthy = [None, "nan", torch.full((9,), 6e4, dtype=torch.float16), torch.arange(3), 1e308, torch.empty(0)]
    assert engine.run([*healthy, bad, 1.0]).iteration == 7
    assert isinstance(engine.failure, FloatingPointError)
    assert "iteration 7" in capsys.readouterr().err
    assert engine.state.output is bad


def test_only_the_transformed_output_counts():
    engine = guarded(echo(), output_transform=lambda output: output["loss"])
    assert engine.run([{"loss": 1.0, "mask": -math.inf}] * 2).iteration == 2
    assert engine.failure is None


def test_on_a_device_it_stops_late_without_reading_and_names_the_first_bad_step():
    engine, before = guarded(echo()), reads_on_this_thread()
    outputs = ({"loss": OnDevice(torch.tensor(math.nan if i == 5 else 1.0)), "lr": 0.1} for i in range(1, 100_000))
    assert 5 < engine.run(outputs).iteration < 99_999
    assert "iteration 5" in str(engine.failure)
    assert reads_on_this_thread() == before


def test_a_nan_in_the_last_steps_still_fails_the_run_but_not_the_next_one():
    engine = guarded(echo())
    engine.run([OnDevice(torch.tensor(1.0)), OnDevice(torch.tensor(math.nan))])
    assert "iteration 2" in str(engine.failure)
    engine.run([OnDevice(torch.tensor(1.0))])
    assert engine.failure is None


@pytest.mark.parametrize("device", [False, True])
@pytest.mark.parametrize("checkpoint_first", [False, True])
@pytest.mark.parametrize("nan_at", [1, 3])
def test_no_checkpoint_from_the_bad_step_on(device, checkpoint_first, nan_at):
    engine = echo()
    handlers = [TerminateOnNan(), saving({"engine": engine})]
    for handler in reversed(handlers) if checkpoint_first else handlers:
        engine.add_event_handler(Events.ITERATION_COMPLETED, handler)
    engine.add_event_handler(Events.COMPLETED, handlers[1])
    losses = torch.ones(20).index_fill(0, torch.tensor(nan_at - 1), math.nan)
    assert engine.run([OnDevice(loss) if device else loss for loss in losses]).iteration == nan_at
    assert saved() == [f"engine_{iteration}.pt" for iteration in range(1, nan_at)]


@pytest.mark.parametrize("window", [1, 2])
def test_a_nan_gradient_is_caught_before_the_loss_shows_it(window):
    model = linear()
    loss_fn = lambda y_pred, y: (y_pred * 0).sqrt().sum()  # noqa: E731
    trainer = guarded(trainer_for(model, loss_fn=loss_fn, gradient_accumulation_steps=window))
    trainer.add_event_handler(Events.ITERATION_COMPLETED, saving({"model": model}))
    assert trainer.run(batches(3)).output == 0
    assert saved() == []
    assert "weight or gradient" in str(trainer.failure)


def test_an_evaluators_checkpoint_waits_for_its_trainers_late_verdict():
    trainer, evaluator = guarded(trainer_for(move_model(linear()))), echo()
    step = {"global_step_transform": lambda *_: trainer.state.iteration}
    evaluator.add_event_handler(Events.COMPLETED, saving({"model": linear()}, **step))
    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=2), lambda: evaluator.run([0]))
    assert trainer.run(on_device(batches(20, nan_at=3))).iteration == 4
    assert saved() == ["model_2.pt"]


def test_without_a_nan_stop_any_state_is_sound():
    engine = trackhub.Engine(lambda engine, batch: math.nan)
    engine.run([0])
    assert engine._passes_save_checks()
