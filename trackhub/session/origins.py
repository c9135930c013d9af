"""Which run, and which of its attempts, a checkpoint comes from."""

from contextlib import suppress

from trackhub.journal.folder import RunFolder
from trackhub.journal.lineage import LAST_SEQ
from trackhub.journal.moving import runs_set_aside
from trackhub.journal.records import Place
from trackhub.runs.overview import Attempt, Overview
from trackhub.runs.overview_reader import read_overview
from trackhub.session.requests import GoBack


def place_of_mark(run: Overview, request: GoBack) -> Place | None:
    """Return where in this run the checkpoint was made, if it has a mark of this run."""
    numbers = {attempt.id: attempt.number for attempt in run.attempts}
    places = (Place(numbers[mark.attempt], mark.seq) for mark in request.marks if mark.attempt in numbers)
    return next(places, None)


def end_of_branch(run: Overview, request: GoBack, now: Place) -> Place:
    """Return where the training that made the checkpoint went no further. Without a sign of it, that is `now`."""
    mark = place_of_mark(run, request)
    if mark is not None:
        later = (resume.start for resume in run.resumes if resume.to < resume.start and resume.start > mark)
        return min(now, Place(mark.attempt, LAST_SEQ), *later)
    attempt = _attempt_that_reached(run, request)
    return now if attempt is None or attempt is run.training else Place(attempt.number, LAST_SEQ)


def run_set_aside_for(folder: RunFolder, run: Overview, request: GoBack) -> RunFolder | None:
    """Return the run that made the checkpoint, if that was set aside from the folder which now has `run`."""
    is_too_short = request.by_trainer and not request.marks and _attempt_that_reached(run, request) is None
    if place_of_mark(run, request) is not None or not (request.marks or is_too_short):
        return None
    for aside in runs_set_aside(folder):
        with suppress(OSError, ValueError):
            other = read_overview(aside)
            has_reached = is_too_short and other.params == run.params and _attempt_that_reached(other, request)
            if not other.is_live and (has_reached or place_of_mark(other, request)):
                return aside
    return None


def _attempt_that_reached(run: Overview, request: GoBack) -> Attempt | None:
    """Return the latest attempt that trained, but for those known to have stopped before the trainer's iteration."""
    for attempt in reversed(run.attempts):
        end = attempt.end
        stopped_at = None if end is None or end.status == "finished" or not request.by_trainer else end.at
        if attempt.trains and (stopped_at is None or stopped_at >= request.step):
            return attempt
    return None
