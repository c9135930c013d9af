"""Finding the place in a run's past that a resume goes back to. The writer does this once, and stores the result."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from trackhub.journal.lineage import LAST_SEQ
from trackhub.journal.reader import read_backwards
from trackhub.journal.records import Logged, Place, Scalars
from trackhub.journal.rows import NO_ITERATION, Rows
from trackhub.runs.bookmark import NumberedFolder
from trackhub.runs.overview import Overview
from trackhub.session.evidence import training_curves
from trackhub.support.keys import Split, better_direction, parse_key

NEAR = 1.25
"""A curve that goes on at no more than this many times the resumed step is taken to count the loop's steps."""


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


class Past:
    """The records that were in force at a place of a run."""

    def __init__(self, folder: NumberedFolder, run: Overview, end: Place, *, first_attempt: int = 0) -> None:
        self.run = run
        self.end = end
        self._folder = folder
        self._first_attempt = first_attempt

    def cut(self, is_kept: Callable[[Item], bool], is_gone: Callable[[Item], bool], watched: Collection[str]) -> Cut:
        """Go back to the latest record that `is_kept`, and cut before the earliest one after it that `is_gone`."""
        floor: Item | None = None
        first_gone_point: Place | None = None
        earliest_point: Place | None = None
        gone_media = []  # They reach the journal late, so some may lie before the floor.
        steps = {}
        for item in self._backwards(watched):
            if item.is_point:
                earliest_point = item.place
            if is_kept(item):
                floor = item
                break
            if not is_gone(item):
                continue
            if item.is_point:
                first_gone_point = item.place
            else:
                gone_media.append(item.place)
            steps.update({key: item.step for key in watched if key in item.keys and item.step is not None})
        gone = [place for place in (first_gone_point, *gone_media) if place and (floor is None or place > floor.place)]
        place = min(gone, default=None)
        keeps_points = earliest_point is not None and (place is None or earliest_point < place)
        return Cut(place, steps, first_gone_point is not None, keeps_points)

    def _backwards(self, watched: Collection[str]) -> Iterator[Item]:
        lineage = self.run.lineage(self.end)
        # A late evaluation shows nothing of where training was, unless its curve is all there is to go by.
        has_own_curves = not set(watched) <= training_curves(self.run).keys()
        for number in reversed(self._folder.segments()):
            is_passed_over = number in lineage.adding and number != self.end.attempt and not has_own_curves
            if is_passed_over or not self._first_attempt <= number <= self.end.attempt:
                continue
            for line in read_backwards(self._folder, number):
                if type(line) is Rows:
                    items = _items_in(line, number, lineage.keeps(number, line.seq, line.step).tolist())
                else:
                    items = [_item_of(line, number)] if _is_result(line) and lineage.kept(number, [line]) else []
                yield from (item for item in reversed(items) if item.place < self.end)


class Search:
    """The search for one resume. Later points may show more, so `find` is called again whenever `hear` says so."""

    is_over = True
    """Whether no later point can change the result."""

    def __init__(self, past: Past, step: int) -> None:
        self.past = past
        self.step = step
        self.main_key = main_key(past.run, step)

    def hear(self, record: Scalars) -> bool:
        """Take in a point that was logged after the resume, and return whether to find the cut again."""
        return False

    def is_progress(self, record: Scalars) -> bool:
        """Return whether a point shows that training has gone on."""
        curves = self.past.run.logged
        goes_on = (key in curves and record.step > curves[key].last.step for key in record.values)
        return record.step != self.step and any(goes_on)

    def find(self) -> Cut:
        raise NotImplementedError

    def resumed_step(self, cut: Cut) -> int:
        """Return the step that training had reached at the cut."""
        return self.step

    def _step_on_main_curve(self, cut: Cut) -> int:
        """`step` is only the highest on any axis."""
        return min(self.step, cut.steps.get(self.main_key or "", self.step + 1) - 1)

    @property
    def _watched(self) -> list[str]:
        return [self.main_key] if self.main_key else []


