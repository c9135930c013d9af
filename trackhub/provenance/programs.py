"""Asking another program, such as git, for a fact."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping

PATIENCE = 10.0
LONGEST_OUTPUT = 16_000_000


def output_of(program: str, *arguments: str, environment: Mapping[str, str] = os.environ) -> str | None:
    """Return the start of what a program prints, less the last line end. None if it is missing, fails or hangs."""
    path = shutil.which(program, path=environment.get("PATH", os.defpath))
    if path is None:
        return None
    # A data loader that forks just now would inherit a pipe and hold it open. So the output goes to a file, and
    # without `close_fds` Python starts the program by `posix_spawn`, which needs no pipe either.
    try:
        with tempfile.TemporaryFile() as output:
            subprocess.run(
                [path, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.DEVNULL,
                env=environment,
                close_fds=False,
                timeout=PATIENCE,
                check=True,
            )
            output.seek(0)
            return output.read(LONGEST_OUTPUT).decode(errors="replace").removesuffix("\n")
    except (OSError, subprocess.SubprocessError):
        return None
