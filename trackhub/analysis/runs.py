"""Several runs side by side: what to call each, and how their params differ."""

import json
import os
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from trackhub.journal.folder import RunFolder
from trackhub.journal.run import Run, read_run
from trackhub.support.paths import StrPath


def read_runs(paths: Iterable[StrPath]) -> dict[str, Run]:
    """The runs by label: a run's name, and where names repeat, the part of its path that tells it apart."""
    runs = [read_run(path) for path in dict.fromkeys(RunFolder(path).path for path in paths)]
    if not runs:
        raise ValueError("give at least one run folder")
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
    """The params that some run lacks, or has with another value."""
    first, *others = (run.params for run in runs)
    names = {name for run in runs for name in run.params}
    absent = object()
    return sorted(
        name for name in names if any(_differ(first.get(name, absent), other.get(name, absent)) for other in others)
    )


def _differ(one: object, other: object) -> bool:
    return one != other or isinstance(one, bool) != isinstance(other, bool)


def param_text(value: object, width: int) -> str:
    return clipped(value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False), width)


def clipped(text: str, width: int) -> str:
    """The text's start and end, since either may be what sets it apart."""
    return text if len(text) <= width else f"{text[: width // 2]}…{text[-(width // 2) :]}"
