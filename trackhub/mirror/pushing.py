"""Making a chain's next piece, from what this machine has and the chain lacks."""

import itertools
import re
import time
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

from trackhub.journal.folder import CACHE_FOLDER, FORMAT, OVERVIEW
from trackhub.mirror.files import Files, LocalLog, folder_of, read_files
from trackhub.mirror.pieces import (
    LARGEST_PIECE,
    OWNER,
    Extent,
    Head,
    Index,
    Log,
    Note,
    encode_index,
    is_segment,
    parse_name,
    piece_name,
    pieces_to_absorb,
)
from trackhub.mirror.remote import Remote

GROWTH = 8
GROWTH_AT_THE_END = 2
SMALL_FETCH = 1 << 18
SMALL_OVERVIEW = 1 << 14
"""A larger one goes along only with as many bytes of logs, so that following a run costs in proportion to those."""

_BLOB = re.compile(rb'"(blobs/[0-9a-f-]{16,25})/')
_LONGEST_BLOB = 33
_GUESTS_NOTES = ("labels/", "delivery/", "blobs/")

Read = Callable[[LocalLog, int, int], bytes]
"""Returns a range of a log."""


class Draft:
    """The piece that follows `head` in a chain. The owner's has all of the run, and a guest's what no other has."""

    def __init__(self, chain: str, head: Head, remote: Remote, files: Files, writer: str) -> None:
        self.number = head.number + 1
        while remote.objects.get(piece_name(chain, self.number)) == 0:  # An empty piece only takes up its number.
            self.number += 1
        self.name = piece_name(chain, self.number)
        first = head.index.first if head.index.writer == writer else self.number
        self.index = Index(FORMAT, writer, first, time.time(), files.locks, files.runs)
        self.new_blobs: list[str] = []
        """Those that its new lines name."""
        self.is_partial = False
        """Whether there is more to send than one piece takes."""
        self._has_news = False
        self._chain, self._before, self._remote, self._files = chain, head.index, remote, files
        self._content = bytearray()
        self._absorbed: set[str] = set()

    @property
    def is_worth_sending(self) -> bool:
        """Whether it has news. That its writer is still at work is news too, and so is that it no longer is."""
        return self._has_news or self._before.is_at_work or self.index.is_at_work

    def encode(self) -> bytes:
        """Return the object."""
        return bytes(self._content) + encode_index(self.index)

    def add_logs(self, read: Read, *, is_last: bool) -> None:
        """Take in the new lines, and those of the pieces that this one replaces."""
        sent = {key: log.size for key, log in self._remote.logs().items()}
        self.index.logs = logs = self._logs_so_far()
        news = dict(self._new_ranges(sent))
        self._has_news = bool(news) or (self._chain == OWNER and self._remote.has_lost_pieces)
        new_bytes = sum(end - start for start, end in news.values())
        self._absorbed = pieces_to_absorb(
            self._within_reach(new_bytes), new_bytes, GROWTH_AT_THE_END if is_last else GROWTH
        )
        for key, local in self._files.logs.items():
            if key not in logs and key not in news:
                continue
            log = logs.setdefault(key, Log(local.run, local.name, []))
            log.run, log.name = local.run, local.name
            kept = list(itertools.takewhile(self._stays, log.extents))
            start, end = news.get(key, (log.size, log.size))
            if len(kept) < len(log.extents):
                start = log.extents[len(kept)].offset
            with suppress(FileNotFoundError):  # Another machine's lines may be neither here nor there any more.
                content = read(local, start, end) if start < end else b""
                log.extents = [*kept, self._add(content)._replace(offset=start)] if content else log.extents
                seam = max(sent.get(key, 0), start)
                if unseen := content[seam - start :]:
                    cut_name = read(local, max(seam - _LONGEST_BLOB + 1, 0), seam)  # A piece may end anywhere.
                    self.new_blobs += [name.decode() for name in _BLOB.findall(cut_name + unseen)]
        if self._chain == OWNER:
            self.index.runs = self._all_runs()

    def add_notes(self, changed: Collection[tuple[str, str]]) -> None:
        """Take in the small files that have changed here."""
        known = self._remote.notes()
        own = {(run, name): note for run, named in self._before.notes.items() for name, note in named.items()}
        notes = known if self._chain == OWNER else own
        for run, name in changed:
            is_first_manifest = name == "run.json" and OWNER not in self._remote.heads
            if self._chain == OWNER or name.startswith(_GUESTS_NOTES) or is_first_manifest:
                notes[run, name] = Note(known.get((run, name), (0,))[0] + 1, self._files.notes[run, name])
                self._has_news = True
        for (run, name), note in notes.items():
            if self._chain != OWNER or run in ("", *self.index.runs.values()):
                self.index.notes.setdefault(run, {})[name] = note

    def add_overviews(self, overviews: dict[str, bytes], *, is_last: bool) -> None:
        """Keep the overviews of the pieces that stay, and take in those of the runs whose logs are in this one."""
        logs = self.index.logs.values()
        for run in self.index.runs.values():
            before = self._before.overviews.get(run, [])
            kept = self.index.overviews[run] = list(filter(self._stays, before))
            since = kept[-1].piece if kept else ""
            lines = sum(part.size for log in logs if log.run == run for part in log.extents if part.piece > since)
            if run in overviews and (lines or is_last) and not self.is_partial:
                packed = zlib.compress(overviews[run], 1)
                if is_last or len(packed) <= max(SMALL_OVERVIEW, lines):
                    kept[len(kept) - (not lines) :] = [self._add(packed)]
        self.index.overviews = {run: extents for run, extents in self.index.overviews.items() if extents}

    def _add(self, content: bytes) -> Extent:
        self._content += content
        return Extent(self.name, len(self._content) - len(content), len(content))

    def _stays(self, extent: Extent) -> bool:
        """A piece that somebody has deleted is sent again."""
        return extent.piece not in self._absorbed and not (self._chain == OWNER and self._remote.has_lost(extent))

    def _logs_so_far(self) -> dict[str, Log]:
        """Return a copy of the chain's logs. A guest forgets what the owner has taken over."""
        owners = {} if self._chain == OWNER else self._remote.owner.index.logs
        logs: dict[str, Log] = {}
        for key, log in self._before.logs.items():
            extents = [extent for extent in log.extents if key not in owners or extent.end > owners[key].size]
            logs |= {key: Log(log.run, log.name, extents)} if extents else {}
        return logs

    def _new_ranges(self, sent: dict[str, int]) -> Iterator[tuple[str, tuple[int, int]]]:
        room = LARGEST_PIECE
        for key, local in sorted(self._files.logs.items(), key=lambda item: not is_segment(item[1].name)):
            own = self.index.logs[key].size if key in self.index.logs else 0
            start = own if self._chain == OWNER else max(own, sent.get(key, 0))
            if start < local.size and (self._chain == OWNER or not is_segment(local.name)):
                size = min(local.size - start, room)
                room -= size
                self.is_partial = self.is_partial or start + size < local.size
                yield from [(key, (start, start + size))] if size else []

    def _within_reach(self, new_bytes: int) -> dict[str, int]:
        """Return the sizes of the latest pieces. An earlier writer's must be fetched, so only some of those count."""
        sizes = Counter[str]()
        for extent in itertools.chain.from_iterable(log.extents for log in self.index.logs.values()):
            if parse_name(extent.piece):
                sizes[extent.piece] += extent.size
        first = piece_name(self._chain, self.index.first)
        own = new_bytes + sum(size for name, size in sizes.items() if name >= first)
        names = sorted(sizes, reverse=True)
        totals = itertools.accumulate(sizes[name] for name in names)
        return {
            name: sizes[name] for name, total in zip(names, totals, strict=True) if total <= SMALL_FETCH + GROWTH * own
        }

    def _all_runs(self) -> dict[str, str]:
        """Return this machine's runs in their folders, and the bucket's others beside them."""
        runs, with_logs = dict(self._files.runs), {log.run for log in self.index.logs.values()}
        for suffix, run in self._before.runs.items():
            if run in with_logs and run not in runs.values():
                spare = (f"~{number}" for number in itertools.count(1) if f"~{number}" not in self._before.runs)
                runs[next(name for name in itertools.chain([suffix], spare) if name not in runs)] = run
        return runs


