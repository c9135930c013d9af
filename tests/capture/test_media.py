"""Images, tables, audio, video and system metrics: what is stored, and that no scalar waits for them."""

import csv
import errno
import math
import threading
import tracemalloc
import wave
from decimal import Decimal
from pathlib import Path
from unittest.mock import Mock

import av
import numpy as np
import pandas
import PIL.Image
import pytest
import torch

from tests.helpers import curve, everything_in, identity, log_steps
from tests.servers import wait_for
from tests.stand_in import OnDevice, reads, reads_on_this_thread
from trackhub import BaseLogger, HubLogger, TrackhubWarning, read_run
from trackhub.capture.media import images
from trackhub.capture.media import writer as media
from trackhub.testing import MemoryBackend


@pytest.fixture
def logger():
    with HubLogger(run_dir="run") as logger:
        yield logger


def stored(logger):
    logger.close()
    return read_run("run")


def pixels(logger, key="image"):
    return np.asarray(PIL.Image.open(stored(logger).images[key][0].path))


@pytest.fixture
def slow_encoder(monkeypatch):
    go_on, encode = threading.Event(), images.encode_png
    monkeypatch.setattr(images, "encode_png", lambda *given, **more: go_on.wait() and encode(*given, **more))
    yield go_on
    go_on.set()


def test_scalars_reach_the_journal_while_the_encoder_is_busy(logger, slow_encoder):
    logger.log_image("image", np.zeros((8, 8)), 0)
    log_steps(logger, range(100))
    wait_for(lambda: len(read_run("run").scalars.get("loss", [])) == 100)
    assert read_run("run").images == {}
    slow_encoder.set()
    assert logger.flush() and len(read_run("run").images["image"]) == 1


def test_media_that_outruns_its_encoder_waits_for_room(logger, slow_encoder, monkeypatch):
    monkeypatch.setattr(media, "BUDGET", 30_000)
    threading.Timer(0.3, slow_encoder.set).start()
    for step in range(10):
        logger.log_image("image", np.zeros((100, 100), np.uint8), step)
    assert logger.flush() and len(stored(logger).images["image"]) == 10


def test_media_behind_an_encoder_that_hangs_is_dropped_and_counted_and_no_scalar_is(logger, slow_encoder, monkeypatch):
    monkeypatch.setattr(media, "LONGEST_ENCODING", 0.1)
    monkeypatch.setattr(media, "LONGEST_STORING", 0.1)
    monkeypatch.setattr(media, "BUDGET", 30_000)
    with pytest.warns(TrackhubWarning, match="media cannot be stored") as caught:
        for step in range(10):
            logger.log_image("image", np.zeros((100, 100), np.uint8), step)
            log_steps(logger, [step])
    slow_encoder.set()
    assert not logger.flush()
    run = stored(logger)
    told = [warning for warning in caught if warning.category is TrackhubWarning]
    assert (len(run.images["image"]), run.lost_points, len(told)) == (3, 7, 1)
    assert curve(run, "loss") == identity(range(10))


