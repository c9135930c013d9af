"""`wandb.config` and `wandb.summary`."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from typing import Any

from trackhub.capture.configs import settings_in
from trackhub.capture.limits import MAX_NESTING

OnChange = Callable[[dict[str, Any]], None]


class _WithAttributes(MutableMapping[str, Any]):
    """A mapping whose keys are attributes too."""

    def as_dict(self) -> dict[str, Any]:
        """Return the entries as a plain dict."""
        return {key: value.as_dict() if isinstance(value, _WithAttributes) else value for key, value in self.items()}

    _as_dict = as_dict

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name not in self:
            raise AttributeError(f"the run's {type(self).__name__.lower()} has no {name!r}")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        del self[name]

    def __repr__(self) -> str:
        return repr(self.as_dict())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as one in a checkpoint or a loader's worker, belongs to no run."""
        return type(self), (self.as_dict(),)


class Config(_WithAttributes):
    """The run's settings. Each change is logged as params, and the param of what is removed becomes None."""

    _items: dict[str, Any]
    _logged: dict[str, Any]
    _on_change: OnChange | None
    _chosen: Mapping[str, Any] = {}
    """What a sweep has chosen, which wins over the script's values."""
    _assigned: Any = None
    """What the script has put in this object's place."""
    _assigned_had: dict[str, Any] = {}

    def __init__(self, values: dict[str, Any] | None = None, on_change: OnChange | None = None) -> None:
        vars(self).update(_items=_copied(values or {}), _logged=_copied(values or {}), _on_change=on_change)

    def update(self, values: Any = None, allow_val_change: bool | None = None, **more: Any) -> None:  # type: ignore[override]
        """Set each entry of a mapping or a namespace. A value may always change."""
        given = {**({} if values is None else settings_in(values)), **more}
        self._items.update(_copied({key: value for key, value in given.items() if key not in self._chosen}))
        self._log_changes()

    def setdefaults(self, values: Any) -> None:
        """Set the entries that are not there yet."""
        self.update({key: value for key, value in settings_in(values).items() if key not in self})

    def _lock(self, chosen: Mapping[str, Any]) -> None:
        self.update(chosen)
        vars(self)["_chosen"] = chosen

    def _follow(self, assigned: Any) -> None:
        self._catch_up()
        if assigned is not self:
            vars(self).update(_assigned=assigned, _assigned_had={})
        self._catch_up()

    def _catch_up(self) -> None:
        """Log what no call has shown: changes within a value, and those of the object in this one's place."""
        with suppress(TypeError, RuntimeError):  # It holds no settings, or another thread is changing it.
            now = {} if self._assigned is None else _copied(dict(settings_in(self._assigned)))
            changed = now.keys() & _changes(self._assigned_had, now).keys()
            vars(self)["_assigned_had"] = now
            self.update({key: value for key, value in now.items() if key in changed})

    def _log_changes(self) -> None:
        now = _copied(self._items)
        changes = _changes(self._logged, now)
        vars(self)["_logged"] = now
        if changes and self._on_change is not None:
            self._on_change(changes)

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __delitem__(self, key: str) -> None:
        del self._items[key]
        self._log_changes()

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)


def _copied(value: Any, depth: int = 0) -> Any:
    """Copy plain dicts and lists, and share all that is in them."""
    if type(value) is dict and depth < MAX_NESTING:
        return {key: _copied(item, depth + 1) for key, item in value.items()}
    if type(value) is list and depth < MAX_NESTING:
        return [_copied(item, depth + 1) for item in value]
    return value


def _changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    changes = {key: _changes(item, {}) if type(item) is dict else None for key, item in old.items() if key not in new}
    for key, value in new.items():
        if type(value) is dict and type(old.get(key)) is dict:
            if inner := _changes(old[key], value):
                changes[key] = inner
        elif key not in old or not is_same(old[key], value):
            changes[key] = value
    return changes


def is_same(old: Any, new: Any) -> bool:
    """Return whether two values are surely equal. Arrays and tensors are not compared."""
    if type(old) is list and type(new) is list:
        return len(old) == len(new) and all(map(is_same, old, new))
    if type(old) is dict and type(new) is dict:
        return not _changes(old, new)
    return old is new or (type(old) is type(new) and isinstance(new, str | int | float) and old == new)


class Summary(_WithAttributes):
    """The last value of each key, nested as it was logged. What the script sets here is logged as the run's summary.

    It is a view of `values`, whose keys are dotted. `sections` are the keys that a mapping was logged under, and
    `statistics` gives what `define_metric` has asked for of a key.
    """

    _values: dict[str, Any]
    _sections: set[str]
    _on_change: OnChange | None
    _statistics: Callable[[str], dict[str, float] | None] | None
    _prefix: str = ""

    def __init__(
        self,
        values: dict[str, Any],
        sections: set[str] | None = None,
        on_change: OnChange | None = None,
        statistics: Callable[[str], dict[str, float] | None] | None = None,
    ) -> None:
        sections = set() if sections is None else sections
        vars(self).update(_values=values, _sections=sections, _on_change=on_change, _statistics=statistics)

    def update(self, values: Any = None, **more: Any) -> None:  # type: ignore[override]
        """Set each entry of a mapping."""
        given = {**({} if values is None else settings_in(values)), **more}
        (self._on_change or self._values.update)({f"{self._prefix}{key}": value for key, value in given.items()})

    def __getitem__(self, key: str) -> Any:
        path = f"{self._prefix}{key}"
        if path in self._values:
            value: Any = (self._statistics and self._statistics(path)) or self._values[path]
            return value.item() if getattr(value, "ndim", None) == 0 else value
        section = Summary(self._values, self._sections, self._on_change, self._statistics)
        vars(section)["_prefix"] = f"{path}."
        if not section:
            raise KeyError(key)
        return section

    def __delitem__(self, key: str) -> None:
        path = f"{self._prefix}{key}"
        for other in [other for other in self._values if other == path or other.startswith(f"{path}.")]:
            del self._values[other]

    def __iter__(self) -> Iterator[str]:
        keys = [key.removeprefix(self._prefix) for key in list(self._values) if key.startswith(self._prefix)]
        heads = [key.partition(".")[0] for key in keys]
        shown = [head if self._prefix + head in self._sections else key for key, head in zip(keys, heads, strict=True)]
        return iter(dict.fromkeys(shown))

    def __len__(self) -> int:
        return sum(1 for _ in self)
