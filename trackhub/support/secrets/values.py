"""Judging a value: whether it is a secret, under a name of a given risk."""

import re

from trackhub.support.secrets.names import Risk

MASK = "***"
SHORTEST_KNOWN_SECRET = 8  # A shorter one could be an ordinary word elsewhere.
SHORTEST_RANDOM_SECRET = 20

_SPECIAL_TOKEN = re.compile(r"<.{1,40}>|\[[A-Za-z_]{1,20}[0-9]{0,4}\]")
PLAIN_WORD = re.compile(r"_*([A-Z]?[a-z]{1,15}|[A-Z]{1,15})_*")
_KEY_CHARACTERS = re.compile(r"[A-Za-z0-9_+/.-]++=*")
_HEX_OR_UUID = re.compile(r"(?i)[0-9a-f]{20}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_UNBROKEN_RUN = re.compile(r"[A-Za-z0-9]{12,}")
_MIXED_WORD = re.compile(r"(?=.*[A-Za-z])(?=.*(?:[0-9]|[A-Za-z][!@#$%^&][A-Za-z]))\S{6,}")
_CONSTANTS = ("", "none", "null", "true", "false", "???")


def is_secret_value(name: str, value: str, risk: Risk) -> bool:
    """Return whether a whole value is a secret, under a name of the given risk."""
    if risk is Risk.NONE or value.lower() in _CONSTANTS:
        return False
    if looks_random(value):
        return True
    if risk is Risk.IF_RANDOM or (name.lower().endswith("token") and _SPECIAL_TOKEN.fullmatch(value)):
        return False
    return risk is Risk.ALWAYS or not _could_be_vocabulary(value)


def _could_be_vocabulary(value: str) -> bool:
    is_text = " " in value or "\n" in value or not value.isascii()
    return is_text or len(value) < SHORTEST_KNOWN_SECRET or bool(PLAIN_WORD.fullmatch(value))


def looks_like_password(value: str) -> bool:
    """Return whether a value looks generated, or mixes letters with digits or signs as no ordinary word does."""
    return looks_random(value) or (value.isascii() and bool(_MIXED_WORD.fullmatch(value)))


def looks_random(value: str) -> bool:
    """Return whether a value looks generated, and not like words such as `robot0_eye_in_hand_image`."""
    if len(value) < SHORTEST_RANDOM_SECRET or not _KEY_CHARACTERS.fullmatch(value):
        return False
    if _HEX_OR_UUID.search(value):
        return True
    changes_case_often = len(re.findall(r"[a-z][A-Z]", value)) >= 3
    if changes_case_often and sum(map(str.isupper, value)) > len(value) / 3:
        return True
    for run in _UNBROKEN_RUN.findall(value):
        has_scattered_digits = len(re.findall(r"[0-9]+", run)) >= 3
        # Half of random letters are capitals, and far fewer of those in CamelCase.
        has_many_capitals = not run.isupper() and sum(map(str.isupper, run)) > len(run) / 4
        if has_scattered_digits or has_many_capitals:
            return True
    return False
