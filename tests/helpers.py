"""What many tests share."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from trackhub import read_run
from trackhub.testing import MemoryBackend


def curve(run, key):
    series = (run if hasattr(run, "scalars") else read_run(run)).scalars[key]
    return list(zip(series.steps.tolist(), series.values.tolist(), strict=True))


def points(stored, key):
    return [(point.step, point.value) for point in stored.scalars.get(key, [])]


def identity(steps):
    """The curve whose value at each step is that step."""
    return [(step, step) for step in steps]


def log_steps(logger, steps, key="loss"):
    for step in steps:
        logger.log_metrics({key: step}, step)


def start_script(source, *arguments, **options):
    path = Path(f"script_{len(list(Path().glob('script_*.py')))}.py")
    path.write_text(textwrap.dedent(source))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, path, *arguments], text=True, **pipes | options)


def run_script(source, *arguments, timeout=300, **options):
    """Run a script to its end. If it hangs, fail with the stacks of its threads and of its workers' threads."""
    options["env"] = {"PYTHONFAULTHANDLER": "1", **options.get("env", os.environ)}
    with start_script(source, *arguments, process_group=0, **options) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            code = process.poll()
            os.killpg(process.pid, signal.SIGABRT)
            _, errors = process.communicate(timeout=10)
            raise AssertionError(f"the script hung (exit code so far: {code}):\n{errors}") from None
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def everything_in(folder):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


def open_to_others(folder):
    """The content of the files that another user could read."""

    def is_open(path):
        parts = [path, *(parent for parent in path.parents if parent.is_relative_to(folder))]
        return all(part.stat().st_mode & 0o077 for part in parts)

    folder = Path(folder).resolve()
    files = {path.resolve() for path in folder.rglob("*") if path.is_file()}
    return b"".join(path.read_bytes() for path in files if path.is_relative_to(folder) and is_open(path))


class Faulty(MemoryBackend):
    """`fault(call, argument)` runs before each call, and may block or raise."""

    open_wait = 60.0

    def __init__(self, fault=lambda call, argument: None):
        super().__init__()
        self.fault, self.batches = fault, 0

    def open(self, run):
        self.fault("open", run)
        super().open(run)

    def write_scalars(self, batch):
        self.fault("write", batch)
        self.batches += 1
        super().write_scalars(batch)

    def close(self, status):
        self.fault("close", status)
        super().close(status)
