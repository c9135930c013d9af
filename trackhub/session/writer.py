"""Writing one attempt, and settling whether it starts over, resumes or adds to the run."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from trackhub.journal.encoding import encode_rows
from trackhub.journal.folder import RunFolder
from trackhub.journal.reader import Position, owners_end
from trackhub.journal.records import (
    End,
    Entry,
    Failure,
    Logged,
    Params,
    Parent,
    Place,
    Provenance,
    Resume,
    Scalars,
    Summary,
)
from trackhub.journal.rows import Rows
from trackhub.journal.writer import JournalWriter
from trackhub.runs.overview import Overview
from trackhub.runs.overview_reader import OverviewReader
from trackhub.session.evidence import Clue, Evidence, Sign
from trackhub.session.forks import find_parent, inheritance, separate_from_original
from trackhub.session.holding import Holding
from trackhub.session.origins import end_of_branch, place_of_mark, run_set_aside_for
from trackhub.session.past import Cut, Past
from trackhub.session.requests import ROOM_FOR_PARENT, FirstItem, GoBack, Publish, Relabel
from trackhub.session.search import ByRepeat, Search, search_for
from trackhub.sources.base import NewProcess
from trackhub.support.keys import Split, parse_key
from trackhub.support.notices import tell
from trackhub.support.urls import shown_path

IfExists = Literal["continue", "append", "join", "error"]
Action = Callable[[], None]

PUBLISH_AFTER = 10.0
"""An attempt that has only added for this long is sent to the trackers. This changes no result."""
GUESTS_INTERVAL = 2.0


class Listener:
    """Hears what becomes of an attempt, on the writer's thread."""

    def publish(self) -> None:
        """The trackers may now be sent what the journal holds."""

    def leave(self) -> None:
        """The run is about to be set aside, so its trackers must let go of it."""

    def announce(self, news: str, *, hides: bool) -> None:
        """Say in a line what the attempt does. With `hides`, the run's curves are not all as they were."""


