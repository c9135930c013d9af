"""`make soak`: kill a real trainer at random moments while a real MLflow server stops and starts.

The trainer resumes after its last journaled step, or now and then from an earlier one, so that the trackers must be
corrected. In the end each must hold what `read_run` shows, and nothing twice. The trainer notes each step and its
time in a file of its own, which shows what a kill costs. Its media are made from the step's number, so that a torn or
mixed-up file shows. Each trainer has a child that logs too, and meanwhile other jobs join the run and are killed.

Then `tests.soak_checkpoints` kills ranks while they save, and `tests.soak_buckets` takes a job's machine away.
"""

import argparse
import io
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import wave
from collections import Counter
from pathlib import Path

import av
import numpy as np
from PIL import Image

from tests.quiet import stay_on_loopback

TRAINER = """
import itertools, os, sys, time, numpy, trackhub
url, delivery, back = sys.argv[1:4]
life, pid = int(sys.argv[4]), os.getpid()
backends = {"mlflow": {"tracking_uri": url}, "tensorboard": {}, "trackio": {"project": "soak"}}
notes = os.open("logged", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
logger = trackhub.HubLogger(backends, run_dir="run", delivery=delivery, close_timeout=3)
done = trackhub.read_run("run").scalars.get("loss")
last = int(done.steps[-1]) if done else 0
if 0 < int(back) < last:
    last -= int(back)
    logger.rewind(last, key="loss")
print(flush=True)
if not os.fork():
    for step in itertools.takewhile(lambda step: os.getppid() == pid, itertools.count()):
        logger.log_metrics({f"child/{life}": step}, step)
        time.sleep(0.02)
    os.kill(os.getpid(), 9)
for step in itertools.count(last + 1):
    logger.log_metrics({"loss": step, "life": life}, step)
    if step % 50 == 0:
        noise = numpy.random.default_rng([life, step]).integers(256, size=(4, 64, 64, 3), dtype="uint8")
        logger.log_image(f"image-{life}", noise[0], step)
        logger.log_table(f"table-{life}", [{"step": step}], step)
        logger.log_audio(f"audio-{life}", numpy.zeros(step % 1000 + 100), step)
        logger.log_video(f"video-{life}", noise, step)
    os.write(notes, f"{life} {step} {time.time()}\\n".encode())
    time.sleep(0.005)
"""
GUEST = """
import itertools, os, sys, time, trackhub
life = int(sys.argv[1])
notes = os.open("logged", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
guest = trackhub.HubLogger(run_dir="run", if_exists="join")
for step in itertools.count():
    guest.log_metrics({"guest": life}, step)
    os.write(notes, f"{life} {step} {time.time()}\\n".encode())
    time.sleep(0.02)
"""
LIVES = itertools.count(1)
"""Numbers for the processes. On a busy machine a pid comes round again."""


def kill_guests(folder, rng, done, deaths):
    while not done.is_set():
        life = next(LIVES)
        with subprocess.Popen([sys.executable, "-W", "ignore", "-c", GUEST, str(life)], cwd=folder) as guest:
            done.wait(rng.uniform(0, 15))
            guest.kill()
            deaths[life] = time.time()


def unsteady(server, rng, done, stops):
    while not done.wait(rng.uniform(10, 50)):
        server.stop()
        stops.append(time.time())
        done.wait(rng.uniform(0, 10))
        server.start()


def kill_one(folder, url, rng):
    delivery = rng.choice(["thread"] * 8 + ["process", "manual"])
    back, life = rng.choice([0] * 9 + [80]), next(LIVES)
    command = [sys.executable, "-W", "ignore", "-c", TRAINER, url, delivery, str(back), str(life)]
    with (
        (folder / "errors").open("w") as errors,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=errors) as trainer,
    ):
        if rng.random() < 0.85:  # The others die while they start.
            assert trainer.stdout.readline(), (folder / "errors").read_text()
        time.sleep(rng.uniform(0, 1.6))
        trainer.send_signal(signal.SIGKILL)
        return life, time.time()


def is_whole(kind, item):
    if kind == "images":
        noise = np.random.default_rng([int(item.key[6:]), item.step]).integers(256, size=(4, 64, 64, 3), dtype="uint8")
        return np.array_equal(Image.open(item.path), noise[0])
    if kind == "tables":
        return item.rows == [[item.step]]
    if kind == "audio":
        with wave.open(str(item.path)) as sound:
            return len(sound.readframes(2000)) == (item.step % 1000 + 100) * sound.getsampwidth()
    with av.open(str(item.path)) as video:
        return len(list(video.decode(video=0))) == 4


