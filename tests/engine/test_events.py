import gc
import weakref

import ignite.engine
import ignite.handlers
import ignite.metrics
import pytest
import torch

from trackhub import CallableEventWithFilter, Engine, EventEnum, Events, State


def echo():
    return Engine(lambda engine, batch: batch)


@pytest.mark.parametrize(
    ("options", "iterations"),
    [
        ({"every": 4}, [4, 8]),
        ({"every": 1}, list(range(1, 11))),
        ({"once": 3}, [3]),
        ({"once": [2, 9]}, [2, 9]),
        ({"before": 3}, [1, 2]),
        ({"after": 8}, [9, 10]),
        ({"every": 3, "after": 2, "before": 9}, [3, 6]),
        ({"event_filter": lambda engine, count: count == engine.state.epoch_length}, [5]),
    ],
)
def test_filters(options, iterations):
    engine, seen = echo(), []
    engine.add_event_handler(Events.ITERATION_COMPLETED(**options), lambda: seen.append(engine.state.iteration))
    engine.run(range(5), max_epochs=2)
    assert seen == iterations


@pytest.mark.parametrize("events", [Events, ignite.engine.Events])
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({}, ValueError),
        ({"every": 2, "once": 1}, ValueError),
        ({"every": 0}, ValueError),
        ({"every": 1.5}, ValueError),
        ({"once": []}, ValueError),
        ({"once": [1, 0]}, ValueError),
        ({"before": -1}, ValueError),
        ({"after": "1"}, ValueError),
        ({"event_filter": 10}, TypeError),
        ({"event_filter": lambda count: True}, ValueError),
    ],
)
def test_bad_filters_raise_as_in_ignite(events, options, error):
    with pytest.raises(error):
        events.ITERATION_COMPLETED(**options)


def test_an_event_is_known_by_its_name():
    filtered = Events.STARTED(once=1)
    assert isinstance(filtered, CallableEventWithFilter)
    assert filtered == Events.STARTED == "STARTED" != Events.COMPLETED
    assert (filtered.name, filtered.value, Events.STARTED.filter) == ("STARTED", "started", None)
    assert State.event_to_attr[filtered] == "epoch"
    assert [(e.name, e.value) for e in Events] == [(e.name, e.value) for e in ignite.engine.Events]


def test_a_union_is_not_changed_by_joining_it():
    both = Events.STARTED | Events.COMPLETED
    assert list(both | (Events.TERMINATE | Events.INTERRUPT)) == ["STARTED", "COMPLETED", "TERMINATE", "INTERRUPT"]
    assert (len(both), both[1]) == (2, Events.COMPLETED)
    with pytest.raises(TypeError, match="only events"):
        both | "TERMINATE"


def test_handlers_get_their_arguments_with_or_without_the_engine():
    engine, calls = echo(), []
    engine.add_event_handler(Events.STARTED, lambda e, a, b=0: calls.append((e, a, b)), 1, b=2)
    engine.add_event_handler(Events.STARTED, lambda a: calls.append(a), 3)
    engine.add_event_handler(Events.STARTED, calls.append, 4)
    engine.on(Events.STARTED, key=5)(lambda *, key: calls.append(key))
    engine.run([0])
    assert calls == [(engine, 1, 2), 3, 4, 5]


def test_misuse_raises_when_a_handler_is_added_and_adds_nothing():
    engine = echo()

    def handler():
        pass

    with pytest.raises(ValueError, match="cannot handle EXCEPTION_RAISED"):
        engine.add_event_handler(Events.STARTED | Events.EXCEPTION_RAISED, handler)
    with pytest.raises(ValueError, match="register_events"):
        engine.add_event_handler("unknown", handler)
    with pytest.raises(TypeError, match="callable"):
        engine.add_event_handler(Events.STARTED, None)
    with pytest.raises(ValueError, match="not a handler"):
        engine.remove_event_handler(handler, Events.STARTED)
    assert not engine.has_event_handler(handler)


