from tests.backends.readers import read_wandb
from trackhub.backends.wandb import WandBBackend
from trackhub.testing import BackendContract


class TestContract(BackendContract):
    lacks = {"killed", "once", "rewind"}

    def make_backend(self, folder):
        return WandBBackend(project="contract")

    def read_back(self, folder, run):
        return read_wandb(run.path, run.id)
