import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path

import pytest

from tests.helpers import everything_in, run_script
from tests.provenance.test_environment import git
from trackhub import BaseLogger, HubLogger, read_run
from trackhub.cli.main import main
from trackhub.provenance import machine, programs
from trackhub.provenance.attempt import Facts, Scope
from trackhub.testing import MemoryBackend

SECRET = "made-up-marker-1"
OPEN = "import trackhub\ntrackhub.HubLogger(run_dir='run').close()\n"


@pytest.fixture(autouse=True)
def no_repository_above(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))


def commit(files):
    git("init", "--initial-branch=trial")
    write(files)
    git("add", ".")
    git("commit", "-m", "Start")


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def recorded(**options):
    HubLogger(run_dir="run", **options).close()
    return read_run("run").provenance[-1]


def fake_git(monkeypatch, script):
    write({"bin/git": f"#!/bin/sh\n{script}\n"})
    Path("bin/git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")


def test_a_script_records_its_own_repository_and_the_facts_at_the_call(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    monkeypatch.chdir("code")
    source = "import os, trackhub\nlogger = trackhub.HubLogger(run_dir='run')\nos.chdir('/')\nos.environ.clear()\n"
    commit({"train.py": source})
    git("remote", "add", "origin", f"https://me:{SECRET}@example.invalid/lab/code.git")
    head = git("rev-parse", "HEAD")
    monkeypatch.chdir(tmp_path)
    command = [sys.executable, "code/train.py", "--api-key", SECRET, "--lr", "1"]
    subprocess.run(command, check=True, env=os.environ | {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "sweep"})
    run = read_run("run")
    [facts] = run.provenance
    remote = "https://example.invalid/lab/code.git"
    assert facts["git"] == {"commit": head, "branch": "trial", "dirty": False, "remote": remote}
    assert (facts["script"], facts["directory"]) == (str(tmp_path / "code/train.py"), str(tmp_path))
    assert facts["command"].endswith("code/train.py --api-key '***' --lr 1")
    assert facts["job"] == {"scheduler": "slurm", "id": "7", "name": "sweep"}
    assert (facts["host"], facts["diff"]) == (platform.node(), "")
    assert f"pytest=={pytest.__version__}" in facts["packages"]
    assert SECRET.encode() not in everything_in("run")
    assert not (run.params or run.texts or run.artifacts)


def test_no_lookup_reads_a_pipe_that_a_forked_worker_could_hold_open():
    commit({"train.py": ""})
    source = """
        import os, trackhub
        os.pipe = None
        trackhub.BaseLogger(run_dir="run").close()
    """
    assert "could not be recorded" not in run_script(source).stderr
    [facts] = read_run("run").provenance
    assert facts["platform"].startswith(f"{platform.system()}-{platform.release()}-{platform.machine()}")
    assert facts["git"]["commit"] == git("rev-parse", "HEAD")


def test_the_lookups_may_begin_after_the_script_has_ended(tmp_path, monkeypatch):
    commit({"train.py": ""})
    head = git("rev-parse", "HEAD")
    monkeypatch.chdir(tmp_path.parent)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(tmp_path / "train.py"), raising=False)
    facts = Facts(Scope())
    monkeypatch.delattr(sys.modules["__main__"], "__file__")
    for lookup in facts.lookups:
        lookup()
    assert facts.values["git"]["commit"] == head


def test_git_applies_the_diff_whatever_else_was_edited(capsys):
    old = {"a.py": "x = 1\n", "dos.txt": "a\r\n", "b.bin": b"\0a", "old.py": f"password = '{SECRET}'\n", ".env": ""}
    commit(old | {"big.txt": "", "new.py": "", "latin.txt": ""})
    git("config", "diff.noprefix", "true")
    good = {"a.py": "x = 2\n\n\tcafé = '\x1b'", "dos.txt": "b\r\n"}
    write(good | {"b.bin": b"\0b", "old.py": old["old.py"] + "lr = 3\n", ".env": f"A={SECRET}", "latin.txt": b"\xe9\n"})
    write({"big.txt": "line\n" * 50_000, "new.py": f"api_key = '{SECRET}'\n"})
    assert recorded()["git"]["dirty"] is True
    assert SECRET.encode() not in everything_in("run")
    git("checkout", ".")
    assert main(["show", "run", "--diff"]) == 0
    patch, notice = capsys.readouterr()
    assert "# +lr = 3" in patch and "length: diff --git a/big.txt" in patch and "left out" in notice
    subprocess.run(["git", "apply"], input=patch.encode(), check=True)
    assert {name: Path(name).read_bytes().decode() for name in good} == good
    assert Path("new.py").read_text() == "api_key = '***'\n"