def test_media_waits_for_a_full_disk(logger, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(TrackhubWarning, match="waits in memory"):
        patch.setattr(Path, "write_bytes", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
        logger.log_image("image", np.ones((2, 2)), 0)
        assert not logger.flush()
    assert (pixels(logger).min(), read_run("run").lost_points) == (255, 0)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_an_image_needs_a_few_times_its_own_size_in_memory(logger, dtype):
    image = np.random.default_rng(0).random((3, 2048, 2048), np.float32).astype(dtype)
    tracemalloc.start()
    logger.log_image("image", image, 0)
    logger.flush()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 * image.nbytes


@pytest.mark.filterwarnings("error::trackhub.TrackhubWarning")
@pytest.mark.parametrize(("lowest", "value_range", "half"), [(0, None, 128), (-0.01, None, 128), (-1, (-1, 1), 191)])
def test_a_value_keeps_its_shade(logger, lowest, value_range, half, capsys):
    logger.log_image("image", np.array([[lowest, 0.5, 0.6]]), 0, value_range=value_range)
    assert pixels(logger)[0, :2].tolist() == [0, half] and "image" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("image", "shades", "warning"),
    [
        (np.full((1, 2), 255.0), [255, 255], "255 all over"),
        (np.full((1, 2), -3.0), [0, 0], "-3 all over"),
        (np.array([[-1.0, 1.0]]), [0, 255], "pass value_range"),
        (np.ma.array([[1.0, 1.0]], mask=[[True, False]]), [0, 255], "masked"),
    ],
)
def test_a_degenerate_image_is_stored_truly_and_warned_of(logger, image, shades, warning):
    with pytest.warns(TrackhubWarning, match=warning):
        logger.log_image("image", image, 0)
        assert pixels(logger)[0].tolist() == shades


def test_masked_numbers_are_not_zeros(logger):
    values = np.ma.array([5.0, 7.0], mask=[True, False])
    logger.log_metrics({"mean": np.ma.masked, "vector": values}, 0)
    logger.log_histogram("histogram", values, 0)
    run = stored(logger)
    assert str([float(series.values[0]) for series in run.scalars.values()]) == "[nan, nan, 7.0]"
    assert run.histograms["histogram"][0].sum == 7


def test_whole_numbers_of_any_type_are_steps(logger):
    for step in (1.0, np.float32(2), torch.tensor(3.0), Decimal(4), np.array([5]), 1e6):
        logger.log_metrics({"loss": 0}, step)
    for step in (math.nan, math.inf, "7", 0.5):
        with pytest.raises(TypeError, match="step must be an integer"):
            logger.log_metrics({"loss": 0}, step)
    assert stored(logger).scalars["loss"].steps.tolist() == [1, 2, 3, 4, 5, 10**6]


@pytest.mark.parametrize("second", [2.0, OnDevice(torch.tensor(2.0))], ids=["host", "device"])
def test_two_values_that_flatten_to_one_key_are_kept_apart(logger, second):
    with pytest.warns(TrackhubWarning, match="both named 'a/b'"):
        logger.log_metrics({"a/b": 1.0, "a": {"b": second}, 1: 3.0, "1": 4.0}, 0)
    found = {key: series.values[0] for key, series in stored(logger).scalars.items()}
    assert found == {"a/b": 1, "a/b_2": 2, "1": 3, "1_2": 4}


@pytest.mark.parametrize("form", [lambda batch: batch, list, lambda batch: batch.permute(0, 2, 3, 1).numpy()])
def test_a_batch_is_a_grid_on_one_scale_with_its_captions(form):
    backend = MemoryBackend()
    batch = torch.tensor([-1.0, 0.0, 1.0]).reshape(3, 1, 1, 1).expand(3, 3, 5, 6)
    with BaseLogger(backend, run_dir="run") as logger:
        logger.log_image("image", form(batch), 0, ["cat", "dog", "owl"], (-1, 1))
    grid = pixels(logger)
    assert (grid.shape, grid[0, 0, 0], grid[0, 8, 0], grid[7, 0, 0]) == ((12, 14, 3), 0, 128, 255)
    assert read_run("run").images["image"][0].caption == "cat | dog\nowl"
    assert [(text.key, text.text) for text in backend.texts] == [("image/caption", "cat | dog\nowl")]


ROWS = [{"prompt": "=1+1", "score": 0.5}, {"prompt": "b", "score": 2}]


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (ROWS, {}),
        (iter(ROWS), {}),
        (pandas.DataFrame(ROWS), {}),
        (pandas.DataFrame(ROWS).set_index("prompt"), {}),
        ({"prompt": ["=1+1", "b"], "score": OnDevice(torch.tensor([0.5, 2]))}, {}),
        ([["=1+1", np.float32(0.5)], ("b", torch.tensor(2))], {"columns": ["prompt", "score"]}),
    ],
)
def test_a_table_of_any_make(logger, table, options):
    reads.clear()
    logger.log_table("table", table, 3, **options)
    (found,) = stored(logger).tables["table"]
    assert (found.step, found.to_pandas().to_dict("records"), reads_on_this_thread()) == (3, ROWS, 0)
    assert list(csv.reader(Path(found.path).read_text().splitlines()))[:2] == [["prompt", "score"], ["'=1+1", "0.5"]]


