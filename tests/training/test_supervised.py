import dataclasses
import inspect
from collections import OrderedDict, namedtuple

import ignite.engine
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import trackhub
from tests.stand_in import MetaIsTheDevice, OnDevice, move_model, reads_on_this_thread
from tests.training.toys import batches, collect, linear, on_device, sgd, through_a_file, trainer_for, weights
from trackhub import Events, StepEvents, TrackhubWarning

FORWARD, BACKWARD, UPDATED = StepEvents


def gradient_norm(model):
    return torch.cat([parameter.grad.reshape(-1) for parameter in model.parameters()]).norm().item()


def scaled(**options):
    return {"amp_dtype": torch.float16, "scaler": torch.amp.GradScaler("cpu", init_scale=8.0, **options)}


@pytest.mark.parametrize("name", ["create_supervised_trainer", "create_supervised_evaluator"])
def test_positional_arguments_are_ignites(name):
    ours = inspect.signature(getattr(trackhub, name)).parameters.values()
    positional = [parameter.name for parameter in ours if parameter.kind != parameter.KEYWORD_ONLY]
    assert positional == list(inspect.signature(getattr(ignite.engine, name)).parameters)


@pytest.mark.parametrize("window", [1, 3])
def test_trains_to_the_same_weights_as_ignite(window):
    ours, theirs = linear(), linear()
    state = trainer_for(ours, gradient_accumulation_steps=window).run(batches(7), max_epochs=3)
    peer = ignite.engine.create_supervised_trainer(theirs, sgd(theirs), mse_loss, gradient_accumulation_steps=window)
    assert state.output.item() == pytest.approx(peer.run(batches(7), max_epochs=3).output)
    assert not state.output.requires_grad
    assert weights(ours) == weights(theirs) != weights(linear())


def test_every_hook_takes_part():
    model = linear()
    hooks = {
        "prepare_batch": lambda batch, device, non_blocking: (batch["x"], batch["y"]),
        "model_fn": lambda model, x: {"scores": model(x)},
        "model_transform": lambda output: output["scores"] * 0 + 5,
    }
    data = [{"x": torch.ones(2, 3), "y": torch.ones(2, 1)}]
    assert trainer_for(model, output_transform=lambda x, y, y_pred, loss: loss.item(), **hooks).run(data).output == 16
    y_pred, _ = trackhub.create_supervised_evaluator(model, **hooks).run(data).output
    assert y_pred.tolist() == [[5], [5]]
    assert not y_pred.requires_grad


