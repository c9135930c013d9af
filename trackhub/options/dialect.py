"""YAML without the traps of version 1.1, which reads 1e-3 as text, 010 as 8, 1:30 as 90 and 2024_01_31 as a number."""

import re
from typing import Any

import yaml

from trackhub.options.errors import OptionsError
from trackhub.options.limits import MAX_SIZE, TOO_DEEP, TOO_LARGE, VALUE_SIZE, Budget
from trackhub.options.trees import dotted

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"[0-9]+(?:_[0-9]{3})*"
_EXPONENT = r"[eE][-+]?[0-9]+"
_UNQUOTED_FORMS = {
    "null": r"~|null|Null|NULL|None|",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "int": rf"[-+]?(?!0[0-9_]){_DIGITS}|0x[0-9a-fA-F]+",
    "float": rf"[-+]?(?:(?:{_DIGITS}\.[0-9]*|\.[0-9]+)(?:{_EXPONENT})?|[0-9]+{_EXPONENT}|\.(?i:inf|nan))",
    "merge": "<<",
}
_RESOLVERS = [(_TAG + name, re.compile(rf"(?:{form})\Z")) for name, form in _UNQUOTED_FORMS.items()]

_NO_BREAK_SPACE = "\xa0"
_INDENT_AND_KEY = re.compile(r"^[\ufeff \xa0-]*+(?:[\w.]++:[ \xa0]*+)?", re.MULTILINE)
_MAX_NODES = 2 * MAX_SIZE // VALUE_SIZE  # Keys are nodes too.


class _Loader(yaml.SafeLoader):
    """Reads our forms of numbers and constants, and gives up early on a document that is too long."""

    yaml_implicit_resolvers = {None: _RESOLVERS}

    def __init__(self, content: str | bytes) -> None:
        super().__init__(content)
        # Text copied from a web page has no-break spaces, which YAML would take into the key or the value.
        self.buffer: str = _INDENT_AND_KEY.sub(lambda start: start[0].replace(_NO_BREAK_SPACE, " "), self.buffer)
        self._nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._nodes += 1
        if self._nodes > _MAX_NODES:
            raise OverflowError
        return super().compose_node(parent, index)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that either we or an ordinary YAML reader would take for something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Loader.add_constructor(_TAG + "python/tuple", _Loader.yaml_constructors[_TAG + "seq"])  # As `yaml.dump` writes it.
for _tag, _form in _RESOLVERS:
    _Dumper.add_implicit_resolver(_tag, _form, None)


def dump(tree: Any) -> bytes:
    """Return the content of a YAML file that reads back as the same values."""
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120, encoding="utf-8")


def parse_word(word: str) -> Any:
    """Return the number or constant that one word spells, or else the word."""
    is_typed = any(form.match(word) for tag, form in _RESOLVERS if tag != _TAG + "merge")
    return yaml.load(word, _Loader) if is_typed else word


class Parser:
    """Parses the YAML of one file or flag within a budget. `name` stands for it in messages."""

    def __init__(self, name: str, budget: Budget) -> None:
        self._name = name
        self._budget = budget
        self.places: dict[str, str] = {}
        """The name and line of each dotted key that was parsed."""

    def parse(self, content: str | bytes, section: str, depth: int) -> Any:
        """Return the document, which belongs at `section`, `depth` levels down. An empty one is None."""
        try:
            loader = _Loader(content)
            node = loader.get_single_node()
            if node is None:
                return None
            self._inspect(node, section, depth)
            return loader.construct_document(node)
        except OptionsError:
            raise
        except yaml.reader.ReaderError as error:
            raise OptionsError(f"{self._name}: not valid YAML: {error.reason}; save it as UTF-8 text") from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            context = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
            raise OptionsError(f"{self._name}:{line}: not valid YAML: {error.problem}{context}") from None
        except OverflowError:
            raise OptionsError(f"{self._name}: {TOO_LARGE}") from None
        except RecursionError:
            raise OptionsError(f"{self._name}: {TOO_DEEP}") from None
        except (ValueError, LookupError, AttributeError):  # What PyYAML lets through, as for `!!int many`.
            raise OptionsError(f"{self._name}: not valid YAML: a value does not fit its type") from None

    def _inspect(self, node: yaml.Node, key: str, depth: int) -> None:
        """Count a node with its aliases expanded, note each key's line, and refuse repeated keys."""
        if isinstance(node, yaml.ScalarNode):
            self._budget.count(key, depth, len(node.value))
            return
        self._budget.count(key, depth)
        if isinstance(node, yaml.SequenceNode):
            for item in node.value:
                self._inspect(item, key, depth + 1)
            return
        names = set()
        for name, value in node.value:
            place = f"{self._name}:{name.start_mark.line + 1}"
            if not isinstance(name, yaml.ScalarNode):
                raise OptionsError(f"{place}: a key must be a name, not a list or a section")
            inner_key = dotted(key, name.value)
            if name.value in names and name.value != "<<":
                raise OptionsError(f"{place}: {inner_key} is given twice")
            if name.tag in (_TAG + "bool", _TAG + "null"):
                name.tag = _TAG + "str"  # `on` and `no` are good names.
            names.add(name.value)
            self.places[inner_key] = place
            self._inspect(value, inner_key, depth + 1)
