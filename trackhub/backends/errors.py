"""What an adapter raises to say what a failure means."""


class RejectedError(ValueError):
    """The tracker will never take this: a value in a write, or a setting in `open`.

    Delivery splits the batch until it finds the value, skips that one, and counts it.
    """


class RefusedError(PermissionError):
    """The tracker refuses access, as for a wrong token. Delivery keeps everything, and tries again much later."""


class MediaLostError(RefusedError):
    """From the `close` of a tracker that confirms late: it has all values, but has turned down some media."""


class UnavailableError(ConnectionError):
    """The tracker is down or busy, whatever was sent. `retry_after` is how many seconds it asked us to wait."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after
