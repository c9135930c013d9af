"""Names for trackers that forbid some."""

import hashlib
import re


def safe_name(key: str, forbidden: str, max_length: int = 250) -> str:
    """The key itself if the tracker allows it; otherwise a readable name that ends in a digest of the key.

    `forbidden` is a regular expression, whose matches become `_`. Since the result depends on the key alone, it is the
    same after a resume, and the digest keeps `AP@50` apart from `AP#50` and `AP_50`.
    """
    cleaned, matches = re.subn(forbidden, "_", key)
    if not matches and len(key) <= max_length:
        return key
    return f"{cleaned[: max_length - 9]}_{hashlib.sha256(key.encode()).hexdigest()[:8]}"


def file_name(key: str) -> str:
    """A relative path for a key that is safe on any file system and in a URL, and stays below its folder."""
    return safe_name(key, r"[^A-Za-z0-9_./-]|(?<![^/])[./]|[./](?![^/])", 200)
