"""Resolving `${...}` references with OmegaConf, one value at a time, so that the limits hold.

Left to itself, OmegaConf would expand a whole tree of references before anything could be counted. So each value that
has references is first replaced by a numbered placeholder, which fails to resolve. A value is put back when its turn
comes, or when another fails on its placeholder. Every step thus builds only on values that are already counted.
"""

import re
from typing import Any, NamedTuple

from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from trackhub.options.errors import OptionsError, Sources
from trackhub.options.limits import MAX_REFERENCES_IN_A_VALUE, TOO_DEEP, Budget
from trackhub.options.trees import Tree, leaves, map_text
from trackhub.support.suggestions import hint

_OPENING = re.compile(r"(?<!\\)\$\{")
_PLACEHOLDER = "${{trackhub_unresolved_{number}:}}"  # A call of a resolver that does not exist.
_PLACEHOLDER_NUMBER = re.compile(r"trackhub_unresolved_([0-9]+)")


def resolve(written: Tree, sources: Sources) -> Tree:
    """Return the tree with its references resolved. Raises `OptionsError` for a bad one, a `???` or a passed limit."""
    resolver = _Resolver(written, sources)
    try:
        return resolver.resolve_all()
    except OmegaConfBaseException as error:
        raise resolver.explain(error, str(error.full_key or "")) from None


def escape(value: Any) -> Any:
    """Return resolved values written so that resolving them again changes nothing."""
    return map_text(lambda text: re.sub(r"(?<!\\)(\\*+)\$\{", r"\1\1\\${", text), value)


class _Reference(NamedTuple):
    """A value with references in it, and the keys and list indices that lead to it."""

    path: tuple[Any, ...]
    text: str

    @property
    def key(self) -> str:
        return ".".join(map(str, self.path))


class _Resolver:
    """Resolves one tree."""

    def __init__(self, written: Tree, sources: Sources) -> None:
        self._written = written
        self._sources = sources
        self._budget = Budget(sources)
        self._references: list[_Reference] = []
        self._put_back: set[int] = set()
        self._config: Any = None

    def resolve_all(self) -> Tree:
        self._config = OmegaConf.create(self._with_placeholders(self._written, ()))
        OmegaConf.to_container(self._config, throw_on_missing=True)  # Name a `???` itself, not what refers to it.
        for number in range(len(self._references)):
            if number not in self._put_back:
                self._resolve_with_dependencies(number)
        resolved: Tree = Budget(self._sources).copy(OmegaConf.to_container(self._config, resolve=True))
        return resolved

    def explain(self, error: Exception, key: str) -> OptionsError:
        """Return an error from OmegaConf as a mistake at a key."""
        reason = str(error).partition("\n")[0]
        unknown = re.search(r"Interpolation key '(.*?)' not found", reason)
        if isinstance(error, MissingMandatoryValue):
            reason = f"it needs a value; give one with --{key}"
        elif isinstance(error, RecursionError) or "RecursionError" in reason:
            reason = TOO_DEEP
        elif unknown:
            reason = f"there is no option {unknown[1]}{hint(unknown[1], dict(leaves(self._written)))}"
        return self._sources.mistake(key, reason)

    def _with_placeholders(self, value: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(value, dict):
            return {name: self._with_placeholders(item, (*path, name)) for name, item in value.items()}
        if isinstance(value, list):
            return [self._with_placeholders(item, (*path, index)) for index, item in enumerate(value)]
        if not isinstance(value, str) or "${" not in value:
            return value
        reference = _Reference(path, value)
        if len(_OPENING.findall(value)) > MAX_REFERENCES_IN_A_VALUE:
            problem = f"it passes the limit of {MAX_REFERENCES_IN_A_VALUE} references in one value"
            raise self._sources.mistake(reference.key, problem)
        self._references.append(reference)
        return _PLACEHOLDER.format(number=len(self._references) - 1)

    def _resolve_with_dependencies(self, number: int) -> None:
        waiting = [number]
        while waiting:
            self._put_back.add(waiting[-1])
            needed = self._try_to_resolve(self._references[waiting[-1]])
            if needed is None:
                waiting.pop()
            else:
                waiting.append(needed)

    def _try_to_resolve(self, reference: _Reference) -> int | None:
        """Resolve and count one value, or return the number of another that must come first."""
        *sections, name = reference.path
        parent = self._config
        for section in sections:
            parent = parent[section]
        try:
            parent[name] = reference.text
            value = parent[name]
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True)
        except (OmegaConfBaseException, RecursionError) as error:
            needed = self._placeholder_in(str(error))
            if needed is None:
                raise self.explain(error, reference.key) from None
            return needed
        # A list inside a text is spelled as it stands, placeholders and all.
        needed = self._placeholder_in(value) if isinstance(value, str) else None
        if needed is None:
            self._budget.copy(value, reference.key, len(reference.path))
            if isinstance(value, str | int | float):  # A list or section stays a reference, which saves a slow copy.
                parent[name] = escape(value)
        return needed

    def _placeholder_in(self, text: str) -> int | None:
        for number in map(int, _PLACEHOLDER_NUMBER.findall(text)):
            if number < len(self._references) and number not in self._put_back:
                return number
        return None
