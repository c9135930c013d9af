import io
import itertools
import json
import math
import random
import shutil
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import msgspec
import numpy as np
import PIL.Image
import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.util.tensor_util import make_ndarray

from tests.backends.readers import files_below, read_tensorboard, served_by_tensorboard, sessions_in_tensorboard
from tests.helpers import curve, log_steps, points, run_script
from tests.servers import tensorboard_server, wait_for
from trackhub import Engine, Events, HubLogger, Scalars, TensorboardLogger, TrackhubWarning, read_run, setup_tb_logging
from trackhub.backends.tensorboard import TensorboardBackend
from trackhub.backends.tensorboard.events import scalar_encoder
from trackhub.cli.main import main
from trackhub.delivery.cursor import Cursor
from trackhub.journal.folder import RunFolder
from trackhub.journal.reader import end_position
from trackhub.testing import BackendContract


class TestContract(BackendContract):
    lacks = {"labels", "source"}

    def make_backend(self, folder):
        return TensorboardBackend()

    def read_back(self, folder, run):
        stored = read_tensorboard(run.path / "tensorboard")
        for text in stored.texts:  # Inside the run folder, an artifact is named and not copied.
            if text.startswith("blobs/"):
                stored.files |= files_below((run.path / text).parent)
        return stored


def assert_shows_the_run(log_dir, run_dir):
    """Both Python readers have the curves of `read_run`, with every value of a repeated step."""
    run, stored = read_run(run_dir), read_tensorboard(log_dir)
    expected = {key: sorted(curve(run, key)) for key in run.scalars}
    assert {key: sorted(points(stored, key)) for key in stored.scalars if stored.scalars[key]} == expected
    loaded = plugin_event_accumulator.EventAccumulator(str(log_dir), {"tensors": 0}).Reload()
    for key in stored.scalars:
        found = [(event.step, make_ndarray(event.tensor_proto).item()) for event in loaded.Tensors(key)]
        assert sorted(found) == expected.get(key, []), key


