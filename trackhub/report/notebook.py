"""What a notebook shows for a run, and for a set of runs."""

from collections.abc import Mapping

from trackhub.analysis.goals import judge, meaning
from trackhub.analysis.ranking import rank
from trackhub.analysis.runs import short_names
from trackhub.report import sketch
from trackhub.runs import Run
from trackhub.runs.loading import read_curves
from trackhub.runs.overview import Overview


def run_figure(run: Run) -> str:
    """Return HTML with the run's leading curves."""
    title = f"{run.name}: {run.status}{', diverged' if run._has_diverged else ''}"
    panels = {key: [(0, sketch.thinned(run.scalars[key]))] for key in sketch.leading_keys(run.scalars)}
    return sketch.figure(title, panels, [], len(run.scalars))


def runs_figure(runs: Mapping[str, Overview]) -> str:
    """Return HTML with the leading curves of the best runs."""
    title = f"{len(runs):,} run(s)"
    labels = list(runs)
    goals = judge(runs.values()).goals
    if goals:
        labels = [row["run"] for row in rank(runs, goals, diverged_last=True)]
        title += f", best first by {goals[0]}"
    if len(labels) > len(sketch.COLORS):
        labels = labels[: len(sketch.COLORS)]
        title += f"; the first {len(labels)} are drawn"
    return _figure(title, labels, [runs[label] for label in labels])


def _figure(title: str, labels: list[str], runs: list[Overview]) -> str:
    """Draw runs together. Keys that differ only in spelling share a panel, under the first run's spelling."""
    spellings = {meaning(key): key for run in reversed(runs) for key in run.curves}
    panels: dict[str, sketch.Lines] = {key: [] for key in sketch.leading_keys(spellings.values())}
    legend = []
    for number, (name, run) in enumerate(zip(short_names(labels, sketch.NAME_WIDTH), runs, strict=True)):
        legend.append(f"{name} (diverged)" if run.diverged else name)
        wanted = {key for key in run.curves if spellings[meaning(key)] in panels}
        for key, series in read_curves(run.folder, wanted).items():
            panels[spellings[meaning(key)]].append((number, sketch.thinned(series)))
    return sketch.figure(title, panels, legend, len(spellings))
