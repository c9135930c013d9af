"""The facts of one attempt: noted at the call, and looked up later."""

import functools
import os
import shlex
import site
import sys
import sysconfig
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from trackhub.distributed import get_world_size
from trackhub.provenance import machine
from trackhub.provenance.git import MOST_UNTRACKED, Repository, masked_patch
from trackhub.settings import Settings
from trackhub.support.secrets import Masker

_gpus = functools.cache(machine.gpus)


@dataclass(frozen=True)
class Scope:
    """What to record. `folder` picks the repository, and `secrets` are settings whose secrets are masked anywhere."""

    shared: bool = False
    diff: bool = True
    folder: str | None = None
    secrets: Mapping[str, Any] = field(default_factory=dict, repr=False)


ProvenanceChoice = bool | Literal["shared"] | Scope


def scope_of(choice: ProvenanceChoice, settings: Settings) -> Scope | None:
    """Return what a logger's `provenance` argument asks for; None for nothing."""
    secrets = {backend: settings.options_of(backend) for backend in settings.options}
    if isinstance(choice, Scope):
        return replace(choice, secrets={**secrets, **choice.secrets})
    if choice not in (True, False, "shared"):
        raise ValueError(f"provenance must be True, False or 'shared', not {choice!r}")
    return Scope(shared=choice == "shared", secrets=secrets) if choice else None


def main_script() -> str | None:
    """Return the file that Python was started with; None in a notebook, at a prompt or with `-c`."""
    path = getattr(sys.modules.get("__main__"), "__file__", None)
    return path if isinstance(path, str) and not path.startswith("<") else None


def users_script() -> str | None:
    """Return the main script, unless it is an installed launcher, such as `pytest` or `python -m trackhub`."""
    script = main_script()
    if script is None:
        return None
    # An environment may be reached through a link. The launcher itself may be one too, to anywhere.
    folder = os.path.realpath(os.path.dirname(script)) + os.sep
    return None if folder.startswith(_installed_folders()) else script


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")]
    folders += [site.getusersitepackages(), os.path.join(site.getuserbase(), "bin")]
    folders.append(os.path.dirname(os.path.dirname(__file__)))
    return tuple(os.path.realpath(folder) + os.sep for folder in folders)


class Facts:
    """What made an attempt, with secrets masked. `values` may go to trackers, and `private` may not.

    The constructor notes what the program could change, and reads no file. Each of `lookups` may block, may run on a
    thread of its own, and adds its facts as it finds them.
    """

    def __init__(self, scope: Scope) -> None:
        self.time = time.time()
        self._scope = scope
        self._masker = Masker(settings=scope.secrets)
        self._environment = os.environ.copy()
        self._search_path = [entry for entry in sys.path if isinstance(entry, str)]
        self._arguments = list(sys.orig_argv)
        self._script = main_script()  # Python forgets it when the script's last line has run.
        self._users_script = users_script()
        self._directory: str | None = None
        with suppress(OSError):  # The working directory may be gone.
            self._directory = os.getcwd()
        self.values: dict[str, Any] = dict.fromkeys(("script", "command", "python", "job", "git", "packages"))
        self.values["started"] = self.time
        self.private: dict[str, Any] = {"world_size": get_world_size()}

    @property
    def lookups(self) -> list[Callable[[], None]]:
        """The work that is left, in parts of which one may hang without holding up the others."""
        return [self._look_up_process, self._look_up_code, self._look_up_gpus]

    def _look_up_process(self) -> None:
        mask = self._masker.value
        self.values["script"] = mask(self._script)
        self.values["command"] = shlex.join(mask(self._arguments))
        self.values["python"] = machine.python_version()
        self.values["job"] = mask(machine.scheduler_job(self._environment))
        self.private["directory"] = mask(self._directory)
        self.private.update(machine.host_facts(self._environment))
        self.values["packages"] = machine.packages(self._search_path)

    def _look_up_gpus(self) -> None:
        self.private["gpus"] = _gpus()

    def _look_up_code(self) -> None:
        script = self._users_script and os.path.realpath(self._users_script)
        folder = self._scope.folder or (os.path.dirname(script) if script else self._directory)
        repository = Repository.around(folder, self._environment) if folder else None
        if repository is None:
            return
        mask = self._masker.value
        git = {"commit": repository.commit(), "branch": repository.branch(), "remote": repository.remote()}
        self.values["git"] = git = mask(git) | {"dirty": None}
        self.private["repository"] = mask(repository.root)
        changes = repository.changes()
        if changes is None:
            return
        # Untracked outputs, such as the run folder, do not make the code another than the commit's.
        untracked = tuple(os.path.join(repository.root, name) for name in changes.untracked)
        is_script_untracked = script is not None and script.startswith(untracked)
        self.values["git"] = git | {"dirty": changes.has_edits or is_script_untracked}
        self.private["untracked"] = mask(changes.untracked[:MOST_UNTRACKED])
        if self._scope.diff:
            diff = repository.diff() if changes.has_edits else ""
            self.private["diff"] = diff and masked_patch(diff, self._masker)
