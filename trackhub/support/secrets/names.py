"""Judging a name: how likely it is to hold a secret."""

import fnmatch
import os
import re
from collections.abc import Mapping
from enum import Enum, auto
from functools import lru_cache

SECRETS_VARIABLE = "TRACKHUB_SECRETS"
NOT_SECRETS_VARIABLE = "TRACKHUB_NOT_SECRETS"


class Risk(Enum):
    """Which values under a name are secret."""

    NONE = auto()
    IF_RANDOM = auto()
    """Those that look random, as under `vendor_key`."""
    UNLESS_VOCABULARY = auto()
    """All but those that could be in a tokenizer's vocabulary, as under `vendor_token`."""
    ALWAYS = auto()


# These patterns are matched against a name's words, in lower case and with a space between them.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|secret|credentials?|apikey|(auth|access|api|hf)token)s?$"
    r"|\b(auth|authorization|cookie|dsn|(github|gitlab) pat|amz signature"
    r"|webhook( url)?|connection string|secret (id|value))$"
    r"|(^|\b(hub|wandb|github|gitlab|slack|bot|bearer|refresh|session|secret|private) )token$"
    r"|\b(password|(api|access|secret|private|auth|license|account|signing|encryption|ssh|wandb) keys?"
    r"|(api|access|auth|hf) tokens?)\b(?!.* (file|path|dir|name|env|var|length|header|type|field)$)"
    r"|\b(db|user|admin|login|mysql|auth) (pwd|pass)$"
)
_VOCABULARY_NAME = re.compile(
    r"\b(pad|padding|[bes]os|eo[td]|unk|mask|cls|class|sep|start|end|stop|special|image|video|audio|blank|per|next"
    r"|first|last|placeholder|initializer|delimiter|instance|trigger|prompt|think|prefix|suffix) token$"
)
_LOOKUP_KEY_NAME = re.compile(r"\b(cache|hash|sort|primary|partition|object|public) key$")
_SECRET_SECTION = re.compile(r"(?i)(^|[._])(secrets?|credentials?|passwords?|cookies?|api_?keys)\.")


def is_secret_name(name: str) -> bool:
    """Return whether a name is likely to hold a secret, as `api_key` and `hfToken` do and `eos_token` does not."""
    return Names(os.environ).is_secret(name)


class Names:
    """Judges names, by what the user has declared in an environment and otherwise by their words."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._secret = _declared(environment.get(SECRETS_VARIABLE, ""))
        self._ordinary = _declared(environment.get(NOT_SECRETS_VARIABLE, ""))
        self.declares_digits = any(map(str.isdigit, environment.get(SECRETS_VARIABLE, "")))
        """Whether a digit can make a name a secret's."""

    def is_secret(self, name: str) -> bool:
        return self.risk_of(name) in (Risk.ALWAYS, Risk.UNLESS_VOCABULARY)

    def is_declared_secret(self, name: str) -> bool:
        return self._secret is not None and bool(self._secret.match(f".{_normalized(name)}."))

    def is_declared_ordinary(self, name: str) -> bool:
        return self._ordinary is not None and bool(self._ordinary.match(f".{_normalized(name)}."))

    def is_password(self, name: str) -> bool:
        """Return whether even a number or a phrase is a secret under this name."""
        is_named_so = name.lower().endswith(("password", "passwd", "passphrase"))
        return (is_named_so or self.is_declared_secret(name)) and not self.is_declared_ordinary(name)

    def risk_of(self, name: str) -> Risk:
        # The two variables hold names, which are no secrets themselves.
        if name in (SECRETS_VARIABLE, NOT_SECRETS_VARIABLE) or self.is_declared_ordinary(name):
            return Risk.NONE
        if self.is_declared_secret(name):
            return Risk.ALWAYS
        return _risk_by_words(name[-200:])


def _declared(listing: str) -> re.Pattern[str] | None:
    """Return a pattern for the dotted paths that have one of the listed names in them, with a dot at each end."""
    names = listing.replace(",", " ").split()
    if not names:
        return None
    return re.compile("|".join(fnmatch.translate(f"*.{_normalized(name)}.*") for name in names))


def _normalized(name: str) -> str:
    return name.lower().lstrip("-").replace("-", "_")


def _words_of(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


@lru_cache(maxsize=4096)
def _risk_by_words(name: str) -> Risk:
    section, _, own_name = name.rstrip(".").rpartition(".")
    words = _words_of(name)
    is_odbc_password = own_name in ("pwd", "Pwd")  # In capitals it is the shell's working directory.
    if _VOCABULARY_NAME.search(words):
        return Risk.NONE
    if is_odbc_password or _SECRET_NAME.search(words) or _SECRET_SECTION.search(name):
        return Risk.ALWAYS
    if words.endswith(" token"):
        return Risk.UNLESS_VOCABULARY
    if section and _risk_by_words(section) is not Risk.NONE:
        return _risk_by_words(section) if own_name == "value" else Risk.IF_RANDOM
    if words in ("bearer", "pass") or (words.endswith("key") and not _LOOKUP_KEY_NAME.search(words)):
        return Risk.IF_RANDOM
    return Risk.NONE
