"""What `compare`, `export` and `report` share: reading the runs that the user names."""

import argparse
from typing import TYPE_CHECKING, NamedTuple

from trackhub.cli.common import runs_at
from trackhub.support.notices import tell
from trackhub.support.paths import user_path

if TYPE_CHECKING:
    from trackhub.journal.run import Run

SOME_LEFT_OUT = 1


class ReadRuns(NamedTuple):
    """The runs by label, and the exit code, which says whether any had to be left out."""

    runs: dict[str, "Run"]
    exit_code: int


def add_runs_argument(parser: argparse.ArgumentParser) -> None:
    """Add the positional argument `runs`."""
    parser.add_argument(
        "runs", nargs="*", metavar="RUN", help="run folders, or folders that hold some (default: the root)"
    )


def read_runs_at(paths: list[str], *, superseded: bool = False) -> ReadRuns:
    """Read the runs at or below these paths. One that cannot be read is named on standard error."""
    from trackhub.analysis.runs import read_labelled_runs

    folders = runs_at(str(user_path(path, "RUN")) for path in paths)
    runs = read_labelled_runs((folder.path for folder in folders), complain=tell, superseded=superseded)
    return ReadRuns(runs, 0 if len(runs) == len(folders) else SOME_LEFT_OUT)
