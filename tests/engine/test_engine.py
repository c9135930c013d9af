import logging
import random
import subprocess
import sys
import weakref

import ignite.engine
import pytest

from trackhub import Engine, Events, TrackhubWarning


class Recorded(Engine):
    """Notes (epoch, batch) at each step, and each epoch that completes."""

    def __init__(self):
        super().__init__(lambda engine, batch: self.steps.append((engine.state.epoch, batch)))
        self.steps, self.completed = [], []
        self.add_event_handler(Events.EPOCH_COMPLETED, lambda: self.completed.append(self.state.epoch))


class Unsized:
    def __iter__(self):
        return iter(range(4))


def steps_of(data, **options):
    engine = Recorded()
    engine.run(data, **options)
    return engine.steps


@pytest.mark.parametrize("library", [Engine, ignite.engine.Engine])
@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda engine: type(engine)(None), ValueError),
        (lambda engine: type(engine)(lambda batch: None), ValueError),
        (lambda engine: engine.run(3), TypeError),
        (lambda engine: engine.run([]), ValueError),
        (lambda engine: engine.run(), ValueError),
        (lambda engine: engine.run([0], max_epochs=1, max_iters=1), ValueError),
        (lambda engine: (engine.run([0], max_epochs=3), engine.run([0], max_epochs=2)), ValueError),
        (lambda engine: (engine.run([0], max_epochs=1), engine.run([0], max_iters=5)), ValueError),
        (lambda engine: (engine.run([0], max_epochs=1), engine.run([0], max_epochs=2, epoch_length=2)), ValueError),
        (lambda engine: engine.fire_event("unknown"), ValueError),
        (lambda engine: engine.load_state_dict("state"), TypeError),
        (lambda engine: engine.load_state_dict({"iteration": 1, "max_epochs": 2}), ValueError),
        (lambda engine: engine.load_state_dict({"iteration": 1, "epoch_length": 2}), ValueError),
        (lambda engine: engine.load_state_dict({"epoch": 1, "epoch_length": None, "max_epochs": 2}), ValueError),
        (lambda engine: engine.load_state_dict({"epoch": 3, "epoch_length": 2, "max_epochs": 2}), ValueError),
        (lambda e: e.load_state_dict({"epoch": 1, "iteration": 2, "epoch_length": 2, "max_epochs": 2}), ValueError),
    ],
)
def test_misuse_raises_as_in_ignite(library, misuse, error):
    with pytest.raises(error):
        misuse(library(lambda engine, batch: None))


def test_a_limit_of_zero_is_refused():
    with pytest.raises(ValueError, match="max_epochs must be at least 1"):
        Recorded().run([0], max_epochs=0)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (range(4), {"max_epochs": 3}),
        (range(4), {"max_epochs": 3, "epoch_length": 3}),
        (range(4), {"max_epochs": 2, "epoch_length": 6}),
        (range(4), {"max_iters": 10}),
        (Unsized(), {"max_epochs": 3}),
        (None, {"max_epochs": 3, "epoch_length": 3}),
    ],
)
def test_a_resume_at_any_iteration_feeds_the_batches_of_an_unbroken_run(data, options):
    unbroken, saved = Recorded(), []
    unbroken.add_event_handler(Events.ITERATION_COMPLETED, lambda: saved.append(unbroken.state_dict()))
    unbroken.run(data, **options)
    for done, state in enumerate(saved[:-1], 1):
        resumed = Recorded()
        resumed.load_state_dict(state)
        resumed.run(data, **options)
        assert resumed.steps == unbroken.steps[done:]


def test_a_started_handler_may_load_the_state_and_an_epoch_handler_set_the_data():
    engine = Recorded()
    engine.add_event_handler(
        Events.STARTED, engine.load_state_dict, {"iteration": 4, "epoch_length": 3, "max_epochs": 2}
    )
    engine.add_event_handler(Events.EPOCH_STARTED, engine.set_data, "abcde")
    engine.run("xyz")
    assert engine.steps == [(2, "b"), (2, "c")]


def test_a_resume_leaves_an_iterator_where_its_owner_put_it():
    engine = Recorded()
    engine.load_state_dict({"iteration": 2, "epoch_length": 4, "max_epochs": 1})
    engine.run(iter("cdef"))
    assert engine.steps == [(1, "c"), (1, "d")]


