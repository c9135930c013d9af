"""What a job tells the process that delivers for it. Orders travel through a pipe, since options can hold secrets."""

import json
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import msgspec

from trackhub.backends.identity import holder_of
from trackhub.delivery.target import Target, plain_options
from trackhub.journal.folder import RunFolder

CHILD_ARGUMENTS = ("-P", "-m", "trackhub.delivery.child")


class OrderedTarget(msgspec.Struct):
    """A target, with all that it takes to build it in another process."""

    name: str
    options: dict[str, Any]
    location: dict[str, Any]
    twin: int
    destination: str
    holder: str | None
    """The run that has taken the tracker's run which the location names."""


class Deliver(msgspec.Struct, tag=True):
    """Deliver the rest of an attempt, and its status."""

    folder: str
    attempt: str
    targets: list[OrderedTarget]
    timeout: float
    run_id: str
    follows: int | None = None
    """The process that is still logging, if the run is to be followed until that has ended it."""


class Settle(msgspec.Struct, tag=True):
    """Deliver the rest of the attempts that have left these notes behind."""

    notes: list[str]
    servers: list[tuple[str, dict[str, str]]]
    """The backends of the job that has found them, each with its address."""


def order_for(
    folder: RunFolder, run_id: str, attempt: str, targets: Sequence[Target], timeout: float, follows: int | None = None
) -> Deliver:
    """Return the order for these targets, without the options that are live objects."""
    ordered = []
    for target in targets:
        options, location = plain_options(target.options), plain_options(target.location)
        holder = holder_of(target.kind, location, run_id if follows else None)  # A stand-in may never be needed.
        ordered.append(OrderedTarget(target.name, options, location, target.twin, target.destination, holder))
    return Deliver(str(folder.path), attempt, ordered, timeout, run_id, follows)


def as_line(order: Deliver | Settle) -> bytes:
    """Return an order as the child reads it. A path need not be UTF-8, so all but ASCII is escaped."""
    return f"{json.dumps(msgspec.to_builtins(order))}\n".encode()


def from_line(line: bytes) -> Deliver | Settle:
    """Return the order that `as_line` was given."""
    order: Deliver | Settle = msgspec.convert(json.loads(line), Deliver | Settle)
    return order


def start_child(order: Deliver | Settle, *, is_silent: bool = False) -> subprocess.Popen[bytes]:
    """Start a process that carries out the order. It must outlive this one, so it shares no terminal's signals."""
    output = subprocess.DEVNULL if is_silent else None
    command = [sys.executable, *CHILD_ARGUMENTS]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True)
    assert child.stdin
    with child.stdin as pipe:
        pipe.write(as_line(order))
    return child
