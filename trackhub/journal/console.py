"""An attempt's output among its private files: UTF-8 text in pieces, each named after the byte at which it starts."""

import re
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress

from trackhub.journal.folder import RunFolder
from trackhub.journal.private import PrivateFiles, private_path
from trackhub.journal.reader import Position, read_chunks
from trackhub.journal.records import Console, Start

PIECE_BYTES = 1_000_000
LAST_PIECES = 3
"""So many are kept besides the first. The very last may be nearly empty."""

_PIECE_NAME = re.compile(r"console-([0-9]{1,20})\.txt")


class ConsoleLog:
    """Keeps the beginning and the end of a text in `files`, which are those of a `PrivateFiles`. It does no I/O."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self._files = files
        self._starts = [0]
        self._last_piece = b""

    def add(self, text: str, draft: str = "") -> None:
        """Add masked text. `draft` comes after it until the next call: it is for lines that may yet be redrawn."""
        content = text.encode(errors="backslashreplace")
        while len(self._last_piece) + len(content) > PIECE_BYTES:
            room = PIECE_BYTES - len(self._last_piece)
            self._last_piece += content[:room]
            content = content[room:]
            self.skip(0)
        self._last_piece += content
        self._show(self._last_piece + draft.encode(errors="backslashreplace"))

    def skip(self, size: int) -> None:
        """Begin a new piece, after leaving out so many bytes."""
        self._show(self._last_piece)
        self._starts.append(self._starts[-1] + len(self._last_piece) + size)
        self._last_piece = b""
        if len(self._starts) > 1 + LAST_PIECES:
            self._files.pop(_piece_name(self._starts.pop(1)), None)

    def text(self) -> str:
        """Return all that is kept."""
        return _joined({start: self._files.get(_piece_name(start), b"") for start in self._starts})

    def _show(self, content: bytes) -> None:
        name = _piece_name(self._starts[-1])
        if content or name in self._files:
            self._files[name] = content


def console_of(folder: RunFolder) -> str:
    """Return what a run's attempts printed, as far as this user can read it. A line marks where a later one begins."""
    attempts: list[tuple[str, Console | None]] = []
    for chunk in read_chunks(folder, Position(), scalars=False, media=False):
        for record in chunk.lines:
            if type(record) is Start:
                attempts.append((record.id, None))
            elif type(record) is Console and attempts:
                attempts[-1] = attempts[-1][0], record
    parts = []
    for number, (attempt_id, shared) in enumerate(attempts, 1):
        text = _printed_by(folder, attempt_id, shared)
        if text:
            heading = f"[trackhub: attempt {number}]\n" if number > 1 else ""
            parts.append(heading + text.removesuffix("\n") + "\n")
    return "".join(parts)


def add_missing_lines(folder: RunFolder, attempt_id: str, output: str) -> None:
    """Give an attempt that has ended the lines of its command's masked output that it lacks, each near its place."""
    own = _printed_by(folder, attempt_id, None).splitlines(keepends=True)
    places: dict[str, deque[int]] = defaultdict(deque)
    for index, line in enumerate(own):
        places[line].append(index)
    missing: list[str] = []
    before: dict[int, list[str]] = defaultdict(list)
    for line in output.splitlines(keepends=True):
        if places.get(line):
            before[places[line].popleft()] += missing
            missing = []
        else:
            missing.append(line)
    if not (missing or any(before.values())):
        return
    files = PrivateFiles(folder, attempt_id)
    merged = [each for index, line in enumerate(own) for each in (*before.get(index, ()), line)]
    ConsoleLog(files.files).add("".join(merged + missing))
    files.store()
    for path in private_path(folder, attempt_id).glob("console-*.txt"):
        if path.name not in files.files:
            path.unlink()


def _printed_by(folder: RunFolder, attempt_id: str, shared: Console | None) -> str:
    pieces = {}
    with suppress(OSError, ValueError):
        for path in private_path(folder, attempt_id).iterdir():
            name = _PIECE_NAME.fullmatch(path.name)
            with suppress(FileNotFoundError):  # A live run drops pieces.
                if name:
                    pieces[int(name[1])] = private_path(folder, attempt_id, path.name).read_bytes()
    if not pieces and shared is not None:
        with suppress(OSError, ValueError):
            pieces[0] = folder.blob(shared.path).read_bytes()
    return _joined(pieces)


def _piece_name(start: int) -> str:
    return f"console-{start}.txt"


def _joined(pieces: Mapping[int, bytes]) -> str:
    parts, end = [], 0
    for start, content in sorted(pieces.items()):
        if start > end:
            parts.append(f"\n[trackhub: {start - end:,} bytes are left out here]\n".encode())
        parts.append(content)
        end = start + len(content)
    return b"".join(parts).decode(errors="replace")
