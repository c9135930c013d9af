"""Keeps `view.html` fresh from a child process, so that drawing it takes no time from training."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from trackhub.support.notices import BackgroundThread, WarnOnce

PAGE = "view.html"
LONGEST_REFRESH_SECONDS = 600.0
POLL_SECONDS = 0.05
REST_PER_WORK = 9  # However long the run, the child uses at most 10% of a core.
LOWEST_PRIORITY = 19


class View:
    """Refreshes the page every `interval` seconds at most while it is entered, and once more on the way out.

    A thread makes the periodic refreshes. `__exit__` joins it before the final one, so there is one child at a time.
    """

    def __init__(self, run_dir: Path, panels: Sequence[Sequence[str]], interval: float) -> None:
        self._run_dir = run_dir
        self._panels = panels
        self._interval = interval
        self._drafts = run_dir / ".view"  # A child that is stopped halfway leaves its files here.
        self._ended = threading.Event()
        self._thread = BackgroundThread("view", self._refresh_periodically)
        self._warn = WarnOnce()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        self._thread.join()
        self._refresh(is_final=True)

    def _refresh_periodically(self) -> None:
        rest = self._interval
        while not self._ended.wait(rest):
            started = time.monotonic()
            self._refresh(is_final=False)
            rest = max(self._interval, REST_PER_WORK * (time.monotonic() - started))

    def _refresh(self, is_final: bool) -> None:
        try:
            self._drafts.mkdir(exist_ok=True)
            self._draw(is_final)
            (self._drafts / PAGE).replace(self._run_dir / PAGE)
        except (OSError, ValueError) as error:
            if not self._is_called_off(is_final):
                self._warn(f"{PAGE} could not be refreshed: {error}", "failed")
        finally:
            shutil.rmtree(self._drafts, ignore_errors=True)

    def _is_called_off(self, is_final: bool) -> bool:
        """Return whether this is a periodic refresh that has to make way for the final one."""
        return not is_final and self._ended.is_set()

    def _draw(self, is_final: bool) -> None:
        """Have a child write the page among the drafts. Raises `ChildProcessError` with its last line if it fails."""
        arguments = [str(self._run_dir), str(self._drafts / PAGE), json.dumps(self._panels)]
        command = [sys.executable, "-m", "trackhub.experiment.draw", *arguments]
        messages = self._drafts / "messages"
        with (
            messages.open("wb") as log,
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as child,
        ):
            try:
                self._wait_for(child, is_final)
            finally:
                child.kill()
        if child.returncode:
            last_line = messages.read_text(errors="replace").strip().rpartition("\n")[2]
            raise ChildProcessError(last_line or f"the report ended with code {child.returncode}")

    def _wait_for(self, child: subprocess.Popen[bytes], is_final: bool) -> None:
        if not is_final:  # The final page holds up the job's end, so it keeps its priority.
            with suppress(OSError, AttributeError):
                os.setpriority(os.PRIO_PROCESS, child.pid, LOWEST_PRIORITY)
        deadline = time.monotonic() + LONGEST_REFRESH_SECONDS
        while child.poll() is None and time.monotonic() < deadline and not self._is_called_off(is_final):
            time.sleep(POLL_SECONDS)
