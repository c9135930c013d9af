import math
from collections import UserDict
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch

import trackhub
from tests.helpers import curve, identity
from tests.stand_in import OnDevice, move_model, reads, reads_on_this_thread
from trackhub import Engine, Events, HubLogger, TrackhubWarning, global_step_from_engine, read_run, setup_logging


def counting_trainer():
    return Engine(lambda engine, batch: engine.state.iteration)


def evaluator_of(trainer):
    evaluator = Engine(lambda engine, batch: None)
    evaluator.on(Events.COMPLETED)(lambda: evaluator.state.metrics.update(accuracy=trainer.state.epoch / 4, other=0))
    trainer.on(Events.EPOCH_COMPLETED)(lambda: evaluator.run([0]))
    return evaluator


def sgd(*rates):
    return torch.optim.SGD([{"params": [torch.zeros(1, requires_grad=True)], "lr": rate} for rate in rates])


@pytest.mark.parametrize(("axis", "steps"), [("iteration", [100, 200, 300]), ("epoch", [1, 2, 3])])
def test_the_helper_logs_loss_rates_and_validation(axis, steps):
    trainer = counting_trainer()
    with setup_logging(trainer, sgd(0.5, 0.25), evaluator_of(trainer), 100, evaluator_axis=axis, run_dir="run"):
        trainer.run(range(100), max_epochs=3)
    assert curve("run", "training/loss") == identity([100, 200, 300])
    assert curve("run", "lr/group_1") == [(100, 0.25), (200, 0.25), (300, 0.25)]
    assert curve("run", "validation/accuracy") == list(zip(steps, [0.25, 0.5, 0.75], strict=True))


@pytest.mark.parametrize("mapping", [dict, UserDict])
def test_a_metric_that_is_the_output_itself_is_logged_once(mapping):
    trainer = Engine(lambda engine, batch: mapping(loss=torch.tensor(0.5)))
    trainer.on(Events.ITERATION_COMPLETED)(lambda: trainer.state.metrics.update(trainer.state.output))
    with setup_logging(trainer) as logger:
        trainer.run(range(2))
    assert list(read_run(logger.run_dir).scalars) == ["training/loss"]


@pytest.mark.parametrize("place", ["output", "metrics", "rate"])
def test_a_value_may_change_its_type_from_step_to_step(place):
    def step(engine, value):
        engine.state.metrics = {"x": value} if place == "metrics" else {}
        return {"loss": 0.5} | ({"x": value} if place == "output" else {})

    trainer, optimizer = Engine(step), SimpleNamespace(param_groups=[{"lr": 0.0}])
    if place == "rate":
        trainer.on(Events.ITERATION_STARTED)(lambda: optimizer.param_groups[0].update(lr=trainer.state.batch))
    values = [1.0, 2.0, 3, 4.0, numpy.float64(5), torch.tensor(6), 7.0, OnDevice(torch.tensor(8.0)), torch.tensor(9.0)]
    with setup_logging(trainer, optimizer, log_every_iters=1) as logger:
        trainer.run(values)
    assert curve(logger.run_dir, "lr/group_0" if place == "rate" else "training/x") == [(n, n) for n in range(1, 10)]


def test_a_name_that_cannot_be_stored_as_it_is_gets_the_same_care_at_every_step():
    trainer = Engine(lambda engine, batch: {"loss": 1.0, "x" * 2000: 2.0, "caf\udce9": 3.0})
    with (
        pytest.warns(TrackhubWarning, match="1,000 characters") as warnings,
        setup_logging(trainer, log_every_iters=1) as logger,
    ):
        trainer.run(range(3))
    assert len(warnings) == 1
    assert list(read_run(logger.run_dir).scalars) == ["training/loss", "training/caf\\udce9"]
    assert curve(logger.run_dir, "training/caf\\udce9") == [(1, 3), (2, 3), (3, 3)]


