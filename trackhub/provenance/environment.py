"""`env_info`: the same facts as plain values, for a program to log as it likes."""

import os
import re
import shlex
import sys
from typing import Any

from trackhub.distributed import get_world_size
from trackhub.provenance import machine
from trackhub.provenance.git import LONGEST_DIFF, MOST_UNTRACKED, Repository
from trackhub.support.secrets import MASK, Masker, is_secret_name

_SETTING = re.compile(
    r"""^(?P<head>[-+ ][ \t]*+(?:export |- )?["']?(?P<name>[\w.-]++)["']?[ \t]*+[:=][ \t]*+)\S.*""", re.MULTILINE
)


def env_info(path: str | os.PathLike[str] = ".", *, diff: bool = True) -> dict[str, Any]:
    """Plain values that describe this process, and the git repository around the folder `path`. Secrets are masked.

    `git` is None outside a repository or without git. Neither torch nor CUDA is started.
    """
    masker = Masker()
    with Repository.around(os.fspath(path)) as repository:
        git = masker.value(_describe(repository, diff, masker)) if repository else None
    return {
        "python": machine.python_version(),
        **machine.host_facts(os.environ),
        "gpus": machine.gpus(),
        "world_size": get_world_size(),
        "command": shlex.join(masker.value(sys.orig_argv)),
        "directory": os.getcwd(),
        "packages": machine.packages(sys.path),
        "git": git,
    }


def _describe(repository: Repository, with_diff: bool, masker: Masker) -> dict[str, Any]:
    edits = repository.edits()
    facts = {
        "root": repository.root,
        "commit": repository.commit(),
        "branch": repository.branch(),
        "dirty": edits and (edits.is_dirty or bool(edits.untracked)),
        "untracked": edits.untracked[:MOST_UNTRACKED] if edits else [],
    }
    if not with_diff:
        return facts
    diff = edits.diff.removesuffix("\n") if edits else None
    return facts | {"diff": diff and _masked_diff(diff, masker)}


def _masked_diff(diff: str, masker: Masker) -> str:
    if len(diff) > LONGEST_DIFF:  # At a line's end, since half a secret may not look like one.
        diff = diff[:LONGEST_DIFF].rpartition("\n")[0] + f"\n[cut: the diff has {len(diff):,} characters]"
    diff = masker.text(diff)
    return _SETTING.sub(lambda line: line["head"] + MASK if is_secret_name(line["name"]) else line[0], diff) + "\n"
