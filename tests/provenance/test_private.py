"""The diff, the host, paths and the console reach no other user, tracker, report or commit."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.experiment.project import write_project
from tests.helpers import everything_in, open_to_others, run_script
from tests.provenance.test_environment import git
from tests.provenance.test_provenance import commit, no_repository_above, recorded, write  # noqa: F401
from trackhub import BaseLogger, read_run
from trackhub.cli.main import main
from trackhub.journal.records import Provenance
from trackhub.support.paths import without_machine
from trackhub.testing import MemoryBackend

HOST = "import os, socket, platform\nos.umask(0)\nsocket.gethostname = platform.node = lambda: 'hidden' + '-node'\n"


def assert_private(facts, run, *others):
    assert main(["report", run, "--output", "report.html"]) == 0
    git("add", run)
    places = {
        "other users": open_to_others(run),
        "git": b"".join(Path(name).read_bytes() for name in git("ls-files", run).splitlines()),
        "the report": Path("report.html").read_bytes(),
        **{folder: everything_in(folder) for folder in others},
    }
    for fact in map(os.fsencode, facts):
        assert fact in everything_in(run)
        assert [place for place, content in places.items() if fact in content] == [], fact


def test_of_a_script_that_has_a_guest_and_fails(tmp_path):
    commit({"model.py": ""})
    write({"model.py": "# An unpublished idea\n"})
    source = """
import multiprocessing, shutil, trackhub
with trackhub.HubLogger(["tensorboard"], run_dir="runs/a") as logger:
    print("printed", "words")
    child = multiprocessing.get_context("fork").Process(target=logger.log_metrics, args=({"loss": 1}, 1))
    child.start()
    child.join()
    logger.flush()
    shutil.copytree("runs", "live")
    logger.log_artifact("live")
    open(os.path.abspath(f"data/{socket.gethostname()}/missing.txt"))
"""
    assert "FileNotFoundError" in run_script(HOST + source).stderr
    facts = ["unpublished idea", "hidden-node", str(tmp_path), sys.executable, "printed words"]
    assert_private(facts, "runs/a", "runs/a/tensorboard", "runs/a/blobs")
    assert Path("live/a/writer.lease").exists()
    assert not [fact for fact in facts if fact.encode() in open_to_others("live")]
    assert str(tmp_path) in read_run("runs/a").error.traceback


def test_of_an_experiment_whose_saved_options_still_find_its_code(tmp_path):
    options = write_project(tmp_path / "project")
    commit({"project/notes.txt": ""})
    write({"project/notes.txt": "An unpublished idea\n"})
    words = [sys.executable, "-m", "trackhub", "run"]
    subprocess.run([*words, options, "--exp.dir", tmp_path / "run"], check=True, capture_output=True)
    assert_private(["unpublished idea", sys.executable, str(tmp_path / "project")], "run", "run/tensorboard")
    assert str(tmp_path) not in str(read_run("run").params)
    subprocess.run([*words, "run/options.yaml", "--exp.dir", "again"], check=True, capture_output=True)


def test_without_the_private_files_provenance_says_what_it_lacks(capsys):
    commit({"model.py": ""})
    assert "missing" not in recorded()
    git("add", "run")
    git("checkout-index", "-a", "--prefix=copy/")
    [facts] = read_run("copy/run").provenance
    assert facts["git"]["commit"] and "only the run's owner" in facts["missing"][0]
    assert main(["show", "copy/run", "--diff"]) != 0
    assert "only the run's owner" in capsys.readouterr().err


def test_a_run_of_an_earlier_format_sends_no_command_and_no_path():
    class Backend(MemoryBackend):
        def write_provenance(self, provenance):
            seen.append(provenance.values)

    seen = []
    with BaseLogger(Backend(), provenance=False) as logger:
        logger._session.recorder.put(Provenance(0, {"script": "/home/me/train.py", "command": "python /home/me/a"}))
    assert seen == [{"script": "train.py"}]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ('File "/home/me/my code/train.py", line 3', 'File ".../train.py", line 3'),
        ("/opt/env/lib/site-packages/torch/nn/module.py:7", ".../torch/nn/module.py:7"),
        (r"cannot read C:\Users\me\data.csv", "cannot read .../data.csv"),
        ("train/loss/mean is 1/2/3 at https://example.invalid/a/b", None),
    ],
)
def test_paths_in_an_error_are_cut(text, shown):
    assert without_machine(text) == (shown or text)


def as_another_user(monkeypatch):
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")  # Git's own switch for this situation.
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")


@pytest.mark.parametrize("is_own", [True, False])
def test_the_diff_gives_back_a_submodules_commits_and_edits(is_own, monkeypatch, tmp_path, capsys):
    for folder, files in (("models", {"net.py": "width = 1\n", "head.py": "a\n"}), ("code", {"train.py": ""})):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        commit(files)
    git("-c", "protocol.file.allow=always", "submodule", "add", "../models", "models")
    git("commit", "-m", "Add the models")
    edits = {"models/head.py": "b\n", "models/net.py": "width = 2\n", "train.py": "lr = 1\n"}
    write(edits)
    git("-C", "models", "commit", "-m", "Move on", "head.py")
    head = git("-C", "models", "rev-parse", "HEAD")
    with monkeypatch.context() as patch:
        if not is_own:
            as_another_user(patch)
        facts = recorded()
    assert facts["git"]["submodules"] == {"models": head} and facts["git"]["dirty"] and "missing" not in facts
    git("checkout", ".")
    git("submodule", "update", "--force")
    capsys.readouterr()
    assert main(["show", "run", "--diff"]) == 0
    subprocess.run(["git", "apply"], input=capsys.readouterr().out, text=True, check=True)
    assert {name: Path(name).read_text() for name in edits} == edits


def test_another_users_repository_is_read_without_obeying_its_settings(monkeypatch, tmp_path):
    commit({"train.py": "lr = 1\n", ".gitattributes": "*.py filter=own diff=own\n"})
    git("remote", "add", "origin", "https://example.invalid/code.git")
    head = git("rev-parse", "HEAD")
    for setting in ("core.fsmonitor", "filter.own.clean", "diff.own.textconv", "diff.external", "core.pager"):
        git("config", setting, f"touch {tmp_path / 'obeyed'}")
    write({"train.py": "lr = 2\n"})
    before = everything_in(".git")
    as_another_user(monkeypatch)
    facts = recorded()
    remote = "https://example.invalid/code.git"
    assert facts["git"] == {"commit": head, "branch": "trial", "remote": remote, "dirty": True}
    assert "+lr = 2" in facts["diff"]
    assert not Path("obeyed").exists() and everything_in(".git") == before


def test_without_git_provenance_says_so(monkeypatch):
    commit({"train.py": ""})
    monkeypatch.setenv("PATH", "")
    assert recorded()["missing"] == ["the commit and the diff: git is not installed, or gave no answer"]
