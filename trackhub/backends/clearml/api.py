"""Requests to ClearML's API and file servers, one attempt each. The SDK's `Task` would block through an outage."""

import logging
import mimetypes
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

import msgspec

from trackhub.backends.errors import RefusedError, RejectedError, UnavailableError
from trackhub.backends.failures import REJECTED_STATUSES, causes, error_for_status, transport_errors

UPLOAD_TIMEOUT = (30.0, 300.0)  # To connect, and to read.
WRONG_ADDRESS_STATUSES = (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED)


class Api:
    """A session of our own, which logs in at its first request."""

    def __init__(self) -> None:
        self._session: Any = None

    def call(self, endpoint: str, **body: Any) -> Any:
        """Post a JSON body to an endpoint such as `tasks.create`, and return the reply's data."""
        return self.post(endpoint, msgspec.json.encode(body), "application/json")

    def post(self, endpoint: str, body: bytes, content_type: str) -> Any:
        """Post an encoded body to an endpoint, and return the reply's data."""
        service, action = endpoint.split(".")
        with self._request_errors():
            if self._session is None:
                self._session = _new_session()
            headers = {"Content-Type": content_type}
            response = self._session.send_request(service, action, method="post", data=body, headers=headers)
        if response.status_code != HTTPStatus.OK:
            problem = f"ClearML answered {endpoint} with HTTP {response.status_code}: {_complaint(response)}"
            raise error_for_reply(response.status_code, problem, response.headers)
        try:
            return response.json()["data"]
        except (ValueError, KeyError, TypeError):
            raise OSError(f"the answer to {endpoint} is not ClearML's: {response.text[:100]!r}") from None

    def upload(self, files_host: str, file: Path, path: str) -> None:
        """Store a file under `path` on ClearML's file server."""
        from clearml.backend_api.utils import get_http_session_with_retry
        from clearml.utilities.requests_toolbelt import MultipartEncoder

        media_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
        with file.open("rb") as content, get_http_session_with_retry() as http, self._request_errors():
            form = MultipartEncoder({path: (path, content, media_type)})
            headers = self._session.add_auth_headers({"Content-Type": form.content_type})
            response = http.post(files_host, data=form, headers=headers, timeout=UPLOAD_TIMEOUT)
        if response.status_code != HTTPStatus.OK:
            problem = f"ClearML's file server answered HTTP {response.status_code}"
            raise error_for_reply(response.status_code, problem, response.headers)

    @contextmanager
    def _request_errors(self) -> Iterator[None]:
        """Translate the failures of a request, and of the login with which any request may begin."""
        from clearml.backend_api.session.session import LoginError, MissingConfigError

        with transport_errors("ClearML"):
            try:
                yield
            except MissingConfigError:
                raise RejectedError(
                    "ClearML is not set up: run clearml-init, or set CLEARML_API_ACCESS_KEY and CLEARML_API_SECRET_KEY"
                ) from None
            except LoginError as error:
                raise self._meaning_of_login(error) from error

    def _meaning_of_login(self, error: Exception) -> Exception:
        """Return the error to raise for a `LoginError`, the SDK's one exception for all that can go wrong there."""
        for cause in causes(error):
            if isinstance(cause, UnavailableError):
                return UnavailableError(str(cause))
        quoted = re.search(r"\(error ([0-9]{3}) ", str(error))
        status = int(quoted[1]) if quoted else 0
        if status in WRONG_ADDRESS_STATUSES and self._session is None:
            return RejectedError(f"this is not the address of ClearML's API server ({error})")
        if status in REJECTED_STATUSES:  # A login holds no record that could be to blame.
            return OSError(str(error))
        return error_for_status(status, str(error))


def error_for_reply(status: int, problem: str, headers: Any = None) -> Exception:
    """Return the error for a failed request. ClearML also answers 400 where the record in hand is not at fault."""
    if "invalid task" in problem.lower():  # It is deleted or published.
        return RefusedError(problem)
    if status in REJECTED_STATUSES and "indexing" in problem.lower():  # The database is failing.
        return OSError(problem)
    return error_for_status(status, problem, headers)


def _complaint(response: Any) -> str:
    try:
        meta = response.json()["meta"]
        return f"{meta['result_msg']} {meta.get('error_data') or ''}"
    except (ValueError, KeyError, TypeError):
        return str(response.text[:200])


def _new_session() -> Any:
    from clearml.backend_api import Session

    # Its list of statuses to retry turns those replies into errors without headers, and `__init__` reads that list.
    # A subclass would not do: the SDK counts its sessions on their own class.
    session = Session.__new__(Session)
    session._get_retry_codes = list  # Returns an empty one.
    session.__init__(http_retries_config={"total": 0}, logger=_RaisingLogger("trackhub.clearml"), verbose=False)
    session.config = _ConfigWithoutWaiting(session.config)
    return session


class _RaisingLogger(logging.Logger):
    """Ends the SDK's endless retries, after a TLS error, a broken reply or a 503, by raising from its warning."""

    def warning(self, msg: object, *args: Any, **kwargs: Any) -> None:
        error = sys.exception()
        if isinstance(error, OSError):
            raise error
        if str(msg).startswith("Service unavailable"):
            raise UnavailableError("ClearML answered with HTTP 503")


class _ConfigWithoutWaiting:
    """The SDK's shared configuration, except that a 503 is returned to us, with its headers."""

    def __init__(self, config: Any) -> None:
        self._config = config

    def get(self, key: str, *args: Any, **kwargs: Any) -> Any:
        if key == "api.http.wait_on_maintenance_forever":
            return False
        return self._config.get(key, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)
