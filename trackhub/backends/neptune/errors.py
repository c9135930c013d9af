"""Sorting the errors of Neptune's client."""

import re
from typing import Any

from trackhub.backends.errors import RefusedError, RejectedError, UnavailableError
from trackhub.backends.failures import UNAVAILABLE_STATUSES, causes, error_for_status

# Errors are told by their classes' names, since a user's run may come from a fork of the client.
REFUSALS = {
    "Unauthorized",
    "Forbidden",
    "InactiveContainerException",
    "WritingToArchivedProjectException",
    "NeptuneLimitExceedException",
    "NeptuneSynchronizationAlreadyStoppedException",
}
REJECTIONS = {
    "MetadataContainerNotFound",
    "ExceptionWithProjectsWorkspacesListing",
    "MetadataInconsistency",
    "NeptuneInvalidApiTokenException",
    "NeptuneWrongInitParametersException",
    "OperationNotSupported",
    "NeptuneIncorrectProjectQualifiedNameException",
}
LONGEST_MESSAGE = 300
_COLOURS_AND_RULES = re.compile(r"\x1b\[[0-9;]*m|-{4,}")


def meaning_of(error: Exception) -> Exception | None:
    """Return the error to raise for one of the client's, or None if it says nothing in particular."""
    names = {kind.__name__ for kind in type(error).__mro__}
    text = " ".join(_COLOURS_AND_RULES.sub(" ", str(error)).split())
    message = f"Neptune: {text[:LONGEST_MESSAGE]}"
    if names & REFUSALS:
        return RefusedError(message)
    if names & REJECTIONS:
        return RejectedError(message)
    if "CannotResolveHostname" in names:
        return UnavailableError(message)
    if "ClientHttpError" in names:
        return error_for_status(int(getattr(error, "status", 0)), message)
    for cause in causes(error):
        response: Any = getattr(cause, "response", None)
        if getattr(response, "status_code", None) in UNAVAILABLE_STATUSES:
            return error_for_status(response.status_code, message, response.headers)
    return None
