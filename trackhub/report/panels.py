"""Which curves share a panel, and which panels share a section."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from trackhub.report.axes import axis_for, seems_far_ahead
from trackhub.runs.overview import Overview
from trackhub.support.keys import is_system_key, natural_order, parse_key

MIN_SECTION_NAMES = 4
SYSTEM_SECTION = "System"


class Panel(NamedTuple):
    """One plot, which overlays these keys of every run."""

    section: str
    title: str
    keys: list[str]


def arrange(runs: Collection[Overview], views: Sequence[Sequence[str]]) -> list[Panel]:
    """Return the page's panels: the views, and then one for each name, which its splits share.

    Results on a split come first, and a large family of names, such as `grads/...`, has a section of its own. The
    machine's readings come last.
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
    system_keys = sorted({key for run in runs for key in run.curves if is_system_key(key)})
    system_panels = [Panel(SYSTEM_SECTION, key, [key]) for key in sorted(system_keys, key=natural_order)]
    return view_panels + [panel for _, panel in sorted(placed)] + system_panels


def _keys_by_name(runs: Collection[Overview]) -> dict[str, list[str]]:
    """Group the runs' keys by their names without the split, each group in the order of the splits."""
    keys_by_name = defaultdict(list)
    all_keys = {key for run in runs for key in run.curves if not is_system_key(key)}
    for (_, name), key in sorted((parse_key(key), key) for key in all_keys):
        keys_by_name[name].append(key)
    return keys_by_name


def _family_of(name: str) -> str:
    return name.partition("/")[0]


def _panels_for(name: str, keys: list[str], section: str, runs: Collection[Overview]) -> list[Panel]:
    """Return one panel for all of a name's keys if they can share an axis, and otherwise one for each."""
    axes = {axis_for(key, runs) for key in keys}
    if len(keys) > 1 and len(axes) == 1 and all(_share_an_axis(run, keys) for run in runs):
        return [Panel(section, name, keys)]
    return [Panel(section, key, [key]) for key in keys]


def _share_an_axis(run: Overview, keys: Sequence[str]) -> bool:
    """Return False where one curve counts epochs and another iterations."""
    curves = [run.curves[key] for key in keys if key in run.curves]
    if len(curves) < 2:
        return True
    *others, furthest = sorted(curves, key=lambda curve: curve.last.step)
    return not any(seems_far_ahead(furthest, other) for other in others)
