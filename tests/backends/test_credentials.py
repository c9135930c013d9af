"""Which of the servers that a run folder names may get the user's credentials."""

import pytest

from tests.backends.readers import read_mlflow
from tests.helpers import log_steps, points
from trackhub import HubLogger, read_run
from trackhub.cli.main import main


@pytest.fixture(autouse=True)
def recorded_run(proxy, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "author"))
    with HubLogger(
        ["tensorboard", {"mlflow": {"tracking_uri": proxy.url}}], run_dir="run", delivery="manual"
    ) as logger:
        log_steps(logger, [1])
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "reader"))
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "made-up-token")


@pytest.mark.parametrize("doubt", ["variable", "settings", "never used"])
def test_a_doubtful_server_gets_no_request_until_it_is_trusted(
    doubt, proxy, mlflow_server, monkeypatch, tmp_path, capsys
):
    if doubt == "variable":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server.url)
    elif doubt == "settings":
        (tmp_path / "trackhub.toml").write_text(f"[options.mlflow]\ntracking_uri = '{mlflow_server.url}'")
    assert main(["sync", "run"]) == 2
    assert not proxy.requests and "--trust" in capsys.readouterr().err
    assert list(tmp_path.glob("run/tensorboard/events.*"))
    assert main(["sync", "run", "--trust"]) == 0
    assert proxy.requests and points(read_mlflow(mlflow_server.url, read_run("run")), "loss") == [(1, 1)]


@pytest.mark.parametrize("ground", ["used before", "variable", "option"])
def test_the_users_own_server_needs_no_flag(ground, proxy, mlflow_server, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url if ground == "variable" else mlflow_server.url)
    if ground == "used before":
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "author"))
    options = [f"--option=mlflow.tracking_uri={proxy.url}"] if ground == "option" else []
    assert main(["sync", "run", *options]) == 0
    assert proxy.requests
