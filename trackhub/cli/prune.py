"""Free the space of older artifacts that every tracker has received. The run stays readable.

Versions of one name count together, and so do checkpoints whose names differ only in their numbers. Exit code: 0 when
every run could be looked at and pruned, and 2 otherwise.
"""

import argparse
import re
from collections import defaultdict

from trackhub.cli.common import artifact_text, runs_at
from trackhub.delivery.backlog import read_backlogs
from trackhub.delivery.cursor import CursorStore
from trackhub.journal.folder import RunFolder
from trackhub.journal.labels import read_labels
from trackhub.journal.pruning import prune_blob, size_of_blob
from trackhub.journal.reader import Position, read_chunks
from trackhub.journal.records import Artifact
from trackhub.runs.overview_reader import OverviewReader
from trackhub.support.notices import printable, tell
from trackhub.support.urls import named, typed_path

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="run folders, or folders that hold some")
    add("--keep", type=int, default=1, metavar="N", help="how many of the latest of each artifact stay (default: 1)")
    add("--dry-run", action="store_true", help="only say what would go")


def run(arguments: argparse.Namespace) -> int:
    """Prune the runs. Returns the exit code."""
    if arguments.keep < 0:
        raise ValueError(f"--keep must be 0 or more, not {arguments.keep}")
    exit_code = 0
    for folder in runs_at(arguments.runs):
        try:
            _prune(folder, arguments.keep, arguments.dry_run)
        except (OSError, ValueError) as error:
            tell(f"{named(folder.path)} cannot be pruned: {error}")
            exit_code = 2
    return exit_code


def _prune(folder: RunFolder, keep: int, dry_run: bool) -> None:
    older = _older_artifacts(folder, keep)
    needed = _reasons_to_stay(folder, older) if older else {}
    going = [artifact for artifact in older if artifact.path not in needed]
    verb = "would prune" if dry_run else "pruned"
    total = 0
    for artifact in going:
        size = size_of_blob(folder, artifact.path)
        if not dry_run:
            prune_blob(folder, artifact)
        total += size
        print(printable(f"{verb} {artifact_text(artifact.key, artifact.step, size)}"))
    summary = f"{typed_path(folder.path)}: {verb} {len(going):,} artifact(s), {total:,} bytes"
    if needed:
        summary += f"; {len(needed):,} older one(s) stay, since {' and '.join(sorted(set(needed.values())))}"
    print(printable(summary))


def _older_artifacts(folder: RunFolder, keep: int) -> list[Artifact]:
    """Return the artifacts whose files are there, apart from the latest and the best of those in force."""
    reader = OverviewReader(folder)
    lineage = reader.read().lineage()
    logged, families = [], defaultdict(list)
    for chunk in read_chunks(reader.folder, Position(), reader.bookmark.position, scalars=False):
        artifacts = [record for record in chunk.others if type(record) is Artifact and _is_there(folder, record)]
        logged += artifacts
        for artifact in lineage.kept(chunk.log, artifacts):
            is_checkpoint = artifact.key.lower().endswith(CHECKPOINT_SUFFIXES)
            families[_NUMBER.sub("0", artifact.key) if is_checkpoint else artifact.key].append(artifact)
    staying = {kept.path for family in families.values() for kept in (*family[::-1][:keep], *_best_among(family))}
    return [artifact for artifact in logged if artifact.path not in staying]


def _is_there(folder: RunFolder, artifact: Artifact) -> bool:
    return folder.inside(artifact.path).exists() or bool(folder.mirror and folder.mirror.blobs.sizes(artifact.path))


def _best_among(family: list[Artifact]) -> list[Artifact]:
    """Go by the recorded scores. A score in a name does not say which way is better, so then both extremes stay."""

    def fractions(artifact: Artifact) -> list[float]:
        return [float(found[0]) for found in _NUMBER.finditer(artifact.key) if found[1]]

    scored = [artifact for artifact in family if artifact.score is not None]
    if scored:
        return [max(scored, key=lambda artifact: artifact.score or 0)]
    latest = family[-1:] if "best" in family[0].key.lower() else []
    return [*latest, min(family, key=fractions), max(family, key=fractions)] if fractions(family[0]) else latest


def _reasons_to_stay(folder: RunFolder, artifacts: list[Artifact]) -> dict[str, str]:
    """Return, by path, why each of these artifacts that must stay does."""
    manifest = folder.read_manifest()
    cursors = CursorStore(folder, manifest.id).read_all()
    paths = {artifact.path for artifact in artifacts}
    if len(read_backlogs(folder, manifest, read_labels(folder, manifest), "running")) > len(cursors):
        return dict.fromkeys(paths, "a tracker has yet to get the run (see trackhub sync)")
    copies = {path for cursor in cursors.values() if cursor.keeps_files for path in paths - {*cursor.passed_over}}
    reasons = dict.fromkeys(paths - copies, "no tracker has a copy")
    # Most trackers keep one file for each name and step.
    last_versions = {(artifact.key, artifact.step): artifact.path for artifact in _artifacts_after(folder, Position())}
    reasons |= dict.fromkeys(copies - {*last_versions.values()}, "a later version may have replaced the tracker's copy")
    for target_id, cursor in cursors.items():
        tracker = cursor.target or target_id
        if cursor.rejected or cursor.unsupported or cursor.held.get("media"):
            return dict.fromkeys(paths, f"{tracker} has skipped some records (see trackhub show)")
        if cursor.is_sending and cursor.confirms_late:
            return dict.fromkeys(paths, f"{tracker} has yet to confirm them (see trackhub sync)")
        owed = paths & {artifact.path for artifact in _artifacts_after(folder, cursor.media)}
        reasons |= dict.fromkeys(owed, f"{tracker} has yet to get them (see trackhub sync)")
    return reasons


def _artifacts_after(folder: RunFolder, start: Position) -> list[Artifact]:
    chunks = read_chunks(folder, start, scalars=False)
    return [record for chunk in chunks for record in chunk.records if isinstance(record, Artifact)]
