"""Whole jobs whose run and checkpoints are in a real bucket, and whose disks vanish."""

import os
import re
import runpy
import shutil
import signal
import subprocess
import sys

import yaml

from tests.helpers import curve, run_script
from tests.quiet import ROOT
from tests.servers import wait_for
from tests.training.toys import weights
from trackhub import read_run
from trackhub.mirror.bucket import Bucket

EXAMPLE = ROOT / "examples/preemptible.py"
SOAK = """
    import pathlib, sys
    from tests.soak_buckets import soak

    soak(sys.argv[1], pathlib.Path.cwd(), kills=3, seed=0)
"""


def test_a_short_soak(bucket):
    result = run_script(SOAK, bucket)
    assert "those of an unbroken run" in result.stdout, result.stderr


def test_the_job_of_the_guide_lives_through_a_preemption(bucket, tmp_path, monkeypatch):
    def run_here(place, epochs):
        monkeypatch.setenv("TRACKHUB_RUN_DIR", place)
        monkeypatch.setattr(sys, "argv", [EXAMPLE.name, f"--epochs={epochs}"])
        return weights(runpy.run_path(str(EXAMPLE))["model"])

    manifest = yaml.safe_load(re.search(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text())[1])
    (container,) = manifest["spec"]["template"]["spec"]["containers"]
    assert container["command"] == ["python", EXAMPLE.name]
    pod = {variable["name"]: bucket for variable in container["env"]}
    pod |= {"XDG_CACHE_HOME": str(tmp_path / "pod/cache"), "XDG_STATE_HOME": str(tmp_path / "pod/state")}
    command = [sys.executable, EXAMPLE, "--epochs=100000"]
    with subprocess.Popen(command, env=os.environ | pod, stderr=subprocess.PIPE, text=True) as job:
        try:
            wait_for(lambda: job.poll() is not None or any(".pt" in name for name in Bucket(bucket).files()))
        finally:
            job.terminate()
        told = job.communicate(timeout=120)[1]
    assert job.returncode == -signal.SIGTERM, told
    shutil.rmtree(tmp_path / "pod")
    stopped = int(re.search(r"stopping on a signal at iteration (\d+)", told)[1])
    assert f"training_checkpoint_{stopped}.pt" in Bucket(bucket).entries("checkpoints")
    killed = read_run(bucket)
    assert killed.status == "killed"

    epochs = stopped // 64 + 2
    assert run_here(bucket, epochs) == run_here("unbroken", epochs)
    resumed, unbroken = read_run(bucket), read_run("unbroken")
    assert (resumed.id, resumed.status) == (killed.id, "finished")
    for key in ("training/loss", "lr/group_0"):  # A job that ends also logs its last step.
        last_point = curve(killed, key)[-1]
        assert last_point[0] == stopped
        assert curve(resumed, key) == sorted({*curve(unbroken, key), last_point})
