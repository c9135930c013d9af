"""Steps for the values that were logged with none, which TensorBoard and MLflow store at step 0."""

from collections.abc import Iterator

import msgspec

from trackhub.journal.records import Entry, Scalars
from trackhub.sources.base import NewProcess


class Numbering(msgspec.Struct):
    """Counts the values of each key that has no other step than 0."""

    counts: dict[str, int] = {}
    stepped: set[str] = msgspec.field(default_factory=lambda: {"hp_metric"})
    """The keys that have another; and the placeholder that Lightning logs at step 0 with its params."""

    @property
    def was_mistaken(self) -> bool:
        """Whether a key that was numbered has since got a step, so that its zeros were true."""
        return any(self.counts.get(key, 0) > 1 for key in self.stepped)

    def number(self, records: list[Entry]) -> list[Entry]:
        """Return the records, with each such value at its number."""
        with_step = [record.values for record in records if type(record) is Scalars and record.step]
        self.stepped.update(*with_step)
        return records if len(with_step) == len(records) else list(self._numbered(records))

    def _numbered(self, records: list[Entry]) -> Iterator[Entry]:
        for record in records:
            if type(record) is NewProcess:  # One value in each process is a baseline.
                self.counts = {} if record.replaces_all else {key: n for key, n in self.counts.items() if n > 1}
            if type(record) is not Scalars or record.step or self.stepped.issuperset(record.values):
                yield record
                continue
            for key, value in record.values.items():
                step = 0 if key in self.stepped else self.counts.get(key, 0)
                if key not in self.stepped:
                    self.counts[key] = step + 1
                yield Scalars(record.time, step, {key: value})