def test_edits_to_files_of_secrets_are_no_part_of_the_diff():
    names = ["secrets.yaml", "conf/Secrets.prod.yml", "client_secret.json", "conf/secrets/db.toml", ".aws/credentials"]
    for folder in ("conf/secrets", ".aws"):
        Path(folder).mkdir(parents=True)
    commit(dict.fromkeys([*names, "secretary.yaml"], ""))
    write(dict.fromkeys(names, f"vendor: {SECRET}\n") | {"secretary.yaml": "lr: 3\n"})
    assert "+lr: 3" in recorded()["diff"]
    assert SECRET.encode() not in everything_in("run")


def test_untracked_outputs_are_no_edits_but_an_untracked_script_is():
    commit({"a.py": ""})
    assert recorded()["git"]["dirty"] is False
    assert run_script(OPEN).returncode == 0
    facts = read_run("run").provenance[1]
    assert facts["git"]["dirty"] is True and "script_0.py" in facts["untracked"]


@pytest.mark.parametrize("choice", [True, "shared"])
def test_the_private_part_reaches_a_tracker_only_when_shared(choice):
    class Native(MemoryBackend):
        def write_provenance(self, record):
            seen.append(record.values | record.private)

    class Plain(MemoryBackend):
        def write_artifact(self, artifact):
            files.append(json.loads(Path(artifact.path).read_text()))

    seen, files = [], []
    commit({"a.py": ""})
    write({"a.py": "x = 1\n"})
    BaseLogger(Native(), Plain(), run_dir="run", provenance=choice).close()
    [facts] = read_run("run").provenance
    assert "+x = 1" in facts["diff"]
    if choice == "shared":
        assert seen == files == [facts]
    else:
        assert not files
        assert set(seen[0]) == {"started", "script", "python", "git", "packages", "job"}


def test_it_can_be_off_and_a_wrong_choice_raises():
    HubLogger(run_dir="run", provenance=False).close()
    assert read_run("run").provenance == []
    with pytest.raises(ValueError, match="provenance must be True, False or 'shared'"):
        HubLogger(provenance="share")


def test_a_hung_git_holds_neither_the_scalars_nor_close_and_costs_only_its_facts(monkeypatch):
    os.mkfifo("gate")
    fake_git(monkeypatch, f"read line < {Path('gate').absolute()}")
    logger = HubLogger(run_dir="run", close_timeout=0)
    logger.log_metrics({"loss": 1}, 0)
    assert logger.flush()
    logger.close()
    Path("gate").write_text("\n")  # Opening it waits for a reader, so git was still there.
    [facts] = read_run("run").provenance
    assert facts["git"] is None and facts["command"] and facts["host"]


def test_a_slow_status_leaves_the_commit(monkeypatch):
    commit({"a.py": ""})
    head = git("rev-parse", "HEAD")
    monkeypatch.setattr(programs, "PATIENCE", 1.0)
    fake_git(monkeypatch, f'case "$*" in *--porcelain*) exec sleep 30;; esac\nexec {shutil.which("git")} "$@"')
    assert recorded()["git"] == {"commit": head, "branch": "trial", "dirty": None, "remote": None}


def test_without_git_and_with_an_argument_that_is_no_unicode(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sys, "orig_argv", ["python", "caf\udce9"])
    facts = recorded()
    assert (facts["git"], facts["command"]) == (None, "python 'caf\\udce9'")


def test_packages_are_read_off_the_callers_thread_and_again_only_after_an_install(monkeypatch):
    reads = []
    distributions = machine.importlib.metadata.distributions

    def spy(**where):
        if where.get("path") == [str(Path("site").absolute())]:
            reads.append(threading.current_thread().name)
        return distributions(**where)

    Path("site").mkdir()
    monkeypatch.syspath_prepend(Path("site").absolute())
    monkeypatch.setattr(machine.importlib.metadata, "distributions", spy)
    assert recorded()["packages"] == recorded()["packages"]
    assert reads == ["trackhub-provenance"]
    write({"site/late-1.0.dist-info/METADATA": "Name: late\nVersion: 1.0\n"})
    assert "late==1.0" in recorded()["packages"]


def test_a_launcher_that_is_started_through_a_link_leaves_the_choice_to_the_working_directory(monkeypatch):
    commit({"train.py": ""})
    Path("linked").symlink_to(sysconfig.get_path("scripts"))
    monkeypatch.setattr(sys.modules["__main__"], "__file__", os.path.abspath("linked/launcher"), raising=False)
    assert (recorded()["git"] or {}).get("branch") == "trial"
