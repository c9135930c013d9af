"""Records as files, for trackers that have no better form for them."""

import json
import shutil
from pathlib import Path

from trackhub.backends.names import file_name
from trackhub.journal.records import Artifact, Histogram


def histogram_json(histogram: Histogram) -> str:
    return json.dumps({"edges": histogram.edges, "counts": histogram.counts, "non_finite": histogram.non_finite})


def artifact_folder(artifact: Artifact) -> str:
    """A relative folder for an artifact's file, or for the content of its folder. Each step has its own."""
    return file_name(artifact.key) + ("" if artifact.step is None else f"/step_{artifact.step}")


def copy_artifact_to(artifact: Artifact, root: Path) -> Path:
    source, folder = Path(artifact.path), root / artifact_folder(artifact)
    if source.is_dir():
        return shutil.copytree(source, folder, dirs_exist_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    return shutil.copyfile(source, folder / source.name)
