"""Keeps `view.html` fresh from a child process, so that drawing it takes no time from training."""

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

from trackhub.support.notices import WarnOnce

LONGEST_REFRESH = 600.0
REST_PER_WORK = 9  # However long the run, the child is busy a tenth of the time at most.


class View:
    """Refreshes the page every `interval` seconds at most while it is entered, and once more on the way out."""

    def __init__(self, folder: Path, panels: Sequence[Sequence[str]], interval: float) -> None:
        self._folder, self._panels, self._interval = folder, panels, interval
        self._drafts = folder / ".view"  # A child that is stopped halfway leaves its files here.
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_fresh, name="trackhub-view", daemon=True)
        self._warn = WarnOnce()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        self._thread.join()
        self._refresh(final=True)

    def _keep_fresh(self) -> None:
        rest = self._interval
        while not self._ended.wait(rest):
            started = time.monotonic()
            self._refresh(final=False)
            rest = max(self._interval, REST_PER_WORK * (time.monotonic() - started))

    def _refresh(self, final: bool) -> None:
        try:
            self._drafts.mkdir(exist_ok=True)
            if (problem := self._draw(final)) is None:
                (self._drafts / "view.html").replace(self._folder / "view.html")
            elif final or not self._ended.is_set():
                self._warn(f"view.html could not be refreshed: {problem}", "failed")
        except (OSError, ValueError) as error:
            self._warn(f"view.html could not be refreshed: {error}", "failed")
        finally:
            shutil.rmtree(self._drafts, ignore_errors=True)

    def _draw(self, final: bool) -> str | None:
        """Run the child to its end, and say what went wrong."""
        command = [sys.executable, "-m", "trackhub", "report", self._folder, "--output", self._drafts / "view.html"]
        command += [f"--view={'+'.join(keys)}" for keys in self._panels]
        deadline, messages = time.monotonic() + LONGEST_REFRESH, self._drafts / "messages"
        with (
            messages.open("wb") as log,
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as child,  # type: ignore[arg-type]
        ):
            try:
                if not final:  # The final page holds up the job's end, so it does not give way.
                    with suppress(OSError, AttributeError):
                        os.setpriority(os.PRIO_PROCESS, child.pid, 19)
                while child.poll() is None and time.monotonic() < deadline and (final or not self._ended.is_set()):
                    time.sleep(0.05)
            finally:
                child.kill()
        last_line = messages.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("trackhub: ")
        return (last_line or f"the report ended with code {child.returncode}") if child.returncode else None
