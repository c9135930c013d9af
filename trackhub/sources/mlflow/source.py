"""Finding MLflow's runs, and reading them as records."""

import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Literal

from trackhub.journal.records import Artifact, End, Entry, Image, Labels, Params, Provenance, Scalars, Summary, Text
from trackhub.sources.base import NewProcess, Source, SourceRun
from trackhub.sources.files import Databases, small_text, unreadable
from trackhub.sources.mlflow import stores
from trackhub.sources.values import histogram_of, own_params, table_of, typed

ENDINGS: dict[str, Literal["finished", "failed", "killed"]]
ENDINGS = {"FINISHED": "finished", "FAILED": "failed", "KILLED": "killed"}
OWN_TAG = "trackhub.id"
SHORT_ID_LENGTH = 8
_OWN_MEDIA = re.compile(r"(?P<kind>text|histograms|images|tables)/(?P<key>.+)/step_(?P<step>-?[0-9]+)\.\w+")
_OWN_FILE = re.compile(r"files/(?P<key>.+?)(/step_(?P<step>-?[0-9]+))?/(?P<name>[^/]+)")
# `log_image(key=, step=)` stores a picture and a small copy of it. Its separator has changed over the versions.
_STEPPED_IMAGE = re.compile(
    r"images/(?P<key>.+)[%+]step[%+](?P<step>-?[0-9]+)[%+]timestamp[%+](?P<time>[0-9]+)(?P<rest>.*)"
)


class MLflowSource(Source):
    """A tracking server by its URL, an SQLite database, or an `mlruns` folder. Deleted runs stay behind."""

    def __init__(self) -> None:
        self._databases = Databases(stores.TABLES)

    def find(self, location: str) -> Iterator[SourceRun]:
        if location.startswith(("http://", "https://", "databricks")):
            yield from map(_as_found, stores.runs_on_server(location))
            return
        models_in = cache(stores.models_in_folder)
        for folder in stores.run_folders(location):
            try:
                yield from map(_as_found, stores.run_in_folder(folder, models_in(folder.parent)))
            except (ValueError, OSError) as error:
                yield unreadable(folder, error)
        yield from self._databases.runs_at(location, lambda database: map(_as_found, stores.runs_in_database(database)))

    def read(self, run: SourceRun) -> Iterator[Entry]:
        stored: stores.StoredRun = run.details
        run.start_time = stored.start_time / 1000 if stored.start_time else None
        tags = stored.texts("tags")
        is_own = OWN_TAG in tags
        yield _labels(stored, tags, run.name)
        params = {key: typed(tags.get(f"current.{key}", text)) for key, text in stored.texts("params").items()}
        yield from own_params(0, params) if is_own else [Params(0, params)]
        yield from _provenance(tags, run)
        yield from _metrics(stored, run, is_own=is_own)
        yield from _artifacts(stored, run, is_own=is_own)
        yield End((stored.end_time or 0) / 1000, ENDINGS.get(stored.status, "killed"), stored.status not in ENDINGS)


def _as_found(stored: stores.StoredRun) -> SourceRun:
    name = str(stored.name or stored.id[:SHORT_ID_LENGTH])
    origin = stored.texts("tags").get(OWN_TAG)
    run = SourceRun(stored.id, name, stored.home, version=stored.version, details=stored, origin=origin)
    run._defaults_to_step_0 = origin is None
    run._elsewhere = [place for place in stored.models.values() if isinstance(place, Path)]
    return run


def _labels(stored: stores.StoredRun, tags: dict[str, str], name: str) -> Labels:
    users = {key: value for key, value in tags.items() if not key.startswith(("mlflow.", "trackhub.", "current."))}
    experiment = None if stored.experiment in (None, "Default") else str(stored.experiment)
    return Labels(
        time=0,
        name=tags.get("mlflow.runName") or name,
        project=tags.get("trackhub.project") or experiment,
        group=tags.get("trackhub.group") or tags.get("mlflow.parentRunId"),
        tags=[f"{key}={value}" if value else key for key, value in users.items()],
        notes=tags.get("mlflow.note.content"),
    )


