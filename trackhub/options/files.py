"""Reading an options file together with the files that it includes."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from trackhub.options.dialect import Parser
from trackhub.options.errors import OptionsError, Sources
from trackhub.options.limits import MAX_CHARACTERS, MAX_FILES, Budget
from trackhub.options.trees import Tree, dotted, merged
from trackhub.support.paths import StrPath, user_path
from trackhub.support.suggestions import hint

INCLUDE = "__include__"


class _File(NamedTuple):
    """An options file: its absolute path, and its name for messages, which is relative where the user's was."""

    path: Path
    name: Path


def read(path: StrPath) -> tuple[Tree, Sources]:
    """Return a file's options as they are written, with its includes merged in, and where each key came from."""
    try:
        file = _File(user_path(path, "the options file"), Path(os.path.expanduser(path)))
    except ValueError as error:
        raise OptionsError(str(error)) from None
    reader = _Reader(Sources(origin=str(file.name)))
    return reader.read(file, section="", depth=0), reader.sources


class _Reader:
    """Reads one file and its includes. They share the limits, and a file counts each time that it is included."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self._budget = Budget(sources)
        self._bytes_left = MAX_CHARACTERS
        self._including: list[_File] = []  # From the first file to the one whose includes are being read.

    def read(self, file: _File, section: str, depth: int) -> Tree:
        """Return the options of a file that is included at `section`. An include counts as a level of depth."""
        self._refuse_cycle(file)
        self.sources.files.append(file.path)
        if len(self.sources.files) > MAX_FILES:
            raise self._error(f"the includes pass the limit of {MAX_FILES:,} files")
        parser = Parser(str(file.name), self._budget)
        documents = parser.parse(self._read_bytes(file), section, depth) or [{}]
        if len(documents) > 1 or not isinstance(documents[0], dict):
            raise OptionsError(f"{file.name} must hold one YAML document of `key: value` lines")
        self._including.append(file)
        tree = self._expand_includes(documents[0], section, depth)
        self._including.pop()
        self.sources.places.update(parser.places)  # After the includes, since this file's values win.
        return tree

    def _expand_includes(self, tree: Tree, section: str, depth: int) -> Tree:
        included: Tree = {}
        for file in self._files_named(tree.get(INCLUDE) or []):
            included = merged(included, self.read(file, section, depth + 1))
        own = {name: value for name, value in tree.items() if name != INCLUDE}
        for name, value in own.items():
            if isinstance(value, dict):
                own[name] = self._expand_includes(value, dotted(section, name), depth + 1)
        whole: Tree = merged(included, own)
        return whole

    def _files_named(self, names: Any) -> list[_File]:
        if not isinstance(names, list):
            names = [names]
        including = self._including[-1]
        files = []
        for name in names:
            if not isinstance(name, str):
                raise self._error(f"{INCLUDE} takes a file name or a list of them, not {name!r}")
            try:
                user_path(name, INCLUDE)
            except ValueError as error:
                raise self._error(str(error)) from None
            relative = os.path.expanduser(name.replace("\\", "/"))
            files.append(_File(including.path.parent / relative, including.name.parent / relative))
        return files

    def _refuse_cycle(self, file: _File) -> None:
        if os.path.realpath(file.path) in [os.path.realpath(earlier.path) for earlier in self._including]:
            chain = " -> ".join(str(link.name) for link in (*self._including, file))
            raise OptionsError(f"the includes form a cycle: {chain}")

    def _read_bytes(self, file: _File) -> bytes:
        try:
            with file.path.open("rb") as stream:
                content = stream.read(self._bytes_left + 1)
        except OSError as error:
            raise self._error(_why_unreadable(file, error)) from None
        self._bytes_left -= len(content)
        if self._bytes_left < 0:
            raise self._error(f"with {file.name}, the options files pass the limit of {MAX_CHARACTERS:,} bytes")
        return content

    def _error(self, problem: str) -> OptionsError:
        """Return an error that names the including file, if there is one."""
        if self._including:
            return OptionsError(f"{self._including[-1].name}: {problem}")
        return OptionsError(problem)


def _why_unreadable(file: _File, error: OSError) -> str:
    if os.path.isdir(file.path):
        inside = [file.name / path.name for path in file.path.glob("*.y*ml")]
        return f"{file.name} is a folder, not an options file{hint(file.name / 'options.yaml', inside)}"
    if isinstance(error, FileNotFoundError):
        beside = [path.name for path in file.path.parent.glob("*.y*ml")]
        return f"there is no options file {file.name}{hint(file.path.name, beside)}"
    return f"{file.name} cannot be read: {error.strerror}"
