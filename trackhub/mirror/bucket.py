"""The few requests that trackhub makes of a bucket, through fsspec."""

import errno
import glob
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from trackhub.support.secrets import Masker

Item = TypeVar("Item")
Result = TypeVar("Result")

TIMEOUT = 10.0
"""The seconds that a request gets, besides the time for its bytes."""
SLOWEST_RATE = 1e5
"""Bytes a second."""
LISTING_TIMEOUT = 120.0
"""A listing of many thousands of objects is many requests. Training never waits for one."""
UPLOAD_TIMEOUT = 120.0
"""A file may queue behind the parts of larger ones. s3fs itself has no timeout while it sends."""
SLOWEST_DELETION = 100
"""Objects a second."""
PARALLEL_REQUESTS = 16
READ_AHEAD = 2**21
COPY_TIMEOUT = 3600.0
"""A store may be silent while it copies a large object."""

# Whoever calls knows whether to try again, and s3fs does so five times itself.
_OPTIONS = {"s3": {"retries": {"total_max_attempts": 1}, "max_pool_connections": PARALLEL_REQUESTS}}
_CREDENTIAL_ERRORS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "UnauthorizedSSOTokenError")
_MISSING_ERRORS = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
_connecting = threading.Lock()


class Bucket:
    """The objects below a URL, by names with slashes. Any thread may call the methods, also in a forked child.

    Each failure is an `OSError`: `FileNotFoundError` for a missing object or bucket, `PermissionError` for missing or
    refused credentials, and `ConnectionError` for what may pass. A missing package is an `ImportError`.
    """

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")

    def files(self, folder: str = "", timeout: float = TIMEOUT) -> dict[str, int]:
        """Return the size of each object at any depth below a folder, by its name within that."""
        with self._request() as store:
            found = store.find(self._url(folder), detail=True, **_within(store, timeout))
        names = self._names(store, folder, found)
        return {name: found[path]["size"] for path, name in names.items()}

    def entries(self, folder: str = "", timeout: float = TIMEOUT) -> dict[str, int | None]:
        """Return what lies directly in a folder: each object with its size, and each folder with None."""
        listed = []
        with self._request(missing_ok=True) as store:
            listed = store.ls(self._url(folder), detail=True, **_within(store, timeout))
        found = {entry["name"]: None if entry["type"] == "directory" else entry["size"] for entry in listed}
        return {name: found[path] for path, name in self._names(store, folder, found).items() if "/" not in name}

    def check(self) -> None:
        """Raise unless the bucket answers. The request does not queue behind others."""
        with self._request("checking", missing_ok=True) as store:
            store.cat_file(self._url(".missing"), **_within(store, TIMEOUT))

    def age(self, name: str) -> float:
        """Return the seconds since an object was written. S3 tells that by its own clock, to a second."""
        with self._request() as store:
            if not hasattr(store, "call_s3"):
                return time.time() - float(store.modified(self._url(name)).timestamp())
            bucket, key, _ = store.split_path(self._url(name))
            answer = store.call_s3("head_object", Bucket=bucket, Key=key, timeout=TIMEOUT)
            now = parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])
            return float((now - answer["LastModified"]).total_seconds())

    def get(self, name: str, start: int, end: int) -> bytes:
        """Return some bytes of an object."""
        with self._request() as store:
            timeout = _within(store, TIMEOUT + (end - start) / SLOWEST_RATE)
            return bytes(store.cat_file(self._url(name), start=start, end=end, **timeout))

    def tail(self, name: str, size: int) -> bytes | None:
        """Return the last bytes of an object, or None if there is no such object."""
        with self._request(missing_ok=True) as store:
            return bytes(store.cat_file(self._url(name), start=-size, **_within(store, TIMEOUT)))
        return None

    def version(self, name: str) -> str | None:
        """Return what `replace` knows an object's content by, or None if there is no such object."""
        with self._request(missing_ok=True) as store:
            found = store.info(self._url(name), **_within(store, TIMEOUT))
            return None if found["type"] == "directory" else str(found.get("ETag", ""))
        return None

    def open(self, name: str) -> BinaryIO:
        """Return an object as a file to read, which fetches only what is read. Its errors are the store's own."""
        with self._request() as store:
            file: BinaryIO = store.open(self._url(name), "rb", block_size=READ_AHEAD)
            return file

    def put(self, name: str, content: bytes) -> None:
        """Write an object, in the place of any that has the name."""
        self._put(name, content, "overwrite")

    def create(self, name: str, content: bytes) -> bool:
        """Write an object unless one has the name, and return whether it was written."""
        try:
            self._put(name, content, "create")
        except FileExistsError:
            return False
        return True

    def upload(self, path: Path, name: str, on_progress: Callable[[], object] = lambda: None) -> None:
        """Write a file as an object, which appears whole or not at all."""
        with self._request() as store:
            timeout = _within(store, UPLOAD_TIMEOUT + path.stat().st_size / SLOWEST_RATE)
            store.put_file(str(path), self._url(name), callback=_callback(on_progress), **timeout)

    def replace(self, path: Path, name: str, version: str | None) -> None:
        """Do as `upload` does, but raise `FileExistsError` unless the object still has this `version`, on S3."""
        # s3fs would not pass the call's condition on to the last request of a large upload, but does the client's.
        with self._request(f"thread {threading.get_ident()}") as store:
            usual = store.storage_options.get("s3_additional_kwargs") or {}
            store.s3_additional_kwargs = usual | ({"IfMatch": version} if version else {})
            timeout = _within(store, UPLOAD_TIMEOUT + path.stat().st_size / SLOWEST_RATE)
            store.put_file(str(path), self._url(name), mode="create" if version is None else "overwrite", **timeout)

    def copy(self, name: str, new_name: str) -> None:
        """Have the store copy an object."""
        with self._request("copying") as store:
            store.read_timeout = COPY_TIMEOUT  # s3fs reads it when it first connects.
            store.cp_file(self._url(name), self._url(new_name))

    def download(self, name: str, path: Path) -> None:
        """Write an object as a file. After an error, a part of it may be there."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._request() as store:
            store.get_file(self._url(name), str(path))

    def delete(self, names: Iterable[str]) -> None:
        """Delete objects, many in one request."""
        urls = list(map(self._url, names))
        plain = [url for url in urls if not glob.has_magic(url)]  # `rm` would take the others for patterns.
        with self._request() as store:
            if plain:
                store.rm(plain, **_within(store, TIMEOUT + len(plain) / SLOWEST_DELETION))
            for url in filter(glob.has_magic, urls):
                store.rm_file(url, **_within(store, TIMEOUT))

    def _put(self, name: str, content: bytes, mode: str) -> None:
        with self._request() as store:
            timeout = _within(store, TIMEOUT + len(content) / SLOWEST_RATE)
            store.pipe_file(self._url(name), content, mode=mode, **timeout)

    def _url(self, name: str) -> str:
        return f"{self.url}/{name}".rstrip("/")

    def _names(self, store: Any, folder: str, paths: Iterable[str]) -> dict[str, str]:
        """Return the names of listed paths. Anyone may name an object, so only names that stay in a folder count."""
        prefix = store._strip_protocol(self._url(folder)).rstrip("/") + "/"
        names = {path: path.removeprefix(prefix) for path in paths if path.startswith(prefix)}
        return {path: name for path, name in names.items() if is_plain_name(name)}

    @contextmanager
    def _request(self, client: str = "shared", *, missing_ok: bool = False) -> Iterator[Any]:
        environment = tuple(item for item in os.environ.items() if item[0].startswith("AWS_"))
        with _connecting:
            store = _store(self.url.partition(":")[0], os.getpid(), environment, client)
        try:
            yield store
        except Exception as error:  # Each store's client has errors of its own.
            # fsspec's frames hold their error. That cycle would keep alive all that the callers have, such as a model.
            traceback.clear_frames(error.__traceback__)
            if not (missing_ok and isinstance(error, _MISSING_ERRORS)) or _lacks_bucket(error):
                raise self._explained(error) from None

    def _explained(self, error: Exception) -> OSError:
        cause = Masker().text(str(error)) or "no answer in time"
        if _lacks_bucket(error):
            return FileNotFoundError(f"the bucket of {self.url} does not exist: create it, or correct the URL")
        if isinstance(error, FileExistsError) or _code_of(error) == "PreconditionFailed":
            return FileExistsError(f"{self.url}: {cause}")
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return OSError(error.errno, f"the disk has no room for a file of {self.url}")
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError(f"{self.url}: {cause}")
        if type(error).__name__ in _CREDENTIAL_ERRORS:
            fix = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            return PermissionError(f"there are no credentials for {self.url} ({cause}): {fix}")
        if isinstance(error, PermissionError):
            return PermissionError(f"{self.url} refuses access ({cause}): check the credentials, and what they may do")
        return ConnectionError(f"{self.url} cannot be reached ({cause})")


def in_parallel(
    work: Callable[[Item], Result], items: Sequence[Item], threads: int = PARALLEL_REQUESTS
) -> list[Result]:
    """Return the result for each item, of work that waits for a bucket. After the first error no more is begun."""
    is_ending = not threading.main_thread().is_alive()  # Then no pool takes work.
    if is_ending or min(len(items), threads) < 2:
        return list(map(work, items))
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


def is_plain_name(name: str) -> bool:
    """Return whether a name with slashes, taken as a path, leads to a place inside the folder that it starts from."""
    return not {"", ".", ".."} & set(name.split("/")) and not set(name) & set("\\\0" + (":" if os.name == "nt" else ""))


@cache
def _store(protocol: str, pid: int, environment: object, name: str) -> Any:
    """Return a client. One that was made before a fork, or with other credentials, is of no use."""
    import fsspec

    if protocol not in fsspec.available_protocols():
        raise ValueError(f"{protocol}:// is no kind of store that fsspec knows; a bucket's URL is like s3://lab/runs")
    options: dict[str, Any] = {"auto_mkdir": True} if protocol == "file" else {}
    if protocol in _OPTIONS:
        options["config_kwargs"] = _OPTIONS[protocol] | fsspec.config.conf.get(protocol, {}).get("config_kwargs", {})
    try:
        return fsspec.filesystem(protocol, skip_instance_cache=True, use_listings_cache=False, **options)
    except ImportError as error:
        fix = "pip install s3fs" if protocol == "s3" else error
        raise ModuleNotFoundError(f"{protocol}:// needs a package that is not installed: {fix}") from None


def _within(store: Any, seconds: float) -> dict[str, float]:
    return {"timeout": seconds} if store.async_impl else {}


def _callback(on_progress: Callable[[], object]) -> Any:
    from fsspec.callbacks import Callback

    return Callback(hooks={"progress": lambda *sizes, **details: on_progress()})


def _code_of(error: Exception) -> str | None:
    code: str | None = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
    return code


def _lacks_bucket(error: Exception) -> bool:
    return _code_of(error) == "NoSuchBucket"


def _free_in_child() -> None:
    global _connecting
    _connecting = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_in_child)
