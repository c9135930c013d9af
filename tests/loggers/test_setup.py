"""The helpers' defaults: which steps they log, under which keys. And loggers that were written for ignite."""

from types import SimpleNamespace

import ignite.engine
import ignite.handlers.base_logger
import pytest
import torch

import trackhub
from tests.helpers import curve
from trackhub import read_run, setup_logging
from trackhub.engine import Engine, Events
from trackhub.loggers.setup import schedule

ENGINES = pytest.mark.parametrize("make", [Engine, ignite.engine.Engine], ids=["trackhub", "ignite"])


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(schedule, "monotonic", lambda: clock.now)
    return clock


def curves():
    run = read_run("run")
    return {key: curve(run, key) for key in run.scalars}


@ENGINES
@pytest.mark.parametrize(
    ("seconds", "options", "steps"),
    [
        (0.0, {}, [*range(1, 101), 200, 210]),
        (0.25, {}, [*range(1, 101), 119, 138, 157, 176, 195, 200, 210]),
        (9.0, {}, [*range(1, 211)]),
        (9.0, {"log_every_iters": 100}, [100, 200, 210]),
    ],
)
def test_which_steps_are_logged(make, clock, seconds, options, steps):
    trainer = make(lambda engine, batch: setattr(clock, "now", clock.now + seconds) or 1.0)
    with setup_logging(trainer, run_dir="run", **options):
        trainer.run(range(210))
    assert curves() == {"training/loss": [(step, 1) for step in steps]}


def evaluator_of(make, *names):
    """Each of its metrics is its last batch."""
    return make(lambda engine, batch: engine.state.metrics.update(dict.fromkeys(names, batch)))


@ENGINES
def test_an_evaluator_that_is_tagged_training_shares_no_key_with_the_steps(make):
    trainer = make(lambda engine, batch: {"loss": 1.0, "kl": 2.0})
    evaluator = evaluator_of(make, "loss", "kl", "accuracy")
    trainer.add_event_handler("EPOCH_COMPLETED", lambda: evaluator.run([0.5]))
    with setup_logging(trainer, evaluators={"training": evaluator}, run_dir="run"):
        trainer.run([0])
    assert {key: value for key, ((_, value),) in curves().items()} == {
        "training/loss": 1,
        "training/kl": 2,
        "training/accuracy": 0.5,
        "training/evaluation/loss": 0.5,
        "training/evaluation/kl": 0.5,
    }


def test_nor_does_its_baseline():
    trainer, evaluator = Engine(lambda engine, batch: {"loss": 1.0, "kl": 2.0}), evaluator_of(Engine, "loss", "kl")
    with setup_logging(trainer, evaluators={"training": evaluator}, run_dir="run"):
        evaluator.run([0.5])
        trainer.run([0])
    assert curves() == {
        "training/evaluation/loss": [(0, 0.5)],
        "training/kl": [(0, 0.5)],
        "training/loss": [(1, 1)],
        "training/trainer/kl": [(1, 2)],
    }


@ENGINES
@pytest.mark.parametrize("is_fresh", [False, True])
@pytest.mark.parametrize("epochs", [2, 3, 4])
def test_a_test_score_is_apart_from_the_validation_curve(make, is_fresh, epochs):
    trainer, evaluator, validation = make(lambda engine, batch: None), evaluator_of(make, "score"), [0.5]

    @trainer.on("EPOCH_COMPLETED")
    def validate():
        if trainer.state.epoch % 2 == 0:
            evaluator.run(list(validation) if is_fresh else validation)

    with setup_logging(trainer, evaluators=evaluator, run_dir="run"):
        trainer.run([0], max_epochs=epochs)
        evaluator.run([1.0])
    validated = [(epoch, 0.5) for epoch in range(2, epochs + 1, 2)]
    assert curves() == {"validation/score": validated, "other_data/score": [(epochs, 1)]}


