"""What a run is started with."""

from dataclasses import dataclass, field
from typing import Any


class Settings(dict[str, Any]):
    """Settings of the real package, by keyword. Most matter only where runs go to W&B."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.get(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


@dataclass
class Start:
    """What `init` has worked out about a run."""

    id: str
    name: str
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    job_type: str | None = None
    notes: str | None = None
    tags: tuple[str, ...] = ()
    mode: str = "online"
    syncs_tensorboard: bool = False
    resumed: bool = False
    step: int = 0
    summary: dict[str, Any] = field(default_factory=dict)
    """The summary that a resumed run goes on from."""
    set_by_hand: tuple[str, ...] = ()
    """The keys in it that are not just a curve's last value."""
    statistics: dict[str, list[str]] = field(default_factory=dict)
    """The statistics in it, by their curve."""
