"""The HParams tab. TensorBoard keeps the first summary of a run's params that it reads, and ignores later ones.

So the latest params are in an event file of their own, which sorts before all others and is replaced as a whole.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trackhub.backends.base import RunInfo
from trackhub.backends.failures import rejecting
from trackhub.backends.tensorboard.events import FILE_VERSION
from trackhub.journal.records import Status
from trackhub.support.files import atomic_write, explain_disk_errors
from trackhub.support.framing.tensorboard import framed


def as_hparams(params: Mapping[str, Any]) -> dict[str, int | float | str]:
    """Return params in the types that TensorBoard has."""
    return {key: value if isinstance(value, int | float | str) else json.dumps(value) for key, value in params.items()}


def start_summary(run: RunInfo, params: Mapping[str, Any]) -> Any:
    """Return the summary that gives a run its params."""
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb

    with rejecting("TensorBoard"):
        return hparams_pb(as_hparams(params), trial_id=f"{run.name} {run.id[:8]}", start_time_secs=run.start_time)


def replace_hparams_file(folder: Path, run: RunInfo, params: Mapping[str, Any], status: Status) -> None:
    """Store all of the run's params, and its status if it has ended."""
    from tensorboard.compat.proto.event_pb2 import Event

    events = [
        Event(wall_time=run.start_time, file_version=FILE_VERSION),
        Event(wall_time=run.start_time, summary=start_summary(run, params)),
    ]
    if status != "running":
        events.append(Event(wall_time=run.start_time, summary=_end_summary(status, run.end_time)))
    path = folder / f"events.out.tfevents.0.trackhub-{run.id[:8]}"
    with explain_disk_errors(folder, "log_dir"), atomic_write(path, durable=status != "running") as file:
        file.write(framed(event.SerializeToString() for event in events))


def _end_summary(status: Status, end_time: float | None) -> dict[str, Any]:
    from tensorboard.plugins.hparams import metadata, plugin_data_pb2

    ending = {"status": "STATUS_SUCCESS" if status == "finished" else "STATUS_FAILURE", "end_time_secs": end_time}
    content = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(session_end_info=ending))
    return {"value": [{"tag": metadata.SESSION_END_INFO_TAG, "metadata": content, "tensor": metadata.NULL_TENSOR}]}
