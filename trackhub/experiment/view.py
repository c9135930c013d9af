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

from trackhub.mirror.bucket import Bucket
from trackhub.support.files import atomic_write
from trackhub.support.notices import BackgroundThread, WarnOnce, tell
from trackhub.support.urls import url_of

PAGE = "view.html"
LONGEST_REFRESH_SECONDS = 600.0
POLL_SECONDS = 0.05
REST_PER_WORK = 9  # However long the run, the child uses at most 10% of a core.
LOW_PRIORITY = 10  # About a tenth of a busy core. At the lowest priority, a page would take minutes there.
FIRST_REFRESH_SECONDS = 2.0
RELOAD_SECONDS = (5.0, 15.0)
"""The least and the most time between an open page's reloads."""
FIRST_PAGE = (
    '<!doctype html><html lang="en"><meta http-equiv="refresh" content="2"><title>trackhub</title>'
    "<p>The run has started. Its curves will appear here in a moment.</p></html>"
)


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
        page = self._run_dir / PAGE
        # An earlier attempt's page is replaced too: it shows an ended run, and so would never reload.
        with suppress(OSError), atomic_write(page, durable=False, only_writer=True) as file:
            file.write(FIRST_PAGE.encode())
        tell(f"follow the run at {page.absolute().as_uri()}")
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        self._thread.join()
        self._refresh(is_final=True)

    def _refresh_periodically(self) -> None:
        rest = min(self._interval, FIRST_REFRESH_SECONDS)
        while not self._ended.wait(rest):
            started = time.monotonic()
            work = self._refresh(is_final=False)
            elapsed = time.monotonic() - started
            rest = max(self._interval, REST_PER_WORK * (elapsed if work is None else work))

    def _refresh(self, is_final: bool) -> float | None:
        """Replace the page. Returns the child's processor time, if it said so."""
        try:
            self._drafts.mkdir(exist_ok=True)
            last_line = self._draw(is_final)
            (self._drafts / PAGE).replace(self._run_dir / PAGE)
            if is_final and (url := url_of(self._run_dir)):
                Bucket(url).put(PAGE, (self._run_dir / PAGE).read_bytes())
            with suppress(ValueError):
                return float(last_line)
        except (OSError, ValueError) as error:
            if not self._is_called_off(is_final):
                self._warn(f"{PAGE} could not be refreshed: {error}", "failed")
        finally:
            shutil.rmtree(self._drafts, ignore_errors=True)
        return None

    def _is_called_off(self, is_final: bool) -> bool:
        """Return whether this is a periodic refresh that has to make way for the final one."""
        return not is_final and self._ended.is_set()

    def _draw(self, is_final: bool) -> str:
        """Have a child write the page among the drafts, and return its last line. Raises that if the child fails."""
        least, most = RELOAD_SECONDS
        reload_seconds = min(max(self._interval, least), most)
        seconds = [str(self._interval), str(reload_seconds)]
        arguments = [*seconds, str(self._run_dir), str(self._drafts / PAGE), json.dumps(self._panels)]
        # With -P, a module in the working directory cannot hide one of Python's.
        command = [sys.executable, "-P", "-m", "trackhub.experiment.draw", *arguments]
        messages = self._drafts / "messages"
        with (
            messages.open("wb") as log,
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as child,
        ):
            try:
                self._wait_for(child, is_final)
            finally:
                child.kill()
        last_line = messages.read_text(errors="replace").strip().rpartition("\n")[2]
        if child.returncode:
            raise ChildProcessError(last_line or f"the report ended with code {child.returncode}")
        return last_line

    def _wait_for(self, child: subprocess.Popen[bytes], is_final: bool) -> None:
        if not is_final:  # The final page holds up the job's end, so it keeps its priority.
            with suppress(OSError, AttributeError):
                os.setpriority(os.PRIO_PROCESS, child.pid, LOW_PRIORITY)
        deadline = time.monotonic() + LONGEST_REFRESH_SECONDS
        while child.poll() is None and time.monotonic() < deadline and not self._is_called_off(is_final):
            time.sleep(POLL_SECONDS)
