"""The other ranks of a job as guests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.readers import read_tensorboard
from tests.helpers import curve, identity, points, run_script, start_script
from tests.servers import free_port
from trackhub import HubLogger, read_run, read_runs

JOB = """
import os, sys, torch.distributed as dist, trackhub
if sys.argv[1] == "group first":
    dist.init_process_group("gloo")
logger = trackhub.HubLogger({"tensorboard": {"log_dir": "board"}}, every_rank=True, params={"lr": 1})
if not dist.is_initialized():
    dist.init_process_group("gloo")
engine = trackhub.Engine(lambda engine, batch: {"rank": dist.get_rank()})
logger.attach_output_handler(engine, trackhub.Events.ITERATION_COMPLETED, "training", output_transform=dict)
with logger:
    for life in (0, 1):
        for step in range(1 + 2 * life, 5):
            logger.log_metrics({"loss": life}, step)
        dist.barrier()
        if not life:
            logger.rewind(2, key="loss")
    dist.barrier()
    engine.run(range(2))
dist.destroy_process_group()
"""


@pytest.mark.parametrize("order", ["group first", "logger first"])
def test_ranks_find_the_folder_of_rank_0_and_go_back_with_it(order):
    Path("job.py").write_text(JOB)
    rendezvous = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, "job.py", order]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    (run,) = read_runs("runs")
    assert (run.status, run.params) == ("finished", {"lr": 1})
    assert curve(run, "rank_1/training/rank") == [(1, 1), (2, 1)]
    assert curve(run, "loss") == curve(run, "rank_1/loss") == [(1, 0), (2, 0), (3, 1), (4, 1)]
    assert points(read_tensorboard("board"), "rank_1/loss") == curve(run, "rank_1/loss")


def as_rank(rank, local_rank=None):
    local_rank = rank if local_rank is None else local_rank
    return os.environ | {"RANK": str(rank), "LOCAL_RANK": str(local_rank), "WORLD_SIZE": "4", "TRACKHUB_BACKENDS": ""}


def test_a_rank_that_is_ahead_of_rank_0_logs_into_the_coming_attempt():
    script = """
        import sys, trackhub
        with trackhub.HubLogger([], run_dir="run", every_rank=True) as logger:
            for step in range(int(sys.argv[1]), 5):
                logger.log_metrics({"loss": step}, step)
            print(flush=True)
            sys.stdin.read()
    """
    for first in (1, 3):
        with start_script(script, str(first), env=as_rank(1)) as rank:
            rank.stdout.readline()
            with HubLogger([], run_dir="run") as logger:
                logger.rewind(first - 1)
                for step in range(first, 5):
                    logger.log_metrics({"loss": step}, step)
                logger.flush()
                rank.communicate("")
    assert curve("run", "rank_1/loss") == identity(range(1, 5))


def test_each_node_is_sampled_once():
    script = """
        import time, trackhub
        with trackhub.HubLogger([], run_dir="run", every_rank=True, system_metrics=1) as logger:
            while "system/rank_2/cpu_percent" not in trackhub.read_run("run").scalars:
                time.sleep(0.1)
    """
    with HubLogger([], run_dir="run"):
        ranks = [start_script(script, env=as_rank(rank, rank % 2)) for rank in (1, 2, 3)]
        assert [rank.communicate(timeout=300)[1] for rank in ranks] == [""] * 3
    assert [key for key in read_run("run").scalars if key.endswith("/cpu_percent")] == ["system/rank_2/cpu_percent"]


def test_ranks_that_nothing_connects_need_a_folder():
    done = run_script("import trackhub; trackhub.HubLogger([], every_rank=True)", env=as_rank(1))
    assert "give each rank the same run_dir" in done.stderr


WRITER = """
    import os, sys
    from trackhub.compat import SummaryWriter
    with SummaryWriter("tb") as writer:
        print(flush=True)
        sys.stdin.read()
        if os.environ["RANK"] in sys.argv[1]:
            writer.add_scalar("loss", 1, 1)
"""


@pytest.mark.parametrize(
    ("making", "logging", "keys"), [([3], "3", ["loss"]), ([0, 1, 2], "02", ["loss", "rank_2/loss"])]
)
def test_a_drop_in_writer_records_on_whichever_ranks_use_it(making, logging, keys):
    ranks = [start_script(WRITER, logging, env=as_rank(rank)) for rank in making]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        rank.communicate("", timeout=300)
    (run,) = read_runs("tb")
    assert (list(run.scalars), sorted(read_tensorboard("tb").scalars)) == (keys, keys)
