"""The logger that picks its backends by name."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict, Unpack

from trackhub.backends.base import Backend
from trackhub.delivery.configured import chosen_backends, configured_target
from trackhub.delivery.modes import Mode
from trackhub.delivery.target import Target
from trackhub.loggers.base import BaseLogger
from trackhub.provenance.attempt import ProvenanceChoice
from trackhub.session.labels import Tags
from trackhub.session.writer import IfExists
from trackhub.settings import Sharing, read_settings
from trackhub.support.paths import StrPath

Choice = str | Backend | Mapping[str, Mapping[str, Any] | None]
Choices = Choice | Iterable[Choice] | None


class RunOptions(TypedDict, total=False):
    """The keyword arguments of `BaseLogger`."""

    run_dir: StrPath | None
    name: str | None
    params: object
    delivery: Mode | None
    close_timeout: float
    project: str | None
    group: str | None
    tags: Tags
    notes: str | None
    if_exists: IfExists | None
    system_metrics: bool | float
    provenance: ProvenanceChoice
    console: Sharing | None
    every_rank: bool


class HubLogger(BaseLogger):
    """A logger that picks its backends by name, and takes the keyword arguments of `BaseLogger`.

    `backends` is a name, a mapping of name to options, a `Backend`, or a list of those.

    With none given, those of the settings are used; with none there, the journal alone is the tracker.
    """

    def __init__(self, backends: Choices = None, **options: Unpack[RunOptions]) -> None:
        super().__init__(*_targets(chosen_backends(read_settings()) if backends is None else backends), **options)


def _targets(choice: Choice | Iterable[Choice]) -> list[Backend | Target]:
    if isinstance(choice, Backend):
        return [choice]
    if isinstance(choice, str):
        choice = dict.fromkeys(choice.replace(",", " ").split())
    if isinstance(choice, Mapping):
        for name, options in choice.items():
            if not isinstance(options, Mapping | None):
                raise TypeError(f"the options of {name!r} must be a mapping, not {type(options).__name__}")
        return [configured_target(name, options or {}) for name, options in choice.items()]
    if not isinstance(choice, Iterable):
        raise TypeError(f"a backend is given by its name, as {{name: options}} or as a Backend, not as {choice!r}")
    return [target for item in choice for target in _targets(item)]
