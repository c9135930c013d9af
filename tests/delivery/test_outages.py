"""A real MLflow server, behind a proxy that misbehaves."""

import random
import threading
from pathlib import Path

import pytest

from tests.backends.readers import read_mlflow, read_tensorboard
from tests.helpers import identity, log_steps, points
from tests.servers import FaultyProxy, wait_for
from trackhub import HubLogger, MLflowLogger, TrackhubWarning, read_run
from trackhub.cli.main import main
from trackhub.delivery.modes import ThreadDelivery


def holds(server):
    stored = read_mlflow(server.url, read_run("run"))
    return stored.status, points(stored, "loss")


def messages(caught):
    return [str(item.message) for item in caught if item.category is TrackhubWarning]


@pytest.mark.parametrize("status", [500, 429, 400])
@pytest.mark.parametrize("first_bad_step", [0, 10])
def test_down_for_a_while(mlflow_server, proxy, status, first_bad_step):
    state = random.getstate()
    proxy.fault = lambda path, body: None if first_bad_step else status
    with pytest.warns(TrackhubWarning) as caught, MLflowLogger(proxy.url, run_dir="run") as logger:
        log_steps(logger, range(first_bad_step))
        logger.flush()
        proxy.fault = lambda path, body: status
        log_steps(logger, range(first_bad_step, 30))
        assert not logger.flush()
        proxy.fault = lambda path, body: None
        log_steps(logger, range(30, 100))
    down, recovered = messages(caught)
    assert proxy.url in down and str(status) in down and "recovered" in recovered
    assert holds(mlflow_server) == ("finished", identity(range(100)))
    assert random.getstate() == state


def test_gone_for_good_and_synced_later(mlflow_server, capsys):
    with pytest.warns(TrackhubWarning, match="cannot be reached"):
        with FaultyProxy(mlflow_server.port) as proxy:
            logger = HubLogger({"mlflow": {"tracking_uri": proxy.url}, "tensorboard": {}}, run_dir="run")
            log_steps(logger, range(1, 41))
            assert logger.flush()
        log_steps(logger, range(41, 101))
        logger.flush()
        logger.close(timeout=2)
        assert points(read_tensorboard("run/tensorboard"), "loss") == identity(range(1, 101))
        assert "60 points and the run's status did not reach mlflow" in capsys.readouterr().err
        assert main(["sync", "run", "--timeout", "1"]) == 1
    with FaultyProxy(mlflow_server.port, port=proxy.server_port):
        assert main(["sync", "run"]) == 0
    assert holds(mlflow_server) == ("finished", identity(range(1, 101)))


def test_refused_access_parks_and_keeps_everything(mlflow_server, proxy, capsys):
    proxy.fault = lambda path, body: 401 if "log-batch" in path else None
    with pytest.warns(TrackhubWarning) as caught, MLflowLogger(proxy.url, run_dir="run", close_timeout=300) as logger:
        log_steps(logger, range(100))
    (warning,) = messages(caught)
    assert "mlflow" in warning and "401" in warning
    report = capsys.readouterr().err
    assert "100 points" in report and f"trackhub sync {logger.run_dir}" in report
    assert sum("log-batch" in path for path, _ in proxy.requests) <= 2
    proxy.fault = lambda path, body: None
    assert main(["sync", "run"]) == 0
    assert holds(mlflow_server) == ("finished", identity(range(100)))


def test_replies_lost_after_storing_leave_one_run_and_each_point_once(mlflow_server, proxy):
    losing = {"experiments/create", "runs/create", "runs/log-batch", "runs/update"}

    def lose_each_once(path, body):
        if (call := path.partition("mlflow/")[2]) in losing:
            losing.remove(call)
            return "drop"
        return None

    proxy.fault = lose_each_once
    with pytest.warns(TrackhubWarning), MLflowLogger(proxy.url, "lost replies", run_dir="run") as logger:
        log_steps(logger, range(100))
    assert (holds(mlflow_server), losing) == (("finished", identity(range(100))), set())


