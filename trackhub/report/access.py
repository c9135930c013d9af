"""Who may read a served page: whoever has this start's token, or a page that an earlier start has served.

Another user can take the port while the server is down, and then gets the token from a page that is still open. So no
token serves twice. Each is made of a public salt and a key, which a page holds in its memory and never sends.
"""

import hashlib
import hmac
import secrets
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import platformdirs

from trackhub.support.files import atomic_write, make_private

LOOPBACK = "127.0.0.1"
_KEY_BYTES = 32


class Access(NamedTuple):
    """A key that outlasts the server, and the salt of one start."""

    key: bytes
    salt: str

    @classmethod
    def at(cls, port: int, roots: Sequence[Path]) -> Self:
        """Return a new start's access. A key is for one host and port, so no two servers have it at the same time."""
        name = hashlib.sha256(ascii([socket.gethostname(), port, *map(str, roots)]).encode()).hexdigest()
        return cls(_stored_key(platformdirs.user_state_path("trackhub") / "serve" / name), secrets.token_hex(16))

    @property
    def token(self) -> str:
        """What each request must have. `tokenFor` in source.js makes the same."""
        return hmac.new(self.key, self.salt.encode(), "sha256").hexdigest()[:32]


def _stored_key(path: Path) -> bytes:
    """Where none can be stored, each start has a key of its own."""
    with suppress(OSError):
        if len(stored := path.read_bytes()) == _KEY_BYTES:
            return stored
    key = secrets.token_bytes(_KEY_BYTES)
    with suppress(OSError):
        path.parent.parent.mkdir(parents=True, exist_ok=True)
        make_private(path.parent)
        if not path.parent.stat().st_mode & 0o077:
            with atomic_write(path, durable=False) as file:
                file.write(key)
    return key
