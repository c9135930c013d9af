import math
import random
from pathlib import Path

import pytest
from tensorboard.compat.proto.event_pb2 import Event

from tests.backends.readers import files_below, read_tensorboard, served_by_tensorboard
from tests.servers import tensorboard_server, wait_for
from tests.support import curve, log_steps, points
from trackhub import Scalars, TensorboardLogger
from trackhub.backends.tensorboard import TensorboardBackend
from trackhub.backends.tensorboard.events import scalar_encoder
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


@pytest.mark.parametrize("loader", ["true", "false"])
def test_both_servers_show_what_read_run_does_after_resumes(tmp_path, loader):
    for value, steps, epochs in [(1, range(1, 151), [1, 2, 3]), (2, range(101, 131), []), (3, [130, 131], [3])]:
        with TensorboardLogger("tb", run_dir="run") as logger:
            logger.log_metrics({"at start": value}, 0)
            for step in steps:
                logger.log_metrics({"loss": value}, step)
            for epoch in epochs:
                logger.log_metrics({"accuracy": value}, epoch)
    expected = {key: curve("run", key) for key in ("at start", "loss", "accuracy")}
    assert len(expected["loss"]) == 131 and expected["accuracy"] == [(1, 1), (2, 1), (3, 3)]
    assert {key: points(read_tensorboard("tb"), key) for key in expected} == expected
    with tensorboard_server(tmp_path / "tb", loader) as server:
        wait_for(lambda: {key: served_by_tensorboard(server, key) for key in expected} == expected, 60)


def test_the_writer_is_within_reach():
    with TensorboardLogger("tb") as logger:
        logger.writer.add_scalar("direct", 1, 1)
        logger.add_scalar("through the logger", 2, 2)
        log_steps(logger, [3])
    stored = read_tensorboard("tb")
    assert [points(stored, key) for key in ("direct", "through the logger", "loss")] == [[(1, 1)], [(2, 2)], [(3, 3)]]


def test_artifacts_are_copied_to_a_log_dir_of_their_own():
    Path("model.pt").write_text("weights")
    with TensorboardLogger("tb") as logger:
        logger.log_artifact("model.pt", name="../best", step=3)
    ((path, content),) = read_tensorboard("tb").files.items()
    assert path.endswith("/step_3/model.pt") and content == b"weights"


def test_wrong_settings_raise_at_the_call():
    Path("file").touch()
    for error, options in [
        (ValueError, {"log_dir": "file"}),
        (ValueError, {"log_dir": "s3://b"}),
        (TypeError, {"logdir": "x"}),
    ]:
        with pytest.raises(error, match="log_dir"):
            TensorboardLogger(**options)


def test_scalar_events_are_what_protobuf_would_make_of_them():
    rng = random.Random(0)
    for _ in range(200):
        tags = tuple(f"{index}é" * rng.randint(1, 80) for index in range(rng.randint(0, 5)))
        values = {tag: rng.choice([rng.gauss(0, 9), 1e39, -1e39, 1e-46, math.inf, 0.0, 3e38]) for tag in tags}
        record = Scalars(rng.uniform(0, 2e9), rng.choice([0, 127, 128, -5, 2**62, rng.randrange(10**7)]), values)
        summary = {"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]}
        expected = Event(wall_time=record.time, step=record.step, summary=summary)
        assert Event.FromString(scalar_encoder(tags)(record)) == expected
