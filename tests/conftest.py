import os
import signal
import sys
import uuid

import pytest

from tests import servers
from tests.quiet import stay_on_loopback

stay_on_loopback()
# A shell starts background jobs with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)  # xdist sets it, and tables would be wrapped to it.
    yield
    if "WANDB_SERVICE" in os.environ:  # Or later tests, and their children, would share this one's W&B service.
        sys.modules["wandb"].teardown()
    if getattr(sys.modules.get("wandb"), "patched", {}).get("tensorboard"):  # The SDK leaves that on after a run.
        sys.modules["wandb"].tensorboard.unpatch()


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    with servers.mlflow_server(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture
def proxy(mlflow_server):
    with servers.FaultyProxy(mlflow_server.port) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if servers.weed() is None:
        pytest.skip("needs SeaweedFS")
    with servers.S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3_server, tmp_path, monkeypatch):
    """The URL of an empty folder in a real bucket, which this process and its children can reach."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "machine" / "cache"))
    return f"s3://lab/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """Moves this process to a machine that has never seen the bucket."""
    return lambda: monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"machine-{uuid.uuid4().hex[:8]}"))


@pytest.fixture
def bucket_proxy(s3_server, bucket, monkeypatch):
    with servers.FaultyProxy(s3_server.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy
