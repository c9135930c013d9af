"""Keeping a tracker's media the same as the run's, each once."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from trackhub.backends.base import Backend
from trackhub.delivery.caller import CAPTION, delete_from
from trackhub.delivery.cursor import Cursor
from trackhub.delivery.shown import RunView, resumes_between
from trackhub.journal.lineage import LAST_SEQ
from trackhub.journal.reader import Position, read_chunks
from trackhub.journal.records import Artifact, Entry


class MediaCorrector:
    """Takes back the media that a tracker may have wrong, or may get twice, and says what must then be sent again.

    No plan is stored: until all that is done, the cursor does not move, so a later delivery finds the same.
    """

    def __init__(self, view: RunView, backend: Backend, cursor: Cursor) -> None:
        self.resumes = cursor.media_resumes
        """Once what was yielded is sent, the tracker has the media that are in force after this many resumes."""
        self._view = view
        self._backend = backend
        self._cursor = cursor
        self._resumes_seen = -1
        self._first_steps: dict[str, int] = {}
        self._start = Position()

    def take_back(self, loaded: Position) -> bool:
        """At first and after each resume, have the backend delete what is wrong. Returns whether it has.

        It may have got the media up to `loaded`. Those past the cursor go too, and are for the caller to send again.
        """
        view = self._view
        if self._resumes_seen >= len(view.run.resumes):
            return False
        view.look()
        is_taken_back = False
        if view.run.media and (wrong := self._wrong(loaded)):
            with suppress(NotImplementedError):
                self._first_steps = delete_from(self._backend, wrong, self._backend.take_back_media)
                self._start, is_taken_back = Position(), True
        self._resumes_seen = len(view.run.resumes)
        return is_taken_back

    def history(self) -> Iterator[list[Entry]]:
        """Yield what is in force of the media that were taken back before the cursor. A new call goes on from there."""
        view, first_steps = self._view, self._first_steps
        for chunk in read_chunks(view.folder, self._start, self._cursor.media, scalars=False) if first_steps else ():
            self._start = chunk.end
            yield [item for item in _media_in(view.shown(chunk)) if item.step >= first_steps.get(item.key, math.inf)]
        self._first_steps, self.resumes = {}, self._resumes_seen

    def _wrong(self, loaded: Position) -> dict[str, int]:
        """Return the keys of the media that are in doubt, each with the lowest step among them."""
        cursor, first_steps = self._cursor, dict[str, int]()
        chunks = read_chunks(self._view.folder, cursor.media, loaded.joined(cursor.unsure_to), scalars=False)
        unsure = (record for chunk in chunks for record in _media_in(chunk.lines))
        for record in chain(self._changed(), unsure):
            for key in [record.key] if self._backend.shows_captions else [record.key, record.key + CAPTION]:
                first_steps[key] = min(record.step, first_steps.get(key, record.step))
        return first_steps

    def _changed(self) -> Iterator[Any]:
        """Yield the media before the cursor that a resume has superseded or brought back, since the last correction."""
        view, cursor = self._view, self._cursor
        if cursor.media == Position():
            return
        lineages = view.lineages_since(cursor.media_resumes)
        start = view.start_of(resumes_between(lineages))
        for chunk in read_chunks(view.folder, start, cursor.media, scalars=False) if start.segment < LAST_SEQ else ():
            media = _media_in(chunk.lines)
            times_kept = Counter(id(record) for lineage in lineages for record in lineage.kept(chunk.log, media))
            yield from (record for record in media if 0 < times_kept[id(record)] < len(lineages))


def _media_in(lines: list[Any]) -> list[Any]:
    """Artifacts are left out: they may be large, and after `prune` the tracker has the only copy."""
    return [line for line in lines if isinstance(line, Entry) and line._collection and type(line) is not Artifact]
