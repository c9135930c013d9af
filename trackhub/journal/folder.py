"""The run folder: where its parts lie, and what `run.json` says."""

import os
import re
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec

from trackhub.journal.records import Seconds
from trackhub.support.paths import StrPath

FORMAT = 1


class StoredTarget(msgspec.Struct):
    backend: str
    options: dict[str, Any]


class Manifest(msgspec.Struct):
    format: int
    id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{8,32}\Z")]
    name: str
    created: Seconds
    backends: list[StoredTarget]


class _Version(msgspec.Struct):
    format: int


class RunFolder:
    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).expanduser().resolve()

    def inside(self, *parts: str) -> Path:
        """A path in the folder. The folder may be anyone's, so nothing in it may lead out of it."""
        path = Path(os.path.realpath(self.path.joinpath(*parts)))
        if not path.is_relative_to(self.path) or (path.exists() and not (path.is_file() or path.is_dir())):
            raise ValueError(f"{self.path.joinpath(*parts)} is not a plain file or folder inside the run folder")
        return path

    def blob(self, name: str) -> Path:
        """The file or folder that a record names, once it is known to be there and to hold no link to elsewhere."""
        path = self.inside(name)
        if not path.exists() or self.inside("blobs") not in path.parents:
            raise ValueError(f"{name!r} is missing from the blobs of {self.path}")
        if any(item.is_symlink() or not (item.is_file() or item.is_dir()) for item in path.rglob("*")):
            raise ValueError(f"{path} holds something that is not a plain file or folder")
        return path

    def segment(self, number: int) -> Path:
        return self.inside("journal", f"{number:04d}.jsonl")

    def segments(self) -> list[int]:
        names = (path.name for path in self.inside("journal").glob("*.jsonl"))
        return sorted(int(name[:-6]) for name in names if re.fullmatch(r"([0-9]{4}|[1-9][0-9]{4,})\.jsonl", name))

    def is_run(self) -> bool:
        return (self.path / "run.json").exists()

    def read_manifest(self) -> Manifest:
        if not self.is_run():
            raise FileNotFoundError(f"{self.path} is not a run folder: it has no run.json")
        text = self.inside("run.json").read_bytes()
        try:
            version = msgspec.json.decode(text, type=_Version).format
            if version <= FORMAT:
                return msgspec.json.decode(text, type=Manifest)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"{self.path / 'run.json'} is damaged: {error}") from None
        raise ValueError(f"{self.path} has format version {version}, and this trackhub reads {FORMAT}: upgrade it")

    def has_writer(self) -> bool:
        """Whether a live process holds the writer's lock. Asking needs no write access and disturbs no reader."""
        path = self.inside("writer.lock")
        try:
            import fcntl

            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except (ImportError, OSError):  # Without flock, the lock is the file's existence.
            return path.exists()
        return False


def new_run_dir(run_id: str = "") -> str:
    return f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{(run_id or uuid.uuid4().hex)[:8]}"


def find_runs(path: StrPath) -> Iterator[RunFolder]:
    """The run at this path, or all the runs below it."""
    for directory, children, files in os.walk(Path(path).expanduser()):
        children.sort()
        if "run.json" in files and "journal" in children:
            children[:] = [child for child in children if child not in ("blobs", "journal")]
            yield RunFolder(directory)


def write_json(path: Path, value: object) -> None:
    """Replace a file so that a crash leaves the old content or the new. The caller holds the file's lock."""
    draft = path.with_suffix(".draft")
    draft.unlink(missing_ok=True)
    with draft.open("xb") as file:
        file.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