def test_tags_selection_and_mapping_outputs():
    trainer = Engine(lambda engine, batch: {"loss": 1.0, "parts": {"kl": torch.tensor(2)}, "y_pred": torch.ones(4)})
    trainer.on(Events.ITERATION_COMPLETED)(lambda: trainer.state.metrics.update(loss=3, skipped=4))
    selection = {"trainer_metric_names": ["loss"], "evaluator_metric_names": ["accuracy"]}
    with setup_logging(
        trainer, {"g": sgd(1), "d": sgd(2)}, {"test": evaluator_of(trainer)}, None, **selection
    ) as logger:
        trainer.run(range(2))
    assert {key: series.values.tolist() for key, series in read_run(logger.run_dir).scalars.items()} == {
        "training/loss": [1, 1],
        "training/parts/kl": [2, 2],
        "training/metrics/loss": [3, 3],
        "g/lr/group_0": [1, 1],
        "d/lr/group_0": [2, 2],
        "test/accuracy": [0.25],
    }


@pytest.mark.parametrize("ending", ["completes", "terminates", "raises", "closes in a handler"])
def test_the_last_iteration_is_logged_with_the_rate_that_it_used(ending):
    def step(engine, batch):
        optimizer.param_groups[0]["lr"] += 1
        return engine.state.iteration / (engine.state.iteration < 26)

    trainer, optimizer = Engine(step), sgd(1)
    logger = setup_logging(trainer, optimizer, log_every_iters=10, run_dir="run")
    if ending == "terminates":
        trainer.on(Events.ITERATION_COMPLETED(once=25))(lambda: trainer.terminate(skip_completed=True))
    elif ending == "closes in a handler":
        trainer.on(Events.COMPLETED)(lambda: logger.close())
    with suppress(ZeroDivisionError):
        trainer.run(range(40 if ending in ("terminates", "raises") else 25))
    logger.close()
    assert curve("run", "training/loss") == curve("run", "lr/group_0") == identity([10, 20, 25])
    assert read_run("run").status == ("failed" if ending == "raises" else "finished")


def test_a_resumed_run_keeps_the_grid():
    trainer = counting_trainer()
    trainer.load_state_dict({"iteration": 55, "epoch_length": 80, "max_epochs": 1})
    with setup_logging(trainer, log_every_iters=10, run_dir="run"):
        trainer.run(range(80))
    assert curve("run", "training/loss") == identity([60, 70, 80])


def test_a_mistake_in_the_helper_raises_before_any_run_exists():
    trainer = counting_trainer()
    for error, arguments in [
        (TypeError, {"optimizers": "sgd"}),
        (TypeError, {"evaluators": [1]}),
        (ValueError, {"log_every_iters": 0}),
        (ValueError, {"evaluator_axis": "time"}),
        (TypeError, {"trainer_metric_names": "loss"}),
    ]:
        with pytest.raises(error):
            setup_logging(trainer, **arguments)
    assert not Path("runs").exists()


def test_a_metric_attached_after_the_logger_is_logged_fresh():
    trainer = counting_trainer()
    with HubLogger(run_dir="run") as logger:
        logger.attach_output_handler(trainer, Events.EPOCH_COMPLETED, tag="t", metric_names="all")
        trainer.on(Events.EPOCH_COMPLETED)(lambda: trainer.state.metrics.update(m=10 * trainer.state.epoch))
        trainer.run([0], max_epochs=3)
    assert curve("run", "t/m") == [(1, 10), (2, 20), (3, 30)]


def test_output_handler_arguments():
    trainer = counting_trainer()
    evaluator = evaluator_of(trainer)
    trainer.state.alpha = torch.tensor([1.0, 2.0])
    with HubLogger(run_dir="run") as logger, pytest.warns(TrackhubWarning, match="'typo'") as caught:
        every_other = Events.ITERATION_COMPLETED(every=2)
        logger.attach_output_handler(trainer, every_other, "t", output_transform=float, state_attributes=["alpha"])
        logger.attach_opt_params_handler(trainer, Events.EPOCH_STARTED, sgd(1), "momentum", tag="o")
        step = global_step_from_engine(trainer)
        logger.attach_output_handler(evaluator, Events.COMPLETED, "v", ["accuracy", "typo"], global_step_transform=step)
        trainer.run(range(2), max_epochs=2)
    assert {key: curve("run", key) for key in read_run("run").scalars} == {
        "t/output": identity([2, 4]),
        "t/alpha/0": [(2, 1), (4, 1)],
        "t/alpha/1": [(2, 2), (4, 2)],
        "o/momentum/group_0": [(1, 0), (2, 0)],
        "v/accuracy": [(1, 0.25), (2, 0.5)],
    }
    assert len(caught) == 1


