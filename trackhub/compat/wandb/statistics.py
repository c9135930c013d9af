"""The summaries that `define_metric(summary=...)` asks for."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from trackhub.runs import Run

STATISTICS: dict[str, Callable[[Any], Any]] = {
    "min": np.nanmin,
    "max": np.nanmax,
    "mean": np.nanmean,
    "first": lambda values: values[0],
    "last": lambda values: values[-1],
}


class Metric(str):
    """What `define_metric` returns: the name, which may be another's `step_metric`."""

    step_metric: str | None = None

    @property
    def name(self) -> str:
        """The key or pattern."""
        return str(self)


def parse_statistics(summary: str, goal: str | None) -> list[str]:
    """Return the statistics in a text such as "min,max". "none" and "copy" ask for none."""
    best = "max" if goal and goal.startswith("max") else "min"
    words = [best if word == "best" else word for word in summary.lower().replace(",", " ").split()]
    for word in words:
        if word not in (*STATISTICS, "none", "copy"):
            raise ValueError(f"summary must be made of {', '.join(STATISTICS)} or none, not {word!r}")
    return [word for word in words if word in STATISTICS]


def statistics_of(run: Run, wanted: Mapping[str, Sequence[str]]) -> dict[str, dict[str, float]]:
    """Return the statistics of each curve that a pattern in `wanted` matches."""
    results: dict[str, dict[str, float]] = {}
    for key, series in run.scalars.items():
        names = [name for pattern, names in wanted.items() if fnmatchcase(key, pattern) for name in names]
        if names and not np.isnan(series.values).all():
            results[key] = {name: float(STATISTICS[name](series.values)) for name in names}
    return results


def statistics_in(run: Run) -> dict[str, list[str]]:
    """Return the statistics that a run's summary has, so that a resume keeps them up to date."""
    wanted: dict[str, list[str]] = {}
    for key, _, name in (entry.rpartition(".") for entry in run.summary):
        if key in run.scalars and name in STATISTICS:
            wanted.setdefault(key, []).append(name)
    return wanted
