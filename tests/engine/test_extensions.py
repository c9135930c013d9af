import threading
import types
import warnings

import pytest

from trackhub import Engine, Events, State
from trackhub.engine.engine import running_engines


def idle():
    return Engine(lambda engine, batch: None)


def test_a_state_part_gets_its_state_whether_it_is_added_before_or_after_the_load():
    source, early, late, absent, stale = idle(), [], [], [], []
    for key in ("early", "late", "stale"):
        source.add_state_part(key, {"from": key}.copy, print)
    source.add_state_part("absent", dict, print)
    source.run([0])
    assert "absent" not in source.state_dict()
    target = idle()
    target.add_state_part("early", dict, early.append)
    target.add_state_part("absent", dict, absent.append)
    target.load_state_dict(source.state_dict())
    target.add_state_part("late", dict, late.append)
    target.run([0], max_epochs=2)
    target.add_state_part("stale", dict, stale.append)
    assert (early, late, absent, stale) == ([{"from": "early"}], [{"from": "late"}], [{}], [])


def test_the_running_engines_are_those_whose_runs_the_caller_is_inside():
    seen = []
    trainer, evaluator = idle(), Engine(lambda engine, batch: seen.append(running_engines()))

    @trainer.on(Events.COMPLETED)
    def evaluate():
        evaluator.run([0])
        thread = threading.Thread(target=evaluator.run, args=([0],))
        thread.start()
        thread.join()
        raise KeyError

    with pytest.raises(KeyError):
        trainer.run([0])
    evaluator.run([0])
    assert seen == [(trainer, evaluator), (evaluator,), (evaluator,)]


def test_a_dispatch_hook_brackets_handlers_observers_and_final_observers():
    engine, calls = idle(), []
    note = lambda text: lambda engine, event: calls.append(f"{text} {event.name}")  # noqa: E731
    engine._add_dispatch_hook(types.SimpleNamespace(before=note("before"), after=note("after")))
    engine._add_final_observer(Events.COMPLETED, calls.append, "final")
    engine.add_event_observer(Events.COMPLETED, calls.append, "observer")
    engine.add_event_handler(Events.COMPLETED, calls.append, "handler")
    engine.run([0])
    assert calls == ["before COMPLETED", "handler", "observer", "final", "after COMPLETED"]


def test_each_engine_counts_its_own_events_also_in_a_new_state():
    first, second, fired = idle(), idle(), []
    first.register_events("TICK", event_to_attr={"TICK": "words"})
    second.register_events("TICK", event_to_attr={"TICK": "lines"})
    first.state = State()
    first.run([0])
    first.state.words, second.state.lines = 2, 5
    for engine in (first, second):
        fired.append(engine.state.get_event_attrib_value("TICK"))
    assert fired == [2, 5]
    assert "TICK" not in State.event_to_attr
    assert not hasattr(idle().state, "words")


def test_a_finished_run_can_be_left_where_it_is():
    engine = idle()
    engine.run([0, 0])
    engine._start_over_when_finished = False
    engine.add_event_handler(Events.EPOCH_STARTED, lambda: pytest.fail("it trained"))
    assert engine.run([0, 0]).iteration == 2
    assert engine._is_finished()


def test_data_that_runs_out_gives_one_warning_at_the_users_line():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        idle().run(iter([0, 0, 0]), max_epochs=50, epoch_length=2)
    assert [warning.filename for warning in caught] == [__file__]
