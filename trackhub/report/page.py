"""One HTML page of runs, which holds all that it needs."""

import base64
import hashlib
import html
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from trackhub.analysis.output import replace_file
from trackhub.analysis.ranking import best, guess_goals
from trackhub.analysis.runs import differing_params, param_text, read_runs
from trackhub.journal.run import Run
from trackhub.report.curves import Curve, compressed, pack_curves, start_times
from trackhub.report.media import describe_media, script_json
from trackhub.report.panels import arrange
from trackhub.support.keys import natural_order
from trackhub.support.paths import StrPath

MAX_BYTES = 9_500_000
MIN_CURVE_BYTES = 1_000_000
LEADING_PANELS = 18
PARAM_WIDTH = 1000
SCRIPTS = ("elements.js", "plots.js", "curves.js", "media.js", "tables.js", "page.js")


def write_report(
    runs: StrPath | Iterable[StrPath], output: StrPath, *, views: Sequence[Sequence[str]] | None = None
) -> Path:
    """Write a page that shows one run folder or several, live or ended, and works offline. Returns its path.

    The output is replaced atomically. `views` are panels to show first, each a list of keys to overlay.
    """
    views = _check_views(views)
    labelled = read_runs([runs] if isinstance(runs, str | os.PathLike) else runs)
    panels = arrange(labelled.values(), views)
    keys = list(dict.fromkeys(key for panel in panels for key in panel.keys))
    starts = {run: start_times(run) for run in labelled.values()}
    owners = [[number for number, run in enumerate(starts) if key in run.scalars] for key in keys]
    curves = [Curve(key, run.scalars[key], starts[run]) for key in keys for run in starts if key in run.scalars]
    title = _storable(next(iter(labelled)) if len(labelled) == 1 else f"{len(labelled)} runs")
    content = {
        "title": title,
        "written": time.time(),
        "runs": _describe_runs(labelled, keys, starts),
        "params": _describe_params(list(starts)),
        "panels": panels,
        "owners": owners,
        **describe_media(list(starts)),
    }
    parts = {**_fixed_parts(), "title": html.escape(title), "content": script_json(content).decode()}
    room = max(MAX_BYTES - sum(len(part.encode()) for part in parts.values()), MIN_CURVE_BYTES)
    leading = {key for panel in panels[: len(views) + LEADING_PANELS] for key in panel.keys}
    page = Template(_asset("page.html")).substitute(parts, curves=pack_curves(curves, leading, room))
    return replace_file(output, [page])


def _check_views(views: Iterable[Iterable[str]] | None) -> list[list[str]]:
    checked = []
    for view in views or ():
        keys = list(view) if isinstance(view, Iterable) and not isinstance(view, str) else []
        if not keys or not all(isinstance(key, str) and key for key in keys):
            raise ValueError(f"each view is a list of keys, such as ['training/loss', 'validation/loss'], not {view!r}")
        checked.append(keys)
    return checked


def _describe_runs(
    runs: Mapping[str, Run], keys: Sequence[str], starts: Mapping[Run, list[float]]
) -> list[dict[str, Any]]:
    goals = guess_goals([key for key in keys if any(key in run.scalars for run in runs.values())])
    return [
        {
            "label": _storable(label),
            "status": run.status,
            "starts": starts[run],
            "end": run.end_time,
            "step": max((int(series.steps[-1]) for series in run.scalars.values()), default=None),
            "best": [best(run, goal) for goal in goals],
            "lost": run.lost_points,
            "damaged": run.damaged_lines,
        }
        for label, run in runs.items()
    ]


def _describe_params(runs: Sequence[Run]) -> list[dict[str, Any]]:
    differing = set(differing_params(runs))
    names = sorted({name for run in runs for name in run.params}, key=lambda name: (natural_order(name), name))
    return [
        {
            "name": name,
            "differs": name in differing,
            "values": [
                param_text(run.params[name], PARAM_WIDTH) if name in run.params else None
                for run in (runs if name in differing else runs[:1])
            ],
        }
        for name in names
    ]


def _fixed_parts() -> dict[str, str]:
    script = "\n".join(map(_asset, SCRIPTS))
    plotly = (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8").encode()
    digests = (base64.b64encode(hashlib.sha256(code).digest()).decode() for code in (script.encode(), plotly))
    allowed = " ".join(f"'sha256-{digest}'" for digest in digests)
    return {"style": _asset("page.css"), "script": script, "plotly": compressed(plotly), "allowed": allowed}


def _asset(name: str) -> str:
    return (files("trackhub.report") / name).read_text("utf-8")


def _storable(label: str) -> str:
    """A label may hold a folder's name, which need not be valid Unicode."""
    return label.encode(errors="replace").decode()
