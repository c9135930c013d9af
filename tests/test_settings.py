import json
import os
from pathlib import Path

import pytest

from tests.helpers import everything_in, run_script
from trackhub import BaseLogger, HubLogger, TensorboardLogger, TrackhubWarning, read_run, settings
from trackhub.cli.main import main
from trackhub.delivery.configured import configured_stored_target, configured_target, default_options
from trackhub.integrations.lazy_logger import LazyLogger
from trackhub.journal.folder import StoredTarget
from trackhub.support.notices import WarnOnce
from trackhub.testing import MemoryBackend

SECRET = "made-up-marker-1"
PROJECT = Path("trackhub.toml")


@pytest.fixture(autouse=True)
def users_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setattr(settings, "_warn", WarnOnce())
    settings.user_file().parent.mkdir(parents=True)
    return settings.user_file()


def opened(**options):
    with HubLogger(**options) as logger:
        logger.log_metrics({"loss": 1}, 0)
    return read_run(logger.run_dir)


def has_events(folder):
    return any(Path(folder).rglob("*tfevents*"))


def test_arguments_win_over_the_environment_the_project_and_the_user(users_file, monkeypatch, tmp_path):
    users_file.write_text("project = 'users'\nroot = 'mine'")
    run = opened()
    assert (run.project, run.path.parent) == ("users", users_file.parent / "mine")
    PROJECT.write_text("project = 'projects'\nroot = 'all'")
    Path("below").mkdir()
    monkeypatch.chdir("below")
    run = opened()
    assert (run.project, run.path.parent) == ("projects", tmp_path / "all")
    assert LazyLogger(None, {}).run_dir.parent == tmp_path / "all"
    monkeypatch.setenv("TRACKHUB_PROJECT", "variable")
    monkeypatch.setenv("TRACKHUB_ROOT", "here")
    run = opened()
    assert (run.project, run.path.parent) == ("variable", tmp_path / "below/here")
    run = opened(project="argument", run_dir="run")
    assert (run.project, run.path) == ("argument", tmp_path / "below/run")


def test_backends_and_delivery_and_the_commands_default_to_the_root(monkeypatch, capsys):
    PROJECT.write_text("root = 'all'\ndelivery = 'manual'\n[backends.tensorboard]\nlog_dir = 'boards'")
    run = opened()
    assert not has_events(".")
    assert main(["sync"]) == 0
    assert has_events("boards")
    for command in ("ls", "export", "compare"):
        assert main([command]) == 0
        assert run.name in capsys.readouterr().out
    with BaseLogger(backend := MemoryBackend()) as logger:  # Only a thread can reach it.
        logger.log_metrics({"loss": 1}, 0)
    assert "loss" in backend.scalars
    monkeypatch.setenv("TRACKHUB_DELIVERY", "thread")
    assert has_events(opened(backends={"tensorboard": {"log_dir": "other"}}).path.parent.parent / "other")
    monkeypatch.setenv("TRACKHUB_BACKENDS", "")
    assert json.loads((opened().path / "run.json").read_text())["backends"] == []


def test_options_alone_choose_nothing_but_reach_named_loggers_and_sync_to():
    PROJECT.write_text("[options.tensorboard]\nlog_dir = 'synced'")
    run = opened()
    assert not has_events(".")
    assert main(["sync", str(run.path), "--to", "tensorboard"]) == 0
    PROJECT.write_text("[options.tensorboard]\nlog_dir = 'named'")
    TensorboardLogger(None).close()
    assert has_events("synced") and has_events("named")


def test_later_settings_place_a_run_that_waits_and_move_none_that_was_delivered(capsys):
    opened(backends="tensorboard", run_dir="runs/delivered")
    opened(backends="tensorboard", run_dir="runs/waiting", delivery="manual")
    PROJECT.write_text("[options.tensorboard]\nlog_dir = 'boards'")
    assert main(["sync", "runs/delivered"]) == 0
    assert not has_events("boards")
    assert main(["sync"]) == 0
    assert has_events("boards") and not has_events("runs/waiting")
    assert main(["ls", "--json"]) == 0
    runs = json.loads(capsys.readouterr().out)
    assert [[tracker["complete"] for tracker in run["trackers"]] for run in runs] == [[True], [True]]


@pytest.mark.parametrize(
    ("uri", "meant"),
    [
        ("mlruns", "{}/mlruns"),
        ("sqlite:///a.db", "sqlite:///{}/a.db"),
        ("sqlite:////a.db", "sqlite:////a.db"),
        ("file:mlruns", "file:{}/mlruns"),
        ("file:///mlruns", "file:///mlruns"),
        ("databricks", "databricks"),
        ("http://127.0.0.1:9", "http://127.0.0.1:9"),
    ],
)
def test_a_relative_uri_starts_at_the_file(uri, meant, tmp_path):
    PROJECT.write_text(f"[backends.mlflow]\ntracking_uri = '{uri}'")
    assert default_options("mlflow") == {"tracking_uri": meant.format(tmp_path)}


