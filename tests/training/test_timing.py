import csv

import pytest

from trackhub import BasicTimeProfiler, Engine, Events, TimeLimit, Timer


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def wait(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("trackhub.training.handlers.timing.perf_counter", clock)
    monkeypatch.setattr("trackhub.training.handlers.profiler.perf_counter", clock)
    monkeypatch.setattr("trackhub.training.handlers.timing.monotonic", clock)
    return clock


@pytest.fixture
def engine(clock):
    """Each step takes as many seconds as its batch says."""
    return Engine(lambda engine, batch: clock.wait(batch))


def test_timer(clock, engine):
    engine.add_event_handler(Events.GET_BATCH_STARTED, lambda: clock.wait(10))
    total = Timer().attach(engine)
    events = {"resume": Events.ITERATION_STARTED, "pause": Events.ITERATION_COMPLETED | Events.EPOCH_STARTED}
    per_step = Timer(average=True).attach(engine, step=Events.ITERATION_COMPLETED, **events)
    engine.run([1, 2, 3])
    clock.wait(100)
    assert (total.value(), per_step.value(), per_step.step_count) == (36, 2, 3)


def test_time_limit(engine):
    engine.add_event_handler(Events.ITERATION_COMPLETED, TimeLimit(10))
    assert engine.run([3] * 9).iteration == 4
    assert engine.failure is None


@pytest.mark.parametrize(("limit", "error"), [(0, ValueError), (1.5, TypeError), (None, TypeError)])
def test_a_bad_limit(limit, error):
    with pytest.raises(error, match="limit_sec"):
        TimeLimit(limit)


def test_the_profiler_splits_the_time(clock, capsys):
    def step(engine, seconds):
        clock.wait(seconds)
        engine.fire_event("inner")

    def load():
        for seconds in (1, 2, 6):
            clock.wait(0.5)
            yield seconds

    def slow_observer():
        clock.wait(0.25)

    engine, profiler = Engine(step), BasicTimeProfiler()
    engine.register_events("inner")
    engine.add_event_handler("inner", lambda: clock.wait(10))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: clock.wait(100))
    profiler.attach(engine)
    profiler.attach(engine)
    engine.add_event_observer(Events.ITERATION_COMPLETED, slow_observer)
    for _ in range(2):
        engine.run(load(), epoch_length=3)

    results = profiler.get_results()
    steps, handlers = results["processing_stats"], results["event_handlers_stats"]
    assert steps == {"total": 9, "mean": 3, "std": pytest.approx(7**0.5), "min/index": (1, 0), "max/index": (6, 2)}
    assert results["dataflow_stats"]["total"] == 1.5
    assert [handlers[event]["total"] for event in ("inner", "ITERATION_COMPLETED", "EPOCH_COMPLETED")] == [
        30,
        0.75,
        100,
    ]
    assert handlers["total_time"] == 130.75
    assert results["event_handlers_names"]["ITERATION_COMPLETED_names"] == [slow_observer.__qualname__]

    table = profiler.print_results(results)
    assert table in capsys.readouterr().out
    assert "6.4%" in next(line for line in table.splitlines() if "Step" in line)
    profiler.write_results("times.csv")
    with open("times.csv") as file:
        assert list(csv.reader(file))[-1] == ["1", "3", "6", "0.5", "10.25"]
