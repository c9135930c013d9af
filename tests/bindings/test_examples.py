import runpy
from pathlib import Path

import pytest
import torch

import trackhub
from tests.bindings.shared import curves
from tests.quiet import ROOT

OLD = {"with_torchnet": "torchnet", "with_bootstrap": "bootstrap"}
LOOPS = ("with_accelerate", "with_fabric", "with_plain_loop")


@pytest.mark.parametrize("example", sorted((ROOT / "examples" / "engines").glob("*.py")), ids=lambda path: path.stem)
def test_the_example_learns_and_leaves_one_finished_run(example):
    if example.stem in OLD:
        pytest.importorskip(OLD[example.stem])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        runpy.run_path(str(example), run_name="__main__")
    (run_dir,) = Path("runs").iterdir()
    found = curves(run_dir)
    assert trackhub.read_run(run_dir).status == "finished"
    assert found["training/loss"][24] < found["training/loss"][4]
    if example.stem not in LOOPS:
        assert list(found["validation/loss"]) == [8, 16, 24]
        assert list(found["lr/group_0"]) == list(found["training/loss"]) == [4, 8, 12, 16, 20, 24]
