"""What an attempt would change in a run, kept back until it is known whether the attempt may."""

from typing import Any

from msgspec.structs import replace

from trackhub.capture.limits import shortened
from trackhub.journal.records import Params, Provenance
from trackhub.session.requests import Relabel

PARAMS_NAMED = 5


class Holding:
    """Params, provenance and labels, in the order in which they came. `params` are those that the run has."""

    def __init__(self, params: dict[str, Any]) -> None:
        self.records: list[Params | Provenance | Relabel] = []
        self._params = params

    @property
    def changed_params(self) -> dict[str, Any]:
        """The run's params for which the attempt has another value, with that value."""
        records = (record for record in self.records if type(record) is Params)
        given = {key: value for record in records for key, value in record.values.items()}
        return {key: value for key, value in given.items() if value != self._params.get(key, value)}

    def describe_changes(self) -> str:
        """Return the first few params that differ, in words."""
        changed = list(self.changed_params.items())
        old = self._params
        words = [f"{key} is {shortened(new)}, not {shortened(old[key])}" for key, new in changed[:PARAMS_NAMED]]
        if len(changed) > PARAMS_NAMED:
            words.append(f"{len(changed) - PARAMS_NAMED:,} more differ")
        return "; ".join(words)

    def take_all(self) -> list[Params | Provenance | Relabel]:
        """Give up everything."""
        records, self.records = self.records, []
        return records

    def take_additions(self, *, labels: bool) -> list[Params | Provenance | Relabel]:
        """Give up all that changes no param of the run; the labels only if `labels`."""
        changed = self.changed_params
        additions: list[Params | Provenance | Relabel] = []
        for record in self.take_all():
            if type(record) is Params:
                new = {key: value for key, value in record.values.items() if key not in self._params}
                additions += [replace(record, values=new)] if new else []
                rest = {key: value for key, value in record.values.items() if key in changed}
                self.records += [replace(record, values=rest)] if rest else []
            elif type(record) is Relabel and not labels:
                self.records.append(record)
            else:
                additions.append(record)
        return additions
