"""A run's rows, and the summary that follows from them."""

from collections.abc import Callable, Mapping
from typing import Any

from trackhub.compat.wandb.mappings import Summary
from trackhub.compat.wandb.settings import Start
from trackhub.compat.wandb.statistics import statistics_of
from trackhub.compat.wandb.values import Rows
from trackhub.loggers.door import session_of
from trackhub.loggers.hub import HubLogger
from trackhub.runs.loading import read_run
from trackhub.support.keys import matches


class Results:
    """Logs rows and what the script sets in `summary`, and keeps `summary` reading as W&B's would."""

    def __init__(self, logger: HubLogger, start: Start, open_step: Callable[[], int]) -> None:
        self._logger = logger
        self._open_step = open_step
        self._rows = Rows(logger)
        self._last_values = dict(self._rows.flattened(start.summary))
        if start.resumed and start.step:
            self._last_values["_step"] = start.step - 1
        self._set_by_hand = set(start.set_by_hand)
        self._statistics_so_far: dict[str, dict[str, float]] | None = None
        self.statistics = dict(start.statistics)
        """The names of those that `define_metric` has asked for, by its pattern."""
        self.summary = Summary(self._last_values, self._rows.sections, self._log_summary, self._statistics_of)

    def log_row(self, row: Mapping[str, Any], step: int, time: float, runtime: float) -> None:
        """Log each value of a row as its kind of record."""
        numbers = self._rows.log_media(row, step, self._last_values)
        self._logger.log_metrics(numbers, step)
        if not self._set_by_hand.isdisjoint(numbers):  # As in W&B, a logged value replaces one that was set.
            self._logger.log_summary({key: numbers[key] for key in self._set_by_hand.intersection(numbers)})
        self._last_values.update(_step=step, _timestamp=time, _runtime=runtime)
        self._statistics_so_far = None

    def keep_statistics(self, pattern: str, names: list[str]) -> None:
        """Have the summary hold these statistics of each key that matches."""
        self.statistics[pattern] = names
        self._statistics_so_far = None

    def wrap_up(self) -> None:
        """Log the whole of each table that has grown, and the statistics."""
        self._rows.log_whole_tables()
        if any(self.statistics.values()):
            self._logger.log_summary(dict(self._rows.flattened(self._read_statistics())))

    def _log_summary(self, changes: dict[str, Any]) -> None:
        flat = dict(self._rows.flattened(changes))
        self._set_by_hand.update(flat)
        texts = {key: value for key, value in flat.items() if isinstance(value, str)}
        self._logger.log_params({"summary": texts} if texts else {})
        others = {key: flat[key] for key in flat if key not in texts}
        self._last_values.update(flat)
        self._logger.log_summary(self._rows.log_media(others, self._open_step(), self._last_values))

    def _statistics_of(self, key: str) -> dict[str, float] | None:
        patterns = [pattern for pattern, names in self.statistics.items() if names]
        if key in self._set_by_hand or not matches(key, patterns):
            return None
        if self._statistics_so_far is None:
            self._statistics_so_far = self._read_statistics()
        return self._statistics_so_far.get(key)

    def _read_statistics(self) -> dict[str, dict[str, float]]:
        """They come from the journal, which knows of resumes."""
        run_dir, session = self._logger.run_dir, session_of(self._logger)
        if session is not None:
            session.sync()
        return {} if run_dir is None else statistics_of(read_run(run_dir), self.statistics)
