"""Tracking URIs: which one is meant, and where a local one leads."""

import os
import re
import sys
from pathlib import Path
from urllib.parse import unquote

from trackhub.backends.options import settled_path
from trackhub.support.secrets import without_password

URI_VARIABLE = "MLFLOW_TRACKING_URI"
SQLITE = "sqlite:///"
DEFAULT_URI = f"{SQLITE}mlflow.db"
_SERVICE_NAMES = ("databricks", "databricks-uc", "uc")
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+._-]+:")  # A single letter is a Windows drive.


def location_uri(given: object) -> str:
    """Return the URI that names the target: the one given, or else MLflow's own setting, or else the default.

    The path of a file store stays as it was typed, since the names of stored cursors are made from that.
    """
    ambient = _ambient_uri()
    chosen = given or ambient or DEFAULT_URI
    if not isinstance(chosen, str | os.PathLike):
        raise TypeError(f"tracking_uri must be a URI or a path, not {type(chosen).__name__}")
    uri = os.fsdecode(chosen)
    if uri == without_password(ambient):  # As a run folder keeps it.
        uri = ambient
    return absolute_uri(uri) if uri.startswith(SQLITE) else uri.rstrip("/")


def absolute_uri(uri: str) -> str:
    """Return a URI that means the same from any working directory."""
    if uri.startswith(SQLITE):
        return SQLITE + settled_path(uri.removeprefix(SQLITE), "the file of tracking_uri")
    if uri.startswith("file:") and not uri.startswith("file:/"):
        return Path(settled_path(unquote(uri.removeprefix("file:")), "tracking_uri")).as_uri()
    if _is_plain_path(uri):
        return settled_path(uri, "tracking_uri")
    return uri.rstrip("/")


def noted_store(typed: str, noted: str | None) -> str:
    """Return the absolute URI of a location. A relative file store stays where the first delivery has `noted` it."""
    uri = absolute_uri(typed)
    # The note is from the run folder, so it may not name a server.
    return noted if uri != typed and noted and local_store(noted) and absolute_uri(noted) == noted else uri


def local_store(uri: str) -> Path | None:
    """Return the file or folder that an absolute URI names, or None for a server."""
    if uri.startswith(SQLITE) or _is_plain_path(uri):
        return Path(uri.removeprefix(SQLITE))
    if uri.startswith("file:"):
        return Path(unquote(uri.removeprefix("file:").removeprefix("//")))
    return None


def _is_plain_path(uri: str) -> bool:
    return uri not in _SERVICE_NAMES and not _SCHEME.match(uri)


def _ambient_uri() -> str:
    mlflow = sys.modules.get("mlflow")
    if mlflow and mlflow.is_tracking_uri_set():
        return str(mlflow.get_tracking_uri())
    return os.environ.get(URI_VARIABLE, "")
