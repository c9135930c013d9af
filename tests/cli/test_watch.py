"""`trackhub watch`."""

import argparse
import json
import math
import os
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests.report.made import Writer, make_run
from trackhub.analysis import alerts
from trackhub.analysis.watching import DEFAULT_EVENTS, Triggers, Watch
from trackhub.cli import watch as command
from trackhub.journal.folder import StoredTarget
from trackhub.journal.records import End, Failure, Scalars

TRICKY = "$(touch made) `touch made`; \x1b[2J\x00 <!channel>"


def watch(*words):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args(words))


@pytest.fixture
def webhook(monkeypatch):
    """Has the bodies that were posted, and gives the `answers` before it says 200."""
    monkeypatch.setattr(alerts, "RETRY_DELAYS", (0, 0))
    monkeypatch.setattr(alerts, "REQUEST_SECONDS", 200)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.answers.pop(0) if server.answers else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.answers, server.url = [], [], f"http://127.0.0.1:{server.server_port}/secret-path"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_each_event_is_reported_once_and_old_runs_not_at_all(monkeypatch):
    make_run("runs/old", {"loss": [math.nan]}, status="failed")
    watching = Watch(["runs"], Triggers.parse([DEFAULT_EVENTS]))

    def events():
        first, again = watching.look(), watching.look()
        assert again == []
        return [(event.event, event.step) for event in first]

    assert events() == []
    writer, now = Writer("runs/new"), time.time()
    writer.append([Scalars(now, 1, {"loss": 1, "grad_norm": math.inf})])
    assert events() == []
    writer.append([Scalars(now, 2, {"grad_norm": math.nan}), Scalars(now, 3, {"grad_norm": math.nan})])
    assert events() == [("nan", 2)]
    writer.append([Scalars(now, step, {"loss": loss}) for step, loss in [(4, math.inf), (5, math.nan), (6, 1)]])
    assert events() == [("nan", 4)]
    for step in 7, 8:
        writer.append([Scalars(now - 7000, step, {"loss": 1})])
        assert events() == []
        later = time.monotonic() + 700 * step
        monkeypatch.setattr(
            "trackhub.analysis.watching.time", Mock(monotonic=lambda later=later: later, time=time.time)
        )
        assert events() == [("stalled", step)]
    writer.close()
    assert events() == [("killed", 8)]
    make_run("runs/new", {"loss": [1]}, first=9)
    assert events() == [("finished", 9)]
    assert not watching.is_over


def test_the_table_has_pace_values_silence_and_backlog(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    writer, now = Writer("runs/live", None, [StoredTarget("unknown", {})]), time.time()
    writer.append([Scalars(now - 7330 + step / 4, step, {"lr": 1, "loss": 0.25, "acc": 0.5}) for step in range(101)])
    os.utime("runs/live/journal/0001.jsonl", (now, now - 7305))
    make_run("runs/ended", {"loss": [math.nan]})
    Path(make_run("runs/torn"), "run.json").write_text("")
    assert watch("runs/live", "--once", "--on", "nan") == 0
    heading, live = (re.split(r"\s\s+", line) for line in capsys.readouterr().out.strip().splitlines())
    assert heading == ["run", "status", "step", "pace", "silent", "loss", "acc", "backlog"]
    assert live == ["live", "running", "100", "4/s", "2 h", "0.25", "0.5", "unknown 303"]
    assert watch("--once", "--on", "nan", "--key", "l*") == 0
    writer.close()
    table = capsys.readouterr().out
    assert all(word in table for word in ("finished, diverged", "unreadable", "lr"))
    assert max(map(len, table.splitlines())) <= 80


def test_a_death_reaches_the_command_and_the_webhook_as_text(capsys, webhook):
    writer = Writer("run", TRICKY)
    writer.append([Scalars(time.time(), 5, {"loss": 1})])
    ending = threading.Timer(0.1, writer.append, [[Failure(0, "OSError", TRICKY, ""), End(time.time(), "failed")]])
    ending.start()
    webhook.answers = [503]
    record = 'printf "%s\\n" "$WATCH_EVENT" "$WATCH_STEP" "$WATCH_RUN" "$WATCH_MESSAGE" >> heard'
    assert watch("run", "--on", "Failed, NaN", "--interval", "0.02", "--exec", record, "--webhook", webhook.url) == 0
    ending.join()
    writer.close()

    name = "$(touch made) `touch made`; \\x1b[2J\\x00 <!channel>"
    message = f"{name} failed at step 5: OSError: {name}"
    assert Path("heard").read_text().splitlines() == ["failed", "5", name, message]
    refused, taken = webhook.bodies
    assert (refused, taken["message"], "<" in taken["text"]) == (taken, message, False)
    printed = capsys.readouterr().out
    assert (message in printed, "\x1b" in printed, Path("made").exists()) == (True, False, False)


@pytest.mark.parametrize("answer", [404, 302])
def test_an_alert_that_does_not_arrive_is_no_success(capsys, webhook, answer):
    webhook.answers = [answer]
    assert watch(str(make_run("run")), "--exec", "exit 3", "--webhook", webhook.url) == 1
    complaints = capsys.readouterr().err
    assert f"answered {answer}" in complaints and "code 3" in complaints and "secret-path" not in complaints


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (". --on faild", "did you mean 'failed'"),
        (". --on stalled=10", "such as 90s"),
        (". --on nan=1m", "only stalled"),
        (". --webhook example", "http:// or https://"),
        (". --interval 0", "above 0"),
        ("nowhere", "there is no folder"),
    ],
)
def test_mistakes_are_named(words, message):
    with pytest.raises((ValueError, OSError), match=message):
        watch(*words.split())
