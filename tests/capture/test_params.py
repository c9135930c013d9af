import itertools
import types
import warnings
from collections import namedtuple
from functools import reduce
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import pytest
import torch

from trackhub import HubLogger, TrackhubWarning, read_run
from trackhub.capture.params import ParamCapture


def flattened(params):
    """The params, and the warnings about them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return ParamCapture().flatten(params), [str(item.message) for item in caught]


class Plain:
    lr = 0.1

    def __init__(self):
        self.depth = 2
        self._cache = {}

    def describe(self):
        pass


class Slotted:
    __slots__ = ("depth", "lr")

    def __init__(self):
        self.lr, self.depth = 0.1, 2


class Constants:
    lr = 0.1
    depth = 2


class Converts:
    def to_dict(self):
        return {"lr": 0.1, "depth": 2}


class Struct(msgspec.Struct):
    lr: float = 0.1
    depth: int = 2


class ModelConfig(Plain):
    pass


class Keys:
    def keys(self):
        return ["lr", "depth"]

    def __getitem__(self, key):
        return {"lr": 0.1, "depth": 2}[key]


class Items:
    def __init__(self, pairs=(("lr", 0.1), ("depth", 2))):
        self.pairs = pairs

    def items(self):
        return self.pairs


MODULE = types.ModuleType("config")
vars(MODULE).update(lr=0.1, depth=2, torch=torch, Path=Path)


@pytest.mark.parametrize(
    "params", [Plain(), Slotted(), Constants, Converts(), Struct(), MODULE, namedtuple("Pair", "lr depth")(0.1, 2)]
)
def test_any_object_with_settings(params):
    assert flattened(params) == ({"lr": 0.1, "depth": 2}, [])


@pytest.mark.parametrize("params", [Keys(), Items(), pd.Series({"lr": 0.1, "depth": 2})], ids=type)
def test_what_acts_like_a_mapping_is_one_at_any_level(params):
    expected = {"lr": 0.1, "depth": 2}
    assert flattened(params) == (expected, [])
    assert flattened({"a": params, "b": [params]}) == ({"a.lr": 0.1, "a.depth": 2, "b": [expected]}, [])


def test_wandbs_config():
    config = pytest.importorskip("wandb").sdk.Config()
    config.update({"lr": 0.1, "net": {"depth": 2}})
    assert flattened(config) == ({"lr": 0.1, "net.depth": 2}, [])


def test_a_series_without_names_is_a_list():
    assert flattened({"weights": pd.Series([1, 2])}) == ({"weights": [1, 2]}, [])


def test_inside_params_only_configs_are_taken_apart():
    params, _ = flattened({"a": ModelConfig(), "b": Converts(), "net": torch.nn.ReLU(), "data": Plain()})
    assert params.pop("data").endswith("Plain object>")
    assert params == {"a.lr": 0.1, "a.depth": 2, "b.lr": 0.1, "b.depth": 2, "net": "ReLU()"}


@pytest.mark.parametrize("params", [1, 0.5, "lr=1", None, [1], Path("a.yaml"), torch.ones(2), object(), print])
def test_what_is_plainly_not_settings_raises(params):
    with pytest.raises(TypeError, match="params must be"):
        ParamCapture().flatten(params)


def test_two_values_never_share_a_key():
    params, (warning,) = flattened({"a.b": 1, "a": {"b": 2}, 1: "number", "1": "text"})
    assert params == {"a.b": 1, "a.b#2": 2, "1": "number", "1#2": "text"}
    assert "['a']['b'] is 'a.b#2', beside ['a.b']" in warning
    assert "['1'] is '1#2', beside [1]" in warning


class Unprintable:
    def __str__(self):
        raise RuntimeError("no text")


LOOP = []
LOOP.append(LOOP)
BAD = {
    "long list": lambda: list(range(100_001)),
    "many short lists": lambda: [[1, 2]] * 50_001,
    "large section": lambda: dict.fromkeys(range(100_001)),
    "large tensor": lambda: torch.zeros(()).expand(10**6, 10**6),
    "large array": lambda: np.zeros((1001, 100)),
    "many arrays": lambda: [np.zeros(1000)] * 101,
    "large set": lambda: set(range(100_001)),
    "endless items": lambda: Items(zip(itertools.count(), itertools.count())),
    "long keys": lambda: [{"k" * 1_000_000: 1}] * 11,
    "long bytes": lambda: bytes(10_000_001),
    "long text": lambda: "x" * 10_000_001,
    "shared lists": lambda: reduce(lambda inner, _: [inner, inner], range(28), 1),
    "deep lists": lambda: reduce(lambda inner, _: [inner], range(5000), 1),
    "loop": lambda: LOOP,
    "no data": lambda: torch.ones(2, device="meta"),
    "no text": Unprintable,
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_param_costs_only_itself(name):
    params, (warning,) = flattened({"lr": 0.1, "model": {"bad": BAD[name](), "sizes": [1] * 500}, "name": "x"})
    assert params == {"lr": 0.1, "model.sizes": [1] * 500, "name": "x"}
    assert "left out: 'model.bad'" in warning


def test_a_bad_key_or_property_costs_only_itself():
    class Config:
        lr = 0.1
        broken = property(lambda self: 1 / 0)

    params, (warning,) = flattened({"": 1, "k" * 1001: 2, "config": Config()})
    assert params == {"config.lr": 0.1}
    assert "'config.broken' (ZeroDivisionError" in warning


def test_a_param_that_just_fits_leaves_room_for_small_ones():
    params, told = flattened({"large": [0] * 99_998, "betas": [0.9, 0.99]})
    assert (len(params["large"]), params["betas"], told) == (99_998, [0.9, 0.99], [])


def test_a_section_that_would_just_fit_gives_way_to_a_small_one():
    params, (warning,) = flattened({"large": dict.fromkeys(range(99_999)), "sgd": {"lr": 0.1, "momentum": 0}})
    assert params == {"sgd.lr": 0.1, "sgd.momentum": 0}
    assert "left out: 'large'" in warning


def test_many_large_params_cannot_outgrow_the_journals_line():
    params, (warning,) = flattened(dict.fromkeys("abcdef", " " * 9_000_000) | {"name": "x", "betas": [0.9, 0.99]})
    assert list(params) == ["a", "b", "c", "name", "betas"]
    assert "20,000,000 bytes" in warning


def test_a_logger_names_each_masked_key_once():
    params = {"hub": {"api_key": "made-up"}, "db": "mysql://ann:made-up@db/x", "oov_token": "<OOV>"}
    with pytest.warns(TrackhubWarning) as caught, HubLogger([], run_dir="run", params=params) as logger:
        logger.log_params(params)
        logger.log_params(params | {"password": "made-up"})
    first, second = (str(item.message) for item in caught)
    assert "***: 'hub.api_key', 'db' (" in first and "TRACKHUB_NOT_SECRETS" in first
    assert "***: 'password' (" in second
    assert read_run("run").params["oov_token"] == "<OOV>"
