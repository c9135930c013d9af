import argparse
import copy
import dataclasses
import enum
import math
import os
import pickle
import shutil
import threading
import warnings
from collections import namedtuple
from decimal import Decimal
from functools import reduce
from pathlib import Path

import numpy as np
import PIL.Image
import pydantic
import pytest
import torch
from omegaconf import OmegaConf

from tests.helpers import curve, everything_in, identity, log_steps
from tests.stand_in import OnDevice, reads, reads_on_this_thread
from trackhub import Engine, HubLogger, TrackhubWarning, read_run, setup_logging
from trackhub.capture.scalars import ScalarCapture
from trackhub.journal.records import Scalars


@pytest.fixture
def logger():
    with HubLogger(run_dir="run") as logger:
        yield logger


def logged(logger):
    logger.close()
    return {key: float(series.values[-1]) for key, series in read_run("run").scalars.items()}


def test_each_kind_of_number_is_read_before_it_can_change(logger):
    tensors = {
        "grad": torch.tensor(1.5, requires_grad=True),
        "one element": torch.tensor([1.5]),
        "1x1": torch.tensor([[1.5]]),
        "bf16": torch.tensor(1.5, dtype=torch.bfloat16),
        "device": OnDevice(torch.tensor(1.5)),
        "device bf16": OnDevice(torch.tensor([1.5], dtype=torch.bfloat16)),
    }
    others = {"numpy": np.float32(1.5), "array": np.array(1.5), "decimal": Decimal("1.5")}
    logger.log_metrics(tensors | others, 1)
    for tensor in tensors.values():
        tensor.detach().mul_(2)
    others["array"] *= 2
    assert logged(logger) == dict.fromkeys(tensors | others, 1.5)


def test_nesting_vectors_and_odd_keys(logger):
    pair = namedtuple("Pair", "low high")
    values = {
        "a": {"b": {3: True}},
        "v": torch.tensor([1, 2]),
        "l": [5, np.int8(6)],
        7: 8,
        "p": pair(1, 2),
        "\udc80": 1,
    }
    logger.log_metrics(values, np.int64(1))
    assert logged(logger) == {
        "a/b/3": 1,
        "v/0": 1,
        "v/1": 2,
        "l/0": 5,
        "l/1": 6,
        "7": 8,
        "p/low": 1,
        "p/high": 2,
        "\\udc80": 1,
    }


def test_device_values_are_read_once_per_call_and_not_by_the_caller(logger):
    reads.clear()
    for step in range(1, 101):
        loss = OnDevice(torch.tensor(step, dtype=torch.bfloat16))
        logger.log_metrics({"loss": loss, "big": OnDevice(torch.tensor([2**40 + 1, 3])), "host": step}, step)
    assert logged(logger)["big/0"] == 2**40 + 1
    assert (reads_on_this_thread(), len(reads)) == (0, 100)
    assert curve("run", "loss") == curve("run", "host") == identity(range(1, 101))


@pytest.mark.parametrize(
    "bad",
    [
        *(None, "1.5", object(), 1j, 10**400, [], torch.ones(3, 3), np.ones(1001), np.array(["a", "b"])),
        *(torch.tensor(1j), torch.empty((), device="meta")),
    ],
    ids=lambda bad: type(bad).__name__,
)
def test_a_bad_value_costs_itself_and_one_warning(logger, bad):
    with pytest.warns(TrackhubWarning, match="'eval/bad'") as caught:
        for step in (1, 2):
            logger.log_metrics({"before": 1, "eval": {"bad": bad}, "after": 2}, step)
        assert logged(logger) == {"before": 1, "after": 2}
    assert len(caught) == 1


def test_warnings_turned_into_errors_do_not_stop_training(logger, capsys):
    with warnings.catch_warnings(action="error"):
        logger.log_metrics({"bad": None, "good": 1}, 1)
    assert logged(logger) == {"good": 1}
    assert "'bad'" in capsys.readouterr().err


