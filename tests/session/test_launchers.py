"""Tasks of a launcher that have no process group. `make cluster` tries a real srun."""

import sys
from pathlib import Path

import pytest

import trackhub
from tests.helpers import curve, run_script
from tests.training.toys import echo
from trackhub import distributed
from trackhub.session import tasks

LAUNCHERS = {
    "srun": ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_JOB_ID"),
    "Open MPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"),
    "MPICH": ("PMI_RANK", "PMI_SIZE", "PMI_KVSNAME"),
}


@pytest.fixture(params=LAUNCHERS)
def become(request, monkeypatch):
    def become(index, job="1"):
        for name, value in zip(LAUNCHERS[request.param], (str(index), "3", job), strict=True):
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(tasks, "_jobs_with_own_folders", set())

    monkeypatch.setattr(tasks, "FIRST_TASK_WAIT", 0.01)
    monkeypatch.setattr(distributed, "_tasks_are_ranks", False)
    monkeypatch.setitem(sys.modules, "lightning_fabric", sys.modules.get("lightning_fabric"))
    return become


def log(value, folder):
    with trackhub.HubLogger(run_dir=folder, provenance=False) as logger:
        logger.log_metrics({"task": value})


def logged(folder):
    return [value for _, value in curve(trackhub.read_run(folder), "task")]


def test_tasks_that_share_a_folder_are_one_run_and_the_others_make_their_own(become):
    for index in range(3):
        become(index)
        log(index, "shared")
        log(index, f"own{index}")
    become(1, job="2")
    log(7, "shared")
    assert [logged(folder) for folder in ("shared", "own0", "own1", "own2")] == [[0, 7], [0], [1], [2]]


def test_a_task_0_that_comes_too_late_is_told(become):
    become(1)
    log(1, "shared")
    become(0)
    with pytest.warns(trackhub.TrackhubWarning, match="task 0 records nothing"):
        log(0, "shared")
    assert logged("shared") == [1]


def test_an_engine_that_knows_of_several_ranks_makes_the_tasks_one_run(become):
    become(2)
    assert distributed.get_rank() == 0
    engine = echo()
    engine.world_size = 3
    assert (trackhub.setup_logging(engine).run_dir, distributed.get_rank()) == (None, 2)
    assert not Path("runs").exists()


def test_a_task_that_turns_out_to_be_a_rank_goes_on_recording_only_in_a_folder_that_it_was_given(become):
    become(2)
    engine = echo()
    engine.world_size = 3
    with trackhub.HubLogger(provenance=False) as early, trackhub.HubLogger(run_dir="own", provenance=False) as own:
        with pytest.warns(trackhub.TrackhubWarning, match="rank 2 of one training"):
            early.attach_output_handler(engine, trackhub.Events.COMPLETED, "", None, lambda value: {"task": value})
        own.attach_output_handler(engine, trackhub.Events.COMPLETED, "", None, lambda value: {"task": value})
        engine.run([2])
    assert ([trackhub.read_run(path).scalars for path in Path("runs").glob("2*")], logged("own")) == ([{}], [2])


def test_spawned_processes_share_a_run_or_have_their_own():
    run_script("""
        import time, torch.multiprocessing, trackhub
        from trackhub.session import tasks

        def main(index, launch):
            time.sleep(0.2 * (index == 0))
            for folder, tasks.FIRST_TASK_WAIT in [("shared", 60), (f"own{index}", 0)]:
                with trackhub.HubLogger(run_dir=folder, provenance=False) as logger:
                    logger.log_metrics({"task": launch + index})

        for launch in (10, 20):
            torch.multiprocessing.start_processes(main, [launch], 2, start_method="fork")
    """)
    assert [logged(folder) for folder in ("shared", "own0", "own1")] == [[10, 20], [10, 20], [11, 21]]
