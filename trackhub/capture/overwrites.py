"""Warning when a point is about to replace or hide another."""

import math
from collections.abc import Iterable

from trackhub.capture.limits import MAX_VALUES_PER_CALL, shortened
from trackhub.journal.history import History, SeriesName, steps_in
from trackhub.journal.records import Entry, Restart, Rewind, Scalars
from trackhub.support.notices import WarnOnce
from trackhub.support.suggestions import hint

SEE_ALL = "read_run(superseded=True) and `trackhub export --all` still give every point"
RESUME_ADVICE = (
    "To resume, call logger.rewind(step); to keep everything, pass if_exists='append'; for a new run, choose another "
    "run_dir."
)


class OverwriteCheck:
    """Watches the records that an attempt writes, on the recorder's thread. It keeps one record for each series."""

    def __init__(self, history: History, resume_advice: str = RESUME_ADVICE) -> None:
        self._resume_advice = resume_advice
        self._earlier_steps = dict(history.highest_steps)
        self._known_keys = {key for _, key in self._earlier_steps}
        self._is_guessing = True
        """Whether readers will supersede each series from its first new step, for want of a rewind."""
        self._highest_step: float = max(self._earlier_steps.values(), default=-math.inf)
        self._last_scalars: dict[str, Scalars] = {}
        self._last_others: dict[SeriesName, int] = {}
        self._warn = WarnOnce()

    def check(self, records: Iterable[Entry]) -> None:
        for record in records:
            if type(record) is Scalars:
                if record.step > self._highest_step:
                    self._highest_step = record.step
                else:
                    self._check_scalars(record)
                self._last_scalars.update(dict.fromkeys(record.values, record))
            elif isinstance(record, Rewind | Restart):
                self._note_mark(record)
            else:
                self._check_other(record)
        for last in (self._last_scalars, self._last_others):
            if len(last) > MAX_VALUES_PER_CALL:  # Keys that never repeat must not pile up.
                last.clear()

    def _note_mark(self, mark: Rewind | Restart) -> None:
        if isinstance(mark, Rewind):
            self._is_guessing = False
            if mark.step is None:
                return
            self._check_key(mark.key)
        else:
            self._is_guessing = not mark.keep
        self._earlier_steps |= {(Scalars.kind, key): record.step for key, record in self._last_scalars.items()}
        self._earlier_steps |= self._last_others
        self._known_keys |= {key for _, key in self._earlier_steps}
        is_announced = isinstance(mark, Restart) and mark.announced
        if is_announced or not self._is_guessing:
            self._earlier_steps.clear()
        self._last_scalars.clear()
        self._last_others.clear()
        self._highest_step = max(self._earlier_steps.values(), default=-math.inf)

    def _check_key(self, key: str | None) -> None:
        known = self._known_keys | self._last_scalars.keys()
        if key is not None and known and key not in known:
            self._warn(f"rewind goes by the curve with the most points: there is no {shortened(key)}{hint(key, known)}")

    def _check_scalars(self, record: Scalars) -> None:
        for key, value in record.values.items():
            last = self._last_scalars.get(key)
            if last is None:
                self._check_first_point((record.kind, key), record.step)
            elif record.step < last.step or (record.step == last.step and not _is_same(value, last.values[key])):
                self._warn_of_replacing(key, last.step, record.step)

    def _check_other(self, record: Entry) -> None:
        for name, step in steps_in(record):
            last_step = self._last_others.get(name)
            if last_step is None:
                self._check_first_point(name, step)
            elif step <= last_step:
                self._warn_of_replacing(name[1], last_step, step)
            self._last_others[name] = step

    def _check_first_point(self, name: SeriesName, step: int) -> None:
        highest = self._earlier_steps.pop(name, None)
        if highest is None or step > highest:
            return
        key = shortened(name[1])
        if self._is_guessing:
            self._warn(
                f"{key} goes on from step {step}, and the run already has it up to step {highest}, so each series is "
                f"taken to be superseded from its first new step on; {SEE_ALL}. {self._resume_advice}",
                subject="guess",
            )
        elif step == highest:
            self._warn_of_replacing(name[1], highest, step)

    def _warn_of_replacing(self, key: str, last_step: int, step: int) -> None:
        # A record's keys tend to repeat together, and one warning says it for all.
        prefix = key.rpartition("/")[0] or key
        if step == last_step:
            what = f"is logged again at step {step}, and the later value replaces the earlier"
        else:
            what = f"goes back from step {last_step} to {step}, and replaces any earlier value at the steps it repeats"
        self._warn(f"{shortened(key)} {what}; {SEE_ALL}. To keep both, use another key, step or run.", prefix)


def _is_same(one: float, other: float) -> bool:
    return one == other or (math.isnan(one) and math.isnan(other))
