"""Finding the command's Python processes that the import hook cannot reach."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile

import psutil

from trackhub.compat.startup.sitecustomize import FOLDER

_IGNORING_FLAG = re.compile(r"-[bBdiOPqsuvx]*([EIS])")


def complaints() -> Iterator[str]:
    """Yield a line for each reason why one of them goes unrecorded."""
    own = psutil.Process()
    for process in own.children(recursive=True):
        with suppress(psutil.Error, ValueError):
            program, *arguments = words = process.cmdline()
            is_about_to_start = words == own.cmdline()  # Until then, a child looks like its parent.
            if is_about_to_start or not os.path.basename(program).startswith("python"):
                continue
            options = takewhile(lambda word: word.startswith("-"), arguments)
            environment = process.environ()
            if flag := next(filter(None, map(_IGNORING_FLAG.match, options)), None):
                yield f"a Python that is started with -{flag[1]} is not recorded"
            elif environment and FOLDER not in environment.get("PYTHONPATH", "").split(os.pathsep):
                yield "a Python whose PYTHONPATH was replaced is not recorded: write PYTHONPATH=yours:$PYTHONPATH"
