import json
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import everything_in
from trackhub import HubLogger, env_info, read_run

SECRET = "made-up-marker"


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture(autouse=True)
def no_repository_above(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))


def test_outside_a_repository_and_as_params():
    info = env_info()
    assert info["git"] is None
    assert platform.python_version() in info["python"]
    assert f"pytest=={pytest.__version__}" in info["packages"]
    with HubLogger(run_dir="run", params={"env": info}):
        pass
    assert read_run("run").params["env.host"] == platform.node()


def test_gpus_are_listed_and_git_may_be_missing(tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Card A, 80 MiB, 1.0'\necho 'Card B, 80 MiB, 1.0'")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    info = env_info()
    assert (info["gpus"], info["git"]) == (["Card A, 80 MiB, 1.0", "Card B, 80 MiB, 1.0"], None)


def test_a_repository_with_secrets(monkeypatch):
    git("init", "--initial-branch=trial")
    assert (env_info()["git"]["commit"], env_info()["git"]["branch"]) == (None, "trial")
    Path("code").mkdir()
    for name in ("settings.yaml", ".env", "code/train.py"):
        Path(name).write_text("")
    git("add", ".")
    git("commit", "-m", "Start")
    assert env_info()["git"]["dirty"] is False

    Path("settings.yaml").write_bytes(f"token: {SECRET}-1\nnum_tokens: 512\nname: caf\xe9\n".encode("latin-1"))
    Path(".env").write_text(f"ANYTHING={SECRET}-2\n")
    pem = f"-----BEGIN RSA PRIVATE KEY-----\n{SECRET}-3\n-----END RSA PRIVATE KEY-----"
    Path("code/train.py").write_text(f"API_KEY   = '{SECRET}-4'\nurl = 'https://me:{SECRET}-5@host'\n'''{pem}'''\n")
    Path("new.py").touch()
    monkeypatch.setattr(sys, "orig_argv", ["python", "--api-key", f"{SECRET} 6", f"--hf_token={SECRET}-7", "--lr", "1"])
    info = env_info("code")
    assert SECRET not in json.dumps(info)
    assert info["command"] == "python --api-key '***' '--hf_token=***' --lr 1"
    repository = info["git"]
    assert (repository["commit"], repository["untracked"]) == (git("rev-parse", "HEAD"), ["new.py"])
    assert "+num_tokens: 512" in repository["diff"]
    assert "diff" not in env_info(diff=False)["git"]
    with HubLogger(run_dir="run") as logger:
        logger.log_text("diff", repository["diff"], 0)
    assert b"num_tokens" in everything_in("run")
