"""Several runs side by side: what to call each, and how their params differ."""

import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from trackhub.journal.folder import RunFolder, find_runs
from trackhub.journal.run import Run
from trackhub.journal.run.loading import read_run
from trackhub.support.paths import StrPath


def read_labelled_runs(
    paths: Iterable[StrPath], complain: Callable[[str], object], *, superseded: bool = False
) -> dict[str, Run]:
    """Return the runs by label. One that cannot be read is left out, and `complain` is told why.

    A path is a run folder, or a folder with some below it. Raises if it is neither, or if no run can be read.
    """
    folders = dict.fromkeys(folder.path for path in paths for folder in _runs_in(RunFolder(path)))
    if not folders:
        raise ValueError("give at least one run folder")
    runs = []
    for folder in folders:
        try:
            runs.append(read_run(folder, superseded))
        except (ValueError, OSError) as error:
            is_wrong_path = isinstance(error, FileNotFoundError) and not RunFolder(folder).is_run()
            if is_wrong_path or len(folders) == 1:
                raise
            complain(f"the run {folder} is left out: {error}")
    if not runs:
        raise ValueError(f"none of the {len(folders)} runs can be read")
    return _by_label(runs)


def _runs_in(folder: RunFolder) -> list[RunFolder]:
    """Return the runs below a folder that is no run itself. If there are none, reading the folder will say so."""
    below = [] if folder.is_run() else list(find_runs(folder.path))
    return below or [folder]


def _by_label(runs: list[Run]) -> dict[str, Run]:
    """Label each run by its name, and where names repeat, by the part of its path that tells it apart."""
    root = Path(os.path.commonpath([run.path.parent for run in runs]))
    names = Counter(run.name for run in runs)
    labelled: dict[str, Run] = {}
    for run in runs:
        label = run.name
        if names[label] > 1:
            place = run.path.relative_to(root).as_posix()
            label = place if run.path.name == run.name else f"{run.name} ({place})"
        while label in labelled:
            label += "'"
        labelled[label] = run
    return labelled


def differing_params(runs: Collection[Run]) -> list[str]:
    """Return the params that some run lacks, or has with another value."""
    first, *others = (run.params for run in runs)
    absent = object()
    differing = []
    for name in sorted({name for run in runs for name in run.params}):
        value = first.get(name, absent)
        if any(_differ(value, other.get(name, absent)) for other in others):
            differing.append(name)
    return differing


def _differ(one: object, other: object) -> bool:
    """Return whether two values differ. Unlike in Python, `True` is not 1."""
    return one != other or isinstance(one, bool) != isinstance(other, bool)


def param_text(value: object, width: int) -> str:
    """Return a param's value for a table: text as it is, the rest as JSON."""
    if isinstance(value, str) and value:
        return clipped(value, width)
    return clipped(json.dumps(value, ensure_ascii=False), width)


def clipped(text: str, width: int) -> str:
    """Return the text, or if it is too long its start and end, since either may be what sets it apart."""
    if len(text) <= width:
        return text
    half = width // 2
    return f"{text[:half]}…{text[-half:]}"
