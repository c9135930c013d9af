"""Setting a run aside, so that its folder can take another, and bringing it back.

Only the run's own parts move. Whatever else the user keeps in the folder stays, since a script may be using it.
"""

import itertools
import os
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import msgspec

from trackhub.journal.encoding import UNREADABLE
from trackhub.journal.folder import CACHE_FOLDER, MOVE_NOTE, PRIVATE_FOLDER, RunFolder, write_json

_WHOLE_PARTS = ("labels", "delivery", "import.json", CACHE_FOLDER)
_SHARED_PARTS = ("journal", "blobs", PRIVATE_FOLDER)
"""The attempt that moves a run has its own files in these."""


class _Move(msgspec.Struct):
    """The note of a move that is under way, by which the next writer ends it after a kill."""

    aside: str
    is_return: bool


def runs_set_aside(folder: RunFolder) -> list[RunFolder]:
    """Return the runs that were set aside from a folder, the latest first."""
    return [aside for aside in _places_aside(folder) if aside.is_run()]


def set_aside(folder: RunFolder, staying: Collection[str]) -> RunFolder:
    """Move a run to `<folder>~<number>`, but for the parts whose names begin as one of `staying`.

    That lies beside the folder, or inside it if there is no room beside it, as for a volume that a container mounts.
    """
    is_alone = os.path.ismount(folder.path) or not os.access(folder.path.parent, os.W_OK)
    home = folder.path if is_alone else folder.path.parent
    taken = max((_number_of(aside.path) for aside in _places_aside(folder)), default=0)
    paths = (home / f"{folder.path.name}~{number}" for number in itertools.count(taken + 1))
    aside = RunFolder(next(path for path in paths if not os.path.lexists(path)))
    aside.path.mkdir()
    _move(folder, aside, staying, is_return=False)
    return aside


def bring_back(folder: RunFolder, aside: RunFolder) -> None:
    """Move a run that was set aside back into its folder, which holds no run now."""
    _move(folder, aside, (), is_return=True)


def forget_trackers(copy: RunFolder, original_id: str) -> None:
    """Leave a copied run with nothing that leads to the trackers' runs of its original."""
    for name in _trackers_folders(copy):
        with suppress(FileNotFoundError):
            copy.inside(name).rename(copy.inside(f"{name}~{original_id[:8]}"))
    with suppress(FileNotFoundError):
        shutil.rmtree(copy.inside("delivery"))


def end_interrupted_move(folder: RunFolder, staying: Collection[str] = ()) -> None:
    """If a run was left half moved, move the rest."""
    with suppress(FileNotFoundError, *UNREADABLE):
        move = msgspec.json.decode(folder.inside(MOVE_NOTE).read_bytes(), type=_Move)
        for aside in _places_aside(folder):
            if aside.path.name == move.aside:
                _move(folder, aside, staying, is_return=move.is_return)


def move_run(source: RunFolder, destination: RunFolder, staying: Collection[str] = ()) -> None:
    """Move a run's parts, but for those whose names begin as one of `staying`."""
    for home, names in itertools.groupby(_parts_of(source, staying), os.path.dirname):
        old, new = source.inside(home), destination.inside(home)
        new.mkdir(parents=True, exist_ok=True)
        for name in map(os.path.basename, names):
            # Only its owner can move a private folder, so a colleague's stays where it is.
            with suppress(FileNotFoundError, *([PermissionError] if home == PRIVATE_FOLDER else [])):
                (old / name).replace(new / name)


def _move(folder: RunFolder, aside: RunFolder, staying: Collection[str], *, is_return: bool) -> None:
    source, destination = (aside, folder) if is_return else (folder, aside)
    write_json(folder.inside(MOVE_NOTE), _Move(aside.path.name, is_return))
    if source.is_run():
        move_run(source, destination, staying)
    folder.inside(MOVE_NOTE).unlink()
    if is_return:
        for name in ("writer.lock", "writer.lease"):
            aside.inside(name).unlink(missing_ok=True)
        for name in (*_SHARED_PARTS, ""):
            with suppress(OSError):
                aside.inside(name).rmdir()


def _parts_of(run: RunFolder, staying: Collection[str]) -> list[str]:
    """Return what makes up a run. `run.json` comes last, since it shows which folder has the run."""
    shared = [f"{part}/{path.name}" for part in _SHARED_PARTS for path in run.inside(part).glob("*")]
    own = [name for name in shared if not name.startswith(tuple(staying))]
    return [*_trackers_folders(run), *own, *_WHOLE_PARTS, "run.json"]


def _trackers_folders(run: RunFolder) -> list[str]:
    backends = {path.stem.rpartition("-")[0] for path in run.inside("delivery").glob("*-*.json")}
    names = sorted(name for name in backends - {*_SHARED_PARTS} if name.isidentifier())
    return [*names, *(path.name for name in names for path in run.path.glob(f"{name}~*"))]


def _places_aside(folder: RunFolder) -> list[RunFolder]:
    name = re.compile(re.escape(folder.path.name) + "~[0-9]+")
    paths: list[Path] = []
    for home in (folder.path.parent, folder.path):
        with suppress(OSError):
            paths += [
                home / each for each in os.listdir(home) if name.fullmatch(each) and not (home / each).is_symlink()
            ]
    return [RunFolder(path) for path in sorted(paths, key=_number_of, reverse=True)]


def _number_of(path: Path) -> int:
    return int(path.name.rpartition("~")[2])
