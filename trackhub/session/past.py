"""Going back through the records that were in force, to the place where a resume cuts them off."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from trackhub.journal.folder import RunFolder
from trackhub.journal.lineage import END
from trackhub.journal.reader import read_backwards
from trackhub.journal.records import Logged, Place, Scalars
from trackhub.journal.rows import NO_ITERATION, Rows
from trackhub.runs.bookmark import NumberedFolder
from trackhub.runs.overview import Overview


class Item(NamedTuple):
    """A record of the run's past, without its values."""

    place: Place
    keys: Collection[str]
    step: int | None
    at: int | None
    is_point: bool


class Cut(NamedTuple):
    """What a search has found."""

    place: Place | None
    """That of the first record to supersede, if there is one."""
    steps: dict[str, int]
    """The first step that is superseded, for each key that the search watched."""
    hides_points: bool
    keeps_points: bool
    floor: Item | None
    """The latest record that is known to be kept."""


class Past:
    """The records that were in force at a place of a run."""

    def __init__(self, folder: RunFolder, run: Overview, end: Place, first_attempt: int) -> None:
        self.run = run
        self.end = end
        self._folder = NumberedFolder(folder)
        self._first_attempt = first_attempt

    def cut(self, is_kept: Callable[[Item], bool], is_gone: Callable[[Item], bool], watched: Collection[str]) -> Cut:
        """Go back to the latest record that `is_kept`, and cut before the earliest one after it that `is_gone`."""
        floor: Item | None = None
        first_gone_point: Place | None = None
        earliest_point: Place | None = None
        gone_media = []  # They reach the journal late, so some may lie before the floor.
        steps: dict[str, int] = {}
        later_steps: dict[str, int] = {}
        for item in self._backwards(watched):
            if item.is_point:
                earliest_point = item.place
            if is_kept(item):
                floor = item
                break
            if item.is_point and item.step is not None:
                later_steps |= {key: item.step for key in watched if key in item.keys}
            if not is_gone(item):
                continue
            if item.is_point:
                first_gone_point, steps = item.place, dict(later_steps)
            else:
                gone_media.append(item.place)
        gone = [place for place in (first_gone_point, *gone_media) if place is not None]
        if floor is not None:
            gone = [place for place in gone if place > floor.place]
        place = min(gone, default=None)
        keeps_points = earliest_point is not None and earliest_point < (place or END)
        return Cut(place, steps, first_gone_point is not None, keeps_points, floor)

    def _backwards(self, watched: Collection[str]) -> Iterator[Item]:
        self._folder.look(self._folder.read_manifest())
        lineage = self.run.lineage(self.end)
        # A late evaluation shows nothing of where training was, unless its curve is all there is to go by.
        has_own_curves = not set(watched) <= self.run.training_curves.keys()
        for number in reversed(self._folder.segments()):
            is_passed_over = number in lineage.adding and number != self.end.attempt and not has_own_curves
            if is_passed_over or not self._first_attempt <= number <= self.end.attempt:
                continue
            for line in read_backwards(self._folder, number):
                items = []
                if type(line) is Rows:
                    items = _items_in(line, number, lineage.keeps(number, line).tolist())
                elif isinstance(line, Logged) and lineage.kept(number, [line]):
                    items = [_item_of(line, number)]
                yield from (item for item in reversed(items) if item.place < self.end)


def _item_of(record: Any, attempt: int) -> Item:
    is_point = type(record) is Scalars
    keys: Collection[str] = ()
    if is_point:
        keys = record.values.keys()
    elif record._collection:
        keys = [record.key]
    return Item(Place(attempt, record.seq), keys, getattr(record, "step", None), record.at, is_point)


def _items_in(rows: Rows, attempt: int, kept: list[bool]) -> list[Item]:
    layouts = list(map(frozenset, rows.layouts))
    columns = zip(rows.seq.tolist(), rows.layout.tolist(), rows.step.tolist(), rows.at.tolist(), kept, strict=True)
    return [
        Item(Place(attempt, seq), layouts[layout], step, None if at == NO_ITERATION else at, True)
        for seq, layout, step, at, is_kept in columns
        if is_kept
    ]
