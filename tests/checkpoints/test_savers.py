import os
import sys
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import trackhub
from trackhub import Checkpoint, DiskSaver, Engine, Events, LoggerSaver


def save_three(saver):
    model = nn.Linear(1, 1)
    engine = Engine(lambda engine, batch: nn.init.constant_(model.bias, batch))
    checkpoint = Checkpoint({"model": model}, saver)
    engine.add_event_handler(Events.ITERATION_COMPLETED, checkpoint)
    engine.run([10, 20, 30])
    return checkpoint


def test_a_folder_must_exist_or_be_made_and_hold_no_checkpoints():
    with pytest.raises(ValueError, match="no folder"):
        DiskSaver("deep/down", create_dir=False)
    DiskSaver("deep/down")({"step": 1}, "one.pt")
    with pytest.raises(ValueError, match="require_empty=False"):
        DiskSaver("deep/down")
    assert torch.load("deep/down/one.pt") == {"step": 1}


def test_a_checkpoint_is_an_ordinary_file_that_can_be_mapped():
    path = save_three(DiskSaver("saved")).last_checkpoint
    Path("ordinary").touch()
    assert path.stat().st_mode == Path("ordinary").stat().st_mode
    assert torch.load(path, mmap=True)["bias"] == 30


def test_options_reach_torch_save_and_the_older_format_is_found_again():
    path = save_three(DiskSaver("saved", _use_new_zipfile_serialization=False)).last_checkpoint
    assert not path.read_bytes().startswith(b"PK")
    assert Checkpoint({"model": nn.Linear(1, 1)}, DiskSaver("saved", require_empty=False)).last_checkpoint == path
    assert torch.load(path)["bias"] == 30


@pytest.mark.parametrize(("save_on_rank", "written"), [(0, []), (1, ["saved"])])
def test_only_the_chosen_rank_touches_the_disk(monkeypatch, save_on_rank, written):
    monkeypatch.setenv("RANK", "1")
    save_three(DiskSaver("saved", save_on_rank=save_on_rank))
    assert os.listdir() == written


@pytest.mark.parametrize("dirname", [None, "saved"])
def test_every_checkpoint_reaches_a_logger_as_an_artifact(dirname):
    with trackhub.HubLogger(run_dir="run") as logger:
        checkpoint = save_three(LoggerSaver(logger, dirname))
    artifacts = [version for versions in trackhub.read_run("run").artifacts.values() for version in versions]
    assert [(artifact.key, artifact.step) for artifact in artifacts] == [(f"model_{n}.pt", n) for n in (1, 2, 3)]
    assert [torch.load(artifact.path)["bias"] for artifact in artifacts] == [10, 20, 30]
    if dirname:
        assert list(Path(dirname).iterdir()) == [checkpoint.last_checkpoint]
        restarted = Checkpoint(checkpoint.to_save, LoggerSaver(logger, dirname))
        assert restarted.last_checkpoint == Path("saved/model_3.pt")


def test_logger_saver_needs_a_logger():
    with pytest.raises(TypeError, match="log_artifact"):
        LoggerSaver("saved")


@pytest.mark.skipif(sys.platform != "linux", reason="counts the process's writes")
@pytest.mark.parametrize("dirname", [None, "saved"])
def test_a_logger_saver_writes_each_checkpoint_once(dirname):
    model = nn.Linear(1000, 1000)
    with trackhub.HubLogger(run_dir="run", provenance=False) as logger:
        checkpoint = Checkpoint({"model": model}, LoggerSaver(logger, dirname), filename_pattern="last.pt")
        before = psutil.Process().io_counters().write_chars
        for bias in (1, 2):
            nn.init.constant_(model.bias, bias)
            checkpoint(Engine(print))
        written = psutil.Process().io_counters().write_chars - before
    assert 8_000_000 < written < 9_000_000
    assert [torch.load(each.path)["bias"][0] for each in trackhub.read_run("run").artifacts["last.pt"]] == [1, 2]
