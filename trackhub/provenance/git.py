"""The state of a git repository, read without locking it and without a network."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, Self

from trackhub.provenance.programs import LONGEST_OUTPUT, output_of
from trackhub.support.secrets import Masker, without_login

LONGEST_DIFF = 200_000
MOST_UNTRACKED = 200
SECRET_FILES = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc", ".npmrc", ".pgpass", ".secrets", "*credentials"),
    *("*.pem", "*.key", "id_rsa*", "id_ed25519*"),
    *(
        f"{stem}.{suffix}"
        for stem in ("*secret", "*secrets", "*secrets[._-]*", "*credentials", "*credentials[._-]*", "*secrets/**/*")
        for suffix in ("yaml", "yml", "json", "toml", "ini", "cfg", "conf", "txt", "sh")
    ),
)

# The user's git settings must not change the diff's form.
_PLAIN_DIFF = ("--no-ext-diff", "--no-textconv", "--no-color", "--unified=3")
_FILE_START = re.compile(r"^(?=diff --git )", re.MULTILINE)
_SUBMODULE = re.compile(r"(?:^|\0)160000 \w+ 0\t([^\0]+)")
_SERVER = re.compile(r"(?!file:)[^/\\]{2,}:")
_DATA_PARTS = ("objects", "refs", "packed-refs", "reftable", "shallow", "info")
_DATA_SETTINGS = r"^(extensions\.(objectformat|refstorage)|core\.(filemode|autocrlf|symlinks)|remote\..*\.url)$"


@dataclass
class Edits:
    """How a working tree and those of its submodules differ from the commit. Paths start at the outermost tree."""

    is_dirty: bool = False
    diff: str = ""
    """It is not masked, but leaves out the files that are made to hold secrets."""
    untracked: list[str] = field(default_factory=list)
    submodules: dict[str, str | None] = field(default_factory=dict)
    """The commit that each has checked out."""
    unread: list[str] = field(default_factory=list)
    """The trees whose edits the diff lacks."""


class Repository(NamedTuple):
    """A working tree. Each method returns None if git has no answer."""

    root: str
    environment: Mapping[str, str]

    @classmethod
    @contextmanager
    def around(cls, folder: str, environment: Mapping[str, str] = os.environ) -> Iterator[Self | None]:
        """Yield the repository that holds a folder, if there is one.

        Git refuses another user's, since its settings can name programs to run. That is read through a stand-in which
        has its data and none of those settings.
        """
        root = cls(folder, environment)._git("rev-parse", "--show-toplevel")
        refused_root = None if root else working_tree_of(folder, environment)
        if refused_root is None:
            yield cls(root, environment) if root else None
            return
        with tempfile.TemporaryDirectory(prefix="trackhub-") as stand_in:
            repository = cls(
                str(refused_root), {**environment, "GIT_DIR": stand_in, "GIT_WORK_TREE": str(refused_root)}
            )
            with suppress(OSError, ValueError):
                repository._fill_stand_in(Path(stand_in))
            yield repository if repository.commit() else None

    def commit(self) -> str | None:
        """Return the hash of the commit that is checked out."""
        return self._git("rev-parse", "--verify", "HEAD")

    def branch(self) -> str | None:
        """Return the branch's name. A detached head has none."""
        return self._git("symbolic-ref", "--short", "HEAD")

    def remote(self) -> str | None:
        """Return the address of `origin`, or else of the first remote, without a login. A folder is none."""
        names = (self._git("remote") or "").split()
        if not names:
            return None
        url = self._git("remote", "get-url", "--", "origin" if "origin" in names else names[0])
        return without_login(url) if url and _SERVER.match(url) else None

    def edits(self) -> Edits | None:
        """Return how the working tree differs from the commit."""
        edits = Edits()
        return edits if self._add_edits(edits, "", "HEAD") else None

    def _add_edits(self, edits: Edits, prefix: str, base: str | None) -> bool:
        """Add how this tree, which lies at `prefix`, differs from the commit `base`. Returns whether git answered."""
        # Git would look into a submodule by that one's settings, whoever owns it.
        status = self._git("status", "--porcelain", "--untracked-files=normal", "--ignore-submodules=dirty")
        if status is None:
            return False
        lines = status.splitlines()
        untracked = [prefix + line[3:].strip('"') for line in lines if line.startswith("??")]
        edits.untracked += untracked
        if len(lines) > len(untracked) or base not in ("HEAD", prefix and self.commit()):
            edits.is_dirty = True
            diff = base and self._diff(prefix, base)
            edits.diff += f"{diff}\n" if diff else ""
            edits.unread += [prefix or "the repository"] if diff is None else []
        for path in _SUBMODULE.findall(self._git("ls-files", "--stage", "-z") or ""):
            self._add_submodule(edits, prefix, path, base)
        return True

    def _add_submodule(self, edits: Edits, prefix: str, path: str, base: str | None) -> None:
        """Its diff starts at the commit that `git submodule update` would check out."""
        folder = Path(self.root, path)
        if not os.path.lexists(folder / ".git") or Path(self.root) not in Path(os.path.realpath(folder)).parents:
            return
        recorded = base and self._git("rev-parse", "--verify", f"{base}:{path}")
        environment = {key: text for key, text in self.environment.items() if key not in ("GIT_DIR", "GIT_WORK_TREE")}
        with self.around(str(folder), environment) as submodule:
            is_there = submodule is not None and submodule.root != self.root
            edits.submodules[prefix + path] = submodule.commit() if submodule and is_there else None
            if not (submodule and is_there and submodule._add_edits(edits, f"{prefix}{path}/", recorded)):
                edits.unread.append(f"{prefix}{path}/")

    def _diff(self, prefix: str, base: str) -> str | None:
        form = *_PLAIN_DIFF, f"--src-prefix=a/{prefix}", f"--dst-prefix=b/{prefix}", "--ignore-submodules=all"
        left_out = [f":(exclude,glob,icase)**/{name}" for name in SECRET_FILES]
        renames = ["--no-renames"] if prefix else []  # Their lines would lack the prefix.
        return self._git("diff", *form, *renames, base, "--", *left_out)

    def _fill_stand_in(self, stand_in: Path) -> None:
        own = Path(self.root, ".git")
        if own.is_file():  # As in a submodule or a further working tree.
            own = own.parent / own.read_text().removeprefix("gitdir:").strip()
        common = own / (own / "commondir").read_text().strip() if (own / "commondir").is_file() else own
        for part in [*(common / name for name in _DATA_PARTS), *own.glob("sharedindex.*")]:
            if part.exists():
                (stand_in / part.name).symlink_to(part)
        for name in ("HEAD", "index"):  # Git may write to the index.
            if (own / name).is_file():
                shutil.copy2(own / name, stand_in)
        # In a container the files have another owner than the index says, which git would take for a change.
        settings = [("core.repositoryformatversion", "1"), ("core.checkstat", "minimal")]
        listing = self._git("config", "--file", str(common / "config"), "-z", "--get-regexp", _DATA_SETTINGS) or ""
        settings += re.findall(r"([^\0\n]+)\n([^\0]*)\0", listing)
        for name, value in settings:
            self._git("config", "--file", str(stand_in / "config"), "--", name, value)

    def _git(self, *arguments: str) -> str | None:
        options = "--no-optional-locks", "-c", "core.quotePath=false", "-C", self.root
        return output_of("git", *options, *arguments, environment=self.environment)


