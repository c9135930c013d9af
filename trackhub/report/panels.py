"""Which curves share a panel, and which panels share a section."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from trackhub.journal.run import Run
from trackhub.support.keys import Split, natural_order, parse_key

MIN_SECTION = 4


class Panel(NamedTuple):
    section: str
    title: str
    keys: list[str]


def arrange(runs: Collection[Run], views: Sequence[Sequence[str]]) -> list[Panel]:
    """The views, then a panel for each name, with results on a split first and large families in their own section."""
    by_name = defaultdict(list)
    for key in {key for run in runs for key in run.scalars}:
        split, name = parse_key(key)
        by_name[name].append((split, key))
    families = Counter(name.partition("/")[0] for name in by_name if "/" in name)
    ordered = []
    for name, members in by_name.items():
        family = name.partition("/")[0]
        section = family if families[family] >= MIN_SECTION else ""
        has_split = any(split != Split.NONE for split, _ in members)
        keys = [key for _, key in sorted(members)]
        for group in [keys] if all(_count_alike(run, keys) for run in runs) else [[key] for key in keys]:
            panel = Panel(section or "Curves", name if len(group) > 1 else group[0], group)
            ordered.append(((natural_order(section), not has_split, len(keys) == 1, natural_order(name)), panel))
    first = [Panel("Views", " + ".join(view), list(dict.fromkeys(view))) for view in views]
    return first + [panel for _, panel in sorted(ordered)]


def _count_alike(run: Run, keys: Sequence[str]) -> bool:
    """False where one curve counts epochs and another iterations: at the same moment, their steps are far apart."""
    curves = [run.scalars[key] for key in keys if key in run.scalars]
    if len(curves) < 2:
        return True
    *others, longest = sorted(curves, key=lambda series: series.steps[-1])
    return not any(
        longest.steps[longest.times < other.times[-1]].max(initial=0) // 3 > max(other.steps[-1], 0) for other in others
    )