class ByMark(Search):
    """A plain loop's mark is the cut itself."""

    def __init__(self, past: Past, step: int, mark: Place) -> None:
        super().__init__(past, step)
        self._mark = mark

    def find(self) -> Cut:
        cut = self.past.cut(self._is_before, lambda item: item.place >= self._mark, self._watched)
        return cut._replace(place=self._mark)

    def resumed_step(self, cut: Cut) -> int:
        return self._step_on_main_curve(cut)

    def _is_before(self, item: Item) -> bool:
        return item.is_point and item.place < self._mark


class ByIteration(Search):
    """A trainer goes on with its next iteration, and each record notes the iteration in which it was logged.

    So what followed the checkpoint in its own iteration stays, unless the trainer logs it again.
    """

    is_over = False

    def __init__(self, past: Past, step: int, mark: Place | None) -> None:
        super().__init__(past, step)
        self._mark = mark
        self._logged_again: set[tuple[str, int | None]] = set()

    def hear(self, record: Scalars) -> bool:
        self.is_over = self.is_progress(record)
        if not self.is_over:
            self._logged_again.update((key, record.step) for key in record.values)
        return not self.is_over

    def is_progress(self, record: Scalars) -> bool:
        return record.at != self.step

    def find(self) -> Cut:
        return self.past.cut(self._is_kept, self._is_gone, self._watched)

    def _iteration_of(self, item: Item) -> int | None:
        is_loops_own = item.at is None and self._mark is None and self.main_key in item.keys
        return item.step if is_loops_own else item.at

    def _is_kept(self, item: Item) -> bool:
        if self._mark is not None:
            return item.is_point and item.place < self._mark
        iteration = self._iteration_of(item)
        return item.is_point and iteration is not None and iteration < self.step

    def _is_gone(self, item: Item) -> bool:
        if self._mark is not None and item.place < self._mark:
            return False
        iteration = self._iteration_of(item)
        if iteration == self.step:
            return any((key, item.step) in self._logged_again for key in item.keys)
        return iteration is not None and (iteration > self.step or self._mark is not None)


class ByStep(Search):
    """A bare step does not say which curves count it, so the cut goes by the first point that is logged again.

    Until there is one, it goes by the main curve.
    """

    def __init__(self, past: Past, step: int, key: str | None) -> None:
        super().__init__(past, step)
        self.is_over = key is not None or self.main_key is None
        self.has_evidence = self.is_over
        self._first_steps: dict[str, int] = {}
        self._key = key or self.main_key
        self._last_kept_step = step
        self._next_step: float | None = None
        """The curve's next step, if it counts the loop's; None while that is to be looked up."""

    def hear(self, record: Scalars) -> bool:
        curves = self.past.run.logged
        keys = [key for key in record.values if key in curves and key not in self._first_steps]
        self._first_steps.update(dict.fromkeys(keys, record.step))
        for key in keys:
            if self._counts_the_loops_steps(key, record.step):
                self._go_by(key, self.step, record.step)
                self.is_over = True
                return True
        telling = [key for key in keys if self._tells_the_place(key, record.step)]
        if telling and not self.has_evidence:
            self._go_by(telling[0], record.step - 1, -math.inf)
            return True
        return False

    def find(self) -> Cut:
        cut = self._cut()
        if self._next_step is None and self._key in cut.steps:
            self._next_step = min(cut.steps[self._key], max(2 * self.step, 0))
            cut = self._cut()
        # The main curve may count something else, so it alone does not show that nothing is kept.
        return cut if self.has_evidence or cut.keeps_points or self.step <= 0 else Cut(None, {}, False, True)

    def _go_by(self, key: str, last_kept_step: int, next_step: float) -> None:
        self.has_evidence = True
        self._key, self._last_kept_step, self._next_step = key, last_kept_step, next_step

    def _counts_the_loops_steps(self, key: str, step: int) -> bool:
        is_likely = _is_training_loss(key) or len(self.past.run.logged) == 1
        return self.step < step <= (2 if is_likely else NEAR) * self.step

    def _tells_the_place(self, key: str, step: int) -> bool:
        """A baseline does not, nor the checkpoint's evaluation, nor a curve whose steps repeat."""
        curve = self.past.run.logged[key]
        is_baseline = step <= min(curve.first_step, self.step)
        return not is_baseline and step != self.step and curve.points <= curve.last.step - curve.first_step + 1

    def _cut(self) -> Cut:
        return self.past.cut(self._is_kept, self._is_gone, [self._key] if self._key else [])

    def _is_on_curve(self, item: Item) -> bool:
        return item.step is not None and (self._key is None or (item.is_point and self._key in item.keys))

    def _is_kept(self, item: Item) -> bool:
        return self._is_on_curve(item) and item.step is not None and item.step <= self._last_kept_step

    def _is_gone(self, item: Item) -> bool:
        if item.step is None:
            return False
        if self._is_on_curve(item) or _is_logged_again(item, self._first_steps, self.past.run):
            return True
        is_in_the_gap = self._next_step is not None and self.step < item.step <= self._next_step
        return is_in_the_gap and self._first_steps.keys().isdisjoint(item.keys)


