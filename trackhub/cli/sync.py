"""Send trackers what they are missing of a run, or replay the run into a new one.

Exit code: 0 when all has arrived; 1 when something is left to send; 2 for a mistake in the command; 3 when all was sent
but some points were rejected or damaged.
"""

import argparse
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from trackhub.cli.common import runs_at
from trackhub.support.notices import tell

if TYPE_CHECKING:
    from trackhub.delivery.modes import ThreadDelivery
    from trackhub.delivery.target import Target
    from trackhub.journal.folder import RunFolder

ARRIVED, LEFT, MISTAKE, REJECTED = range(4)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="run folders, or folders that hold some")
    add("--to", action="append", default=[], metavar="NAME", help="a backend; by default those that the run names")
    add(
        "--option", action="append", default=[], metavar="KEY=VALUE", help="an option; NAME.KEY=VALUE picks the backend"
    )
    add("--follow", action="store_true", help="keep up with a live run, and end when it does")
    add("--timeout", type=float, default=30.0, metavar="SECONDS", help="give up after this long without progress (30)")
    add("--restart", action="store_true", help="send everything again, from the start")
    add("--dry-run", action="store_true", help="only show where each run would be sent")
    add("--as-child", action="store_true", help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> int:
    from trackhub.backends.discovery import BACKENDS
    from trackhub.delivery.modes import ThreadDelivery

    if arguments.as_child:  # A scheduler signals every process of the job, and this one must see the trainer out.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for name in arguments.to:
        BACKENDS.named(name)
    codes: list[int] = []
    followed = []
    for folder in runs_at(arguments.runs):
        try:
            targets = _targets(folder, arguments)
            for target in [] if arguments.as_child else targets:
                tell(f"{os.path.relpath(folder.path)} -> {target}")
            if arguments.dry_run:
                continue
            delivery = ThreadDelivery(list(_buildable(targets, codes)))
            delivery.hire(folder, restart=arguments.restart)
        except (ValueError, TypeError, ImportError, OSError) as error:  # One bad run must not hold up the others.
            tell(str(error))
            codes.append(MISTAKE)
            continue
        if arguments.follow and folder.has_writer():
            for worker in delivery.workers:
                worker.start()
            followed.append(delivery)
        else:
            codes.append(_finish(delivery, arguments))
    while followed:
        time.sleep(0.2)
        for delivery in [delivery for delivery in followed if not delivery.folder.has_writer()]:
            followed.remove(delivery)
            codes.append(_finish(delivery, arguments))
    return min(set(codes) - {ARRIVED}, default=ARRIVED)


def _targets(folder: "RunFolder", arguments: argparse.Namespace) -> list["Target"]:
    from trackhub.delivery.target import Target
    from trackhub.journal.folder import StoredTarget

    stored = folder.read_manifest().backends
    if arguments.as_child:
        return [Target.named(name, options) for name, options in json.load(sys.stdin)]
    if arguments.to:
        named = ([item for item in stored if item.backend == name] or [StoredTarget(name, {})] for name in arguments.to)
        stored = [item for items in named for item in items]
    if not stored:
        raise ValueError(f"{folder.path} names no backend: choose one with --to")
    options = _parse_options(arguments.option, {item.backend for item in stored})
    targets = [Target.from_stored(item, options[item.backend]) for item in stored]
    return list({target.id: target for target in targets}.values())


def _buildable(targets: list["Target"], codes: list[int]) -> Iterator["Target"]:
    for target in targets:
        try:
            target.build()
        except (ValueError, TypeError, ImportError) as error:
            tell(str(error))
            codes.append(MISTAKE)
        else:
            yield target


def _parse_options(pairs: list[str], backends: set[str]) -> dict[str, dict[str, Any]]:
    options: dict[str, dict[str, Any]] = {name: {} for name in backends}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        name, dot, key = key.rpartition(".")
        if not equals or not key:
            raise ValueError("an --option must have the form KEY=VALUE")
        if name not in backends and (dot or len(backends) > 1):
            raise ValueError(f"say which backend {key!r} is for, as NAME.{key}=...: {' or '.join(sorted(backends))}")
        options[name or min(backends)][key] = _parse_value(text)
    return options


def _parse_value(text: str) -> Any:
    """JSON's lists, objects, quoted strings and constants are read as such. Digits stay text, as ids and names must."""
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return text if type(value) in (int, float) else value


def _finish(delivery: "ThreadDelivery", arguments: argparse.Namespace) -> int:
    with _progress_bar(delivery, hidden=arguments.as_child):
        delivery.close(arguments.timeout)
    if not all(worker.complete for worker in delivery.workers):
        return LEFT
    if not arguments.as_child and delivery.workers:
        tell(f"{os.path.relpath(delivery.folder.path)} is up to date")
    return REJECTED if any(worker.courier.cursor.rejected for worker in delivery.workers) else ARRIVED


@contextmanager
def _progress_bar(delivery: "ThreadDelivery", *, hidden: bool) -> Iterator[None]:
    from tqdm import tqdm

    from trackhub.journal.reader import bytes_after

    def left() -> int:
        cursors = [worker.courier.cursor for worker in delivery.workers]
        return sum(bytes_after(delivery.folder, at) for cursor in cursors for at in (cursor.values, cursor.media))

    def advance() -> None:
        finished = False
        while not finished:
            finished = ended.wait(0.2 if sys.stderr.isatty() else 10)
            bar.update(max(0, total - left() - bar.n))

    total, ended = left(), threading.Event()
    layout = "{percentage:3.0f}%|{bar}| [{elapsed}<{remaining}]"
    with tqdm(total=total, bar_format=layout, disable=hidden or not total) as bar:
        (thread := threading.Thread(target=advance, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
