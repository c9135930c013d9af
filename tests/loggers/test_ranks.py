"""Values across ranks. The cases run on two real gloo ranks, all in one launch of this file."""

import signal
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import trackhub
from tests.checkpoints.test_sharded import build, data
from tests.helpers import curve
from tests.training.forked_ranks import launch, run_on_ranks
from tests.training.toys import echo
from trackhub import Events, TrackhubWarning, distributed
from trackhub.distributed import all_reduce, barrier, get_rank
from trackhub.loggers.setup import means, schedule


def spread(local, placement):
    return DTensor.from_local(torch.tensor(local), init_device_mesh("cpu", (2,)), [placement])


def read(folder):
    barrier()
    return trackhub.read_run(folder)


def curves(folder):
    run = read(folder)
    return {key: curve(run, key) for key in run.scalars}


def a_dtensor_is_logged_whole_or_refused():
    part, rows = spread(1.0 + 2 * get_rank(), Partial("avg")), spread([[1.0, 2.0]], Shard(0))
    same = spread([[0.5, 1.0]], Replicate())
    with warnings.catch_warnings(record=True, action="always") as told, trackhub.HubLogger(run_dir="parts") as logger:
        logger.log_metrics({"part": part, "norm": rows.norm(), "same": same.sum(), "vector": same[0]}, 1)
        for key, tensor in {"rows": rows, "same": same}.items():
            logger.log_histogram(key, tensor, 1)
            logger.log_image(key, tensor, 1)
    assert sum("only a part" in str(each.message) for each in told) == [4, 0][get_rank()]
    assert curves("parts") == {"same": [(1, 1.5)], "vector/0": [(1, 0.5)], "vector/1": [(1, 1)]}
    assert list(read("parts").histograms) == list(read("parts").images) == ["same"]


def the_helpers_never_log_one_ranks_part_of_a_loss():
    engine = echo()
    trackhub.setup_common_training_handlers(engine, output_names=["average"], with_pbars=False)
    with warnings.catch_warnings(action="ignore"), trackhub.setup_logging(engine, run_dir="loss"):
        engine.run([spread(1.0 + 2 * get_rank(), Partial("avg"))])
    assert curves("loss") == {"training/average": [(1, 2)], "training/loss": [(1, 2)]}


def a_transform_on_every_rank_may_reduce():
    def transform(loss):
        return {"sum": all_reduce(loss), "parts": [spread(loss, Partial("avg"))]}

    engine = echo()
    with trackhub.HubLogger(run_dir="every") as logger:
        logger.attach_output_handler(engine, Events.ITERATION_COMPLETED, "a", None, transform, every_rank=True)
        engine.run([1.0 + get_rank()])
    engine.run([1.0])  # Closing has detached it on every rank.
    assert curves("every") == {"a/sum": [(1, 3)], "a/parts/0": [(1, 1.5)]}


def a_reduction_on_rank_0_alone_raises():
    engine = echo()
    with trackhub.HubLogger(run_dir="alone") as logger:
        logger.attach_output_handler(engine, Events.ITERATION_COMPLETED, "a", output_transform=all_reduce)
        if get_rank() == 0:
            with pytest.raises(RuntimeError, match="every_rank=True"):
                engine.run([1.0])
            with pytest.raises(RuntimeError, match="barrier needs every rank"):
                distributed.one_rank_only(with_barrier=True)(barrier)()
    assert all_reduce(1) == 2


def a_handler_that_needs_all_ranks_and_has_one_is_left_out():
    model, engine = build("fsdp2")[0], echo()
    if get_rank() == 0:
        with mock.patch.object(distributed, "ROLL_CALL_SECONDS", 0.05), trackhub.HubLogger(run_dir="lone") as logger:
            logger.attach(engine, trackhub.WeightsScalarHandler(model, tag="lone"), Events.ITERATION_COMPLETED)
            with pytest.warns(TrackhubWarning, match="attach it on every rank"):
                engine.run([0, 0])
    assert curves("lone") == {}


def weights_and_gradients_are_those_of_the_whole_model(kind):
    def logged(layout):
        model, optimizer = build(layout)
        trainer = trackhub.create_supervised_trainer(model, optimizer, nn.MSELoss())
        handlers = [trackhub.WeightsScalarHandler, trackhub.WeightsHistHandler]
        if kind != "fsdp1":
            handlers += [trackhub.GradsScalarHandler, trackhub.GradsHistHandler]
        with trackhub.HubLogger(run_dir=f"{kind}-{layout}") as logger:
            for handler in handlers:
                logger.attach(trainer, handler(model), Events.STARTED | Events.ITERATION_COMPLETED)
            trainer.run(data(3))
        run = read(f"{kind}-{layout}")
        extents = {
            key: [(sum(h.counts), h.edges[0], h.edges[-1]) for h in all_] for key, all_ in run.histograms.items()
        }
        numbers = {key: series.values.tolist() for key, series in run.scalars.items()} | extents
        assert len(numbers) == 4 * len(handlers)
        return {key: torch.tensor(values) for key, values in numbers.items()}

    torch.testing.assert_close(logged(kind), logged("plain"))
    if kind == "fsdp1":
        with pytest.raises(ValueError, match="use_orig_params=True"):
            trackhub.GradsHistHandler(build(kind)[0])