@pytest.mark.parametrize("window", [1, 4])
def test_the_output_is_the_undivided_loss_at_every_event(window):
    trainer = trainer_for(linear(), loss_fn=lambda y_pred, y: y_pred.sum() * 0 + 2, gradient_accumulation_steps=window)
    losses = collect(trainer, FORWARD | BACKWARD | UPDATED | Events.ITERATION_COMPLETED, lambda s: s.output.item())
    trainer.run(batches(8))
    assert losses == [2.0] * (24 + 8 // window)


def test_events_come_in_order_and_updates_have_their_own_counter():
    trainer = trainer_for(linear(), gradient_accumulation_steps=4)
    names = collect(trainer, FORWARD | BACKWARD | UPDATED, lambda _: trainer.last_event_name)
    updates = collect(trainer, UPDATED, lambda state: (state.iteration, state.get_event_attrib_value(UPDATED)))
    every_second = collect(trainer, UPDATED(every=2), lambda state: state.iteration)
    trainer.run(batches(16))
    assert names == ([FORWARD, BACKWARD] * 4 + [UPDATED]) * 4
    assert every_second == [8, 16]
    trainer.run(batches(4))
    assert updates == [(4, 1), (8, 2), (12, 3), (16, 4), (4, 1)]


@pytest.mark.parametrize("with_scaler", [False, True])
def test_handlers_see_the_true_gradient_before_and_after_clipping(with_scaler):
    model = nn.Linear(3, 1, bias=False)
    options = scaled() if with_scaler else {}
    trainer = trainer_for(model, loss_fn=lambda y_pred, y: y_pred.float().sum(), max_grad_norm=1.5, **options)
    norms = collect(trainer, BACKWARD | UPDATED, lambda _: gradient_norm(model))
    state = trainer.run([(torch.tensor([[1.0, 2.0, 2.0]]), None)])
    assert norms == pytest.approx([3.0, 1.5])
    assert state.grad_norm.item() == 3.0


def test_clipping_by_value():
    model = nn.Linear(3, 1, bias=False)
    trainer_for(model, loss_fn=lambda y_pred, y: y_pred.sum(), max_grad_value=2).run([(torch.tensor([1.0, -5, 3]), 0)])
    assert model.weight.grad.tolist() == [[1, -2, 2]]


@pytest.mark.parametrize(
    ("options", "dtype"),
    [({}, torch.float32), ({"amp_mode": "amp"}, torch.bfloat16), ({"amp_dtype": torch.float16}, torch.float16)],
)
def test_autocast(options, dtype):
    trainer = trainer_for(linear(), output_transform=lambda x, y, y_pred, loss: y_pred, **options)
    assert trainer.run(batches(1)).output.dtype == dtype
    assert trackhub.create_supervised_evaluator(linear(), **options).run(batches(1)).output[0].dtype == dtype


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_skips_one_update_and_the_scale_survives_a_resume(fused):
    model, data = linear(), batches(5)
    data[2][1].fill_(3e4)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    trainer = trainer_for(model, optimizer, **scaled())
    updates = collect(trainer, UPDATED, lambda state: (state.iteration, state.optimizer_step))
    trainer.run(data)
    assert updates == [(1, 1), (2, 2), (4, 3), (5, 4)]
    assert optimizer.state[model.weight]["step"] == 4

    resumed = trainer_for(model, amp_dtype=torch.float16, scaler=True)
    resumed.load_state_dict(through_a_file(trainer.state_dict()))
    assert (resumed.state.scaler.get_scale(), resumed.state.optimizer_step) == (4.0, 4)


@pytest.mark.parametrize("stop", [4, 5])
def test_a_resume_inside_a_window_keeps_the_gradients_so_far(stop):
    straight, broken = linear(), linear()
    trainer_for(straight, gradient_accumulation_steps=4).run(batches(12))
    first = trainer_for(broken, gradient_accumulation_steps=4)
    first.add_event_handler(Events.ITERATION_COMPLETED(once=stop), lambda: first.terminate())
    first.run(batches(12))
    saved = through_a_file({"model": broken.state_dict(), "trainer": first.state_dict()})
    assert ("step" in saved["trainer"]) == (stop == 5)

    resumed = linear(seed=9)
    resumed.load_state_dict(saved["model"])
    second = trainer_for(resumed, gradient_accumulation_steps=4)
    second.load_state_dict(saved["trainer"])
    assert second.run(batches(12)).optimizer_step == 3
    assert weights(resumed) == weights(straight)


def test_skipping_a_bad_batch_equals_never_seeing_it():
    def train(data):
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
        return trainer_for(model, sgd(model, momentum=0.9), skip_nonfinite=True).run(data), model.state_dict()

    data = batches(5, nan_at=3)
    with pytest.warns(TrackhubWarning, match="iteration 3"):
        state, skipping = train(data)
    assert state.optimizer_step == 4
    torch.testing.assert_close(skipping, train(data[:2] + data[3:])[1], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
@pytest.mark.parametrize("with_scaler", [False, True])
def test_a_bad_batch_costs_its_whole_window(with_scaler):
    options = scaled() if with_scaler else {}
    trainer = trainer_for(linear(), skip_nonfinite=True, gradient_accumulation_steps=2, **options)
    updates = collect(trainer, UPDATED, lambda state: state.iteration)
    trainer.run(batches(6, nan_at=3))
    assert updates == [2, 6]


def test_a_nan_gradient_of_a_finite_loss_is_skipped_too():
    model = linear()
    with pytest.warns(TrackhubWarning):
        trainer_for(model, loss_fn=lambda y_pred, y: (y_pred * 0).sqrt().sum(), skip_nonfinite=True).run(batches(2))
    assert weights(model) == weights(linear())


def test_lbfgs_matches_a_hand_written_closure():
    ours, by_hand = linear(), linear()
    ((x, y),) = batches(1)
    state = trainer_for(ours, torch.optim.LBFGS(ours.parameters())).run([(x, y)])
    optimizer = torch.optim.LBFGS(by_hand.parameters())

    def closure():
        optimizer.zero_grad()
        loss = mse_loss(by_hand(x), y)
        loss.backward()
        return loss

    assert state.output == optimizer.step(closure)
    assert weights(ours) == weights(by_hand)
    assert state.optimizer_step == 1


def test_an_optional_closure_is_passed_on_request():
    model = linear()
    trainer = trainer_for(model, needs_closure=True)
    passes = collect(trainer, FORWARD, lambda state: state.iteration)
    trainer.run(batches(2))
    trainer_for(plain := linear()).run(batches(2))
    assert passes == [1, 1, 2, 2]
    assert weights(model) == weights(plain)


def test_a_compiled_model():
    model, plain = linear(), linear()
    trainer_for(torch.compile(model, backend="eager"), gradient_accumulation_steps=2).run(batches(4))
    trainer_for(plain, gradient_accumulation_steps=2).run(batches(4))
    assert weights(model) == weights(plain)


def test_training_mode_returns_after_an_evaluation_of_an_inner_module():
    model = nn.Sequential(nn.Sequential(linear(), nn.Dropout()))
    trainer, evaluator = trainer_for(model), trackhub.create_supervised_evaluator(model[0])
    modes = collect(trainer, FORWARD, lambda _: model[0][1].training)
    evaluated = collect(evaluator, Events.ITERATION_COMPLETED, lambda _: model[0][1].training)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=2), lambda: evaluator.run(batches(1)))
    trainer.run(batches(5))
    assert (modes, evaluated) == ([True] * 5, [False] * 2)


