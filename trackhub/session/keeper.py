"""The thread that keeps a live run's stored overview up, so that readers need not read its points."""

import threading
from contextlib import suppress

from trackhub.runs.overview_reader import OverviewReader
from trackhub.support.notices import BackgroundThread

INTERVAL = 10.0


class OverviewKeeper:
    """Stores the overview now and then, and once more when it is stopped. Any thread may call the methods."""

    def __init__(self, reader: OverviewReader) -> None:
        self._reader = reader
        self._stopped = threading.Event()
        self._thread = BackgroundThread("overview", self._run)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()

    def wait(self, timeout: float) -> None:
        """Wait for the last one to be stored. If that takes too long, the next reader does the rest."""
        self._thread.join(min(timeout, threading.TIMEOUT_MAX))

    def _run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._stopped.wait(INTERVAL)
            with suppress(OSError, ValueError):
                self._reader.read(saves=True)
