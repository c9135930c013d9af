"""Folding a progress bar's redraws into its last state."""

import re

LONGEST_LINE = 10_000
"""Of a line that is not finished, only so many characters can still be redrawn."""
MOST_LINES_UP = 100

_CONTROL = re.compile(
    r"""(\r|\x08++
      | \x1b\[[0-?]{0,64}+[ -/]?[@-~]              # A colour, a move of the cursor, or an erasure.
      | \x1b\][^\x07\x1b\n]{0,2000}+(?:\x07|\x1b\\)  # A title or a link.
    )""",
    re.VERBOSE,
)
_UNFINISHED_CONTROL = re.compile(r"\x1b(\[[0-?]{0,64})?\Z")
_UP = re.compile(r"\x1b\[([0-9]{0,3})[AF]")


class Screen:
    """The plain lines that one stream leaves on a terminal.

    Text after a carriage return replaces its whole line. Overwriting only the start, as a terminal does, could leave
    a secret without the name by which it is recognised.
    """

    def __init__(self) -> None:
        self._lines = [""]
        self._row = 0
        self._replaces_line = False
        self._reach = 0
        """How far the cursor has ever gone up at a stretch, as it does for nested bars."""
        self._gone_up = 0
        self._unfinished_control = ""

    @property
    def draft(self) -> str:
        """What `take` has not returned, since it may yet be redrawn."""
        return "\n".join(self._lines).rstrip()

    def write(self, text: str) -> None:
        text = self._unfinished_control + text
        unfinished = _UNFINISHED_CONTROL.search(text, max(len(text) - 100, 0))
        self._unfinished_control = unfinished[0] if unfinished else ""
        text = text.removesuffix(self._unfinished_control)
        is_plain = not any(control in text for control in "\r\x08\x1b")  # This is far quicker than the pattern.
        for index, part in enumerate([text] if is_plain else _CONTROL.split(text)):
            if index % 2:
                self._obey(part)
            elif part:
                self._draw(part)

    def take(self, *, all_finished: bool = False) -> str:
        """Return and forget the lines that the cursor is not expected back at, or else all that are above it."""
        count = max(self._row - (0 if all_finished else self._reach), 0)
        text = "\n".join([*self._lines[:count], ""])
        del self._lines[:count]
        self._row -= count
        first = self._lines[0]
        if len(first) > LONGEST_LINE:
            text += first[:-LONGEST_LINE]
            self._lines[0] = first[-LONGEST_LINE:]
        return text

    def _draw(self, text: str) -> None:
        self._gone_up = 0
        lines, parts = self._lines, text.split("\n")
        if parts[0]:
            lines[self._row] = parts[0] if self._replaces_line else lines[self._row] + parts[0]
        drawn_before = len(lines) - self._row
        for distance, part in enumerate(parts[1:drawn_before], 1):
            lines[self._row + distance] = part or lines[self._row + distance]
        lines += parts[drawn_before:]
        self._row += len(parts) - 1
        self._replaces_line = not parts[-1]

    def _obey(self, control: str) -> None:
        if control in ("\r", "\x1b[G", "\x1b[0G", "\x1b[1G"):
            self._replaces_line = True
        elif control[0] == "\x08":
            self._lines[self._row] = self._lines[self._row][: -len(control)]
        elif control == "\x1b[2K" or (control in ("\x1b[K", "\x1b[0K") and self._replaces_line):
            self._lines[self._row] = ""
        elif up := _UP.fullmatch(control):
            distance = int(up[1] or 1)
            self._gone_up += distance
            self._reach = min(max(self._reach, self._gone_up), MOST_LINES_UP)
            self._row = max(self._row - distance, 0)
            self._replaces_line = True
