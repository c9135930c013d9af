"""Keeping a tracker's curves the same as the run's: when to correct them, and what to send again."""

import time
from collections.abc import Iterator

from msgspec.structs import replace

from trackhub.backends.base import Backend
from trackhub.delivery.abandoned import Abandoned, note_first_steps
from trackhub.delivery.caller import NOT_FINITE, delete_from
from trackhub.delivery.cursor import Correction, Cursor
from trackhub.delivery.shown import RunView, tails_in
from trackhub.journal.reader import Position, read_chunks
from trackhub.journal.records import Entry, Params, Summary
from trackhub.runs.batches import batches_of

GROWTH_BETWEEN_SORTS = 1.25


class Corrector:
    """Plans the corrections of one open run of a tracker, in its cursor. The feed carries them out.

    After a resume, it waits to see whether the superseded points are logged again as they were.
    """

    def __init__(self, view: RunView, backend: Backend, cursor: Cursor, *, is_new: bool) -> None:
        self._view = view
        self._backend = backend
        self._cursor = cursor
        self._abandoned: Abandoned | None = None
        self._repeats_from = cursor.values if backend._stores_retries_twice else None
        self._corrects_params_at_once = not is_new

    @property
    def has_new_resumes(self) -> bool:
        known = self._cursor.resumes if self._abandoned is None else self._abandoned.resumes
        return known != len(self._view.run.resumes)

    def review(self, loaded: Position) -> list[Entry]:
        """Learn what new resumes have superseded before `loaded`, and return the results that they bring back."""
        cursor = self._cursor
        was_cut_off = cursor.compared_from is not None and not loaded.reaches(cursor.unsure_to)
        if cursor.compared_from is None:
            cursor.compared_from = loaded
        self._abandoned = Abandoned(self._view, cursor.resumes, cursor.compared_from, loaded.joined(cursor.unsure_to))
        # The repeat of such a point may have arrived under its own time, and would now come under the earlier one.
        self._abandoned.differs |= was_cut_off and self._abandoned.has_unsure_points
        cursor.superseded_results = sorted({*cursor.superseded_results, *self._abandoned.summary})
        results = {key: value for key, value in self._view.run.summary.items() if key in self._abandoned.summary}
        self.note_sent()
        return [Summary(time.time(), results)] if results else []

    def sift(self, records: list[Entry]) -> list[Entry] | None:
        """Return those of some new records that the tracker lacks, or None if it must be corrected first."""
        if self._abandoned is None:
            return records
        rest = self._abandoned.without_repeats(records)
        return None if self._abandoned.differs else rest

    def note_sent(self) -> None:
        """Hear that all that was sifted has been sent."""
        if self._abandoned is not None and self._abandoned.is_made_good:
            self._settle(self._abandoned)

    def plan(self, loaded: Position, *, has_ended: bool) -> bool:
        """Put a correction into the cursor if one is due, and return whether one is. It is, once training has ended."""
        cursor, abandoned, run = self._cursor, self._abandoned, self._view.run
        correction = Correction(loaded, first_steps=self._repeats())
        results = [key for key in cursor.superseded_results if key not in run.summary]
        has_stale_params = cursor.has_stale_params and (has_ended or self._corrects_params_at_once)
        is_wrong = has_ended and (abandoned is not None or bool(results))
        cannot_come_out_same = abandoned is not None and (abandoned.differs or bool(correction.first_steps))
        if is_wrong or has_stale_params or cannot_come_out_same:
            correction.results = results
            correction.has_stale_params = cursor.has_stale_params
            cursor.superseded_results, cursor.has_stale_params, cursor.sorted_points = [], False, {}
            if abandoned is not None:
                correction.step = abandoned.step
                for key, step in abandoned.first_steps.items():
                    correction.first_steps[key] = min(step, correction.first_steps.get(key, step))
                self._settle(abandoned)
        elif not correction.first_steps:
            return False
        cursor.correction, cursor.history = correction, Position()
        return True

    def plan_sorting(self, loaded: Position, *, is_last: bool) -> None:
        """Plan to sort the curves that go back. Unless delivery `is_last`, they must have grown enough."""
        cursor = self._cursor
        if not self._backend.needs_rising_steps or self._abandoned is not None:
            return
        growth = 1 if is_last else GROWTH_BETWEEN_SORTS
        curves = {key: curve for key, curve in self._view.run.logged.items() if curve.may_go_back}
        due = [key for key, curve in curves.items() if curve.points > growth * cursor.sorted_points.get(key, 0)]
        if due:
            cursor.correction = Correction(loaded, {key: curves[key].first_step for key in due}, sorts=True)

    def take_back(self) -> bool:
        """Have the backend delete what is wrong, and return whether it can."""
        backend, correction = self._backend, self._cursor.correction
        assert correction is not None
        if correction.has_stale_params:
            return False
        steps = dict(correction.first_steps)
        if backend.largest_value:
            steps |= {NOT_FINITE + key: step for key, step in steps.items()}
        results = [backend.name_for(key) for key in correction.results]
        try:
            steps = delete_from(backend, steps, lambda named: backend.take_back(named, results))
        except NotImplementedError:
            return False
        first_steps = {key: steps[key] for key in correction.first_steps}
        self._cursor.correction = replace(correction, first_steps=first_steps, is_taken_back=True)
        return True

    def history(self, start: Position) -> Iterator[tuple[list[Entry], Position]]:
        """Yield the records that the correction sends again, from `start` on, each time with where they end."""
        cursor, view = self._cursor, self._view
        correction = cursor.correction
        assert correction is not None
        lineage = view.run.lineage(resumes=cursor.resumes)
        chunks = view.chunks_after(start, correction.end)
        if correction.sorts:
            counts = dict.fromkeys(correction.first_steps, 0)
            for records in view.sorted_curves(correction.first_steps, correction.end):
                counts[next(iter(records[0].values))] += len(records)
                yield list(records), start
            cursor.sorted_points = cursor.sorted_points | counts
        elif correction.is_whole:
            yield from ((view.in_force(chunk, lineage), chunk.end) for chunk in chunks)
        else:
            for chunk in chunks if correction.first_steps else ():
                start = chunk.end
                yield tails_in(chunk, lineage, correction.first_steps), start
            if correction.results and not hasattr(self._backend, "write_summary"):  # They are params there.
                yield [Params(time.time(), {f"summary.{key}": None for key in correction.results})], start

    def _settle(self, abandoned: Abandoned) -> None:
        self._cursor.resumes, self._cursor.compared_from, self._abandoned = abandoned.resumes, None, None

    def _repeats(self) -> dict[str, int]:
        """Return where the points begin that a delivery may have written before it was cut off, and that come again."""
        start, self._repeats_from = self._repeats_from, None
        first_steps: dict[str, int] = {}
        for batch in batches_of(read_chunks(self._view.folder, start, self._cursor.unsure_to) if start else ()):
            note_first_steps(first_steps, batch.rows)
            note_first_steps(first_steps, batch.readings)
        return first_steps
