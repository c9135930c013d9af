"""Paths that users give."""

import os
import re
from pathlib import Path

StrPath = str | os.PathLike[str]

# `Path("s3://bucket")` keeps one slash. A single letter before the colon is a Windows drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")


def user_path(path: StrPath, option: str) -> Path:
    """Return a path from the user as an absolute one, with `~` expanded. Does no I/O, so links stay links.

    Call this when the path is given, since the working directory may change later. `option` names it in errors.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{option} must be a path, not {type(path).__name__}")
    text = os.fsdecode(path)
    url = _URL.match(text)
    if url:
        raise ValueError(
            f"{option} must be a local path, not a URL ({url[1]}://...): use a local or mounted folder instead"
        )
    return Path(os.path.expanduser(text)).absolute()


def shown_path(path: Path) -> str:
    """Return a path for a message: relative, if it lies below the working directory."""
    try:
        return str(path).removeprefix(os.getcwd() + os.sep)
    except OSError:  # The working directory is gone.
        return str(path)
