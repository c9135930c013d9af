"""An experiment whose factory shards the model. The cases run on two real gloo ranks."""

from pathlib import Path

import pytest
import torch

import trackhub
from tests.experiment.project import FACTORIES, write_project
from tests.training.forked_ranks import launch, run_on_ranks
from trackhub import Events, read_run
from trackhub.cli.main import main

SHARDED = """
def sharded(hidden, parts):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = network(hidden)
    for part in [model[0], model][:parts]:
        fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
    return model
"""
# The ranks have 3 and 2 batches of validation.
FLAGS = ["--dataset.eval_batch_size", "5", "--misc.cuda", "false", "--optimizer.grad_clip", "0.5"]
FLAGS += ["--dataset.batch_size", "7"]
FLAGS += ["--optimizer.name", "sgd", "--engine.save_every_iters", "3", "--exp.resume", "auto"]


def flags(folder, parts=2):
    return [*FLAGS, "--exp.dir", folder, "--model.network.import", "toy:sharded", "--model.network.parts", str(parts)]


def values(folder):
    curves = read_run(folder).scalars
    return {key: torch.tensor(series.values.tolist()) for key, series in curves.items() if "time/" not in key}


def it_learns_what_ddp_does_and_resumes_exactly():
    def fail(trainer, model, logger):
        logger.attach(trainer, trackhub.WeightsScalarHandler(model, whitelist=["network.3"]), Events.STARTED)
        trainer.add_event_handler(Events.ITERATION_STARTED(once=7), lambda: 1 / 0)

    options = "project/options.yaml"
    assert main(["run", options, *FLAGS, "--exp.dir", "ddp"]) == main(["run", options, *flags("whole")]) == 0
    with pytest.raises(ZeroDivisionError):
        trackhub.run_experiment(options, flags("resumed"), setup=fail)
    torch.distributed.barrier()
    assert main(["run", options, *flags("resumed")]) == 0
    assert Path("whole/checkpoints/best_loss.pt").is_dir()
    whole, resumed = values("whole"), values("resumed")
    torch.testing.assert_close(whole, values("ddp"))
    torch.testing.assert_close({key: resumed[key] for key in whole}, whole, rtol=0, atol=0)
    assert len(resumed) == len(whole) + 2


def a_model_that_is_only_partly_sharded_is_refused():
    with pytest.raises(ValueError, match=r"network\.1\.weight is not"):
        trackhub.run_experiment("project/options.yaml", flags("partly", parts=1))


CASES = [it_learns_what_ddp_does_and_resumes_exactly, a_model_that_is_only_partly_sharded_is_refused]


def test_on_two_ranks_and_then_evaluated_in_one_process(tmp_path):
    outcomes = launch("tests.experiment.test_sharded", tmp_path)
    for case in CASES:
        assert outcomes[case.__name__] == ["ok"] * 2, "\n".join(outcomes[case.__name__])
    overrides = {"exp.dir": "whole", "exp.resume": "last", "dataset.train_split": None}
    alone = trackhub.run_experiment("project/options.yaml", overrides).metrics
    assert alone["loss"] == pytest.approx(values("whole")["validation/loss"][-1].item(), rel=1e-5)


if __name__ == "__main__":
    write_project(Path("project"))
    Path("project/toy.py").write_text(FACTORIES + SHARDED)
    torch.optim.SGD([torch.zeros(1)])  # An optimizer imports much, which the ranks then inherit.
    run_on_ranks(2, {case.__name__: case for case in CASES})
