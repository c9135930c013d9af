"""The run folder: where its parts lie, and what `run.json` says."""

import io
import os
import re
import stat
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO, Literal, NamedTuple, TypeVar

import msgspec

from trackhub.journal.encoding import UNREADABLE
from trackhub.journal.lock import is_locked
from trackhub.journal.records import Seconds, Seq, Table
from trackhub.support.files import atomic_write
from trackhub.support.keys import natural_order
from trackhub.support.notices import warn
from trackhub.support.paths import StrPath
from trackhub.support.urls import local_path, named, url_of

if TYPE_CHECKING:
    from trackhub.mirror.copy import Copy

Versioned = TypeVar("Versioned")

FORMAT = 3
CACHE_FOLDER = ".trackhub-cache"
OVERVIEW = "overview"
"""Its name in the cache folder."""
PRIVATE_FOLDER = ".trackhub-private"
MOVE_NOTE = "moving.json"
PLACE_NOTE = "journal/place.json"
RECORD_PARTS = (
    "run.json",
    "writer.lock",
    "writer.lease",
    "journal",
    "blobs",
    "labels",
    "delivery",
    "tasks",
    CACHE_FOLDER,
    PRIVATE_FOLDER,
    MOVE_NOTE,
)
"""The names in a run folder that are trackhub's own."""
PRUNED_SUFFIX = ".pruned"
"""A blob's folder with this suffix is the note that it was deleted on purpose."""

_SEGMENT_NAME = re.compile(r"([0-9]{4}|[1-9][0-9]{4,})\.jsonl")
_ATTEMPT_KEY = re.compile(r"[0-9a-f]{8}")
_GUEST_LOG_NAME = re.compile(r"([0-9]+-[0-9a-f]+)\.(child|rank|job)\.jsonl")
_LONGEST_FIRST_LINE = 1000
_SET_ASIDE = re.compile(r"(?<=[^/])~[0-9]+\Z")

Role = Literal["child", "rank", "job"]
"""What a guest is: a process that knows the owner's latest number at each call, another rank, or a separate job."""


class GuestLog(NamedTuple):
    """The log of one guest in one attempt."""

    attempt: str
    """The attempt's key."""
    id: str
    """It begins with the log's number in the attempt."""
    role: Role

    @property
    def name(self) -> str:
        """The path within the run folder."""
        return f"journal/{self.attempt}/{self.id}.{self.role}.jsonl"


class OwnersPlace(msgspec.Struct, frozen=True):
    """What guests are told of the latest attempt: its key, and its number when it last went back."""

    attempt: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{8}\Z")]
    seq: Seq


class PrunedError(ValueError):
    """A blob is missing, and that is no damage: `trackhub prune` has deleted it, or it never reached the bucket."""


class StoredTarget(msgspec.Struct):
    """A backend's name, and those of its options that can be stored."""

    backend: str
    options: dict[str, Any]


class Manifest(msgspec.Struct):
    """The content of `run.json`. `name` is the run's first name, which a label may have replaced."""

    format: int
    id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{8,32}\Z")]
    name: str
    created: Seconds
    backends: list[StoredTarget]
    old_segments: int = 0
    """In a run that began in an earlier format: the number of the last segment that has it."""
    place: str = ""
    """A hash of the path at which it was last written, by which a copy is told from its original."""


class _Version(msgspec.Struct):
    format: int


def decode_versioned(text: bytes, form: type[Versioned], place: StrPath) -> Versioned:
    """Decode the JSON at `place`, which names its format. Raises `ValueError` if it is damaged or too new."""
    try:
        version = msgspec.json.decode(text, type=_Version).format
        if version <= FORMAT:
            return msgspec.json.decode(text, type=form)
    except UNREADABLE as error:
        raise ValueError(f"{place} is damaged: {error}") from None
    raise ValueError(f"{place} has format version {version}, and this trackhub reads {FORMAT}: upgrade it")