def stored_overviews(home: Path) -> dict[str, bytes]:
    """Return the overview that each run's folder has."""
    overviews = {}
    for suffix, run in read_files(home).runs.items():
        with suppress(FileNotFoundError):
            overviews[run] = folder_of(home, suffix).read_bytes(CACHE_FOLDER, OVERVIEW)
    return overviews


def needless_objects(remote: Remote, chain: str) -> list[str]:
    """Return the pieces of a chain that its head has replaced. The owner's also replaces the guests' chains."""
    head, notes = remote.heads[chain], remote.notes()
    extents = itertools.chain(*(log.extents for log in head.index.logs.values()), *head.index.overviews.values())
    needed = {extent.piece for extent in extents} | {piece_name(chain, head.number)}

    def is_taken_over(index: Index) -> bool:
        logs = head.index.logs
        has_logs = all(key in logs and logs[key].size >= log.size for key, log in index.logs.items())
        has_notes = all(head.index.notes.get(run, {}).get(name) == note for (run, name), note in notes.items())
        return chain == OWNER and has_logs and has_notes and not index.is_at_work

    ends = {other: last.number for other, last in remote.heads.items() if other == chain or is_taken_over(last.index)}
    pieces = {name: parse_name(name) for name in remote.objects.keys() - needed}
    return [name for name, piece in pieces.items() if piece and piece[1] <= ends.get(piece[0], 0)]