def check_media(run, mlflow, tensorboard):
    """Print what became of the media, and return whether all that the journal has is whole and arrived once."""
    kinds = ("images", "tables", "audio", "videos")
    kept = {kind: [item for items in getattr(run, kind).values() for item in items] for kind in kinds}
    broken = sum(not is_whole(kind, item) for kind in kinds for item in kept[kind])
    print("media in the journal:", *(f"{len(kept[kind]):,} {kind}," for kind in kinds), f"{broken} broken")

    def contents(*kinds):
        return Counter(Path(item.path).read_bytes() for kind in kinds for item in kept[kind])

    def pixels(files):
        return Counter(Image.open(io.BytesIO(file)).tobytes() for file in files)

    tables = [json.loads(content)["data"] for path, content in mlflow.files.items() if path.startswith("tables/")]
    files = Counter(content for path, content in mlflow.files.items() if path.startswith("files/"))
    pngs = Counter(image for image in tensorboard.images if image.startswith(b"\x89PNG"))
    arrived = {
        "MLflow has each table once": sorted(tables) == sorted(table.rows for table in kept["tables"]),
        "MLflow has each image once": pixels(mlflow.images) == pixels(contents("images").elements()),  # It re-encodes.
        "MLflow has each sound and video once": files == contents("audio", "videos"),
        "TensorBoard has each image once": all(pngs[image] == 1 for image in contents("images")),
        "TensorBoard has each video": len(tensorboard.images) - pngs.total() >= len(kept["videos"]),
    }
    for claim, holds in arrived.items():
        print(f"{claim}: {holds}")
    return all(kept.values()) and not broken and all(arrived.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only-loggers", action="store_true", help="leave out the checkpoints and the bucket")
    options = parser.parse_args()
    stay_on_loopback()
    os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"

    from tests.backends.readers import read_mlflow, read_tensorboard, read_trackio
    from tests.helpers import curve, points
    from tests.servers import mlflow_server
    from trackhub import read_run

    rng, done, stops = random.Random(options.seed), threading.Event(), []
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"If this fails, its files stay in {folder}")
    with mlflow_server(folder) as server:
        guests = {}
        chaos = [
            threading.Thread(target=unsteady, args=(server, random.Random(rng.random()), done, stops)),
            threading.Thread(target=kill_guests, args=(folder, random.Random(rng.random()), done, guests)),
        ]
        for thread in chaos:
            thread.start()
        try:
            deaths = dict(kill_one(folder, server.url, rng) for _ in range(options.kills))
        finally:
            done.set()
            for thread in chaos:
                thread.join()
        subprocess.run([sys.executable, "-m", "trackhub", "sync", "run", "--timeout=120"], cwd=folder, check=True)
        run = read_run(folder / "run")
        mlflow, tensorboard = read_mlflow(server.url, run, artifacts=True), read_tensorboard(run.path / "tensorboard")
        trackio, everything = read_trackio("soak", run.id), read_run(run.path, superseded=True)
        sound = check_media(run, mlflow, tensorboard)
        notes = [line.split() for line in (folder / "logged").read_text().splitlines()]

    kept = {(key, *point) for key in run.scalars for point in curve(run, key)}
    noted = {(value, step) for key in ("life", "guest") for step, value in curve(everything, key)}
    deaths |= guests
    ages = [deaths[int(life)] - float(at) for life, step, at in notes if (int(life), int(step)) not in noted]
    print(f"{options.kills} owners and {len(guests)} guests killed, {len(stops)} server stops; the run is {run.status}")
    print(f"steps logged: {len(notes):,}; in the journal: {len(noted):,}; damaged lines: {run.damaged_lines}")
    print(f"the oldest lost point was logged {max(ages, default=0) * 1000:.0f} ms before its kill")
    sound &= max(ages, default=0) < 1
    for label, stored in {"MLflow": mlflow, "TensorBoard": tensorboard, "Trackio": trackio}.items():
        held = Counter((key, *point) for key in stored.scalars for point in points(stored, key))
        missing, duplicated = len(kept - set(held)), held.total() - len(held)
        counts = f"kept {len(held):,}, missing {missing}, superseded {len(set(held) - kept)}, duplicated {duplicated}"
        print(f"{label}: {counts}, status {stored.status}")
        sound &= set(held) == kept and not duplicated and stored.status == "killed"
    if sound:
        shutil.rmtree(folder)
    if options.only_loggers:
        sys.exit(not sound)
    saves = [sys.executable, "-m", "tests.soak_checkpoints", f"--kills={options.kills}", f"--seed={options.seed}"]
    buckets = [sys.executable, "-m", "tests.soak_buckets", f"--kills={options.kills // 2}", f"--seed={options.seed}"]
    codes = [subprocess.run(command).returncode for command in (saves, buckets)]
    sys.exit(any(codes) or not sound)


if __name__ == "__main__":
    main()
