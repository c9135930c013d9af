"""One HTML page of runs, which holds all that it needs."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trackhub.analysis.goals import Goal, best
from trackhub.analysis.output import replace_file
from trackhub.analysis.runs import folders_at, read_overviews
from trackhub.report.about import describe_about
from trackhub.report.content import Layout, describe_run, lay_out, names_of
from trackhub.report.curves import Curve, against, curve_of, pack_to_fit, start_times
from trackhub.report.media import describe_media, script_json
from trackhub.report.template import fill_template
from trackhub.runs.loading import read_curves, read_run
from trackhub.runs.overview import Overview
from trackhub.support.notices import WarnOnce
from trackhub.support.paths import StrPath, user_path

MAX_BYTES = 9_500_000  # Audio and video come on top.
MIN_CURVE_BYTES = 1_000_000
LEADING_PANELS = 18  # The curves of this many panels after the views get more points.


class PageOptions(NamedTuple):
    """What a page shows, besides its runs."""

    views: Sequence[Sequence[str]] = ()
    goals: Sequence[Goal] = ()
    private: bool = False
    """Whether to show commands, hosts and tracebacks."""
    reload_seconds: float | None = None
    """How often an open page reloads itself, as long as it shows a live run."""
    stale_seconds: float | None = None
    """At this age, the page takes it that whoever kept it fresh has died."""


def write_report(
    runs: StrPath | Iterable[StrPath], output: StrPath, *, views: Sequence[Sequence[str]] | None = None
) -> Path:
    """Write a page that shows run folders, or the runs below a folder, and works offline. Returns its path.

    The output is replaced atomically. `views` are panels to show first, each a list of keys or patterns. Of several
    runs, one that cannot be read is left out with a warning.
    """
    path = user_path(output, "output")
    options = PageOptions(checked_views(views, "views"))
    return replace_file(path, [render_page(read_overviews(folders_at(runs), complain=WarnOnce()), options)])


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


def render_page(labelled: Mapping[str, Overview], options: PageOptions) -> str:
    """Return the page's HTML. The curves get whatever room the rest leaves, and are read one run at a time."""
    runs = list(labelled.values())
    layout = lay_out(labelled, options.views, options.goals)
    names = names_of(list(labelled))
    without_curves = {number: read_run(runs[number].folder, keys=()) for number in _best_first(runs, layout)}
    details = describe_media(without_curves)
    about = [describe_about(number, run, runs[number], options.private) for number, run in without_curves.items()]
    content = {
        "written": time.time(),
        "reload": options.reload_seconds,
        "staleAfter": options.stale_seconds,
        "runs": [describe_run(number, names[number], run, layout) for number, run in enumerate(runs)],
        **layout._asdict(),
        **details,
        "about": about,
    }
    text = script_json(content)
    used = len(fill_template(layout.title, text).encode()) - len(script_json([details["audio"], details["videos"]]))
    room = max(MAX_BYTES - used, MIN_CURVE_BYTES)
    lengths = list(_lengths(runs, layout))
    leading = {key for panel in layout.panels[: len(options.views) + LEADING_PANELS] for key in panel.keys}
    return fill_template(layout.title, text, pack_to_fit(lambda: _curves(runs, layout), lengths, len(leading), room))


def _best_first(runs: Sequence[Overview], layout: Layout) -> list[int]:
    """Return the runs' numbers in the order in which their media get room."""
    goals = [Goal(key, f"last:{direction}" if mode == "last" else mode) for key, mode, direction in layout.goals]
    costs = [[goal.cost(best(run, goal)["value"]) for goal in goals] for run in runs]
    return sorted(range(len(runs)), key=costs.__getitem__)


def _lengths(runs: Sequence[Overview], layout: Layout) -> Iterator[tuple[int, int]]:
    """Yield the key's number and the most points of each curve that `_curves` yields, without reading any."""
    for key_number, (key, axis, _) in enumerate(layout.keys):
        lengths = [(key_number, run.curves[key].points) for run in runs if key in run.curves]
        yield from lengths
        if axis:
            yield from lengths


def _curves(runs: Sequence[Overview], layout: Layout) -> Iterator[Curve]:
    """Yield each curve whole, and if its key has an axis of its own, also as placed on that."""
    for run_number, run in enumerate(runs):
        scalars, starts = read_curves(run.folder, run.curves), start_times(run)
        for key_number, (key, axis, _) in enumerate(layout.keys):
            if key in scalars:
                whole = curve_of(run_number, key_number, scalars[key], starts)
                yield whole
                if axis:
                    yield against(whole, scalars.get(axis))