def test_limits_are_named(logger):
    cycle = {}
    cycle.update(left=cycle, right=cycle)
    calls = {
        "1,000 characters": lambda: logger.log_metrics({"k" * 1001: 1}, 1),
        "limit of 32": lambda: logger.log_metrics(cycle, 1),
        "100,000 values": lambda: logger.log_metrics(dict.fromkeys(range(100_001), 1), 1),
        "limit is 10,000,000": lambda: logger.log_text("text", "x" * 10_000_001, 1),
        "64,000,000 pixels": lambda: logger.log_image("image", torch.zeros(1).expand(10_000, 10_000), 1),
        "limit is 100,000,000,000": lambda: logger.log_artifact("sparse"),
    }
    Path("sparse").touch()
    os.truncate("sparse", 10**11 + 1)
    for limit, call in calls.items():
        with pytest.warns(TrackhubWarning, match=limit):
            call()
    Path("sparse").unlink()
    with pytest.warns(TrackhubWarning, match="contains itself"):
        logger.log_params(cycle)
    with pytest.warns(TrackhubWarning, match="limit of 100,000"):
        logger.log_params({"many": list(range(100_001))})


OVERSIZED = {
    "keys": lambda: {"big": dict.fromkeys(range(128_000), 0.0)},
    "arrays": lambda: {f"v{index}": np.zeros(1000) for index in range(101)},
    "tensors": lambda: {"big": [OnDevice(torch.zeros(1000))] * 101},
    "tuples": lambda: {"big": dict.fromkeys(range(101), (0,) * 1000)},
    "short rows": lambda: {"big": dict.fromkeys(range(11_000), [0.0] * 10)},
    "deep mappings": lambda: {"big": reduce(lambda inner, _: {"a": inner}, range(40), 1.0)},
    "deep lists": lambda: {"big": reduce(lambda inner, _: [inner], range(40), 1.0)},
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_metrics_past_a_limit_cost_no_small_value_before_or_after_them(name):
    def small(tag):
        return {f"{tag}_loss": 0.5, tag: {"classes": np.ones(50), "top": {"one": 1, "five": 1}}}

    record = Scalars(0.0, 1, {})
    with pytest.warns(TrackhubWarning, match="limit of") as caught:
        ScalarCapture().fill(record, {"eval": small("before") | OVERSIZED[name]() | small("after")})
    assert sum(key.startswith(("eval/before", "eval/after")) for key in record.values) == 2 * 53
    assert len(record.values) <= 100_000 and len(caught) == 1


def test_a_call_may_hold_exactly_the_limit():
    record = Scalars(0.0, 1, {})
    ScalarCapture().fill(record, {index: np.zeros(1000) for index in range(100)})
    assert len(record.values) == 100_000


def test_misuse_raises_at_the_call(logger):
    for error, message, call in [
        (TypeError, "step must be an integer", lambda: logger.log_metrics({"a": 1}, 1.5)),
        (ValueError, "64 bits", lambda: logger.log_metrics({"a": 1}, 2**63)),
        (TypeError, "must be a mapping", lambda: logger.log_metrics(0.5, 1)),
        (TypeError, "params must be", lambda: logger.log_params("lr=1")),
        (FileNotFoundError, "missing.pt", lambda: logger.log_artifact("missing.pt")),
        (ValueError, "bins", lambda: logger.log_histogram("h", [1], 1, bins=0)),
        (ValueError, "status must be", lambda: logger.close(status="done")),
        (ValueError, "delivery must be", lambda: HubLogger(delivery="later")),
        (ValueError, "did you mean 'mlflow'", lambda: HubLogger(["mlfow"])),
        (TypeError, "did you mean 'tracking_uri'", lambda: HubLogger({"mlflow": {"tracking_url": "x"}})),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not Path("runs").exists()


def test_threads_may_log_together(logger):
    threads = [threading.Thread(target=log_steps, args=(logger, range(2000), f"t{index}")) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    logger.close()
    assert [curve("run", f"t{index}") for index in range(4)] == [identity(range(2000))] * 4


def test_the_same_settings_give_the_same_params_whatever_holds_them():
    @dataclasses.dataclass
    class Optimizer:
        lr: float = 0.1
        betas: tuple = (0.9, 0.99)

    @dataclasses.dataclass
    class Config:
        optimizer: Optimizer
        data: Path = Path("/data")
        seed: None = None

    class Model(pydantic.BaseModel):
        optimizer: Optimizer = Optimizer()
        data: Path = Path("/data")
        seed: None = None

    plain = {"optimizer": {"lr": 0.1, "betas": [0.9, 0.99]}, "data": Path("/data"), "seed": None}
    namespace = argparse.Namespace(**plain | {"optimizer": argparse.Namespace(**plain["optimizer"])})
    interpolated = OmegaConf.create(plain | {"data": "${oc.env:NO_SUCH_VARIABLE,/data}"})
    for index, config in enumerate([plain, Config(Optimizer()), namespace, interpolated, Model()]):
        HubLogger(run_dir=f"run{index}", params=config).close()
        expected = {"optimizer.lr": 0.1, "optimizer.betas": [0.9, 0.99], "data": "/data", "seed": None}
        assert read_run(f"run{index}").params == expected


def test_other_params_become_steady_text(logger):
    mode = enum.Enum("Mode", "fast")
    logger.log_params({"a": mode.fast, "b": math.inf, "c": np.float32(2), "d": torch.float16, "e": object(), 1: {}})
    logger.close()
    assert read_run("run").params == {
        "a": "fast",
        "b": "inf",
        "c": 2,
        "d": "torch.float16",
        "e": "<object object>",
        "1": {},
    }


def test_secrets_in_params_and_text_are_masked_and_the_config_is_untouched(logger):
    config = {"hub": {"api_key": "made-up-key"}, "db": "mysql://ann:made-up-pw@db/x", "num_tokens": 512}
    original = copy.deepcopy(config)
    logger.log_params(config)
    logger.log_text("command", "train.py --token made-up-token", 0)
    logger.close()
    assert read_run("run").params == {"hub.api_key": "***", "db": "mysql://ann:***@db/x", "num_tokens": 512}
    assert config == original and b"made-up" not in everything_in("run")


def test_a_namespace_as_the_config_of_the_wandb_backend_is_masked():
    pytest.importorskip("wandb")
    config = argparse.Namespace(api_key="made-up-key", data="some-corpus")
    HubLogger({"wandb": {"mode": "offline", "config": config}}, run_dir="run").close()
    stored = everything_in("run")
    assert b"some-corpus" in stored and b"made-up" not in stored


def test_a_secret_under_its_key_or_beside_its_name_is_masked_and_generated_text_is_not(logger):
    prose = "Pick a password: twelve letters or more"
    logger.log_text("api_key", "made-up-key", 0)
    logger.log_text("sample", prose, 0)
    logger.log_image("image", np.zeros((2, 2)), 0, prose)
    with pytest.warns(TrackhubWarning, match="secrets masked under 'value'"):
        logger.log_table("table", [["api_key", "made-up-key"], ["prompt", prose]], 0, columns=["name", "value"])
        logger.close()
    run = read_run("run")
    assert [run.texts["sample"][0].text, run.images["image"][0].caption] == [prose, prose]
    assert run.tables["table"][0].rows == [["api_key", "***"], ["prompt", prose]]
    assert b"made-up" not in everything_in("run")


@pytest.mark.parametrize(
    ("values", "counts", "non_finite"),
    [
        (torch.tensor([0, 1, 1, 4], dtype=torch.bfloat16), [1, 2, 0, 1], 0),
        (OnDevice(torch.tensor([0, math.nan, 4, math.inf])), [1, 0, 0, 1], 2),
        (np.full((2, 2), 7), [0, 0, 4, 0], 0),
        ([math.nan], [0, 0, 0, 0], 1),
        ([-1.7e308, 1.7e308], [1, 0, 0, 1], 0),
    ],
)
def test_histograms(logger, values, counts, non_finite):
    reads.clear()
    logger.log_histogram("h", values, 3, bins=4)
    logger.close()
    (histogram,) = read_run("run").histograms["h"]
    assert (histogram.counts, histogram.non_finite, reads_on_this_thread()) == (counts, non_finite, 0)
    assert histogram.edges == sorted(set(histogram.edges)) and all(map(math.isfinite, histogram.edges))


def test_a_histogram_counted_in_pieces_agrees_with_numpy(logger, monkeypatch):
    monkeypatch.setattr("trackhub.capture.histograms.PIECE", 300)
    values = np.random.default_rng(0).normal(size=1000)
    logger.log_histogram("h", values, 1)
    logger.close()
    (histogram,) = read_run("run").histograms["h"]
    counts, edges = np.histogram(values, 64)
    assert (histogram.counts, histogram.edges) == (counts.tolist(), pytest.approx(edges))
    assert (histogram.sum, histogram.sum_squares) == pytest.approx((values.sum(), (values**2).sum()))


def test_images_of_every_make(logger):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 3), dtype=np.uint8)
    pixels[0, 0] = (0, 255, 0)
    first = torch.tensor(pixels).permute(2, 0, 1)
    images = {
        "array": pixels.copy(),
        "array, channels first": first.numpy().copy(),
        "floats": first / 255,
        "normalised": (first / 255 - 0.5) * 4,
        "device": OnDevice(first.clone()),
        "pil": PIL.Image.fromarray(pixels),
    }
    reads.clear()
    for key, image in images.items():
        logger.log_image(key, image, 1)
    images["array"] *= 0
    images["floats"] *= 0
    images["pil"].paste(0, (0, 0, 7, 5))
    logger.close()
    assert reads_on_this_thread() == 0
    for key in images:
        assert np.array_equal(PIL.Image.open(read_run("run").images[key][0].path), pixels), key


def test_image_shapes_and_figures(logger):
    from matplotlib.figure import Figure

    logger.log_image("figure", Figure(figsize=(2, 1), dpi=50), 1)
    logger.log_image("grey", torch.zeros(1, 5, 7), 1)
    logger.log_image("unclear", torch.zeros(3, 5, 4), 1, channels="last")
    with pytest.warns(TrackhubWarning, match=r"'batch'.*\(2, 5, 6, 6\)"):
        logger.log_image("batch", torch.zeros(2, 5, 6, 6), 1)
    logger.close()
    sizes = {key: (image.height, image.width) for key, (image,) in read_run("run").images.items()}
    assert sizes == {"figure": (50, 100), "grey": (5, 7), "unclear": (3, 5)}


def test_a_linked_folder_in_an_artifact_is_left_out_with_a_warning_and_can_be_logged_itself(logger):
    for folder in ("model", "common"):
        Path(folder).mkdir()
    Path("common/vocab.txt").write_text("words")
    Path("model/tokenizer").symlink_to("../common")
    Path("model/vocab.txt").symlink_to("../common/vocab.txt")
    with pytest.warns(TrackhubWarning, match=r"leaves out its links to folders \(tokenizer\)"):
        logger.log_artifact("model")
    logger.log_artifact("model/tokenizer")
    logger.close()
    copies = {name: os.listdir(artifact.path) for name, (artifact,) in read_run("run").artifacts.items()}
    assert copies == {"model": ["vocab.txt"], "tokenizer": ["vocab.txt"]}


def test_an_artifact_may_go_as_soon_as_it_is_logged(logger):
    Path("folder").mkdir()
    for step in (1, 2):
        Path("folder/model.pt").write_text(f"weights {step}")
        logger.log_artifact("folder/model.pt", step=step)
    logger.log_artifact(".", name="everything")
    shutil.rmtree("folder")
    logger.close()
    artifacts = read_run("run").artifacts
    assert [Path(artifact.path).read_text() for artifact in artifacts["model.pt"]] == ["weights 1", "weights 2"]
    assert Path(artifacts["everything"][0].path, "folder/model.pt").read_text() == "weights 2"


def test_a_deep_copy_is_the_same_logger_and_a_pickled_one_is_a_guest(logger):
    log_steps(copy.deepcopy({"logger": logger})["logger"], [1])
    with pickle.loads(pickle.dumps(logger)) as guest:
        log_steps(guest, [2], "score")
    assert logged(logger) == {"loss": 1, "score": 2}


def test_an_interpolation_that_cannot_be_resolved_stays_as_it_is_written(logger):
    logger.log_params(OmegaConf.create({"a": {"lr": 1, "b": "${oc.env:NO_SUCH_VARIABLE}"}, "c": ["${a.lr}", "???"]}))
    logger.close()
    assert read_run("run").params == {"a.lr": 1, "a.b": "${oc.env:NO_SUCH_VARIABLE}", "c": [1, "???"]}


def test_counts_and_timeouts_may_be_numpys_numbers():
    trainer = Engine(lambda engine, batch: batch)
    options = {"close_timeout": np.float32(30), "system_metrics": np.int64(60)}
    with setup_logging(trainer, log_every_iters=np.int64(2), run_dir="run", **options) as logger:
        trainer.run([1, 2, 3, 4])
        logger.log_histogram("values", [1, 2], 4, bins=np.int64(3))
    assert curve("run", "training/loss") == identity([2, 4])
    assert read_run("run").histograms["values"][0].counts == [1, 0, 1]
