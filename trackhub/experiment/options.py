"""An experiment's options: loading, reading and saving them."""

import copy
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from trackhub.analysis.output import replace_file
from trackhub.experiment import files
from trackhub.experiment.files import Sources
from trackhub.experiment.hiding import Hider
from trackhub.experiment.mistakes import MissingOption, OptionsError, hint
from trackhub.experiment.overrides import Overrides, override, parse_flags
from trackhub.support.paths import StrPath


class Options(Mapping[str, Any]):
    """A read-only tree of options, with `${...}` resolved: `options.optimizer.lr` or `options["optimizer.lr"]`.

    Mistakes raise a ValueError that names the file. Nothing is global, so any number can be loaded side by side.
    """

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        if not isinstance(values, Mapping | None):
            raise TypeError(f"Options takes a mapping, not {type(values).__name__}; for a file, use Options.load")
        self._fill(_plain(values or {}), Sources())

    @classmethod
    def load(cls, path: StrPath, overrides: Overrides = ()) -> Self:
        """Read a YAML file and its includes. `overrides` are flags, as in `sys.argv[1:]`, or dotted keys and values."""
        return cls._unresolved(path).with_overrides(overrides)

    def with_overrides(self, overrides: Overrides) -> Self:
        """A copy with other values, of the same types. What refers to them by `${...}` follows."""
        return self._changed(overrides, may_add=())

    def to_dict(self) -> dict[str, Any]:
        """A copy made of dicts and lists, secrets included."""
        return copy.deepcopy(self._values)

    def save(self, path: StrPath) -> None:
        """Write one file that loads to the same options. A secret stays a `${...}` reference, or becomes `***`."""
        replace_file(path, [files.dump(Hider(self._values).savable(self._values, self._written))])

    def __getitem__(self, key: Any) -> Any:
        if key in self._values:
            value = self._values[key]
            return self._section(key) if isinstance(value, dict) else copy.deepcopy(value)
        first, dot, rest = str(key).partition(".")
        if dot and isinstance(self._values.get(first), dict):
            return self._section(first)[rest]
        place = self._sources.place_of(self._prefix[:-1])
        raise MissingOption(f"{place}: there is no option {self._prefix}{key}{hint(first, set(self) - {first})}")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise AttributeError(f"options are read-only; with_overrides gives a copy with another {name}")
        super().__setattr__(name, value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Options({Hider(self._values).masked(self._values)!r})"

    @classmethod
    def _unresolved(cls, path: StrPath) -> Self:
        """Good for `_changed` only: a reference may need what a flag has yet to give."""
        options = cls()
        options._written = files.read(Path(path).expanduser(), options._sources)
        return options

    def _changed(self, overrides: Overrides, may_add: Sequence[str]) -> Self:
        written, sources = _plain(self._written), copy.deepcopy(self._sources)
        for key, value in (_plain(overrides) if isinstance(overrides, Mapping) else parse_flags(overrides)).items():
            override(written, key, value, sources, may_add)
        changed = copy.copy(self)
        changed._fill(written, sources)
        return changed

    def _fill(self, written: dict[str, Any], sources: Sources) -> None:
        self._written, self._sources, self._prefix = written, sources, ""
        try:
            values: Any = OmegaConf.to_container(OmegaConf.create(written), resolve=True, throw_on_missing=True)
        except OmegaConfBaseException as error:
            key, reason = str(error.full_key or ""), str(error).partition("\n")[0]
            if isinstance(error, MissingMandatoryValue):
                reason = f"it needs a value; give one with --{key}"
            elif missing := re.search(r"Interpolation key '(.*)' not found", reason):
                reason = f"there is no option {missing[1]}{hint(missing[1], dict(files.leaves(written)))}"
            raise self._mistake(key, reason) from None
        self._values: dict[str, Any] = _plain(values)

    def _section(self, key: Any) -> Self:
        section = copy.copy(self)
        section._prefix = f"{self._prefix}{key}."
        section._written = Hider.escaped(self._values[key])
        section._values = self._values[key]
        return section

    def _mistake(self, key: str, problem: str) -> OptionsError:
        return OptionsError(f"{self._sources.place_of(self._prefix + key)}: {self._prefix}{key}: {problem}")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
