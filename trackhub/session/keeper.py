"""The thread that keeps a live run's stored overview up, so that readers need not read its points."""

from contextlib import suppress

from trackhub.runs.overview_reader import OverviewReader
from trackhub.support.notices import BackgroundThread
from trackhub.support.waiting import Flag, wait_until

INTERVAL = 10.0


class OverviewKeeper:
    """Stores the overview now and then, and once more when it is stopped. Any thread may call the methods."""

    def __init__(self, reader: OverviewReader) -> None:
        self._reader = reader
        self._asked = self._answered = 0
        self._is_stopped = False
        self._wake = Flag()
        self._thread = BackgroundThread("overview", self._run)
        self._thread.start()

    def stop(self) -> None:
        self._is_stopped = True
        self._wake.set()

    def wait(self, timeout: float) -> None:
        """Wait for one to be stored that has all which the journal has now. If that takes too long, readers do it."""
        self._asked += 1
        ticket = self._asked
        self._wake.set()
        wait_until(lambda: self._answered >= ticket or not self._thread.is_alive(), timeout)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._wake.wait(INTERVAL)
            self._wake.clear()
            asked, is_last = self._asked, self._is_stopped
            with suppress(OSError, ValueError):
                self._reader.read(saves=True)
            self._answered = asked
