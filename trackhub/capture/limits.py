"""Limits, far above real use, that keep one bad call from filling the memory or the disk."""

from collections.abc import Container

MAX_KEY_LENGTH = 1_000
MAX_NESTING = 32
MAX_VALUES_PER_CALL = 100_000
MAX_VALUES_PER_PARAM = 100_000
MAX_PARAMS_BYTES = 20_000_000  # A call's params are one line of the journal.
MAX_VECTOR_LENGTH = 1_000
MAX_TEXT_LENGTH = 10_000_000
MAX_IMAGE_PIXELS = 64_000_000
MAX_TABLE_CELLS = 1_000_000
MAX_AUDIO_SAMPLES = 100_000_000
MAX_VIDEO_PIXELS = 500_000_000
MAX_ARTIFACT_BYTES = 100 * 10**9
SHOWN_KEY_LENGTH = 100


def check_key(key: str) -> str:
    """Return the key as it can be stored, or raise an error that says what is wrong with it."""
    if not isinstance(key, str):
        raise TypeError(f"a key must be a string, not {type(key).__name__}")
    if not 0 < len(key) <= MAX_KEY_LENGTH:
        raise ValueError(f"a key must have 1 to {MAX_KEY_LENGTH:,} characters, and this one has {len(key):,}")
    return storable_text(key)


def free_key(key: str, taken: Container[str], separator: str) -> str:
    """Return the key, or if that is taken, the key with the first number from 2 on that makes it free."""
    free, number = key, 1
    while free in taken:
        number += 1
        free = f"{key}{separator}{number}"
    return free


def storable_text(text: str) -> str:
    """Return the text with lone surrogates escaped: undecodable file names leave them, and UTF-8 cannot hold them."""
    return text.encode(errors="backslashreplace").decode()


def shortened(key: object) -> str:
    """Return a key in quotes for a message, cut short if it is long."""
    return repr(key) if len(str(key)) <= SHOWN_KEY_LENGTH else f"{str(key)[:SHOWN_KEY_LENGTH]!r}..."
