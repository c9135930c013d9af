"""Which of the servers that a run folder names may get the user's credentials."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from trackhub.backends.base import option_names
from trackhub.delivery.target import Target
from trackhub.support.secrets import is_secret_name, without_login

_URL_WITH_HOST = re.compile(r"://[^/]")


def address_of(target: Target) -> dict[str, str]:
    """Return the options that choose a target's server. Unless its backend says which do, any may."""
    names = target.kind.address_options
    if names is None:
        names = [name for name in option_names(target.kind) if not is_secret_name(name)]
    settled = target.options | target.location
    return {name: without_login(str(settled[name])) for name in names if settled.get(name)}


def note_as_used(target: Target) -> None:
    """Note that the user has chosen this target's server, so that a run folder may name it."""
    if _is_remote(target):
        with suppress(OSError):  # Without the note, `sync` may ask for --trust.
            note = _note_of(target)
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()


def was_used(target: Target) -> bool:
    """Return whether one of the user's own loggers has used this target's server."""
    return os.path.exists(_note_of(target))


def is_trusted(target: Target, defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> bool:
    """Return whether the server that a run folder names may get the user's credentials.

    `defaults` are the options in the user's settings, and `overrides` those of the command.
    """
    if not _is_remote(target) or was_used(target):
        return True
    return address_of(target) == address_of(Target.named(target.name, {**defaults, **overrides}))


def may_get_credentials_of(
    servers: Sequence[tuple[str, dict[str, str]]], defaults: Mapping[str, Any], target: Target
) -> bool:
    """Return whether a job with these backends and addresses may deliver to a dead job's target, unasked.

    Its credentials are for its own servers. So it may not if it names some of that backend, and this is none of them.
    """
    own = [address for name, address in servers if name == target.name]
    if not own and _is_server_named(target, defaults):
        own = [address_of(Target.named(target.name, defaults))]
    return not own or address_of(target) in own or not _is_remote(target)


def _is_server_named(target: Target, defaults: Mapping[str, Any]) -> bool:
    return any(key in defaults or os.environ.get(f"{target.name}_{key}".upper()) for key in address_of(target))


def _is_remote(target: Target) -> bool:
    paths = target.kind.path_options
    return any(key not in paths or _URL_WITH_HOST.search(value) for key, value in address_of(target).items())


def _note_of(target: Target) -> Path:
    digest = hashlib.sha256(repr(sorted(address_of(target).items())).encode()).hexdigest()
    return platformdirs.user_state_path("trackhub") / "servers" / f"{target.name}-{digest}"
