"""The files with params that frameworks leave beside their logs."""

import json
import os
import re
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from trackhub.journal.records import Params
from trackhub.sources.base import SourceRun
from trackhub.sources.files import small_text

STEMS = ("config", "cfg", "opt", "options", "params", "hyp", "hyperparameters", "args", "hparams")
"""Of two files with one setting, the later in this order wins."""
SUFFIXES = (".json", ".yml", ".yaml")
HYDRA_FILE = ".hydra/config.yaml"
LEVELS_BELOW_HYDRA = 3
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
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9]+[eE][-+][0-9]+$"), list("-+0123456789")
)


def load_mapping(path: Path) -> dict[Any, Any]:
    """Return the mapping in a YAML or JSON file. Raises `ValueError` if it holds anything else."""
    text = small_text(path)
    if len(text) > MAX_YAML_LENGTH:
        raise ValueError(f"{path} is longer than the limit of {MAX_YAML_LENGTH:,} characters")
    try:
        document = (json.loads(text) if path.suffix == ".json" else yaml.load(text, _Loader)) or {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid {'JSON' if path.suffix == '.json' else 'YAML'}: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path} holds no mapping")
    return document


def settings_files(folder: Path) -> list[Path]:
    """Return the files with params in a folder, and that of the Hydra job which it belongs to."""
    hydras = (place / HYDRA_FILE for place in [folder, *folder.parents][: 1 + LEVELS_BELOW_HYDRA])
    paths = [*islice(filter(os.path.isfile, hydras), 1), *(folder / (stem + end) for stem in STEMS for end in SUFFIXES)]
    return [path for path in paths if os.path.isfile(path) and not path.is_symlink()]


def params_beside(folder: Path, run: SourceRun) -> Params:
    """Return the params of all such files."""
    values: dict[Any, Any] = {}
    for path in settings_files(folder):
        try:
            values |= load_mapping(path)
        except (ValueError, OSError):
            run.left_out[f"unreadable {path.name} files"] += 1
    return Params(0, values)
