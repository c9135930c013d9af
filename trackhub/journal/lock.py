"""A lock on a file that dies with its process, also where `flock` is missing or does not reach other machines.

The holder takes `flock` where it can, which is exact. It also renews a lease beside the lock file, and that is what
other machines go by, and this one too if there is no `flock`.
"""

import hashlib
import os
import socket
import stat
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from trackhub.journal.encoding import UNREADABLE
from trackhub.support.files import atomic_write
from trackhub.support.notices import BackgroundThread
from trackhub.support.waiting import Flag

RENEW_INTERVAL = 2.0
TAKEOVER_SECONDS = 10.0
"""A lease that is watched for this long without being renewed may be taken. This needs no two clocks to agree."""
LIVE_SECONDS = 30.0
"""A reader, which cannot wait, takes a lease for live until it is this old."""
RELEASE_WAIT = 1.0
POLL = 0.05


class _Lease(msgspec.Struct):
    host: str
    pid: int
    has_flock: bool
    renewed: float


_UNREADABLE_LEASE = _Lease("", 0, False, 0.0)
"""It is damaged, or is just being written."""


class Lock:
    """One process's hold on `path`. One thread acquires it; any may release it, and that never hangs on the disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: BinaryIO | None = None
        self._has_flock = False
        self._released = Flag()
        self._keeper: BackgroundThread | None = None
        self._watched: tuple[_Lease, float] | None = None
        _locks.add(self)

    @property
    def is_held(self) -> bool:
        return self._keeper is not None and not self._released.is_set()

    def acquire(self, wait: float) -> bool:
        """Try for `wait` seconds, and beyond that until another machine's lease has been renewed or has lapsed."""
        deadline = time.monotonic() + wait
        first_lease = _read_lease(self.path)
        while not self.try_acquire():
            may_lapse = self._watched is not None and self._watched[0] == first_lease
            if time.monotonic() > deadline and not may_lapse:
                return False
            time.sleep(POLL)
        return True

    def try_acquire(self) -> bool:
        """Take the lock if it is free, without waiting."""
        file = self.path.open("ab", buffering=0)
        try:
            self._has_flock = _flock(file, exclusive=True)
            is_free = self._take_lease()
        except BlockingIOError:
            self._watched = None
            is_free = False
        if not is_free:
            file.close()
            return False
        self._file = file
        self._released = Flag()
        self._keeper = BackgroundThread("lock", self._keep)
        self._keeper.start()
        return True

    def is_in_place(self) -> bool:
        """Whether `path` is still the file that is held, which it is not once the folder is deleted or moved."""
        return self._file is not None and is_same_file(self._file, self.path)

    def release(self) -> None:
        self._released.set()
        if self._keeper is not None:
            self._keeper.join(RELEASE_WAIT)

    def _take_lease(self) -> bool:
        """Of those who find the lease free at once, the one who creates its file has it."""
        path, lease = _lease_path(self.path), _read_lease(self.path)
        if lease is not None and not self._has_lapsed(lease):
            return False
        try:
            if lease is not None and lease == _read_lease(self.path):
                path.unlink()
            with path.open("xb") as file:
                file.write(self._new_lease())
        except (FileExistsError, FileNotFoundError):
            return False
        except OSError:  # On a full disk, `flock` alone holds the lock.
            with suppress(OSError):
                path.unlink()
        return True

    def _new_lease(self) -> bytes:
        return msgspec.json.encode(_Lease(_this_host(), os.getpid(), self._has_flock, time.time()))

    def _has_lapsed(self, lease: _Lease) -> bool:
        if not _may_be_live(lease, self._has_flock):
            return True
        if self._watched is None or self._watched[0] != lease:
            self._watched = lease, time.monotonic()
        return time.monotonic() > self._watched[1] + TAKEOVER_SECONDS

    def _keep(self) -> None:
        file, released = self._file, self._released
        assert file is not None
        while not released.wait(RENEW_INTERVAL):
            self._renew()
        with suppress(OSError), file:
            lease = _read_lease(self.path)
            is_ours = lease is not None and (lease.host, lease.pid) == (_this_host(), os.getpid())
            if is_ours and is_same_file(file, self.path):
                _lease_path(self.path).unlink()

    def _renew(self) -> None:
        with suppress(OSError):
            if self.is_in_place():
                with atomic_write(_lease_path(self.path), durable=False, only_writer=True) as file:
                    file.write(self._new_lease())

    def _drop_in_child(self) -> None:
        """A forked child shares the `flock`, and would keep it after the parent's death."""
        self._keeper = None
        if self._file is not None:
            self._file.close()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def is_locked(path: Path) -> bool:
    """Return whether a live process holds the lock. Asking needs no write access."""
    try:
        with path.open("rb") as file:
            has_flock = _flock(file, exclusive=False)
    except BlockingIOError:
        return True
    except OSError:
        has_flock = False
    lease = _read_lease(path)
    return lease is not None and _may_be_live(lease, has_flock) and time.time() < lease.renewed + LIVE_SECONDS


def is_same_file(file: BinaryIO, path: Path) -> bool:
    """Return whether `path` still leads to this open file."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except (OSError, ValueError):
        return False


def _flock(file: BinaryIO, *, exclusive: bool) -> bool:
    """Lock the file, and return whether the file system can. Raises `BlockingIOError` if another process has it."""
    try:
        import fcntl

        fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except (ImportError, OSError):
        return False
    return True


def _may_be_live(lease: _Lease, has_flock: bool) -> bool:
    """Judge a lease whose `flock`, if there is any, was found free."""
    if lease is _UNREADABLE_LEASE:
        return not has_flock
    if lease.host != _this_host():
        return True
    if lease.has_flock and has_flock:
        return False
    import psutil

    return 0 < lease.pid < 2**31 and bool(psutil.pid_exists(lease.pid))


def _this_host() -> str:
    """Return what stands for this machine in a lease, which other users can read."""
    return hashlib.sha256(os.fsencode(socket.gethostname())).hexdigest()[:16]


def _lease_path(path: Path) -> Path:
    return path.with_suffix(".lease")


def _read_lease(path: Path) -> _Lease | None:
    lease_path = _lease_path(path)
    try:
        if not stat.S_ISREG(lease_path.lstat().st_mode):
            return _UNREADABLE_LEASE
        return msgspec.json.decode(lease_path.read_bytes(), type=_Lease)
    except OSError:
        return None
    except UNREADABLE:
        return _UNREADABLE_LEASE


def _drop_all_in_child() -> None:
    for lock in list(_locks):
        lock._drop_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_all_in_child)
