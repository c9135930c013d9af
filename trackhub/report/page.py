"""One HTML page of runs, which holds all that it needs."""

import base64
import hashlib
import html
import time
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from trackhub.analysis.goals import best, guess_goals
from trackhub.analysis.output import replace_file
from trackhub.analysis.runs import differing_params, folders_at, param_text, read_overviews
from trackhub.journal.run import Run
from trackhub.journal.run.loading import read_run
from trackhub.journal.run.overview import Overview
from trackhub.report.about import describe_run
from trackhub.report.axes import axis_for, is_system_key
from trackhub.report.curves import against, compressed, curve_of, pack_curves, start_times
from trackhub.report.media import describe_media, describe_recordings, script_json
from trackhub.report.panels import Panel, arrange
from trackhub.support.keys import natural_order
from trackhub.support.notices import WarnOnce
from trackhub.support.paths import StrPath, user_path

MAX_BYTES = 9_500_000  # Audio and video come on top.
MIN_CURVE_BYTES = 1_000_000
LEADING_PANELS = 18  # The curves of this many panels after the views get more points.
PARAM_WIDTH = 1000
SCRIPTS = ("elements.js", "plots.js", "curves.js", "media.js", "tables.js", "page.js")


def write_report(
    runs: StrPath | Iterable[StrPath], output: StrPath, *, views: Sequence[Sequence[str]] | None = None
) -> Path:
    """Write a page that shows run folders, or the runs below a folder, and works offline. Returns its path.

    The output is replaced atomically. `views` are panels to show first, each a list of keys to overlay. Of several
    runs, one that cannot be read is left out with a warning.
    """
    path = user_path(output, "output")
    view_lists = checked_views(views, "views")
    labelled = read_overviews(folders_at(runs), complain=WarnOnce())
    return replace_file(path, [render_page(labelled, view_lists)])


def checked_views(views: Any, option: str) -> list[list[str]]:
    """Return the views as lists of keys, or raise an error that names `option`."""
    if not views:
        return []
    checked = []
    for view in views if _is_list_like(views) else [views]:
        keys = list(view) if _is_list_like(view) else []
        if not keys or not all(isinstance(key, str) and key for key in keys):
            example = "['training/loss', 'validation/loss']"
            raise ValueError(f"{option}: each view is a list of keys, such as {example}, not {view!r}")
        checked.append(keys)
    return checked


def _is_list_like(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def render_page(overviews: Mapping[str, Overview], views: Sequence[Sequence[str]]) -> str:
    """Return the page's HTML. The curves get whatever room the rest leaves."""
    labelled = {label: read_run(run.folder) for label, run in overviews.items()}
    runs = list(labelled.values())
    panels = arrange(runs, views)
    keys = _keys_of(panels)
    starts = {run: start_times(run) for run in runs}
    title = _valid_unicode(next(iter(labelled))) if len(runs) == 1 else f"{len(runs)} runs"
    axes = {key: axis_for(key, runs) for key in keys}
    recordings = describe_recordings(runs)
    content = {
        "title": title,
        "written": time.time(),
        "runs": _describe_runs(labelled, overviews, keys, starts),
        "params": _describe_params(list(overviews.values())),
        "panels": panels,
        # For each key, the runs that have it. The curves are packed in this order.
        "owners": [[number for number, run in enumerate(runs) if key in run.scalars] for key in keys],
        # For each key, the curve to plot it against. Each of its curves is then packed twice: whole, and placed.
        "axes": list(axes.values()),
        "system": [key for key in keys if is_system_key(key)],
        **describe_media(runs),
        **recordings,
    }
    parts = {**_fixed_parts(), "title": html.escape(title), "content": script_json(content).decode()}
    used = sum(len(part.encode()) for part in parts.values()) - len(script_json(recordings))
    room = max(MAX_BYTES - used, MIN_CURVE_BYTES)
    curves = []
    for key, axis in axes.items():
        for run in (run for run in runs if key in run.scalars):
            whole = curve_of(run, key, starts[run])
            curves += [whole, against(whole, run.scalars.get(axis))] if axis else [whole]
    leading = set(_keys_of(panels[: len(views) + LEADING_PANELS]))
    return Template(_asset("page.html")).substitute(parts, curves=pack_curves(curves, leading, room))


def _keys_of(panels: Sequence[Panel]) -> list[str]:
    """Return the panels' keys in order, each once."""
    return list(dict.fromkeys(key for panel in panels for key in panel.keys))


def _describe_runs(
    runs: Mapping[str, Run], overviews: Mapping[str, Overview], keys: Sequence[str], starts: Mapping[Run, list[float]]
) -> list[dict[str, Any]]:
    """Return the rows of the table of runs."""
    logged = [key for key in keys if any(key in run.scalars for run in runs.values())]
    goals = guess_goals([key for key in logged if not is_system_key(key)])
    return [
        {
            "label": _valid_unicode(label),
            "status": run.status,
            "starts": starts[run],
            "end": run.end_time,
            "step": _last_step(run),
            "best": [best(overviews[label], goal) for goal in goals],
            "lost": run.lost_points,
            "damaged": run.damaged_lines,
            **describe_run(run),
        }
        for label, run in runs.items()
    ]


def _last_step(run: Run) -> int | None:
    return max((int(series.steps[-1]) for key, series in run.scalars.items() if not is_system_key(key)), default=None)


def _describe_params(runs: Sequence[Overview]) -> list[dict[str, Any]]:
    """Return the rows of the table of params. One that all runs agree on has a single value."""
    differing = set(differing_params(runs))
    names = sorted({name for run in runs for name in run.params}, key=lambda name: (natural_order(name), name))
    rows = []
    for name in names:
        shown_runs = runs if name in differing else runs[:1]
        values = [param_text(run.params[name], PARAM_WIDTH) if name in run.params else None for run in shown_runs]
        rows.append({"name": name, "differs": name in differing, "values": values})
    return rows


def _fixed_parts() -> dict[str, str]:
    """Return the parts of the template that every page shares. `allowed` names the only scripts that may run."""
    script = "\n".join(map(_asset, SCRIPTS))
    plotly = (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8").encode()
    allowed = f"{_policy_hash(script.encode())} {_policy_hash(plotly)}"
    return {"style": _asset("page.css"), "script": script, "plotly": compressed(plotly), "allowed": allowed}


def _policy_hash(script: bytes) -> str:
    """Return how a content security policy names a script."""
    digest = base64.b64encode(hashlib.sha256(script).digest()).decode()
    return f"'sha256-{digest}'"


def _asset(name: str) -> str:
    return (files("trackhub.report") / name).read_text("utf-8")


def _valid_unicode(label: str) -> str:
    """Return a label that can be encoded. It may hold a folder's name, which need not be valid Unicode."""
    return label.encode(errors="replace").decode()