def test_iter_counter_goes_only_to_handlers_that_take_it():
    engine, calls = Engine(lambda engine, batch: batch == 2 and engine.terminate_epoch()), []
    for handler in (
        lambda engine, iter_counter: calls.append(iter_counter),
        lambda iter_counter: calls.append(iter_counter),
        lambda engine: calls.append(engine),
        lambda: calls.append(None),
    ):
        engine.add_event_handler(Events.TERMINATE_SINGLE_EPOCH, handler)
    engine.run(range(5))
    assert calls == [3, 3, engine, None]


@pytest.mark.parametrize("add", [Engine.add_event_handler, Engine.add_event_observer])
def test_a_handle_removes_a_bound_method_from_a_filtered_union(add):
    engine, calls = echo(), []
    with add(engine, Events.STARTED | Events.ITERATION_COMPLETED(every=2), calls.append, "call") as handle:
        assert engine.has_event_handler(calls.append, Events.ITERATION_COMPLETED)
        engine.run(range(4))
    handle.remove()
    engine.run(range(4))
    assert len(calls) == 3
    assert not engine.has_event_handler(calls.append)


def test_observers_see_what_later_handlers_did():
    engine, logged = echo(), []
    engine.add_event_observer(Events.EPOCH_COMPLETED, lambda: logged.append(engine.state.metrics["score"]))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: engine.state.metrics.update(score=10 * engine.state.epoch))
    engine.run([0], max_epochs=3)
    assert logged == [10, 20, 30]


def test_custom_events_have_their_own_counter():
    class Text(EventEnum):
        WORD_READ = "word_read"

    def step(engine, sentence):
        for engine.state.word in sentence.split():
            engine.state.words_read += 1
            engine.fire_event(Text.WORD_READ)
        engine.fire_event("sentence")

    engine, seen = Engine(step), []
    engine.register_events(*Text, "sentence", event_to_attr={Text.WORD_READ: "words_read"})
    engine.add_event_handler(Text.WORD_READ(every=2), lambda: seen.append(engine.state.word))
    engine.add_event_handler("sentence", seen.append, ".")
    engine.run(["a b c", "d e"])
    assert seen == ["b", ".", "d", "."]
    assert engine.has_registered_events(Text.WORD_READ)
    assert not echo().has_registered_events(Text.WORD_READ)
    with pytest.raises(RuntimeError, match="no counter"):
        engine.state.get_event_attrib_value("sentence")
    with pytest.raises(TypeError, match="EventEnum"):
        engine.register_events(None)
    with pytest.raises(ValueError, match="event_to_attr"):
        engine.register_events("other", event_to_attr=[])


def test_handlers_and_handles_do_not_keep_an_engine_alive():
    gc.disable()
    try:
        engine = echo()
        handle = engine.add_event_handler(Events.ITERATION_COMPLETED(every=2), lambda engine: None)
        engine.run(range(3))
        alive = weakref.ref(engine)
        del engine
        assert alive() is None
        handle.remove()
    finally:
        gc.enable()


def test_ignite_metrics_schedulers_and_handlers_attach():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    engine, rates = echo(), []
    ignite.metrics.Accuracy().attach(engine, "accuracy")
    ramp = ignite.handlers.PiecewiseLinear(optimizer, "lr", [(0, 0.0), (4, 1.0)])
    engine.add_event_handler(ignite.engine.Events.ITERATION_STARTED, ramp)
    engine.add_event_handler(
        ignite.engine.Events.STARTED | ignite.engine.Events.ITERATION_COMPLETED(every=2),
        lambda: rates.append(optimizer.param_groups[0]["lr"]),
    )
    timer = ignite.handlers.Timer().attach(engine, step=ignite.engine.Events.ITERATION_COMPLETED)
    engine.run([(torch.tensor([1, 0]), torch.tensor([1, 1]))] * 4)
    assert (engine.state.metrics["accuracy"], rates, timer.step_count) == (0.5, [1.0, 0.25, 0.75], 4)