def test_a_model_that_keeps_a_layer_frozen_is_not_switched_in_every_step():
    class Frozen(nn.Sequential):
        switches = 0

        def train(self, mode=True):
            self.switches += 1
            super().train(mode)[0].eval()

    trainer_for(model := Frozen(nn.BatchNorm1d(3), linear())).run(batches(5))
    assert (model.switches, model[0].num_batches_tracked) == (1, 0)


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
def test_a_resume_inside_a_window_remembers_its_bad_loss():
    options = {"skip_nonfinite": True, "gradient_accumulation_steps": 2}
    first = trainer_for(linear(), loss_fn=lambda y_pred, y: y_pred.sum() + torch.inf, **options)
    first.add_event_handler(Events.ITERATION_COMPLETED, first.terminate)
    first.run(batches(4))
    second = trainer_for(linear(), **options)
    second.load_state_dict(through_a_file(first.state_dict()))
    assert second.run(batches(4)).optimizer_step == 1


def test_nested_batches_reach_the_device():
    Pair = namedtuple("Pair", "left right")
    Box = dataclasses.make_dataclass("Box", ["content"], frozen=True)
    one = torch.ones(1)
    x = OrderedDict(pair=Pair(one, "text"), box=Box([one, None, 3]))
    evaluator = trackhub.create_supervised_evaluator(nn.Identity(), device="meta", prefetch=True)
    with MetaIsTheDevice():
        moved, y = evaluator.run([(x, (one,))]).output
    assert all(isinstance(part, OnDevice) for part in (moved["pair"].left, moved["box"].content[0], y[0]))
    assert (type(moved), moved["pair"].right, moved["box"].content[1:]) == (OrderedDict, "text", [None, 3])
    assert x["pair"].left is x["box"].content[0] is one


def test_accumulating_and_clipping_never_read_the_device():
    options = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.5, "max_grad_value": 0.1}
    model, plain, before = move_model(linear()), linear(), reads_on_this_thread()
    trainer_for(model, **options).run(on_device(batches(6)))
    assert reads_on_this_thread() == before
    trainer_for(plain, **options).run(batches(6))
    assert weights(model) == pytest.approx(weights(plain))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gradient_accumulation_steps": 0}, "gradient_accumulation_steps"),
        ({"scaler": True}, "amp_mode"),
        ({"amp_mode": "apex"}, "apex"),
        ({"amp_dtype": torch.int8}, "amp_dtype"),
        ({"max_grad_norm": -1}, "max_grad_norm"),
        ({"prefetch": True}, "device"),
        ({"needs_closure": True, "gradient_accumulation_steps": 2}, "evaluates the loss itself"),
    ],
)
def test_misuse_is_refused_at_the_call(options, message):
    with pytest.raises(ValueError, match=message):
        trainer_for(linear(), **options)


@pytest.mark.parametrize("batch", [{"x": 1, "y": 2}, (1, 2, 3)])
def test_a_batch_that_is_no_pair_names_the_fix(batch):
    with pytest.raises(ValueError, match="prepare_batch"):
        trainer_for(linear()).run([batch])


@pytest.mark.parametrize("weight", [None, torch.tensor([1.0, 2.0, 3.0])])
def test_validation_loss_is_computed_under_the_autocast_of_training(weight):
    torch.manual_seed(0)
    model, criterion = torch.nn.Linear(4, 3), torch.nn.CrossEntropyLoss(weight)
    data = [(10 * torch.randn(8, 4), torch.randint(3, (8,)))]
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    trainer = trackhub.create_supervised_trainer(model, optimizer, criterion, amp_dtype=torch.bfloat16)
    metrics = {"loss": trackhub.Loss(criterion)}
    evaluator = trackhub.create_supervised_evaluator(model, metrics, amp_dtype=torch.bfloat16)
    assert evaluator.run(data).metrics["loss"] == float(trainer.run(data).output)
