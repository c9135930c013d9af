"""Change runs' names, projects, groups, notes and tags, also while they run. An empty text removes a label.

Exit code: 0 when every run is labelled, and 2 otherwise.
"""

import argparse
import shlex
from collections.abc import Callable

from trackhub.analysis.runs import read_overviews
from trackhub.analysis.selection import Selection
from trackhub.cli.common import runs_at, trackers_of
from trackhub.journal.folder import RunFolder
from trackhub.journal.labels import LabelChange, change_labels, read_labels
from trackhub.mirror.exchange import Exchange
from trackhub.runs.overview_reader import read_overview
from trackhub.session.labels import label_change
from trackhub.support.notices import tell
from trackhub.support.urls import typed_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="run folders, or folders that hold some")
    add("--where", action="append", metavar="CONDITION", help="only the runs that meet it, as in 'lr=0.1'; repeatable")
    add("--name", help="the name of one run")
    add("--project", help="the project")
    add("--group", help="the group")
    add("--notes", help="the notes, in the place of the old ones")
    add("--tag", action="append", default=[], help="add a tag, or several between commas; repeatable")
    add("--untag", action="append", default=[], metavar="TAG", help="remove a tag; repeatable")


def run(arguments: argparse.Namespace) -> int:
    """Label the runs. Returns the exit code."""
    change = _change_from(arguments)
    folders = runs_at(arguments.runs)
    if change.name is not None and len(arguments.runs) == 1 and RunFolder(arguments.runs[0]).is_run():
        folders = folders[:1]  # Not the evaluations below it.
    unreadable: list[str] = []
    if arguments.where:
        folders = _meeting(arguments.where, folders, unreadable.append)
    if change.name is not None and len(folders) > 1:
        raise ValueError(f"--name would give {len(folders)} runs one name: give it one run, or use --group")
    for problem in unreadable:
        tell(problem)
    exit_code = 2 if unreadable else 0
    for folder in folders:
        try:
            tell(_label(folder, change))
        except OSError as error:
            tell(f"{folder.path} cannot be labelled, since its folder cannot be written ({error.strerror or error})")
            exit_code = 2
        except ValueError as error:
            tell(str(error))
            exit_code = 2
    return exit_code


def _meeting(conditions: list[str], folders: list[RunFolder], complain: Callable[[str], object]) -> list[RunFolder]:
    """Return the runs that meet every condition. `complain` hears of each that cannot be read."""
    chosen = Selection(conditions).apply(read_overviews(folders, complain))
    if not chosen:
        raise ValueError(f"none of the {len(folders):,} run(s) is as --where asks")
    return [RunFolder(run.path) for run in chosen.values()]


def _change_from(arguments: argparse.Namespace) -> LabelChange:
    tags, untag = ",".join(arguments.tag), ",".join(arguments.untag)
    change = label_change(arguments.name, arguments.project, arguments.group, arguments.notes, tags, untag)
    change.remove_tags += [tag for tag in arguments.untag if "," in tag]  # A logger can give a tag with a comma.
    if change == LabelChange():
        raise ValueError("say what to change: --name, --project, --group, --notes, --tag or --untag")
    both = set(change.add_tags) & set(change.remove_tags)
    if both:
        raise ValueError(f"the tag {min(both)!r} is given to both --tag and --untag")
    return change


def _label(folder: RunFolder, change: LabelChange) -> str:
    """Store the change, and return what to tell the user."""
    path = typed_path(folder.path)
    before = read_labels(folder, folder.read_manifest())
    labels = change_labels(folder, change)
    if folder.mirror is not None:
        try:
            Exchange(folder.mirror, is_last=True).make()
        except OSError as error:
            fix = f"trackhub sync {shlex.quote(path)}"
            raise ValueError(f"{path} is labelled only on this machine ({error}); to send the change: {fix}") from None
    if labels == before:
        return f"{path} is unchanged; its tags are: {', '.join(labels.tags) or 'none'}"
    run = read_overview(folder)
    if not trackers_of(folder, run.status):
        return f"{path} is labelled"
    if run.status == "running":
        return f"{path} is labelled; the change goes to its trackers with its points"
    return f"{path} is labelled; to send the change to its trackers: trackhub sync {shlex.quote(path)}"