def test_a_slow_server_gets_everything_in_batches(mlflow_server, proxy):
    trained = threading.Event()
    proxy.fault = lambda path, body: None if "log-batch" not in path or trained.wait() else 500
    with MLflowLogger(proxy.url, run_dir="run") as logger:
        for step in range(500):
            logger.log_metrics({f"value{index}": step for index in range(10)}, step)
        trained.set()
    stored = read_mlflow(mlflow_server.url, read_run("run"))
    assert [points(stored, f"value{index}") for index in range(10)] == [identity(range(500))] * 10
    assert sum("log-batch" in path for path, _ in proxy.requests) <= 10


def test_a_request_that_is_too_large_is_split_and_a_bad_record_skipped(mlflow_server, proxy):
    proxy.fault = lambda path, body: 413 if len(body) > 3000 or b'"value":13.0' in body else None
    with pytest.warns(TrackhubWarning, match="rejected"), MLflowLogger(proxy.url, run_dir="run") as logger:
        log_steps(logger, range(100))
    assert holds(mlflow_server) == ("finished", identity(step for step in range(100) if step != 13))
    assert main(["sync", "run"]) == 3


def test_a_deleted_run_parks_until_it_is_restored(mlflow_server):
    with (
        pytest.warns(TrackhubWarning, match=r"refuses|recovered"),
        MLflowLogger(mlflow_server.url, run_dir="run") as logger,
    ):
        logger.client.delete_run(logger.run_id)
        log_steps(logger, range(10))
        wait_for(lambda: not logger.flush())
        logger.client.restore_run(logger.run_id)
    assert holds(mlflow_server) == ("finished", identity(range(10)))


def test_a_failing_artifact_store_holds_back_neither_curves_nor_the_status(mlflow_server, proxy, capsys, monkeypatch):
    def stop_after_the_curves(delivery, stop=ThreadDelivery.stop):  # A busy machine may not get to them in a second.
        wait_for(lambda: all(worker.feed.values_tried.reaches(worker._end.position) for worker in delivery.workers))
        stop(delivery)

    proxy.fault = lambda path, body: 500 if "mlflow-artifacts" in path else None
    with pytest.warns(TrackhubWarning, match="takes curves, but no"):
        logger = MLflowLogger(proxy.url, run_dir="run", params={"long": "x" * 7000})
        logger.log_text("note", "text", 0)
        logger.flush()
        log_steps(logger, range(100))
        wait_for(lambda: len(holds(mlflow_server)[1]) == 100)
        with monkeypatch.context() as patch:
            patch.setattr(ThreadDelivery, "stop", stop_after_the_curves)
            logger.close(timeout=1)
    wait_for(lambda: holds(mlflow_server) == ("finished", identity(range(100))))
    assert "trackhub: 1 point " in capsys.readouterr().err
    proxy.fault = lambda path, body: None
    assert main(["sync", "run"]) == 0
    assert read_mlflow(mlflow_server.url, read_run("run"), artifacts=True).texts == ["text"]


def test_a_resume_goes_on_though_its_run_is_deleted_or_gone(mlflow_server):
    with MLflowLogger(mlflow_server.url, run_dir="run") as logger:
        log_steps(logger, [1])
        client, run_id = logger.client, logger.run_id
    client.delete_run(run_id)
    with pytest.warns(TrackhubWarning, match="restore it"), MLflowLogger(mlflow_server.url, run_dir="run") as logger:
        log_steps(logger, [2])
    (cursor,) = Path("run/delivery").glob("*.json")
    cursor.write_text(cursor.read_text().replace(run_id, "0" * 32))  # As after a new database.
    with pytest.warns(TrackhubWarning, match="sent again"), MLflowLogger(mlflow_server.url, run_dir="run") as logger:
        log_steps(logger, [3])
    assert holds(mlflow_server) == ("finished", identity([1, 2, 3]))
