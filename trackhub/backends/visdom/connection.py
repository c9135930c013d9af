"""Requests to a Visdom server: its address, its login, and what its answers mean."""

import base64
import hashlib
import os
import urllib.request
from collections.abc import Mapping
from http import HTTPStatus
from http.client import InvalidURL
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit

import msgspec

from trackhub.backends.errors import RefusedError, RejectedError
from trackhub.backends.failures import error_for_status
from trackhub.support.secrets import without_login, without_password

TIMEOUT = 120.0
DEFAULT_PORT = 8097
MAX_PORT = 65535
WRONG_PORT = f"Visdom's port must be a number from 1 to {MAX_PORT}: see server, port and VISDOM_PORT"


def settled_address(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `server`, `port` and `base_url`, checked and with their defaults. A port in the URL comes first."""
    ambient = _as_url(os.environ.get("VISDOM_SERVER_URL") or "localhost")
    server = _as_url(str(options.get("server") or ambient))
    if server == without_password(ambient):  # As a run folder keeps it.
        server = ambient
    try:
        parts = urlsplit(server)
        port = float(parts.port or options.get("port") or os.environ.get("VISDOM_PORT") or DEFAULT_PORT)
    except (ValueError, TypeError):
        raise ValueError(WRONG_PORT) from None
    if not (port.is_integer() and 1 <= port <= MAX_PORT):
        raise ValueError(WRONG_PORT)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.fragment:
        raise ValueError(f"server must be a host or an http(s) URL, which {without_login(server)!r} is not")
    base_url = str(options.get("base_url") or "").strip("/")
    return {"server": server, "port": int(port), "base_url": f"/{base_url}" if base_url else None}


def _as_url(server: str) -> str:
    if "://" not in server:
        server = f"http://{server}"
    return server.rstrip("/")


class Connection:
    """The way to one server, with its login cookie. Each request is made once."""

    def __init__(self, address: Mapping[str, Any], username: str | None, password: str | None) -> None:
        parts = urlsplit(address["server"])
        host = parts.netloc.rpartition("@")[2].removesuffix(f":{parts.port}")
        self.server = f"{parts.scheme}://{host}"
        self.port = address["port"]
        self.base_url = parts.path + (address["base_url"] or "")
        self.username = username or os.environ.get("VISDOM_USERNAME")
        self.password = password or os.environ.get("VISDOM_PASSWORD")
        self._opener = urllib.request.build_opener(urllib.request.HTTPCookieProcessor())
        self._headers = {"Content-Type": "application/json"}
        if parts.username:  # For a proxy in front of the server.
            login = unquote(f"{parts.username}:{parts.password or ''}")
            self._headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"

    def post(self, path: str, **body: Any) -> bytes:
        """Post a JSON body and return the reply. Logs in when the server asks, so an expired cookie is renewed."""
        try:
            return self._post(f"/{path}", body)
        except RefusedError as error:
            if not (self.username and self.password):
                hint = "a login takes username= and password=, or VISDOM_USERNAME and VISDOM_PASSWORD"
                raise RefusedError(f"{error}; {hint}") from None
        self._post("", {"username": self.username, "password": hashlib.sha256(self.password.encode()).hexdigest()})
        return self._post(f"/{path}", body)

    def ask(self, path: str, **body: Any) -> Any:
        """Post a JSON body, and return the decoded JSON reply."""
        reply = self.post(path, **body)
        try:
            return msgspec.json.decode(reply)
        except msgspec.DecodeError:
            raise OSError(f"the answer to /{path} is not Visdom's: {reply[:100]!r}") from None

    def _post(self, path: str, body: Mapping[str, Any]) -> bytes:
        # msgspec spells NaN and infinities as null; anything else would break the page's JSON parser.
        request = urllib.request.Request(f"{self.server}:{self.port}{self.base_url}{path}", msgspec.json.encode(body))
        for header in self._headers.items():
            request.add_unredirected_header(*header)
        try:
            with self._opener.open(request, timeout=TIMEOUT) as response:
                return bytes(response.read())
        except InvalidURL as error:
            raise RejectedError(f"Visdom's address is wrong: {error}") from None
        except HTTPError as error:
            with error:
                raise _meaning_of(error, path) from None


def _meaning_of(error: HTTPError, path: str) -> Exception:
    """Return the error to raise for a failed request. The path of the login is empty."""
    reply = error.read(200).decode(errors="replace")
    problem = f"Visdom answered {path or 'the login'} with HTTP {error.code} {reply}".strip()
    if error.code == HTTPStatus.BAD_REQUEST and not (reply and path):  # Visdom 0.2 refuses with a bare 400.
        return RefusedError(problem)
    if error.code == HTTPStatus.METHOD_NOT_ALLOWED:  # Its answer to a POST outside its base URL.
        return FileNotFoundError(problem)
    return error_for_status(error.code, problem, dict(error.headers))
