import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from tests import stand_in
from trackhub import Model
from trackhub.engine import Engine
from trackhub.experiment.meter import Meter, size_of
from trackhub.experiment.model import COUNTS, LossCriterion, TopK

SCORES, LABELS = torch.tensor([[3.0, 2, 1], [1, 3, 2], [1, 2, 3], [3, 2, 1]]), torch.tensor([0, 2, 0, 0])


def test_each_mode_has_its_criterion_and_metric():
    model = Model(nn.Identity(), {"train": nn.CrossEntropyLoss()}, {"eval": TopK([1, 2, 5])})
    trained = model((SCORES, LABELS))
    assert list(trained) == ["output", "loss"]
    assert trained["loss"] == nn.functional.cross_entropy(SCORES, LABELS)
    evaluated = model.eval()((SCORES, LABELS))
    assert [evaluated.pop(f"accuracy_top{k}") for k in (1, 2, 5)] == [0.5, 0.75, 1.0]
    assert list(evaluated) == ["output", COUNTS]
    with pytest.raises(ValueError, match="did you mean 'eval'"):
        Model(nn.Identity(), {"val": nn.MSELoss()})


def test_dicts_as_bootstrap_has_them():
    def metric(cri_out, net_out, batch):
        return {"double": 2 * cri_out["loss"].reshape(1)}

    model = Model(nn.Identity(), nn.NLLLoss(), metric, input_key="data")
    out = model({"data": SCORES, "class_id": LABELS[:, None]})
    assert (out["loss"], out["double"], out["double"].ndim) == (-2.25, -4.5, 0)


def test_a_column_is_not_broadcast_against_a_row():
    assert LossCriterion(nn.MSELoss())(LABELS[:, None].float(), (None, LABELS))["loss"] == 0
    assert TopK()({}, torch.tensor([2.0, -1, 1]), (None, torch.tensor([1, 0, 0])))["accuracy_top1"] == 2 / 3
    assert TopK(ignore_index=2)({}, SCORES, (None, LABELS))["accuracy_top1"] == 2 / 3


def test_the_accuracy_leaves_out_padding_as_the_loss_does():
    assert TopK()({}, torch.eye(3), (None, torch.tensor([0, -100, 1])))["accuracy_top1"] == 0.5


def test_an_epochs_accuracy_is_over_the_targets_that_count():
    model = Model(nn.Identity(), metrics=TopK())
    engine = Engine(lambda engine, batch: model(batch))
    meter = Meter(engine)
    batches = [(torch.eye(3), torch.tensor(targets)) for targets in ([0, 1, 2], [1, -100, -100], [-100] * 3)]
    assert engine.run(batches).metrics["accuracy_top1"] == 0.75
    assert list(meter.latest) == ["accuracy_top1", "time/load", "time/process"]


def test_the_batch_moves_to_the_models_device_without_a_read():
    model = stand_in.move_model(Model(nn.Linear(3, 3), nn.CrossEntropyLoss(), TopK()))
    before = stand_in.reads_on_this_thread()
    with stand_in.MetaIsTheDevice():
        out = model([SCORES, LABELS])
    assert {value.device.type for value in tree_leaves(out)} == {"meta"}
    assert stand_in.reads_on_this_thread() == before


def test_the_size_of_a_batch():
    batches = [SCORES, (SCORES, LABELS), {"names": list("abcd"), "x": {"y": SCORES}}, {"text": list("abcd")}]
    assert list(map(size_of, batches)) == [4] * 4
