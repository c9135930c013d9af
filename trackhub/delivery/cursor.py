"""How far one target has got."""

import msgspec

from trackhub.journal.folder import RunFolder, write_json
from trackhub.journal.reader import Position, points_after
from trackhub.journal.records import Media, Status, Values


class Cursor(msgspec.Struct):
    """Values and media each have a position, so that a failing upload holds back no curve."""

    target: str = ""
    values: Position = Position()
    media: Position = Position()
    status: Status = "running"
    """What the tracker was last told."""
    state: dict[str, str] = {}
    rejected: int = 0
    """Points that the tracker would not take, and damaged lines."""
    unsupported: int = 0

    @property
    def position(self) -> Position:
        """All before this has been delivered."""
        return min(self.values, self.media)

    def points_left(self, folder: RunFolder) -> int:
        if self.values == self.media:
            return points_after(folder, self.values)
        return points_after(folder, self.values, Values) + points_after(folder, self.media, Media)


def read_cursor(folder: RunFolder, target_id: str) -> Cursor:
    """A missing or damaged cursor means starting over, which can repeat points but loses none."""
    path = folder.inside("delivery", f"{target_id}.json")
    try:
        return msgspec.json.decode(path.read_bytes(), type=Cursor)
    except (FileNotFoundError, ValueError, msgspec.DecodeError, RecursionError):
        return Cursor()


def write_cursor(folder: RunFolder, target_id: str, cursor: Cursor) -> None:
    write_json(folder.inside("delivery", f"{target_id}.json"), cursor)


def read_cursors(folder: RunFolder) -> dict[str, Cursor]:
    return {path.stem: read_cursor(folder, path.stem) for path in sorted(folder.inside("delivery").glob("*.json"))}
