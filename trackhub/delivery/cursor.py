"""How far one target has got, and where that is stored."""

import hashlib
import os

import msgspec

from trackhub.backends.base import Predecessor
from trackhub.journal.encoding import UNREADABLE
from trackhub.journal.folder import Manifest, RunFolder, write_json
from trackhub.journal.labels import first_labels
from trackhub.journal.reader import Position, points_after
from trackhub.journal.records import Labels, Status


class Correction(msgspec.Struct):
    """What a tracker has wrong. Once that is taken back, what is in force of it before `end` is sent again."""

    end: Position
    first_steps: dict[str, int] = {}
    """The curves that are wrong, each from a step on."""
    results: list[str] = []
    """The keys of the summary that the run no longer has."""
    step: int | None = None
    """The step from which a resume went on, if that is the cause."""
    has_stale_params: bool = False
    is_whole: bool = False
    """Whether the tracker has nothing yet, and is owed all values."""
    sorts: bool = False
    """Whether the curves are only out of order."""
    is_taken_back: bool = False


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
    held: dict[str, list[str]] = {}
    """Journal lines that are yet to be sent. Only cursors that were stored with format 2 have any; they go first."""
    labels: Labels | None = None
    """The labels that were last sent."""
    folders: str = ""
    """What goes before a name that is only the run folder's, such as `lr0.1/`. It is settled at the first delivery."""
    is_sending: bool | None = None
    """If this is found set, the tracker may have got any later record too. Format 2 has only `status` to go by."""
    unsure_to: Position = Position()
    """How far the tracker may have records past the positions."""
    resumes: int = 0
    """The tracker has the values that were in force after this many resumes."""
    media_resumes: int = 0
    """The same for the media."""
    compared_from: Position | None = None
    """After a further resume: from where new points were compared with the superseded ones, and repeats left out."""
    superseded_results: list[str] = []
    has_stale_params: bool = False
    correction: Correction | None = None
    history: Position = Position()
    """How far the correction has been sent."""
    sorted_points: dict[str, int] = {}
    """For each curve that goes back, how many points it had when it was last sent in the order of its steps."""
    mixed_from: int | None = None
    """In a run that can be neither corrected nor replaced: the step after which it has abandoned points too."""
    health_tags: list[str] = []
    """The tags that say what the tracker cannot: that the run has diverged, has failed or was killed."""
    keeps_files: bool = False
    """Whether the tracker stores a copy of its own of each file."""
    confirms_late: bool = False
    """Whether the positions are only assumed for as long as `is_sending`."""
    passed_over: list[str] = []
    """The artifacts before the position that were superseded before they could be sent."""
    generation: int = 0
    """How often the tracker's run was replaced by a successor."""
    predecessors: list[Predecessor] = []
    """The replaced runs that the backend has yet to hear of."""
    files_sent: Position = Position()
    """How far those runs have the media."""

    def restarted(self) -> "Cursor":
        """Return a cursor that sends everything again, to the same run of the tracker."""
        cursor = Cursor(self.target, state=self.state, folders=self.folders, resumes=self.resumes)
        cursor.is_sending, cursor.unsure_to = self.is_sending, self.unsure_to.joined(self.values)
        cursor.generation, cursor.predecessors = self.generation, self.predecessors
        cursor.mixed_from, cursor.health_tags = self.mixed_from, self.health_tags
        return cursor

    def emptied(self) -> "Cursor":
        """Do the same, for a tracker that is known to have nothing of the run."""
        return msgspec.structs.replace(self.restarted(), is_sending=False, unsure_to=Position())

    @property
    def is_being_corrected(self) -> bool:
        return self.correction is not None or bool(self.predecessors)

    def reaches(self, end: Position) -> bool:
        """Return whether delivery has passed all up to `end`."""
        return self.values.reaches(end) and self.media.reaches(end) and not self.is_being_corrected

    @property
    def held_points(self) -> int:
        return sum(map(len, self.held.values()))

    @property
    def is_assumed(self) -> bool:
        """Whether the tracker has yet to confirm what it was last sent."""
        return self.confirms_late and bool(self.is_sending)

    def has_all(self, end: Position) -> bool:
        """Return whether the tracker has every point up to `end`, with none skipped."""
        return self.reaches(end) and not (self.is_assumed or self.held_points or self.rejected or self.unsupported)

    def owes_labels(self, labels: Labels, manifest: Manifest) -> bool:
        return labels != (self.labels or first_labels(manifest))

    def points_left(self, folder: RunFolder) -> int:
        values = self.history if self.correction is not None and self.correction.is_whole else self.values
        if values == self.media:
            unread = points_after(folder, values)
        else:
            unread = points_after(folder, values, "values") + points_after(folder, self.media, "media")
        return max(self.held_points + unread, self.is_being_corrected)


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
        target_ids = {name.removesuffix(".json") for folder in folders for name in folder.names_in("delivery", ".json")}
        return {target_id: self.read(target_id) for target_id in sorted(target_ids)}

    def write(self, target_id: str, cursor: Cursor) -> None:
        write_json(self.home.inside("delivery", f"{target_id}.json"), cursor)

    def delete(self, target_id: str) -> None:
        self.home.inside("delivery", f"{target_id}.json").unlink(missing_ok=True)


def _is_writable(folder: RunFolder) -> bool:
    return all(os.access(path, os.W_OK) or not os.path.exists(path) for path in (folder.path, folder.path / "delivery"))


def _stand_in_for(folder: RunFolder, run_id: str) -> RunFolder:
    import platformdirs

    place = hashlib.sha256(os.fsencode(folder.path)).hexdigest()[:8]
    return RunFolder(platformdirs.user_state_path("trackhub") / "read-only" / f"{run_id}-{place}")
