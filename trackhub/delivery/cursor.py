"""How far one target has got, and where that is stored."""

import hashlib
import os

import msgspec

from trackhub.journal.encoding import UNREADABLE
from trackhub.journal.folder import Manifest, RunFolder, write_json
from trackhub.journal.labels import first_labels
from trackhub.journal.reader import Position, points_after
from trackhub.journal.records import Labels, Lane, Status


class Cursor(msgspec.Struct):
    """Values and media each have a position, so that a failing upload holds back no curve.

    All before a position was delivered, or is accounted for in `held`, `rejected` or `unsupported`.
    """

    target: str = ""
    values: Position = Position()
    media: Position = Position()
    status: Status = "running"
    """What the tracker was last told."""
    state: dict[str, str] = {}
    rejected: int = 0
    """Points that the tracker would not take, and lines that are damaged or of a later trackhub."""
    unsupported: int = 0
    """Points of kinds that the tracker has no form for."""
    held: dict[Lane, list[str]] = {}
    """Journal lines that are yet to be sent. Only cursors that were stored with format 2 have any; they go first."""
    labels: Labels | None = None
    """The labels that were last sent."""
    folders: str = ""
    """What goes before a name that is only the run folder's, such as `lr0.1/`. It is settled at the first delivery."""

    def restarted(self) -> "Cursor":
        """Return a cursor that sends everything again, to the same run of the tracker."""
        return Cursor(self.target, state=self.state, folders=self.folders)

    def reaches(self, end: Position) -> bool:
        """Return whether delivery has passed all up to `end`."""
        return self.values.reaches(end) and self.media.reaches(end)

    @property
    def held_points(self) -> int:
        return sum(map(len, self.held.values()))

    def has_all(self, end: Position) -> bool:
        """Return whether the tracker has every point up to `end`, with none skipped."""
        return self.reaches(end) and not (self.held_points or self.rejected or self.unsupported)

    def owes_labels(self, labels: Labels, manifest: Manifest) -> bool:
        return labels != (self.labels or first_labels(manifest))

    def points_left(self, folder: RunFolder) -> int:
        if self.values == self.media:
            return self.held_points + points_after(folder, self.values)
        unread = points_after(folder, self.values, "values") + points_after(folder, self.media, "media")
        return self.held_points + unread


class CursorStore:
    """A run's cursors. `home` holds them: the run folder, or if that is read-only, a folder of this user's."""

    def __init__(self, folder: RunFolder, run_id: str) -> None:
        self._folder = folder
        self.home = folder if _is_writable(folder) else _stand_in_for(folder, run_id)

    def read(self, target_id: str) -> Cursor:
        """A missing or damaged cursor means starting over, which can repeat points but loses none."""
        for folder in (self.home, self._folder):
            path = folder.inside("delivery", f"{target_id}.json")
            try:
                return msgspec.json.decode(path.read_bytes(), type=Cursor, strict=False)
            except (FileNotFoundError, *UNREADABLE):
                continue
        return Cursor()

    def read_all(self) -> dict[str, Cursor]:
        folders = {self._folder, self.home}
        target_ids = {path.stem for folder in folders for path in folder.inside("delivery").glob("*.json")}
        return {target_id: self.read(target_id) for target_id in sorted(target_ids)}

    def write(self, target_id: str, cursor: Cursor) -> None:
        write_json(self.home.inside("delivery", f"{target_id}.json"), cursor)

    def delete(self, target_id: str) -> None:
        self.home.inside("delivery", f"{target_id}.json").unlink(missing_ok=True)


def _is_writable(folder: RunFolder) -> bool:
    paths = [path for path in (folder.path, folder.path / "delivery") if path.exists()]
    return all(os.access(path, os.W_OK) for path in paths)


def _stand_in_for(folder: RunFolder, run_id: str) -> RunFolder:
    import platformdirs

    place = hashlib.sha256(os.fsencode(folder.path)).hexdigest()[:8]
    return RunFolder(platformdirs.user_state_path("trackhub") / "read-only" / f"{run_id}-{place}")
