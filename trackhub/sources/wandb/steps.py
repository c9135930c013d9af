"""The steps of a W&B run that was started more than once."""

from trackhub.sources.base import SourceRun
from trackhub.support.notices import warn
from trackhub.support.secrets import Masker


class Steps:
    """Places the rows of one attempt. What it must remember is in the run's state.

    Offline, the SDK counts from 0 in every attempt. The rows that it counted go after the earlier attempts, as they
    would online. A step that the script gave is kept.
    """

    def __init__(self, run: SourceRun, attempt: str) -> None:
        self._run = run
        new = {"first_step": run.state.get("next_step", 0), "rows": 0, "is_counted": True}
        self._attempt = run.state.setdefault("attempts", {}).setdefault(attempt, new)

    def note_given_step(self) -> None:
        """Note that the script has passed a `step`. The SDK records that once, ahead of the row."""
        self._attempt["is_counted"] = False

    def in_whole_run(self, step: int, *, has_step_field: bool) -> int:
        """Return where the next row belongs, given its step in the file."""
        attempt = self._attempt
        # Older SDKs have no such note, but leave out the step field of a row that was not committed, as one with a
        # given step is by default.
        begins_with_given_step = not has_step_field and not attempt["rows"]
        if begins_with_given_step or step != attempt["rows"]:
            attempt["is_counted"] = False
        if attempt["is_counted"]:
            if attempt["first_step"] and not attempt["rows"]:
                self._warn_of_move()
            attempt["rows"] += 1
            step += attempt["first_step"]
        self._run.state["next_step"] = max(step + 1, self._run.state.get("next_step", 0))
        return step

    def _warn_of_move(self) -> None:
        warn(
            f"the W&B run {Masker().text(self._run.name)!r} was started again and counted from 0, so the rows logged "
            f"without a step now go on from step {self._attempt['first_step']:,}"
        )
