"""Finding the place in a run's past that a resume goes back to. The writer does this once, and stores the result."""

import math

from trackhub.capture.limits import shortened
from trackhub.journal.records import MAX_STEP, Gap, Place, Scalars
from trackhub.runs.overview import Overview
from trackhub.session.evidence import Clue, Evidence
from trackhub.session.past import Cut, Item, Past
from trackhub.session.requests import FirstItem, GoBack
from trackhub.support.keys import Split, better_direction, parse_key
from trackhub.support.notices import warn
from trackhub.support.suggestions import hint

NEAR = 1.25
"""A curve that goes on at no more than this many times the resumed step is taken to count the loop's steps."""


class Search:
    """The search for the resume that begins at `start`. Call `find` at once, and again whenever `hear` says so."""

    is_over = True
    """Whether no later point can change the result."""

    def __init__(self, past: Past, start: Place, step: int) -> None:
        self.past = past
        self.start = start
        self.step = step
        self.has_progressed = False
        """Whether a point has shown that training goes on."""
        self.main_key = main_key(past.run, step)
        self._again: set[tuple[str, int | None]] = set()
        """Keys and steps that are logged again, so that the cut must lie before them."""

    def hear(self, record: Scalars) -> bool:
        """Take in a point that was logged after the resume, and return whether to find the cut again."""
        self.has_progressed = self.has_progressed or self._is_progress(record)
        return not self.is_over and self._learn_from(record)

    def hear_of_item(self, item: FirstItem) -> bool:
        """Do as `hear` does, for media."""
        self._again.add((item.key, item.step))
        return not self.is_over

    def find(self) -> Cut | None:
        """Return the cut, or None while nothing shows where it is."""
        raise NotImplementedError

    def _is_progress(self, record: Scalars) -> bool:
        curves = self.past.run.own_curves
        goes_on = (key in curves and record.step > curves[key].last.step for key in record.values)
        return record.step != self.step and any(goes_on)

    def _learn_from(self, record: Scalars) -> bool:
        return False

    def _is_logged_again(self, item: Item) -> bool:
        return any((key, item.step) in self._again for key in item.keys)

    def resumed_step(self, cut: Cut) -> int:
        """Return the step that training had reached at the cut."""
        return self.step

    def gap(self, cut: Cut) -> Gap | None:
        """Return where child processes may have logged after the checkpoint, and yet before the cut."""
        return None

    def _step_on_main_curve(self, cut: Cut) -> int:
        """Return the step before the main curve's next, since `step` is only the highest on any axis."""
        if self.main_key is None:
            return self.step
        curve = self.past.run.own_curves[self.main_key]
        interval = 1 if curve.second_step is None else curve.second_step - curve.first_step
        return min(self.step, cut.steps.get(self.main_key, curve.last.step + interval) - 1)

    @property
    def _watched(self) -> list[str]:
        return [self.main_key] if self.main_key else []


class ByMark(Search):
    """A plain loop's mark is the cut itself."""

    def __init__(self, past: Past, start: Place, step: int, mark: Place) -> None:
        super().__init__(past, start, step)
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

    def __init__(self, past: Past, start: Place, step: int, mark: Place | None) -> None:
        super().__init__(past, start, step)
        self._mark = mark

    def hear_of_item(self, item: FirstItem) -> bool:
        return item.at == self.step and super().hear_of_item(item)

    def _learn_from(self, record: Scalars) -> bool:
        self.is_over = self.has_progressed
        if not self.is_over:
            self._again.update((key, record.step) for key in record.values)
        return not self.is_over

    def _is_progress(self, record: Scalars) -> bool:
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
            return self._is_logged_again(item)
        return iteration is not None and (iteration > self.step or self._mark is not None)


