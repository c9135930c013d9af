"""Freeing the locks that background threads held when the process forked.

A loader's workers are often forked while a tracker's SDK or an image codec is being imported in the background. The
child has none of those threads, and Python leaves their locks taken, so a worker that needed one would hang for good.
"""

import importlib._bootstrap
import sys
import tempfile
import threading
from typing import Any


def free_orphaned_locks() -> None:
    """In a child that has just been forked: undo other threads' unfinished imports, and free `tempfile`."""
    tempfile._once_lock = threading.Lock()  # type: ignore[attr-defined]
    import_locks: dict[str, Any] = getattr(importlib._bootstrap, "_module_locks", {})
    for name, reference in import_locks.copy().items():
        if getattr(reference(), "owner", None) != threading.get_ident():
            import_locks.pop(name, None)
            _forget_if_unfinished(name)


def _forget_if_unfinished(name: str) -> None:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if getattr(spec, "_initializing", False):
        # A submodule that stayed would not become an attribute of the package when that is imported again.
        for loaded in list(sys.modules):
            if loaded == name or loaded.startswith(f"{name}."):
                del sys.modules[loaded]
