"""Params as W&B's config. Ours have dotted keys, and a script reads `wandb.config` in the shape that it gave."""

from collections.abc import Collection, Mapping
from typing import Any


def nested(params: Mapping[str, Any], top_names: Collection[str]) -> dict[str, Any]:
    """Return params with a section for each dotted part, except for those that are among the config's `top_names`."""
    config: dict[str, Any] = {}
    for key, value in params.items():
        parts = [key] if key in top_names else key.split(".")
        section = config
        while len(parts) > 1 and isinstance(section.setdefault(parts[0], {}), dict):
            section = section[parts.pop(0)]
        section[".".join(parts)] = value
    return config


def path_in(config: Mapping[str, Any], key: str) -> tuple[str, ...]:
    """Return the sections and the name of a param. A dotted key goes into its section, if the config has that."""
    head, dot, rest = key.partition(".")
    if dot and key not in config and isinstance(config.get(head), dict):
        return head, *path_in(config[head], rest)
    return (key,)


def changes_for(config: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config's entries that params change."""
    changed = dict(config)
    for key, value in params.items():
        *heads, name = path_in(changed, key)
        section = changed
        for head in heads:
            section[head] = dict(section[head])  # The config's own must stay as it is.
            section = section[head]
        section[name] = value
    # As text, True differs from 1.
    return {key: value for key, value in changed.items() if key not in config or repr(value) != repr(config[key])}
