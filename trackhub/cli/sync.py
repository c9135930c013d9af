"""Send trackers what they are missing of a run, or sync the run into a new one.

Exit code: 0 when all has arrived; 1 when something is left to send; 2 for a mistake in the command; 3 when all was sent
but some points were rejected, unreadable, or of a kind that the tracker has no form for.
"""

import argparse
import json
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from trackhub.backends.discovery import BACKENDS
from trackhub.checkpoints.outbox import send_left
from trackhub.cli.common import runs_at
from trackhub.delivery.configured import chosen_backends, configured_stored_target, default_options
from trackhub.delivery.cursor import Cursor, CursorStore
from trackhub.delivery.sync import FOLLOW_POLL, ExitCode, Sync
from trackhub.delivery.target import Target
from trackhub.delivery.trust import is_trusted
from trackhub.journal.folder import RunFolder, StoredTarget, find_runs
from trackhub.settings import read_settings
from trackhub.support.notices import BackgroundThread, printable, tell
from trackhub.support.paths import StrPath
from trackhub.support.urls import local_path, typed_path, url_of

TERMINAL_REFRESH = 0.2
LOG_REFRESH = 10.0


class _NoBackendError(Exception):
    """Neither the command nor the run says where to send it."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("runs", nargs="*", metavar="RUN", help="run folders, or folders that hold some (default: the root)")
    add("--to", action="append", default=[], metavar="NAME", help="a backend; by default those that the run names")
    add(
        "--option", action="append", default=[], metavar="KEY=VALUE", help="an option; NAME.KEY=VALUE picks the backend"
    )
    add("--follow", action="store_true", help="keep up with a live run, and end when it does")
    add("--timeout", type=float, default=30.0, metavar="SECONDS", help="give up after this long without progress (30)")
    add("--restart", action="store_true", help="send everything again, from the start")
    add("--verify", action="store_true", help="ask each tracker whether it still has the run; if not, send it again")
    add("--trust", action="store_true", help="send your credentials to whichever server a run folder names")
    add("--dry-run", action="store_true", help="only show where each run would be sent")


def run(arguments: argparse.Namespace) -> int:
    """Send the runs. Returns the exit code."""
    for name in arguments.to:
        try:
            BACKENDS.named(name)
        except TypeError as error:  # The entry point is no backend.
            raise ValueError(str(error)) from None
    if not arguments.timeout >= 0:
        raise ValueError(f"--timeout must be a number of seconds, 0 or more, not {arguments.timeout}")
    sent_checkpoints = [] if arguments.dry_run else _send_checkpoints(arguments.runs)
    is_something_left = not all(sent_checkpoints)
    try:
        folders = runs_at(arguments.runs)
    except FileNotFoundError:
        if not sent_checkpoints or len(arguments.runs) > 1:
            raise
        folders = []  # It is a folder of checkpoints alone.
    except ConnectionError as error:  # The trackers can still get what this machine has.
        tell(str(error))
        folders = [folder for path in arguments.runs or [read_settings().root_folder] for folder in find_runs(path)]
        is_something_left = True
    failures = [(path, code) for path, code in _send_runs(folders, arguments) if code is not ExitCode.ARRIVED]
    if len(folders) > 1 and not arguments.dry_run:
        up_to_date = {folder.path for folder in folders} - {path for path, _ in failures}
        tell(f"{len(up_to_date)} of {len(folders)} runs are up to date")
    if is_something_left:
        return ExitCode.LEFT
    return min((code for _, code in failures), default=ExitCode.ARRIVED)


def _send_runs(folders: list[RunFolder], arguments: argparse.Namespace) -> list[tuple[Path, ExitCode]]:
    """Send each run, and return how it went. A run may have several outcomes."""
    codes: list[tuple[Path, ExitCode]] = []
    followed: dict[Sync, bool] = {}
    without_backend: list[Path] = []
    for folder in folders:
        try:
            sync, has_every_target = _prepare(folder, arguments)
        except _NoBackendError:
            without_backend.append(folder.path)
            codes.append((folder.path, ExitCode.MISTAKE))
            continue
        except (ValueError, TypeError, ImportError, OSError) as error:  # One bad run must not hold up the others.
            tell(str(error))
            codes.append((folder.path, ExitCode.MISTAKE))
            continue
        if not has_every_target:
            codes.append((folder.path, ExitCode.MISTAKE))
        if sync is None:
            continue
        if arguments.follow and folder.has_writer():
            sync.follow()
            followed[sync] = has_every_target
        else:
            codes.append((folder.path, _finish(sync, arguments.timeout, has_every_target)))
    if without_backend:
        _tell_of_no_backend(without_backend)
    while followed:
        time.sleep(FOLLOW_POLL)
        for sync in [sync for sync in followed if not sync.folder.has_writer()]:
            codes.append((sync.folder.path, _finish(sync, arguments.timeout, followed.pop(sync))))
    return codes


def _send_checkpoints(places: list[StrPath]) -> list[bool]:
    """Send what jobs on this machine could not put into these buckets, and return for each job whether that worked."""
    urls = [url_of(local_path(place, "RUN")) for place in places or [read_settings().root_folder]]
    try:
        return [is_sent for url in urls if url for is_sent in send_left(url)]
    except OSError as error:
        tell(f"checkpoints are left to send: {error}")
        return [False]


def _prepare(folder: RunFolder, arguments: argparse.Namespace) -> tuple[Sync | None, bool]:
    """Print where the run goes. Returns its sync, if there is one to do, and whether every target could be built."""
    targets, options = _targets(folder, arguments)
    for target in targets:
        tell(f"{typed_path(folder.path)} -> {target}")
    trusted = [target for target in targets if arguments.trust or _is_trusted(target, options[target.name])]
    if arguments.dry_run:
        return None, True
    built = [target for target in trusted if _can_build(target)]
    has_way = built or folder.mirror is not None
    sync = Sync(folder, built, restart=arguments.restart, verify=arguments.verify) if has_way else None
    return sync, len(built) == len(targets)


def _targets(folder: RunFolder, arguments: argparse.Namespace) -> tuple[list[Target], dict[str, dict[str, Any]]]:
    """Return where the run goes, and by backend the options that the command gives."""
    manifest = folder.read_manifest()
    stored = manifest.backends
    chosen = []
    for name in arguments.to:
        chosen += [item for item in stored if item.backend == name] or [StoredTarget(name, {})]
    begun = CursorStore(folder, manifest.id).read_all()
    chosen = chosen or stored or _begun_in_settings(begun)
    if not chosen and folder.mirror is None:  # Otherwise there is the bucket to send to.
        raise _NoBackendError
    options = _parse_options(arguments.option, {item.backend for item in chosen})
    targets = [configured_stored_target(item, options[item.backend], begun) for item in chosen]
    return list({target.id: target for target in targets}.values()), options


def _begun_in_settings(begun: Mapping[str, Cursor]) -> list[StoredTarget]:
    """Return the backends of the settings that an earlier `--to` has sent the run to. It is never sent to others."""
    configured = [StoredTarget(name, {}) for name in chosen_backends(read_settings())] if begun else []
    return [item for item in configured if configured_stored_target(item, {}, begun).id_among(begun) in begun]


def _tell_of_no_backend(paths: list[Path]) -> None:
    first, *others = map(typed_path, paths)
    subject = f"{first} and {len(others):,} more name" if others else f"{first} names"
    tell(f"{subject} no backend: choose one with --to")


def _is_trusted(target: Target, overrides: dict[str, Any]) -> bool:
    if is_trusted(target, default_options(target.name), overrides):
        return True
    tell(
        f"{target} is left out, since it would get your credentials: your settings do not name it, and your loggers "
        "have not used it. Pass --trust to deliver there, or name your own server with --option."
    )
    return False


def _can_build(target: Target) -> bool:
    try:
        target.build()
    except (ValueError, TypeError, ImportError) as error:
        tell(str(error))
        return False
    return True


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


def _finish(sync: Sync, timeout: float, has_every_target: bool) -> ExitCode:
    with _progress_bar(sync):
        code = sync.finish(timeout)
    if code is ExitCode.ARRIVED and has_every_target:
        tell(f"{typed_path(sync.folder.path)} is up to date")
    return code


@contextmanager
def _progress_bar(sync: Sync) -> Iterator[None]:
    """Show how far a sync has got, once it has taken a while. In a log file, that is a line now and then."""
    interval = TERMINAL_REFRESH if sys.stderr.isatty() else LOG_REFRESH
    ended = threading.Event()

    def show() -> None:
        if ended.wait(interval):
            return
        total = sync.bytes_left()
        layout = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}]"
        with tqdm(total=total, desc=printable(sync.folder.path.name), bar_format=layout, disable=not total) as bar:
            has_ended = False
            while not has_ended:
                has_ended = ended.wait(interval)
                bar.update(max(0, total - sync.bytes_left() - bar.n))

    thread = BackgroundThread("progress", show)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(1)
