"""A target: one backend at one location."""

import hashlib
import inspect
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from trackhub.backends.base import Backend, option_names
from trackhub.backends.discovery import BACKENDS, registered_name
from trackhub.delivery.cursor import Cursor
from trackhub.journal.folder import StoredTarget
from trackhub.support.secrets import Masker, is_secret_name, without_login, without_password
from trackhub.support.secrets.names import Names
from trackhub.support.suggestions import hint


@dataclass
class Target:
    """A backend's class with its options and its location. Each target has its own cursor in a run folder."""

    name: str
    kind: type[Backend]
    options: dict[str, Any]
    location: dict[str, Any]
    registered: bool = True
    """Whether an entry point offers the class, so that another process can find it by `name`."""
    built: Backend | None = None
    twin: int = 0
    """Tells apart backend objects of one logger that look the same."""

    @classmethod
    def named(cls, name: str, options: Mapping[str, Any]) -> Self:
        """Make a target for an installed backend. Checks the name and the options' names, and needs no SDK."""
        kind = BACKENDS.named(name)
        known = option_names(kind)
        for option in options:
            if option not in known and not takes_any_option(kind):
                raise TypeError(f"the backend {name!r} has no option {option!r}{hint(option, known)}")
        return cls(name, kind, dict(options), kind.locate(options))

    @classmethod
    def of(cls, backend: Backend) -> Self:
        """Make a target for a backend that the user has built."""
        kind = type(backend)
        name = registered_name(kind)
        return cls(name or kind.__name__, kind, backend.options, backend.location, name is not None, backend)

    @classmethod
    def from_stored(cls, stored: StoredTarget, overrides: Mapping[str, Any]) -> Self:
        """Make a target that a run folder names."""
        # The folder is untrusted, and an option that reaches an SDK unseen could name a file or a program.
        kind = BACKENDS.named(stored.backend)
        known = option_names(kind)
        if kind.address_options is None:  # Even a secret's name, such as `dsn`, could hold a server. None is stored.
            known = [name for name in known if not is_secret_name(name)]
        options = {key: value for key, value in stored.options.items() if key in known}
        return cls.named(stored.backend, {**options, **overrides})

    def stored(self, *, settled: bool) -> StoredTarget:
        """What `run.json` keeps. Unless `settled`, what the options leave open is left to the environment of `sync`."""
        location = {key: value for key, value in self.location.items() if settled or self.options.get(key) is not None}
        known = option_names(self.kind)
        names = Names(os.environ)
        options = _storable(self.options, Masker(), names) | _storable(location, Masker(ambient=False), names)
        return StoredTarget(self.name, {key: value for key, value in options.items() if key in known})

    def build(self) -> Backend:
        """Return the backend, which is made at the first call."""
        if self.built is None:
            self.built = self.kind(**self.options | self.location)
        return self.built

    @cached_property
    def key(self) -> str:
        """The location in words, without secrets, so that a new password is no new target.

        It is the same in every process, and so it may show what only this user has declared secret.
        """
        return _in_words(self.location, Names({}))

    @cached_property
    def id(self) -> str:
        """The name of a new cursor's file. Stored folders depend on how it is made."""
        identity = f"{self.key}{self.twin}" if self.twin else self.key
        return f"{self.name}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"

    @property
    def destination(self) -> str:
        """A name for where this process would deliver. One that stands in for a dead job must arrive at the same."""
        server = without_login(self.kind._server(self.options))
        return f"{self.id}-{hashlib.sha256(os.fsencode(server)).hexdigest()[:8]}"

    @property
    def can_be_handed_over(self) -> bool:
        """Whether another process can stand in. A live object among the options may hold a server, or a login."""
        is_plain = plain_options(self.options).keys() == self.options.keys()
        return self.registered and (is_plain or self.kind.address_options == ())

    def id_among(self, cursors: Mapping[str, Cursor]) -> str:
        """Return the name of this target's cursor in a run that has these.

        If other rules of masking have named it, the target that it holds as text finds it.
        """
        if self.id in cursors or not self.key:
            return self.id
        return next((name for name, cursor in cursors.items() if cursor.target == self._named(self.key)), self.id)

    def _named(self, place: str) -> str:
        name = f"{self.name} #{self.twin + 1}" if self.twin else self.name
        return f"{name} ({place})" if place else name

    def __str__(self) -> str:
        return self._named(_in_words(self.location, Names(os.environ)))


def takes_any_option(kind: type[Backend]) -> bool:
    """Return whether a backend takes options that it does not name, to hand them on to its SDK."""
    return kind.__init__ is not object.__init__ and inspect.getfullargspec(kind.__init__).varkw is not None


def as_json(value: Any) -> Any:
    """A copy made of JSON's types alone; TypeError if there is none."""
    return json.loads(json.dumps(value, default=lambda item: os.path.abspath(os.fspath(item))))


def plain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options without live objects."""
    kept = {}
    for key, value in options.items():
        with suppress(TypeError, ValueError):
            kept[key] = as_json(value)
    return kept


def _in_words(location: Mapping[str, Any], names: Names) -> str:
    shown = _storable(location, Masker(ambient=False), names)
    return ", ".join(f"{key}={without_login(str(shown[key]))}" for key in sorted(shown))


def _storable(options: Mapping[str, Any], masker: Masker, names: Names) -> dict[str, Any]:
    """The options without secrets and without live objects."""
    return {
        key: masker.value(without_password(value) if isinstance(value, str) else value)
        for key, value in plain_options(options).items()
        if value is not None and not names.is_secret(key)
    }
