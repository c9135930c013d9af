"""Short accumulation windows: at a run's end, and with `update_at_epoch_end`."""

import pytest
import torch
from torch.nn.functional import mse_loss

from tests.training.toys import batches, collect, linear, sgd, through_a_file, trainer_for, weights
from trackhub import Events, StepEvents

OPTIONS = {"gradient_accumulation_steps": 3, "update_at_epoch_end": True, "max_grad_norm": 2}


class Unsized:
    def __iter__(self):
        return iter(batches(5))


def by_hand(*windows):
    model, data = linear(), batches(5)
    for window in windows:
        model.zero_grad()
        torch.stack([mse_loss(model(data[index][0]), data[index][1]) for index in window]).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 2)
        sgd(model).step()
    return pytest.approx(weights(model), rel=1e-5)


@pytest.mark.parametrize("data", [batches(5), Unsized()], ids=["sized", "unsized"])
def test_the_short_window_is_averaged_over_its_own_batches_before_validation(data):
    trainer = trainer_for(model := linear(), **OPTIONS)
    updates = collect(
        trainer, StepEvents.OPTIMIZER_STEP_COMPLETED, lambda state: (state.iteration, state.optimizer_step)
    )
    validated = collect(trainer, Events.EPOCH_COMPLETED, lambda state: weights(model))
    trainer.run(data, max_epochs=2)
    assert updates == [(3, 1), (5, 2), (8, 3), (10, 4)]
    assert validated == [by_hand([0, 1, 2], [3, 4]), by_hand([0, 1, 2], [3, 4], [0, 1, 2], [3, 4])]
    assert trainer.run(data, max_epochs=2).optimizer_step == 4  # It starts over.


def test_an_epoch_that_is_cut_short_applies_its_window_too():
    trainer = trainer_for(model := linear(), **OPTIONS)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=4), trainer.terminate_epoch)
    trainer.run(batches(5), max_epochs=2)
    assert weights(model) == by_hand([0, 1, 2], [3], [0, 1, 2], [3, 4])


@pytest.mark.parametrize("data", [batches(5), Unsized()], ids=["sized", "unsized"])
@pytest.mark.parametrize("stop", [4, 5, 7, 9])
def test_a_resume_is_exact_anywhere(data, stop):
    first = trainer_for(model := linear(), deterministic=True, **OPTIONS)
    saved = collect(
        first, Events.ITERATION_COMPLETED(once=stop), lambda _: through_a_file([model.state_dict(), first.state_dict()])
    )
    first.run(data, max_epochs=3)
    second = trainer_for(resumed := linear(7), deterministic=True, **OPTIONS)
    resumed.load_state_dict(saved[0][0])
    second.load_state_dict(saved[0][1])
    assert (second.run(data).optimizer_step, weights(resumed)) == (6, weights(model))


@pytest.mark.parametrize("data", [batches(5), Unsized()], ids=["sized", "unsized"])
@pytest.mark.parametrize(
    ("limit", "windows"),
    [
        ({"max_epochs": 1}, [[0, 1, 2], [3, 4]]),
        ({"max_epochs": 2}, [[0, 1, 2], [3, 4, 0], [1, 2, 3], [4]]),
        ({"max_iters": 4}, [[0, 1, 2], [3]]),
    ],
)
def test_a_runs_last_window_is_applied_before_its_last_validation(data, limit, windows):
    trainer = trainer_for(model := linear(), gradient_accumulation_steps=3, max_grad_norm=2)
    validated = collect(trainer, Events.EPOCH_COMPLETED | Events.TERMINATE, lambda state: weights(model))
    assert trainer.run(data, **limit).optimizer_step == len(windows)
    assert validated[-1] == weights(model) == by_hand(*windows)


def test_a_limit_that_is_raised_in_the_last_window_or_after_it():
    trainer = trainer_for(model := linear(), gradient_accumulation_steps=3, max_grad_norm=2)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=4), lambda: setattr(trainer.state, "max_epochs", 2))
    trainer.run(batches(5))
    resumed = trainer_for(model, gradient_accumulation_steps=3, max_grad_norm=2)
    resumed.load_state_dict(through_a_file(trainer.state_dict()))
    assert resumed.run(batches(5), max_epochs=3).optimizer_step == 6
    assert weights(model) == by_hand([0, 1, 2], [3, 4, 0], [1, 2, 3], [4], [0, 1, 2], [3, 4])
