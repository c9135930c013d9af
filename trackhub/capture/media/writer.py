"""The thread that encodes and stores media, so that no scalar waits for it."""

import errno
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from trackhub.capture.limits import shortened
from trackhub.capture.recorder import Recorder
from trackhub.journal.log import LogWriter
from trackhub.journal.records import Entry
from trackhub.support.notices import BackgroundThread, WarnOnce
from trackhub.support.waiting import Flag, wait_until

BUDGET = 512_000_000
"""Bytes of copies that may wait for the encoder. Past that, logging waits for room."""
HURRY_AT = BUDGET // 16
"""With this many bytes waiting, encoders trade size for speed."""
LONGEST_ENCODING = 60.0
"""For this long, encoding one item counts as progress. It may be waiting for a device that hangs."""
LONGEST_STORING = 10.0
"""A disk that takes longer than this for one item is stuck, and logging waits for it no more."""
RETRY_INTERVAL = 0.5

_MAY_PASS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ESTALE, errno.ENOENT)


class Encoded(NamedTuple):
    """A finished record. With `content`, the record's `path` is the name of the file to store it in."""

    record: Entry
    content: bytes | None = None


class MediaJob(NamedTuple):
    """One logged item, copied but not yet encoded."""

    key: str
    size: int
    """About how many bytes it keeps alive."""
    encode: Callable[[bool], Encoded]
    """Runs on the media thread, and touches no run folder. Its argument says that speed matters more than size."""


class MediaWriter:
    """Encodes jobs in order, stores their files, and then gives their records to the recorder.

    Any thread may call the methods. A job stays in the queue until it is stored, so while the disk is full it is kept,
    and tried again.
    """

    def __init__(self, writer: LogWriter, recorder: Recorder) -> None:
        self._writer = writer
        self._recorder = recorder
        self._queue: deque[MediaJob] = deque()
        self._bytes_in = 0
        self._jobs_in = 0
        self._last_job_of: dict[str, int] = {}
        self._stuck_at: int | None = None
        self._stop_requested = False
        self._wake = Flag()
        self._warn = WarnOnce()

        # Written by the media thread alone.
        self._bytes_out = 0
        self._jobs_out = 0
        self._encoding_since: float | None = None
        self._disk_error: OSError | None = None

        self._thread = BackgroundThread("media", self._run)
        self._thread.start()

    def has_room(self, key: str) -> bool:
        """Wait until another item may be copied. If storing is stuck, return False and count the item as lost."""
        if self._is_crowded and self._stuck_at != self._jobs_out:
            wait_until(lambda: not self._is_crowded or self._disk_error is not None, LONGEST_STORING, self._progress)
            self._stuck_at = self._jobs_out if self._is_crowded else None
        if not self._is_crowded:
            return True
        self._recorder.lost_points += 1
        self._warn(
            f"media cannot be stored, and {BUDGET // 10**6} MB of it are waiting. Until there is room, new items are "
            f"dropped and counted, from {shortened(key)} on; scalars are not affected.",
            subject="budget",
        )
        return False

    @property
    def _is_crowded(self) -> bool:
        return self._bytes_in - self._bytes_out >= BUDGET

    def is_waiting(self, key: str) -> bool:
        """Return whether a job under this key is queued, which a later item must then not overtake."""
        return self._last_job_of.get(key, 0) > self._jobs_out

    def put(self, job: MediaJob) -> None:
        self._bytes_in += job.size
        self._jobs_in += 1
        if not self._queue:
            self._last_job_of.clear()
        self._last_job_of[job.key] = self._jobs_in
        self._queue.append(job)
        self._wake.set()

    def flush(self, timeout: float) -> bool:
        """Wait for the jobs that are queued now, unless the disk is full, and return whether all were dealt with."""
        goal = self._jobs_in
        wait_until(lambda: self._jobs_out >= goal or self._disk_error is not None, timeout, self._progress)
        return self._jobs_out >= goal

    def close(self, timeout: float) -> bool:
        """Wait for every job, and return whether none was left. Those that are count as lost."""
        try:
            return wait_until(lambda: not self._queue, timeout, self._progress)
        finally:
            if not self._stop_requested:
                self._stop_requested = True
                self._recorder.lost_points += len(self._queue)
            self._wake.set()

    def _progress(self) -> object:
        started, now = self._encoding_since, time.monotonic()
        is_encoding = started is not None and now < started + LONGEST_ENCODING
        return now if is_encoding else self._jobs_out

    def _run(self) -> None:
        while not self._stop_requested:
            self._wake.wait()
            self._wake.clear()
            while self._queue and not self._stop_requested:
                self._do_first_job()

    def _do_first_job(self) -> None:
        job = self._queue[0]
        try:
            self._store(self._encode(job))
        except Exception as error:
            self._recorder.lost_points += 1
            self._warn(f"{shortened(job.key)} could not be kept: {error}", job.key)
        self._queue.popleft()
        self._bytes_out += job.size
        self._jobs_out += 1

    def _encode(self, job: MediaJob) -> Encoded:
        others_waiting = self._bytes_in - self._bytes_out - job.size
        self._encoding_since = time.monotonic()
        try:
            return job.encode(others_waiting > HURRY_AT)
        finally:
            self._encoding_since = None

    def _store(self, encoded: Encoded) -> None:
        while not self._stop_requested:
            try:
                record = self._write_blob(*encoded)
            except OSError as error:
                if error.errno not in _MAY_PASS:
                    raise
                folder = self._writer.folder.path
                self._warn(f"media cannot be stored in {folder} ({error.strerror}), and waits in memory", "disk")
                self._disk_error = error  # Only now, so that a `flush` that fails has been told why.
                time.sleep(RETRY_INTERVAL)
            else:
                self._disk_error = None
                self._recorder.put(record)
                return

    def _write_blob(self, record: Any, content: bytes | None) -> Entry:
        if content is not None:
            record = replace(record, path=self._writer.add_blob(record.path, lambda path: path.write_bytes(content)))
        if record._has_blob and record.path is not None:
            record = self._writer.seal_blob(record)
        stored: Entry = record
        return stored
