"""Writing users' text into CSV so that a spreadsheet shows it as text."""

import re

# Spreadsheets also start a cell after a semicolon, a tab or a line break, depending on their locale.
_CELL_START = re.compile(r"(?:\A|(?<=[;\t\r\n]))[\s\x00-\x1f\"]*+")
_FORMULA_SIGNS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def csv_text(text: str) -> str:
    """Return text as a quoted cell, with an apostrophe wherever a formula could start."""

    def defuse(start: re.Match[str]) -> str:
        return "'" + start[0] if text.startswith(_FORMULA_SIGNS, start.end()) else start[0]

    return '"' + _CELL_START.sub(defuse, text).replace('"', '""') + '"'