def test_one_evaluator_on_two_sets_and_twice_on_one():
    trainer, evaluator, sets = Engine(lambda engine, batch: None), evaluator_of(Engine, "score"), ([0.25], [0.5])
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: [evaluator.run(data) for data in sets])
    with setup_logging(trainer, evaluators={"train": evaluator, "dev": evaluator}, run_dir="run"):
        trainer.run([0], max_epochs=2)
        evaluator.run(sets[1])
    assert curves() == {
        "train/score": [(1, 0.25), (2, 0.25)],
        "dev/score": [(1, 0.5), (2, 0.5)],
        "repeat_1/dev/score": [(2, 0.5)],
    }


def test_a_script_that_validates_between_runs_keeps_one_curve():
    trainer, evaluator = Engine(lambda engine, batch: None), evaluator_of(Engine, "score")
    with setup_logging(trainer, evaluators=evaluator, run_dir="run"):
        for epochs in (1, 2, 3):
            trainer.run([0], max_epochs=epochs)
            evaluator.run([epochs])
    assert curves() == {"validation/score": [(1, 1), (2, 2), (3, 3)]}


def lab_logger(library):
    """A logger as a lab writes one for ignite."""

    class Outputs(library.BaseOutputHandler):
        def __call__(self, engine, logger, event_name):
            step = self.global_step_transform(engine, event_name)
            logger.log_metrics((step, self._setup_output_metrics_state_attrs(engine)))
            logger.log_metrics(self._setup_output_metrics_state_attrs(engine, log_text=True, key_tuple=False))

    class Rates(library.BaseOptimizerParamsHandler):
        def __call__(self, engine, logger, event_name):
            logger.log_metrics((self.tag, [group[self.param_name] for group in self.optimizer.param_groups]))

    class LabLogger(library.BaseLogger):
        def __init__(self):
            super().__init__()
            self.run_dir, self._session = "own", []

        def __getattr__(self, name):
            return {"log_metrics": self._session.append}[name]

        def close(self):
            super().close()
            self._session.append("closed")

        def _create_output_handler(self, *args, **kwargs):
            return Outputs(*args, **kwargs)

        def _create_opt_params_handler(self, *args, **kwargs):
            return Rates(*args, **kwargs)

    return LabLogger()


@ENGINES
@pytest.mark.filterwarnings("ignore")
def test_a_logger_written_for_ignite_gets_what_it_got_there(make, tmp_path):
    def calls(library, make, events):
        output = {"loss": torch.tensor(0.5), "parts": {"a": torch.ones(2), "b": [1, 2]}, "note": "hi", "bad": None}
        trainer = make(lambda engine, batch: engine.state.metrics.update(score=batch) or output)
        with lab_logger(library) as logger:
            every_other = events.ITERATION_COMPLETED(every=2)
            logger.attach_output_handler(trainer, every_other, "t", "all", dict, state_attributes=["epoch"])
            logger.attach_opt_params_handler(trainer, events.STARTED, SimpleNamespace(param_groups=[{"lr": 1}]))
            trainer.run(range(4))
        assert isinstance(logger, library.BaseLogger)
        return logger._session

    theirs = calls(ignite.handlers.base_logger, ignite.engine.Engine, ignite.engine.Events)
    assert (calls(trackhub, make, Events), len(theirs), list(tmp_path.iterdir())) == (theirs, 6, [])


def test_a_subclass_of_a_recording_logger_may_make_its_own_handlers():
    class Tagging(trackhub.HubLogger):
        def _create_output_handler(self, **options):
            return trackhub.OutputHandler("mine", **options)

    trainer = Engine(lambda engine, batch: batch)
    with Tagging(run_dir="run") as logger:
        logger.attach_output_handler(trainer, Events.ITERATION_COMPLETED, output_transform=float)
        trainer.run([3])
    assert curves() == {"mine/output": [(1, 3)]}


def test_the_engines_package_has_what_ignites_has():
    from trackhub.engine import State, create_supervised_trainer

    assert (State, create_supervised_trainer) == (trackhub.State, trackhub.create_supervised_trainer)
