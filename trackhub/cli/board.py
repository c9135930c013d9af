"""The table that `watch` shows."""

import math
import shutil
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from rich.live import Live
from rich.text import Text

from trackhub.analysis.alerts import plain
from trackhub.analysis.watching import Event, WatchedRun, duration_text
from trackhub.cli.common import print_lines, status_text, trackers_of
from trackhub.cli.tables import output_width, table_lines
from trackhub.support.keys import by_importance, goal_direction, is_system_key, matches, natural_order, parse_key
from trackhub.support.urls import typed_path

SHOWN_KEYS = 2
LOG_SECONDS = 60
BACKLOG_SECONDS = 10
"""Counting a long backlog is slow, so a count is kept this long."""


class Board:
    """Redraws the table in a terminal. In a file or a pipe, it prints it when a status changes, and once a minute.

    Output that can no longer be written is dropped, since the alerts must go on.
    """

    def __init__(self, patterns: Sequence[str] | None, is_live: bool) -> None:
        self._patterns = patterns
        self._live = Live(auto_refresh=False, vertical_overflow="crop") if is_live and sys.stdout.isatty() else None
        self._printed: tuple[object, float] = (None, -math.inf)
        self._backlogs: dict[Path, tuple[object, str]] = {}

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            with suppress(OSError):
                self._live.stop()

    def announce(self, event: Event) -> None:
        """Print a line that stays above the table."""
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {plain(event.message)}"
        with suppress(OSError):
            if self._live:
                self._live.console.print(Text(line))
            else:
                print_lines([line])

    def show(self, runs: Sequence[WatchedRun]) -> None:
        """Show the live runs first, and then those that were active last."""
        with suppress(OSError):
            if self._live:
                lines = self._lines_that_fit(sorted(runs, key=_importance))
                self._live.update(Text("\n".join(lines), no_wrap=True), refresh=True)
                return
            statuses, printed = self._printed
            now_statuses = {run: run.status for run in runs}
            is_due = "running" in now_statuses.values() and time.monotonic() > printed + LOG_SECONDS
            if now_statuses != statuses or is_due:
                self._printed = now_statuses, time.monotonic()
                print_lines([*self._lines(sorted(runs, key=_importance)), ""])

    def _lines_that_fit(self, runs: Sequence[WatchedRun]) -> list[str]:
        height = shutil.get_terminal_size().lines - 2
        count = min(len(runs), max(height, 1))
        while len(lines := self._lines(runs[:count])) > height and count > 1:
            count = max(min(count - 1, count * height // len(lines)), 1)
        hidden = Counter(run.status for run in runs[count:])
        if hidden:
            lines.append(f"and {', '.join(f'{number:,} {status}' for status, number in hidden.items())}")
        return lines

    def _lines(self, runs: Sequence[WatchedRun]) -> list[str]:
        if not runs:
            return ["Waiting for a run to start."]
        keys = self._keys(runs)
        names = Counter(run.name for run in runs)
        rows = [
            {"run": run.name if names[run.name] == 1 else typed_path(run.folder.path), **self._cells(run, keys)}
            for run in runs
        ]
        shown = [heading for heading in rows[0] if any(row[heading] for row in rows)]
        return list(table_lines([{heading: row[heading] for heading in shown} for row in rows], output_width(), "run"))

    def _keys(self, runs: Sequence[WatchedRun]) -> list[str]:
        counts = Counter(key for run in runs for key in run.overview.logged)
        if self._patterns:
            return sorted((key for key in counts if matches(key, self._patterns)), key=natural_order)
        keys = sorted(counts, key=lambda key: (is_system_key(key), -counts[key], by_importance(key)))
        losses = [key for key in keys if goal_direction(key) == "min"]
        scores = [key for key in keys if goal_direction(key) == "max"]
        # The training loss is the first to show trouble.
        losses.sort(key=lambda key: (-counts[key], parse_key(key)[0]))
        return list(dict.fromkeys([*losses[:1], *scores[:1], *keys[:SHOWN_KEYS]]))[:SHOWN_KEYS]

    def _cells(self, run: WatchedRun, keys: Sequence[str]) -> dict[str, str]:
        overview = run.overview
        values = {key: curve.last.value for key, curve in overview.logged.items()}
        cells = {
            "status": status_text(run.status, has_diverged=bool(overview.diverged)),
            "step": "" if overview.step is None else f"{overview.step:,}",
            "pace": _pace_text(run.pace),
            "silent": "" if run.silence is None else duration_text(run.silence),
        }
        for key in keys:
            is_taken = key in (*cells, "run", "backlog")
            cells[f"{key} (key)" if is_taken else key] = f"{values[key]:.5g}" if key in values else ""
        return cells | {"backlog": run.problem or self._backlog(run)}

    def _backlog(self, run: WatchedRun) -> str:
        moment = time.monotonic() // BACKLOG_SECONDS if run.status == "running" else (run.status, run.revision)
        counted, text = self._backlogs.get(run.folder.path, (None, ""))
        if counted != moment:
            text = _backlog_text(run)
            self._backlogs[run.folder.path] = moment, text
        return text


def _importance(run: WatchedRun) -> tuple[bool, float, list[str]]:
    if run.status == "running":
        return False, 0, natural_order(run.name)
    return True, -(run.active_at or math.inf), []


def _pace_text(pace: float | None) -> str:
    if not pace:
        return ""
    if pace < 1:
        return f"{1 / pace:,.1f} s/step"
    return f"{pace:.3g}/s" if pace < 100 else f"{pace:,.0f}/s"


def _backlog_text(run: WatchedRun) -> str:
    """Return how many points each tracker is owed."""
    try:
        trackers = trackers_of(run.folder, run.overview.status)
    except (ValueError, OSError) as error:
        return str(error)
    return "\n".join(f"{tracker['target'].partition(' ')[0]} {tracker['points']:,}" for tracker in trackers)
