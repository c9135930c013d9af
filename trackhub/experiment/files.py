"""Options files: YAML without its traps, and includes."""

import codecs
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from trackhub.experiment.mistakes import OptionsError, hint
from trackhub.support.notices import warn

INCLUDE = "__include__"
MOST_VALUES = 100_000
_TAG = "tag:yaml.org,2002:"
_DIGITS = r"[0-9]+(?:_[0-9]{3})*"
# YAML 1.1 reads 1e-3 as text, 010 as 8, 1:30 as 90 and 2024_01_31 as a number.
_PLAIN_TYPES = {
    "null": r"~|null|Null|NULL|None|",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "int": rf"[-+]?(?!0[0-9_]){_DIGITS}|0x[0-9a-fA-F]+",
    "float": rf"[-+]?(?:(?:{_DIGITS}\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.(?i:inf|nan))",
    "merge": "<<",
}
# Text copied from a web page has no-break spaces, which YAML would take into the key or the value.
_PASTED_BLANKS = re.compile(r"^[ \xa0-]*+(?:[\w.]++:[ \xa0]*+)?", re.MULTILINE)
_LINE_HINTS = {"\t": "; YAML takes spaces, not tabs", "```": "; remove the Markdown fence"}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {
        None: [(_TAG + name, re.compile(rf"(?:{form})\Z")) for name, form in _PLAIN_TYPES.items()]
    }


# What `yaml.dump` makes of a tuple.
_Loader.add_constructor(_TAG + "python/tuple", _Loader.yaml_constructors[_TAG + "seq"])


class _Dumper(yaml.SafeDumper):
    """Quotes the text that either we or an ordinary YAML reader would take for something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


for _tag, _form in _Loader.yaml_implicit_resolvers[None]:
    _Dumper.add_implicit_resolver(_tag, _form, None)


@dataclass
class Sources:
    """Where options came from: for each dotted key a place in words, and the files in the order they were opened."""

    places: dict[str, str] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)
    added: set[str] = field(default_factory=set)
    """Keys that only a flag has, and that something must still be found to take."""

    def place_of(self, key: str) -> str:
        while key and key not in self.places:
            key = key.rpartition(".")[0]
        return self.places.get(key) or (str(self.files[0]) if self.files else "the options")


def parse_value(text: str) -> Any:
    """Raises `yaml.YAMLError`."""
    return yaml.load(text, _Loader)


def dump(tree: Any) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def leaves(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if value and isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def merged(base: Any, later: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(later, dict)):
        return later
    return base | {key: merged(base.get(key), value) for key, value in later.items()}


def read(path: Path, sources: Sources, prefix: str = "", chain: tuple[Path, ...] = ()) -> dict[Any, Any]:
    """A file's options with its includes merged in. `prefix` is the section that includes it."""
    if path.resolve() in [earlier.resolve() for earlier in chain]:
        raise OptionsError(f"the includes form a cycle: {' -> '.join(map(str, (*chain, path)))}")
    place = f"{chain[-1]}: " if chain else ""
    if path.is_dir():
        inside = hint(path / "options.yaml", path.glob("*.y*ml"))
        raise OptionsError(f"{place}{path} is a folder, not an options file{inside}")
    if not path.exists():
        beside = (item.name for item in path.parent.glob("*.y*ml"))
        raise OptionsError(f"{place}there is no options file {path}{hint(path.name, beside)}")
    sources.files.append(path)
    tree, places = _parse(path, prefix)

    def expand(section: Any, prefix: str) -> Any:
        if not isinstance(section, dict):
            return section
        names, base = section.get(INCLUDE) or [], dict[Any, Any]()
        for name in names if isinstance(names, list) else [names]:
            if not isinstance(name, str):
                raise OptionsError(f"{path}: {INCLUDE} takes a file name or a list of them, not {name!r}")
            included = path.parent / Path(name.replace("\\", "/")).expanduser()
            base = merged(base, read(included, sources, prefix, (*chain, path)))
        return merged(base, {key: expand(item, f"{prefix}{key}.") for key, item in section.items() if key != INCLUDE})

    whole: dict[Any, Any] = expand(tree, prefix)
    sources.places.update(places)
    return whole


def _parse(path: Path, prefix: str) -> tuple[dict[Any, Any], dict[str, str]]:
    text = _PASTED_BLANKS.sub(lambda start: start[0].replace("\xa0", " "), _decode(path))
    places: dict[str, str] = {}
    try:
        loader = _Loader(text)
        documents = []
        while loader.check_node():
            if (node := loader.get_node()) and node.tag != _TAG + "null":
                documents.append(node)
        if not documents:
            return {}, places
        if len(documents) > 1 or not isinstance(documents[0], yaml.MappingNode):
            raise OptionsError(f"{path} must hold one YAML document of `key: value` lines")
        _inspect(documents[0], path, prefix, places)
        return loader.construct_document(documents[0]), places
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        culprit = "".join(text.split("\n")[line : line + 1])
        advice = "".join(words for sign, words in _LINE_HINTS.items() if sign in culprit)
        context = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        raise OptionsError(f"{path}:{line + 1}: not valid YAML: {error.problem}{context}{advice}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise OptionsError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None


def _inspect(root: yaml.Node, path: Path, prefix: str, places: dict[str, str]) -> None:
    """Note each key's line, and refuse repeated keys and aliases that never end."""
    waiting = [(root, prefix)]
    for _ in range(MOST_VALUES):
        if not waiting:
            return
        node, prefix = waiting.pop()
        if isinstance(node, yaml.SequenceNode):
            waiting += [(item, prefix[:1000]) for item in node.value]
        seen = set()
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            name, place = f"{prefix}{key.value}", f"{path}:{key.start_mark.line + 1}"
            if name in seen and key.value != "<<":
                raise OptionsError(f"{place}: {name} is given twice")
            if key.tag in (_TAG + "bool", _TAG + "null"):
                key.tag = _TAG + "str"
            seen.add(name)
            places[name] = place
            waiting.append((value, f"{name}."[:1000]))
    raise OptionsError(f"{path} holds more than {MOST_VALUES:,} values, or an alias that contains itself")


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise OptionsError(f"{path} cannot be read: {error.strerror}") from None
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        warn(f"{path} is not UTF-8, and is read as Windows-1252")
        return data.decode("cp1252", errors="replace")
