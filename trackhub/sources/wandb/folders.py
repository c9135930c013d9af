"""Which of W&B's run folders make up one training, as their first records show."""

from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from trackhub.sources.trainings import Beginning, note_steps, starts_over
from trackhub.sources.wandb.history import values_of
from trackhub.support.framing.wandb import RecordFile

OWN_STEP = "global_step"
RECORDS_BEFORE_RUN = 10
RECORDS_TO_JUDGE_BY = 2_000


class Origin(NamedTuple):
    """When a run file was begun, in microseconds, and for which run. People use one id in several projects."""

    start: int
    run: str
    name: str
    is_fresh: bool = False
    """Whether it is known that the script did not ask to resume."""
    is_own: bool = False
    """Whether trackhub wrote it."""


def origin_of(path: Path) -> Origin | None:
    """Return what a file's first records say. If they cannot be read, `read` will say why."""
    with suppress(Exception):
        from wandb.proto.wandb_internal_pb2 import Record

        records = list(map(Record.FromString, islice(RecordFile(path, 0).records(), RECORDS_BEFORE_RUN)))
        run = next(record.run for record in records if record.HasField("run"))
        # Older SDKs do not store offline what the script asked for. They have no `segment_id` either.
        is_fresh = bool(getattr(run, "segment_id", "")) and not (
            run.resumed or run.resume or run.HasField("branch_point")
        )
        is_own = any(is_own_step(record.metric) for record in records)
        return Origin(run.start_time.ToMicroseconds(), f"{run.project}/{path.stem}", run.display_name, is_fresh, is_own)
    return None


def is_own_step(metric: Any) -> bool:
    """Return whether this is the definition with which trackhub's adapter begins."""
    return bool(metric.name == OWN_STEP and metric.options.hidden)


def _given_steps(path: Path) -> Beginning | None:
    """Return how a file's curves begin, or None if the SDK counted its rows."""
    beginning: Beginning = {}
    is_given, rows = False, 0
    with suppress(Exception):  # `read` will say why.
        from wandb.proto.wandb_internal_pb2 import Record

        for record in map(Record.FromString, islice(RecordFile(path, 0).records(), RECORDS_TO_JUDGE_BY)):
            is_given |= record.telemetry.feature.set_step_log
            if record.HasField("history"):
                row = values_of(record.history.item)
                step = int(row.get("_step", record.history.step.num))
                is_given, rows = is_given or step != rows, rows + 1
                note_steps(beginning, [key for key in row if not key.startswith("_")], step)
    return beginning if is_given or not rows else None


def trainings_among(paths: dict[Origin, Path]) -> list[list[Origin]]:
    """Part the folders with one id. Where the SDK counts the rows, only the script's `resume` tells."""
    first, *others = sorted(paths)
    trainings, earlier = [[first]], _given_steps(paths[first]) if others else None
    for origin in others:
        later = _given_steps(paths[origin])
        is_another = origin.is_fresh and earlier is None if later is None else starts_over(earlier or {}, later)
        if is_another and not origin.is_own:
            trainings.append([])
        earlier = later if is_another or earlier == {} else earlier
        trainings[-1].append(origin)
    return trainings
