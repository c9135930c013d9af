"""A run's description as lines of text. All of it comes from the folder, so nothing is assumed of its form."""

import json
import textwrap
import time
from collections.abc import Iterator, Mapping
from typing import Any

from trackhub.cli.common import artifact_text, delivery_text, status_text
from trackhub.cli.tables import output_width
from trackhub.journal.records import MAX_TIME
from trackhub.provenance.machine import main_packages
from trackhub.support.notices import printable

WIDEST_NAME = 28
LONGEST_VALUE = 2_000
NAMES_SHOWN = 10
# The facts of an attempt that come first, in this order.
LEADING_FACTS = ("script", "command", "directory", "repository", "git", "diff", "untracked", "job", "host")


def run_lines(run: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines for what `show --json` would print, as wide as the terminal."""
    yield from _rows(_overview(run), indent="")
    if len(run["attempts"]) > 1:
        yield from _section("Endings", {f"attempt {each['attempt']}": _ending(each) for each in run["attempts"]})
    previous: dict[str, str] = {}
    for facts in run["provenance"]:
        number = facts["attempt"]
        rows = _attempt_rows(facts, number)
        news = {name: text for name, text in rows.items() if name == "started" or text != previous.get(name)}
        news |= {name: "(none)" for name in previous if name not in rows}
        yield from _section(f"Attempt {number}, where it differs" if previous else f"Attempt {number}", news)
        previous = rows
    yield from _section("Params", {key: _text(value) for key, value in run["params"].items()})
    yield from _section("Curves", {key: _curve_text(curve) for key, curve in run["metrics"].items()})
    yield from _section("Summary", {key: _text(value) for key, value in run["summary"].items()})
    yield from _paragraphs("Delivery", list(map(delivery_text, run["trackers"])))
    yield from _paragraphs("Traceback", run["error"]["traceback"].rstrip("\n").split("\n") if run["error"] else [])
    pruned = [artifact_text(note["key"], note["step"], note["size"]) for note in run["pruned"]]
    yield from _paragraphs("Pruned artifacts", pruned)


def _curve_text(curve: Mapping[str, Any]) -> str:
    points = {name: curve[name] for name in ("last", "best") if curve[name]}
    return ", ".join(f"{name} {float(at['value']):.6g} at step {at['step']:,}" for name, at in points.items())


def _overview(run: Mapping[str, Any]) -> dict[str, str]:
    error, parent = run["error"], run["parent"]
    rows = {
        "name": run["name"],
        "folder": run["path"],
        "project": run["project"],
        "group": run["group"],
        "tags": ", ".join(run["tags"]),
        "notes": run["notes"],
        "parent": parent and f"{parent['name']} ({parent['id'][:8]}), after step {parent['step']:,}",
        "goal": run["goal"] and "{key}:{mode}, from {source}".format(**run["goal"]),
        "status": status_text(run["status"], run["status_is_guess"], run["diverged"]),
        "step": None if run["step"] is None else f"{run['step']:,}",
        "error": error and f"{error['type']}: {error['message']}",
        "cause": run["status"] == "killed" and not (error or run["status_is_guess"]) and _cause(run["attempts"]),
        "started": _date(next(iter(run["start_times"]), None)),
        "ended": _date(run["end_time"]),
        "attempts": str(len(run["start_times"])),
        "logged": f"{run['points']:,} point(s) in {run['curves']:,} curve(s)",
        "lost": run["lost_points"] and f"{run['lost_points']:,} point(s)",
        "damaged": run["damaged_lines"] and f"{run['damaged_lines']:,} line(s)",
    }
    return {name: text for name, text in rows.items() if text}


def _cause(attempts: list[Mapping[str, Any]]) -> str:
    """Return what is known of why a run was killed, if it has recorded no error."""
    trained = [attempt for attempt in attempts if attempt["trains"]]
    if trained and trained[-1]["was_closed"]:
        return "it was told to stop, as by SIGTERM"
    return "its process vanished: SIGKILL (as when memory runs out), a crash, or a lost machine; `exec` tells which"


def _ending(attempt: Mapping[str, Any]) -> str:
    text = status_text(attempt["status"], attempt["status_is_guess"])
    if ended := _date(attempt["end_time"]):
        text += f" at {ended}"
    if not attempt["trains"]:
        text += ", without training"
    error = attempt["error"]
    return _text(f"{text}; {error['type']}: {error['message']}") if error else text


def _attempt_rows(facts: Mapping[str, Any], number: int) -> dict[str, str]:
    rows = {"started": _date(facts.get("started"))}
    for name in dict.fromkeys([*LEADING_FACTS, *facts]):
        value = facts.get(name)
        if name in ("started", "attempt") or value in (None, "", []):
            continue
        if name == "diff":
            rows[name] = f"{len(str(value).splitlines()):,} lines: see --diff {number}"
        elif isinstance(value, dict):
            rows |= {f"{name} {key}": _text(item) for key, item in value.items() if item is not None}
        elif isinstance(value, list):
            rows[name] = _listing(name, [_text(item) for item in value])
        else:
            rows[name] = _text(value)
    return rows


def _listing(name: str, items: list[str]) -> str:
    if len(items) <= NAMES_SHOWN:
        return "; ".join(items)
    shown = items[:NAMES_SHOWN]
    if name == "packages":
        shown = main_packages(items)
    return "; ".join([*shown, f"{len(items) - len(shown):,} more: see --json"])


def _date(seconds: object) -> str:
    if not isinstance(seconds, int | float) or not 0 <= seconds <= MAX_TIME:
        return ""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _text(value: object) -> str:
    text = value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}... (see --json)"


def _section(title: str, rows: Mapping[str, str]) -> Iterator[str]:
    if rows:
        yield from ("", title)
        yield from _rows(rows, indent="  ")


def _paragraphs(title: str, texts: list[str]) -> Iterator[str]:
    if texts:
        yield from ("", title)
    for text in texts:
        yield from _wrapped(text, "  ", "      ")


def _rows(rows: Mapping[str, str], indent: str) -> Iterator[str]:
    """Yield names and their texts in two columns. A name that is too long gets a line of its own."""
    names = {name: printable(name) for name in rows}
    column = max((len(name) for name in names.values() if len(name) <= WIDEST_NAME), default=0) + 2
    margin = indent + " " * column
    for name, text in rows.items():
        head = indent + names[name].ljust(column)
        if len(names[name]) > WIDEST_NAME:
            yield from _wrapped(name, indent, indent)
            head = margin
        for line in text.split("\n"):
            yield from _wrapped(line, head, margin)
            head = margin


def _wrapped(line: str, head: str, margin: str) -> list[str]:
    text = printable(line.expandtabs())
    lines = textwrap.wrap(text, output_width(), initial_indent=head, subsequent_indent=margin, break_on_hyphens=False)
    return lines or [head.rstrip()]
