"""One script on torch's writer and on ours, compared by what TensorBoard's own reader finds."""

import inspect
import io
import re
import wave
from dataclasses import astuple
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
import torch.utils.tensorboard
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import STORE_EVERYTHING_SIZE_GUIDANCE, EventAccumulator
from torch.utils.tensorboard.summary import hparams

from tests.helpers import curve, everything_in, identity
from tests.stand_in import OnDevice, reads_on_this_thread
from trackhub import HubLogger, TrackhubWarning, read_run
from trackhub.compat import SummaryWriter

TorchWriter = torch.utils.tensorboard.SummaryWriter
SECRET = "ghp_" + "a1B2c3D4e5" * 4


def events_in(folder):
    return EventAccumulator(str(folder), size_guidance=STORE_EVERYTHING_SIZE_GUIDANCE).Reload()


def scalars_in(folder, tag):
    return [(event.step, event.value) for event in events_in(folder).Scalars(tag)]


def script(writer):
    random = torch.Generator().manual_seed(0)
    pictures = torch.rand(10, 3, 6, 5, generator=random)
    for step in range(3):
        writer.add_scalar("train/loss", 1 / (step + 1), step)
        writer.add_scalar("tensor", torch.tensor([[2.5]], requires_grad=True) * step, torch.tensor(step))
        writer.add_scalar(tag="numpy", scalar_value=np.float32(step), global_step=step + 0.5, walltime=1000.0 + step)
        writer.add_scalars("both", {"a": step, "b": -step}, step)
    writer.add_scalar("no step", float("nan"))
    writer.add_text("notes", "|a|b|\n|-|-|\n|1|<2>|", 1)
    writer.add_histogram("weights", torch.randn(500, generator=random), 1)
    writer.add_histogram("auto", np.arange(100.0), 1, bins="auto", walltime=2000.0)
    writer.add_histogram_raw("raw", 0, 3, 6, 9, 20, [1, 2, 3], [1, 2, 3], 2)
    writer.add_image("chw", pictures[0] * 1.5 - 0.2, 1, walltime=3000.0)
    writer.add_image("hwc", (pictures[1].permute(1, 2, 0) * 255).byte().numpy()[::-1], 1, dataformats="HWC")
    writer.add_image("wh", pictures[2, 0], 1, dataformats="WH")
    writer.add_images("batch", pictures, 2)
    writer.add_images("nhwc", pictures[:3, :1].permute(0, 2, 3, 1).numpy(), 2, dataformats="NHWC")
    writer.add_image_with_boxes("boxes", torch.ones(3, 40, 40), torch.tensor([[5, 20, 30, 35]]), 1, labels=["cat"])
    figure = Figure(figsize=(1, 1))
    figure.add_subplot().plot([1, 2])
    writer.add_figure("figure", figure, 1)
    writer.add_audio("tone", torch.linspace(-1, 1, 80)[None], 1, sample_rate=8000)
    writer.add_hparams({"lr": 0.1, "optimizer": "sgd"}, {"final": 0.9}, run_name="trial")
    writer.add_pr_curve("pr", torch.tensor([0, 1]), torch.tensor([0.2, 0.7]), 1)
    writer.add_mesh("mesh", torch.zeros(1, 3, 3))
    writer.add_embedding(torch.eye(2), ["a", "b"])
    writer.add_graph(torch.nn.Linear(2, 1), torch.ones(1, 2))
    for summary in hparams({"gamma": 0.99}, {"reward": 0}):
        writer.file_writer.add_summary(summary)
    writer.flush()
    writer.close()


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("writers")
    script(TorchWriter(folder / "theirs", max_queue=1000))
    script(SummaryWriter(folder / "ours", max_queue=1000))
    return folder / "theirs", folder / "ours"


def test_every_method_has_torchs_arguments():
    for name in [name for name in vars(TorchWriter) if name.startswith("add_")] + ["__init__"]:
        theirs, ours = (inspect.signature(getattr(kind, name)).parameters for kind in (TorchWriter, SummaryWriter))
        assert [(item.name, item.default) for item in ours.values()] == [
            (item.name, item.default) for item in theirs.values()
        ]


