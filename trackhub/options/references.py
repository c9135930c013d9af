"""Resolving `${...}` references with OmegaConf, each one once.

OmegaConf resolves a reference anew at every use, so a few lines could keep it busy for hours before anything is
counted. Each value with references therefore starts as a numbered placeholder, which fails to resolve. The failure
says which value is needed, and that one is put back and resolved first.
"""

import re
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from trackhub.options.errors import OptionsError, Sources
from trackhub.options.limits import TOO_DEEP, Budget
from trackhub.options.trees import Tree, map_text
from trackhub.support.suggestions import hint
from trackhub.support.trees import Keys, flattened

MAX_REFERENCES_IN_A_VALUE = 100  # OmegaConf joins them all before the text can be counted.
_PLACEHOLDER = re.compile(r"trackhub_unresolved_[0-9]+")


def resolve(written: Tree, sources: Sources) -> Tree:
    """Return the tree with its references resolved. Raises `OptionsError` for a bad one, a `???` or a passed limit."""
    try:
        resolved: Tree = Budget(sources).copy(_Resolver(written, sources).resolve())
    except RecursionError:
        raise sources.mistake("", TOO_DEEP) from None
    except OmegaConfBaseException as error:
        raise _explained(error, str(error.full_key or ""), written, sources) from None
    return resolved


def escape(value: Any) -> Any:
    """Return resolved values written so that resolving them again changes nothing."""
    return map_text(lambda text, _: re.sub(r"(?<!\\)(\\*+)\$\{", r"\1\1\\${", text), value)


class _Resolver:
    """Resolves one tree. A list or section that is referred to twice is one object in the result."""

    def __init__(self, written: Tree, sources: Sources) -> None:
        self._sources = sources
        self._budget = Budget(sources)
        self._unresolved: dict[str, tuple[Keys, str]] = {}
        self._converted: dict[int, tuple[Any, Any]] = {}  # By id. Holding the node keeps its id from being reused.
        self._config = OmegaConf.create(map_text(self._set_aside, written))

    def resolve(self) -> Any:
        OmegaConf.to_container(self._config, throw_on_missing=True)  # Name a `???` itself, not what refers to it.
        return self._plain(self._config)

    def _set_aside(self, text: str, path: Keys) -> str:
        if "${" not in text:
            return text
        if text.count("${") - text.count("\\${") > MAX_REFERENCES_IN_A_VALUE:
            problem = f"it passes the limit of {MAX_REFERENCES_IN_A_VALUE} references in one value"
            raise self._sources.mistake(_key(path), problem)
        placeholder = f"trackhub_unresolved_{len(self._unresolved)}"
        self._unresolved[placeholder] = path, text
        return f"${{{placeholder}:}}"  # A call of a resolver that does not exist.

    def _plain(self, node: Any) -> Any:
        if not OmegaConf.is_config(node):
            return node
        if id(node) not in self._converted:
            self._budget.count("", depth=0)  # A resolver may make new nodes without end.
            if isinstance(node, DictConfig):
                plain: Any = {name: self._plain(self._read(node, name)) for name in node}
            else:
                plain = [self._plain(self._read(node, index)) for index in range(len(node))]
            self._converted[id(node)] = node, plain
        return self._converted[id(node)][1]

    def _read(self, parent: Any, name: Any) -> Any:
        """Return an item, after putting back each value that it turns out to need."""
        while True:
            try:
                value = parent[name]
            except OmegaConfBaseException as error:
                if not self._put_back(str(error)):
                    raise
            else:
                # A list inside a text is spelled as it stands, placeholders and all.
                if not (isinstance(value, str) and self._put_back(value)):
                    return value

    def _put_back(self, message: str) -> bool:
        """Resolve the value whose placeholder a text names, and return whether there was one."""
        found = _PLACEHOLDER.search(message)
        if found is None or found[0] not in self._unresolved:
            return False
        path, text = self._unresolved.pop(found[0])
        parent: Any = self._config
        for section in path[:-1]:
            parent = parent[section]
        parent[path[-1]] = text
        value = self._read(parent, path[-1])
        if isinstance(value, str | int | float | None):  # A list or section stays a reference, which saves a slow copy.
            parent[path[-1]] = escape(self._budget.copy(value, _key(path)))
        return True


def _key(path: Keys) -> str:
    return ".".join(map(str, path))


def _explained(error: OmegaConfBaseException, key: str, written: Tree, sources: Sources) -> OptionsError:
    reason = str(error).partition("\n")[0]
    unknown = re.search(r"Interpolation key '(.*?)' not found", reason)
    if isinstance(error, MissingMandatoryValue):
        reason = f"it needs a value; give one with --{key}"
    elif "RecursionError" in reason:
        reason = TOO_DEEP
    elif unknown:
        reason = f"there is no option {unknown[1]}{hint(unknown[1], dict(flattened(written)))}"
    return sources.mistake(key, reason)
