import itertools
import math
import os
import random
import warnings

import ignite.engine
import ignite.handlers
import pytest
import torch
from torch import nn

from trackhub import (
    Checkpoint,
    EarlyStopping,
    Engine,
    Events,
    TrackhubWarning,
    add_early_stopping_by_val_score,
    gen_save_best_models_by_val_score,
    save_best_model_by_val_score,
)


def output(engine):
    return engine.state.output


def stops_at(scores, engine_class=Engine, stopping_class=EarlyStopping, patience=2, **options):
    engine = engine_class(lambda engine, batch: batch)
    stopping = stopping_class(patience, output, engine, **options)
    engine.add_event_handler("ITERATION_COMPLETED", stopping)
    return engine.run(scores).iteration, stopping.state_dict()


def validated(name, values):
    """A trainer that evaluates after each epoch, and the evaluator, whose metric takes the given values."""
    trainer = Engine(lambda engine, batch: None)
    evaluator = Engine(lambda engine, batch: engine.state.metrics.update({name: values[trainer.state.epoch - 1]}))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
    return trainer, evaluator


def test_early_stopping_agrees_with_ignite_on_positive_scores():
    rng = random.Random(0)
    choices = itertools.product([0, 0.125], [False, True], ["abs", "rel"], ["min", "max"], range(10))
    for threshold, cumulative, threshold_mode, mode, _ in choices:
        options = {"threshold": threshold, "cumulative": cumulative, "threshold_mode": threshold_mode, "mode": mode}
        scores = list(itertools.accumulate((rng.randint(-3, 3) / 16 for _ in range(12)), initial=3.0))
        theirs = stops_at(scores, ignite.engine.Engine, ignite.handlers.EarlyStopping, 3, **options)
        assert stops_at(scores, patience=3, **options) == theirs


def test_nan_is_no_improvement_and_never_the_best():
    iteration, state = stops_at([math.nan, torch.tensor(0.5), math.nan, math.nan, 0.9])
    assert (iteration, state["best_score"]) == (4, 0.5)


def test_a_relative_threshold_raises_the_bar_for_negative_scores_too():
    assert stops_at([-1.0, -1.05, -0.99, -0.1], min_delta=0.1, min_delta_mode="rel")[0] == 3


def test_attach_keeps_patience_over_evaluations_and_a_resume_but_not_a_new_run():
    def attached():
        trainer, evaluator = validated("acc", [0.9, 0.8, 0.7, 0.6, 0.5])
        stopping = EarlyStopping(3, Checkpoint.get_default_score_fn("acc"), trainer)
        stopping.attach(evaluator)
        return trainer, stopping

    trainer, stopping = attached()
    trainer.run([0], max_epochs=2)
    resumed, restored = attached()
    resumed.load_state_dict(trainer.state_dict())
    restored.load_state_dict(stopping.state_dict())
    assert resumed.run([0], max_epochs=5).epoch == 4
    resumed.state.max_epochs = None
    assert resumed.run([0], max_epochs=5).epoch == 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sign", [{}, {"score_sign": -1}], ids=str)
def test_helpers_keep_the_lowest_losses_and_stop_when_they_stall(capsys, sign):
    trainer, evaluator = validated("Loss", [0.9, 0.3, 0.5, 0.4, 0.1])
    best = save_best_model_by_val_score("best", evaluator, nn.Linear(1, 1), "Loss", 2, trainer, **sign)
    add_early_stopping_by_val_score(2, evaluator, trainer, "Loss", **sign)
    assert trainer.run([0, 0], max_epochs=5).epoch == 4
    assert sorted(os.listdir("best")) == ["best_model_2_val_loss=-0.3000.pt", "best_model_4_val_loss=-0.4000.pt"]
    assert best.last_checkpoint.name == "best_model_2_val_loss=-0.3000.pt"
    assert "named like a loss" not in capsys.readouterr().err


def test_several_models_go_to_any_save_handler():
    trainer, evaluator = validated("acc", [0.5, 0.4])
    saved, models = {}, {"student": nn.Linear(1, 1), "teacher": nn.Linear(1, 1)}
    gen_save_best_models_by_val_score(
        lambda state, name: saved.update({name: list(state)}), evaluator, models, "acc", 1
    )
    trainer.run([0], max_epochs=2)
    assert saved == {"best_checkpoint_val_acc=0.5000.pt": ["student", "teacher"]}


@pytest.mark.parametrize(
    ("name", "like_a_loss"),
    [
        ("loss", True),
        ("val/NLL", True),
        ("top1_error", True),
        ("MeanSquaredError", True),
        ("cross_entropy", True),
        ("accuracy", False),
        ("neg_loss", False),
        ("power", False),
    ],
)
def test_the_name_gives_the_direction_and_maximising_a_loss_warns(name, like_a_loss):
    trainer, evaluator = validated(name, [1, 2, 3])
    best = Checkpoint({"model": nn.Linear(1, 1)}, "scored", score_name=name)
    evaluator.add_event_handler(Events.COMPLETED, best)
    EarlyStopping(1, Checkpoint.get_default_score_fn(name), trainer).attach(evaluator)
    outcome = trainer.run([0], max_epochs=3).epoch, best.state_dict()["_saved"][0][0]
    assert outcome == ((2, -1) if like_a_loss else (3, 3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        save_best_model_by_val_score("best", evaluator, nn.Linear(1, 1), name, score_sign=1)
        add_early_stopping_by_val_score(1, evaluator, trainer, name, score_sign=1)
        EarlyStopping(1, Checkpoint.get_default_score_fn(name), trainer, mode="min")
    assert ["score_sign=-1" in str(warning.message) for warning in caught] == [True, True] * like_a_loss


def test_a_score_function_that_returns_the_loss_warns_once():
    trainer, evaluator = validated("loss", [0.5, 0.4])
    EarlyStopping(5, lambda engine: engine.state.metrics["loss"], trainer).attach(evaluator)
    EarlyStopping(5, lambda engine: -engine.state.metrics["loss"], trainer).attach(evaluator)
    with pytest.warns(TrackhubWarning, match="named like a loss") as caught:
        trainer.run([0], max_epochs=2)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("patience", 0, ValueError),
        ("score_function", "acc", TypeError),
        ("trainer", None, TypeError),
        ("threshold", -1, ValueError),
        ("threshold_mode", "share", ValueError),
        ("mode", "up", ValueError),
    ],
)
def test_misuse_names_the_argument(name, value, error):
    with pytest.raises(error, match=name):
        EarlyStopping(**{"patience": 1, "score_function": output, "trainer": Engine(print), name: value})
