"""Records in the simpler forms that trackers fall back on: files, text and bar charts."""

import html
import json
import shutil
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

from trackhub.backends.base import RunInfo
from trackhub.backends.errors import RejectedError
from trackhub.backends.names import file_name
from trackhub.journal.records import Artifact, Failure, Histogram, Provenance, Table

MAX_ROWS_SHOWN = 1000
LONGEST_REASON = 250
SOURCE_FACTS = ("script", "commit", "branch", "remote", "dirty")


def param_as_text(value: object) -> str:
    """Return a param for a tracker that stores only text: a list or mapping as JSON, the rest as Python prints it."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return str(value)


def source_facts(provenance: Provenance) -> dict[str, str]:
    """Return those of `script`, `commit`, `branch`, `remote` and `dirty` that are known, as text."""
    git = provenance.values.get("git")
    facts = {"script": provenance.values.get("script"), **(git if isinstance(git, dict) else {})}
    return {name: str(facts[name]) for name in SOURCE_FACTS if facts.get(name) is not None}


def reason_of(failure: Failure) -> str:
    """Return one short line that says why a run failed."""
    reason = f"{failure.type}: {failure.message}" if failure.message else failure.type
    return " ".join(reason[:LONGEST_REASON].split())


def ending_facts(run: RunInfo) -> dict[str, str]:
    """Return `started`, `ended` and `failure` of a run that has ended. A tracker's own times are the delivery's."""
    if not run.end_time:
        return {}
    failure = reason_of(run.failure) if run.failure else ""
    return {"started": iso_time(run.start_time), "ended": iso_time(run.end_time), "failure": failure}


def iso_time(seconds: float) -> str:
    """Return a time as ISO text, in UTC and of a fixed length."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds")


def histogram_json(histogram: Histogram) -> str:
    """Return a histogram as the content of a JSON file."""
    return json.dumps({"edges": histogram.edges, "counts": histogram.counts, "non_finite": histogram.non_finite})


def histogram_bars(histogram: Histogram) -> dict[str, Any]:
    """Return a histogram as a Plotly bar trace."""
    centres = [left / 2 + right / 2 for left, right in pairwise(histogram.edges)]  # The sum could overflow.
    return {"type": "bar", "x": centres, "y": histogram.counts}


def table_html(table: Table) -> str:
    """Return a table as one line of HTML, in which every cell is plain text. Of a long one it has the first rows."""
    rows = "".join(_html_row("td", row) for row in table.rows[:MAX_ROWS_SHOWN])
    markup = f"<table><thead>{_html_row('th', table.columns)}</thead><tbody>{rows}</tbody></table>"
    if len(table.rows) > MAX_ROWS_SHOWN:
        markup += f"<p>The first {MAX_ROWS_SHOWN:,} of {len(table.rows):,} rows; the run folder has all.</p>"
    return markup


def _html_row(element: str, cells: Iterable[object]) -> str:
    texts = ("" if cell is None else "<br>".join(html.escape(str(cell)).splitlines()) for cell in cells)
    return "<tr>" + "".join(f"<{element}>{text}</{element}>" for text in texts) + "</tr>"


def step_suffix(artifact: Artifact) -> str:
    """Return the end of a path that keeps an artifact's steps apart. It is empty for one without a step."""
    return "" if artifact.step is None else f"/step_{artifact.step}"


def artifact_folder(artifact: Artifact) -> str:
    """Return a relative folder for an artifact's file, or for the content of its folder. Each step has its own."""
    return file_name(artifact.key) + step_suffix(artifact)


def artifact_files(artifact: Artifact) -> dict[str, Path]:
    """Return an artifact's files, each under its path within the artifact."""
    source = Path(artifact.path)
    if not source.is_dir():
        return {source.name: source}
    return {file.relative_to(source).as_posix(): file for file in sorted(source.rglob("*")) if file.is_file()}


def copy_artifact_to(artifact: Artifact, root: Path) -> Path:
    """Copy an artifact to its folder below `root`, and return the copy's path."""
    source = Path(artifact.path)
    folder = root / artifact_folder(artifact)
    if source.is_dir():
        return shutil.copytree(source, folder, dirs_exist_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    return shutil.copyfile(source, folder / source.name)


def check_no_links(folder: Path) -> None:
    """Raise if a folder that an SDK is to read and write holds a link. A run folder is untrusted."""
    if folder.is_symlink() or any(path.is_symlink() for path in folder.rglob("*")):
        raise RejectedError(f"{folder} holds a link, which could lead out of the run folder")
