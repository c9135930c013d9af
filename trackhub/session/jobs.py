"""How the job of a sweep has ended, in which a logger was opened. Hydra and Optuna catch a job's error, and go on."""

import sys
import traceback
from typing import Any, Protocol

from trackhub.session.endings import Verdict, verdict_after


class Job(Protocol):
    """One job of a sweep."""

    @property
    def has_crashed(self) -> bool:
        """Whether the sweep keeps the job's exception, and so its frames, in which a logger is never dropped."""

    def verdict(self, logged_at: float | None) -> Verdict | None:
        """Return how it has ended. None while it runs, or if the logger has outlived it, by logging at that time."""


class _HydraJob:
    def __init__(self, result: Any) -> None:
        self._result = result

    @property
    def has_crashed(self) -> bool:
        return bool(self._result.status.name == "FAILED")

    def verdict(self, logged_at: float | None) -> Verdict | None:
        if self.has_crashed:
            return verdict_after(self._result._return_value)  # The public name prints, and raises it.
        return Verdict("finished") if self._result.status.name == "COMPLETED" else None


class _OptunaTrial:
    has_crashed = False

    def __init__(self, trial: Any) -> None:
        self._study, self._number = trial.study, trial.number

    def verdict(self, logged_at: float | None) -> Verdict | None:
        try:
            trial = self._study.get_trials(deepcopy=False)[self._number]
        except Exception:  # The study's database may be gone, and the run must still be closed.
            return None
        if trial.datetime_complete is None or (logged_at or 0) > trial.datetime_complete.timestamp():
            return None
        return Verdict("failed" if trial.state.name == "FAIL" else "finished", is_pruned=trial.state.name == "PRUNED")


def current_job() -> Job | None:
    """Return the innermost job that this thread is in. No frame is kept, since that would keep the job's model."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if function == ("hydra.core.utils", "run_job") and "ret" in frame.f_locals:
            return _HydraJob(frame.f_locals["ret"])
        if function == ("optuna.study._optimize", "_run_trial") and "trial" in frame.f_locals:
            return _OptunaTrial(frame.f_locals["trial"])
    return None