def test_tensorboard_has_every_tag_and_folder_and_the_same_scalars(both):
    theirs, ours = map(events_in, both)
    for kind, tags in theirs.Tags().items():
        assert set(tags) <= set(ours.Tags()[kind]) if isinstance(tags, list) else tags == ours.Tags()[kind]
    for tag in theirs.Tags()["scalars"]:
        np.testing.assert_equal(scalars_in(both[1], tag), scalars_in(both[0], tag))
    assert [event.wall_time for event in ours.Scalars("numpy")] == [1000, 1001, 1002]
    for folder, tag in [("both_a", "both"), ("both_b", "both"), ("trial", "final")]:
        assert scalars_in(both[1] / folder, tag) == scalars_in(both[0] / folder, tag)
    assert (both[1] / "projector_config.pbtxt").read_text() == (both[0] / "projector_config.pbtxt").read_text()


def test_tensorboard_has_the_same_media(both):
    theirs, ours = map(events_in, both)

    def pixels(events, tag):
        return np.asarray(PIL.Image.open(io.BytesIO(events.Images(tag)[0].encoded_image_string)).convert("RGB"), int)

    def samples(events):
        with wave.open(io.BytesIO(events.Audio("tone")[0].encoded_audio_string)) as sound:
            return [sound.getframerate(), *np.frombuffer(sound.readframes(1000), "<i2").tolist()]

    for tag in theirs.Tags()["images"]:  # Torch cuts a fraction off, where we round.
        np.testing.assert_allclose(pixels(ours, tag), pixels(theirs, tag), atol=1, err_msg=tag)
    np.testing.assert_allclose(samples(ours), samples(theirs), atol=1)
    assert (ours.Images("chw")[0].wall_time, ours.Histograms("auto")[0].wall_time) == (3000, 2000)
    for tag in theirs.Tags()["histograms"]:
        sums = [astuple(events.Histograms(tag)[0].histogram_value)[:5] for events in (theirs, ours)]
        assert sums[1] == pytest.approx(sums[0])
    texts = [events.Tensors("notes/text_summary")[0].tensor_proto.string_val for events in (theirs, ours)]
    assert texts[0] == texts[1]


def test_the_run_has_it_too(both):
    run = read_run(both[1] / "trackhub")
    params = {"lr": 0.1, "optimizer": "sgd", "gamma": 0.99}
    assert (run.status, run.params, run.summary) == ("finished", params, {"final": 0.9})
    assert (curve(run, "both/b"), curve(run, "numpy")) == ([(0, 0), (1, -1), (2, -2)], identity(range(3)))
    assert sorted(run.images) == ["batch", "boxes", "chw", "figure", "hwc", "nhwc", "wh"]
    assert (run.histograms["raw"][0].edges, run.histograms["raw"][0].counts) == ([0, 1, 2, 3], [1, 2, 3])


def test_a_batch_of_videos_is_tiled():
    import av

    with SummaryWriter("logs") as writer:
        writer.add_video("play", torch.rand(3, 4, 3, 8, 8), 1, fps=8)
    (video,) = read_run("logs/trackhub").videos["play"]
    with av.open(video.path) as file:
        assert [(frame.height, frame.width) for frame in file.decode()] == [(8, 32)] * 4


def test_a_scalar_on_a_device_is_not_waited_for():
    with SummaryWriter("runs/exp/1") as writer:
        before = reads_on_this_thread()
        writer.add_scalar("loss", OnDevice(torch.tensor(1.5)), 1)
        assert reads_on_this_thread() == before
        writer.flush()
        assert scalars_in("runs/exp/1", "loss") == [(1, 1.5)]
    assert read_run("runs/exp/1/trackhub").name == "exp/1"


def test_purge_step_is_a_rewind():
    for purge_step, steps in [(None, range(6)), (3, range(3, 5))]:
        with SummaryWriter("logs", purge_step=purge_step) as writer:
            for step in steps:
                writer.add_scalar("loss", step, step)
    assert curve("logs/trackhub", "loss") == scalars_in("logs", "loss") == identity(range(5))


