"""Which curves share a panel, and which panels share a section."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from trackhub.journal.run import Run, Series
from trackhub.support.keys import natural_order, parse_key

MIN_SECTION_NAMES = 4
MAX_STEP_RATIO = 3  # Curves whose steps are further apart than this, at the same moment, count different things.


class Panel(NamedTuple):
    """One plot, which overlays these keys of every run."""

    section: str
    title: str
    keys: list[str]


def arrange(runs: Collection[Run], views: Sequence[Sequence[str]]) -> list[Panel]:
    """Return the page's panels: the views, and then one for each name, which its splits share.

    Results on a split come first, and a large family of names, such as `grads/...`, has a section of its own.
    """
    keys_by_name = _keys_by_name(runs)
    family_sizes = Counter(_family_of(name) for name in keys_by_name if "/" in name)
    placed = []
    for name, keys in keys_by_name.items():
        family = _family_of(name)
        section = family if family_sizes[family] >= MIN_SECTION_NAMES else ""
        has_split = keys != [name]
        position = (natural_order(section), not has_split, len(keys) == 1, natural_order(name))
        for panel in _panels_for(name, keys, section or "Curves", runs):
            placed.append((position, panel))
    view_panels = [Panel("Views", " + ".join(view), list(dict.fromkeys(view))) for view in views]
    return view_panels + [panel for _, panel in sorted(placed)]


def _keys_by_name(runs: Collection[Run]) -> dict[str, list[str]]:
    """Group the runs' keys by their names without the split, each group in the order of the splits."""
    keys_by_name = defaultdict(list)
    all_keys = {key for run in runs for key in run.scalars}
    for (_, name), key in sorted((parse_key(key), key) for key in all_keys):
        keys_by_name[name].append(key)
    return keys_by_name


def _family_of(name: str) -> str:
    return name.partition("/")[0]


def _panels_for(name: str, keys: list[str], section: str, runs: Collection[Run]) -> list[Panel]:
    """Return one panel for all of a name's keys if they can share an axis, and otherwise one for each."""
    if len(keys) > 1 and all(_share_an_axis(run, keys) for run in runs):
        return [Panel(section, name, keys)]
    return [Panel(section, key, [key]) for key in keys]


def _share_an_axis(run: Run, keys: Sequence[str]) -> bool:
    """Return False where one curve counts epochs and another iterations."""
    curves = [run.scalars[key] for key in keys if key in run.scalars]
    if len(curves) < 2:
        return True
    *others, furthest = sorted(curves, key=lambda series: series.steps[-1])
    return not any(_is_far_ahead(furthest, other) for other in others)


def _is_far_ahead(series: Series, other: Series) -> bool:
    """Return whether a curve was at a far higher step than the other when that one ended."""
    step_by_then = series.steps[series.times < other.times[-1]].max(initial=0)
    return bool(step_by_then // MAX_STEP_RATIO > max(other.steps[-1], 0))
