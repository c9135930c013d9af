"""A place in a bucket has two names: its URL, and the path of its copy on this machine."""

import os
import re
from pathlib import Path

from trackhub.support.paths import StrPath, user_path

_COPIES = "trackhub-buckets"
# `Path("s3://bucket")` keeps one slash. A single letter before the colon is a Windows drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/+(.*)", re.DOTALL)


def copies_folder() -> Path:
    """Return the folder that has this user's copies."""
    import platformdirs

    return Path(os.path.realpath(platformdirs.user_cache_path() / _COPIES))


def local_path(place: StrPath, option: str) -> Path:
    """Do as `user_path` does, but for a URL return the path of its copy. Nothing is fetched."""
    url = _URL.fullmatch(os.fsdecode(place)) if isinstance(place, str | os.PathLike) else None
    if url is None:
        return user_path(place, option)
    parts = [part for part in url[2].split("/") if part]
    if parts and ":" in parts[0]:
        raise ValueError(f"{option} must hold no login or port: the environment gives a bucket's server and keys")
    if not parts or {".", ".."} & set(parts) or re.search(r"[?\\\x00-\x1f]|::", url[2]):
        raise ValueError(f"{option} must name a bucket and a folder in it, as in {url[1].lower()}://bucket/runs")
    return copies_folder().joinpath(url[1].lower(), *parts)


def url_of(path: StrPath) -> str | None:
    """Return the URL that an absolute path is the copy of, or None for any other path."""
    if _COPIES not in os.fspath(path) or not Path(path).is_relative_to(copies := copies_folder()):
        return None
    parts = Path(path).relative_to(copies).parts
    if len(parts) < 2 or ".." in parts:
        return None
    protocol, *folders = parts
    return f"{protocol}://{'/' if protocol == 'file' else ''}{'/'.join(folders)}"


def named(path: StrPath) -> str:
    """Return what a path is called on every machine: its URL, if it has one."""
    return url_of(path) or os.fspath(path)


def shown_path(path: Path) -> str:
    """Return a path for a message: its URL, or else relative, if it lies below the working directory."""
    try:
        return named(path).removeprefix(os.getcwd() + os.sep)
    except OSError:  # The working directory is gone.
        return named(path)


def typed_path(path: StrPath) -> str:
    """Return a path as it would be typed here: its URL, or else from the working directory."""
    name = named(path)
    return name if _URL.fullmatch(name) else os.path.relpath(name)
