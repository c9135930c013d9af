"""The state of a git repository, read without locking it and without a network."""

import os
import re
from collections.abc import Mapping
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
_PLAIN_DIFF = ("--no-ext-diff", "--no-textconv", "--no-color", "--unified=3", "--src-prefix=a/", "--dst-prefix=b/")
_FILE_START = re.compile(r"^(?=diff --git )", re.MULTILINE)


class Changes(NamedTuple):
    """How the working tree differs from the commit."""

    has_edits: bool
    untracked: list[str]


class Repository(NamedTuple):
    """A working tree. Each method returns None if git has no answer."""

    root: str
    environment: Mapping[str, str]

    @classmethod
    def around(cls, folder: str, environment: Mapping[str, str] = os.environ) -> Self | None:
        """Return the repository that holds a folder, if there is one."""
        root = cls(folder, environment)._git("rev-parse", "--show-toplevel")
        return cls(root, environment) if root else None

    def commit(self) -> str | None:
        """Return the hash of the commit that is checked out."""
        return self._git("rev-parse", "--verify", "HEAD")

    def branch(self) -> str | None:
        """Return the branch's name. A detached head has none."""
        return self._git("symbolic-ref", "--short", "HEAD")

    def remote(self) -> str | None:
        """Return the address of `origin`, or else of the first remote, without a login."""
        names = (self._git("remote") or "").split()
        if not names:
            return None
        url = self._git("remote", "get-url", "--", "origin" if "origin" in names else names[0])
        return url and without_login(url)

    def changes(self) -> Changes | None:
        """Return how the working tree differs from the commit."""
        status = self._git("-c", "core.quotePath=false", "status", "--porcelain", "--untracked-files=normal")
        if status is None:
            return None
        lines = status.splitlines()
        untracked = [line[3:].strip('"') for line in lines if line.startswith("??")]
        return Changes(len(lines) > len(untracked), untracked)

    def diff(self) -> str | None:
        """Return the edits since the commit, unmasked, but for those to files that are made to hold secrets."""
        left_out = [f":(exclude,glob,icase)**/{name}" for name in SECRET_FILES]
        return self._git("diff", *_PLAIN_DIFF, "--submodule=short", "HEAD", "--", *left_out)

    def _git(self, *arguments: str) -> str | None:
        return output_of("git", "--no-optional-locks", "-C", self.root, *arguments, environment=self.environment)


def masked_patch(diff: str, masker: Masker) -> str:
    """Return a diff, masked and bounded, that `git apply` takes. Files that it could not take become comments."""
    comments, patches = [], []
    room = LONGEST_DIFF
    files = [file for file in _FILE_START.split(diff + "\n") if file.strip()]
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
