"""Keeps this process and its children on loopback, and the SDKs from phoning home."""

import atexit
import os
import runpy
import shutil
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
GUARD = ROOT / "tests" / "loopback"
SWITCHES = {
    "DO_NOT_TRACK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_BASE_URL": "http://127.0.0.1:9",
    "POLYAXON_DISABLE_ERRORS_REPORTING": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}
SETTINGS = ("TRACKHUB_", "MLFLOW_", "WANDB_", "CLEARML_", "NEPTUNE_", "VISDOM_", "POLYAXON_", "TRACKIO_", "AWS_")


def stay_on_loopback():
    for name in [name for name in os.environ if name.startswith(SETTINGS) or name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(SWITCHES, PYTHONPATH=os.pathsep.join([str(GUARD), str(ROOT)]))
    _leave_own_settings_alone()
    runpy.run_path(str(GUARD / "sitecustomize.py"))


def _leave_own_settings_alone():
    """The developer's trackhub.toml must not steer a test, nor a test write to the developer's state folder."""
    home, owner = tempfile.mkdtemp(prefix="trackhub-home-"), os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(home, ignore_errors=True))
    os.environ.update(XDG_CONFIG_HOME=f"{home}/config", XDG_STATE_HOME=f"{home}/state")
    os.environ.update(XDG_CACHE_HOME=f"{home}/cache", TRACKIO_DIR=f"{home}/trackio")
