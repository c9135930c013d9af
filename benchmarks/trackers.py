"""Each tracker's logger, ours and ignite's, and a count of the points that the tracker then holds."""

import json
import os
from pathlib import Path

NAMES = {
    "tensorboard": "TensorboardLogger",
    "mlflow": "MLflowLogger",
    "wandb": "WandBLogger",
    "clearml": "ClearMLLogger",
    "neptune": "NeptuneLogger",
    "visdom": "VisdomLogger",
    "polyaxon": "PolyaxonLogger",
}


def make_logger(library, tracker, url):
    """`library` has the logger classes. Each process runs in a folder of its own, whose name labels its run."""
    label, ours = Path.cwd().name, library.__name__ == "trackhub"
    os.environ.update(MLFLOW_EXPERIMENT_NAME=label, CLEARML_CACHE_DIR=os.getcwd(), POLYAXON_HOME=os.getcwd())
    os.environ.update(POLYAXON_ARTIFACTS_ROOT=os.getcwd())
    options = {
        "tensorboard": {"log_dir": "tb"},
        "mlflow": {"tracking_uri": url},
        "wandb": {"project": "bench"},
        "clearml": {"project_name": "bench", "task_name": label},
        "neptune": {"project": "bench/bench", "mode": "offline"},
        "visdom": {"server": "127.0.0.1", "port": int(url.rpartition(":")[2] or 0), "env": label},
        "polyaxon": {"owner": "bench", "project": "bench", "is_offline": True},
    }[tracker]
    if tracker == "clearml":
        from clearml import Task

        Task.set_offline(True)
        # The SDK looks for updates while it detects the repository.
        options |= {} if ours else {"auto_connect_frameworks": {"detect_repository": False, "tensorboard": False}}
    elif tracker == "visdom" and not ours:
        options["use_incoming_socket"] = False
    elif tracker == "polyaxon" and not ours:
        options |= {"track_code": False, "track_env": False, "collect_resources": False, "artifacts_path": "plx"}
    return getattr(library, NAMES[tracker])(**options)


def count_points(tracker, url):
    """The points of the series named `value_*`, by the tracker's own reader wherever it has one."""
    return sum(count for name, count in globals()[f"_{tracker}"](url) if "value_" in name)


def _tensorboard(url):
    from tests.backends.readers import read_tensorboard

    return [(name, len(points)) for name, points in read_tensorboard("tb").scalars.items()]


def _mlflow(url):
    from mlflow import MlflowClient

    client = MlflowClient(url)
    (run,) = client.search_runs([client.get_experiment_by_name(Path.cwd().name).experiment_id])
    return [(name, len(client.get_metric_history(run.info.run_id, name))) for name in run.data.metrics]


def _wandb(url):
    from tests.backends.readers import wandb_records

    (file,) = Path().glob("**/offline-run-*/*.wandb")
    rows = (record["history"]["item"] for record in wandb_records(file) if record["type"] == "history")
    return [(name, 1) for row in rows for name in row]


def _clearml(url):
    lines = (line for file in Path().glob("**/metrics.jsonl") for line in file.read_text().splitlines())
    return [(event.get("variant", ""), 1) for line in lines for event in json.loads(line)]


def _neptune(url):
    lines = (line for file in Path().glob("**/data-*.log") for line in file.read_text().splitlines())
    operations = (json.loads(line)["obj"] for line in lines)
    return [(item["path"][-1], len(item["values"])) for item in operations if item["type"] == "LogFloats"]


def _visdom(url):
    from tests.backends.visdom_server import ask

    panes = ask(url, "win_data", eid=Path.cwd().name, win=None).values()
    return [
        (trace["name"], len(trace["x"]))
        for pane in panes
        if pane["type"] == "plot"
        for trace in pane["content"]["data"]
    ]


def _polyaxon(url):
    return [(file.stem, len(file.read_text().splitlines()) - 1) for file in Path().glob("**/events/metric/*.plx")]
