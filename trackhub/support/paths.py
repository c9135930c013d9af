"""Paths that users give."""

import os
import re
import socket
from pathlib import Path

StrPath = str | os.PathLike[str]

# `Path("s3://bucket")` keeps one slash. A single letter before the colon is a Windows drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")
_QUOTED_PATH = re.compile(r"""(?<=(["']))(?:~?/|[A-Za-z]:\\)[^"'\n]{1,4096}+(?=\1)""")
_BARE_PATH = re.compile(r"""(?:(?<![\w.)\]}*/<-])~?/(?=[\w.@+-]++/)|(?<=://)/|\b[A-Za-z]:\\)[^\s"'`,;:()<>\[\]]++""")
_HOME = re.compile(r"(/home|/Users|[A-Za-z]:/Users)/[^/]+")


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


def without_machine(text: str) -> str:
    """Return a text as other people may see it: with each absolute path cut to its last part, and no host's name."""
    text = _BARE_PATH.sub(_last_part, _QUOTED_PATH.sub(_last_part, text))
    host = socket.gethostname()
    for name in filter(None, (host, host.partition(".")[0])):
        text = re.sub(rf"(?<![\w.<-]){re.escape(name)}(?![\w-]|\.py\b)", "<host>", text)
    return text


def _last_part(found: re.Match[str]) -> str:
    path = re.sub(r"[\\/]+", "/", found[0]).rstrip("/")
    if path.count("/") < 2:
        return found[0]
    if _HOME.fullmatch(path) or path == os.path.expanduser("~"):
        return "~"
    _, is_installed, module = path.rpartition("-packages/")
    return f".../{module if is_installed else path.rpartition('/')[2]}"