def _provenance(tags: dict[str, str], run: SourceRun) -> Iterator[Entry]:
    """Yield the commit, once. The user and the script's path are the host's details."""
    git = {
        name: tags[f"mlflow.source.git.{name}"] for name in ("commit", "branch") if f"mlflow.source.git.{name}" in tags
    }
    if git and not run.state.get("has_commit"):
        yield Provenance(0, {"git": git})
        run.state["has_commit"] = True


def _metrics(stored: stores.StoredRun, run: SourceRun, *, is_own: bool) -> Iterator[Entry]:
    """Yield the new points. A server sorts them by time, so one that came late lies among those that were taken."""
    counts, last_taken = run.state.setdefault("points", {}), run.state.setdefault("last_points", {})
    for key in stored.keys():  # noqa: SIM118
        is_checked = key in last_taken
        points = stored.points(key, counts.get(key, 0) - (1 if is_checked else 0))
        if is_checked and _moment_of(next(points, None)) != last_taken[key]:
            yield NewProcess(0, replaces_all=True)
            run.state.update(points={}, last_points={}, artifacts={})
            yield from _metrics(stored, run, is_own=is_own)
            return
        for point in points:
            if point is None:
                run.left_out["damaged points"] += 1
            elif is_own and key.startswith("summary/"):
                yield Summary(point.time / 1000, {key.removeprefix("summary/"): point.value})
            else:
                yield Scalars(point.time / 1000, point.step, {key: point.value})
            counts[key], last_taken[key] = counts.get(key, 0) + 1, _moment_of(point)


def _moment_of(point: stores.Point | None) -> list[int] | None:
    return None if point is None else [point.time, point.step]


def _artifacts(stored: stores.StoredRun, run: SourceRun, *, is_own: bool) -> Iterator[Entry]:
    taken = run.state.setdefault("artifacts", {})
    try:
        sizes = stored.artifacts()
    except (OSError, ImportError):
        run.left_out["artifact stores that cannot be reached"] += 1
        run.version = None
        return
    run.left_out["artifact stores and models that are kept elsewhere"] += stored.elsewhere
    for name, size in sizes.items():
        image = _STEPPED_IMAGE.fullmatch(name)
        if taken.get(name) == size or (image and "compressed" in image["rest"]):
            continue
        try:
            path = stored.artifact(name, run.scratch_folder())
            if image:
                key = re.sub("[#~]", "/", image["key"])
                yield Image(int(image["time"]) / 1000, key, int(image["step"]), str(path), 0, 0)
            else:
                yield _own_media(name, path) if is_own else Artifact(0, name, None, str(path))
        except OSError:
            run.left_out["artifacts that could not be fetched, and are tried again next time"] += 1
            run.version = None
            continue
        except (ValueError, TypeError, KeyError):
            run.left_out["artifacts that are damaged, or links to elsewhere"] += 1
        taken[name] = size


def _own_media(name: str, path: Path) -> Entry:
    """Return the record that trackhub has stored as this file."""
    media, file = _OWN_MEDIA.fullmatch(name), _OWN_FILE.fullmatch(name)
    if file is not None:
        return Artifact(0, file["key"], None if file["step"] is None else int(file["step"]), str(path))
    if media is None:
        return Artifact(0, name, None, str(path))
    key, step = media["key"], int(media["step"])
    if media["kind"] == "images":
        return Image(0, key, step, str(path), 0, 0)
    if media["kind"] == "text":
        return Text(0, key, step, small_text(path))
    content = json.loads(small_text(path))
    if media["kind"] == "tables":
        return table_of(0, key, step, content["columns"], content["data"])
    return histogram_of(0, key, step, content["edges"], content["counts"])
