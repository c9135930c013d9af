"""What a run was started with: the interpreter, packages, command, machine and code."""

import importlib.metadata
import os
import platform
import re
import shlex
import subprocess
import sys
from typing import Any

from trackhub.distributed import get_world_size
from trackhub.support.secrets import MASK, Masker, is_secret_name

LONGEST_DIFF = 200_000
MOST_UNTRACKED = 200
PATIENCE = 10.0
SECRET_FILES = (".env", ".env.*", "*.env", ".netrc", ".pypirc", "*.pem", "*.key", "id_rsa*", "id_ed25519*")

_SETTING = re.compile(
    r"""^(?P<head>[-+ ][ \t]*+(?:export |- )?["']?(?P<name>[\w.-]++)["']?[ \t]*+[:=][ \t]*+)\S.*""", re.MULTILINE
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(-----END [A-Z ]*PRIVATE KEY-----|\Z)", re.DOTALL)


def env_info(path: str | os.PathLike[str] = ".", *, diff: bool = True) -> dict[str, Any]:
    """Plain values that describe this process, and the git repository around the folder `path`. Secrets are masked.

    `git` is None outside a repository or without git. Neither torch nor CUDA is started.
    """
    masker, torch = Masker(), sys.modules.get("torch")
    gpus = _output("nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader")
    return {
        "python": f"{platform.python_implementation()} {platform.python_version()}",
        "executable": sys.executable,
        "platform": platform.platform(),
        "host": platform.node(),
        "cpus": os.cpu_count(),
        "gpus": (gpus or "").splitlines(),
        "cuda": torch.version.cuda if torch else None,
        "visible_gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "world_size": get_world_size(),
        "command": shlex.join(masker.value(sys.orig_argv)),
        "directory": os.getcwd(),
        "packages": _packages(),
        "git": masker.value(_repository(os.fspath(path), diff)),
    }


def _packages() -> list[str]:
    versions: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        metadata = distribution.metadata
        if metadata and "Name" in metadata:  # An interrupted install leaves a folder with no metadata.
            versions.setdefault(metadata["Name"], metadata["Version"])
    return [f"{name}=={versions[name]}" for name in sorted(versions, key=str.lower)]


def _repository(path: str, with_diff: bool) -> dict[str, Any] | None:
    def git(*arguments: str) -> str | None:
        return _output("git", "--no-optional-locks", "-C", path, *arguments)

    if (root := git("rev-parse", "--show-toplevel")) is None:
        return None
    path, status = root, git("status", "--porcelain")
    facts = {
        "root": root,
        "commit": git("rev-parse", "--verify", "HEAD"),
        "branch": git("symbolic-ref", "--short", "HEAD"),
        "dirty": None if status is None else bool(status),
        "untracked": [line[3:] for line in (status or "").splitlines() if line.startswith("??")][:MOST_UNTRACKED],
    }
    if not with_diff:
        return facts
    left_out = [f":(exclude,glob)**/{name}" for name in SECRET_FILES]
    diff = git("diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD", "--", *left_out)
    return facts | {"diff": diff and _masked_diff(diff)}


def _masked_diff(diff: str) -> str:
    if len(diff) > LONGEST_DIFF:  # At a line's end, since half a secret may not look like one.
        diff = diff[:LONGEST_DIFF].rpartition("\n")[0] + f"\n[cut: the diff has {len(diff):,} characters]"
    diff = _PRIVATE_KEY.sub(MASK, diff)
    return _SETTING.sub(lambda line: line["head"] + MASK if is_secret_name(line["name"]) else line[0], diff) + "\n"


def _output(*command: str) -> str | None:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").removesuffix("\n")
