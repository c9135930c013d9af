"""`wandb.config` and `wandb.summary`."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from trackhub.capture.configs import settings_in

OnChange = Callable[[dict[str, Any]], None]


class _LoggedMapping(MutableMapping[str, Any]):
    """A mapping whose keys are attributes too, and which reports each change."""

    _values: dict[str, Any]
    _on_change: OnChange | None

    def __init__(self, values: dict[str, Any] | None = None, on_change: OnChange | None = None) -> None:
        vars(self).update(_values={} if values is None else values, _on_change=on_change)

    def update(self, values: Any = None, allow_val_change: bool | None = None) -> None:  # type: ignore[override]
        """Set each entry of a mapping or a namespace. A value may always change."""
        changes = {} if values is None else dict(settings_in(values))
        self._values.update(changes)
        if self._on_change is not None:
            self._on_change(changes)

    def as_dict(self) -> dict[str, Any]:
        """Return the entries as a plain dict."""
        return dict(self)

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        del self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_values", ()):
            raise AttributeError(f"the run's {type(self).__name__.lower()} has no {name!r}")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __repr__(self) -> str:
        return repr(self.as_dict())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as one in a checkpoint or a loader's worker, belongs to no run."""
        return type(self), (self.as_dict(),)


class Config(_LoggedMapping):
    """The run's settings. Each change is logged as params."""

    def update(self, values: Any = None, allow_val_change: bool | None = None) -> None:  # type: ignore[override]
        """Set each entry of a mapping or a namespace. The params of a section that is replaced become None."""
        changes = {} if values is None else dict(settings_in(values))
        for key, new in changes.items():
            old = self._values.get(key)
            dropped = old.keys() - new.keys() if isinstance(old, Mapping) and isinstance(new, Mapping) else None
            if dropped and self._on_change is not None:
                self._on_change({key: dict.fromkeys(dropped)})
        super().update(changes)

    def setdefaults(self, values: Any) -> None:
        """Set the entries that are not there yet."""
        self.update({key: value for key, value in settings_in(values).items() if key not in self})


class SweepConfig(Config):
    """The settings of a sweep's trial, whose values win over the script's."""

    _chosen: Mapping[str, Any]

    def lock(self, chosen: Mapping[str, Any]) -> None:
        """Set what the sweep has chosen, for good."""
        self.update(chosen)
        vars(self)["_chosen"] = chosen

    def update(self, values: Any = None, allow_val_change: bool | None = None) -> None:  # type: ignore[override]
        chosen = vars(self).get("_chosen", ())
        super().update({key: value for key, value in settings_in(values or {}).items() if key not in chosen})


class Summary(_LoggedMapping):
    """The last value of each key. What the script sets here is logged as the run's summary."""

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        return value.item() if getattr(value, "ndim", None) == 0 else value
