"""`trackhub exec` on small programs that know nothing of trackhub."""

import os
import pty
import signal
import subprocess
import sys
import termios
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.backends.readers import read_tensorboard, read_wandb
from tests.helpers import curve, everything_in, points, run_script
from tests.quiet import GUARD
from trackhub import read_run, read_runs
from trackhub.support.waiting import wait_until

EXEC = [sys.executable, "-m", "trackhub", "exec", "--"]
HIDE_WANDB = """
import importlib.machinery, sys

class Finder(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, *more):
        return None if name == "wandb" else super().find_spec(name, *more)

sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = Finder
"""


@pytest.fixture(autouse=True)
def journal_alone(monkeypatch):
    monkeypatch.setenv("TRACKHUB_BACKENDS", "")


def add_to_path(folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.path.abspath(folder), prepend=os.pathsep)


@pytest.fixture
def no_wandb(monkeypatch):
    """The user's own sitecustomize hides the package."""
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text((GUARD / "sitecustomize.py").read_text() + HIDE_WANDB)
    add_to_path("site", monkeypatch)


def python(source):
    Path("train.py").write_text(textwrap.dedent(source))
    return [sys.executable, "train.py"]


def execute(*command):
    return subprocess.run([*EXEC, *command], capture_output=True, text=True, timeout=200)


def witness_of(process):
    """The shell by which `exec` tells whether a signal was sent to the whole job, once that runs."""

    def found():
        return [child for child in psutil.Process(process.pid).children() if "read line" in " ".join(child.cmdline())]

    assert wait_until(found, 60)
    return found()[0]


def test_the_streams_and_the_exit_code_are_passed_on():
    done = subprocess.run([*EXEC, "sh", "-c", "cat; echo bad >&2; exit 7"], input=b"\xff\r\n", capture_output=True)
    assert (done.returncode, done.stdout) == (7, b"\xff\r\n")
    assert done.stderr.startswith(b"bad\ntrackhub: no run was recorded")
    assert [execute(*words).returncode for words in (["no-such-program"], ["."], [])] == [127, 126, 2]


def test_a_process_that_outlives_the_command_can_still_print():
    command = [*EXEC, "sh", "-c", "exec 3<&0; cat <&3 &"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.wait() == 0
        assert process.communicate("late\n")[0] == "late\n"


def test_nothing_is_imported_until_the_program_does(no_wandb):
    program = python("import sys; print(sys.path, sys.modules['sitecustomize'].__file__); print(*sys.modules)")
    plain, below = subprocess.check_output(program, text=True).splitlines(), execute(*program).stdout.splitlines()
    assert below[0] == plain[0]
    added = set(below[1].split()) - set(plain[1].split())
    assert added <= {"trackhub.compat.startup.sitecustomize", "__future__", "faulthandler"}


def test_the_command_has_the_terminal():
    source = "import os; print([os.isatty(n) for n in range(3)], os.get_terminal_size().columns, input())"
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (20, 111))
    with subprocess.Popen([*EXEC, *python(source)], stdin=theirs, stdout=theirs, stderr=theirs):
        os.write(ours, b"typed\n")
    os.close(theirs)
    with open(ours, "rb") as terminal:
        assert b"[True, True, True] 111 typed\r\n" in terminal  # That reads line by line, up to this one.


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_arrives_once(send, number):
    source = f"""
        import os, signal, time
        signal.signal({number}, lambda *_: os.write(1, b"signal\\n"))  # `print` must not interrupt itself.
        os.write(1, b"ready\\n")
        while True:
            time.sleep(0.05)  # `pause` would sleep through a signal that came just before it.
    """
    with subprocess.Popen([*EXEC, *python(source)], stdout=subprocess.PIPE, text=True, process_group=0) as process:
        assert process.stdout.readline() == "ready\n"
        witness_of(process)
        send(process.pid, number)
        assert process.stdout.readline() == "signal\n"
        process.terminate()
        assert (process.stdout.read(), process.wait()) == ("", -signal.SIGTERM)


def test_a_signal_arrives_once_on_a_machine_that_is_too_busy_to_run_the_witness():
    command = [*EXEC, "sh", "-c", "trap 'echo signal' USR1; echo ready; while :; do sleep 0.1; done"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as process:
        assert process.stdout.readline() == "ready\n"
        witness = witness_of(process)
        witness.suspend()
        assert wait_until(lambda: witness.status() == psutil.STATUS_STOPPED, 30)
        os.killpg(process.pid, signal.SIGUSR1)
        assert process.stdout.readline() == "signal\n"
        time.sleep(0.5)
        witness.resume()
        process.terminate()
        assert (process.stdout.read(), process.wait()) == ("", -signal.SIGTERM)


def test_the_command_dies_with_it():
    with subprocess.Popen([*EXEC, "sh", "-c", "echo $$; exec sleep 100"], stdout=subprocess.PIPE) as process:
        child = psutil.Process(int(process.stdout.readline()))
        process.kill()
    with suppress(psutil.NoSuchProcess):
        assert wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE, 60)


