"""Requests to a Visdom server: its address, its login, and what its answers mean."""

import base64
import hashlib
import os
import urllib.request
from collections.abc import Mapping
from http.client import InvalidURL
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit

import msgspec

from trackhub.support.secrets import without_login, without_password

TIMEOUT = 120.0


def settled_address(options: Mapping[str, Any]) -> dict[str, Any]:
    """`server`, `port` and `base_url`, checked and with their defaults. A port in the server's URL comes first."""
    ambient = _as_url(os.environ.get("VISDOM_SERVER_URL") or "localhost")
    server = _as_url(str(options.get("server") or ambient))
    if server == without_password(ambient):  # As a run folder keeps it.
        server = ambient
    try:
        parts = urlsplit(server)
        port = int(parts.port or options.get("port") or os.environ.get("VISDOM_PORT") or 8097)
    except ValueError:
        parts, port = urlsplit("http://host"), 0
    if not 0 < port < 2**16:
        raise ValueError("Visdom's port must be a number from 1 to 65535: see server, port and VISDOM_PORT")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.fragment:
        raise ValueError(f"server must be a host or an http(s) URL, which {without_login(server)!r} is not")
    base_url = str(options.get("base_url") or "").strip("/")
    return {"server": server, "port": port, "base_url": f"/{base_url}" if base_url else None}


def _as_url(server: str) -> str:
    return (server if "://" in server else f"http://{server}").rstrip("/")


class Connection:
    def __init__(self, address: Mapping[str, Any], username: str | None, password: str | None) -> None:
        parts = urlsplit(address["server"])
        host = parts.netloc.rpartition("@")[2].removesuffix(f":{parts.port}")
        self.server, self.port = f"{parts.scheme}://{host}", address["port"]
        self.base_url = parts.path + (address["base_url"] or "")
        self.username = username or os.environ.get("VISDOM_USERNAME")
        self.password = password or os.environ.get("VISDOM_PASSWORD")
        self._opener = urllib.request.build_opener(urllib.request.HTTPCookieProcessor())
        self._headers = {"Content-Type": "application/json"}
        if parts.username:  # For a proxy in front of the server.
            login = unquote(f"{parts.username}:{parts.password or ''}")
            self._headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"

    def post(self, path: str, **body: Any) -> bytes:
        """Logs in when the server asks for it, so a cookie that has expired is renewed."""
        try:
            return self._post(f"/{path}", body)
        except PermissionError as error:
            if not (self.username and self.password):
                hint = "a login takes username= and password=, or VISDOM_USERNAME and VISDOM_PASSWORD"
                raise PermissionError(f"{error}; {hint}") from None
        self._post("", {"username": self.username, "password": hashlib.sha256(self.password.encode()).hexdigest()})
        return self._post(f"/{path}", body)

    def ask(self, path: str, **body: Any) -> Any:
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
            raise ValueError(f"Visdom's address is wrong: {error}") from None
        except HTTPError as error:
            with error:
                code, reply = error.code, error.read(200).decode(errors="replace")
        problem = f"Visdom answered {path or 'the login'} with HTTP {code} {reply}".strip()
        if code in (401, 403) or (code == 400 and not (reply and path)):  # Visdom 0.2 refuses with a bare 400.
            raise PermissionError(problem)
        if code in (404, 405):
            raise FileNotFoundError(problem)
        raise ValueError(problem) if code in (400, 413) else OSError(problem)