def test_writers_share_a_folder_and_a_closed_one_opens_again(capsys):
    first, second = SummaryWriter("logs"), SummaryWriter("./logs")
    first.add_scalar("a", 1, 1)
    first.close()
    second.add_scalar("b", 1, 1)
    assert read_run("logs/trackhub").status == "running"
    second.close()
    first.add_scalar("a", 2, 2)
    with pytest.raises(OSError), first:
        raise OSError
    run = read_run("logs/trackhub")
    assert (curve(run, "a"), curve(run, "b"), run.status) == (identity([1, 2]), identity([1]), "failed")
    assert capsys.readouterr().err.count("trackhub:") == 1


@pytest.mark.parametrize("variable", [("TRACKHUB_DELIVERY", "manual"), ("RANK", "1")], ids=str)
def test_event_files_are_written_where_the_logger_does_not_deliver(variable, monkeypatch):
    monkeypatch.setenv(*variable)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("trackhub.loggers.base.get_rank", lambda: int(variable[0] == "RANK"))
    with SummaryWriter("logs") as writer:
        writer.add_scalar("loss", 1, 1)
        writer.add_text("note", f"my token is {SECRET}")
        writer.add_hparams({"api_key": SECRET}, {})
    assert scalars_in("logs", "loss") == [(1, 1)]
    assert SECRET.encode() not in everything_in("logs")


def test_a_folder_that_another_process_records(monkeypatch):
    monkeypatch.setattr("trackhub.journal.writer.LOCK_WAIT", 0)
    other = HubLogger(run_dir="logs/trackhub")
    with pytest.warns(TrackhubWarning, match="another process"), SummaryWriter("logs") as writer:
        writer.add_scalar("loss", 1, 1)
    other.close()
    assert scalars_in("logs", "loss") == curve(next(Path("runs").iterdir()), "loss") == [(1, 1)]


def test_several_trials_on_one_writer_are_said_to_replace_each_other():
    with SummaryWriter("logs") as writer:
        writer.add_hparams({"lr": 1}, {"score": 1})
        with pytest.warns(TrackhubWarning, match="other values"):
            writer.add_hparams({"lr": 2}, {"score": 2})


def test_a_table_of_settings_is_masked_and_the_host_is_no_part_of_the_name():
    with SummaryWriter(comment="-lr") as writer:
        writer.add_text("settings", "|password|value|\n|-|-|\n|db_password|hunter2hunter2|\n|token|the|\n|lr|0.1|")
    run = read_run(writer.logger.run_dir)
    writer.close()
    assert run.texts["settings"][0].text == "|password|value|\n|-|-|\n|db_password|***|\n|token|the|\n|lr|0.1|"
    assert re.fullmatch(r"\w{5}_[0-9-]{8}-lr", run.name)


def test_a_wrong_format_is_named():
    with SummaryWriter("logs") as writer, pytest.raises(ValueError, match=r"'CHW'.*\(4, 4\)"):
        writer.add_image("image", torch.ones(4, 4))


def test_a_second_training_in_a_folder_is_a_new_run():
    for value in (1, 2):
        with SummaryWriter("again") as writer:
            writer.add_scalar("loss", value, 1)
            writer.add_scalar("loss", value, 2)
    assert curve("again/trackhub~1", "loss") == [(1, 1), (2, 1)]
    assert curve("again/trackhub", "loss") == [(1, 2), (2, 2)]


def test_a_script_that_died_goes_on_to_one_clean_curve():
    with pytest.raises(KeyboardInterrupt), SummaryWriter("logs") as writer:
        for step in range(1, 6):
            writer.add_scalar("loss", 1, step)
        raise KeyboardInterrupt
    with SummaryWriter("logs") as writer:
        writer.add_scalar("loss", 2, 4)
    assert curve("logs/trackhub", "loss") == [(1, 1), (2, 1), (3, 1), (4, 2)]


def test_every_value_at_a_step_counts_also_after_a_writer_opens_again():
    writer = SummaryWriter("logs")
    for _ in range(2):
        writer.add_scalar("return", 1)
        writer.add_scalar("return", 2, 1)
        writer.close()
    assert curve("logs/trackhub", "return") == [(0, 1), (0, 1), (1, 2), (1, 2)]
