"""Processes that share a bucket and no disk."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

from tests.helpers import run_script, start_script

INTERVAL, LEASE = 0.3, 4.0
PRELUDE = """
import json, os, sys, time
import numpy as np
import trackhub
from trackhub.mirror import copy

copy.INTERVAL, copy.LEASE = {interval}, {lease}
url = sys.argv[1]

def say(*words):
    print(*words, flush=True)

def log(logger, steps, key="loss", times=1):
    for step in steps:
        logger.log_metrics({{key: step * times}}, step)
"""


class Machine:
    """Its scripts find the URL in `url`, and send pieces more often than users' do."""

    def __init__(self, name, url, interval=INTERVAL, lease=LEASE, **environment):
        self.url, self.disk = url, Path(name).absolute()
        self.prelude = PRELUDE.format(interval=interval, lease=lease)
        self.folders = {"XDG_CACHE_HOME": f"{self.disk}/cache", "XDG_STATE_HOME": f"{self.disk}/state"} | environment

    def start(self, source, *arguments):
        """Start a script, and wait for its first line."""
        process = start_script(self.prelude + textwrap.dedent(source), self.url, *arguments, env=self._environment)
        process.first_line = process.stdout.readline()
        assert process.first_line, process.stderr.read()
        return process

    def run(self, source, *arguments):
        result = run_script(self.prelude + textwrap.dedent(source), self.url, *arguments, env=self._environment)
        assert result.returncode == 0, result.stderr
        return result

    def command(self, *words):
        command = [sys.executable, "-m", "trackhub", *words]
        return subprocess.run(command, env=self._environment, capture_output=True, text=True, timeout=300)

    def vanish(self, process):
        for child in psutil.Process(process.pid).children(recursive=True):
            child.kill()
        process.kill()
        process.communicate()
        shutil.rmtree(self.disk)

    @property
    def _environment(self):
        return os.environ | self.folders


def tell(process, line=""):
    """Let a script that waits for input go on, and return its next line."""
    process.stdin.write(f"{line}\n")
    process.stdin.flush()
    return process.stdout.readline().strip() or process.stderr.read()
