"""Targets with the options that the user's settings give their backends."""

import functools
from collections.abc import Mapping
from typing import Any

from trackhub.backends.base import Backend, option_names
from trackhub.backends.discovery import BACKENDS
from trackhub.delivery.cursor import Cursor
from trackhub.delivery.target import Target, takes_any_option
from trackhub.delivery.trust import address_of, was_used
from trackhub.journal.folder import StoredTarget
from trackhub.settings import DEFAULTS, Setting, Settings, anchored, read_settings
from trackhub.support.notices import WarnOnce
from trackhub.support.suggestions import SURELY_A_SLIP, hint, nearest

_warn = WarnOnce()


def chosen_backends(settings: Settings) -> list[str]:
    """Return the backends of a logger that is given none. A wrong name raises, with its source."""
    for name in settings.backends.value:
        try:
            BACKENDS.named(name)
        except ValueError as error:
            raise ValueError(f"{settings.backends.source}: {error}") from None
    return list(settings.backends.value)


def checked_options(name: str, settings: Settings) -> dict[str, Setting]:
    """Return the options that the settings give a backend, with relative paths settled. A wrong one raises."""
    kind = BACKENDS.named(name)
    options = dict(settings.options.get(name, {}))
    for option, setting in options.items():
        if _is_mistyped(option, kind):
            advice = hint(option, option_names(kind))
            if option in DEFAULTS:
                advice = ". For the setting of that name, move the line above the first [heading]"
            raise ValueError(f"{setting.source}: the backend {name!r} has no option {option!r}{advice}")
        if option in kind.path_options:
            options[option] = anchored(option, setting, is_uri=option in (kind.address_options or ()))
    return options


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
    defaults = default_options(name)
    gaps = {key: value for key, value in defaults.items() if given.get(key) is None}
    return Target.named(name, {**given, **gaps})


def configured_stored_target(stored: StoredTarget, overrides: Mapping[str, Any], begun: Mapping[str, Cursor]) -> Target:
    """Make a target that a run folder names. The settings give the options that it leaves open.

    The folder is untrusted, so if it names another server than the settings do, it gets none of them: no token.
    `begun` has the run's cursors. Later settings do not move a target that has one, which would send the run twice.
    """
    defaults = default_options(stored.backend)
    plain = Target.from_stored(stored, overrides)
    if not defaults:
        return plain
    gaps = {key: value for key, value in defaults.items() if key not in stored.options}
    filled = Target.from_stored(stored, {**gaps, **overrides})
    address = address_of(filled)
    if address == address_of(Target.named(stored.backend, {**defaults, **overrides})):
        logins = {key: defaults[key] for key in address if key in defaults}  # The folder has them without passwords.
    elif filled.kind.address_options is None and was_used(filled):  # What differs may be no more than a project.
        logins = {}
    else:
        return plain
    has_begun = plain.id_among(begun) in begun
    if has_begun and filled.id != plain.id:
        gaps = {key: value for key, value in gaps.items() if key not in filled.location}
    target = Target.from_stored(stored, {**gaps, **logins, **overrides})
    return plain if has_begun and target.id != plain.id else target


def default_options(name: str) -> dict[str, Any]:
    """Return the values of the options that the settings give a backend now."""
    settings = read_settings()
    options = checked_options(name, settings)
    warn_of_unknown_backends(settings)
    return {option: setting.value for option, setting in options.items()}


@functools.cache  # Listing entry points takes milliseconds, and `ls` asks for each run.
def _installed_backends() -> tuple[str, ...]:
    return tuple(BACKENDS.offered())


def _is_mistyped(option: str, kind: type[Backend]) -> bool:
    known = option_names(kind)
    if option in known:
        return False
    return not takes_any_option(kind) or option in DEFAULTS or nearest(option, known, SURELY_A_SLIP) is not None