def test_user_keys_travel_and_a_bad_state_dict_changes_nothing():
    first, second = Recorded(), Recorded()
    first.state_dict_user_keys.append("best")
    second.state_dict_user_keys.append("best")
    first.run(range(3), max_epochs=2).best = 0.5
    assert first.state_dict() == {"epoch_length": 3, "iteration": 6, "max_epochs": 2, "best": 0.5}
    with pytest.raises(ValueError, match="'best'"):
        second.load_state_dict({"epoch_length": 3, "iteration": 6, "max_epochs": 2})
    assert second.state.iteration == 0
    second.load_state_dict(first.state_dict())
    assert (second.state.epoch, second.state.best) == (2, 0.5)


def test_interrupting_every_five_iterations_completes_each_epoch_once():
    engine = Recorded()
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=5), engine.interrupt)
    assert [engine.run(range(10), max_epochs=2).epoch for _ in range(4)] == [1, 1, 2, 2]
    engine.run()
    assert (engine.steps, engine.completed) == (steps_of(range(10), max_epochs=2), [1, 2])


@pytest.mark.parametrize("data", [range(4), Unsized()])
def test_raising_max_iters_goes_on_inside_the_epoch(data):
    engine = Recorded()
    assert [engine.run(data, max_iters=limit).epoch for limit in (3, 6, 8, 12)] == [1, 2, 2, 3]
    assert (engine.steps, engine.completed) == (steps_of(range(4), max_epochs=3), [1, 2, 3])


def test_more_epochs_after_a_cut_epoch_are_whole():
    engine = Recorded()
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=1), engine.terminate_epoch)
    engine.run("abc")
    engine.run("abc", max_epochs=2)
    assert engine.steps == [(1, "a"), (2, "a"), (2, "b"), (2, "c")]


@pytest.mark.parametrize(
    ("forget", "steps"),
    [
        (lambda engine: setattr(engine.state, "max_epochs", None), [(1, "x"), (1, "y")]),
        (lambda engine: engine.load_state_dict({"iteration": 1, "epoch_length": 2, "max_epochs": 1}), [(1, "y")]),
    ],
)
def test_an_interrupted_run_can_be_given_up(forget, steps):
    engine = Recorded()
    with engine.add_event_handler(Events.ITERATION_STARTED, engine.interrupt):
        engine.run("abc")
    engine.add_event_handler(Events.EXCEPTION_RAISED, lambda error: pytest.fail(repr(error)))
    forget(engine)
    engine.run("xy")
    assert engine.steps == steps


def test_max_iters_does_not_spin_on_a_spent_iterator():
    with pytest.warns(UserWarning, match="data ran out at iteration 3"):
        assert len(steps_of(iter("abc"), max_iters=10, epoch_length=2)) == 3


@pytest.mark.parametrize("error", [KeyError("bad"), KeyboardInterrupt()])
def test_a_failure_is_kept_seen_once_by_observers_and_cleared_by_the_next_run(error):
    def fail():
        raise error

    engine, observed = Recorded(), []
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), fail)
    engine.add_event_observer(Events.EXCEPTION_RAISED, observed.append)
    engine.add_event_handler(Events.EXCEPTION_RAISED, lambda error: None).remove()
    with pytest.raises(type(error)):
        engine.run("abc", max_epochs=2)
    assert (engine.failure, observed) == (error, [error])
    assert engine.run("abc").iteration == 5
    assert engine.failure is None


def test_a_handler_that_raises_again_is_called_once():
    engine, calls = Engine(lambda engine, batch: 1 / batch), []

    @engine.on(Events.EXCEPTION_RAISED)
    def note(error):
        calls.append(error)
        raise error

    with pytest.raises(ZeroDivisionError):
        engine.run([0])
    assert calls == [engine.failure]


def test_a_failure_set_by_a_handler_outlasts_the_run():
    engine, failure = Recorded(), FloatingPointError()
    engine.add_event_handler(
        Events.ITERATION_COMPLETED, lambda: (setattr(engine, "failure", failure), engine.terminate())
    )
    engine.run("abc")
    assert engine.failure is failure