class ByStep(Search):
    """A bare step does not say which curves count it, so the cut goes by the first point that is logged again.

    Until there is one, it goes by the main curve.
    """

    def __init__(self, past: Past, start: Place, step: int, key: str | None) -> None:
        super().__init__(past, start, step)
        self.is_over = self._has_evidence = key is not None or self.main_key is None
        self._first_steps: dict[str, int] = {}
        self._key = key or self.main_key
        """The curve that the cut goes by."""
        self._counts_steps = True
        """Whether it counts the loop's steps."""

    def find(self) -> Cut | None:
        key = self._key or ""
        next_step = self._first_steps.get(key)
        if self._counts_steps:
            cut = self._cut(self.step)
            gap_end = next_step or cut.steps.get(key)
        else:
            assert next_step is not None
            cut = self._cut(next_step - 1)
            # A curve with no fixed interval, such as that of episodes, does not repeat its steps.
            is_irregular = next_step != cut.steps.get(key) and self.step < next_step <= NEAR * self.step
            gap_end = next_step if is_irregular else None
        if gap_end is not None:
            cut = self._cut(self.step, min(gap_end, 2 * self.step))
        # The main curve may count something else, so it alone does not show that nothing is kept.
        return cut if self._has_evidence or cut.keeps_points or self.step <= 0 else None

    def gap(self, cut: Cut) -> Gap | None:
        floor = cut.floor
        if floor is None or floor.step is None or not self.past.run.guests:
            return None
        step = self._checkpoints_step(floor.step)
        # Right after the kept point, all that follows is later, whatever its steps count.
        return Gap(floor.place, step, MAX_STEP if step == floor.step else cut.steps.get(self._key or "", step))

    def _checkpoints_step(self, kept_step: int) -> int:
        return self.step

    def _learn_from(self, record: Scalars) -> bool:
        curves = self.past.run.own_curves
        keys = [key for key in record.values if key in curves and key not in self._first_steps]
        self._first_steps.update(dict.fromkeys(keys, record.step))
        counting = [key for key in keys if self._counts_the_loops_steps(key, record.step)]
        if counting:
            self._go_by(counting[0], counts_steps=True)
            return True
        telling = [key for key in keys if self._tells_the_place(key, record.step)]
        # A lower step may be the late result of an earlier checkpoint, so a higher one overrules it.
        is_surer = not self._has_evidence or self._first_steps[self._key or ""] < self.step < record.step
        if telling and is_surer:
            self._go_by(telling[0], counts_steps=False)
            return True
        return False

    def _go_by(self, key: str, *, counts_steps: bool) -> None:
        self._key, self._has_evidence = key, True
        self.is_over = self._counts_steps = counts_steps

    def _counts_the_loops_steps(self, key: str, step: int) -> bool:
        is_likely = _is_training_loss(key) or len(self.past.run.own_curves) == 1
        return is_likely and self.step < step <= 2 * self.step

    def _tells_the_place(self, key: str, step: int) -> bool:
        """A baseline does not, nor the checkpoint's evaluation, nor a curve whose steps repeat."""
        curve = self.past.run.own_curves[key]
        is_baseline = step <= min(curve.first_step, self.step)
        return not is_baseline and step != self.step and curve.has_own_steps

    def _cut(self, last_kept_step: int, gap_end: float = -math.inf) -> Cut:
        """Cut the curve after a step. Other series' steps after the resumed one, up to `gap_end`, go too."""

        def is_kept(item: Item) -> bool:
            return self._is_on_curve(item) and item.step is not None and item.step <= last_kept_step

        def is_gone(item: Item) -> bool:
            if item.step is None:
                return False
            is_in_the_gap = self.step < item.step <= gap_end and all(map(self._may_count_steps, item.keys))
            return self._is_on_curve(item) or is_in_the_gap or self._is_logged_again(item)

        return self.past.cut(is_kept, is_gone, {self._key or "", *self._watched} - {""})

    def _is_logged_again(self, item: Item) -> bool:
        """All of a curve goes from its first new step on, unless that may be a baseline."""
        for key in self._first_steps.keys() & item.keys:
            first = self._first_steps[key]
            may_be_baseline = first <= self.past.run.own_curves[key].first_step
            is_later = (item.step or 0) > first
            if item.step == first or (is_later and not may_be_baseline):
                return True
        return not item.is_point and super()._is_logged_again(item)

    def _may_count_steps(self, key: str) -> bool:
        """Judge a series that has not gone on yet. One that got much further than the loop counts something else."""
        curves = self.past.run.own_curves
        is_faster = key in curves and curves[key].last.step > NEAR * curves[self._key or key].last.step
        return key not in self._first_steps and not is_faster

    def _is_on_curve(self, item: Item) -> bool:
        return item.step is not None and (self._key is None or (item.is_point and self._key in item.keys))


class ByRepeat(ByStep):
    """Nothing was said, and a curve is logged again."""

    def __init__(self, past: Past, start: Place, clue: Clue, evidence: Evidence) -> None:
        super().__init__(past, start, past.run.step or 0, clue.key)
        self._repeated_step = clue.step
        self._first_steps = {key: step for key, step in evidence.first_steps.items() if key in past.run.own_curves}
        self._again = evidence.first_items

    def resumed_step(self, cut: Cut) -> int:
        return self._step_on_main_curve(cut)

    def find(self) -> Cut:
        return self._cut(self._repeated_step - 1)

    def _checkpoints_step(self, kept_step: int) -> int:
        return kept_step


def search_for(request: GoBack, past: Past, start: Place, mark: Place | None) -> Search:
    """Return the search that a request calls for. `mark` is where it has one of this run."""
    if request.by_trainer:
        return ByIteration(past, start, request.step, mark)
    if mark is not None:
        return ByMark(past, start, request.step, mark)
    key, curves = request.key, past.run.own_curves
    if key is not None and key not in curves:
        if curves:
            warn(f"rewind cannot go by {shortened(key)}: the run has no such curve{hint(key, curves)}")
        key = None
    return ByStep(past, start, request.step, key)


def main_key(run: Overview, step: int) -> str | None:
    """Return the curve that most likely counts the loop's steps: a training loss, and of equals the slowest."""

    def rank(key: str) -> tuple[bool, bool, int]:
        last_step = run.own_curves[key].last.step
        reaches = last_step >= step
        return _is_training_loss(key), reaches, -last_step if reaches else last_step

    return max(run.own_curves, key=rank, default=None)


def _is_training_loss(key: str) -> bool:
    split, name = parse_key(key)
    return split <= Split.NONE and better_direction(name) == "min"
