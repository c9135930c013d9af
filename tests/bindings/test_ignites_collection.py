"""Each of ignite's metrics and handlers gives the same result on our engine as on its own."""

import logging
import math
from pathlib import Path

import ignite.engine
import pytest
import torch
from ignite import handlers, metrics
from ignite.contrib.engines import common
from ignite.engine import Events
from ignite.metrics import regression
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trackhub

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
RANDOM = torch.Generator().manual_seed(0)
CLASSES = [(torch.randn(8, 3, generator=RANDOM), torch.randint(3, (8,), generator=RANDOM)) for _ in range(4)]
NUMBERS = [(torch.rand(8, generator=RANDOM), torch.rand(8, generator=RANDOM)) for _ in range(4)]
BINARY = [(score, (truth > 0.5).long()) for score, truth in NUMBERS]
IMAGES = [tuple(torch.rand(2, 1, 1, 16, 16, generator=RANDOM))]
METRICS = {
    "accuracy": (CLASSES, metrics.Accuracy),
    "top 2": (CLASSES, lambda: metrics.TopKCategoricalAccuracy(2)),
    "loss": (CLASSES, lambda: metrics.Loss(torch.nn.functional.cross_entropy)),
    "arithmetic": (CLASSES, lambda: (metrics.Precision(average=False) * metrics.Recall(average=False)).mean()),
    "f beta": (CLASSES, lambda: metrics.Fbeta(1)),
    "confusion": (CLASSES, lambda: metrics.ConfusionMatrix(3)),
    "iou": (CLASSES, lambda: metrics.mIoU(metrics.ConfusionMatrix(3))),
    "report": (CLASSES, metrics.ClassificationReport),
    "group": (CLASSES, lambda: metrics.MetricGroup({"a": metrics.Accuracy(), "e": metrics.Entropy()})),
    "running": (CLASSES, lambda: metrics.RunningAverage(metrics.Accuracy())),
    "roc": (BINARY, metrics.ROC_AUC),
    "mse": (NUMBERS, metrics.MeanSquaredError),
    "r2": (NUMBERS, regression.R2Score),
    "median": (NUMBERS, regression.MedianAbsoluteError),
    "ssim": (IMAGES, lambda: metrics.SSIM(1.0)),
}
SCHEDULERS = {
    "linear": lambda optimizer: handlers.LinearCyclicalScheduler(optimizer, "lr", 1, 0, 6),
    "cosine": lambda optimizer: handlers.CosineAnnealingScheduler(optimizer, "lr", 1, 0, 6, save_history=True),
    "piecewise": lambda optimizer: handlers.PiecewiseLinear(optimizer, "lr", [(2, 1.0), (8, 0.1)]),
    "torch": lambda optimizer: handlers.LRScheduler(torch.optim.lr_scheduler.StepLR(optimizer, 3)),
    "warm-up": lambda optimizer: handlers.create_lr_scheduler_with_warmup(SCHEDULERS["cosine"](optimizer), 0.0, 3),
    "group": lambda optimizer: handlers.ParamGroupScheduler([SCHEDULERS["linear"](optimizer)]),
}


def echo(engine, batch):
    return batch


def on_both(program, step=echo):
    """The program's result, which must be the same on both engines."""
    results = []
    for index, kind in enumerate([trackhub.Engine, ignite.engine.Engine]):
        with torch.random.fork_rng(), pytest.MonkeyPatch.context() as patch:
            torch.manual_seed(0)
            Path(str(index)).mkdir()
            patch.chdir(str(index))
            results.append(program(kind(step)))
    assert repr(results[0]) == repr(results[1])
    return results[0]


def sgd():
    return torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.5)


@pytest.mark.parametrize("name", METRICS)
def test_metrics(name):
    def program(engine):
        data, make = METRICS[name]
        make().attach(engine, "result")
        return engine.run(data, 2).metrics

    assert on_both(program)


@pytest.mark.parametrize("usage", ["batch_wise", "running_epoch_wise", metrics.BatchFiltered(every=3)])
def test_usages_and_detaching(usage):
    def program(engine):
        seen, metric = [], metrics.Average()
        metric.attach(engine, "mean", usage)
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: seen.append(dict(engine.state.metrics)))
        engine.run([1.0, 2.0, 4.0, 8.0], 2)
        metric.detach(engine, usage)
        return seen, metric.is_attached(engine, usage)

    seen, attached = on_both(program)
    assert "mean" in seen[-1]
    assert not attached


@pytest.mark.parametrize("name", SCHEDULERS)
def test_parameter_schedulers(name):
    def program(engine):
        optimizer, rates = sgd(), []
        engine.add_event_handler(Events.ITERATION_STARTED, SCHEDULERS[name](optimizer))
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: rates.append(optimizer.param_groups[0]["lr"]))
        return rates, getattr(engine.run(range(5), 2), "param_history", None)

    assert len(set(on_both(program)[0])) > 2


