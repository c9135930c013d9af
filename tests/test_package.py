import socket
import sys

import pytest

from tests.helpers import run_script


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