def test_a_trackers_own_variable_wins_over_the_file(monkeypatch):
    PROJECT.write_text("[backends.wandb]\nmode = 'online'")
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert configured_target("wandb", {}).location["mode"] == "offline"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("projcet = 'a'", "no setting 'projcet'; did you mean 'project'"),
        ("delivery = 'proces'", "did you mean 'process'"),
        ("backends = ['mlfow']", "did you mean 'mlflow'"),
        ("[backends.mlflow]\ntracking_url = 'a'", "did you mean 'tracking_uri'"),
        ("[backends.wandb]\nentty = 'a'", "did you mean 'entity'"),
        ("[backends.wandb]\nroot = 'a'", "above the first"),
        ("[mlflow]", r"under \[backends.mlflow\]"),
        ("root = ''", "root is empty"),
        ("root = 3", "root must be text"),
        ("root = 's3://id:key@a'", "no login"),
        ("root = runs", "not valid TOML.*line 1"),
    ],
)
def test_a_mistake_names_its_file(text, message):
    PROJECT.write_text(text)
    with pytest.raises(ValueError, match=f"{PROJECT.absolute()}.*{message}"):
        HubLogger()
    assert main(["backends"]) == 2
    assert not Path("runs").exists()


def test_mistakes_in_the_environment_and_in_unused_options(monkeypatch):
    monkeypatch.setenv("TRACKHUB_PROJET", "a")
    with pytest.warns(TrackhubWarning, match="TRACKHUB_PROJET .* did you mean 'TRACKHUB_PROJECT'"):
        opened()
    PROJECT.write_text("[options.tensorbord]\nlog_dir = 'a'")
    with pytest.warns(TrackhubWarning, match="trackhub.toml.*did you mean 'tensorboard'"):
        opened(backends="tensorboard")
    monkeypatch.setenv("TRACKHUB_DELIVERY", "manul")
    with pytest.raises(ValueError, match=r"TRACKHUB_DELIVERY.*did you mean 'manual'"):
        HubLogger()


def test_a_file_as_windows_saves_it():
    PROJECT.write_bytes("\ufeff\r\nproject = 'café'\r\ndelivery = 'Manual'\r\n".encode())
    assert opened().project == "café"


def test_another_users_file_is_ignored_until_it_is_trusted(users_file, monkeypatch, capsys):
    PROJECT.write_text("project = 'theirs'\ntrusted = ['.']")
    if os.geteuid() == 0:
        os.chown(PROJECT, 4321, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 4321)
    assert settings.read_settings().project.value is None
    assert f"{PROJECT.absolute()} is ignored: it belongs to another user" in capsys.readouterr().err
    users_file.write_text(f"trusted = ['{Path.cwd()}']")
    assert settings.read_settings().project.value == "theirs"


def test_secrets_are_neither_stored_nor_shown_nor_sent_where_a_folder_says(users_file, capsys):
    users_file.write_text(f"[options.visdom]\npassword = '{SECRET}'")
    PROJECT.write_text("delivery = 'manual'\n[backends.visdom]\nserver = 'http://127.0.0.1'\nport = 9")
    run = opened()
    assert SECRET.encode() not in everything_in(run.path)
    assert main(["backends"]) == 0
    assert SECRET not in capsys.readouterr().out
    assert main(["backends", "--settings", "--json"]) == 0
    rows = {row["setting"]: (row["value"], row["source"]) for row in json.loads(capsys.readouterr().out)}
    assert rows["visdom.password"] == ("***", str(users_file))
    assert (rows["delivery"], rows["root"]) == (("manual", str(PROJECT.absolute())), ("runs", "default"))

    stored = json.loads((run.path / "run.json").read_text())["backends"][0]["options"]
    assert configured_stored_target(StoredTarget("visdom", stored), {}, {}).options["password"] == SECRET
    elsewhere = stored | {"server": "http://127.0.0.2"}
    assert "password" not in configured_stored_target(StoredTarget("visdom", elsewhere), {}, {}).options


@pytest.mark.parametrize("moves", ["import os, trackhub; os.chdir({!r})", "import os; os.chdir({!r}); import trackhub"])
def test_a_projects_settings_apply_after_a_tuner_has_changed_the_directory(moves, tmp_path, monkeypatch):
    for folder in ("project", "scratch"):
        Path(folder).mkdir()
    monkeypatch.chdir("project")
    Path("trackhub.toml").write_text('root = "kept"')
    run_script(moves.format(str(tmp_path / "scratch")) + "; trackhub.HubLogger().close()")
    assert [path.parent.parent for path in tmp_path.rglob("run.json")] == [tmp_path / "project/kept"]