def the_mean_over_ranks_is_logged_without_waiting_for_a_slow_rank():
    def step(engine, number):
        while get_rank() == 1 and number == 4 and not Path("ahead").exists():
            time.sleep(0.01)
        if number == 5:
            Path("ahead").touch()  # Rank 0 is past the step that rank 1 has yet to log.
        return {"loss": torch.tensor(number + 2.0 * get_rank()), "more": {"part": float(get_rank())}}

    engine, optimizer = trackhub.Engine(step), build("plain")[1]
    with trackhub.setup_logging(engine, optimizer, log_every_iters=2, run_dir="mean"):
        engine.run([1, 2, 3, 4, 5])
    assert curves("mean") == {
        "training/loss": [(2, 3), (4, 5), (5, 6)],
        "training/more/part": [(2, 0.5), (4, 0.5), (5, 0.5)],
        "lr/group_0": [(2, 0.05), (4, 0.05), (5, 0.05)],
    }


def what_cannot_be_averaged_does_not_pass_for_a_mean():
    engine = trackhub.Engine(lambda engine, batch: batch())
    steps = [lambda: {"a": 1.0}, lambda: {"a": 2.0, "z": 1j} if get_rank() == 0 else {"b": 1.0, "c": 1.0}]
    steps += [lambda: {"a": 3.0}, lambda: 1 / 0]
    logging = partial(trackhub.setup_logging, engine, log_every_iters=2, mean_over_ranks=True, run_dir="uneven")
    patient = mock.patch.object(means, "ENDING_WAIT", 60)
    with warnings.catch_warnings(action="ignore"), patient, pytest.raises(ZeroDivisionError), logging():
        engine.run(steps)
    assert curves("uneven") == {"training/rank_0/a": [(2, 2)], "training/a": [(3, 3)]}


def a_killed_run_gets_no_curve_of_one_ranks_values():
    engine = trackhub.Engine(lambda engine, batch: batch or sys.exit(128 + signal.SIGTERM))
    with pytest.raises(SystemExit), trackhub.setup_logging(engine, log_every_iters=2, run_dir="killed") as logger:
        engine.add_event_handler(Events.ITERATION_STARTED(once=3), lambda: logger.flush())
        barrier()
        engine.run([1.0, 2.0, None] if get_rank() else [1.0, 2.0, 3.0, None])
    assert curves("killed") == {"training/loss": [(2, 2)]}


def a_step_that_rank_0_logs_by_its_clock_is_a_mean_too():
    def step(engine, number):
        barrier()
        clock.now += 6 * (get_rank() == 0 and number == 103)
        if number == 106:
            logger.flush()  # The other rank answers while it is waiting for this one.
        return number + 2.0 * get_rank()

    engine, clock = trackhub.Engine(step), SimpleNamespace(now=0)
    with mock.patch.object(schedule, "monotonic", lambda: clock.now):
        with trackhub.setup_logging(engine, run_dir="clock") as logger:
            engine.run(range(1, 109))
        assert curves("clock") == {"training/loss": [(step, step + 1) for step in (*range(1, 101), 103, 108)]}


def without_the_mean_it_is_rank_0s_loss():
    engine = echo()
    with trackhub.setup_logging(engine, mean_over_ranks=False, run_dir="own"):
        engine.run([1.0 + get_rank()])
    assert curves("own") == {"training/loss": [(1, 1)]}


def a_helper_on_rank_0_alone_holds_up_no_step_and_does_not_confuse_the_next():
    def train(folder):
        engine = echo()
        with trackhub.setup_logging(engine, run_dir=folder):
            engine.run([1.0 + get_rank()] * 2)

    if get_rank() == 0:
        with warnings.catch_warnings(action="error"), mock.patch.object(means, "ARRIVAL_WAIT", 0.05):
            train("solo")
    assert curves("solo") == {"training/loss": [(1, 1), (2, 1)]}
    train("joint")
    assert curves("joint") == {"training/loss": [(1, 1.5), (2, 1.5)]}


CASES = {
    **{
        case.__name__: case
        for case in (
            a_dtensor_is_logged_whole_or_refused,
            a_killed_run_gets_no_curve_of_one_ranks_values,
            the_helpers_never_log_one_ranks_part_of_a_loss,
            a_transform_on_every_rank_may_reduce,
            a_reduction_on_rank_0_alone_raises,
            a_handler_that_needs_all_ranks_and_has_one_is_left_out,
            the_mean_over_ranks_is_logged_without_waiting_for_a_slow_rank,
            what_cannot_be_averaged_does_not_pass_for_a_mean,
            a_step_that_rank_0_logs_by_its_clock_is_a_mean_too,
            without_the_mean_it_is_rank_0s_loss,
            a_helper_on_rank_0_alone_holds_up_no_step_and_does_not_confuse_the_next,
        )
    },
    **{
        f"whole_model-{kind}": partial(weights_and_gradients_are_those_of_the_whole_model, kind)
        for kind in ("fsdp2", "parallel", "fsdp1", "fsdp1_original")
    },
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return launch("tests.loggers.test_ranks", tmp_path_factory.mktemp("values"))


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(outcomes, case):
    seen = outcomes.get(case, ["not reached"])
    assert seen == ["ok"] * 2, "\n".join(seen)


def test_alone_the_mean_is_the_value():
    engine = echo()
    with trackhub.setup_logging(engine, log_every_iters=2, mean_over_ranks=True, run_dir="run"):
        engine.run([1.0, 2.0, 3.0])
    assert curves("run") == {"training/loss": [(2, 2), (3, 3)]}


if __name__ == "__main__":
    build("plain")  # An optimizer imports much, which the ranks then inherit.
    run_on_ranks(2, CASES)
