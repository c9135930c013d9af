"""Names for trackers that forbid some."""

import hashlib
import re
from collections.abc import Iterable

DIGEST_LENGTH = 8
MAX_FILE_NAME_LENGTH = 200
MAX_TAG_LENGTH = 64
# An unusual character, or a dot or slash at either end of a part of the path.
_UNSAFE_IN_PATH = r"[^A-Za-z0-9_./-]|(?<![^/])[./]|[./](?![^/])"


def safe_name(key: str, forbidden: str, max_length: int = 250) -> str:
    """Return the key itself if the tracker allows it; otherwise a readable name that ends in a digest of the key.

    `forbidden` is a regular expression, whose matches become `_`. Since the result depends on the key alone, it is the
    same after a resume, and the digest keeps `AP@50` apart from `AP#50` and `AP_50`.
    """
    cleaned, replacements = re.subn(forbidden, "_", key)
    if not replacements and len(key) <= max_length:
        return key
    suffix = "_" + hashlib.sha256(key.encode()).hexdigest()[:DIGEST_LENGTH]
    return cleaned[: max_length - len(suffix)] + suffix


def tag_names(tags: Iterable[str]) -> list[str]:
    """Return tags for a tracker that takes only short ones, without control characters."""
    return [safe_name(tag, r"[\x00-\x1f]", MAX_TAG_LENGTH) for tag in tags]


def file_name(key: str) -> str:
    """Return a relative path for a key that is safe on any file system and in a URL, and stays below its folder."""
    return safe_name(key, _UNSAFE_IN_PATH, MAX_FILE_NAME_LENGTH)
