"""Finding and importing the factories that options name."""

import importlib
import json
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trackhub.journal.folder import RunFolder
from trackhub.journal.private import read_private
from trackhub.loggers.base import BaseLogger
from trackhub.loggers.door import session_of
from trackhub.options.checks import CheckedOptions
from trackhub.runs.overview_reader import read_overview
from trackhub.session.owner import OwnerSession
from trackhub.support.suggestions import hint
from trackhub.support.trees import flattened

Factory = Callable[..., Any]

DEFAULT_FACTORY = "factory"
CODE_FOLDERS = "code-folders.json"


def note_folders(logger: BaseLogger, folders: Iterable[Path]) -> None:
    """Keep where the factories were found among the run's private files, so that its saved options find them too."""
    session = session_of(logger)
    if isinstance(session, OwnerSession):
        session.journal.private.files[CODE_FOLDERS] = json.dumps(list(map(str, folders))).encode()


def with_folders_of_saved_run(options: CheckedOptions) -> CheckedOptions:
    """If these are a run's saved options, have them look where that run found its factories."""
    found: list[str] = []
    for file in options.sources.files:
        with suppress(OSError, ValueError):
            folder = RunFolder(file.parent)
            for attempt in reversed(read_overview(folder).attempts):
                found += read_private(folder, attempt.id, CODE_FOLDERS, list[str]) or []
    *named, working_directory = options.search_path
    return replace(options, search_path=[*named, *map(Path, found), working_directory])


def find_user_modules(options: CheckedOptions) -> dict[str, Path]:
    """Return, for each top-level module that the options import and that is the user's own, the folder it is in."""
    folders = {}
    for key, value in flattened(options.values):
        if not (key.endswith(".import") and value):
            continue
        module = str(value).partition(":")[0]
        holders = [folder for folder in options.search_path if _holds(folder, module)]
        if holders:
            folders[module.partition(".")[0]] = holders[0]
    return folders


@contextmanager
def importable(modules: Mapping[str, Path]) -> Iterator[None]:
    """Keep the modules' folders on `sys.path` for the block, since loaders' worker processes need them too."""
    for name, folder in modules.items():
        _forget_namesake(name, folder)
    entries = list(dict.fromkeys(map(str, modules.values())))
    sys.path[:0] = entries
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for entry in entries:
            if entry in sys.path:
                sys.path.remove(entry)


def import_factory(options: CheckedOptions, section: str) -> Factory:
    """Return what a section's `import` names: `module:function`, or `module` for its `factory`."""
    key = f"{section}.import"
    path, _, name = options.get(key).partition(":")
    if path.endswith(".py") or not all(part.isidentifier() for part in path.split(".")):
        raise options.mistake(key, f"write a module or module:function, as in models.resnet:build, not {path!r}")
    try:
        module = importlib.import_module(path)
    except ModuleNotFoundError as error:
        if not f"{path}.".startswith(f"{error.name}."):
            raise  # The module is there, and lacks something itself.
        raise options.mistake(key, _why_not_found(options, str(error.name))) from None
    factory: Factory | None = getattr(module, name or DEFAULT_FACTORY, None)
    if not callable(factory):
        public = [other for other, item in vars(module).items() if callable(item) and not other.startswith("_")]
        raise options.mistake(key, f"{path} has no function {name or DEFAULT_FACTORY!r}{hint(name, public)}")
    return factory


def _holds(folder: Path, module: str) -> bool:
    """Return whether a folder has the module's top-level package, or the module itself in plain subfolders."""
    stems = (module.partition(".")[0], module.replace(".", "/"))
    return any((folder / f"{stem}{ending}").is_file() for stem in stems for ending in (".py", "/__init__.py"))


def _forget_namesake(name: str, folder: Path) -> None:
    """Unload a module of this name that came from another folder, as another experiment's would."""
    origin = getattr(sys.modules.get(name), "__file__", None)
    if origin and Path(origin).resolve() not in (folder / f"{name}.py", folder / name / "__init__.py"):
        for loaded in list(sys.modules):
            if loaded.partition(".")[0] == name:
                del sys.modules[loaded]


def _why_not_found(options: CheckedOptions, module: str) -> str:
    parent, _, name = module.rpartition(".")
    if callable(getattr(sys.modules.get(parent), name, None)):
        return f"a colon goes before the function: {parent}:{name}"
    folders = getattr(sys.modules.get(parent), "__path__", []) if parent else options.search_path
    beside = [item.name for item in pkgutil.iter_modules(map(str, folders))]
    return f"there is no module {module!r}{hint(name, beside)}"
