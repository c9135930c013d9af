"""Targets with the options that the user's settings give their backends, and the servers that the user trusts."""

import functools
import hashlib
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trackhub.backends.base import Backend, option_names
from trackhub.backends.discovery import BACKENDS
from trackhub.delivery.target import Target, takes_any_option
from trackhub.journal.folder import RunFolder, StoredTarget
from trackhub.settings import DEFAULTS, Settings, read_settings
from trackhub.support.notices import WarnOnce
from trackhub.support.secrets import without_login
from trackhub.support.suggestions import SURELY_A_SLIP, hint, nearest

_ADDRESS_OPTION = re.compile(r"(^|_)(uri|url|host|server|port|endpoint|address)$")
_HOST_OPTION = re.compile(r"(^|_)(host|server|endpoint|address)$")
_URL_WITH_HOST = re.compile(r"://[^/]")
_warn = WarnOnce()


def chosen_backends(settings: Settings) -> list[str]:
    """Return the backends of a logger that is given none. A wrong name raises, with its source."""
    for name in settings.backends.value:
        try:
            BACKENDS.named(name)
        except ValueError as error:
            raise ValueError(f"{settings.backends.source}: {error}") from None
    return list(settings.backends.value)


def check_options(name: str, settings: Settings) -> None:
    """Raise for a wrong option that the settings give a backend, with its source."""
    kind = BACKENDS.named(name)
    for option, setting in settings.options.get(name, {}).items():
        if _is_mistyped(option, kind):
            advice = hint(option, option_names(kind))
            if option in DEFAULTS:
                advice = ". For the setting of that name, move the line above the first [heading]"
            raise ValueError(f"{setting.source}: the backend {name!r} has no option {option!r}{advice}")


def warn_of_unknown_backends(settings: Settings) -> None:
    """Warn of options for a backend that is not installed. That is no error: a colleague may have it."""
    offered = _installed_backends() if settings.options else ()
    for name, options in settings.options.items():
        if options and name not in offered:
            source = next(iter(options.values())).source
            _warn(f"{source}: there is no backend named {name!r}, so its options are ignored{hint(name, offered)}")


def configured_target(name: str, given: Mapping[str, Any]) -> Target:
    """Make a target for an installed backend. The settings give the options that are left out or None.

    The user has chosen its server, so that is noted as one that a run folder may name.
    """
    defaults = _defaults_of(name)
    gaps = {key: value for key, value in defaults.items() if given.get(key) is None}
    target = Target.named(name, {**given, **gaps})
    if _is_remote(target):
        with suppress(OSError):  # Without the note, `sync` may ask for --trust.
            note = _note_of_server(target)
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()
    return target


def configured_stored_target(stored: StoredTarget, overrides: Mapping[str, Any], begun: Collection[str] = ()) -> Target:
    """Make a target that a run folder names. The settings give the options that it leaves open.

    The folder is untrusted, so if it names another server than the settings do, it gets none of them: no token.
    `begun` has the ids of the run's cursors. Later settings do not move such a target, which would send the run twice.
    """
    defaults = _defaults_of(stored.backend)
    plain = Target.from_stored(stored, overrides)
    if not defaults:
        return plain
    gaps = {key: value for key, value in defaults.items() if key not in stored.options}
    filled = Target.from_stored(stored, {**gaps, **overrides})
    if _address(filled) != _address(Target.named(stored.backend, {**defaults, **overrides})):
        return plain
    if plain.id in begun and filled.id != plain.id:
        gaps = {key: value for key, value in gaps.items() if key not in filled.location}
    # The folder has the same address, but without its password.
    addresses = {key: value for key, value in defaults.items() if _ADDRESS_OPTION.search(key)}
    target = Target.from_stored(stored, {**gaps, **addresses, **overrides})
    return plain if plain.id in begun and target.id != plain.id else target


def reason_to_distrust(target: Target, overrides: Mapping[str, Any], folder: RunFolder) -> str | None:
    """Return why the server that a run folder names must not get the user's credentials, or None if it may."""
    if not _is_remote(target) or os.path.exists(_note_of_server(target)):
        return None
    defaults = _defaults_of(target.name)
    address = _address(target)
    if address == _address(Target.named(target.name, {**defaults, **overrides})):
        return None
    if any(key in defaults or os.environ.get(f"{target.name}_{key}".upper()) for key in address):
        return "your environment or settings name another server"
    if _belongs_to_another_user(folder):
        return "the folder is another user's"
    return None


def _is_remote(target: Target) -> bool:
    return any(_HOST_OPTION.search(key) or _URL_WITH_HOST.search(value) for key, value in _address(target).items())


def _note_of_server(target: Target) -> Path:
    """Return the empty file which says that this user's loggers have used the target's server."""
    import platformdirs

    digest = hashlib.sha256(repr(sorted(_address(target).items())).encode()).hexdigest()
    return platformdirs.user_state_path("trackhub") / "servers" / f"{target.name}-{digest}"


def _belongs_to_another_user(folder: RunFolder) -> bool:
    if not hasattr(os, "getuid"):  # Windows.
        return False
    return any(path.stat().st_uid != os.getuid() for path in (folder.path, folder.path / "run.json"))


@functools.cache  # Listing entry points takes milliseconds, and `ls` asks for each run.
def _installed_backends() -> tuple[str, ...]:
    return tuple(BACKENDS.offered())


def _defaults_of(name: str) -> dict[str, Any]:
    settings = read_settings()
    check_options(name, settings)
    warn_of_unknown_backends(settings)
    return settings.options_of(name)


def _address(target: Target) -> dict[str, str]:
    settled = target.options | target.location
    return {key: without_login(str(value)) for key, value in settled.items() if value and _ADDRESS_OPTION.search(key)}


def _is_mistyped(option: str, kind: type[Backend]) -> bool:
    known = option_names(kind)
    if option in known:
        return False
    return not takes_any_option(kind) or option in DEFAULTS or nearest(option, known, SURELY_A_SLIP) is not None
