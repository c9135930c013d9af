import pytest

from tests.backends.readers import read_mlflow
from trackhub.backends.mlflow import MLflowBackend
from trackhub.testing import BackendContract


class TestContract(BackendContract):
    lacks = {"infinity", "rewind"}

    @pytest.fixture(autouse=True)
    def server(self, mlflow_server):
        self.url = mlflow_server.url

    def make_backend(self, folder):
        return MLflowBackend(self.url)

    def read_back(self, folder, run):
        return read_mlflow(self.url, run, artifacts=True)