def test_odd_cells_and_secrets_in_a_table(logger):
    row = [None, math.nan, 10**30, [1, 2], True, "made-up-key", "caf\udce9"]
    logger.log_table("table", [row], 0, columns=["a", "a", "big", "list", "flag", "api_key", "name"])
    row[3].append(3)
    (found,) = stored(logger).tables["table"]
    assert found.columns[:2] == ["a", "a_2"] and b"made-up" not in everything_in("run")
    assert found.rows == [[None, "nan", str(10**30), "[1, 2]", True, "***", "caf\\udce9"]]


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (lambda logger: logger.log_table("x", [[1], [1, 2]], 0), "row 1 has 2 cells"),
        (lambda logger: logger.log_table("x", {"a": 1}, 0), "not a list"),
        (lambda logger: logger.log_table("x", "a,b", 0), "not a list of rows"),
        (lambda logger: logger.log_table("x", iter(lambda: [1], None), 0), "limit of 1,000,000"),
        (lambda logger: logger.log_table("x", iter(lambda: [1] * 10_000, None), 0), "limit of 1,000,000"),
        (lambda logger: logger.log_table("x", [[torch.zeros(1000)]] * 10**5, 0), "limit is 10,000,000"),
        (lambda logger: logger.log_table("x", [[["y" * 10**6]]] * 10**5, 0), "limit is 10,000,000"),
        (lambda logger: logger.log_audio("x", [[0.0] * 10**6] * 10**5, 0), "limit is 1 to 100,000,000"),
        (lambda logger: logger.log_audio("x", [], 0), "0 samples"),
        (lambda logger: logger.log_audio("x", np.zeros((20, 20)), 0), "1 to 8 channels"),
        (lambda logger: logger.log_audio("x", torch.zeros(1).expand(10**9), 0), "limit is 1 to 100,000,000"),
        (lambda logger: logger.log_video("x", np.zeros((4, 4)), 0), "a video is"),
        (lambda logger: logger.log_video("x", torch.zeros(1).expand(10**6, 3, 99, 99), 0), "500,000,000 pixels"),
        (lambda logger: logger.log_image("x", np.zeros((2, 4, 4, 3)), 0, ["one"]), "2 image.* 1 caption"),
        (lambda logger: logger.log_image("x", np.zeros((0, 4)), 0), "0x4"),
        (lambda logger: logger.log_metrics({"x": pandas.DataFrame(ROWS)}, 0), "use log_table"),
    ],
)
def test_media_that_cannot_be_logged_names_the_cause(logger, log, cause):
    with pytest.warns(TrackhubWarning, match=cause):
        log(logger)


@pytest.mark.parametrize(
    ("samples", "frames"),
    [
        ([0, 0.5, -1.0], [[0], [16384], [-32767]]),
        (OnDevice(torch.tensor([[0, 0.5, -1], [1, 0, 0]])), [[0, 32767], [16384, 0], [-32767, 0]]),
        (np.array([[1, 2], [3, 4], [5, 6]], np.int16), [[1, 2], [3, 4], [5, 6]]),
        (np.array([128, 0], np.uint8), [[0], [-32767]]),
    ],
)
def test_audio(logger, samples, frames):
    reads.clear()
    logger.log_audio("sound", samples, 2, sample_rate=8000)
    (sound,) = stored(logger).audio["sound"]
    with wave.open(sound.path) as file:
        found = np.frombuffer(file.readframes(9), "<i2").reshape(-1, file.getnchannels())
        assert (found.tolist(), file.getframerate(), reads_on_this_thread()) == (frames, 8000, 0)


def test_audio_that_is_too_loud_is_turned_down_and_not_clipped(logger):
    with pytest.warns(TrackhubWarning, match="turned down"):
        logger.log_audio("sound", [4.0, -2.0], 0)
        (sound,) = stored(logger).audio["sound"]
    assert np.frombuffer(Path(sound.path).read_bytes()[-4:], "<i2").tolist() == [32767, -16384]


@pytest.mark.parametrize("form", [lambda frames: OnDevice(frames), list, lambda frames: frames[:, 0].numpy()])
def test_video(logger, form):
    reads.clear()
    logger.log_video("clip", form(torch.linspace(0, 1, 5).reshape(5, 1, 1, 1).repeat(1, 3, 15, 21)), 2, fps=10)
    (clip,) = stored(logger).videos["clip"]
    with av.open(clip.path) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
        assert (file.streams.video[0].average_rate, frames[0].shape, reads_on_this_thread()) == (10, (16, 22, 3), 0)
    assert [frame.mean() for frame in frames] == pytest.approx([0, 64, 128, 191, 255], abs=4)


def test_files_of_sound_and_video_are_kept_as_they_are_and_every_kind_falls_back_to_a_file():
    backend = MemoryBackend()
    Path("a.flac").write_bytes(b"sound")
    Path("a.webm").write_bytes(b"video")
    with BaseLogger(backend, run_dir="run") as logger:
        logger.log_audio("sound", "a.flac", 1)
        logger.log_video("clip", Path("a.webm"), 1)
        logger.log_table("table", [{"a": 1}], 1)
        with pytest.raises(FileNotFoundError, match=r"missing\.wav"):
            logger.log_audio("sound", "missing.wav", 2)
        assert logger.flush()
    assert Path(read_run("run").videos["clip"][0].path).name == "a.webm"
    assert [Path(file.path).read_bytes() for file in backend.artifacts] == [b"sound", b"video", b'"a"\n1\n']


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
def test_system_metrics_are_on_an_axis_of_time_that_a_resume_does_not_rewind(monkeypatch):
    monkeypatch.setattr("trackhub.loggers.arguments.SYSTEM_INTERVAL", 0.01)
    counts = []
    for first in (0, 2):
        backend = MemoryBackend()
        with BaseLogger(backend, run_dir="run", system_metrics=True) as logger:
            logger.rewind(first)
            log_steps(logger, range(first + 1, 6))
            wait_for(lambda: len(read_run("run").scalars.get("system/cpu_percent", [])) > sum(counts) + 2)
        counts.append(len(read_run("run").scalars["system/cpu_percent"]))
    memory = read_run("run").scalars["system/process_memory_gib"]
    assert (np.diff(memory.steps) > 0).all() and (memory.values > 0.01).all() and counts[1] > counts[0]
    assert len(backend.scalars["system/disk_percent"]) == counts[1] - counts[0]


def test_a_tables_vocabulary_and_index_are_kept(logger):
    tokens = ["##ization", "covid-19", "1,000,000"]
    logger.log_table("table", pandas.DataFrame({"token": tokens}, index=[3, 7, 9]), 0)
    assert stored(logger).tables["table"][0].rows == [[3, "##ization"], [7, "covid-19"], [9, "1,000,000"]]


def test_a_table_read_back_has_numbers_where_nan_and_infinity_were_logged():
    columns = {"loss": [1.5, math.nan, -math.inf, None], "word": ["nan", "inf", "nan", "inf"], "n": [1, 2, 3, 4]}
    with HubLogger(run_dir="run") as logger:
        logger.log_table("samples", columns, 1)
    pandas.testing.assert_frame_equal(read_run("run").tables["samples"][0].to_pandas(), pandas.DataFrame(columns))
