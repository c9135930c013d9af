"""Import runs from another tracker's files or server. Importing again adds only what is new.

Exit code: 0 when every run was read and delivered; 1 when one was not; 2 for a mistake in the command.
"""

import argparse
from collections import Counter

from trackhub.importing.importer import Importer
from trackhub.importing.run_import import ImportedRun
from trackhub.support.notices import printable, tell
from trackhub.support.urls import typed_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("locations", nargs="+", metavar="SOURCE", help="a folder with runs below it, a file, or an MLflow server's URL")
    add("--into", metavar="FOLDER", help="where the run folders go (default: the root)")
    add("--from", dest="source", metavar="NAME", help="look for this format alone, such as tensorboard, wandb or csv")
    add("--rename", action="append", default=[], metavar="OLD=NEW", help="rename a key, or with OLD*=NEW* a beginning")
    add("--to", action="append", default=[], metavar="BACKEND", help="deliver the runs there too; repeatable")
    add("--follow", action="store_true", help="keep up with live runs and new ones, until Ctrl-C")
    add("--dry-run", action="store_true", help="only show what would be imported")


def run(arguments: argparse.Namespace) -> int:
    """Import the runs. Returns the exit code."""
    importer = Importer(
        arguments.locations,
        arguments.into,
        arguments.source,
        _parse_renames(arguments.rename),
        arguments.to,
        dry_run=arguments.dry_run,
        report=_report,
    )
    if arguments.follow:
        tell("following; stop with Ctrl-C")
    results = importer.run(follow=arguments.follow)
    tell(_sum_up(results, arguments.to))
    if arguments.dry_run:
        tell("this was a dry run, and nothing was written")
    return 1 if any(map(_is_incomplete, results)) else 0


def _is_incomplete(result: ImportedRun) -> bool:
    return bool(result.error) or result.is_delivered is False


def _report(result: ImportedRun) -> None:
    """Print a line for a run with news. A lab's second import would else bury those among thousands."""
    if result.added or result.left_out or _is_incomplete(result):
        print(printable(_describe(result)), flush=True)


def _sum_up(results: list[ImportedRun], backends: list[str]) -> str:
    """Return one line about the whole import."""
    outcomes = Counter(map(_outcome, results))
    parts = [f"{count:,} {outcome}" for outcome, count in sorted(outcomes.items())]
    delivered = sum(bool(result.is_delivered) for result in results)
    if delivered:
        parts.append(f"{delivered:,} up to date in {' and '.join(backends)}")
    noun = "run" if len(results) == 1 else "runs"
    return f"found {len(results):,} {noun}: {', '.join(parts)}".removesuffix(": ")


def _outcome(result: ImportedRun) -> str:
    if _is_incomplete(result):
        return "incomplete"
    if result.added:
        return "with new data"
    return "with nothing new" if result.path else "empty"


def _parse_renames(pairs: list[str]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise ValueError(f"a --rename must have the form OLD=NEW, not {pair!r}")
    return {old: new for old, _, new in (pair.rpartition("=") for pair in pairs)}


def _describe(result: ImportedRun) -> str:
    """Return one line about a run."""
    parts = [_counts(result.added) or ("nothing new" if result.path else "no points")]
    if result.left_out:
        parts.append(f"left out: {_counts(result.left_out)}")
    if result.error:
        parts.append(f"stopped: {result.error}")
    if result.is_delivered is not None:
        parts.append("delivered" if result.is_delivered else "not all delivered")
    place = f" -> {typed_path(result.path)}" if result.path else ""
    return f"{result.name} ({result.source}){place}: {'; '.join(parts)}"


def _counts(counts: Counter[str]) -> str:
    return ", ".join(f"{kind} {count:,}" for kind, count in counts.items() if count)