class RunFolder:
    """The paths in a run folder. The folder is untrusted, so none of them may lead out of it."""

    def __init__(self, path: StrPath) -> None:
        self.path = local_path(path, "a run folder").resolve()

    @property
    def mirror(self) -> "Copy | None":
        """What fetches the parts that the folder lacks, if it is the copy of a run in a bucket."""
        if url_of(self.path) is None:
            return None
        from trackhub.mirror.copy import copy_at

        return copy_at(Path(_SET_ASIDE.sub("", str(self.path))))

    def inside(self, *parts: str) -> Path:
        """Return a path in the folder, or raise `ValueError` if it is a link to elsewhere or a special file."""
        return Path(self._real_path(*parts))

    def read_bytes(self, *parts: str) -> bytes:
        """Return the content of a file that is `inside`."""
        with open(self._real_path(*parts), "rb", buffering=0) as file:
            return file.read()

    def names_in(self, part: str, suffix: str = "") -> list[str]:
        """Return the names in a folder that is `inside`, in order. They end in `suffix`."""
        return sorted(entry.name for entry in _entries(self._real_path(part)) if entry.name.endswith(suffix))

    def _real_path(self, *parts: str) -> str:
        """It is text, since pathlib would double the time of `ls`."""
        way = "/".join(parts)
        if _is_plain_way(str(self.path), way):
            return f"{self.path}/{way}"
        real = os.path.realpath(os.path.join(self.path, *parts))
        is_special = not os.path.isfile(real) and not os.path.isdir(real) and os.path.exists(real)
        if is_special or not os.path.join(real, "").startswith(os.path.join(self.path, "")):
            raise ValueError(f"{self.path.joinpath(*parts)} is not a plain file or folder inside the run folder")
        return real

    def blob(self, name: str) -> Path:
        """Return the file or folder that a record names. Raises `ValueError` if it is missing or holds a link."""
        parts = name.replace(os.sep, "/").split("/")
        if len(parts) < 2 or parts[0] != "blobs" or {"", ".", ".."} & set(parts):
            raise ValueError(f"{name!r} is not among the blobs of {named(self.path)}")
        path = self.path
        if (mirror := self.mirror) is not None and not os.path.lexists(path / name):
            mirror.blobs.fetch(name, self.inside(name))
        for part in parts:
            path /= part
            try:
                mode = _plain_mode(path)
            except (FileNotFoundError, NotADirectoryError):
                if os.path.lexists(f"{(self.path / name).parent}{PRUNED_SUFFIX}"):
                    raise PrunedError(f"{name!r} was deleted from {named(self.path)} by trackhub prune") from None
                raise ValueError(f"{name!r} is missing from the blobs of {named(self.path)}") from None
        for item in path.rglob("*") if stat.S_ISDIR(mode) else ():
            _plain_mode(item)
        return path

    def whole(self, record: Any) -> Any:
        """Return a record as users and backends get it: with an absolute path, and a table with its rows.

        Raises `ValueError` if its file is missing or damaged.
        """
        if not record._has_blob or record.path is None:
            return record
        record = msgspec.structs.replace(record, path=str(self.blob(record.path)))
        if isinstance(record, Table) and record._rows_path is not None:
            try:
                rows = _read_rows(self.blob(record._rows_path), record)
                return msgspec.structs.replace(record, rows=rows, _rows_path=None)
            except (IsADirectoryError, *UNREADABLE) as error:
                raise ValueError(f"the rows of {record.path} cannot be read: {error}") from None
        return record

    def segment(self, number: int) -> Path:
        return self.inside(segment_name(number))

    def segments(self) -> list[int]:
        """Return the numbers of the journal's segments, in order."""
        matches = map(_SEGMENT_NAME.fullmatch, self.names_in("journal"))
        return sorted(int(match[1]) for match in matches if match)

    def guest_logs(self) -> dict[GuestLog, int]:
        """Return the guests' logs, each with its size."""
        sizes = {}
        for home in _entries(self._real_path("journal")):
            is_attempts = _ATTEMPT_KEY.fullmatch(home.name) and home.is_dir(follow_symlinks=False)
            for entry in _entries(home.path) if is_attempts else ():
                match: Any = _GUEST_LOG_NAME.fullmatch(entry.name)
                if match and entry.is_file(follow_symlinks=False):
                    sizes[GuestLog(home.name, match[1], match[2])] = entry.stat().st_size
        return dict(sorted(sizes.items()))

    def open_segment(self, number: int) -> BinaryIO:
        return self.open_log(segment_name(number))

    def open_log(self, name: str) -> BinaryIO:
        """Open a log as it was written. Git or Windows may have changed its line ends, and so its offsets."""
        if (mirror := self.mirror) is not None:
            return mirror.open_log(self.inside(name), name)
        file = open(self._real_path(name), "rb", buffering=1 << 16)  # noqa: SIM115
        if file.readline(_LONGEST_FIRST_LINE).endswith(b"\r\n"):
            with file:
                file.seek(0)
                return io.BytesIO(file.read().replace(b"\r\n", b"\n"))
        file.seek(0)
        return file

    def is_run(self) -> bool:
        return (self.path / "run.json").exists()

    def has_had_owner(self) -> bool:
        """Return whether the folder holds a run with an attempt. A guest may have made one without."""
        return self.is_run() and bool(self.segments())

    def create(self, manifest: Manifest) -> None:
        """Make the folder a run. The caller holds the writer's lock."""
        self.inside("blobs").mkdir(exist_ok=True)
        self.inside("blobs", ".gitattributes").write_text("* -text\n")  # Git must not change an artifact's line ends.
        write_json(self.inside("run.json"), manifest)

    def read_manifest(self) -> Manifest:
        """Read `run.json`. Raises `FileNotFoundError` without one, and `ValueError` if it is damaged or too new."""
        try:
            text = self.read_bytes("run.json")
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(f"{named(self.path)} is not a run folder: it has no run.json") from None
        return decode_versioned(text, Manifest, self.path / "run.json")

    def has_writer(self) -> bool:
        """Return whether a live logger has the folder open, on this machine or another."""
        return self.is_held("writer.lock")

    def is_held(self, lock: str) -> bool:
        """Return whether a live process holds the lock with this path in the folder."""
        mirror = self.mirror
        return is_locked(self.inside(lock)) or (mirror is not None and mirror.is_held_elsewhere(self, lock))


