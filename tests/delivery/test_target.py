"""Finding a target's cursor in a stored folder, and trusting the server of a plugin."""

import json
import os
from pathlib import Path

import pytest

from tests.helpers import log_steps, points
from trackhub import Backend, BaseLogger, HubLogger
from trackhub.backends.discovery import BACKENDS
from trackhub.cli.main import main
from trackhub.delivery.cursor import Cursor
from trackhub.delivery.sync import ExitCode, Sync
from trackhub.delivery.target import Target
from trackhub.journal.folder import RunFolder
from trackhub.testing import MemoryBackend

# A location, and the name and the text of its cursor in format 2.
STORED = [
    (
        {"log_dir": "/runs/hf_Meta-Llama-3-8B-Instruct-finetuned-v2/tb"},
        "x-51530bfb",
        "x (log_dir=/runs/hf_Meta-Llama-3-8B-Instruct-finetuned-v2/tb)",
    ),
    ({"uri": "abfss://container@account.example/runs"}, "x-77fa79e9", "x (uri=abfss://container@account.example/runs)"),
    ({"uri": "https://ada:hunter2@host.example/?token=abc"}, "x-805c2c02", "x (uri=https://host.example/?token=***)"),
    ({"uri": "postgresql://ada:p%40ss@db.example:5432/ml"}, "x-3e78f5c8", "x (uri=postgresql://db.example:5432/ml)"),
    ({"uri": "https://a1a1a1a1a1a1a1a1a1a1a1a1@other.example"}, "x-92cd4a71", "x (uri=https://other.example)"),
    ({"vendor_token": "word", "headers": {"Authorization": "x"}}, "x-6bb018c1", "x (headers={'Authorization': '***'})"),
]


@pytest.mark.parametrize("variable", ["UNRELATED", "TRACKHUB_SECRETS", "TRACKHUB_NOT_SECRETS"])
@pytest.mark.parametrize(("location", "name", "text"), STORED)
def test_a_stored_cursor_is_found_whatever_is_declared_secret(location, name, text, variable, monkeypatch):
    monkeypatch.setenv(variable, "project,uri,log_dir,vendor_token")
    cursors = {name: Cursor(text) for _, name, text in STORED}
    assert Target("x", Backend, {}, location).id_among(cursors) == name
    assert Target("x", Backend, {}, location | {"project": "other"}).id_among(cursors) not in cursors
    assert Target("x", Backend, {}, location, twin=1).id_among(cursors) not in cursors


def test_a_cursor_of_another_name_goes_on_and_nothing_is_sent_twice():
    class Located(MemoryBackend):
        def __init__(self, uri):
            super().__init__()

    with BaseLogger(Located("https://ada:first@host.example"), run_dir="run") as logger:
        log_steps(logger, [1])
    (path,) = Path("run/delivery").glob("*.json")
    renamed = path.rename(path.with_stem("Located-00000000"))
    with BaseLogger(run_dir="run") as logger:
        log_steps(logger, [2])
    backend = Located("https://ada:second@host.example")
    assert Sync(RunFolder("run"), [Target.of(backend)]).finish(30) is ExitCode.ARRIVED
    assert (points(backend, "loss"), list(Path("run/delivery").glob("*.json"))) == ([(2, 2)], [renamed])


def test_a_new_password_is_the_same_target_and_is_not_shown():
    old, new = (Target("x", Backend, {}, {"uri": f"https://ada:{word}@host.example"}) for word in ("first", "second"))
    assert old.id == new.id
    assert str(new) == "x (uri=https://host.example)"


@pytest.fixture
def logins(monkeypatch):
    """Installs a plugin that declares nothing, and lists the server and the token of each delivery."""

    class Plugin(MemoryBackend):
        def __init__(self, api_base=None, project=None, token=None, dsn=None):
            super().__init__()

        def open(self, run):
            assert "dsn" not in self.options
            seen.append((self.options["api_base"], self.options.get("token")))

    seen = []
    monkeypatch.setattr(type(BACKENDS), "named", lambda group, name: Plugin)
    monkeypatch.setattr("trackhub.delivery.configured.warn_of_unknown_backends", lambda settings: None)
    Path("trackhub.toml").write_text("[options.plugin]\napi_base = 'mine.example'\ntoken = 'made-up'")
    with HubLogger({"plugin": {"project": "vision"}}, run_dir="run", delivery="manual") as logger:
        log_steps(logger, [1])
    return seen


def test_a_plugin_that_declares_nothing_gets_its_token_for_the_users_own_run(logins):
    assert (main(["sync", "run"]), logins) == (0, [("mine.example", "made-up")])


@pytest.mark.parametrize("doubt", ["settings", "owner"])
def test_a_plugin_that_declares_nothing_does_not_escape_the_check_of_its_server(doubt, logins, monkeypatch, capsys):
    manifest = json.loads(Path("run/run.json").read_text())
    manifest["backends"][0]["options"].update(api_base="theirs.example", dsn="theirs.example")
    Path("run/run.json").write_text(json.dumps(manifest))
    if doubt == "owner":
        Path("trackhub.toml").unlink()
        monkeypatch.setattr(os, "getuid", lambda: Path("run").stat().st_uid + 1)
    assert (main(["sync", "run"]), logins) == (2, []) and "--trust" in capsys.readouterr().err
    assert (main(["sync", "run", "--trust"]), logins) == (0, [("theirs.example", None)])
