"""Names for runs in nested folders, such as `runs/lr0.1/seed0`. A tracker lists them side by side."""

from contextlib import suppress
from pathlib import Path

from trackhub.settings import read_settings
from trackhub.support.urls import url_of

MOST_FOLDERS = 3


def sweep_folders(run_path: Path) -> str:
    """Return the folders between the run and its root, each with a final slash.

    Outside the user's root, the working directory's folder that holds the run counts as its root.
    """
    parent = run_path.parent
    folders: tuple[str, ...] = ()
    with suppress(OSError, ValueError):  # The run is below neither, or the working directory is gone.
        root = read_settings().root_folder
        if parent.is_relative_to(root):
            folders = parent.relative_to(root).parts
        elif url_of(run_path) is None:  # Where the cache lies differs from machine to machine.
            folders = parent.relative_to(Path.cwd()).parts[1:]
    return "".join(f"{folder}/" for folder in folders[-MOST_FOLDERS:])
