"""How long opening a logger holds its caller, with provenance and without."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median


def make_repository(folder, files):
    """Commit so many files, and then edit one in a hundred."""
    paths = [Path(folder, f"package_{index % 100}", f"module_{index}.py") for index in range(files)]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"NAME = {path.stem!r}\n")
    identity = ["-c", "user.name=bench", "-c", "user.email=bench@example.invalid", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run(["git", "-C", folder, *identity, "-c", "gc.auto=0", *words], check=True, capture_output=True)
    for path in paths[::100]:
        path.write_text("EDITED = True\n")
    return {}


def open_loggers(repository, provenance, count=6):
    from trackhub import HubLogger, read_run

    sys.modules["__main__"].__file__ = f"{repository}/train.py"  # The repository is the script's.
    seconds = []
    for _ in range(count):
        started = time.perf_counter()
        logger = HubLogger(provenance=provenance)
        seconds.append(time.perf_counter() - started)
        logger.close()
        if provenance and "+EDITED" not in read_run(logger.run_dir).provenance[0]["diff"]:
            sys.exit("the run lacks its diff")
    return {"first": seconds[0], "later": median(seconds[1:])}
