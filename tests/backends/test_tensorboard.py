from pathlib import Path

from tests.backends.readers import files_below, read_tensorboard
from trackhub.backends.tensorboard import TensorboardBackend
from trackhub.testing import BackendContract


class TestContract(BackendContract):
    lacks = set()

    def make_backend(self, folder):
        return TensorboardBackend()

    def read_back(self, folder, run):
        stored = read_tensorboard(run.path / "tensorboard")
        for text in stored.texts:  # Inside the run folder, an artifact is named and not copied.
            if text.startswith(str(run.path / "blobs")):
                stored.files |= files_below(Path(text).parent)
        return stored