def fetched(path: StrPath, *, or_nothing: bool = False) -> RunFolder:
    """Return a folder, and if it is the copy of one in a bucket, catch up with that first.

    If the bucket fails, the copy serves as it is. That raises for a copy that has no run, unless `or_nothing`.
    """
    folder = RunFolder(path)
    if (mirror := folder.mirror) is not None:
        from trackhub.mirror.exchange import Exchange

        try:
            Exchange(mirror).pull()
        except (ConnectionError, PermissionError) as error:
            if folder.is_run():
                warn(f"{error}; this is the run as this machine last saw it", repeat=False)
            elif not or_nothing or isinstance(error, PermissionError):
                raise
    return folder


def segment_name(number: int) -> str:
    """Return a segment's path within the run folder."""
    return f"journal/{number:04d}.jsonl"


def attempt_key(attempt_id: str, number: int) -> str:
    """Return the name of an attempt's folders. One of an earlier format has no id, and goes by its segment's number."""
    return attempt_id[:8] or f"{number:08d}"


def new_run_dir(run_id: str = "", root: StrPath = "runs") -> str:
    """Return a path for a run that was given none."""
    suffix = (run_id or uuid.uuid4().hex)[:8]
    return os.path.join(root, f"{time.strftime('%Y%m%d-%H%M%S')}-{suffix}")


def find_runs(path: StrPath) -> Iterator[RunFolder]:
    """Yield the run at this path, and all the runs below it. Folders go by their numbers, so `2` comes before `10`."""
    for directory, children, files in os.walk(local_path(path, "a folder of runs")):
        children.sort(key=lambda name: (natural_order(name), name))
        if "run.json" in files and "journal" in children:
            children[:] = [child for child in children if child not in RECORD_PARTS]
            yield RunFolder(directory)


def write_json(path: Path, value: object) -> None:
    """Replace a file so that a crash leaves the old content or the new. The caller is the file's only writer."""
    with atomic_write(path, only_writer=True) as file:
        file.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def _entries(folder: StrPath) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _is_plain_way(path: str, way: str) -> bool:
    """Return whether plain names lead down from a folder through no link. That is far quicker than resolving them."""
    for name in way.split("/"):
        if name in ("", "..") or os.name != "posix":
            return False
        path = f"{path}/{name}"
        try:
            mode = os.lstat(path).st_mode
        except OSError:
            continue
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            return False
    return True


def _plain_mode(path: Path) -> int:
    mode = path.lstat().st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise ValueError(f"{path} is not a plain file or folder")
    return mode


def _read_rows(path: Path, table: Table) -> list[list[Any]]:
    rows = msgspec.json.decode(path.read_bytes(), type=list[list[bool | int | float | str | None]])
    if any(len(row) != len(table.columns) for row in rows):
        raise ValueError("a row lacks a cell for each column")
    return rows