def working_tree_of(folder: str, environment: Mapping[str, str]) -> Path | None:
    """Return the nearest folder at or above this one that has a `.git`, without asking git."""
    ceilings = environment.get("GIT_CEILING_DIRECTORIES", "").split(os.pathsep)
    start = Path(os.path.realpath(folder))
    above = takewhile(lambda parent: str(parent) not in ceilings, start.parents)
    return next((tree for tree in (start, *above) if os.path.exists(tree / ".git")), None)


def masked_patch(diff: str, masker: Masker) -> str:
    """Return a diff, masked and bounded, that `git apply` takes. Files that it could not take become comments."""
    comments, patches = [], []
    room = LONGEST_DIFF
    files = [file for file in _FILE_START.split(diff) if file.strip()]
    if len(diff.encode()) >= LONGEST_OUTPUT - 1:
        comments.append("# Left out: the files past the end of a very long diff.\n")
        files.pop()
    too_long = []
    for file in sorted(files, key=len):  # A notebook's outputs must not crowd out the code.
        if len(file) > room:
            too_long.append(file.partition("\n")[0])
            continue
        room -= len(file)
        masked = masker.text(file)
        if _still_applies(file, masked):
            patches.append(masked)
        else:
            comments.append("# Left out, since it is binary or not UTF-8, or had a secret in its old lines:\n")
            comments += [f"# {line}\n" for line in masked.removesuffix("\n").split("\n")]
    comments += [f"# Left out for its length: {masker.text(heading)}\n" for heading in too_long[:MOST_UNTRACKED]]
    return "".join(comments + patches)


def _still_applies(file: str, masked: str) -> bool:
    if "\nBinary files " in file or "\ufffd" in file:
        return False
    before, after = file.split("\n"), masked.split("\n")
    if len(before) != len(after):
        return False
    return all(old == new or new.startswith(("+", "@@")) for old, new in zip(before, after, strict=True))
