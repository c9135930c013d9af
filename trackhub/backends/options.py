"""Reading the kinds of option that several adapters have."""

import os
from collections.abc import Iterable

from trackhub.support.paths import StrPath, user_path

_TRUE_WORDS = ("1", "true", "t", "yes", "y", "on")


def settled_path(path: StrPath, option: str) -> str:
    """Return a user's path as absolute text without `..`. A cursor's name is made from this, so it must not change."""
    return os.path.normpath(user_path(path, option))


def is_true(value: object) -> bool:
    """Return whether a switch is on. It may be text, from the environment or the command line."""
    return str(value).strip().lower() in _TRUE_WORDS


def tag_list(tags: object, separator: str | None = None) -> list[str]:
    """Return the option `tags` as a list. Text is one tag, or several if the tracker has a `separator` for them."""
    if not tags:
        return []
    if isinstance(tags, str):
        if separator is None:
            return [tags]
        return [tag.strip() for tag in tags.split(separator) if tag.strip()]
    if isinstance(tags, bytes) or not isinstance(tags, Iterable):
        raise TypeError(f"tags must be a list of text, such as ['baseline'], not {type(tags).__name__}")
    return [str(tag) for tag in tags]
