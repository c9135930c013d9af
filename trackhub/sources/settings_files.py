"""The YAML files with params that frameworks leave beside their logs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from trackhub.journal.records import Params
from trackhub.sources.base import SourceRun
from trackhub.sources.files import small_text

NAMES = ("hparams.yaml", "args.yaml")
MAX_YAML_LENGTH = 5_000_000
_PLAIN_CONTAINERS = ("tuple", "Namespace", "AttributeDict")


class _Loader(yaml.SafeLoader):
    """Reads a Python object as its class's name. Nothing is imported or called."""


def _describe(loader: _Loader, tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.ScalarNode) and node.value:
        return node.value
    if isinstance(node, yaml.SequenceNode) and tag.endswith(_PLAIN_CONTAINERS):
        return loader.construct_sequence(node, deep=True)
    if isinstance(node, yaml.MappingNode) and tag.endswith(_PLAIN_CONTAINERS):
        mapping = loader.construct_mapping(node, deep=True)
        return mapping.get("dictitems", mapping)
    return f"<{tag.rpartition(':')[2]}>"


_Loader.add_multi_constructor("", _describe)


def load_mapping(path: Path) -> dict[Any, Any]:
    """Return the mapping in a YAML file. Raises `ValueError` if it holds anything else."""
    text = small_text(path)
    if len(text) > MAX_YAML_LENGTH:
        raise ValueError(f"{path} is longer than the limit of {MAX_YAML_LENGTH:,} characters")
    try:
        document = yaml.load(text, _Loader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path} holds no mapping")
    return document


def settings_files(folder: Path) -> list[Path]:
    """Return the files with params in a folder."""
    return [folder / name for name in NAMES if (folder / name).is_file()]


def params_beside(folder: Path, run: SourceRun) -> Iterator[Params]:
    """Yield the params of each such file."""
    for path in settings_files(folder):
        try:
            yield Params(0, load_mapping(path))
        except ValueError:
            run.left_out[f"unreadable {path.name} files"] += 1
