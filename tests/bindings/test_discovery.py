import subprocess
import sys

import pytest

import trackhub
from tests.bindings.shared import curves, setup

PLUGIN = """
import trackhub

class Loop:
    on_step = print

class LoopBinding(trackhub.Binding):
    def __init__(self, loop):
        super().__init__(loop)
        loop.on_step = self.step

    def step(self, loss):
        self.state.iteration += 1
        self.state.output = loss
        self.fire(trackhub.Events.ITERATION_COMPLETED)

    def params(self):
        raise OSError("no settings")

class Rival(LoopBinding):
    pass
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(*targets):
        (tmp_path / "loops.py").write_text(PLUGIN)
        for index, target in enumerate(targets):
            (info := tmp_path / f"plugin{index}-1.dist-info").mkdir()
            (info / "METADATA").write_text(f"Name: plugin{index}\nVersion: 1\n")
            (info / "entry_points.txt").write_text(f"[trackhub.engines]\nloops = {target}\n")
        monkeypatch.syspath_prepend(tmp_path)
        return __import__("loops")

    yield install
    del sys.modules["loops"]


def test_a_plugin_is_found_through_a_base_class(install):
    class Mine(install("loops:LoopBinding").Loop):
        pass

    with setup(loop := Mine()):
        loop.on_step(0.5)
    assert curves() == {"training/loss": {1: 0.5}}


def test_a_binding_made_by_hand_needs_no_entry_point(install):
    loops, given = install(), []
    binding = loops.LoopBinding(loop := loops.Loop())
    with setup(loop) as logger:
        logger.attach(binding, lambda engine, *_: given.append(engine), trackhub.Events.ITERATION_COMPLETED)
        with pytest.warns(trackhub.TrackhubWarning, match="no settings"):
            binding.fire(trackhub.Events.STARTED)
        loop.on_step(0.5)
    assert (curves(), given) == ({"training/loss": {1: 0.5}}, [loop])


@pytest.mark.parametrize(
    ("targets", "error", "message"),
    [
        (["loops:LoopBinding", "loops:Rival"], TypeError, "loops.LoopBinding and loops.Rival each claim"),
        (["loops:Loop"], TypeError, "not a subclass of trackhub.Binding"),
        (["absent:Binding"], ImportError, "'loops' of plugin0 failed to import.*absent"),
    ],
)
def test_a_bad_plugin_is_named(install, targets, error, message):
    with pytest.raises(error, match=message):
        setup(install(*targets).Loop())


@pytest.mark.parametrize("thing", [None, object(), trackhub.State()])
def test_an_unknown_object_gets_the_list_and_the_docs(thing, tmp_path):
    with pytest.raises(TypeError, match=r"bootstrap, ignite, lightning.*torchnet.*transformers.*docs/own-engine\.md"):
        setup(thing)
    assert not list(tmp_path.iterdir())


def test_no_framework_is_imported_for_the_user():
    program = """
import sys, trackhub, trackhub.integrations
from importlib.metadata import entry_points
trackhub.setup_logging(trackhub.Engine(lambda *_: 0)).close()
names = {entry.name for entry in entry_points(group="trackhub.engines") if entry.load()} - {"trackhub"}
print(len(names), sorted((names | {"torch", "accelerate"}) & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "6 []\n"
