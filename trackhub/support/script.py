"""The program that this process runs, and where it started."""

import functools
import os
import site
import sys
import sysconfig


def working_directory() -> str | None:
    """Return the working directory; None if it is gone."""
    try:
        return os.getcwd()
    except OSError:
        return None


FIRST_DIRECTORY = working_directory()
"""The working directory when trackhub was imported."""


def main_script() -> str | None:
    """Return the file that Python was started with; None in a notebook, at a prompt or with `-c`."""
    path = getattr(sys.modules.get("__main__"), "__file__", None)
    return path if isinstance(path, str) and not path.startswith("<") else None


def users_script() -> str | None:
    """Return the main script, unless it is an installed launcher, such as `pytest` or `python -m trackhub`."""
    script = main_script()
    if script is None:
        return None
    # An environment may be reached through a link. The launcher itself may be one too, to anywhere.
    folder = os.path.realpath(os.path.dirname(script)) + os.sep
    return None if folder.startswith(_installed_folders()) else script


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")]
    folders += [site.getusersitepackages(), os.path.join(site.getuserbase(), "bin")]
    folders.append(os.path.dirname(os.path.dirname(__file__)))
    return tuple(os.path.realpath(folder) + os.sep for folder in folders)
