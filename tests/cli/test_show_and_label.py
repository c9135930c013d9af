import errno
import json
import re
import shutil
from pathlib import Path

import pytest

from tests.helpers import log_steps, run_script
from trackhub import BaseLogger, HubLogger, read_run, write_report
from trackhub.cli.main import main
from trackhub.journal import labels
from trackhub.testing import MemoryBackend

STEERING = "\x1b[2J\x9b1m\r\u202e"


def failed_run(path="run", backends=None, **options):
    with pytest.raises(KeyError), HubLogger(backends, run_dir=path, **options) as logger:
        log_steps(logger, [1, 2])
        logger.log_summary({"accuracy": 0.5, "loss": float("nan")})
        raise KeyError("no such batch")


def printed(capsys, *words):
    capsys.readouterr()
    assert main(words) == 0
    return capsys.readouterr().out


def test_show_tells_all_in_80_columns_and_steers_no_terminal(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    HubLogger(run_dir="run", provenance=False).close()
    params = {"lr": 0.1, "long" * 30: "word " * 50, STEERING: STEERING}
    failed_run(backends="tensorboard", delivery="manual", tags=["paper"], notes=f"a\nb{STEERING}", params=params)
    text = printed(capsys, "show", "run")
    assert all(len(line) <= 80 and line.isprintable() for line in text.split("\n"))
    words = " ".join(text.split())
    for part in ("tags paper", "status failed", "error KeyError: 'no such batch'", "Attempt 2 started", "lr 0.1"):
        assert part in words
    for part in ("accuracy 0.5", "points to send", 'raise KeyError("no such batch")', "torch=="):
        assert part in words
    shown = json.loads(printed(capsys, "show", "run", "--json"))
    assert (shown["summary"], shown["params"]) == ({"accuracy": 0.5, "loss": "nan"}, params)
    assert [facts.pop("attempt") for facts in shown["provenance"]] == [2]
    assert (shown["provenance"], shown["error"]["type"]) == (read_run("run").provenance, "KeyError")


def test_show_takes_provenance_of_any_form_and_names_what_is_missing(capsys):
    HubLogger(run_dir="runs/a", provenance=False).close()
    assert main(["show", "runs/a", "--diff"]) == 2
    assert "has no provenance" in capsys.readouterr().err
    odd = {"kind": "provenance", "time": 0, "values": {"started": 1e300, "git": [1], "diff": 3, STEERING: {"a": []}}}
    with open("runs/a/journal/0001.jsonl", "a") as journal:
        print(json.dumps(odd), file=journal)
    assert "\x1b" not in printed(capsys, "show", "runs")
    HubLogger(run_dir="runs/b").close()
    assert main(["show", "runs"]) == 2
    assert "holds 2 runs" in capsys.readouterr().err


def test_in_a_pipe_no_line_is_wrapped_and_no_column_is_empty(capsys):
    HubLogger(run_dir="run", params={"data": "/a/long/path" * 20}, provenance=False).close()
    assert "/a/long/path" * 20 in printed(capsys, "show", "run")
    assert printed(capsys, "ls", "run").split("\n")[0].split() == ["run", "status", "started"]
    assert main(["label", "run", "--name", "wide"]) == 0
    assert printed(capsys, "ls", "run").split("\n")[1].split()[:3] == ["run", "wide", "finished"]


def test_a_command_prints_each_warning_once_as_one_line():
    script = """
        from trackhub.cli import ls, main
        from trackhub.support.notices import warn
        ls.run = lambda arguments: warn("twice") or warn("twice") or warn("other") or 0
        main.main(["ls"])
    """
    assert run_script(script).stderr == "trackhub: twice\ntrackhub: other\n"


def test_a_guessed_status_is_shown_as_one(capsys):
    shutil.copytree(Path(__file__).parents[1] / "samples/format-2/imported", "run")
    for command in ("show", "ls"):
        assert "finished (a guess)" in printed(capsys, command, "run")
    assert json.loads(printed(capsys, "ls", "run", "--json"))[0]["status_is_guess"] is True


def test_show_lists_how_each_attempt_ended(capsys):
    failed_run()
    assert "Endings" not in printed(capsys, "show", "run")
    with HubLogger(run_dir="run") as logger:
        log_steps(logger, [3])
        logger.close(status="killed")
    with HubLogger(run_dir="run") as logger:
        logger.log_summary({"test/accuracy": 0.5})
    with HubLogger(run_dir="run", if_exists="append") as logger:
        logger.flush()
        text = printed(capsys, "show", "run")
        shown = json.loads(printed(capsys, "show", "run", "--json"))
    assert re.sub(r" at [0-9: -]+", "", text.split("Endings\n")[1]).split("\n")[:4] == [
        "  attempt 1  failed; KeyError: 'no such batch'",
        "  attempt 2  killed",
        "  attempt 3  finished, without training",
        "  attempt 4  running, without training",
    ]
    endings = [(each["status"], bool(each["end_time"]), bool(each["error"])) for each in shown["attempts"]]
    assert endings[:2] == [("failed", True, True), ("killed", True, False)] and endings[3] == ("running", False, False)
    assert (shown["status"], shown["error"]) == ("killed", None)


def test_label_changes_labels_and_nothing_else(capsys):
    failed_run("runs/a", "tensorboard", tags=["old"], group="first")
    failed_run("runs/b")
    assert main(["label", "runs", "--tag", "x, y", "--untag", "old", "--group", "", "--project", "lm"]) == 0
    assert main(["label", "runs/a", "--name", "best", "--notes", "diverged"]) == 0
    assert "trackhub sync runs/a" in capsys.readouterr().err
    run = read_run("runs/a")
    assert (run.name, run.project, run.group, run.tags, run.notes) == ("best", "lm", None, ["x", "y"], "diverged")
    assert (run.status, len(run.start_times), read_run("runs/b").tags) == ("failed", 1, ["x", "y"])
    assert "the labels to send" in printed(capsys, "ls")
    assert main(["sync", "runs/a"]) == 0
    assert "up to date" in printed(capsys, "ls")
    for mistake in ([], ["--name", "same"], ["--tag", "a", "--untag", "a"]):
        assert main(["label", "runs", *mistake]) == 2
    assert read_run("runs/b").name == "b"


def test_a_live_runs_logger_delivers_the_change():
    class Labelled(MemoryBackend):
        def write_labels(self, record):
            seen.append(record.tags)

    seen = []
    with BaseLogger(Labelled(), run_dir="run") as logger:
        assert main(["label", "run", "--tag", "keep"]) == 0
        assert logger.flush()
        assert (seen[-1], read_run("run").status) == (["keep"], "running")
    assert read_run("run").tags == ["keep"]


def test_a_read_only_run_says_so_and_the_others_are_labelled(capsys, monkeypatch):
    def write_json(path, value, write=labels.write_json):  # Permissions would not stop root.
        if path.is_relative_to(Path("runs/a").absolute()):
            raise OSError(errno.EROFS, "Read-only file system")
        write(path, value)

    for name in "ab":
        HubLogger(run_dir=f"runs/{name}").close()
    monkeypatch.setattr(labels, "write_json", write_json)
    assert main(["label", "runs", "--tag", "x"]) == 2
    assert "runs/a cannot be labelled, since its folder cannot be written (Read-only" in capsys.readouterr().err
    assert read_run("runs/b").tags == ["x"]


def test_export_all_and_steps_that_repeat(capsys):
    def exported(*flags):
        rows = map(json.loads, printed(capsys, "export", "runs/a", "--format", "jsonl", *flags).splitlines())
        return [(row["step"], row["value"]) for row in rows]

    with HubLogger(run_dir="runs/a") as logger:
        log_steps(logger, [1, 2, 3])
        logger.rewind(2)
    with HubLogger(run_dir="runs/a", if_exists="append") as logger:
        logger.log_metrics({"loss": 0.5}, 1)
    assert exported() == [(1, 1), (1, 0.5), (2, 2)]
    assert exported("--all") == [(1, 1), (2, 2), (3, 3), (1, 0.5)]
    [best] = json.loads(printed(capsys, "compare", "--json"))[0]["metrics"]
    assert (best["step"], best["value"]) == (1, 0.5)
    failed_run("runs/b")
    assert "<title>2 runs" in write_report("runs", "page.html").read_text()
