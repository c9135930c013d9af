import io
import re

import pytest
import torch
import tqdm.std

from tests.stand_in import OnDevice, reads_on_this_thread
from tests.training.toys import echo
from trackhub import Engine, Events, ProgressBar, TrackhubWarning


def frames(engine, run, bar=None, **attach):
    """Everything that a bar draws."""
    screen = io.StringIO()
    ProgressBar(**{"file": screen, "mininterval": 0, "persist": True, **(bar or {})}).attach(engine, **attach)
    engine.run(**run)
    return [frame.strip() for frame in re.split(r"[\r\n]", screen.getvalue()) if frame.strip()]


@pytest.fixture
def tenth_of_a_second_steps(monkeypatch):
    """An engine whose steps move a made-up clock."""
    clock = [0.0]
    monkeypatch.setattr(tqdm.std, "time", lambda: clock[0])
    monkeypatch.setattr("trackhub.training.handlers.progress.monotonic", lambda: clock[0])
    return Engine(lambda engine, batch: clock.append(clock.pop() + 0.1))


def test_a_bar_for_each_epoch_with_its_values():
    engine = echo()
    engine.state.metrics = {"accuracy": 0.5, "by": {"class": torch.tensor([1.0, 2.0])}, "matrix": torch.eye(9)}
    engine.state.phase = "warm"
    values = {"metric_names": "all", "output_transform": lambda x: x, "state_attributes": ["phase"]}
    drawn = frames(engine, {"data": [7, 8, 9], "max_epochs": 2}, **values)
    assert drawn[0].startswith("Epoch [1/2]: [0/3]")
    assert drawn[-1].startswith("Epoch [2/2]: [3/3] 100%")
    assert "accuracy=0.5, by_class_0=1, by_class_1=2, output=9, phase=warm [" in drawn[-1]


def test_a_resumed_bar_counts_only_the_new_steps(tenth_of_a_second_steps):
    tenth_of_a_second_steps.load_state_dict({"iteration": 900, "epoch_length": 1000, "max_epochs": 1})
    drawn = frames(tenth_of_a_second_steps, {"data": range(1000)})
    assert "[900/1000]" in drawn[0]
    assert "[901/1000]" in drawn[1]
    assert drawn[1].endswith("<00:09, 10.00it/s]")


def test_it_redraws_by_the_clock(tenth_of_a_second_steps):
    drawn = frames(tenth_of_a_second_steps, {"data": range(100)}, {"mininterval": 1})
    assert 10 <= len(drawn) <= 13
    assert "[100/100]" in drawn[-1]


@pytest.mark.parametrize(
    ("run", "attach", "last"),
    [
        ({"max_epochs": 3}, {"closing_event_name": Events.COMPLETED}, "Iteration: [12/12]"),
        ({"max_iters": 6}, {}, "Epoch [2/2]: [2/4]"),
        ({}, {"event_name": Events.ITERATION_COMPLETED(every=3)}, "Iteration: [4/4]"),
        (
            {"max_epochs": 3},
            {"event_name": Events.EPOCH_STARTED, "closing_event_name": Events.COMPLETED},
            "Epoch: [3/3]",
        ),
    ],
)
def test_it_ends_where_the_run_did(run, attach, last):
    assert frames(echo(), {"data": range(4), **run}, **attach)[-1].startswith(last)


def test_data_of_unknown_length():
    assert "[5/?]" in frames(echo(), {"data": iter(range(5))})[-1]


def test_device_values_are_read_on_another_thread():
    before = reads_on_this_thread()
    drawn = frames(echo(), {"data": [OnDevice(x) for x in torch.arange(20.0)]}, output_transform=lambda x: x)
    assert reads_on_this_thread() == before
    assert "output=19" in drawn[-1]


def test_other_ranks_draw_nothing(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    assert frames(echo(), {"data": range(3)}) == []


def test_an_error_closes_the_bar_and_still_reaches_the_user():
    engine, bar = Engine(lambda engine, batch: 1 / batch), ProgressBar(file=io.StringIO())
    bar.attach(engine)
    with pytest.raises(ZeroDivisionError):
        engine.run([1, 0])
    assert bar.pbar is None


def test_a_missing_metric_warns_once():
    with pytest.warns(TrackhubWarning, match="'los'") as caught:
        frames(echo(), {"data": range(3)}, metric_names=["los"])
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"metric_names": "loss"}, TypeError),
        ({"output_transform": 1}, TypeError),
        ({"event_name": "unknown"}, ValueError),
        ({"event_name": Events.COMPLETED}, ValueError),
        ({"closing_event_name": Events.EPOCH_COMPLETED(every=2)}, ValueError),
    ],
)
def test_misuse(options, error):
    with pytest.raises(error):
        ProgressBar().attach(echo(), **options)
