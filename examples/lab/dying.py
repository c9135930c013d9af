"""A job that dies as you ask, to try out the commands that say why.

trackhub exec -- python dying.py crash   # or: error, memory, preempted
trackhub ls                              # which runs have died
trackhub show crash                      # of what, and at which step
trackhub show crash --console            # what it printed last
"""

import ctypes
import os
import signal
import sys

import trackhub

how = sys.argv[1]
with trackhub.HubLogger(run_dir=f"runs/{how}") as logger:
    for step in range(1, 21):
        logger.log_metrics({"training/loss": 1 / step}, step)
    print("loading the next shard")
    logger.flush()
    if how == "error":
        raise OSError("shard 7 is missing")
    if how == "crash":
        ctypes.string_at(0)
    os.kill(os.getpid(), {"memory": signal.SIGKILL, "preempted": signal.SIGTERM}[how])
