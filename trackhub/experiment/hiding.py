"""Keeping the secrets of a tree of options out of files."""

import re
from collections.abc import Callable
from typing import Any

from trackhub.experiment.files import leaves
from trackhub.support.secrets import MASK, SHORTEST_KNOWN_SECRET, Masker

_REFERENCE = re.compile(r"\$\{(oc\.env:\w+|[\w.]+)(?:,[^${}]*)?\}")


class Hider:
    """Masks like `Masker`, and also where `${...}` has copied one of the tree's secrets under a harmless name."""

    def __init__(self, tree: dict[Any, Any]) -> None:
        self._masker = Masker()
        texts = [(key, value) for key, value in leaves(tree) if isinstance(value, str)]
        known = {text for key, text in texts if self._masker.value(text, key) == MASK}
        self._known = sorted((text for text in known if len(text) >= SHORTEST_KNOWN_SECRET), key=len, reverse=True)

    def masked(self, value: Any, name: str = "") -> Any:
        return self._masker.value(_each_text(value, self._without_known), name)

    def savable(self, value: Any, written: Any, name: str = "") -> Any:
        """The resolved `value`; where that holds a secret, the references that it was `written` with, or a mask."""
        if isinstance(value, dict):
            parts = written if isinstance(written, dict) else {}
            return {key: self.savable(item, parts.get(key), f"{name}.{key}") for key, item in value.items()}
        masked = self.masked(value, name)
        if masked != value and written is not None:
            outline = _each_text(written, lambda text: _REFERENCE.sub(MASK, text))
            if outline != written and self.masked(outline, name) == outline and "${" not in str(outline):
                return _each_text(written, lambda text: _REFERENCE.sub(r"${\1}", text))  # A default may be the secret.
        return self.escaped(masked)

    @staticmethod
    def escaped(value: Any) -> Any:
        """Resolved values, written so that resolving them again changes nothing."""
        return _each_text(value, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))

    def _without_known(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, MASK)
        return text


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
