import pytest
import torch

import trackhub
from tests.bindings.shared import ToDevice, curves, setup
from tests.stand_in import reads_on_this_thread
from trackhub.testing import BindingContract, TrainingTask

Engine = pytest.importorskip("torchnet.engine").Engine


def train(engine, task, optimizer=None):
    engine.train(lambda batch: (task(batch), None), task.batches, task.epochs, optimizer or task.optimizer)


def evaluate(engine, task):
    with torch.no_grad():
        engine.test(lambda batch: (task(batch), None), task.batches)


class TestTorchnet(BindingContract):
    train, evaluate = staticmethod(train), staticmethod(evaluate)

    def make_engine(self, task):
        return Engine()

    def resume(self, engine, task):
        engine.hooks["on_start"] = lambda state: state.update(epoch=1)
        train(engine, task)


def test_the_users_hooks_run_whenever_they_are_set_and_give_the_metrics(tmp_path):
    engine, task, updates = Engine(), TrainingTask(tmp_path), []
    engine.hooks["on_update"] = lambda state: updates.append(state["t"])
    with setup(engine):
        engine.hooks["on_end_epoch"] = lambda state: evaluate(engine, task)
        engine.hooks["on_forward"] = lambda state: state.update(metrics={"seen": state["t"] + 1})
        train(engine, task)
    assert updates == list(range(8))
    assert curves()["training/seen"] == {step: step for step in range(1, 9)}
    assert curves()["validation/seen"] == {4: 4, 8: 4}
    assert list(curves()["training/loss"].values()) == task.losses


def test_evaluators_take_their_tags(tmp_path):
    engine, other, task = Engine(), Engine(), TrainingTask(tmp_path)
    with setup(engine, None, {"dev": engine, "held_out": other}):
        train(engine, task)
        evaluate(engine, task)
        evaluate(other, task)
    assert set(curves()) == {"training/loss", "lr/group_0", "dev/loss", "held_out/loss"}
    assert curves()["dev/loss"] == curves()["held_out/loss"]
    assert list(curves()["dev/loss"]) == [8]


def test_a_step_that_goes_forward_many_times_logs_the_loss_that_it_began_with(tmp_path):
    engine, task = Engine(), TrainingTask(tmp_path, epochs=1)
    with setup(engine):
        train(engine, task, torch.optim.LBFGS(task.parameters()))
    assert len(task.losses) > 4
    assert list(curves()["training/loss"]) == [1, 2, 3, 4]
    assert curves()["training/loss"][1] == task.losses[0]


def test_the_device_is_not_read(tmp_path):
    engine, task, before = Engine(), TrainingTask(tmp_path), reads_on_this_thread()
    task.register_forward_hook(lambda module, batch, loss: ToDevice.apply(loss))
    with setup(engine):
        train(engine, task)
        evaluate(engine, task)
        assert reads_on_this_thread() == before
    assert list(curves()["training/loss"].values()) == task.losses
    assert list(curves()["validation/loss"]) == [8]


def test_an_event_that_the_engine_lacks_is_refused():
    with trackhub.HubLogger(run_dir="run") as logger, pytest.raises(RuntimeError, match="has STARTED, EPOCH_STARTED"):
        logger.attach(Engine(), print, trackhub.Events.GET_BATCH_STARTED)


def test_a_baseline_in_the_hook_that_resumes_lands_where_it_resumed(tmp_path):
    for done in (0, 1):
        engine, task = Engine(), TrainingTask(tmp_path, epochs=done + 1)

        def start(state, done=done, engine=engine, task=task):
            if state["train"]:
                state["epoch"] = done
                evaluate(engine, task)

        engine.hooks["on_start"] = start
        with setup(engine):
            train(engine, task)
    assert (list(curves()["validation/loss"]), list(curves()["training/loss"])) == ([0, 4], [*range(1, 9)])


def test_a_test_set_after_an_epoch_without_validation_is_apart(tmp_path):
    engine, task = Engine(), TrainingTask(tmp_path)
    engine.hooks["on_end_epoch"] = lambda state: state["epoch"] == 1 and evaluate(engine, task)
    with setup(engine):
        train(engine, task)
        engine.test(lambda batch: (torch.tensor(batch), None), [7.0])
    assert (list(curves()["validation/loss"]), curves()["other_data/loss"]) == ([4], {8: 7})
