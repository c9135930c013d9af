"""The threads that keep a bucket up with a copy, for as long as a logger or a command writes to it."""

import shlex
import time
from collections.abc import Callable
from contextlib import suppress

from trackhub.mirror.copy import Copy
from trackhub.mirror.exchange import Exchange, TakenOverError
from trackhub.mirror.files import read_files
from trackhub.support.notices import BackgroundThread, tell, warn
from trackhub.support.waiting import Flag, call_with_timeout, wait_until

POLL = 0.2
RETRY_AT_THE_END = 1.0
COUNT_TIMEOUT = 2.0


class Mirror:
    """Makes an exchange whenever one is due, and uploads blobs beside that, so that lines never wait for them.

    While the owner is on this machine, it alone makes the routine ones. `prepare` is called before each, with whether
    somebody waits for it. Any thread may call the methods, and each gives up after `timeout` seconds without progress.
    """

    def __init__(
        self, copy: Copy, *, as_owner: bool = False, prepare: Callable[[bool], object] = lambda is_asked: None
    ) -> None:
        self.copy = copy
        self.error: Exception | None = None
        """Why the last exchange has failed, if it has."""
        self.is_open = self._as_owner = as_owner
        """Whether the caller still writes the run. Once it does not, each exchange may be the last."""
        self._prepare = prepare
        self._upload_error: Exception | None = None
        self._asked = self._answered = self._succeeded = self._uploads_tried = 0
        self._waited_in_vain = 0.0
        self._has_warned = self._is_ending = self._is_stopped = False
        self._wake, self._wake_uploads = Flag(), Flag()
        BackgroundThread("mirror", self._keep_up).start()
        BackgroundThread("uploads", self._keep_uploading).start()

    @property
    def is_taken_over(self) -> bool:
        return isinstance(self.error, TakenOverError)

    def send_lines(self, timeout: float, *, is_last: bool = False) -> bool:
        """Try once to send all that the logs have, and return whether the bucket has it."""
        self._is_ending = self._is_ending or is_last
        self._asked += 1
        ticket, began, before = self._asked, time.monotonic(), self.copy.state.base
        self._wake.set()
        wait_until(lambda: self._answered >= ticket or self._is_stopped, timeout, lambda: self.copy.state.base)
        if is_last and self._succeeded < ticket and self.copy.state.base == before:
            self._waited_in_vain = time.monotonic() - began
        return self._succeeded >= ticket

    def flush(self, timeout: float) -> bool:
        """Do as `send_lines` does, and send the blobs too."""
        return self.send_lines(timeout) and self._send_blobs(timeout)

    def _send_blobs(self, timeout: float) -> bool:
        blobs, tried = self.copy.blobs, self._uploads_tried
        owed = blobs.unsent().keys()

        def has_failed() -> bool:
            return self._upload_error is not None and self._uploads_tried > tried

        def progress() -> object:
            """A large upload is silent for long. It counts as going on while the bucket answers other requests."""
            return blobs.progress, self.copy.state.remote

        if owed:
            self._wake_uploads.set()
            wait_until(lambda: has_failed() or owed.isdisjoint(blobs.unsent()), timeout, progress)
        return not owed or (owed.isdisjoint(blobs.unsent()) and self.send_lines(timeout))

    def close(self, timeout: float, *, report: bool = True) -> bool:
        """Send the rest, and return whether the bucket has it all. `report` prints what it lacks.

        A last `send_lines` that has waited in vain counts towards `timeout`.
        """
        self.is_open, self._is_ending = False, True
        has_all, deadline = False, time.monotonic() + timeout - self._waited_in_vain
        try:
            while True:
                left = max(deadline - time.monotonic(), RETRY_AT_THE_END)
                has_all = self.send_lines(left) and self._send_blobs(timeout)
                if has_all or self._is_hopeless or time.monotonic() >= deadline:
                    break
                time.sleep(RETRY_AT_THE_END)
        finally:
            self.stop()
            if report and not has_all:
                self.report()
        return has_all

    def stop(self) -> None:
        """End after the requests in hand."""
        self._is_stopped = True
        self._wake.set()
        self._wake_uploads.set()

    @property
    def _is_hopeless(self) -> bool:
        return not isinstance(self.error or self._upload_error, ConnectionError | TimeoutError | None)

    def _keep_up(self) -> None:
        while not self._is_stopped:
            self._wake.wait(POLL)
            self._wake.clear()
            asked = self._asked
            is_asked = asked > self._answered
            try:
                if not self.is_taken_over and (is_asked or self._has_routine_work()):
                    self._exchange(is_asked=is_asked)
                    self._succeeded = asked
            except Exception as error:
                self.error = error
                self._warn_of(error)
            self._answered = asked

    def _has_routine_work(self) -> bool:
        return self.copy.is_due and (self._as_owner or not self.copy.has_local_owner)

    def _exchange(self, *, is_asked: bool) -> None:
        self._prepare(is_asked)
        exchange = Exchange(self.copy, as_owner=self._as_owner, is_open=self.is_open, is_last=self._is_ending)
        exchange.make(if_due=not is_asked)
        self.error = None
        if self._has_warned and self._upload_error is None:
            self._has_warned = False
            warn(f"{self.copy.bucket.url} has recovered and caught up.")
        if self.copy.blobs.unsent():
            self._wake_uploads.set()

    def _keep_uploading(self) -> None:
        while self._wake_uploads.wait() and not self._is_stopped:
            self._wake_uploads.clear()
            try:
                self.copy.blobs.upload()
                self._upload_error = None
            except Exception as error:
                self._upload_error = error
                self._warn_of(error)
            self._uploads_tried += 1

    def _warn_of(self, error: Exception) -> None:
        if isinstance(error, TakenOverError):
            warn(f"{error}. What this job logs from now on reaches neither that run nor its trackers.")
        elif not (self._has_warned or self._is_ending):
            self._has_warned = True
            warn(f"{error}. All is kept in {self.copy.home}. Sending is retried, and the trackers wait for it.")

    def report(self) -> None:
        """Print what the bucket lacks, and how to send it."""
        copy = self.copy
        if self.is_taken_over:
            with suppress(OSError, ValueError):
                call_with_timeout(Exchange(copy).pull, 5 * COUNT_TIMEOUT)  # It says where the rest is kept.
            return
        left = "the last changes"
        with suppress(OSError, ValueError):
            size = call_with_timeout(lambda: sum(copy.unsent_bytes(read_files(copy.home)).values()), COUNT_TIMEOUT)
            parts = {f"{size:,} bytes of the journal": size, "some media or files": copy.blobs.unsent()}
            left = " and ".join(words for words, amount in parts.items() if amount) or left
        cause = self.error or self._upload_error or "no progress in time"
        tell(
            f"{left} did not reach the bucket ({cause}). All is kept in {copy.home}. "
            f"To send it, on this machine: trackhub sync {shlex.quote(copy.bucket.url)}"
        )