def test_state_and_plateau_schedulers():
    def program(engine):
        handlers.ExpStateScheduler(1.0, 0.5, "heat", create_new=True).attach(engine, Events.EPOCH_COMPLETED)
        metrics.Average().attach(engine, "mean")
        plateau = handlers.ReduceLROnPlateauScheduler(optimizer := sgd(), "mean", patience=0, factor=0.5)
        engine.add_event_handler(Events.EPOCH_COMPLETED, plateau)
        return engine.run([1.0], 3).heat, optimizer.param_groups[0]["lr"]

    assert on_both(program) == (0.125, 0.125)


def test_early_stopping():
    def program(engine):
        engine.add_event_handler(Events.EPOCH_COMPLETED, handlers.EarlyStopping(2, lambda _: 1.0, engine))
        return engine.run([1], 9).epoch

    assert on_both(program) == 3
    assert not isinstance(trackhub.Engine(echo), ignite.engine.Engine)


def test_the_nan_stop_the_output_store_and_the_timers():
    def program(engine):
        engine.add_event_handler(Events.ITERATION_COMPLETED, handlers.TerminateOnNan())
        engine.add_event_handler(Events.ITERATION_COMPLETED, handlers.TimeLimit(3600))
        (store := handlers.EpochOutputStore()).attach(engine)
        timer = handlers.Timer().attach(engine, step=Events.ITERATION_COMPLETED)
        metrics.Frequency(lambda _: 1).attach(engine, "rate", Events.ITERATION_COMPLETED(every=2))
        state = engine.run([1.0, 2.0, math.nan, 4.0])
        return state.iteration, len(store.data), timer.step_count, list(state.metrics)

    assert on_both(program) == (3, 3, 3, ["rate"])


def test_checkpoints_and_going_on_from_one():
    def program(engine):
        saver = handlers.Checkpoint(
            {"trainer": engine}, ".", global_step_transform=handlers.global_step_from_engine(engine)
        )
        engine.add_event_handler(Events.EPOCH_COMPLETED(once=2), saver)
        engine.run(range(3), 3)
        handlers.Checkpoint.load_objects({"trainer": (again := type(engine)(echo))}, "trainer_2.pt")
        return again.state.iteration, again.run(range(3)).iteration

    assert on_both(program) == (6, 9)


def test_the_moving_average_of_weights():
    def program(engine):
        model = torch.nn.Linear(1, 1)
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: model.bias.data.add_(1))
        (average := handlers.EMAHandler(model, momentum=0.5)).attach(engine)
        engine.run(range(2))
        return (model.bias - average.ema_model.bias).item()

    assert on_both(program) == pytest.approx(0.75)


def test_the_learning_rate_finder():
    def program(engine):
        finder = handlers.FastaiLRFinder()
        with finder.attach(engine, {"optimizer": sgd()}, num_iter=6, start_lr=0.001) as trial:
            trial.run([4.0, 3.0, 2.0, 1.0])
        return finder.get_results()["lr"], engine.run(range(2)).iteration

    with pytest.warns(UserWarning):
        rates, iterations = on_both(program)
    assert len(rates) >= 6
    assert iterations == 2


def test_bars_printers_and_the_common_handlers(capsys, caplog):
    def program(engine):
        optimizer = sgd()
        common.setup_common_training_handlers(
            engine, to_save={"optimizer": optimizer}, save_every_iters=4, output_path="out", output_names=["loss"]
        )
        handlers.ProgressBar(persist=True, desc="mine").attach(engine, ["loss"])
        handlers.FBResearchLogger(logging.getLogger("printer")).attach(engine, "train", every=2, optimizer=optimizer)
        return engine.run([1.0, 3.0], 2).metrics, [path.name for path in Path("out").iterdir()]

    with caplog.at_level(logging.INFO, "printer"):
        assert on_both(program)[1] == ["training_optimizer_4.pt"]
    assert "mine [2/2]" in capsys.readouterr().err
    assert caplog.text.count("Epoch [2/2]") >= 2


def test_its_own_loggers():
    def program(engine):
        evaluator = type(engine)(echo)
        metrics.Average().attach(evaluator, "mean")
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([1.0, 3.0]))
        with common.setup_tb_logging("tb", engine, sgd(), evaluator, 2):
            engine.run(range(2), 2)
        stored = EventAccumulator("tb").Reload()
        return {tag: [(point.step, point.value) for point in stored.Scalars(tag)] for tag in stored.Tags()["scalars"]}

    assert on_both(program) == {"lr/group_0": [(2, 0.5), (4, 0.5)], "validation/mean": [(1, 2), (2, 2)]}


@pytest.mark.parametrize("kind", [handlers.BasicTimeProfiler, handlers.HandlersTimeProfiler])
def test_its_profilers_which_rewrite_its_engines_private_lists_refuse_ours(kind):
    with pytest.raises(TypeError):
        kind().attach(trackhub.Engine(echo))
