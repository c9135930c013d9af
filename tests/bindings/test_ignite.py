import copy
import pickle

import ignite.engine
import pytest
import torch
from ignite.handlers import LinearCyclicalScheduler
from ignite.metrics import Average, RunningAverage

import trackhub
from tests.bindings.shared import ToDevice, curves, setup, steps
from tests.stand_in import reads_on_this_thread
from trackhub.testing import BindingContract, TrainingTask

Theirs = ignite.engine.Events


class TestBundledEngine(BindingContract):
    lacks = {"optimizers", "evaluation"}
    engine_class = trackhub.Engine

    def make_engine(self, task):
        def step(engine, batch):
            task.optimizer.zero_grad()
            loss = task(batch)
            loss.backward()
            task.optimizer.step()
            return loss.detach()

        return self.engine_class(step)

    def train(self, engine, task):
        engine.state.max_epochs = None
        engine.run(task.batches, task.epochs)

    def resume(self, engine, task):
        engine.load_state_dict({"epoch": 1, "epoch_length": 4, "max_epochs": 2})
        engine.run(task.batches)


class TestIgnite(TestBundledEngine):
    engine_class = ignite.engine.Engine

    def train(self, engine, task):
        engine._internal_run_generator = None  # ignite keeps the dead one after an exception, and would do nothing.
        super().train(engine, task)


def echo(engine, batch):
    return batch


@pytest.mark.parametrize("kind", [trackhub.Engine, ignite.engine.Engine])
@pytest.mark.parametrize("events", [trackhub.Events, Theirs])
def test_either_engine_takes_either_events(kind, events):
    engine, seen = kind(echo), []
    union = events.ITERATION_COMPLETED(every=4) | events.EPOCH_COMPLETED(once=1) | events.ITERATION_STARTED(before=2)
    with trackhub.HubLogger(run_dir="run") as logger:
        logger.attach(engine, lambda given, _, event: seen.append((given, event.name, given.state.iteration)), union)
        engine.run(range(3), 2)
    names = ["ITERATION_STARTED", "EPOCH_COMPLETED", "ITERATION_COMPLETED"]
    assert seen == list(zip([engine] * 3, names, [1, 3, 4], strict=True))


class Own(ignite.engine.EventEnum):
    UPDATED = "updated"


class Ours(trackhub.EventEnum):
    UPDATED = "updated"


@pytest.mark.parametrize("event", [Own.UPDATED, Ours.UPDATED])
def test_a_custom_event_has_its_own_counter(event):
    def step(engine, batch):
        if engine.state.iteration % 4 == 0:
            engine.state.updates += 1
            engine.fire_event(Own.UPDATED)

    engine = ignite.engine.Engine(step)
    with trackhub.HubLogger(run_dir="run") as logger:
        with pytest.raises(RuntimeError, match="register_events"):
            logger.attach(engine, print, event)
        engine.register_events(*Own, event_to_attr={Own.UPDATED: "updates"})
        logger.attach_output_handler(engine, event(every=2), "at", state_attributes=["iteration"])
        engine.run(range(16))
    assert curves() == {"at/iteration": {2: 8, 4: 16}}


def test_handlers_added_after_the_logger_still_come_first(tmp_path):
    engine, task = ignite.engine.Engine(echo), TrainingTask(tmp_path)
    with setup(engine, task.optimizer):
        RunningAverage(output_transform=float, alpha=0.5).attach(engine, "smooth")
        engine.add_event_handler(Theirs.ITERATION_STARTED, LinearCyclicalScheduler(task.optimizer, "lr", 1, 0, 4))
        engine.run([2.0, 4.0])
    assert curves() == {"training/loss": {1: 2, 2: 4}, "training/smooth": {1: 2, 2: 3}, "lr/group_0": {1: 1, 2: 0.5}}


def test_evaluators_of_both_kinds_and_an_early_stop():
    trainer, evaluators = ignite.engine.Engine(echo), {"a": ignite.engine.Engine(echo), "b": trackhub.Engine(echo)}
    for evaluator in evaluators.values():
        Average().attach(evaluator, "mean")
        trainer.add_event_handler(Theirs.EPOCH_COMPLETED, lambda _, other: other.run([1.0, 3.0]), evaluator)
    trainer.add_event_handler(Theirs.ITERATION_COMPLETED(once=7), lambda: trainer.terminate(skip_completed=True))
    with setup(trainer, None, evaluators, log_every_iters=100) as logger:
        trainer.run([1.0] * 3, 5)
        logger.flush()
        assert curves() == {"a/mean": {3: 2, 6: 2}, "b/mean": {3: 2, 6: 2}, "training/loss": {7: 1}}


@pytest.mark.parametrize(("raises_again", "status"), [(True, "failed"), (False, "finished")])
def test_the_users_exception_handler_decides(raises_again, status):
    engine, escaped = ignite.engine.Engine(lambda _, batch: 1 / batch), False

    @engine.on(Theirs.EXCEPTION_RAISED)
    def handle(engine, error):
        if raises_again:
            raise error

    with setup(engine):
        try:
            engine.run([1, 0])
        except ZeroDivisionError:
            escaped = True
    assert (escaped, trackhub.read_run("run").status) == (raises_again, status)


def test_the_device_is_not_read():
    engine, before = ignite.engine.Engine(lambda _, batch: ToDevice.apply(batch)), reads_on_this_thread()
    with setup(engine):
        engine.run(torch.tensor([5.0, 6.0]))
        assert reads_on_this_thread() == before
    assert curves() == {"training/loss": {1: 5, 2: 6}}


@pytest.mark.parametrize("kind", [trackhub.Engine, ignite.engine.Engine])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda engine: pickle.loads(pickle.dumps(engine))])
def test_a_copy_of_an_engine_that_was_logged_is_its_own_engine(kind, duplicate):
    engine = kind(echo)
    setup(engine, run_dir="first").close()
    twin = duplicate(engine)
    with setup(twin):
        engine.run([1.0] * 5)
        twin.run([1.0] * 2)
    assert steps() == {"training/loss": [1, 2]}


def test_a_rate_that_a_scheduler_changes_in_place_is_the_steps_own():
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=torch.tensor(1.0))
    engine = trackhub.Engine(lambda *_: optimizer.param_groups[0]["lr"].mul_(0.5).item())
    with setup(engine, optimizer):
        engine.run(range(2))
    assert curves()["lr/group_0"] == {1: 1, 2: 0.5}
