"""What a resume supersedes, and what it must leave."""

import random
import threading
import warnings

import numpy as np
import pytest

from tests.helpers import curve, identity, log_steps
from trackhub import Engine, Events, HubLogger, TrackhubWarning, global_step_from_engine, read_run, setup_logging
from trackhub.capture.media import images

pytestmark = pytest.mark.filterwarnings("error::trackhub.TrackhubWarning")


@pytest.fixture
def warned():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TrackhubWarning)
        yield lambda: [str(item.message) for item in caught if item.category is TrackhubWarning]


def plain_loop(logger, steps, value):
    """Logs on three axes: steps, epochs of 10 steps, and tokens."""
    for step in steps:
        logger.log_metrics({"loss": value}, step)
        logger.log_metrics({"by tokens": value}, step * 512)
        if step % 10 == 0:
            logger.log_metrics({"accuracy": value}, step // 10)
            logger.log_text("sample", str(value), step // 10)


@pytest.mark.parametrize("key", [None, "loss"])
def test_a_plain_loop_rewinds_every_axis(key, warned):
    with HubLogger(run_dir="run") as logger:
        plain_loop(logger, range(1, 51), 1)
        logger.log_summary({"final": 1})
    with HubLogger(run_dir="run") as logger:
        logger.rewind(20, key=key)
        plain_loop(logger, range(21, 26), 2)
    run = read_run("run")
    assert curve(run, "loss") == list(enumerate([1] * 20 + [2] * 5, 1))
    assert curve(run, "by tokens") == [(step * 512, value) for step, value in curve(run, "loss")]
    assert curve(run, "accuracy") == [(1, 1), (2, 1)]
    assert ([text.step for text in run.texts["sample"]], run.summary, warned()) == ([1, 2], {}, [])
    everything = read_run("run", superseded=True)
    assert everything.scalars["loss"].steps.tolist() == [*range(1, 51), *range(21, 26)]
    assert (len(everything.texts["sample"]), everything.summary) == (5, {"final": 1})


def test_a_rewind_to_a_step_that_was_never_logged_leaves_a_faster_axis_alone():
    with HubLogger(run_dir="run") as logger:
        plain_loop(logger, range(1, 991), 1)
    with HubLogger(run_dir="run") as logger:
        logger.rewind(1000)
    assert [len(series) for series in read_run("run").scalars.values()] == [990, 990, 99]


def test_a_rewind_within_an_attempt_and_the_next_step():
    with HubLogger(run_dir="run") as logger:
        for value in range(10):
            logger.log_metrics({"loss": value})
        logger.rewind(3)
        logger.log_metrics({"loss": -1})
    with HubLogger(run_dir="run") as logger:
        logger.log_metrics({"loss": -2}, time=1234.5)
    assert curve("run", "loss") == [*identity(range(4)), (4, -1), (5, -2)]
    assert read_run("run").scalars["loss"].times[-1] == 1234.5


def test_an_image_that_was_slow_to_encode_keeps_its_place(monkeypatch):
    go_on, encode = threading.Event(), images.encode_png
    monkeypatch.setattr(images, "encode_png", lambda *given, **more: go_on.wait() and encode(*given, **more))
    with HubLogger(run_dir="run") as logger:
        for step in range(1, 7):
            log_steps(logger, [step])
            logger.log_image("picture", np.zeros((2, 2)), step)
        logger._session.recorder.flush(30)
        go_on.set()
    with HubLogger(run_dir="run") as logger:
        logger.rewind(4)
    assert [image.step for image in read_run("run").images["picture"]] == [1, 2, 3, 4]


def test_a_guess_that_hides_points_warns_once_and_append_hides_none(warned):
    for run_dir, if_exists in [("guessed", None), ("appended", "append")]:
        for steps in ([1000, 3000, 4000], [2000, 4000]):
            with HubLogger(run_dir=run_dir, if_exists=if_exists) as logger:
                for step in steps:
                    logger.log_metrics({"a": len(steps), "b": 0}, step)
    assert curve("guessed", "a") == [(1000, 3), (2000, 2), (4000, 2)]
    assert curve("appended", "a") == [(1000, 3), (2000, 2), (3000, 3), (4000, 3), (4000, 2)]
    (message,) = warned()
    assert "rewind" in message and "if_exists='append'" in message


def train(value, epochs, resume_at=0, *, helper=True, baseline=False, fail_at=None, **options):
    """Epochs of 10 iterations, with the validation on the axis of epochs."""

    def step(engine, batch):
        if engine.state.iteration == fail_at:
            raise KeyboardInterrupt
        return value

    trainer, evaluator = Engine(step), Engine(lambda engine, batch: None)
    evaluator.on(Events.COMPLETED)(lambda: evaluator.state.metrics.update(accuracy=value))
    trainer.on(Events.EPOCH_COMPLETED)(lambda: evaluator.run([0]))
    if helper:
        logger = setup_logging(trainer, None, evaluator, 7, evaluator_axis="epoch", run_dir="run", **options)
    else:
        logger = HubLogger(run_dir="run")
        steps = global_step_from_engine(trainer)
        logger.attach_output_handler(evaluator, Events.COMPLETED, "validation", "all", global_step_transform=steps)
    with logger:
        if baseline:
            evaluator.run([0])
        if resume_at:
            trainer.load_state_dict({"iteration": resume_at, "epoch_length": 10, "max_epochs": epochs})
        trainer.run(range(10), max_epochs=epochs)


@pytest.mark.parametrize("helper", [True, False])
def test_an_engine_says_where_it_resumed(helper, warned):
    train(9, 6, helper=helper)
    train(2, 3, resume_at=25, helper=helper)
    assert (curve("run", "validation/accuracy"), warned()) == ([(1, 9), (2, 9), (3, 2)], [])
    if helper:
        assert curve("run", "training/loss") == [(7, 9), (14, 9), (21, 9), (28, 2), (30, 2)]


def test_a_baseline_before_a_resume_erases_nothing(warned):
    for value, epochs, resume_at in [(1, 3, 0), (2, 4, 30), (3, 5, 20)]:
        train(value, epochs, resume_at, baseline=True)
    assert (curve("run", "validation/accuracy"), warned()) == ([(0, 1), (1, 1), (2, 1), (3, 3), (4, 3), (5, 3)], [])


def test_a_baseline_of_another_checkpoint_does_not_pass_for_progress():
    trainer = Engine(lambda engine, batch: 1)
    with setup_logging(trainer, log_every_iters=10, run_dir="run") as logger:
        trainer.state.iteration = 5000
        logger.log_metrics({"pretrained": 1}, 5000)
        trainer.state.iteration = 0
        trainer.run(range(10), max_epochs=4)
    train(2, 3, resume_at=20)
    assert curve("run", "training/loss") == [(10, 1), (20, 1), (21, 2), (28, 2), (30, 2)]
    assert curve("run", "pretrained") == [(5000, 1)]


def test_a_job_that_died_before_its_first_checkpoint_starts_over(warned):
    with pytest.raises(KeyboardInterrupt):
        train(9, 5, fail_at=35)
    with pytest.raises(KeyboardInterrupt):
        train(1, 5, fail_at=9)
    run = read_run("run")
    assert ("validation/accuracy" in run.scalars, curve(run, "training/loss")) == (False, [(7, 1), (8, 1)])
    assert ["starts from 0" in message for message in warned()] == [True]


def test_a_run_from_before_trainers_were_followed_is_rewound_by_its_steps():
    with HubLogger(run_dir="run") as logger:
        for step in range(1, 61):
            logger.log_metrics({"training/loss": 9}, step)
            if step % 10 == 0:
                logger.log_metrics({"validation/accuracy": 9}, step // 10)
    train(2, 5, resume_at=40)
    train(3, 3, resume_at=20)
    assert curve("run", "validation/accuracy") == [(1, 9), (2, 9), (3, 3)]


@pytest.mark.parametrize("if_exists", [None, "append"])
def test_a_second_training_on_one_logger_is_announced_or_kept(if_exists, warned):
    trainer = Engine(lambda engine, batch: batch)
    with setup_logging(trainer, log_every_iters=1, run_dir="run", if_exists=if_exists) as logger:
        for fold, data in enumerate([[1, 1, 1], [2, 2]]):
            trainer.run(data, max_epochs=1, epoch_length=len(data))
            logger.log_metrics({"score": fold}, fold)
    assert curve("run", "score") == identity([0, 1])
    if if_exists:
        assert (curve("run", "training/loss"), warned()) == ([(1, 1), (1, 2), (2, 1), (2, 2), (3, 1)], [])
    else:
        assert curve("run", "training/loss") == [(1, 2), (2, 2)]
        assert ["second training" in message for message in warned()] == [True]


def test_more_epochs_on_one_logger_are_no_second_training(warned):
    trainer = Engine(lambda engine, batch: engine.state.iteration)
    with setup_logging(trainer, log_every_iters=1, run_dir="run"):
        trainer.run([0], max_epochs=2)
        trainer.run([0], max_epochs=4)
    assert (curve("run", "training/loss"), warned()) == (identity([1, 2, 3, 4]), [])


def test_a_value_that_replaces_another_is_announced_unless_it_is_the_same(warned):
    with HubLogger(run_dir="run") as logger:
        for value in (1, 1):
            logger.log_metrics({"same": value}, 5)
        for value in (1, 2, 3):
            logger.log_metrics({"validation/loss": value, "validation/accuracy": value}, 5)
            logger.log_text("note", "text", 5)
    assert [message.split()[0] for message in warned()] == ["'validation/loss'", "'note'"]
    assert read_run("run", superseded=True).scalars["validation/loss"].values.tolist() == [1, 2, 3]


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
@pytest.mark.parametrize("seed", [*range(20), 48, 50, 61])
def test_random_resumes_leave_exactly_the_history_of_the_last_one(seed):
    """The model is a list of all that was logged, with the iteration of each, which a resume cuts short."""
    rng = random.Random(seed)
    history, values = [], iter(range(10**6))
    iteration, every = 0, rng.choice([1, 3])

    def log(key, step):
        value = next(values)
        history.append((trainer.state.iteration, key, step, value))
        if key == "text":
            logger.log_text(key, str(value), step)
        elif key == "table":
            logger.log_table(key, [{"value": value}], step)
        else:
            logger.log_metrics({key: value}, step)

    def step(engine, batch):
        now = engine.state.iteration
        for key, at in {"steps": now, "tokens": now * 100, "epochs": now // 4, "text": now, "table": now // 4}.items():
            if rng.random() < 0.6 / every:
                log(key, at)

    for _ in range(rng.randint(2, 5)):
        iteration = rng.randint(1, iteration) if iteration else 0
        history = [entry for entry in history if entry[0] <= iteration]
        trainer, last = Engine(step), iteration + rng.randint(1, 25)
        trainer.load_state_dict({"iteration": iteration, "epoch_length": last, "max_epochs": 1})
        with setup_logging(trainer, run_dir="run") as logger:
            trainer.run(range(last))
        iteration = last

    expected = {}
    for _, key, at, value in history:
        expected.setdefault(key, {})[at] = value
    run = read_run("run")
    found = {key: dict(curve(run, key)) for key in run.scalars}
    found |= {key: {text.step: int(text.text) for text in texts} for key, texts in run.texts.items()}
    found |= {key: {table.step: table.rows[0][0] for table in tables} for key, tables in run.tables.items()}
    assert found == expected


def attached(logger, tag, value):
    trainer = Engine(lambda engine, batch: value)
    logger.attach_output_handler(trainer, Events.ITERATION_COMPLETED, tag, output_transform=float)
    return trainer


@pytest.mark.parametrize("one_logger", [False, True])
def test_resuming_a_second_stage_leaves_the_first_alone(one_logger):
    logger = HubLogger(run_dir="run")
    attached(logger, "pre", 1).run(range(100))
    if not one_logger:
        logger.close()
        logger = HubLogger(run_dir="run")
    with logger:
        attached(logger, "fine", 2).run(range(50))
    with HubLogger(run_dir="run") as logger:
        trainer = attached(logger, "fine", 3)
        trainer.load_state_dict({"iteration": 30, "epoch_length": 40, "max_epochs": 1})
        trainer.run(range(40))
    assert len(curve("run", "pre/output")) == 100
    assert curve("run", "fine/output") == list(enumerate([2] * 30 + [3] * 10, 1))


def test_an_evaluator_that_is_attached_first_is_not_the_trainer():
    for value, resume_at, epochs in [(1, 0, 5), (2, 6, 4)]:
        trainer, evaluator = Engine(lambda *_, value=value: value), Engine(lambda *_: 0)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda _, evaluator: evaluator.run(range(50)), evaluator)
        with HubLogger(run_dir="run") as logger:
            logger.attach(evaluator, lambda *_: None, Events.COMPLETED)
            logger.attach_output_handler(trainer, Events.EPOCH_COMPLETED, "t", output_transform=float)
            evaluator.run(range(50))
            trainer.load_state_dict({"iteration": resume_at, "epoch_length": 2, "max_epochs": epochs})
            trainer.run(range(2))
    assert curve("run", "t/output") == [(1, 1), (2, 1), (3, 1), (4, 2)]


@pytest.mark.parametrize(("mistaken", "died_at"), [(0, 1), (0, 9), (20, 23)])
def test_a_resume_undoes_a_start_from_the_wrong_checkpoint_that_did_not_get_far(mistaken, died_at, warned):
    for value, resume_at, fail_at in [(1, 0, 65), (9, mistaken, died_at)]:
        with pytest.raises(KeyboardInterrupt):
            train(value, 9, resume_at, fail_at=fail_at)
    train(2, 7, resume_at=60)
    assert curve("run", "validation/accuracy") == [*((epoch, 1) for epoch in range(1, 7)), (7, 2)]
    assert [value for _, value in curve("run", "training/loss")] == [1] * 8 + [2] * 2


@pytest.mark.parametrize("step", [25, 26])
def test_a_plain_loop_that_logs_seldom_rewinds_between_its_points(step, warned):
    with HubLogger(run_dir="run") as logger:
        for now in range(1, 261):
            for key, is_due, at in [("loss", now % 4 == 0, now), ("epoch", now % 10 == 0, now // 10)]:
                logger.log_metrics({key: 1} if is_due else {}, at)
            logger.log_metrics({"validation": 1} if now in (9, 27, 99) else {}, now)
    with HubLogger(run_dir="run") as logger:
        logger.rewind(step, key="Loss" if step == 26 else None)
    assert [series.steps.max() for series in read_run("run").scalars.values()] == [24, 9, 2]
    assert ["did you mean 'loss'" in message for message in warned()] == [True] * (step == 26)
