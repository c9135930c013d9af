"""The example plugin as pip installs it, and plugins that go wrong."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import trackhub
from tests.quiet import ROOT
from trackhub.cli.main import main


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(ROOT / "examples" / "plugin", folder / "source")  # A build litters its folder.
    flags = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, "--target", folder / "site", source], check=True)
    return folder / "site"


@pytest.fixture(autouse=True)
def plugin(installed, monkeypatch):
    monkeypatch.syspath_prepend(installed)
    yield
    sys.modules.pop("trackhub_sqlite", None)


@pytest.fixture
def add_package(tmp_path, monkeypatch):
    def add(package, backend, code):
        (info := tmp_path / package / f"{package}-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[trackhub.backends]\n{backend} = {package}:Plugin\n")
        (info.parent / f"{package}.py").write_text(code)
        monkeypatch.syspath_prepend(info.parent)

    return add


def query(statement, path="runs.db"):
    with closing(sqlite3.connect(path)) as database:
        return database.execute(statement).fetchall()


def train(**options):
    trainer = trackhub.Engine(lambda engine, batch: {"loss": batch / 2})
    with trackhub.setup_logging(trainer, log_every_iters=1, run_dir="run", **options):
        trainer.run([1, 2])


def assert_arrived(path="runs.db"):
    assert query("SELECT key, step, value FROM scalars", path) == [("training/loss", 1, 0.5), ("training/loss", 2, 1)]
    assert query("SELECT status FROM runs", path) == [("finished",)]


def states(capsys):
    capsys.readouterr()
    assert main(["backends", "--json"]) == 0
    return {row["backend"]: row["state"] for row in json.loads(capsys.readouterr().out)}


def test_setup_logging_finds_it_by_name():
    train(backends={"sqlite": {"path": "mine.db"}})
    assert_arrived("mine.db")


def test_the_environment_names_it(monkeypatch):
    monkeypatch.setenv("TRACKHUB_BACKENDS", "sqlite")
    train()
    assert_arrived()


def test_sync_replays_into_it():
    train()
    assert main(["sync", "run", "--to", "sqlite", "--option", "path=late.db"]) == 0
    assert_arrived("late.db")


def test_a_wrong_setting_raises_at_the_call():
    with pytest.raises(ValueError, match="there is no folder"):
        train(backends={"sqlite": {"path": "absent/runs.db"}})


def test_it_passes_its_own_contract(installed):
    shutil.copy(ROOT / "examples" / "plugin" / "test_sqlite.py", ".")
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(installed)])
    environment = os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "--basetemp=scratch", "test_sqlite.py"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert " 6 skipped" in result.stdout, result.stdout  # For "rewind", "kinds", "labels" twice, "source" and "verify".


@pytest.mark.parametrize("code", ["raise RuntimeError('made-up fault')", "raise SystemExit('made-up fault')"])
def test_a_plugin_that_fails_to_import_harms_no_other(add_package, capsys, code):
    add_package("faulty_plugin", "faulty", code)
    with pytest.raises(ImportError, match=r"'faulty' of faulty_plugin failed to import.*made-up fault"):
        trackhub.HubLogger("faulty")
    train(backends=["sqlite"])
    assert_arrived()
    found = states(capsys)
    assert found["faulty"].startswith("broken") and "made-up fault" in found["faulty"]
    assert found["sqlite"] == found["tensorboard"] == "ready"


def test_a_name_clash_names_both_packages(add_package, capsys):
    add_package("rival_plugin", "sqlite", "from trackhub.testing import MemoryBackend as Plugin")
    with pytest.raises(ValueError, match="claimed by rival_plugin and trackhub-sqlite") as caught:
        trackhub.HubLogger("sqlite")
    assert states(capsys)["sqlite"] == f"broken: {caught.value}"


def test_an_unknown_name_gives_the_nearest(capsys):
    with pytest.raises(ValueError, match="did you mean 'sqlite'"):
        trackhub.HubLogger("sqlit")
    train()
    assert main(["sync", "run", "--to", "sqlit"]) == 2
    assert capsys.readouterr().err.count("did you mean 'sqlite'") == 1


def test_a_missing_sdk_names_its_package(add_package, capsys):
    code = "import trackhub_sqlite\nclass Plugin(trackhub_sqlite.SQLiteBackend): requires = {'absent': 'absent-sdk'}"
    add_package("needy_plugin", "needy", code)
    with pytest.raises(ModuleNotFoundError, match="pip install absent-sdk"):
        trackhub.HubLogger("needy", run_dir="run")
    assert not os.path.exists("run")
    assert states(capsys)["needy"] == "needs: pip install absent-sdk"