def test_times_include_handlers_and_the_log_tells_of_epochs(monkeypatch, caplog):
    clock = [0.0]
    monkeypatch.setattr("trackhub.engine.loop.perf_counter", lambda: clock[0])

    def spend(seconds):
        clock[0] += seconds

    engine, read = Engine(lambda engine, batch: spend(batch)), []
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: read.append(engine.state.times["EPOCH_COMPLETED"]))
    engine.add_event_handler(Events.EPOCH_COMPLETED | Events.COMPLETED, spend, 10)
    with caplog.at_level(logging.INFO, engine.logger.name):
        engine.run([1, 2], max_epochs=2)
    assert (read, engine.state.times) == ([3, 3], {"EPOCH_COMPLETED": 13, "COMPLETED": 36})
    assert "Epoch 2 took 13.000 s" in caplog.messages


def test_the_log_has_no_lines_of_an_evaluator_and_no_error_for_a_pruned_trial(caplog):
    from optuna import TrialPruned

    trainer, evaluator = Engine(lambda engine, batch: None), Engine(lambda engine, batch: None)

    @trainer.on(Events.EPOCH_COMPLETED)
    def evaluate():
        evaluator.run([0])
        raise TrialPruned

    with caplog.at_level(logging.INFO, trainer.logger.name), pytest.raises(TrialPruned):
        trainer.run([0, 0])
    assert [(record.levelname, record.message) for record in caplog.records] == [
        ("INFO", "Run starts at iteration 0"),
        ("INFO", "Run ended at iteration 2 by TrialPruned()"),
    ]


def test_a_batch_is_let_go_before_the_next_one_loads():
    def batches():
        for _ in range(3):
            assert not alive
            yield Unsized()

    alive = weakref.WeakSet()
    assert Engine(lambda engine, batch: alive.add(batch)).run(batches()).iteration == 3


def test_the_engine_never_seeds():
    before = random.getstate()
    engine = Recorded()
    engine.load_state_dict({"iteration": 1, "epoch_length": 3, "max_epochs": 2})
    assert engine.run("abc").seed is None
    assert random.getstate() == before


def test_the_engine_loads_neither_torch_nor_numpy():
    code = "import sys, trackhub; trackhub.Engine(print).run([1]); assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.parametrize(("method", "event"), [("terminate", "COMPLETED"), ("terminate_epoch", "EPOCH_COMPLETED")])
def test_a_stop_method_added_as_a_handler_skips_nothing(method, event):
    engine, fired = Recorded(), []
    engine.add_event_handler(Events.ITERATION_COMPLETED, getattr(engine, method))
    engine.add_event_handler(event, fired.append, event)
    assert (engine.run("abc").iteration, fired) == (1, [event])


def test_an_epoch_length_with_a_fraction_is_rounded_up_so_that_the_epoch_ends():
    engine = Engine(lambda engine, batch: None)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=9), engine.terminate)
    with pytest.warns(TrackhubWarning, match="is taken as 3"):
        assert engine.run(range(5), epoch_length=5 / 2).iteration == 3


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_iters": 6}])
@pytest.mark.parametrize("event", [Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED, Events.EPOCH_STARTED])
def test_each_epoch_is_completed_once_whichever_state_is_resumed(event, limit):
    whole, saves = Recorded(), []
    whole.add_event_handler(event, lambda: saves.append((whole.state_dict(), list(whole.completed))))
    whole.run("ab", **limit)
    for state, completed in saves:
        resumed = Recorded()
        resumed.load_state_dict(state)
        if completed != [1, 2, 3]:  # Otherwise the run is over, and would start anew.
            resumed.run("ab")
        assert completed + resumed.completed == [1, 2, 3]
        assert resumed.steps == whole.steps[state["iteration"] :]


def test_a_resume_that_completes_an_epoch_has_its_last_output_and_metrics():
    first, resumed, seen = Engine(lambda engine, batch: (batch, object())), Recorded(), []
    first.state.metrics["loss"] = 0.5
    first.add_event_handler(Events.ITERATION_COMPLETED(once=2), first.terminate)
    first.run("ab", max_epochs=2)
    resumed.add_event_handler(Events.EPOCH_COMPLETED(once=1), lambda: seen.append(vars(resumed.state).copy()))
    resumed.load_state_dict(first.state_dict())
    assert resumed.state_dict() == first.state_dict()
    resumed.run("ab")
    assert [(state["output"], state["metrics"]) for state in seen] == [(("b", None), {"loss": 0.5})]
