"""Random programs must leave the same trace on this engine and on ignite's.

The programs keep clear of the differences listed in docs/from-ignite.md; test_engine.py has a test for each.
"""

import itertools
import logging
import random
import warnings
from collections import Counter

import ignite.engine
import pytest

import trackhub

IN_EPOCH = ["GET_BATCH_STARTED", "GET_BATCH_COMPLETED", "ITERATION_STARTED", "ITERATION_COMPLETED"]
COUNTED = [*IN_EPOCH, "STARTED", "EPOCH_STARTED", "EPOCH_COMPLETED", "COMPLETED"]
UNCOUNTED = ["DATALOADER_STOP_ITERATION", "TERMINATE", "INTERRUPT"]
ACTIONS = ["terminate", "terminate_epoch", "interrupt", "interrupt", "set_data", "remove", "add", "raise", "tick"]


class Unsized:
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


def make_data(kind, length):
    return {
        "list": lambda: list(range(length)),
        "unsized": lambda: Unsized(length),
        "finite iterator": lambda: iter(range(length)),
        "endless iterator": itertools.count,
        "none": lambda: None,
    }[kind]()


def random_filter(rng):
    period = rng.randint(1, 4)
    return rng.choice(
        [
            {},
            {"every": period},
            {"once": rng.randint(1, 9)},
            {"once": rng.sample(range(1, 12), 3)},
            {"before": rng.randint(0, 9)},
            {"after": rng.randint(0, 9)},
            {"every": period, "after": rng.randint(0, 4), "before": rng.randint(3, 15)},
            {"event_filter": lambda engine, count: (count + engine.state.epoch) % period == 0},
        ]
    )


class Program:
    """The same seed builds the same program on either library."""

    def __init__(self, library, seed):
        self.rng = rng = random.Random(seed)
        self.events, self.trace = library.Events, []
        self.engine = library.Engine(self.step)
        self.engine.logger.setLevel(logging.CRITICAL)
        self.tick = library.EventEnum("Custom", {"TICK": "tick"}).TICK
        self.engine.register_events(self.tick, event_to_attr={self.tick: "ticks"})
        self.engine.state_dict_user_keys.append("ticks")
        self.kind = rng.choice(["list", "list", "unsized", "finite iterator", "endless iterator", "none"])
        self.length = rng.randint(1, 6)
        needs_length = self.kind in ("none", "endless iterator")
        self.epoch_length = rng.randint(1, 7) if needs_length or rng.random() < 0.3 else None
        by_iterations = self.kind != "finite iterator" and (self.kind == "list" or self.epoch_length)
        self.limit = "max_iters" if by_iterations and rng.random() < 0.3 else "max_epochs"
        self.data_was_set = False
        self.failing_step = rng.choice([None, None, None, rng.randint(1, 9)])

        for name in rng.sample(COUNTED + UNCOUNTED, rng.choice([2, 5, 11])):
            self.engine.add_event_handler(self.events[name], self.note, name)
        self.engine.add_event_handler(self.tick(**random_filter(rng) or {"every": 1}), self.note, "tick")
        self.engine.add_event_handler(self.events.TERMINATE_SINGLE_EPOCH, self.epoch_cut)
        if rng.random() < 0.4:
            self.engine.add_event_handler(self.events.EXCEPTION_RAISED, lambda error: self.note(type(error)))
        for label in range(rng.randint(0, 5)):
            self.add_actor(label)

    def note(self, label):
        state = self.engine.state
        counters = (state.epoch, state.iteration, state.epoch_length, state.max_epochs, state.max_iters)
        self.trace.append((label, self.engine.last_event_name.name, *counters, state.batch, state.output))

    def epoch_cut(self, engine, iter_counter):
        self.note(f"cut after {iter_counter}")

    def step(self, engine, batch):
        self.note("step")
        if engine.state.iteration == self.failing_step:
            raise KeyError("step")
        return "made of", batch

    def add_actor(self, label):
        rng, engine = self.rng, self.engine
        action, skip, calls = rng.choice(ACTIONS), rng.random() < 0.3, iter(range(rng.randint(1, 3)))
        union = []
        for name in rng.sample(COUNTED + IN_EPOCH[2:], rng.choice([1, 1, 2, 3])):
            event_filter = random_filter(rng)
            union.append(self.events[name](**event_filter) if event_filter else self.events[name])
        event = union[0]
        for other in union[1:]:
            event = event | other

        def act():
            self.note(label)
            if next(calls, None) is None:
                return
            if action in ("terminate", "terminate_epoch"):
                getattr(engine, action)(skip)
            elif action == "interrupt":
                engine.interrupt()
            elif action == "set_data" and self.kind != "none":
                self.data_was_set = True
                engine.set_data([10, 11, 12])
            elif action == "remove":
                handle.remove()
            elif action == "add":
                engine.add_event_handler(self.events[union[0].name], self.note, f"added by {label}")
            elif action == "raise":
                raise KeyError(label)
            elif action == "tick":
                engine.state.ticks += 1
                engine.fire_event(self.tick)

        handle = engine.add_event_handler(event, rng.choice([act, lambda engine: act()]))

    def run(self, limit):
        data = make_data(self.kind, self.length)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                self.engine.run(data, epoch_length=self.epoch_length, **{self.limit: limit})
            except (KeyError, ValueError, RuntimeError) as error:
                self.trace.append(("raised", type(error)))
                return False
        self.trace.append(("returned", bool(caught), dict(self.engine.state_dict())))
        return True


def play(library, seed):
    program = Program(library, seed)
    engine, state, rng = program.engine, program.engine.state, program.rng
    limit = rng.randint(1, 4) if program.limit == "max_epochs" else rng.randint(1, 15)
    for _ in range(8):
        if not program.run(limit):
            break
        if engine.last_event_name == program.events.INTERRUPT:
            continue
        move = rng.choice(["again", "further", "start over", "load"])
        at_epoch_end = state.iteration == state.epoch * (state.epoch_length or 0)
        if move == "start over":
            state.max_epochs = state.max_iters = None
        elif move == "load" and state.epoch_length and not engine.should_terminate and not program.data_was_set:
            # ignite feeds a resumed run from the start of the data, so resume only where that is right.
            positions = range(limit * state.epoch_length if program.limit == "max_epochs" else limit)
            if program.kind in ("list", "unsized"):
                period = program.length * state.epoch_length
                positions = positions[::period]
            engine.load_state_dict({**engine.state_dict(), "iteration": rng.choice(positions)})
        elif move == "further" and at_epoch_end:
            limit += rng.randint(1, 3)
        elif not at_epoch_end and not engine.should_terminate:
            state.max_epochs = state.max_iters = None
    return program.trace


@pytest.mark.parametrize("first_seed", range(0, 1500, 500))
def test_random_programs_leave_the_same_trace(first_seed):
    seen = Counter()
    for seed in range(first_seed, first_seed + 500):
        ours, theirs = play(trackhub, seed), play(ignite.engine, seed)
        assert ours == theirs, f"seed {seed}"
        seen.update(entry[1] for entry in ours)
    for name in (*COUNTED, *UNCOUNTED, "TERMINATE_SINGLE_EPOCH", "EXCEPTION_RAISED", "TICK"):
        assert seen[name] > 10, f"the programs hardly reach {name}"
