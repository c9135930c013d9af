import errno
import io
import logging
import os
import pty
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import redirect_stdout, suppress
from pathlib import Path

import pytest
from tqdm import tqdm

from tests.helpers import everything_in, log_steps, run_script, start_script
from tests.servers import wait_for
from trackhub import BaseLogger, HubLogger, read_run
from trackhub.capture.console import capture, streams
from trackhub.cli.main import main
from trackhub.journal import private
from trackhub.testing import MemoryBackend

SECRET = "made-up-marker-1"


@pytest.fixture(autouse=True)
def deaf_to_other_tests(monkeypatch):
    """A thread that an earlier test has left, such as an SDK's, may print at any time."""
    strangers = set(threading.enumerate()) - {threading.current_thread()}

    class Thread(threading.local):
        def __init__(self):
            self.is_forwarding = threading.current_thread() in strangers

    monkeypatch.setattr(streams, "_Thread", Thread)


def opened(*backends, run_dir="run", **options):
    return BaseLogger(*backends, run_dir=run_dir, provenance=False, **options)


def kept(*writes):
    """The console of a run that writes these, with the background work done after each."""
    with opened() as logger:
        for text in writes:
            sys.stdout.write(text)
            logger.flush()
    return read_run("run").console


def on_a_terminal(source, *arguments, typed=b""):
    """What a script shows on a real pseudo-terminal."""
    ours, theirs = pty.openpty()
    os.write(ours, typed)
    shown = b""
    with start_script(source, *arguments, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with suppress(OSError):  # Linux says so when the other side has closed.
            while part := os.read(ours, 4096):
                shown += part
    os.close(ours)
    assert process.returncode == 0, shown
    return shown.decode()


def test_both_streams_and_earlier_handlers_are_kept_and_pytest_still_captures(capsys):
    log = logging.Logger("training")
    log.addHandler(logging.StreamHandler())
    print("before")
    attributes = dict(vars(sys.stdout))
    with opened():
        print("loss", 1)
        log.warning("careful")
        sys.stdout.writelines(["two ", "parts\n"])
        print("no end", end="")
    print(" after")
    assert read_run("run").console == "loss 1\ncareful\ntwo parts\nno end\n"
    captured = capsys.readouterr()
    assert captured.out == "before\nloss 1\ntwo parts\nno end after\n" and captured.err.endswith("careful\n")
    assert vars(sys.stdout) == attributes


def test_a_terminal_shows_what_it_would_and_bars_are_folded():
    source = """
        import os, sys, trackhub
        from tqdm import tqdm
        stdout = sys.stdout
        with trackhub.HubLogger(run_dir="run", console=sys.argv[1] == "on", if_exists="append") as logger:
            print("START", sys.stdout is stdout, sys.stdout.isatty(), os.isatty(1), os.isatty(2))
            form = {"bar_format": "{desc} {n}/{total}", "mininterval": 0, "ncols": 40, "nrows": 20}
            for epoch in tqdm(range(2), "epochs", **form):
                for _ in tqdm(range(3), "batches", leave=False, **form):
                    logger.flush()
                tqdm.write(f"epoch {epoch} \\x1b[32mdone\\x1b[0m")
    """
    with_it = on_a_terminal(source, "on")
    assert read_run("run").console.split("\n") == [
        "START True True True True",
        "epoch 0 done",
        "epoch 1 done",
        "epochs 2/2",
        "",
    ]
    assert with_it.partition("START")[2] == on_a_terminal(source, "off").partition("START")[2]


def test_pdb_works_and_has_its_line_editing():
    source = """
        import trackhub
        with trackhub.HubLogger(run_dir="run"):
            breakpoint()
            print("went on")
    """
    shown = on_a_terminal(source, typed=b"p 6 * 7\nc\n")
    assert "(Pdb) " in shown and "42\r\n" in shown
    console = read_run("run").console
    assert "42\n" in console and console.endswith("went on\n")
    assert "(Pdb)" not in console  # Only at a true terminal does `input` leave the prompt to readline.


def test_each_cell_of_a_notebook_is_kept_once():
    source = """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("import trackhub; logger = trackhub.HubLogger(run_dir='run'); print('one')")
        shell.run_cell("print('two')")
        shell.run_cell("print('three'); logger.close()")
        shell.run_cell("print('four')")
    """
    assert run_script(source, env=os.environ | {"IPYTHONDIR": "ipython"}).stdout == "one\ntwo\nthree\nfour\n"
    assert read_run("run").console == "one\ntwo\nthree\n"


def test_a_kill_leaves_the_output_and_a_resume_adds_its_own(capsys):
    source = """
        import trackhub
        logger = trackhub.HubLogger(run_dir="run")
        logger.log_metrics({"loss": 1}, 1)
        print("first\\n10%\\r20%", end="")
        input()
    """
    with start_script(source) as process:
        wait_for(lambda: Path("run/run.json").exists() and "20%" in read_run("run").console)
        process.send_signal(signal.SIGKILL)
    with opened() as logger:
        logger.rewind(1)
        print("second \x07\ttab")
    capsys.readouterr()
    assert main(["show", "run", "--console"]) == 0
    shown = capsys.readouterr().out
    assert shown.startswith("first\n20%\n[trackhub: attempt 2]\n") and shown.endswith("second \\x07\ttab\n")


def test_a_run_that_is_set_aside_takes_its_output_along():
    for word in ("first", "second"):
        with opened() as logger:
            print(word)
            logger.flush()
            log_steps(logger, range(3))
    assert read_run("run~1").console == "first\n"
    assert read_run("run").console.startswith("second\n") and b"first\n" not in everything_in("run")


@pytest.mark.parametrize("opening", ["with LOGGER:", "logger = LOGGER\nif True:"])
def test_the_traceback_is_there_once(opening):
    opening = opening.replace("LOGGER", "trackhub.HubLogger(run_dir='run')")
    run_script(f"import trackhub\n{opening}\n    print('last words')\n    1 / 0\n")
    console = read_run("run").console
    assert console.startswith("last words\nTraceback") and console.count("ZeroDivisionError") == 1


def test_a_flood_keeps_its_beginning_and_its_end():
    with redirect_stdout(io.StringIO()), opened():
        for number in range(100_000):
            print(f"line {number} é", "x" * 100)
    lines = read_run("run").console.splitlines()
    assert lines[0].startswith("line 0 ") and lines[-1].startswith("line 99999 ")
    assert sum("bytes are left out" in line for line in lines) == 1
    assert 2_900_000 < len(everything_in("run/.trackhub-private")) < 4_100_000


def test_a_long_bar_takes_one_line():
    with opened():
        for _ in tqdm(range(20_000), mininterval=0, miniters=1):
            pass
    [line] = read_run("run").console.splitlines()
    assert "20000/20000" in line


@pytest.mark.parametrize(
    "writes",
    [
        [f"api_key={SECRET}\n"],
        [f"https://me:{SECRET}@example.invalid\n"],
        ["password: ", f"\x1b[1m{SECRET}\x1b[0m\n"],
        ["the key is from-the-", "environment-1\n"],
        ["-----BEGIN PRIVATE KEY-----\n", *[f"{SECRET}\n"] * 20, "-----END PRIVATE KEY-----\n"],
    ],
)
def test_secrets_are_masked_however_they_are_written(writes, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "from-the-environment-1")
    console = kept(*writes, "and on\n")
    assert "***" in console and console.endswith("and on\n")
    assert SECRET.encode() not in everything_in("run") and b"from-the" not in everything_in("run")


def test_each_of_two_loggers_keeps_what_was_printed_while_it_was_open():
    first = opened(run_dir="a")
    print("one")
    second = opened(run_dir="b")
    print("two")
    first.close()
    print("three")
    second.close()
    assert read_run("a").console == "one\ntrackhub: recording a new run in b\ntwo\n"
    assert read_run("b").console == "two\nthree\n"


def test_a_tee_is_heard_once():
    class Tee:
        def __init__(self, stream):
            self.stream, self.flush = stream, stream.flush

        def write(self, text):
            return self.stream.write(text)

    with redirect_stdout(Tee(sys.__stdout__)), opened():
        print("once")
    assert read_run("run").console == "once\n"


def test_it_outlasts_a_full_disk_and_a_deleted_folder(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.warns(match="deleted"), opened() as logger:
        with monkeypatch.context() as patch:
            patch.setattr(private, "_write", refuse)
            print("while full")
            assert logger.flush()
        logger.flush()
        assert read_run("run").console == "while full\n"
        shutil.rmtree("run")
        logger.flush()
    assert read_run("run").console == "while full\n"


@pytest.mark.parametrize("choice", [True, False, "shared"])
def test_it_reaches_a_tracker_and_a_copy_by_git_only_when_shared(choice):
    backend = MemoryBackend()
    with opened(backend, console=choice):
        print("result")
    assert read_run("run").console == ("result\n" if choice else "")
    assert [artifact.key for artifact in backend.artifacts] == (["trackhub/console"] if choice == "shared" else [])
    subprocess.run("git init -q && git add . && git checkout-index -a --prefix=copy/", shell=True, check=True)
    assert read_run("copy/run").console == ("result\n" if choice == "shared" else "")


def test_the_settings_choose_and_a_wrong_choice_raises(monkeypatch):
    monkeypatch.setenv("TRACKHUB_CONSOLE", "Off")
    assert kept("unseen\n") == ""
    with pytest.raises(ValueError, match="console must be True, False or 'shared'"):
        HubLogger(console="yes")


def test_the_thread_that_sigterm_interrupts_never_has_the_consoles_lock(monkeypatch):
    catch_up, threads = capture._Listener.catch_up, set()

    def noting(self, **options):
        threads.add(threading.current_thread())
        catch_up(self, **options)

    monkeypatch.setattr(capture._Listener, "catch_up", noting)
    with HubLogger(run_dir="run", console=True) as logger:
        logger.flush()
    assert threads and threading.main_thread() not in threads
