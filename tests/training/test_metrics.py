import ignite.engine
import ignite.metrics
import pytest
import torch
import torchmetrics
from sklearn import metrics as sk
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import trackhub
from tests.stand_in import OnDevice, reads_on_this_thread
from tests.training.toys import collect, echo, on_device, through_a_file
from trackhub import Accuracy, Average, Events, Loss, Metric, RunningAverage, TopKCategoricalAccuracy

RANDOM = torch.Generator().manual_seed(0)
SCORES, LABELS = torch.randn(50, 6, generator=RANDOM), torch.randint(6, (50,), generator=RANDOM)
BITS = torch.randint(2, (2, 50, 3), generator=RANDOM)


def split(y_pred, y):
    return list(zip(y_pred.split(16), y.split(16), strict=True))  # The last batch is short.


def value_of(metric, data, **run):
    engine = echo()
    metric.attach(engine, "value")
    return engine.run(data, **run).metrics["value"]


CASES = {
    "multiclass": (Accuracy, SCORES, LABELS, sk.accuracy_score(LABELS, SCORES.argmax(1))),
    "binary": (Accuracy, BITS[0, :, :1], BITS[1, :, 0], sk.accuracy_score(BITS[1, :, 0], BITS[0, :, 0])),
    "multilabel": (lambda: Accuracy(is_multilabel=True), *BITS, sk.accuracy_score(BITS[1], BITS[0])),
    "top 3": (lambda: TopKCategoricalAccuracy(3), SCORES, LABELS, sk.top_k_accuracy_score(LABELS, SCORES, k=3)),
    "loss": (lambda: Loss(cross_entropy), SCORES, LABELS, sk.log_loss(LABELS, SCORES.double().softmax(1))),
    "ignoring": (
        lambda: Accuracy(ignore_index=2),
        SCORES,
        LABELS,
        sk.accuracy_score(LABELS, SCORES.argmax(1), sample_weight=LABELS != 2),
    ),
    "top 2 of padded sequences": (
        lambda: TopKCategoricalAccuracy(2, ignore_index=-100),
        SCORES.reshape(25, 2, 6).transpose(1, 2),
        LABELS.where(LABELS != 2, -100).reshape(25, 2),
        sk.top_k_accuracy_score(LABELS, SCORES, k=2, sample_weight=LABELS != 2),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_values_match_scikit_learn(case):
    make, y_pred, y, expected = CASES[case]
    value = value_of(make(), split(y_pred, y), max_epochs=2)
    assert isinstance(value, float)
    assert value == pytest.approx(expected)


@pytest.mark.parametrize("case", CASES)
def test_sums_stay_on_the_device_until_the_epoch_ends(case):
    make, y_pred, y, expected = CASES[case]
    engine, before = echo(), reads_on_this_thread()
    make().attach(engine, "epoch")
    make().attach(engine, "batch", "batch_wise")
    RunningAverage(make()).attach(engine, "running")
    reads = collect(engine, Events.ITERATION_COMPLETED, lambda _: reads_on_this_thread())
    data = split(y_pred, y)
    metrics = engine.run(on_device(data)).metrics
    assert set(reads) == {before}
    assert metrics["epoch"] == pytest.approx(expected)
    assert metrics["batch"].item() == pytest.approx(value_of(make(), data[-1:]))
    assert metrics["running"].item() == pytest.approx(value_of(RunningAverage(make()), data))


def test_average_of_numbers_vectors_and_batches():
    assert value_of(Average(), [1, 2.5, torch.tensor(2.5)]) == 2
    assert value_of(Average(), SCORES.split(16)).tolist() == pytest.approx(SCORES.double().mean(0).tolist())
    assert value_of(Average(), [torch.tensor(1.5, dtype=torch.bfloat16)] * 1000) == 1.5


def test_outputs_as_mappings_and_lists():
    assert value_of(Accuracy(), [{"y_pred": SCORES, "y": LABELS}]) == pytest.approx(CASES["multiclass"][3])
    assert value_of(Accuracy(), [(list(SCORES), LABELS.tolist())]) == pytest.approx(CASES["multiclass"][3])
    output = {"y_pred": torch.ones(2), "y": torch.zeros(2)}
    assert value_of(Loss(mse_loss), [output]) == 1
    assert value_of(Loss(mse_loss), [output | {"criterion_kwargs": {"reduction": "sum"}}]) == 2


@pytest.mark.parametrize(
    ("metric", "data", "error", "message"),
    [
        (Accuracy(), [(SCORES, LABELS[:3])], ValueError, r"\(50, 6\) and \(3,\)"),
        (Accuracy(), [(SCORES[:, 0], BITS[0, :, 0])], ValueError, "threshold"),
        (Accuracy(), on_device([(SCORES[:, 0], BITS[0, :, 0])]), ValueError, "threshold"),
        (Accuracy(), [(SCORES, LABELS), (SCORES[:, :4], LABELS)], ValueError, "6 columns"),
        (Accuracy(), [(SCORES, LABELS), BITS[:, :, 0]], RuntimeError, "6 columns"),
        (Accuracy(is_multilabel=True), [(SCORES, LABELS)], ValueError, "multilabel"),
        (Accuracy(), [{"scores": SCORES}], ValueError, "y_pred"),
        (Accuracy(ignore_index=0), [(SCORES, LABELS * 0)], RuntimeError, "no example"),
        (TopKCategoricalAccuracy(7), [(SCORES, LABELS)], RuntimeError, "only 6 classes"),
        (Loss(nn.CrossEntropyLoss(reduction="none")), [(SCORES, LABELS)], ValueError, "mean"),
        (Average(), ["text"], TypeError, "str"),
        (RunningAverage(output_transform=lambda output: output), [{"a": 1}], TypeError, "dict"),
    ],
)
def test_bad_input_is_named(metric, data, error, message):
    with pytest.raises(error, match=message):
        value_of(metric, data)


@pytest.mark.parametrize("usage", ["running_batch_wise", "single_epoch_running_batch_wise", "running_epoch_wise"])
@pytest.mark.parametrize("of_a_metric", [False, True])
def test_running_average_follows_ignites(usage, of_a_metric):
    def curve(engine, metrics):
        options = {"src": metrics.Accuracy()} if of_a_metric else {"output_transform": lambda pair: pair[0].mean()}
        metrics.RunningAverage(alpha=0.7, **options).attach(engine, "value", usage)
        seen = []
        engine.add_event_handler(
            ignite.engine.Events.EPOCH_COMPLETED, lambda: seen.append(engine.state.metrics["value"])
        )
        engine.run(split(SCORES, LABELS), max_epochs=3, epoch_length=3)
        return seen

    assert curve(echo(), trackhub) == pytest.approx(curve(ignite.engine.Engine(lambda _, x: x), ignite.metrics))


@pytest.mark.parametrize("place", [float, OnDevice])
def test_running_average_can_pass_over_nan(place):
    data = [place(value) for value in torch.tensor([torch.inf, 4, torch.nan, 2])]
    assert float(value_of(RunningAverage(alpha=0.5, output_transform=lambda x: x, skip_nonfinite=True), data)) == 3
    assert not torch.tensor(float(value_of(RunningAverage(output_transform=lambda x: x), data))).isfinite()


@pytest.mark.parametrize("place", [list, on_device])
@pytest.mark.parametrize("make", [lambda: RunningAverage(Accuracy(), alpha=0.5), Accuracy], ids=["running", "sum"])
def test_a_checkpointed_metric_goes_on_where_it_was(make, place):
    data, first, metric = place(split(SCORES, LABELS)), echo(), make()
    metric.attach(first, "value")
    first.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: first.terminate())
    first.run(data)
    second, restored = echo(), make()
    restored.attach(second, "value")
    second.load_state_dict(first.state_dict())
    restored.load_state_dict(through_a_file(metric.state_dict()))
    assert float(second.run(data).metrics["value"]) == pytest.approx(float(value_of(make(), data)))


def test_running_average_loads_ignites_state():
    theirs, ours = ignite.metrics.RunningAverage(output_transform=float), RunningAverage(output_transform=float)
    theirs.update(torch.tensor(3.0))
    ours.load_state_dict(theirs.state_dict())
    assert ours.compute() == 3


def test_torchmetrics_attach_as_they_are():
    f1 = torchmetrics.F1Score("multiclass", num_classes=6, average="macro")
    several = torchmetrics.MetricCollection({"matrix": torchmetrics.ConfusionMatrix("multiclass", num_classes=6)})
    largest = Metric.from_torchmetrics(torchmetrics.MaxMetric(), lambda pair: pair[0])
    evaluator = trackhub.create_supervised_evaluator(nn.Identity(), {"f1": f1, "all": several, "largest": largest})
    metrics = evaluator.run(split(SCORES, LABELS), max_epochs=2).metrics
    assert metrics["f1"] == pytest.approx(sk.f1_score(LABELS, SCORES.argmax(1), average="macro"))
    assert metrics["matrix"].tolist() == sk.confusion_matrix(LABELS, SCORES.argmax(1)).tolist()
    assert metrics["largest"] == SCORES.max()
    assert value_of(RunningAverage(torchmetrics.SumMetric(), alpha=0.5), [2.0, 4.0]) == 3
    with pytest.raises(TypeError, match="function"):
        trackhub.create_supervised_evaluator(nn.Identity(), {"loss": mse_loss})


def test_a_metric_of_the_users_own():
    class Extremes(Metric):
        def reset(self):
            self.seen = []

        def update(self, output):
            self.seen.append(output)

        def compute(self):
            return {"low": min(self.seen), "high": max(self.seen)}

    engine, metric = echo(), Extremes(metrics_result_mode="flatten")
    metric.attach(engine, "extremes")
    assert engine.run([3, 1, 2]).metrics == {"low": 1, "high": 3}
    assert metric.is_attached(engine)
    metric.detach(engine)
    assert not metric.is_attached(engine)
    assert engine.run([9]).metrics["high"] == 3
    with pytest.raises(ValueError, match="epoch_wise"):
        metric.attach(engine, "extremes", "weekly")


@pytest.mark.parametrize("order", [["accuracy", "macro"], ["macro", "accuracy"]])
def test_a_key_of_one_metric_never_replaces_another_metric(order):
    import torchmetrics

    import trackhub

    macro = torchmetrics.Accuracy("multiclass", num_classes=2, average="macro")
    metrics = {"accuracy": trackhub.Accuracy(), "macro": torchmetrics.MetricCollection({"accuracy": macro})}
    evaluator = trackhub.create_supervised_evaluator(torch.nn.Identity(), {name: metrics[name] for name in order})
    with pytest.warns(trackhub.TrackhubWarning, match="both give 'accuracy'"):
        found = evaluator.run([(torch.tensor([[1.0, 0.0]] * 10), torch.tensor([0] * 9 + [1]))]).metrics
    assert (found["accuracy"], found["macro/accuracy"]) == (0.9, 0.5)


@pytest.mark.parametrize("make", [trackhub.Accuracy, lambda **options: trackhub.TopKCategoricalAccuracy(1, **options)])
def test_targets_of_minus_100_are_left_out_and_others_that_are_no_class_refused(make):
    metric = make(ignore_index=255)
    metric.update((torch.eye(4), torch.tensor([0, 0, -100, 255])))
    assert metric.compute() == 0.5
    for target in (-1, 4, 0.5):
        with pytest.raises(ValueError, match="classes from 0 to 3"):
            make().update((torch.eye(4), torch.tensor([0, 1, 2, target])))
    metric.update((OnDevice(torch.eye(4)), OnDevice(torch.tensor([0, 1, 2, 7]))))
    with pytest.raises(ValueError, match="classes from 0 to 3"):
        metric.compute()


@pytest.mark.parametrize("supervised", [True, False])
@pytest.mark.parametrize("batch_size", [1, 2, 3, 9])
@pytest.mark.parametrize(("examples", "ranks"), [(7, 3), (6, 2), (5, 4), (2, 3)])
def test_each_example_counts_once_whatever_a_distributed_sampler_repeats(examples, ranks, batch_size, supervised):
    class Seen(trackhub.Metric):
        def reset(self): ...
        def compute(self): ...
        def update(self, output):
            seen.extend(output[1].tolist())

    seen, data = [], torch.utils.data.TensorDataset(torch.ones(examples, 2), torch.arange(examples))
    as_loss = {"output_transform": lambda x, y, y_pred: (y_pred.sum(), y.repeat_interleave(2))}  # No row for each.
    evaluator = trackhub.create_supervised_evaluator(torch.nn.Identity(), **as_loss) if supervised else echo()
    Seen().attach(evaluator, "seen")
    for rank in range(ranks):
        sampler = torch.utils.data.DistributedSampler(data, ranks, rank)
        evaluator.run(torch.utils.data.DataLoader(data, batch_size, sampler=sampler))
    assert sorted(seen) == sorted([*range(examples)] * (1 + supervised))
