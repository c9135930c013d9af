"""The latest values of a run, from the end of its journal. It is quick however long the run is, and needs no cache."""

from collections.abc import Iterable

from trackhub.journal.folder import RunFolder
from trackhub.journal.reader import TAIL_BYTES, Chunk, Position, end_position, read_chunks, read_last_chunks
from trackhub.journal.records import End, Entry, Failure, Restart, Rewind, Scalars, Start
from trackhub.support.keys import diverged_keys, is_system_key

LONGEST_TAIL_BYTES = 1 << 22


class Tail:
    """Starts near the journal's end, further back if there is no point, and takes in what is new at each `read_on`."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._start_near_the_end()

    def _start_near_the_end(self) -> None:
        for size in (TAIL_BYTES, LONGEST_TAIL_BYTES):
            self.latest: dict[str, Scalars] = {}
            """For each key, the record that has its latest value."""
            self.active_time: float | None = None
            """When the latest point was logged, or the attempt began if that is later."""
            self.failure: Failure | None = None
            self.began = 0.0
            """When training last began or resumed, if that has been seen."""
            self.end: End | None = None
            self.new: list[Scalars] = []
            """The points that the last reading took in, since the last resume among them."""
            self.position = Position()
            self._take_in(read_last_chunks(self._folder, size))
            if self.latest:
                break

    def read_on(self) -> None:
        """Take in what has been written since the last call."""
        end = end_position(self._folder)
        self.new = []
        if end < self.position:  # Another run has taken the folder's place.
            self._start_near_the_end()
        elif end > self.position:
            self._take_in(read_chunks(self._folder, self.position))

    def _take_in(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            for record in chunk.records:
                if type(record) is Scalars:
                    self.new.append(record)
                else:
                    self._note(record)
            self.position = chunk.end
        self._take_in_points()

    def _note(self, record: Entry) -> None:
        if isinstance(record, Failure):
            self.failure = record
        elif isinstance(record, End):
            self.end = record
        elif isinstance(record, Start | Restart | Rewind):
            self._take_in_points()
            self.new = []
            self.failure = self.end = None
            self.began = self.active_time = record.time
            if isinstance(record, Rewind) and record.step is not None:
                self.latest = {key: old for key, old in self.latest.items() if _survives(old, record.step)}

    def _take_in_points(self) -> None:
        newest: dict[str, Scalars] = {}
        known = newest.keys()
        for record in reversed(self.new):
            if not record.values.keys() <= known:
                newest.update({key: record for key in record.values if key not in known})
        self.latest.update(newest)
        if self.new:
            self.active_time = self.new[-1].time

    @property
    def values(self) -> dict[str, float]:
        return {key: record.values[key] for key, record in self.latest.items()}

    @property
    def step(self) -> int | None:
        """The highest step among the latest values."""
        return max((record.step for key, record in self.latest.items() if not is_system_key(key)), default=None)

    @property
    def diverged(self) -> list[str]:
        """The keys which show that the run has diverged."""
        return diverged_keys(self.values)


def _survives(record: Scalars, rewound_to: int) -> bool:
    return (record.step if record.at is None else record.at) <= rewound_to
