import io
import math
import random
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugin_util import markdown_to_safe_html

from tests.backends.readers import files_below, read_tensorboard, served_by_tensorboard, sessions_in_tensorboard
from tests.helpers import curve, log_steps, points
from tests.servers import tensorboard_server, wait_for
from trackhub import Engine, Scalars, TensorboardLogger, TrackhubWarning, setup_tb_logging
from trackhub.backends.tensorboard import TensorboardBackend
from trackhub.backends.tensorboard.events import scalar_encoder
from trackhub.cli.main import main
from trackhub.testing import BackendContract


class TestContract(BackendContract):
    lacks = {"labels", "source"}

    def make_backend(self, folder):
        return TensorboardBackend()

    def read_back(self, folder, run):
        stored = read_tensorboard(run.path / "tensorboard")
        for text in stored.texts:  # Inside the run folder, an artifact is named and not copied.
            if text.startswith(str(run.path / "blobs")):
                stored.files |= files_below(Path(text).parent)
        return stored


@pytest.mark.parametrize("loader", ["true", "false"])
def test_both_servers_show_what_read_run_does_after_resumes(tmp_path, loader):
    for value, steps, epochs in [(1, range(1, 151), [1, 2, 3]), (2, range(101, 131), []), (3, [130, 131], [3])]:
        with TensorboardLogger("tb", run_dir="run") as logger:
            logger.log_params({"attempt": value})
            logger.log_params({f"from {value}": "yes"})
            logger.log_metrics({"at start": value}, 0)
            for step in steps:
                logger.log_metrics({"loss": value}, step)
            for epoch in epochs:
                logger.log_metrics({"accuracy": value}, epoch)
    expected = {key: curve("run", key) for key in ("at start", "loss", "accuracy")}
    assert len(expected["loss"]) == 131 and expected["accuracy"] == [(1, 1), (2, 1), (3, 3)]
    assert {key: points(read_tensorboard("tb"), key) for key in expected} == expected
    with tensorboard_server(tmp_path / "tb", loader) as server:
        wait_for(lambda: {key: served_by_tensorboard(server, key) for key in expected} == expected, 60)
        params = {"attempt": 3, "from 1": "yes", "from 2": "yes", "from 3": "yes"}
        wait_for(lambda: sessions_in_tensorboard(server) == [(params, "STATUS_SUCCESS")], 30)


def test_many_calls_of_log_params_take_room_in_proportion():
    sizes = []
    for calls in (30, 300):
        with TensorboardLogger(f"tb{calls}") as logger:
            for index in range(calls):
                logger.log_params({f"trial{index}": index})
        assert read_tensorboard(f"tb{calls}").params == {f"trial{index}": index for index in range(calls)}
        sizes.append(sum(map(len, files_below(f"tb{calls}").values())))
    assert sizes[1] < 12 * sizes[0]


def test_the_writer_is_within_reach():
    with TensorboardLogger("tb") as logger:
        logger.writer.add_scalar("direct", 1, 1)
        logger.add_scalar("through the logger", 2, 2)
        log_steps(logger, [3])
    stored = read_tensorboard("tb")
    assert [points(stored, key) for key in ("direct", "through the logger", "loss")] == [[(1, 1)], [(2, 2)], [(3, 3)]]


def test_artifacts_are_copied_to_a_log_dir_of_their_own():
    Path("model.pt").write_text("weights")
    with TensorboardLogger("tb") as logger:
        logger.log_artifact("model.pt", name="../best", step=3)
    ((path, content),) = read_tensorboard("tb").files.items()
    assert path.endswith("/step_3/model.pt") and content == b"weights"


def test_wrong_settings_raise_at_the_call():
    Path("file").touch()
    for error, options in [
        (ValueError, {"log_dir": "file"}),
        (ValueError, {"log_dir": "s3://b"}),
        (TypeError, {"logdir": "x"}),
    ]:
        with pytest.raises(error, match="log_dir"):
            TensorboardLogger(**options)


