"""What a run in a bucket costs, on a real SeaweedFS: the step's time, requests, objects and bytes."""

import os
import time
from statistics import median

from benchmarks.harness import cleanup, measure, options, scratch, show
from tests.servers import FaultyProxy, S3Server

RUNS = 1000


def buckets():
    server = cleanup.enter_context(S3Server(scratch()))
    os.environ.update(server.environment)
    _step()
    proxy = cleanup.enter_context(FaultyProxy(server.port))
    os.environ["AWS_ENDPOINT_URL"] = proxy.url
    _writing(server, proxy)
    _listing(server, proxy)


def _step():
    def added(root):
        samples = measure("buckets.logging", root=root)
        return [100 * (sample["working"] + sample["waiting"]) / sample["bare"] for sample in samples]

    pairs = [(added("runs"), added("s3://lab/steps")) for _ in range(options.rounds)]
    for label, rounds in zip(("a local folder", "a bucket"), zip(*pairs, strict=True), strict=True):
        show(f"Logging adds, with the run in {label}", [sample for samples in rounds for sample in samples], "%")


def _writing(server, proxy):
    def pieces():
        return sum(method == "PUT" for method, *_ in proxy.exchanges)

    times = []
    proxy.fault = lambda path, body: times.append(time.time())
    start, end = measure("buckets.write", url="s3://lab/minutes", seconds=120)["times"]
    show("Requests a minute, over two minutes", [sum(start < at < end for at in times) / 2], "", most=15)

    proxy.exchanges.clear()
    result = measure("buckets.write", url="s3://lab/long", seconds=120, interval=0.01)
    note = f"over {pieces():,} pieces, at one every 9 s"
    show("Requests a minute in a long run", [len(proxy.exchanges) / pieces() * 60 / 9], "", most=15, note=note)
    sent = sum(exchange[2] for exchange in proxy.exchanges)
    show(
        "  bytes sent for each byte of the journal", [sent / result["journal"]], "", note=f"{result['journal']:,} bytes"
    )
    show("  objects at the end", [len(server.store.find("lab/long"))], "")


def _listing(server, proxy):
    measure("buckets.write", url="s3://lab/one", seconds=1)
    objects = server.store.cat(server.store.find("lab/one"))
    copies = {
        name.replace("one", f"sweep/{run}", 1): content for name, content in objects.items() for run in range(RUNS)
    }
    server.store.pipe(copies, batch_size=16)
    for command in ("ls", "compare"):
        os.environ["XDG_CACHE_HOME"] = str(scratch())
        for label in (f"{command} on {RUNS:,} runs, requests a run", "  again"):
            proxy.exchanges.clear()
            seconds = measure("scale.command", words=[command, "s3://lab/sweep"])["seconds"]
            note = f"{seconds:.1f} s, {median(exchange[3] for exchange in proxy.exchanges):,.0f} bytes each"
            show(label, [len(proxy.exchanges) / RUNS], "", most=5, note=note)


def logging(root):
    from benchmarks import overhead
    from trackhub.mirror import copy

    os.environ["TRACKHUB_ROOT"] = root
    copy.INTERVAL = 3.0  # Three times the usual work, so that each timed stretch has a piece in it.
    return overhead.logging(4, ["tensorboard"])


def write(url, seconds, interval=None):
    from benchmarks.workloads import SCALARS
    from trackhub import HubLogger
    from trackhub.mirror import copy, worker

    if interval:
        copy.INTERVAL = worker.POLL = interval
    with HubLogger(run_dir=url, provenance=False) as logger:
        time.sleep(2 * copy.INTERVAL / 9)  # The requests of opening are not counted.
        logger.set_goal(next(iter(SCALARS)), "min")
        start, step = time.time(), 0
        while time.time() < start + seconds:
            logger.log_metrics({key: value / (step + 1) for key, value in SCALARS.items()}, step := step + 1)
            time.sleep(0.002)
    return {"times": [start, start + seconds], "journal": (logger.run_dir / "journal/0001.jsonl").stat().st_size}
