"""`env_info`: the same facts as plain values, for a program to log as it likes."""

import os
import shlex
import sys
from typing import Any

from trackhub.distributed import get_world_size
from trackhub.provenance import machine
from trackhub.provenance.git import MOST_UNTRACKED, Repository, masked_patch
from trackhub.support.secrets import Masker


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
    return facts | {"diff": edits and masked_patch(edits.diff, masker)}
