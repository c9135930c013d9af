"""Trackio's store, which is not part of its public API. Its `log` cannot keep a point's time, or skip a repeat."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

STORAGE_CALLS = (
    *("bulk_alert", "bulk_log", "bulk_log_system", "commit_artifact_version"),
    *("get_run_config", "get_run_records", "rename_run", "validate_project_name"),
    *("_get_connection", "_get_process_lock", "init_db"),
)
NAMES = (
    *(f"trackio.sqlite_storage:SQLiteStorage.{call}" for call in STORAGE_CALLS),
    *(f"trackio.utils:{name}" for name in ("MEDIA_DIR", "get_storage_mode", "project_media_dir")),
    "trackio:Artifact._build_manifest",
)
# The ids of Trackio's own rows are longer.
_OWN_ROWS = """SELECT id, step, metrics FROM metrics
    WHERE id > ? AND +run_id = ? AND step >= ? AND length(log_id) = 32 ORDER BY id LIMIT 10000"""


def storage() -> Any:
    """Return the class whose static methods read and write the databases."""
    from trackio.sqlite_storage import SQLiteStorage

    return SQLiteStorage


def delete_values(project: str, run_id: str, first_steps: Mapping[str, int], *, media: bool) -> None:
    """Delete the numbers, or else the media, that we have stored under some keys, each from a step on."""
    store, last_id = storage(), -1
    path = store.init_db(project)
    while first_steps:
        with store._get_process_lock(project), store._get_connection(path) as database:
            rows = database.execute(_OWN_ROWS, (last_id, run_id, min(first_steps.values()))).fetchall()
            for last_id, step, content in rows:
                row = json.loads(content)
                cut = {key for key in row.keys() & first_steps.keys() if step >= first_steps[key]}
                kept = {key: value for key, value in row.items() if key not in cut or isinstance(value, dict) != media}
                if cut and not kept:
                    database.execute("DELETE FROM metrics WHERE id = ?", (last_id,))
                elif cut:
                    database.execute(
                        "UPDATE metrics SET metrics = ? WHERE id = ?", (json.dumps(kept).encode(), last_id)
                    )
        if not rows:
            return


def may_write_database() -> bool:
    """Return whether Trackio itself would write to the database, which it avoids on a network file system."""
    from trackio.utils import get_storage_mode

    return bool(get_storage_mode() == "sqlite")


def store_media(source: str, project: str, name: str) -> str:
    """Copy a file among a project's media, and return the path by which a row refers to it."""
    from trackio.utils import MEDIA_DIR, project_media_dir

    copy: Path = project_media_dir(project) / name
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, copy)
    return copy.relative_to(MEDIA_DIR).as_posix()


def store_artifact(artifact: Any, project: str, run_name: str, run_id: str) -> None:
    """Store a `trackio.Artifact` as a run's output. The same content again makes no new version."""
    manifest = artifact._build_manifest(project)
    storage().commit_artifact_version(
        project, artifact.name, artifact.type, None, manifest, artifact.metadata, [], run_name, run_id
    )
