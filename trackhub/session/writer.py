"""Writing one attempt, and settling whether it starts over, resumes or adds to the run."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from trackhub.capture.limits import shortened
from trackhub.journal.folder import RunFolder
from trackhub.journal.labels import LabelChange
from trackhub.journal.lineage import LAST_SEQ
from trackhub.journal.records import End, Entry, Logged, Params, Place, Provenance, Resume, Scalars, Summary
from trackhub.journal.writer import JournalWriter
from trackhub.runs.overview import Overview
from trackhub.runs.overview_reader import OverviewReader
from trackhub.session.checkpoints import attempt_that_reached, place_of_mark, run_set_aside_for
from trackhub.session.evidence import Clue, Evidence, Sign
from trackhub.session.requests import GoBack, NewProcess, Publish, Relabel
from trackhub.session.search import ByIteration, ByMark, ByRepeat, ByStep, Cut, Past, Search, branch_end
from trackhub.support.notices import warn
from trackhub.support.suggestions import hint

IfExists = Literal["continue", "append", "error"]

PUBLISH_AFTER = 10.0
"""An attempt that has only added for this long is sent to the trackers. This changes no result."""
PARAMS_NAMED = 5


class Listener:
    """Hears what becomes of an attempt, on the writer's thread."""

    def publish(self) -> None:
        """The trackers may now be sent what the journal holds."""

    def leave(self, run: Overview) -> None:
        """This run is about to be set aside, so its trackers must let go of it."""

    def announce(self, news: str) -> None:
        """Tell the user what the attempt does."""


class RunWriter:
    """Appends an attempt's records to the journal, with the `Resume` records that they call for.

    Until it is known what an attempt does, the run stays as it was: params and labels wait here, and the trackers get
    nothing. One thread calls `write`; any may read the attributes.
    """

    def __init__(self, journal: JournalWriter, if_exists: IfExists | None, listener: Listener) -> None:
        self.journal = journal
        self.waiting: deque[Entry] = deque()
        """What a failed `write` has left, which the next one begins with."""
        self.expects_trainer = False
        """Set this if a trainer will say where it starts, so that no point need be taken for evidence."""
        self.overviews = OverviewReader(journal.folder)
        self.earlier = self._read_run(self.overviews)
        """The run as the attempt found it."""
        self.trains = len(self.earlier.attempts) <= 1
        has_results = bool(self.earlier.logged or self.earlier.summary or self.earlier.media)
        self.may_set_aside = has_results and if_exists is None
        self.is_published = False
        self._appends = if_exists == "append"
        self._trains_at_once = not has_results
        self._listener = listener
        self._ready: list[Entry] = []
        self._due: deque[Callable[[], None]] | None = None
        self._held: list[Entry] = []
        self._evidence = None if self.trains else self._new_evidence()
        self._added_at: float | None = None
        self._has_repeated_summary = False
        self._has_started_over = False
        self._search: Search | None = None
        self._start = Place(0, 0)
        self._has_progressed = False
        self._resume: Resume | None = None

    @property
    def has_work(self) -> bool:
        """Whether `write` has something to do without new records."""
        return bool(self.waiting or self._ready or self.journal.unwritten) or self._is_time_to_publish

    def write(self, records: Iterable[Entry]) -> None:
        """Write records and act on requests, in order. After an OSError nothing is lost: call it again."""
        waiting = self.waiting
        waiting += records
        if self._is_time_to_publish:
            self._added_at = None
            waiting.append(Publish(time.time()))
        while waiting:
            record = waiting[0]
            if type(record) is Scalars and self._evidence is None and self._search is None and not self._due:
                self._ready.append(record)
            else:
                self._take(record)
            waiting.popleft()
        self._append()

    def _take(self, record: Entry) -> None:
        if self._due is None:
            self._due = deque(self._steps_for(record))
        while self._due:
            self._append()  # A search reads the journal, and a move takes it along.
            self._due[0]()
            self._due.popleft()
        self._due = None
        if isinstance(record, Params | Provenance | Relabel):
            self._held.append(record)
            self._let_through()
        elif not isinstance(record, GoBack | Publish | NewProcess):
            self._ready.append(record)

    def _append(self) -> None:
        ready, self._ready = self._ready, []
        self.journal.append(ready)

    def _steps_for(self, record: Entry) -> list[Callable[[], None]]:
        """Return what must be done before a record is written. Each step bears repeating after an error."""
        match record:
            case Scalars():
                return self._steps_for_points(record)
            case GoBack():
                return [partial(self._choose_run, record), partial(self._go_back, record)]
            case NewProcess():
                return [partial(self._begin_process, record)]
            case Publish():
                return [self._train if self._trains_at_once else self._publish]
            case End():
                return [partial(self._end, record)]
            case Params() if self._evidence is not None:
                self._evidence.has_other_params |= bool(self._changes_in(record))
            case Logged():
                self._note_addition()
                self._has_repeated_summary |= isinstance(record, Summary) and not self.earlier.summary.keys().isdisjoint(
                    record.values
                )
        return []

    def _steps_for_points(self, record: Scalars) -> list[Callable[[], None]]:
        search = self._search
        if search is not None:
            is_first_progress = not self._has_progressed and search.is_progress(record)
            self._has_progressed |= is_first_progress
            must_find = not search.is_over and search.hear(record)
            is_waiting = is_first_progress and self._resume is None
            if search.is_over and (self._has_progressed or self._resume is not None):
                self._search = None
            return [partial(self._follow, search, record.time)] if must_find or is_waiting else []
        if self._evidence is None:
            return []
        clues = self._evidence.hear(record)
        if self._evidence.has_added:
            self._note_addition()
        clues.sort(key=lambda clue: clue.sign.value)
        return [] if self.expects_trainer else [partial(self._act_on, clue, record.time) for clue in clues]

    def _act_on(self, clue: Clue, now: float) -> None:
        evidence = self._evidence
        if evidence is None:  # Another clue of the same record has settled it.
            return
        if clue.sign is Sign.FROM_THE_START and self.may_set_aside:
            self._start_over()
            return
        may_resume = self._is_same_script and self.earlier.status != "finished" and not self._appends
        start = Place(self._here.attempt, evidence.after_baseline if may_resume else self._start.seq)
        if clue.sign is Sign.FROM_THE_START and not self.trains:
            start = start._replace(seq=self._start.seq)
        elif clue.sign is Sign.FROM_THE_START:  # A counter that starts over in each epoch.
            return
        self._start = start if not self.trains or self._resume is None else self._resume.start
        if may_resume and clue.sign is not Sign.FURTHER:
            past = Past(self._folder_now(), self.earlier, self._start._replace(seq=0))
            search = ByRepeat(past, clue.key, clue.step, evidence.first_steps)
            cut = search.find()
            if cut.steps.get(clue.key) == clue.step or clue.sign is Sign.FROM_THE_START:
                self._evidence = None
                self._write_resume(search, cut, now)
        elif clue.sign is not Sign.INSIDE and not self.trains:
            self._train(now)
