"""Requests to ClearML's API and file servers, one attempt each. The SDK's `Task` would block through an outage."""

import mimetypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

import msgspec

from trackhub.backends.clearml import private
from trackhub.backends.errors import RefusedError, RejectedError, UnavailableError
from trackhub.backends.failures import REJECTED_STATUSES, causes, error_for_status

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
                self._session = private.new_session()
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
        media_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
        with file.open("rb") as content, self._request_errors():
            response = private.post_form(self._session, files_host, {path: (path, content, media_type)})
        if response.status_code != HTTPStatus.OK:
            problem = f"ClearML's file server answered HTTP {response.status_code}"
            raise error_for_reply(response.status_code, problem, response.headers)

    @contextmanager
    def _request_errors(self) -> Iterator[None]:
        """Translate the failures of a request, and of the login with which any request may begin."""
        from clearml.backend_api.session.session import LoginError, MissingConfigError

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