class ByRepeat(ByStep):
    """Nothing was said, and the curve `key` is logged again from `step` on."""

    def __init__(self, past: Past, key: str, step: int, first_steps: Mapping[str, int]) -> None:
        super().__init__(past, past.run.step or 0, key)
        self._go_by(key, step - 1, -math.inf)
        self._first_steps = dict(first_steps)

    def resumed_step(self, cut: Cut) -> int:
        return self._step_on_main_curve(cut)

    def _cut(self) -> Cut:
        return self.past.cut(self._is_kept, self._is_gone, {self._key or "", *self._watched})


def main_key(run: Overview, step: int) -> str | None:
    """Return the curve that most likely counts the loop's steps: a training loss, and of equals the slowest."""

    def rank(key: str) -> tuple[bool, bool, int]:
        last_step = run.logged[key].last.step
        reaches = last_step >= step
        return _is_training_loss(key), reaches, -last_step if reaches else last_step

    return max(run.logged, key=rank, default=None)


def branch_end(run: Overview, mark: Place, now: Place) -> Place:
    """Return where the training that made a mark went no further: at its attempt's next resume, or its end."""
    later = (resume.start for resume in run.resumes if resume.to < resume.start and resume.start > mark)
    return min(now, Place(mark.attempt, LAST_SEQ), *later)


def _is_training_loss(key: str) -> bool:
    split, name = parse_key(key)
    return split <= Split.NONE and better_direction(name) == "min"


def _is_logged_again(item: Item, first_steps: Mapping[str, int], run: Overview) -> bool:
    for key in first_steps.keys() & item.keys:
        may_be_baseline = first_steps[key] <= run.logged[key].first_step
        if item.step == first_steps[key] or (not may_be_baseline and (item.step or 0) > first_steps[key]):
            return True
    return False


def _is_result(record: Any) -> bool:
    return isinstance(record, Logged)


def _item_of(record: Any, attempt: int) -> Item:
    is_point = type(record) is Scalars
    keys = record.values.keys() if is_point else [record.key] if record._collection else []
    return Item(Place(attempt, record.seq), keys, getattr(record, "step", None), record.at, is_point)


def _items_in(rows: Rows, attempt: int, kept: list[bool]) -> list[Item]:
    layouts = list(map(frozenset, rows.layouts))
    columns = zip(rows.seq.tolist(), rows.layout.tolist(), rows.step.tolist(), rows.at.tolist(), kept, strict=True)
    return [
        Item(Place(attempt, seq), layouts[layout], step, None if at == NO_ITERATION else at, True)
        for seq, layout, step, at, is_kept in columns
        if is_kept
    ]
