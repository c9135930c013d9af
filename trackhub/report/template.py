"""The page's HTML, which is the same for a file and for the server."""

import base64
import hashlib
import html
import zlib
from functools import cache
from importlib.resources import files
from string import Template

SCRIPTS = (
    "elements",
    "view",
    "source",
    "runs",
    "where",
    "cards",
    "plots",
    "lines",
    "curves",
    "sweep",
    "patterns",
    "saving",
    "media",
    "tables",
    "page",
)


def fill_template(title: str, content: bytes, curves: str = "", *, is_served: bool = False) -> str:
    """Return the page. Its security policy lets only its own scripts run, and only a served page make requests."""
    return Template(_asset("page.html")).substitute(
        _fixed_parts(),
        title=html.escape(title),
        content=content.decode(),
        curves=curves,
        connect="'self'" if is_served else "'none'",
        media="data: 'self'" if is_served else "data:",
    )


@cache
def _fixed_parts() -> dict[str, str]:
    script = "\n".join(_asset(f"{name}.js") for name in SCRIPTS)
    plotly = (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8").encode()
    return {
        "style": _asset("page.css"),
        "script": script,
        "plotly": base64.b64encode(zlib.compress(plotly)).decode(),
        "allowed": f"{_policy_hash(script.encode())} {_policy_hash(plotly)}",
    }


def _policy_hash(script: bytes) -> str:
    """Return how a content security policy names a script."""
    digest = base64.b64encode(hashlib.sha256(script).digest()).decode()
    return f"'sha256-{digest}'"


def _asset(name: str) -> str:
    return (files("trackhub.report") / "assets" / name).read_text("utf-8")
