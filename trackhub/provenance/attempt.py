"""The facts of one attempt: noted at the call, and looked up later."""

import functools
import os
import shlex
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trackhub.distributed import get_world_size
from trackhub.provenance import machine
from trackhub.provenance.git import MOST_UNTRACKED, Repository, masked_patch, working_tree_of
from trackhub.settings import Settings, Sharing
from trackhub.support.script import main_script, users_script, working_directory
from trackhub.support.secrets import Masker

_gpus = functools.cache(machine.gpus)


@dataclass(frozen=True)
class Scope:
    """What to record. `folder` picks the repository, and `secrets` are settings whose secrets are masked anywhere."""

    provenance: Sharing | None = None
    console: Sharing | None = None
    diff: bool = True
    folder: str | None = None
    secrets: Mapping[str, Any] = field(default_factory=dict, repr=False)


ProvenanceChoice = Sharing | Scope | None


def scope_of(provenance: ProvenanceChoice, console: Sharing | None, settings: Settings) -> Scope:
    """Return what a logger's arguments ask for. Where they are None, the settings decide."""
    scope = provenance if isinstance(provenance, Scope) else Scope(provenance)
    secrets = {backend: settings.options_of(backend) for backend in settings.options}
    return replace(
        scope,
        provenance=_chosen("provenance", scope.provenance, settings.provenance.value),
        console=_chosen("console", console, settings.console.value),
        secrets={**secrets, **scope.secrets},
    )


def _chosen(option: str, choice: Sharing | None, default: Sharing) -> Sharing:
    if choice not in (None, True, False, "shared"):
        raise ValueError(f"{option} must be True, False or 'shared', not {choice!r}")
    return default if choice is None else choice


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
        self._directory = working_directory()
        self.values: dict[str, Any] = dict.fromkeys(("script", "python", "job", "git", "packages"))
        self.values["started"] = self.time
        self.private: dict[str, Any] = {"world_size": get_world_size()}
        self.missing = {name: f"the {name}: the lookup did not end" for name in ("packages", "git facts", "GPUs")}
        """What the facts lack so far, and why."""
        if self._script:
            self.values["script"] = self._masker.value(os.path.basename(self._script))

    @property
    def lookups(self) -> list[Callable[[], None]]:
        """The work that is left, in parts of which one may hang without holding up the others."""
        return [self._look_up_process, self._look_up_code, self._look_up_gpus]

    def _look_up_process(self) -> None:
        mask = self._masker.value
        self.private["script"] = mask(self._script)
        self.private["command"] = shlex.join(mask(self._arguments))
        self.values["python"] = machine.python_version()
        self.values["job"] = mask(machine.scheduler_job(self._environment))
        self.private["directory"] = mask(self._directory)
        self.private.update(machine.host_facts(self._environment))
        self.values["packages"] = machine.packages(self._search_path)
        del self.missing["packages"]

    def _look_up_gpus(self) -> None:
        self.private["gpus"] = _gpus()
        del self.missing["GPUs"]

    def _look_up_code(self) -> None:
        script = self._users_script and os.path.realpath(self._users_script)
        folder = self._scope.folder or (os.path.dirname(script) if script else self._directory)
        if folder:
            with Repository.around(folder, self._environment) as repository:
                if repository is not None:
                    self._describe(repository, script)
                elif working_tree_of(folder, self._environment):
                    self.missing["repository"] = "the commit and the diff: git is not installed, or gave no answer"
        del self.missing["git facts"]

    def _describe(self, repository: Repository, script: str | None) -> None:
        mask = self._masker.value
        git = {"commit": repository.commit(), "branch": repository.branch(), "remote": repository.remote()}
        self.values["git"] = git = mask(git) | {"dirty": None}
        self.private["repository"] = mask(repository.root)
        if script and Path(script).is_relative_to(repository.root):
            self.values["script"] = mask(Path(script).relative_to(repository.root).as_posix())
        edits = repository.edits()
        if edits is None:
            self.missing["edits"] = "the uncommitted edits: git gave no answer"
            return
        # Untracked outputs, such as the run folder, do not make the code another than the commit's.
        untracked = tuple(os.path.join(repository.root, name) for name in edits.untracked)
        is_script_untracked = script is not None and script.startswith(untracked)
        git |= {"submodules": mask(edits.submodules)} if edits.submodules else {}
        self.values["git"] = git | {"dirty": edits.is_dirty or is_script_untracked}
        self.private["untracked"] = mask(edits.untracked[:MOST_UNTRACKED])
        if is_script_untracked:
            self.missing["script"] = "the script's code: git does not track it"
        if edits.unread:
            self.missing["edits"] = f"the uncommitted edits in {', '.join(mask(edits.unread))}: git could not tell them"
        if self._scope.diff:
            self.private["diff"] = diff = masked_patch(edits.diff, self._masker)
            if diff.startswith("#"):
                self.missing["diff"] = "some files of the diff: the comments at its top say which"
