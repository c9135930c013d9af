"""Reading a run back with each vendor's own reader."""

import html
import json
import os
import re
import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path
from unittest import mock
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import urlopen

from trackhub.support.framing.wandb import RecordFile
from trackhub.testing import Point, Stored


def shown(markup):
    if markup.startswith("<table>"):
        return cells_in(markup)
    if markup == "**bold**":  # The sample runs' Markdown.
        return markup
    return html.unescape(re.fullmatch(r"<pre>([^<]*)</pre>", markup)[1])


def cells_in(markup):
    return "\t".join(map(html.unescape, re.findall(r"<t[hd]>([^<]*)</t[hd]>", markup)))


def files_below(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def read_tensorboard(log_dir):
    from tensorboard.backend.event_processing.event_accumulator import STORE_EVERYTHING_SIZE_GUIDANCE, EventAccumulator
    from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

    events = EventAccumulator(str(log_dir), size_guidance=STORE_EVERYTHING_SIZE_GUIDANCE).Reload()
    tags, stored = events.Tags(), Stored(files=files_below(Path(log_dir, "artifacts")))
    stored.scalars = {
        tag: [Point(e.step, e.value, e.wall_time) for e in events.Scalars(tag)] for tag in tags["scalars"]
    }
    stored.histograms = [e.histogram_value.bucket for tag in tags["histograms"] for e in events.Histograms(tag)]
    stored.images = [e.encoded_image_string for tag in tags["images"] for e in events.Images(tag)]
    stored.files |= {tag: events.Audio(tag)[-1].encoded_audio_string for tag in tags["audio"]}
    texts = {
        tag: [shown(e.tensor_proto.string_val[0].decode()) for e in events.Tensors(tag)]
        for tag in tags["tensors"]
        if tag.endswith("/text_summary")
    }
    stored.texts = [text for series in texts.values() for text in series]
    stored.status = texts.get("trackhub/status/text_summary", [None])[-1]
    if SESSION_START_INFO_TAG in events.summary_metadata:  # As in the servers, this is the first that was read.
        content = events.SummaryMetadata(SESSION_START_INFO_TAG).plugin_data.content
        hparams = parse_session_start_info_plugin_data(content).hparams
        stored.params = {key: getattr(item, item.WhichOneof("kind")) for key, item in hparams.items()}
    return stored


def served_by_tensorboard(server, tag):
    try:
        with urlopen(f"{server.url}/data/plugin/scalars/scalars?{urlencode({'run': '.', 'tag': tag})}") as reply:
            return [(step, value) for _, step, value in json.load(reply)]
    except HTTPError:  # It has not loaded the run yet.
        return None


def sessions_in_tensorboard(server):
    """The params and the status of each row of the HParams tab."""
    query = {"allowedStatuses": ["STATUS_UNKNOWN", "STATUS_SUCCESS", "STATUS_FAILURE"], "sliceSize": 10}
    request = urlencode({"request": json.dumps(query)})
    try:
        with urlopen(f"{server.url}/data/plugin/hparams/session_groups?{request}") as reply:
            groups = json.load(reply).get("sessionGroups", [])
    except HTTPError:
        return None
    return [(group["hparams"], group["sessions"][0]["status"]) for group in groups]


def mlflow_run(uri, run):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    tags = ("trackhub.id", "trackhub.generation_id")
    (remote,) = [found for tag in tags for found in client.search_runs(experiments, f"tags.`{tag}` = '{run.id}'")]
    return client, remote


def read_mlflow(uri, run, artifacts=False):
    client, remote = mlflow_run(uri, run)
    stored = Stored(status=remote.info.status.lower())
    for key in remote.data.metrics:
        history = client.get_metric_history(remote.info.run_id, key)
        stored.scalars[key] = sorted(Point(m.step, m.value, m.timestamp / 1000) for m in history)
    stored.params = {key: remote.data.tags.get(f"current.{key}", value) for key, value in remote.data.params.items()}
    tags = remote.data.tags
    own = {key: value for key, value in tags.items() if not key.startswith(("mlflow.", "trackhub.", "current."))}
    stored.labels = {
        "name": remote.info.run_name,
        "project": tags.get("trackhub.project"),
        "group": tags.get("trackhub.group"),
        "notes": tags.get("mlflow.note.content"),
        "tags": [f"{key}={value}" if value else key for key, value in own.items()],
    }
    stored.summary = {key[8:]: value for key, value in remote.data.metrics.items() if key.startswith("summary/")}
    source = {"script": "name", "commit": "git.commit", "branch": "git.branch", "remote": "git.repoURL"}
    stored.source = {name: tags.get(f"mlflow.source.{tag}") for name, tag in source.items()}
    stored.failure = tags.get("trackhub.failure", "")
    if artifacts:  # Early versions find the artifact server by the variable alone.
        with mock.patch.dict(os.environ, MLFLOW_TRACKING_URI=uri), tempfile.TemporaryDirectory() as folder:
            if client.list_artifacts(remote.info.run_id):
                stored.files = files_below(client.download_artifacts(remote.info.run_id, "", folder))
    for path, content in stored.files.items():
        if path.startswith("text/"):
            stored.texts.append(content.decode())
        elif path.startswith("histograms/"):
            stored.histograms.append(json.loads(content)["counts"])
        elif path.startswith("images/"):
            stored.images.append(content)
    return stored


def wandb_records(file):
    python = os.environ.get("PYTHON_WITH_NEW_WANDB", sys.executable)  # An older SDK has no such command.
    command = [python, "-m", "wandb", "leet", "inspect", str(file), "--json"]
    return [json.loads(line) for line in subprocess.run(command, capture_output=True, check=True).stdout.splitlines()]


def read_wandb(folder, run_id):
    """Offline, each process that has worked on a run leaves a folder of its own, under the one id."""
    stored, files = Stored(), sorted(Path(folder).glob(f"wandb/offline-run-*/run-{run_id}.wandb"))
    assert files
    for file in files:
        axes = {}
        _read_wandb_config(file, stored.params)
        for record in wandb_records(file):
            kind, body = record["type"], record.get(record["type"])
            if kind == "metric":
                axes[body["name"]] = body.get("step_metric")
            elif kind == "run":
                fields = {"name": "display_name", "group": "run_group", "notes": "notes", "tags": "tags"}
                stored.labels = {label: body.get(field) for label, field in fields.items()}
            elif kind == "summary":
                stored.summary.update(body.get("update", {}))
            elif kind == "history":
                _read_wandb_row(body["item"], axes, file.parent / "files", stored)
            elif kind == "artifact":
                entries = body["manifest"]["contents"]
                stored.files.update({entry["path"]: Path(entry["local_path"]).read_bytes() for entry in entries})
            elif kind == "exit":
                stored.status = "failed" if body["exit_code"] else "finished"
        stored.axes |= {key: axis for key, axis in axes.items() if axis not in (None, "global_step")}
    stored.source = {name: stored.summary.get(f"trackhub/{name}") for name in ("script", "commit", "branch", "remote")}
    stored.failure = stored.summary.get("trackhub/failure", "")
    moved = [label for label in ("project", "group") if f"trackhub.{label}" in stored.params]
    stored.labels |= {label: stored.params[f"trackhub.{label}"] for label in moved}
    return stored


def _read_wandb_config(file, config):
    """W&B's own command joins the parts of a nested key with dots, so it cannot show the config's sections."""
    from wandb.proto.wandb_internal_pb2 import Record

    for record in map(Record.FromString, RecordFile(file, 0).records()):
        for item in [*record.run.config.update, *record.config.update]:
            *heads, name = item.nested_key or [item.key]
            section = config
            for head in heads:
                section = section.setdefault(head, {})
            section[name] = json.loads(item.value_json)
    config.pop("_wandb", None)


def _read_wandb_row(row, axes, media, stored):
    for key, axis in axes.items():
        kind = row.get(f"{key}._type")
        if axis and key in row:
            step = row["global_step" if "global_step" in row else axis]
            name = key.replace("machine_stats/", "system/")
            assert not key.startswith("system/"), "W&B's page does not show it"
            stored.scalars.setdefault(name, []).append(Point(step, float(row[key]), row["_timestamp"]))
        elif kind == "histogram":
            stored.histograms.append(row[f"{key}.values"])
        elif kind == "html-file":
            stored.texts.append(shown((media / row[f"{key}.path"]).read_text()))
        elif kind == "image-file":
            stored.images.append((media / row[f"{key}.path"]).read_bytes())
            stored.texts += filter(None, [row.get(f"{key}.caption")])
        elif kind in ("audio-file", "video-file", "table-file"):
            stored.files[f"{kind}/{key}"] = (media / row[f"{key}.path"]).read_bytes()


def read_trackio(project, run_id):
    from trackio import SQLiteStorage, cas, utils

    (run,) = [found for found in SQLiteStorage.get_run_records(project) if found["id"] == run_id]
    config = SQLiteStorage.get_run_config(project, run_id=run_id)
    stored = Stored(params=config, labels={"name": run["name"], "group": config.get("_Group")})
    stored.labels |= {label: config.get(f"trackhub.{label}") for label in ("project", "tags", "notes")}
    stored.source = {name: config.get(f"trackhub.{name}") for name in ("script", "commit", "branch", "remote")}
    stored.status = config["trackhub.status"]
    stored.failure = "".join(alert["title"] for alert in SQLiteStorage.get_alerts(project, run_id=run_id))
    for row in SQLiteStorage.get_logs(project, run_id=run_id):
        step, time = row.pop("step"), datetime.fromisoformat(row.pop("timestamp")).timestamp()
        for key, value in row.items():
            if not isinstance(value, dict):
                stored.scalars.setdefault(key, []).append(Point(step, value, time))
            elif value["_type"] == "trackio.histogram":
                stored.histograms.append(value["values"])
            elif value["_type"] == "trackio.image":
                stored.images.append((utils.MEDIA_DIR / value["file_path"]).read_bytes())
                stored.texts += filter(None, [value["caption"]])
            elif "file_path" in value:
                stored.files[key] = (utils.MEDIA_DIR / value["file_path"]).read_bytes()
            else:
                rows = value["_value"] if value["_type"] == "trackio.table" else [{"text": value["_value"]}]
                stored.texts += [str(cell) for row in rows for cell in row.values()]
    for row in SQLiteStorage.get_system_logs(project, run_id=run_id):
        for key in row.keys() - {"timestamp"}:
            stored.system.setdefault(key, []).append(row[key])
    for artifact in SQLiteStorage.get_run_artifacts(project, run["name"], run_id)["output"]:
        for entry in SQLiteStorage.get_artifact_manifest(project, artifact["name"], "latest")["manifest"]:
            stored.files[entry["path"]] = cas.blob_path(project, entry["digest"]).read_bytes()
    return stored
