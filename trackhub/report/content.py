"""What the page knows of its runs before it has any point: the table's rows, and how the rest is laid out."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trackhub.analysis.goals import Goal, best, judge, keys_of, meaning, own_key
from trackhub.analysis.runs import clipped, differing_params, param_text, short_names
from trackhub.report.axes import axis_for
from trackhub.report.curves import start_times
from trackhub.report.panels import Panel, arrange
from trackhub.runs.overview import Overview
from trackhub.support.keys import by_importance, goal_direction, is_system_key, natural_order

MAX_METRICS = 100
PARAM_WIDTH = 1000
SHORT_NAME_WIDTH = 32


class Layout(NamedTuple):
    """What depends on all the runs together."""

    title: str
    panels: list[Panel]
    keys: list[tuple[str, str | None, str | None]]
    """Each key of the panels, the curve to plot it against, and which way is better. Curves name a key by its place."""
    metrics: list[tuple[str, str | None]]
    """The keys that runs can be sorted by, and which way is better."""
    goals: list[tuple[str, str, str | None]]
    """The table's first columns: a key, which of its values counts, and which way is better."""
    reason: str
    """Why the first of those was chosen, unless it was asked for."""
    differing: list[str]
    common: list[tuple[str, str]]
    """The params that all the runs agree on, and their values."""


def lay_out(labelled: Mapping[str, Overview], views: Sequence[Sequence[str]], asked: Sequence[Goal]) -> Layout:
    """Return the layout for these runs. `asked` are goals to use instead of those that the keys' names suggest."""
    runs = list(labelled.values())
    panels = arrange(runs, views)
    logged = keys_of(runs)
    named = dict.fromkeys(key for panel in panels for key in panel.keys)
    keys = [key for key in named if key in logged or not set(key) & set("*?[")]  # The page expands a view's patterns.
    goals, reason = judge(runs, asked)
    candidates = sorted((key for key in sorted(logged) if not is_system_key(key)), key=by_importance)
    metrics = {meaning(key): key for key in reversed(candidates)}
    kept = [key for key in candidates if metrics[meaning(key)] == key][:MAX_METRICS]
    differing = sorted(differing_params(runs), key=natural_order) if runs else []
    common = sorted(set(runs[0].params).difference(differing), key=natural_order) if runs else []
    with_axes = [run for run in runs if run.axes]
    directions = {goal.key: goal.direction for goal in goals if reason}
    return Layout(
        title=valid_unicode(next(iter(labelled))) if len(runs) == 1 else f"{len(runs):,} runs",
        panels=panels,
        keys=[(key, axis_for(key, with_axes), directions.get(key) or goal_direction(key)) for key in keys],
        metrics=[
            (key, directions.get(key) or goal_direction(key))
            for key in dict.fromkeys([*(goal.key for goal in goals), *kept])
        ],
        goals=[(goal.key, goal.mode.partition(":")[0], goal.direction) for goal in goals],
        reason=reason,
        differing=differing,
        common=[(name, param_text(runs[0].params[name], PARAM_WIDTH)) for name in common],
    )


def names_of(labels: Sequence[str]) -> list[tuple[str, str]]:
    """Return each label as the page can hold it, and a short form that still tells it apart."""
    valid = list(map(valid_unicode, labels))
    return list(zip(valid, short_names(valid, SHORT_NAME_WIDTH), strict=True))


def describe_run(number: int, names: tuple[str, str], run: Overview, layout: Layout) -> dict[str, Any]:
    """Return a run's row of the table. `scores` and `params` follow the layout's `metrics` and `differing`."""
    labels = (run.notes, run.project, run.group, *run.tags)
    writers = (len(run.attempts), len(run.guests))
    return {
        "id": number,
        "label": names[0],
        "short": names[1],
        "name": valid_unicode(run.name),
        "notes": run.notes and clipped(run.notes, PARAM_WIDTH),
        "status": run.status,
        "guessed": run.status_is_guess,
        "diverged": run.diverged,
        "project": run.project,
        "group": run.group,
        "tags": run.tags,
        "starts": start_times(run),
        "branched": None if run.parent is None else run.parent.time,
        "guests": len(run.guests),
        "end": run.end_time,
        "step": run.step,
        "lost": run.lost_points,
        "damaged": run.damaged_lines,
        "scores": [_scores(run, key) for key, _ in layout.metrics],
        "params": [
            param_text(run.params[name], PARAM_WIDTH) if name in run.params else None for name in layout.differing
        ],
        # These two tell a live page when to ask for the curves, and for the rest, again.
        "points": hash((run.id, *((curve.points, curve.last_time) for curve in run.curves.values()))) % 2**50,
        "records": hash((run.id, run.other_records, run.status, *writers, *labels)) % 2**50,
    }


def _scores(run: Overview, key: str) -> list[tuple[float | None, int | None]]:
    """Return the lowest, the highest and the last value, each with its step."""
    spelling = own_key(run, key)
    results = (best(run, Goal(spelling, mode)) for mode in ("min", "max", "last"))
    return [(result["value"], result["step"]) for result in results]


def valid_unicode(text: str) -> str:
    """Return text that can be encoded. It may hold a folder's name, which need not be valid Unicode."""
    return text.encode(errors="replace").decode()
