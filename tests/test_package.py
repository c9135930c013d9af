import re
import socket
import sys

import pytest

import trackhub
from tests.helpers import run_script
from tests.quiet import ROOT


def test_importing_loads_no_torch_and_no_sdk_starts_no_thread_and_creates_no_file():
    result = run_script("""
        import os, sys, threading
        import trackhub
        trackhub.Engine, trackhub.setup_wandb_logging, trackhub.read_run
        print(sorted({"torch", "mlflow", "wandb", "tensorboard"} & set(sys.modules)), threading.active_count())
        print(os.listdir())
    """)
    assert result.stdout == "[] 1\n['script_0.py']\n"


def test_the_guard_refuses_what_is_not_loopback():
    # Raising the audit event shows the guard without any socket being aimed anywhere.
    with socket.socket() as unused, pytest.raises(ConnectionRefusedError, match="loopback only"):
        sys.audit("socket.connect", unused, ("tracker.invalid", 443))
    child = run_script("import sys; sys.audit('socket.getaddrinfo', 'tracker.invalid', 443, 0, 0, 0)")
    assert "loopback only" in child.stderr


def test_no_install_line_asks_pypi_for_this_package():
    files = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md"), *(ROOT / "trackhub").rglob("*.py")]
    assert [file for file in files if re.search(r"pip install ['\"]?trackhub-ml", file.read_text())] == []


def test_a_data_frame_says_what_to_install(monkeypatch):
    with trackhub.HubLogger([], run_dir="runs/a") as logger:
        logger.log_table("table", [{"a": 1}], step=1)
    runs = trackhub.read_runs("runs")
    monkeypatch.setitem(sys.modules, "pandas", None)
    for call in (runs.to_pandas, runs.curves, runs[0].to_pandas, runs[0].tables["table"][0].to_pandas):
        with pytest.raises(ModuleNotFoundError, match="pip install pandas"):
            call()
