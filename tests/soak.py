"""`make soak`: kill a real trainer at random moments while a real MLflow server stops and starts.

The trainer resumes after its last journaled step, so each point is logged once, and one that MLflow holds twice is
a duplicate. The trainer notes each step and its time in a file of its own, which shows what a kill costs.

Then `tests.soak_checkpoints` kills ranks while they save.
"""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from tests.quiet import stay_on_loopback

TRAINER = """
import itertools, os, sys, time, trackhub
url, delivery = sys.argv[1:]
backends = {"mlflow": {"tracking_uri": url}, "tensorboard": {}}
notes = os.open("logged", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
logger = trackhub.HubLogger(backends, run_dir="run", delivery=delivery, close_timeout=3)
done = trackhub.read_run("run").scalars.get("loss")
print(flush=True)
for step in itertools.count(int(done.steps[-1]) + 1 if done else 1):
    logger.log_metrics({"loss": step, "life": os.getpid()}, step)
    os.write(notes, f"{os.getpid()} {step} {time.time()}\\n".encode())
    time.sleep(0.005)
"""


def unsteady(server, rng, done, stops):
    while not done.wait(rng.uniform(10, 50)):
        server.stop()
        stops.append(time.time())
        done.wait(rng.uniform(0, 10))
        server.start()


def kill_one(folder, url, rng):
    delivery = rng.choice(["thread"] * 8 + ["process", "manual"])
    command = [sys.executable, "-W", "ignore", "-c", TRAINER, url, delivery]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as trainer:
        if rng.random() < 0.85:  # The others die while they start.
            assert trainer.stdout.readline(), "the trainer did not start"
        time.sleep(rng.uniform(0, 1.6))
        trainer.send_signal(signal.SIGKILL)
        return trainer.pid, time.time()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    stay_on_loopback()

    from tests.backends.readers import read_mlflow, read_tensorboard
    from tests.servers import mlflow_server
    from tests.support import curve, points
    from trackhub import read_run

    rng, done, stops = random.Random(options.seed), threading.Event(), []
    with tempfile.TemporaryDirectory() as name, mlflow_server(folder := Path(name)) as server:
        chaos = threading.Thread(target=unsteady, args=(server, random.Random(rng.random()), done, stops))
        chaos.start()
        try:
            deaths = dict(kill_one(folder, server.url, rng) for _ in range(options.kills))
        finally:
            done.set()
            chaos.join()
        subprocess.run([sys.executable, "-m", "trackhub", "sync", "run", "--timeout=120"], cwd=folder, check=True)
        run = read_run(folder / "run")
        trackers = {"MLflow": read_mlflow(server.url, run), "TensorBoard": read_tensorboard(run.path / "tensorboard")}
        notes = [line.split() for line in (folder / "logged").read_text().splitlines()]

    kept = {(key, *point) for key in run.scalars for point in curve(run, key)}
    ages = [deaths[int(pid)] - float(at) for pid, step, at in notes if ("life", int(step), int(pid)) not in kept]
    print(f"{options.kills} kills, {len(stops)} server stops; the run says {run.status}")
    print(f"points logged: {2 * len(notes):,}; in the journal: {len(kept):,}; damaged lines: {run.damaged_lines}")
    print(f"the oldest lost point was logged {max(ages, default=0) * 1000:.0f} ms before its kill")
    sound = max(ages, default=0) < 1
    for label, stored in trackers.items():
        held = Counter((key, *point) for key in stored.scalars for point in points(stored, key))
        missing, duplicated = len(kept - set(held)), held.total() - len(held)
        print(f"{label}: kept {len(held):,}, missing {missing}, duplicated {duplicated}, status {stored.status}")
        sound &= set(held) == kept and not duplicated and stored.status == "killed"
    saves = [sys.executable, "-m", "tests.soak_checkpoints", f"--kills={options.kills}", f"--seed={options.seed}"]
    sys.exit(subprocess.run(saves).returncode or not sound)


if __name__ == "__main__":
    main()
