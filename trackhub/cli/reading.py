"""What the commands that read runs share: the arguments that choose runs, and reading those runs."""

import argparse
from dataclasses import dataclass, field

from trackhub.analysis.runs import read_overviews, warn_of_damage
from trackhub.analysis.selection import Selection
from trackhub.cli.common import runs_at
from trackhub.runs.overview import Overview
from trackhub.support.notices import tell
from trackhub.support.urls import local_path, named

SOME_LEFT_OUT = 1


@dataclass
class Chosen:
    """The runs by label, and the exit code, which says whether any had to be left out."""

    runs: dict[str, Overview] = field(default_factory=dict)
    exit_code: int = 0

    def leave_out(self, message: str) -> None:
        """Say why a run is left out, and let the exit code show it."""
        tell(message)
        self.exit_code = SOME_LEFT_OUT


def count(text: str) -> int:
    """Read an argument that is a whole number above 0."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def add_runs_argument(parser: argparse.ArgumentParser) -> None:
    """Add the positional argument `runs`."""
    parser.add_argument(
        "runs", nargs="*", metavar="RUN", help="run folders, or folders that hold some (default: the root)"
    )


def add_selection_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `runs`, and the flags that choose among them."""
    add_runs_argument(parser)
    flags = parser.add_argument_group("choosing runs (each flag is repeatable)")
    flags.add_argument("--where", action="append", metavar="CONDITION", help="as in 'lr<0.1 and accuracy:max>0.9'")
    flags.add_argument("--tag", action="append", help="only runs that have this tag")
    flags.add_argument("--status", action="append", help="running, finished, failed, killed or diverged")


def add_metric_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--metric`."""
    parser.add_argument(
        "--metric",
        action="append",
        metavar="NAME:min|max|last",
        help="repeatable: the first ranks, and the others break ties (default: the runs' goal, or else by names)",
    )


def selection_of(arguments: argparse.Namespace) -> Selection:
    """Return what the flags ask for."""
    return Selection(arguments.where, arguments.tag, arguments.status)


def choose_runs(arguments: argparse.Namespace, *, warn: bool = True) -> Chosen:
    """Read the overviews of the runs that the arguments choose. One that cannot be read is named on standard error."""
    selection, chosen = selection_of(arguments), Chosen()
    folders = runs_at(named(local_path(path, "RUN")) for path in arguments.runs)
    runs = read_overviews(folders, complain=chosen.leave_out)
    chosen.runs = selection.apply(runs)
    if not chosen.runs:
        raise ValueError(none_chosen(len(runs)))
    if warn:
        warn_of_damage(chosen.runs.values())
    return chosen


def none_chosen(count: int) -> str:
    """Return what to say when the flags leave no run."""
    return f"none of the {count:,} run(s) is as --where, --tag and --status ask"