class RunWriter:
    """Appends an attempt's records to the journal, with the `Resume` records that they call for.

    Until it is known what an attempt does, the run stays as it was: params and labels wait here, and the trackers get
    nothing. One thread calls `write`; any may read the attributes.
    """

    def __init__(self, journal: JournalWriter, if_exists: IfExists | None, listener: Listener, root: Path) -> None:
        self.journal = journal
        self.waiting: deque[Entry] = deque()
        """What a failed `write` has left, which the next one begins with."""
        self.expects_trainer = False
        """Set this if a trainer will say where it starts, so that no point need be taken for evidence."""
        self.overviews = OverviewReader(journal.folder)
        self._if_exists = if_exists
        self._listener = listener
        self._ready: list[Entry] = []
        self._due: Action | None = None
        self._root = root
        self._inheritance: Iterator[Entry | Rows] | None = None
        original = separate_from_original(journal, root)
        self._take_up(self.overviews.read())
        self._original: Parent | None = original
        """The run that the folder is a copy of, until the journal says so."""
        self._holding = Holding(self.earlier.params)

    def _take_up(self, run: Overview) -> None:
        self.earlier = run
        """The run as the attempt found it."""
        self.is_new = self.trains = len(run.attempts) <= 1
        self.is_published = False
        self._original = None
        self._has_results = not self.is_new and bool(run.logged or run.summary or run.media)
        self._evidence = None if self.is_new else Evidence(run)
        self._search: Search | None = None
        self._resume: Resume | None = None
        self._publish_at = math.inf
        self._guests_due_at = time.monotonic() + GUESTS_INTERVAL
        self._has_added = self._has_repeated_summary = False

    @property
    def may_set_aside(self) -> bool:
        """Whether the attempt could yet turn out to be another training."""
        return self._if_exists is None and self._has_results and not self.trains

    @property
    def awaits_evidence(self) -> bool:
        """Whether no point has yet shown what the latest process does."""
        return self._evidence is not None and not self._evidence.signs

    @property
    def end_of_earlier(self) -> Position:
        """Where the earlier attempts' lines end."""
        return owners_end(self.journal.folder, before=self._attempt)

    @property
    def has_work(self) -> bool:
        """Whether `write` has something to do without new records."""
        due_at = min(self._publish_at, math.inf if self.trains else self._guests_due_at)
        has_unwritten = self.waiting or self.journal.unwritten or self.journal.private.has_changed
        return bool(has_unwritten) or time.monotonic() > due_at

    def write(self, records: Iterable[Entry]) -> None:
        """Write records and act on requests, in order. After an OSError nothing is lost: call it again."""
        waiting = self.waiting
        waiting += records
        self.journal.private.store()
        if time.monotonic() > self._publish_at:
            self._publish_at = math.inf
            waiting.append(Publish(time.time()))
        if not (self._evidence or self._search or self._due) and set(map(type, waiting)) == {Scalars}:
            self._ready += waiting
            waiting.clear()
        while waiting:
            self._take(waiting[0])
            waiting.popleft()
        self._append()
        if not self.trains and time.monotonic() > self._guests_due_at:
            self._guests_due_at = time.monotonic() + GUESTS_INTERVAL
            self._hear_guests(time.time())
            self._append()

    def _take(self, record: Entry) -> None:
        self._due = self._due or self._action_for(record)
        if self._due is not None:
            self._append()  # A search reads the journal, and a move takes it along.
            self._due()
            self._due = None
        if isinstance(record, Provenance | Failure):
            record = self.journal.private.keep_back(record)
        if isinstance(record, Params | Provenance | Relabel):
            self._holding.records.append(record)
            self._let_through()
        elif not isinstance(record, GoBack | FirstItem | Publish | NewProcess):
            self._ready.append(record)

    def _append(self) -> None:
        ready, self._ready = self._ready, []
        self.journal.append(ready)

    def _action_for(self, record: Entry) -> Action | None:
        """Return what must be done before a record is written. It bears repeating after an error."""
        match record:
            case Scalars():
                return self._action_for_points(record)
            case GoBack():
                return partial(self._go_back, record)
            case FirstItem() if self._search is not None:
                if self._search.hear_of_item(record):
                    return partial(self._follow, self._search, record.time)
            case FirstItem() if self._evidence is not None:
                self._evidence.first_items.add((record.key, record.step))
            case NewProcess():
                return partial(self._begin_process, record)
            case Publish() if record.trains:
                self._evidence = None
                return partial(self._train, record.time)
            case Publish():
                return self._publish if self._has_results else partial(self._train, record.time)
            case End():
                return partial(self._end, record)
            case Summary() if record.values.keys() & self.earlier.summary.keys():
                self._has_repeated_summary = True
        if isinstance(record, Logged):
            self._note_addition()
        return None

    def _action_for_points(self, record: Scalars) -> Action | None:
        search, evidence = self._search, self._evidence
        if search is not None:
            must_find = search.hear(record)
            is_due = search.has_progressed and self._resume is None
            if search.is_over and (search.has_progressed or self._resume is not None):
                self._search = None
            self._note_addition()
            return partial(self._follow, search, record.time) if must_find or is_due else None
        if evidence is None:
            return None
        evidence.has_other_params = self._has_other_params
        clue = evidence.hear(record)
        if evidence.has_added:
            self._note_addition()
        if clue is None or self.expects_trainer or (clue.sign is Sign.FURTHER and self.trains):
            return None
        return partial(self._act_on, clue, evidence, record.time)

    def _act_on(self, clue: Clue, evidence: Evidence, now: float) -> None:
        """Nothing has said what the attempt does, and its points now show it."""
        is_anew = clue.sign is Sign.FROM_THE_START
        if is_anew and self.may_set_aside:
            self._start_over()
            return
        is_import = evidence.run is not self.earlier
        if is_import and is_anew:  # It is a second training, whose other curves must not pass for a resume.
            self._evidence = None
            return
        is_requeued = self._is_same_script and self.earlier.status != "finished" and self._if_exists != "append"
        may_resume = is_import or is_requeued
        begin = Place(self._attempt, evidence.first_seq)
        start = Place(self._attempt, evidence.after_baseline) if may_resume and not is_anew else begin
        if may_resume and clue.sign is not Sign.FURTHER:
            search = ByRepeat(self._past(evidence.run, begin), start, clue, evidence)
            cut = search.find()
            if is_anew or cut.steps.get(clue.key) == clue.step:
                self._evidence = None
                self._write_resume(search, cut, now)
        elif clue.sign is not Sign.INSIDE:
            self._train(now, start)

    def _hear_guests(self, now: float) -> None:
        """Where child processes do all the logging, their curves show what the attempt does."""
        logs = [log for log in self.journal.folder.guest_logs() if log.attempt == self.journal.attempt_key]
        if logs:
            self._note_addition()
        if self.earlier.training_curves or not any(log.role == "child" for log in logs):
            return
        reader = OverviewReader(self.journal.folder)
        reader.read()
        curves = reader.curves_of_guests(self._attempt)
        pairs = [(curve, self.earlier.logged[key]) for key, curve in curves.items() if key in self.earlier.logged]
        is_anew = any(new.second_step is not None and new.first_step <= old.first_step for new, old in pairs)
        if is_anew and self.may_set_aside:
            self._start_over()
        elif is_anew or any(new.last.step > old.last.step for new, old in pairs):
            self._train(now)

    def _go_back(self, request: GoBack) -> None:
        """A trainer or the user says where training goes on."""
        self.journal.tell_guests(request.seq)
        if self._bring_back_run_of(request):
            request = replace(request, may_fork=False)
        if request.may_fork and self._fork(request):
            if request.marks and not request.by_trainer:
                return
            request = replace(request, marks=[])  # What is logged again shows whether too much was taken over.
        evidence = self._evidence
        is_prelude = not self.trains and evidence is not None and not evidence.has_advanced
        run = self.earlier if is_prelude else OverviewReader(self.journal.folder).read()
        mark = place_of_mark(run, request)
        is_foreign = bool(request.marks) and mark is None and all(other.run != run.id for other in request.marks)
        is_from_zero = mark is None and request.step <= 0
        if self.may_set_aside and (is_foreign or is_from_zero):
            self._start_over()
        elif request.by_trainer and (is_from_zero or self._if_exists == "append"):
            self.expects_trainer = False  # It is a further stage, or else its points will show that it is not.
            self._train(request.time)
        else:
            # A baseline that came before is of the checkpoint's model, so it stays, unless the run has it already.
            start = Place(self._attempt, evidence.after_baseline if evidence and is_prelude else request.seq)
            end = end_of_branch(run, request, Place(self._attempt, 0) if is_prelude else start)
            self._search = search_for(request, self._past(run, end), start, mark)
            self._evidence = self._resume = None
            self._follow(self._search, request.time)

    def _bring_back_run_of(self, request: GoBack) -> bool:
        """If the checkpoint is of a run that was set aside from the folder, go on with that one, and return True."""
        has_nothing_to_lose = self._if_exists is None and not self._has_results and self._resume is None
        if not (self.may_set_aside or has_nothing_to_lose):
            return False
        returning = run_set_aside_for(self.journal.folder, self.earlier, request)
        if returning is None:
            return False
        self._replace_run(returning)
        self._evidence = None
        return True

    def _fork(self, request: GoBack) -> bool:
        """Take over the curves of the run that made the checkpoint, and return whether there is such a run."""
        if self._inheritance is None:
            if place_of_mark(self.earlier, request) is not None:  # This is a copy of that run.
                return False
            parent = find_parent(request, self.journal.folder, self._root)
            if parent is None or (self._if_exists == "append" and self._has_results):
                return False
            if self.may_set_aside:
                self._start_over()
            run = OverviewReader(self.journal.folder).read()
            if self._has_results or any(curve.points > 1 for curve in run.own_curves.values()):
                start = Place(self._attempt, request.seq - ROOM_FOR_PARENT - 1)
                self._ready.append(Resume(request.time, start, Place(0, 0), -1))
            self._inheritance = inheritance(parent, request)
            self._evidence = self._search = self._resume = self._original = None
        self._append()
        for part in self._inheritance:
            if isinstance(part, Rows):
                self.journal.unwritten += encode_rows(part)
            else:
                self._ready.append(part)
            if isinstance(part, Parent):
                self._listener.announce(f"branching from the run {part.name!r} after step {part.step:,}", hides=True)
            self._append()
        self._inheritance = None
        self._begin_training()
        return True

    def _follow(self, search: Search, now: float) -> None:
        """Store what a search finds. A finished run whose job is merely submitted again stays as it is."""
        cut = search.find()
        if cut is None:
            return
        hides_points = cut.hides_points or search.past.end.attempt < search.past.run.training.number
        if cut.hides_points and not cut.keeps_points and self.may_set_aside:
            self._start_over()
        elif hides_points or search.has_progressed or self.trains or self.earlier.status != "finished":
            self._write_resume(search, cut, now)

    def _write_resume(self, search: Search, cut: Cut, now: float) -> None:
        gap = search.gap(cut)
        start = max(search.start, Place(self._attempt, 1)) if gap else search.start  # An empty range hides nothing.
        resume = Resume(now, start, cut.place or search.past.end, search.resumed_step(cut), gap)
        before, self._resume = self._resume, resume
        if before is None or (before.start, before.to, before.gap) != (resume.start, resume.to, resume.gap):
            self._ready.append(resume)
        if not self.trains or (before is None and cut.hides_points):
            outcome = "; what it logged later is superseded" if cut.hides_points else ""
            self._announce(f"resuming {self._run_in_words} after step {resume.step:,}{outcome}", hides=cut.hides_points)
        self._begin_training()

    def _train(self, now: float, start: Place | None = None) -> None:
        """The attempt trains, and hides nothing of the earlier ones."""
        if not self.trains:
            begin = Place(self._attempt, 0)
            self._ready.append(Resume(now, start or begin, begin, self.earlier.step or 0))
            self._announce(f"continuing {self._run_in_words}")
        self._begin_training()

    def _begin_training(self) -> None:
        self.trains = True
        self._publish()

    def _start_over(self) -> None:
        changes = self._holding.describe_changes()
        aside = self._replace_run(None)
        news = f"training starts over, so {shown_path(self.journal.folder.path)} is a new run"
        if aside is not None:
            news += f"{f' ({changes})' if changes else ''}; the earlier one is now {shown_path(aside.path)}"
        self._listener.announce(news, hides=True)
        self._begin_training()

    def _replace_run(self, returning: RunFolder | None) -> RunFolder | None:
        self._listener.leave()
        aside = self.journal.replace_run(returning)
        self._take_up(OverviewReader(self.journal.folder).read())
        held, self._holding = self._holding.take_all(), Holding(self.earlier.params)
        self._holding.records = held
        return aside

    def _begin_process(self, request: NewProcess) -> None:
        if request.replaces_all:
            self._evidence = None
            self._ready.append(Resume(request.time, Place(self._attempt, request.seq), Place(0, 0), -1))
        else:
            run = self.overviews.read(saves=True)
            self._evidence = Evidence(run, request.seq)
            # Nothing says which script this is, and one that scores an earlier checkpoint again resumes nothing.
            scores = {key for key in run.logged if parse_key(key)[0] > Split.NONE}
            self._evidence.mute_keys = scores if len(scores) < len(run.logged) else set()

    def _end(self, end: End) -> None:
        """Settle what is still open, by all that the attempt has logged."""
        if not self.trains:
            self._hear_guests(end.time)
        if self.trains:
            return
        if self.may_set_aside and self._was_a_short_training:
            self._start_over()
        elif not self.earlier.training_curves and self._has_added:
            self._train(end.time)
        else:
            changes = self._holding.describe_changes()
            kept = f", and keeps its params ({changes} here)" if changes else ""
            self._listener.announce(f"this adds to {self._run_in_words}{kept}", hides=False)
            if not self._has_added and end.status != "finished":  # It may have been about to start over.
                self._holding.records = [record for record in self._holding.records if type(record) is Provenance]
            self._publish()
            self._write_held(self._holding.take_additions(labels=True))

    @property
    def _was_a_short_training(self) -> bool:
        """Whether the first step that the attempt logged again, and no further one, was no baseline."""
        curves, evidence = self.earlier.training_curves, self._evidence
        if evidence is None or self.expects_trainer:
            return False
        if all(curve.points == 1 for curve in curves.values()):
            return evidence.has_only_begun_again or (self._has_repeated_summary and self._has_other_params)
        return evidence.has_only_begun_again and self._has_other_params

    def _note_addition(self) -> None:
        if not self._has_added:
            self._has_added = True
            self._publish_at = time.monotonic() + PUBLISH_AFTER

    def _publish(self) -> None:
        was_published, self.is_published = self.is_published, True
        if self._original is not None:
            step = self._resume.step if self._resume else self.earlier.step or 0
            self._ready.append(replace(self._original, step=step))
            self._listener.announce(f"this copy of the run {self._original.name!r} is now a branch of it", hides=True)
            self._original = None
        self._let_through()
        if not was_published:
            self._listener.publish()

    def _let_through(self) -> None:
        if self.trains:
            self._write_held(self._holding.take_all())
        elif self.is_published:
            self._write_held(self._holding.take_additions(labels=not self.may_set_aside))

    def _write_held(self, records: Iterable[Entry]) -> None:
        for record in records:
            if not isinstance(record, Relabel):
                self._ready.append(record)
                continue
            try:
                self.journal.label(record.change)
            except (OSError, ValueError) as error:
                tell(f"the labels could not be kept in {self.journal.folder.path} ({error})")

    def _announce(self, news: str, *, hides: bool = False) -> None:
        changes = self._holding.describe_changes()
        self._listener.announce(f"{news} ({changes})" if changes else news, hides=hides)

    def _past(self, run: Overview, end: Place) -> Past:
        return Past(self.journal.folder, run, end, self._attempt if self._if_exists == "append" else 0)

    @property
    def _attempt(self) -> int:
        return self.journal.position.segment

    @property
    def _is_same_script(self) -> bool:
        return self.earlier.training.script in (None, self.journal.start.script)

    @property
    def _has_other_params(self) -> bool:
        return self._is_same_script and bool(self._holding.changed_params)

    @property
    def _run_in_words(self) -> str:
        status = "" if self.trains else f"{self.earlier.status} "
        return f"the {status}run {self.journal.labels.name!r} in {shown_path(self.journal.folder.path)}"
