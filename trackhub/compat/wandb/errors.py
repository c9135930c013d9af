"""How the drop-in says what it cannot do."""


class Error(Exception):
    """A call that W&B would refuse too."""


UsageError = CommError = Error
"""The other names that scripts catch it by. No outage reaches a script."""


def unsupported(what: str) -> str:
    """Return the message for a part of W&B that has no kind of record."""
    return f"{what} is not supported by trackhub's drop-in; it works only where runs go to the backend 'wandb'"
