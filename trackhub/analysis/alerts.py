"""Telling a command or a webhook of events, without holding up the watching."""

import html
import http.client
import json
import os
import queue
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from urllib.parse import urlsplit

from trackhub.analysis.runs import clipped
from trackhub.analysis.watching import Event
from trackhub.support.notices import BackgroundThread, printable, tell

COMMAND_SECONDS = 60
REQUEST_SECONDS = 10
RETRY_DELAYS = (1, 5, 30, 120)
LONGEST_TEXT = 1500
_PASSING_STATUSES = (408, 429)

Send = Callable[[Event], None]
"""Raises `OSError` if the event did not arrive."""


class Alerts:
    """Hands events to `send` in order, on a thread of its own. `failures` counts those that did not arrive."""

    def __init__(self, send: Send) -> None:
        self.failures = 0
        self._send = send
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._thread = BackgroundThread("alerts", self._send_all)
        self._thread.start()

    def put(self, event: Event) -> None:
        """Queue an event, without waiting for it to be sent."""
        self._events.put(event)

    def close(self) -> None:
        """Wait until every event has been sent or given up."""
        self._events.put(None)
        self._thread.join()

    def _send_all(self) -> None:
        while event := self._events.get():
            try:
                self._send(event)
            except OSError as error:
                self.failures += 1
                tell(f"could not report that {plain(event.message)} ({error})")


def plain(text: str) -> str:
    """Return text on one line of a bounded length, with control characters escaped."""
    return clipped(printable(text), LONGEST_TEXT)


def command_sender(command: str) -> Send:
    """Return what runs a shell command for an event. The event is in variables, and never in the command's text."""

    def send(event: Event) -> None:
        texts = {name: "" if value is None else plain(str(value)) for name, value in event._asdict().items()}
        environment = os.environ | {f"WATCH_{name.upper()}": text for name, text in texts.items()}
        try:
            subprocess.run(
                command, shell=True, env=environment, stdin=subprocess.DEVNULL, timeout=COMMAND_SECONDS, check=True
            )
        except subprocess.CalledProcessError as error:  # Its own message has the command, which may hold a secret.
            raise OSError(f"the command ended with code {error.returncode}") from None
        except subprocess.TimeoutExpired:
            raise OSError(f"the command took over {COMMAND_SECONDS} s") from None

    return send


def webhook_sender(url: str) -> Send:
    """Return what posts an event as JSON, and tries again after a passing failure. No message shows the address."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or not url.isascii():
        raise ValueError("--webhook takes an http:// or https:// address, in ASCII and with no login before the host")
    opener = urllib.request.build_opener(_NoRedirects)

    def send(event: Event) -> None:
        fields = {name: plain(value) if isinstance(value, str) else value for name, value in event._asdict().items()}
        # Chat services show `text`, and would take `<!channel>` in it for a command.
        body = json.dumps(fields | {"text": html.escape(plain(event.message), quote=False)}).encode()
        request = urllib.request.Request(url, body, {"Content-Type": "application/json", "User-Agent": "trackhub"})
        for delay in (0, *RETRY_DELAYS):
            time.sleep(delay)
            try:
                opener.open(request, timeout=REQUEST_SECONDS).close()
                return
            except urllib.error.HTTPError as error:
                error.close()
                problem = f"the webhook answered {error.code}"
                if error.code < 500 and error.code not in _PASSING_STATUSES:
                    break
            except (OSError, ValueError, http.client.HTTPException) as error:
                problem = f"the webhook cannot be reached: {getattr(error, 'reason', type(error).__name__)}"
        raise OSError(problem)

    return send


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Following one would drop the body, and look like success."""

    def redirect_request(self, *arguments: object, **options: object) -> None:
        return None
