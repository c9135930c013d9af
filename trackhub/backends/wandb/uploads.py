"""What has become of the uploads of W&B's own process. The SDK tells its caller of few failures."""

import math
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from trackhub.backends.errors import MediaLostError, RefusedError

_REASON = rb'((?:(?! url=| path=)[^\n"]){0,200})'
_GAVE_UP = re.compile(rb"filestream: fatal error: (?:filestream: )?" + _REASON)
_LOST_CONFIG = re.compile(rb'runupserter: failed to upload changes(?:","error":")?' + _REASON)
# An artifact's files are left out, since its failure is raised where it is logged.
_LOST_MEDIA = re.compile(
    rb"runfiles: CreateRunFiles " + _REASON + rb"|file transfer: upload: failed[^\n]*files/media/[^\n\"]*"
)
_REQUEST = re.compile(rb"filestream: (sending request|request sent)")


class UploadLog:
    """The SDK's log of an online run, which alone shows what the service has turned down."""

    def __init__(self, sdk_run: Any) -> None:
        self._path = Path(sdk_run.settings.log_internal)
        self._offset = 0
        self._failures: dict[re.Pattern[bytes], str] = {}
        self._read_at = time.monotonic()
        self._asked_at: float | None = None
        self._answered_at = -math.inf

    def last_contact(self) -> float:
        """Return a time after which a request with rows has begun and been answered."""
        self._read()
        return self._read_at if self._asked_at is None else self._answered_at  # Early SDKs log no request.

    @property
    def has_losses(self) -> bool:
        """Whether anything was turned down, as of the last check."""
        return bool(self._failures)

    def check_rows(self) -> None:
        """Raise if the SDK has stopped sending rows, as it does after a 403 or a 413."""
        self._read()
        if _GAVE_UP in self._failures:
            raise RefusedError(f"W&B's SDK has stopped sending this run: {self._failures[_GAVE_UP]}")

    def check_rest(self) -> None:
        """Raise if params, labels or media were turned down."""
        if _LOST_CONFIG in self._failures:
            raise RefusedError(f"W&B has turned down params or labels: {self._failures[_LOST_CONFIG]}")
        if _LOST_MEDIA in self._failures:
            raise MediaLostError(f"W&B has turned down media: {self._failures[_LOST_MEDIA]}")

    def _read(self) -> None:
        earlier, self._read_at = self._read_at, time.monotonic()
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            news = file.read()
            self._offset += news.rfind(b"\n") + 1
            for event in _REQUEST.findall(news):
                if event == b"sending request":
                    self._asked_at = earlier
                elif self._asked_at is not None:
                    self._answered_at = self._asked_at
            for pattern in {_GAVE_UP, _LOST_CONFIG, _LOST_MEDIA} - self._failures.keys():
                if found := pattern.search(news):
                    self._failures[pattern] = (found[1] or found[0]).decode(errors="replace")