def test_scalar_events_are_what_protobuf_would_make_of_them():
    rng = random.Random(0)
    for _ in range(200):
        tags = tuple(f"{index}é" * rng.randint(1, 80) for index in range(rng.randint(0, 5)))
        values = {tag: rng.choice([rng.gauss(0, 9), 1e39, -1e39, 1e-46, math.inf, 0.0, 3e38]) for tag in tags}
        record = Scalars(rng.uniform(0, 2e9), rng.choice([0, 127, 128, -5, 2**62, rng.randrange(10**7)]), values)
        summary = {"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]}
        expected = Event(wall_time=record.time, step=record.step, summary=summary)
        assert Event.FromString(scalar_encoder(tags)(record)) == expected


def tensors(tag, log_dir="tb"):
    """As the server's Python loader has them."""
    return plugin_event_accumulator.EventAccumulator(log_dir, {"tensors": 0}).Reload().Tensors(tag)


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
def test_all_values_at_one_step_arrive_with_no_restart_notice(caplog):
    logged = [(5, 1), (5, 2), (9, 3), (9, 4), (9, 5), (7, 6)]
    with TensorboardLogger("tb") as logger:
        for step, value in logged:
            logger.log_metrics({"return": value}, step)
            logger.log_metrics({"loss": value}, 100 + value)
    assert points(read_tensorboard("tb"), "return") == logged
    assert [event.step for event in tensors("return")] == [step for step, _ in logged]
    assert "restart" not in caplog.text


@pytest.mark.parametrize("loader", ["true", "false"])
def test_a_rewind_drops_abandoned_points_on_every_axis_and_a_baseline_drops_none(tmp_path, loader):
    def train(logger, steps, value):
        for step in steps:
            logger.log_metrics({"loss": value}, step)
            if step % 10 == 0:
                logger.log_metrics({"by epoch": value}, step // 10)
                logger.log_metrics({"validation": value}, step)

    for steps, value in ((range(1, 48), 1), (range(26, 29), 2)):
        trainer = Engine(lambda *_: None)
        with setup_tb_logging("tb", trainer, run_dir="run") as logger:
            logger.log_metrics({"validation": 7}, 0)
            if value == 2:
                logger.rewind(25, key="loss")
            train(logger, steps, value)
    expected = {key: curve("run", key) for key in ("loss", "by epoch", "validation")}
    assert (expected["by epoch"], expected["validation"]) == ([(1, 1), (2, 1)], [(0, 7), (10, 1), (20, 1)])
    assert {key: points(read_tensorboard("tb"), key) for key in expected} == expected
    with tensorboard_server(tmp_path / "tb", loader) as server:
        wait_for(lambda: {key: served_by_tensorboard(server, key) for key in expected} == expected, 60)


def test_markdown_is_rendered_where_asked_for_and_cells_never():
    with TensorboardLogger("tb") as logger:
        logger.log_text("asked", "**bold**", 1, markdown=True)
        logger.log_text("plain", "**bold**", 1)
        logger.log_table("table", [{"a|b": "**x** <i>\n\n# y"}], 1)
    asked, plain, table = (
        markdown_to_safe_html(tensors(f"{key}/text_summary")[0].tensor_proto.string_val[0])
        for key in ("asked", "plain", "table")
    )
    assert (asked, plain) == ("<p><strong>bold</strong></p>", "<pre>**bold**</pre>")
    assert "<th>a|b</th>" in table and "<td>**x** &lt;i&gt;<br><br># y</td>" in table


def test_a_second_run_in_one_log_dir_is_warned_of_once():
    TensorboardLogger("tb", run_dir="first").close()
    with pytest.warns(TrackhubWarning, match="log_dir of its own") as caught:
        for run_dir in ("second", "second", "first"):
            TensorboardLogger("tb", run_dir=run_dir).close()
    assert len(caught) == 1


@pytest.mark.parametrize(("log_dir", "flags"), [(None, []), ("elsewhere", ["--verify"])])
def test_deleted_event_files_are_written_again_with_the_failure(log_dir, flags):
    with pytest.raises(ZeroDivisionError), TensorboardLogger(log_dir, run_dir="run", params={"lr": 0.1}) as logger:
        logger.log_metrics({"loss": 1}, 1)
        raise ZeroDivisionError("no batch")
    folder = Path(log_dir or "run/tensorboard")
    shutil.rmtree(folder)
    with pytest.warns(TrackhubWarning, match="sent again"):
        assert main(["sync", "run", *flags]) == 0
    stored = read_tensorboard(folder)
    assert ([point.value for point in stored.scalars["loss"]], stored.params) == ([1], {"lr": 0.1})
    assert stored.status == "failed" and any("ZeroDivisionError: no batch" in text for text in stored.texts)


def test_a_video_plays_as_a_gif():
    pytest.importorskip("av")
    frames = np.arange(3).reshape(3, 1, 1) * np.full((16, 32), 0.5)
    with TensorboardLogger("events") as logger:
        logger.log_video("episode", frames, 1, fps=10)
    stored = read_tensorboard("events")
    (gif,) = [PIL.Image.open(io.BytesIO(image)) for image in stored.images]
    assert (gif.format, gif.size, gif.n_frames, gif.info["duration"]) == ("GIF", (32, 16), 3, 100)
    assert list(stored.files) == ["episode/step_1/video.mp4"]
