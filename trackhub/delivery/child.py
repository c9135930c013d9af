"""The process behind `delivery="process"`: it follows a run, and delivers the rest once the logger has ended or died.

Its argument is the run folder. The rest of its order comes as JSON on standard input.
"""

import json
import os
import signal
import sys
import time

from trackhub.backends.identity import taker_of
from trackhub.delivery.failures import describe
from trackhub.delivery.sync import FOLLOW_POLL, ExitCode, Sync
from trackhub.delivery.target import Target
from trackhub.journal.folder import RunFolder
from trackhub.support.notices import tell


def main() -> ExitCode:
    # A scheduler signals every process of the job, and this one must see the trainer out.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # So does a tracker's Stop button, through its SDK.
    order = json.load(sys.stdin)
    for variable, taker in order["takers"].items():
        taker_of(variable, taker)
    folder = RunFolder(sys.argv[1])
    targets = []
    for name, options in order["backends"]:
        try:
            target = Target.named(name, options)
            target.build()
        except (ValueError, TypeError, ImportError) as error:
            tell(describe(error))
        else:
            targets.append(target)
    if not _wait_for_run(folder, order["run_id"], order["parent"]):
        return ExitCode.LEFT
    sync = Sync(folder, targets)
    sync.follow()
    while _wait_for_run(folder, order["run_id"], order["parent"]):
        if not folder.has_writer() and (folder.path / "writer.lock").exists():
            code = sync.finish(order["timeout"])
            return code if len(targets) == len(order["backends"]) else ExitCode.MISTAKE
        time.sleep(FOLLOW_POLL)
    return ExitCode.LEFT


def _wait_for_run(folder: RunFolder, run_id: str, parent: int) -> bool:
    """Return whether the folder holds the run. If it is gone, wait for as long as its logger may make it again."""
    while True:
        try:
            if (folder.path / "writer.lock").exists():
                return folder.read_manifest().id == run_id
        except FileNotFoundError:
            pass
        if os.getppid() != parent:
            return False
        time.sleep(FOLLOW_POLL)


if __name__ == "__main__":
    sys.exit(main())
