"""The cells of a notebook or a prompt, in which a logger is opened and used."""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from trackhub.session.endings import Verdict, verdict_after


class CellWatch:
    """Follows the cells from the current one on. `used_at` gives the time at which the logger was last used."""

    def __init__(self, used_at: Callable[[], float]) -> None:
        self.verdict: Verdict | None = None
        """That on the last cell which has used the logger."""
        self._used_at = used_at
        self._first = _current_cell()
        self._ended_at = 0.0

    @property
    def has_passed(self) -> bool:
        """Whether the cell that opened the logger is over. In a script it never is."""
        return self._first is not None and self._first != _current_cell()

    def watch(self, hooks: ExitStack) -> None:
        """Hear how each cell ends, until `hooks` is closed."""
        if (shell := _shell()) is not None:
            shell.events.register("post_run_cell", self._on_cell_end)
            hooks.callback(shell.events.unregister, "post_run_cell", self._on_cell_end)

    def _on_cell_end(self, result: Any) -> None:
        if self._used_at() > self._ended_at:
            self.verdict = verdict_after(getattr(result, "error_in_exec", None))
        self._ended_at = time.time()


def _shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def _current_cell() -> object:
    """Return something that differs from cell to cell, and is None in a script."""
    if (shell := _shell()) is not None:
        return shell.execution_count
    return object() if hasattr(sys, "ps1") else None
