"""`Options`, the user's read-only view of a document."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Self

from trackhub.analysis.output import replace_file
from trackhub.options import files
from trackhub.options.document import Document
from trackhub.options.errors import MissingOption, Sources
from trackhub.options.overrides import Overrides, apply_overrides
from trackhub.options.trees import dotted
from trackhub.support.paths import StrPath
from trackhub.support.suggestions import hint


class Options(Mapping[str, Any]):
    """A read-only tree of options, with `${...}` resolved: `options.optimizer.lr` or `options["optimizer.lr"]`.

    Mistakes raise a ValueError that names the file. Nothing is global, so any number can be loaded side by side.
    """

    # Every public attribute hides a user's key of the same name. So what the package needs is on `Document`.
    _document: Document

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        if not isinstance(values, Mapping | None):
            raise TypeError(f"Options takes a mapping, not {type(values).__name__}; for a file, use Options.load")
        self._document = Document.resolve(values or {}, Sources())

    @classmethod
    def load(cls, path: StrPath, overrides: Overrides = ()) -> Self:
        """Read a YAML file and its includes. `overrides` are flags, as in `sys.argv[1:]`, or dotted keys and values."""
        written, sources = files.read(path)
        return cls()._showing(Document.resolve(*apply_overrides(written, sources, overrides)))

    def with_overrides(self, overrides: Overrides) -> Self:
        """Return a copy with other values, of the same types. What refers to them by `${...}` follows."""
        written, sources = apply_overrides(self._document.written, self._document.sources, overrides)
        return self._showing(Document.resolve(written, sources))

    def to_dict(self) -> dict[str, Any]:
        """Return a copy made of dicts and lists, secrets included."""
        return copy.deepcopy(self._document.values)

    def save(self, path: StrPath) -> None:
        """Write one file that loads to the same options. A secret stays a `${...}` reference, or becomes `***`."""
        replace_file(path, [self._document.to_yaml().decode()], option="path")

    def __getitem__(self, key: Any) -> Any:
        document = self._document
        if key in document.values:
            value = document.values[key]
            if isinstance(value, dict):
                return self._showing(document.subsection(key))
            return copy.deepcopy(value)
        first, dot, rest = str(key).partition(".")
        if dot and isinstance(document.values.get(first), dict):
            return self[first][rest]
        place = document.sources.place_of(document.section)
        advice = hint(first, set(self) - {first})
        raise MissingOption(f"{place}: there is no option {dotted(document.section, key)}{advice}")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise AttributeError(f"options are read-only; with_overrides gives a copy with another {name}")
        super().__setattr__(name, value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._document.values)

    def __len__(self) -> int:
        return len(self._document.values)

    def __repr__(self) -> str:
        return f"Options({self._document.masker().value(self._document.values)!r})"

    def _showing(self, document: Document) -> Self:
        other = copy.copy(self)
        other._document = document
        return other


def document_of(options: Options) -> Document:
    """Return the document that the options show."""
    return options._document


def options_of(document: Document) -> Options:
    """Return a document as users see it."""
    return Options()._showing(document)
