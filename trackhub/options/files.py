"""Reading an options file together with the files that it includes."""

import os
from pathlib import Path
from typing import Any

from trackhub.mirror.bucket import Bucket
from trackhub.options.dialect import Parser
from trackhub.options.errors import OptionsError, Sources
from trackhub.options.limits import LEAST_FILE_SIZE, MAX_SIZE, Budget
from trackhub.options.trees import Tree, dotted, merged
from trackhub.support.paths import StrPath
from trackhub.support.suggestions import hint
from trackhub.support.urls import local_path, named, url_of

INCLUDE = "__include__"


def read(path: StrPath) -> tuple[Tree, Sources]:
    """Return a file's options as they are written, with its includes merged in, and where each key came from."""
    reader = _Reader(Sources())
    file = reader.local(path, "the options file")
    reader.sources.origin = named(file)
    return reader.read(file, section="", depth=0), reader.sources


def content_of(file: Path) -> bytes:
    """Return the bytes of an options file, which may be in a bucket, as far as they can count."""
    if url := url_of(file):
        return Bucket(url).get("", 0, MAX_SIZE)
    with file.open("rb") as stream:
        return stream.read(MAX_SIZE)


class _Reader:
    """Reads one file and its includes. They share the limits, and a file counts each time that it is included."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self._budget = Budget(sources)
        self._including: list[Path] = []  # From the first file to the one whose includes are being read.

    def local(self, path: StrPath, what: str) -> Path:
        """Return a path with `~` expanded. It stays relative, as the user knows it. A URL gives its copy's path."""
        try:
            absolute = local_path(path, what)
        except ValueError as error:
            raise self._error(str(error)) from None
        return absolute if url_of(absolute) else Path(os.path.expanduser(path))

    def read(self, file: Path, section: str, depth: int) -> Tree:
        """Return the options of a file that is included at `section`. An include counts as a level of depth."""
        self._refuse_cycle(file)
        self.sources.files.append(file.absolute())
        content = self._read_bytes(file)
        self._budget.count(section, depth, max(len(content), LEAST_FILE_SIZE))
        parser = Parser(named(file), self._budget)
        document = parser.parse(content, section, depth)
        if not isinstance(document, dict | None):
            raise OptionsError(f"{file} must hold one YAML document of `key: value` lines")
        self._including.append(file)
        tree = self._expand_includes(document or {}, section, depth)
        self._including.pop()
        self.sources.places.update(parser.places)  # After the includes, since this file's values win.
        return tree

    def _expand_includes(self, tree: Tree, section: str, depth: int) -> Tree:
        included: Tree = {}
        names = tree.get(INCLUDE) or []
        for name in names if isinstance(names, list) else [names]:
            included = merged(included, self.read(self._file_named(name), section, depth + 1))
        own = {name: value for name, value in tree.items() if name != INCLUDE}
        for name, value in own.items():
            if isinstance(value, dict):
                own[name] = self._expand_includes(value, dotted(section, name), depth + 1)
        whole: Tree = merged(included, own)
        return whole

    def _file_named(self, name: Any) -> Path:
        if not isinstance(name, str):
            raise self._error(f"{INCLUDE} takes a file name or a list of them, not {name!r}")
        return self._including[-1].parent / self.local(name.replace("\\", "/"), INCLUDE)

    def _refuse_cycle(self, file: Path) -> None:
        if os.path.realpath(file) in map(os.path.realpath, self._including):
            raise OptionsError(f"the includes form a cycle: {' -> '.join(map(str, [*self._including, file]))}")

    def _read_bytes(self, file: Path) -> bytes:
        try:
            return content_of(file)
        except (OSError, ImportError) as error:
            raise self._error(_why_unreadable(file, error)) from None

    def _error(self, problem: str) -> OptionsError:
        """Return an error that names the including file, if there is one."""
        if self._including:
            return OptionsError(f"{self._including[-1]}: {problem}")
        return OptionsError(problem)


def _why_unreadable(file: Path, error: OSError | ImportError) -> str:
    if url_of(file) or isinstance(error, ImportError):
        return f"the options file cannot be read: {error}"
    if os.path.isdir(file):
        return f"{file} is a folder, not an options file{hint(file / 'options.yaml', list(file.glob('*.y*ml')))}"
    if isinstance(error, FileNotFoundError):
        beside = [path.name for path in file.parent.glob("*.y*ml")]
        return f"there is no options file {file}{hint(file.name, beside)}"
    return f"{file} cannot be read: {error.strerror}"
