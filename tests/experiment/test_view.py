import os
import sys
import time
from pathlib import Path

import pytest

from trackhub import HubLogger, TrackhubWarning
from trackhub.experiment.view import FIRST_PAGE, View

REPORT = """
import os, sys, time
from pathlib import Path

with open("events", "a", buffering=1) as events:
    print("start", file=events)
    deadline = time.monotonic() + 60
    while not Path("ending").exists() and os.nice(0) != 10 and time.monotonic() < deadline:
        time.sleep(0.01)
    Path(sys.argv[-2]).write_text(f"{os.nice(0)} {sys.argv[-1]}")
    print("end", file=events)
"""


def stand_in_for_the_report(monkeypatch, source):
    script = Path("report").resolve()
    script.write_text(f"#!{sys.executable} -S\n{source}")
    script.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(script))


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_one_child_at_a_time_gives_way_and_the_last_does_not(monkeypatch, tmp_path, capsys):
    stand_in_for_the_report(monkeypatch, REPORT)
    page = tmp_path / "view.html"
    with View(tmp_path, [["a", "b"]], interval=0):
        assert page.exists() and page.as_uri() in capsys.readouterr().err
        wait_for(lambda: page.read_text() == '10 [["a", "b"]]')
        wait_for(lambda: Path("events").read_text().count("end") >= 2)
        assert Path("events").read_text().split()[:4] == ["start", "end"] * 2
        Path("ending").touch()
        page.unlink()
    assert page.read_text() == f'{os.nice(0)} [["a", "b"]]'


def test_a_failing_refresh_warns_once_and_keeps_the_page(monkeypatch, tmp_path):
    stand_in_for_the_report(monkeypatch, "raise SystemExit('the disk is full')")
    page = tmp_path / "view.html"
    with pytest.warns(TrackhubWarning, match="the disk is full") as caught, View(tmp_path, [], interval=0):
        wait_for(lambda: len(caught))
    assert (len(caught), page.read_text()) == (1, FIRST_PAGE)


def test_a_module_in_the_working_directory_cannot_stand_in_for_pythons_own():
    Path("html.py").write_text("raise SystemExit('the project has a module of this name')")
    with HubLogger(run_dir="run", name="first") as logger:
        logger.log_metrics({"loss": 1}, 1)
    with View(logger.run_dir, [], interval=60):
        pass
    assert "first" in Path("run/view.html").read_text()
