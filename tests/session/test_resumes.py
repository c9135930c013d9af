"""What a resume supersedes, and what it must leave."""

import json
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import curve, identity, log_steps, run_script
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


@pytest.mark.parametrize("status", ["killed", "finished"])
def test_late_results_in_any_order_hide_nothing(status):
    for steps in ([1000, 3000, 4000], [2000, 5000]):
        logger = HubLogger(run_dir="run")
        log_steps(logger, steps)
        logger.close(status=status)
    assert curve("run", "loss") == identity([1000, 2000, 3000, 4000, 5000])


@pytest.mark.parametrize(("if_exists", "expected"), [(None, [2]), ("continue", [2]), ("append", [1, 2])])
def test_a_killed_loop_that_says_nothing_resumes_unless_it_appends(if_exists, expected):
    logger = HubLogger(run_dir="run")
    plain_loop(logger, range(1, 51), 1)
    logger.close(status="killed")
    with HubLogger(run_dir="run", if_exists=if_exists) as logger:
        plain_loop(logger, range(21, 31), 2)
    assert [value for step, value in curve("run", "accuracy") if step == 3] == expected


def test_another_script_that_logs_a_step_again_hides_nothing():
    logger = HubLogger(run_dir="run")
    log_steps(logger, range(1, 51))
    logger.close(status="killed")
    run_script("import trackhub; trackhub.HubLogger(run_dir='run').log_metrics({'loss': -1}, 20)")
    assert (len(curve("run", "loss")), read_run("run").status) == (51, "killed")


@pytest.mark.parametrize("is_said", [False, True])
def test_episodes_that_end_at_any_step_are_superseded_too(is_said):
    def play(logger, steps, endings):
        for step in steps:
            logger.log_metrics({"return": 1} if step in endings else {}, step)
            logger.log_metrics({"loss": 1} if step % 10 == 0 else {}, step)

    logger = HubLogger(run_dir="run")
    play(logger, range(1, 251), {17, 90, 198, 206, 208, 244})
    logger.close(status="killed")
    with HubLogger(run_dir="run") as logger:
        if is_said:
            logger.rewind(200)
        play(logger, range(201, 231), {205, 222})
    assert [step for step, _ in curve("run", "return")] == [17, 90, 198, 205, 222]


def test_a_rewind_holds_when_the_loop_now_logs_less_often():
    with HubLogger(run_dir="run") as logger:
        log_steps(logger, range(1, 51))
    with HubLogger(run_dir="run") as logger:
        logger.rewind(20)
        log_steps(logger, [30, 40])
    assert curve("run", "loss") == identity([*range(1, 21), 30, 40])


def test_a_late_result_after_a_rewind_does_not_pass_for_its_place():
    with HubLogger(run_dir="run") as logger:
        for step in range(1, 301):
            log_steps(logger, [step], "reward")
            log_steps(logger, [step] * (step % 50 == 0), "score")
    with HubLogger(run_dir="run") as logger:
        logger.rewind(200)
        log_steps(logger, [100], "score")
        log_steps(logger, [201], "reward")
    assert curve("run", "reward") == identity(range(1, 202))


def test_a_state_is_plain_data_and_anything_else_is_refused():
    with HubLogger(run_dir="run") as logger:
        state = logger.state_dict()
        assert json.loads(json.dumps(state)) == state and "/" not in json.dumps(state)
        with pytest.raises(ValueError, match=r"not what a logger's state_dict\(\) returns"):
            logger.load_state_dict({"weight": 1})


def test_a_mark_holds_after_its_folder_has_moved():
    with HubLogger(run_dir="run") as logger:
        log_steps(logger, [1])
        state = logger.state_dict()
        log_steps(logger, [2])
    Path("run").rename("elsewhere")
    with HubLogger(run_dir="elsewhere") as logger:
        logger.load_state_dict(state)
        logger.log_metrics({"loss": -1})
    assert curve("elsewhere", "loss") == [(1, 1), (2, -1)]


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


def test_a_run_from_before_trainers_were_followed_is_rewound_by_its_steps():
    with HubLogger(run_dir="run") as logger:
        for step in range(1, 61):
            logger.log_metrics({"training/loss": 9}, step)
            if step % 10 == 0:
                logger.log_metrics({"validation/accuracy": 9}, step // 10)
    train(2, 5, resume_at=40)
    train(3, 3, resume_at=20)
    assert curve("run", "validation/accuracy") == [(1, 9), (2, 9), (3, 3)]


def test_a_second_training_on_one_logger_hides_nothing():
    trainer = Engine(lambda engine, batch: batch)
    with setup_logging(trainer, log_every_iters=1, run_dir="run"):
        for data in ([1, 1, 1], [2, 2]):
            trainer.run(data, max_epochs=1, epoch_length=len(data))
    assert curve("run", "training/loss") == [(1, 1), (1, 2), (2, 1), (2, 2), (3, 1)]


def test_a_trainer_that_goes_back_on_one_logger_supersedes():
    trainer, saved = Engine(lambda engine, batch: batch), []
    trainer.on(Events.ITERATION_COMPLETED(once=2))(lambda: saved.append(trainer.state_dict()))
    with setup_logging(trainer, log_every_iters=1, run_dir="run"):
        trainer.run([1] * 4)
        trainer.load_state_dict(saved[0])
        trainer.run([2] * 4)
    assert curve("run", "training/loss") == [(1, 1), (2, 1), (3, 2), (4, 2)]


def test_more_epochs_on_one_logger_are_no_second_training(warned):
    trainer = Engine(lambda engine, batch: engine.state.iteration)
    with setup_logging(trainer, log_every_iters=1, run_dir="run"):
        trainer.run([0], max_epochs=2)
        trainer.run([0], max_epochs=4)
    assert (curve("run", "training/loss"), warned()) == (identity([1, 2, 3, 4]), [])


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
