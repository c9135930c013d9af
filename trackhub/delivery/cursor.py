"""How far one target has got."""

import msgspec

from trackhub.journal.folder import RunFolder, write_json
from trackhub.journal.reader import Position
from trackhub.journal.records import Status


class Cursor(msgspec.Struct):
    target: str = ""
    position: Position = Position()
    status: Status = "running"
    """What the tracker was last told."""
    state: dict[str, str] = {}
    rejected: int = 0
    """Points that the tracker would not take, and damaged lines."""
    unsupported: int = 0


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
