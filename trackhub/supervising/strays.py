"""Finding the command's Python processes that the import hook cannot reach."""

import os
from collections.abc import Iterator
from contextlib import suppress

import psutil

from trackhub.compat.startup.sitecustomize import FOLDER

_FLAGS_THAT_IGNORE_IT = ("-E", "-I", "-S")


def complaints() -> Iterator[str]:
    """Yield a line for each reason why one of them goes unrecorded."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, IndexError):
            program, *arguments = process.cmdline()
            if not os.path.basename(program).startswith("python") or not (environment := process.environ()):
                continue
            if arguments[0] in _FLAGS_THAT_IGNORE_IT:
                yield f"a Python that is started with {arguments[0]} is not recorded"
            elif FOLDER not in environment.get("PYTHONPATH", "").split(os.pathsep):
                yield "a Python whose PYTHONPATH was replaced is not recorded: write PYTHONPATH=yours:$PYTHONPATH"
