"""Several runs side by side: finding them, what to call each, and how their params differ."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import groupby
from pathlib import Path

from trackhub.journal.folder import RunFolder, find_runs
from trackhub.mirror.trees import fetch_runs
from trackhub.runs.loading import warn_of_skipped_lines
from trackhub.runs.overview import Overview
from trackhub.runs.overview_reader import read_overview
from trackhub.support.paths import StrPath
from trackhub.support.suggestions import hint
from trackhub.support.urls import named

# A word includes its separator. A dot is one in `optimizer.lr`, but not in `0.1`.
_WORD_OF_A_NAME = re.compile(r".+?(?:[-_/,\s]+|\.(?=[a-zA-Z])|\Z)", re.DOTALL)
_SET_ASIDE = re.compile(r"~[0-9]+\Z")


def folders_at(paths: StrPath | Iterable[StrPath], *, with_inner: bool = False) -> list[RunFolder]:
    """Return the runs that the paths name, each once. A path is a run folder, or a folder with some below it.

    `with_inner` adds the runs inside a named run, such as an experiment's evaluations.
    """
    folders = {}
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        given = RunFolder(path)
        fetch_runs(given.path, with_inner=with_inner)
        found = [given] if given.is_run() and not with_inner else list(find_runs(given.path))
        if not found:
            raise FileNotFoundError(f"there is no run folder at or below {path}")
        folders.update({folder.path: folder for folder in found})
    if not folders:
        raise ValueError("give at least one run folder")
    return list(folders.values())


def read_overviews(folders: Sequence[RunFolder], complain: Callable[[str], object]) -> dict[str, Overview]:
    """Return the runs by label. One that cannot be read is left out, and `complain` is told why. Raises if all are."""
    runs = []
    for folder in folders:
        try:
            runs.append(read_overview(folder))
        except (ValueError, OSError) as error:
            if len(folders) == 1:
                raise
            complain(left_out(folder.path, error))
    if not runs:
        raise ValueError(f"none of the {len(folders)} runs can be read")
    return by_label(runs)


def left_out(path: Path, error: Exception) -> str:
    """Return what to say of a run that cannot be read."""
    return f"the run {named(path)} is left out: {error}"


def warn_of_damage(runs: Iterable[Overview]) -> None:
    """Warn as `read_run` does, for a caller who reads only the overviews."""
    for run in runs:
        warn_of_skipped_lines(run.folder, run.damaged_lines, run.unknown_lines)


def shown_name(run: Overview) -> str:
    """Return a run's name. If it was set aside, that ends like its folder, since the next run has the same name."""
    number = _SET_ASIDE.search(run.path.name)
    return run.name.removesuffix(number[0]) + number[0] if number else run.name


def by_label(runs: Sequence[Overview]) -> dict[str, Overview]:
    """Label each run by its name, and where names repeat, by the part of its path that tells it apart."""
    names = Counter(shown_name(run) for run in runs)
    root = os.path.commonpath([os.path.dirname(run.folder) for run in runs]) if len(names) < len(runs) else ""
    labelled: dict[str, Overview] = {}
    for run in runs:
        label = shown_name(run)
        if names[label] > 1:
            place = run.path.relative_to(root).as_posix()
            label = place if run.path.name == label else f"{label} ({place})"
        while label in labelled:
            label += "'"
        labelled[label] = run
    return labelled


def short_names(names: Sequence[str], width: int) -> list[str]:
    """Return names that fit a width, without the words that all share. If they would look alike, they stay longer."""
    if all(len(name) <= width for name in names):
        return list(names)
    words = [_WORD_OF_A_NAME.findall(name) for name in names]
    shared = set(words[0]).intersection(*words)
    telling = [
        "".join("…" if is_shared else "".join(part) for is_shared, part in groupby(name, shared.__contains__))
        for name in words
    ]
    if "…" in telling:  # A name has no word of its own.
        telling = list(names)
    for candidates in ([clipped(name, width - 1) for name in telling], telling):
        if len(set(candidates)) == len(set(names)):
            return candidates
    return list(names)


def differing_params(runs: Collection[Overview]) -> list[str]:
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


def params_named(name: str, params: Collection[str]) -> list[str]:
    """Return the param of this name, or else those that end in it, as `optimizer.lr` does in `lr`."""
    return [name] if name in params else sorted(param for param in params if param.endswith(f".{name}"))


def no_such_name(name: str, kind: str, known: Collection[str]) -> ValueError:
    """Return the error for a name that no run has."""
    return ValueError(f"none of the runs has a {kind} {name!r}{clipped(hint(name, known), 400)}")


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
