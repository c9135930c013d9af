import threading
import types
import warnings

import pytest

from trackhub import Engine, Events, State


def idle():
    return Engine(lambda engine, batch: None)


def starts_of(engine):
    seen = []
    engine.add_event_observer(Events.STARTED, lambda: seen.append((engine.start_kind, engine.state.iteration)))
    return seen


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


def test_the_parent_is_the_engine_whose_run_this_one_is_inside():
    parents = []
    trainer, evaluator = idle(), Engine(lambda engine, batch: parents.append(engine.parent))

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
    assert parents == [trainer, None, None]


def test_a_dispatch_hook_brackets_handlers_observers_and_final_observers():
    engine, calls = idle(), []
    note = lambda text: lambda engine, event: calls.append(f"{text} {event.name}")  # noqa: E731
    engine.add_dispatch_hook(types.SimpleNamespace(before=note("before"), after=note("after")))
    engine.add_final_observer(Events.COMPLETED, calls.append, "final")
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


def test_start_kind_tells_a_fresh_run_from_a_continued_and_a_loaded_one():
    engine = idle()
    starts = starts_of(engine)
    engine.run([0, 0])
    engine.run([0, 0], max_epochs=2)
    finished = engine.state_dict()
    engine.run([0, 0])
    engine.load_state_dict(finished)
    engine.run([0, 0])
    engine.load_state_dict(finished)
    engine.run([0, 0], max_epochs=3)
    engine.run([0, 0], max_epochs=4)
    assert starts == [("fresh", 0), ("continued", 2), ("fresh", 0), ("fresh", 0), ("loaded", 4), ("continued", 6)]


@pytest.mark.parametrize("in_handler", [False, True])
def test_a_state_loaded_at_iteration_0_counts_as_loaded(in_handler):
    engine = idle()
    starts = starts_of(engine)
    if in_handler:
        saved = {"iteration": 0, "epoch_length": 1, "max_epochs": 1}
        engine.add_event_handler(Events.STARTED, lambda: engine.load_state_dict(saved))
    else:
        engine.load_state_dict(idle().state_dict())
    engine.run([0])
    assert starts == [("loaded", 0)]


def test_an_interrupted_run_is_continued():
    engine = idle()
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=1), engine.interrupt)
    engine.run([0, 0])
    engine.run()
    assert (engine.start_kind, engine.state.iteration) == ("continued", 2)


def test_a_finished_run_can_be_left_where_it_is():
    engine = idle()
    engine.run([0, 0])
    engine.start_over_when_finished = False
    engine.add_event_handler(Events.EPOCH_STARTED, lambda: pytest.fail("it trained"))
    assert engine.run([0, 0]).iteration == 2
    assert engine.is_finished()


def test_data_that_runs_out_gives_one_warning_at_the_users_line():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        idle().run(iter([0, 0, 0]), max_epochs=50, epoch_length=2)
    assert [warning.filename for warning in caught] == [__file__]