@pytest.mark.parametrize(
    ("ending", "code", "status", "error"),
    [
        ("ctypes.string_at(0)", -signal.SIGSEGV, "failed", "SIGSEGV"),
        ("os._exit(0)", 0, "finished", None),
        ("os._exit(3)", 3, "failed", "SystemExit"),
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL, "killed", "SIGKILL"),
    ],
)
def test_the_true_status_and_all_output_are_kept(ending, code, status, error, no_wandb, monkeypatch):
    is_delivered = error == "SIGSEGV"
    monkeypatch.setenv("TRACKHUB_BACKENDS", "tensorboard" if is_delivered else "")
    source = f"""
        import ctypes, os, resource, wandb
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.environ["LATE_TOKEN"] = "hunter2hunter2"
        run = wandb.init(id="a")
        print("before")
        os.write(1, b"from C: hunter2hunter2\\n")
        print("after")
        wandb.log({{"loss": 1}})
        run.logger.flush()
        print("last words")
        {ending}
    """
    assert execute(*python(source)).returncode == code
    run = read_run("runs/uncategorized/a")
    assert (run.status, run.status_is_guess, run.error and run.error.type) == (status, False, error)
    output, _, stack = run.console.partition("Fatal Python error: Segmentation fault")
    assert [line for line in output.splitlines() if not line.startswith("trackhub")] == [
        *("before", "from C: ***", "after", "last words")
    ]
    assert ("in string_at" in stack) == (error == "SIGSEGV")
    assert b"hunter2" not in everything_in("runs")
    if is_delivered:
        assert wait_until(lambda: read_tensorboard(run.path / "tensorboard").status == "failed", 100)


@pytest.mark.parametrize(
    ("python", "reason"), [("PYTHONPATH=. {}", "PYTHONPATH was replaced"), ("{} -u -BI", "started with -I")]
)
def test_a_python_that_is_out_of_reach_is_named_at_once(python, reason):
    command = [*EXEC, "sh", "-c", f"{python.format(sys.executable)} -c 'input()'"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert reason in process.stderr.readline()
        process.communicate("\n")


def test_a_script_with_two_trainings_that_then_fails():
    source = """
        import sys
        from wandb import init
        import wandb
        init(id=sys.argv[1])
        wandb.config = {"name": sys.argv[1]}
        wandb.log({"loss": 1})
    """
    line = f"PYTHONPATH=.:$PYTHONPATH {' '.join(python(source))}"
    assert execute("sh", "-c", f"{line} a; {line} b; exit 1").returncode == 1
    found = [(run.params, run.status, curve(run, "loss")) for run in read_runs("runs")]
    assert found == [({"name": name}, "finished", [(0, 1)]) for name in "ab"]


def test_without_the_package_what_frameworks_import_is_there_or_fails_by_name(no_wandb):
    source = """
        import importlib.util, wandb
        from wandb.sdk.lib.config_util import ConfigError
        from wandb.sdk.data_types import Video
        from wandb.util import generate_id
        assert importlib.util.find_spec("wandb") and wandb.run is None and not wandb.api.api_key
        wandb.init(id=generate_id())._label(code="trainer")
        wandb.log({"cloud": wandb.Object3D([[1, 2, 3]]), "page": wandb.Html("<b>a</b>")})
        import wandb.integration.sb3
    """
    assert "No module named 'wandb.integration'" in execute(*python(source)).stderr
    (run,) = read_runs("runs")
    assert (Path(run.artifacts["cloud"][0].path).read_text(), run.texts["page"][0].text) == ("[[1, 2, 3]]", "<b>a</b>")


def test_install_after_the_import_with_wandb_as_the_backend_and_a_child(monkeypatch):
    monkeypatch.setenv("TRACKHUB_BACKENDS", "wandb")
    source = """
        import os, subprocess, sys, wandb, trackhub.compat
        trackhub.compat.install()
        with wandb.init(id="a") as run:
            wandb.log({"loss": 2}, step=5)
            assert isinstance(run, wandb.Run) and wandb.run is run
        assert wandb.run is None
        child = "import wandb; wandb.init(id='b'); wandb.log({'loss': 3})"
        subprocess.run([sys.executable, "-c", child], env=os.environ | {"TRACKHUB_BACKENDS": ""}, check=True)
    """
    done = run_script(source)
    assert done.returncode == 0, done.stderr
    assert [curve(run, "loss") for run in read_runs("runs")] == [[(5, 2)], [(0, 3)]]
    assert points(read_wandb("runs/uncategorized/a", "a"), "loss") == [(5, 2)]


def test_every_rank_of_torchrun():
    source = """
        import os
        from torch.utils.tensorboard import SummaryWriter

        class Own(SummaryWriter):
            def __init__(self, rank):
                SummaryWriter.__init__(self, f"board/{rank}")

        rank = int(os.environ["RANK"])
        Own(rank).add_scalar("loss", rank, 1)
    """
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    done = execute(
        sys.executable, *launcher, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", python(source)[1]
    )
    assert done.returncode == 0, done.stderr
    assert [curve(run, "loss") for run in read_runs("board")] == [[(1, 0)], [(1, 1)]]