@pytest.mark.parametrize("seed", range(20))
def test_the_readers_follow_any_resume_and_any_repeated_delivery(seed):
    rng, values, checkpoints, cursors, step = random.Random(seed), itertools.count(), [], [], 0
    for attempt in range(5):
        delivery = rng.choice(["thread", "manual"]) if attempt < 4 else "thread"
        logger = HubLogger("tensorboard", run_dir="run", if_exists="continue", provenance=False, delivery=delivery)
        how = rng.choice(["mark", "mark", "rewind", "silent", "adds"]) if attempt else None
        if how == "mark":
            step, state = rng.choice(checkpoints)
            logger.load_state_dict(state)
        elif how in ("rewind", "silent"):
            step = rng.randint(2, step)
            if how == "rewind":
                logger.rewind(step)
        elif how == "adds":
            logger.log_metrics({"score": next(values)}, rng.randint(1, step))
        for _ in range(0 if how == "adds" else rng.randint(4, 9)):
            step += 1
            logger.log_metrics({"loss": next(values), "batch": next(values)}, step)
            for _ in range(rng.randint(0, 2)):
                logger.log_metrics({"return": next(values)}, step // 2)
            logger.log_metrics({"in epoch": next(values), f"only {attempt}": next(values)}, step % 4)
            if step > 1:
                checkpoints.append((step, logger.state_dict()))
            if rng.random() < 0.3 and delivery == "thread":
                logger.flush()
                cursors += [(path, path.read_bytes()) for path in Path("run/delivery").glob("*.json")]
        logger.close(status="killed")
        if delivery == "thread":
            assert_shows_the_run("run/tensorboard", "run")
        if cursors and rng.random() < 0.6:  # As after a kill that came before the cursor was stored.
            path, content = rng.choice(cursors)
            path.write_bytes(content)
            if rng.random() < 0.5:
                assert main(["sync", "run"]) == 0
                assert_shows_the_run("run/tensorboard", "run")


def test_the_readers_follow_a_trainer_that_resumes():
    state = None
    for value in (1, 2):
        trainer = Engine(lambda *_, value=value: {"loss": value})
        with TensorboardLogger("tb", run_dir="run") as logger:
            logger.attach_output_handler(trainer, Events.ITERATION_COMPLETED, "train", output_transform=dict)
            if state:
                trainer.load_state_dict(state)
            trainer.run(range(5), max_epochs=4 if value == 1 else 3)
        state = {"iteration": 10, "epoch_length": 5, "max_epochs": 3}
    assert [value for _, value in curve("run", "train/loss")] == [1] * 10 + [2] * 5
    assert_shows_the_run("tb", "run")


@pytest.mark.parametrize("lines", [0, 5, 12, 13, 17, 19])
def test_an_old_run_that_was_resumed_syncs_on_from_its_cursor(lines):
    shutil.copytree(Path(__file__).parents[1] / "samples/format-2/run", "run")
    shutil.rmtree("run/delivery")
    whole = {path: path.read_bytes() for path in sorted(Path("run/journal").iterdir())}
    for path, content in whole.items():
        kept = content.splitlines(keepends=True)[:lines]
        lines -= len(kept)
        path.write_bytes(b"".join(kept)) if kept else path.unlink()
    assert main(["sync", "run"]) == 0
    (cursor,) = Path("run/delivery").glob("*.json")
    stale = json.loads(cursor.read_bytes()) | {"status": "running", "is_sending": True}
    for path, content in whole.items():
        path.write_bytes(content)
    for _ in range(2):
        cursor.write_text(json.dumps(stale))
        assert main(["sync", "run"]) == 0
        assert_shows_the_run("run/tensorboard", "run")


def test_images_at_an_earlier_step_drop_none():
    with TensorboardLogger("tb") as logger:
        for step in (1, 2, 3, 1, 2):
            logger.log_image("sample", np.zeros((2, 2)), step)
    assert len(read_tensorboard("tb").images) == 5


@pytest.mark.parametrize("loader", ["true", "false"])
def test_both_servers_show_what_read_run_does_after_resumes(tmp_path, loader):
    attempts = [(1, range(1, 151), {50: 1, 100: 2, 150: 3}), (2, range(101, 131), {}), (3, [130, 131], {131: 3})]
    for value, steps, epochs in attempts:
        with TensorboardLogger("tb", run_dir="run") as logger:
            logger.rewind(steps[0] - 1, key="loss")
            logger.log_params({"attempt": value})
            logger.log_params({f"from {value}": "yes"})
            for step in steps:
                logger.log_metrics({"loss": value}, step)
                if step in epochs:
                    logger.log_metrics({"accuracy": value}, epochs[step])
                if step == 140:
                    logger.log_metrics({"abandoned": value}, step)
    expected = {key: curve("run", key) for key in ("loss", "accuracy")} | {"abandoned": []}
    assert len(expected["loss"]) == 131 and expected["accuracy"] == [(1, 1), (2, 1), (3, 3)]
    assert_shows_the_run("tb", "run")
    with tensorboard_server(tmp_path / "tb", loader) as server:
        wait_for(lambda: {key: served_by_tensorboard(server, key) for key in expected} == expected)
        params = {"attempt": 3, "from 1": "yes", "from 2": "yes", "from 3": "yes"}
        wait_for(lambda: sessions_in_tensorboard(server) == [(params, "STATUS_SUCCESS")])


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
    logged = [(5, 1), (5, 2), (9, 3), (9, 4), (9, 5)]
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
        wait_for(lambda: {key: served_by_tensorboard(server, key) for key in expected} == expected)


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


def curves_by_folder(key="loss"):
    folders = [Path("tb"), *sorted(Path("tb").glob("run-*"))]
    return [[value for _, value in points(read_tensorboard(folder), key)] for folder in folders]


@pytest.mark.parametrize("run_dir", [None, "run"])
def test_a_log_dir_names_the_latest_training_and_keeps_the_earlier_below_it(run_dir):
    for value, length in [(1, 5), (2, 3)]:
        with TensorboardLogger("tb", run_dir=run_dir) as logger:
            writer = logger.writer
            for step in range(1, length + 1):
                logger.log_metrics({"loss": value}, step)
            writer.add_scalar("direct", value, 1)
    assert (curves_by_folder(), curves_by_folder("direct")) == ([[2] * 3, [1] * 5], [[2], [1]])
    before = files_below("tb")
    assert main(["sync", ".", "--verify"]) == 0
    assert files_below("tb") == before


def test_a_run_that_is_live_or_has_artifacts_keeps_its_log_dir():
    def train(value):
        with TensorboardLogger("tb") as logger:
            logger.log_metrics({"loss": value}, 1)

    Path("model.pt").touch()
    with TensorboardLogger("tb") as first:
        train(2)
        first.log_metrics({"loss": 1}, 1)
        first.log_artifact("model.pt")
    train(3)
    own, *others = curves_by_folder()
    assert (own, sorted(others)) == ([1], [[2], [3]])


def test_the_drop_in_twice_on_one_folder_makes_two_runs():
    script = """
        import sys
        from trackhub.compat import SummaryWriter
        with SummaryWriter("tb") as writer:
            for step in range(5 - int(sys.argv[1])):
                writer.add_scalar("loss", int(sys.argv[1]), step)
    """
    assert [run_script(script, value).returncode for value in "12"] == [0, 0]
    assert curves_by_folder() == [[2] * 3, [1] * 4]


@pytest.mark.parametrize("delivery", ["thread", "process", "manual"])
def test_both_trainings_of_a_folder_arrive_once_whoever_delivers(delivery, capsys):
    for value, length in [(1, 5), (2, 3)]:
        with HubLogger("tensorboard", run_dir="run", delivery=delivery, close_timeout=120) as logger:
            for step in range(1, length + 1):
                logger.log_metrics({"loss": value}, step)
    before = files_below(".")
    assert main(["sync", "run", "run~1"]) == 0
    assert "run~1 is up to date" in capsys.readouterr().err
    for run, value, length in [("run~1", 1, 5), ("run", 2, 3)]:
        stored = read_tensorboard(f"{run}/tensorboard")
        assert ([point.value for point in stored.scalars["loss"]], stored.status) == ([value] * length, "finished")
    if delivery != "manual":
        assert all(before[path] == content for path, content in files_below(".").items() if "tfevents" in path)


def test_a_killed_run_gets_its_rest_and_its_status_when_training_starts_over():
    script = """
        import os, trackhub
        logger = trackhub.HubLogger("tensorboard", run_dir="run")
        for step in (1, 2, 3):
            logger.log_metrics({"loss": 1}, step)
        logger._session.recorder.flush(60)
        os._exit(1)
    """
    run_script(script)
    with HubLogger("tensorboard", run_dir="run") as logger:
        log_steps(logger, [1, 2])
    assert_shows_the_run("run~1/tensorboard", "run~1")
    assert read_tensorboard("run~1/tensorboard").status == "killed"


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


@pytest.mark.parametrize("steps", [(1, 2, 3), (0, 0, 1), (2, -1, 0)])
@pytest.mark.parametrize("confirmed", [0, 1])
def test_media_that_come_again_after_a_kill_are_shown_once(steps, confirmed):
    positions = []
    with HubLogger("tensorboard", run_dir="run") as logger:
        for number, step in enumerate(steps):
            assert logger.flush(120)
            positions.append(end_position(RunFolder("run")))
            logger.log_metrics({"loss": 1}, number)
            logger.log_image("sample", np.full((2, 2), number, "uint8"), step, caption=f"caption {number}")
            logger.log_text("loss", f"text {number}", step)
    # A kill came after the media were written, and before the cursor said so.
    (path,) = Path("run/delivery").glob("*.json")
    cursor = msgspec.json.decode(path.read_bytes(), type=Cursor)
    cursor.media, cursor.is_sending = positions[confirmed], True
    path.write_bytes(msgspec.json.encode(cursor))
    assert main(["sync", "run"]) == 0
    stored = read_tensorboard("run/tensorboard")
    assert len(stored.images) == len(set(stored.images)) == 3
    texts = sorted(text for text in stored.texts if text.startswith(("caption", "text")))
    assert texts == [f"{kind} {number}" for kind in ("caption", "text") for number in range(3)]
    assert_shows_the_run("run/tensorboard", "run")


@pytest.mark.parametrize("loader", ["true", "false"])
def test_both_servers_show_only_the_media_in_force(tmp_path, loader):
    for steps in ([1, 2, 3], [2]):
        with TensorboardLogger("tb", run_dir="run") as logger:
            logger.rewind(steps[0] - 1)
            for step in steps:
                logger.log_metrics({"loss": 1}, step)
                for key in ["kept", "abandoned"] if step == 3 else ["kept"]:
                    logger.log_image(f"images/{key}", np.zeros((2, 2)), step)
                    logger.log_histogram(f"histograms/{key}", [1, 2], step)
                    logger.log_audio(f"audio/{key}", np.zeros(8), step, sample_rate=8000)
                    logger.log_text(f"text/{key}", "text", step)

    def served(plugin, key):
        tag = f"{plugin}/{key}" + "/text_summary" * (plugin == "text")
        with suppress(HTTPError), urlopen(f"{server.url}/data/plugin/{plugin}/{plugin}?run=.&tag={tag}") as reply:
            return [item[1] if plugin == "histograms" else item["step"] for item in json.load(reply)]
        return []

    with tensorboard_server(tmp_path / "tb", loader) as server:
        for plugin in ("images", "histograms", "audio", "text"):
            wait_for(lambda plugin=plugin: (served(plugin, "kept"), served(plugin, "abandoned")) == ([1, 2], []))
            with urlopen(f"{server.url}/data/plugin/{plugin}/tags") as reply:
                assert f"{plugin}/kept" in reply.read().decode()