def test_any_callable_attaches_and_can_be_removed():
    trainer, calls = counting_trainer(), []
    with HubLogger() as logger:
        with logger.attach(trainer, lambda *given: calls.append(given), Events.STARTED | Events.COMPLETED, "extra"):
            trainer.run([0])
        trainer.run([0])
        with pytest.raises(RuntimeError, match="no_such_event"):
            logger.attach(trainer, print, "no_such_event")
        with pytest.raises(ValueError, match="must take"):
            logger.attach(trainer, lambda engine: None, Events.STARTED)
    assert calls == [(trainer, logger, event, "extra") for event in (Events.STARTED, Events.COMPLETED)]


def test_other_ranks_do_nothing(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    trainer = counting_trainer()
    with trackhub.setup_tb_logging("tb", trainer, log_every_iters=1) as logger:
        trainer.run([0])
        logger.log_artifact("only on rank 0")
        logger.writer.add_scalar("direct", 1, 1)
    assert (logger.run_dir, list(Path().iterdir())) == (None, [])


def test_the_environment_picks_backends_and_folder(monkeypatch):
    monkeypatch.setenv("TRACKHUB_BACKENDS", "tensorboard, ")
    monkeypatch.setenv("TRACKHUB_RUN_DIR", "chosen")
    HubLogger().close()
    assert list(Path("chosen/tensorboard").glob("events.*"))
    HubLogger().close()
    assert len(read_run("chosen").start_times) == 2


def run_model_handlers(model, *handlers):
    trainer = counting_trainer()
    with HubLogger(run_dir="run") as logger:
        for handler in handlers:
            logger.attach(trainer, handler, Events.ITERATION_COMPLETED)
        trainer.run([0])
    return read_run("run")


def two_layers():
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))


def test_model_handlers_with_bf16_a_frozen_layer_and_an_infinite_gradient():
    model = two_layers().bfloat16()
    model[0].requires_grad_(False)
    model(torch.ones(3, dtype=torch.bfloat16)).sum().backward()
    model[1].bias.grad[0] = math.inf
    run = run_model_handlers(
        model,
        trackhub.WeightsHistHandler(model),
        trackhub.GradsHistHandler(model, tag="t"),
        trackhub.WeightsScalarHandler(model, whitelist=["0.w"]),
        trackhub.GradsScalarHandler(model, reduction=torch.mean, whitelist=lambda name, _: "bias" in name),
    )
    assert {key: (sum(found.counts), found.non_finite) for key, (found,) in run.histograms.items()} == {
        "weights/0/weight": (12, 0),
        "weights/0/bias": (4, 0),
        "weights/1/weight": (8, 0),
        "weights/1/bias": (2, 0),
        "t/grads/1/weight": (8, 0),
        "t/grads/1/bias": (1, 1),
    }
    assert {key: series.values[0] for key, series in run.scalars.items()} == {
        "weights_norm/0/weight": pytest.approx(model[0].weight.float().norm().item()),
        "grads_mean/1/bias": math.inf,
    }


@pytest.mark.parametrize("name", ["WeightsScalar", "GradsScalar", "WeightsHist", "GradsHist"])
def test_model_handlers_read_the_device_once_and_not_while_training(name):
    model = move_model(two_layers())
    model(OnDevice(torch.ones(1, 3))).sum().backward()
    reads.clear()
    run = run_model_handlers(model, getattr(trackhub, f"{name}Handler")(model))
    assert (len(run.scalars) + len(run.histograms), len(reads), reads_on_this_thread()) == (4, 1, 0)


def test_model_handlers_check_their_arguments():
    with pytest.raises(TypeError, match="Module"):
        trackhub.WeightsHistHandler({})
    with pytest.raises(TypeError, match="one number"):
        trackhub.WeightsScalarHandler(two_layers(), reduction=torch.abs)
    with pytest.raises(ValueError, match=r"0\.weight"):
        trackhub.GradsHistHandler(two_layers(), whitelist=["typo"])
