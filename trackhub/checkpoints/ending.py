"""Whether a training is over, and what a command that is submitted again does then."""

from collections.abc import Mapping

from trackhub.checkpoints.unfinished import UnfinishedEvents
from trackhub.distributed import get_rank
from trackhub.engine.engine import Engine, running_engines
from trackhub.engine.events import Events
from trackhub.engine.extensions import StatePart
from trackhub.support.notices import tell


def mark_stopped_early(trainer: Engine) -> None:
    """Record that the run is over for good, unlike one that a restart goes on from, such as after a time limit."""
    if isinstance(trainer, Engine):
        trainer.state.stopped_early = True


class Ending:
    """The part of a trainer's state that says whether it has stopped early, and whether COMPLETED is yet to come.

    The second is recorded only if `saves_when_completed`, since no later checkpoint would take it back otherwise.
    """

    def __init__(self, trainer: Engine, unfinished: UnfinishedEvents, *, saves_when_completed: bool) -> None:
        self._trainer = trainer
        self._unfinished = unfinished
        self._saves_when_completed = saves_when_completed
        self._load({})
        trainer.add_state_part("ending", self._save, self._load)
        trainer._evaluation_parts["ending"] = StatePart(self._save, self._load)
        trainer.add_event_handler(Events.STARTED, self._clear)

    def keep(self, *, also_early_stop: bool) -> None:
        """Make the next `run` train nothing if the loaded run is over."""
        trainer = self._trainer
        usual_setting = trainer._start_over_when_finished
        trainer._start_over_when_finished = False

        def at_first_start() -> None:
            first_start.remove()
            trainer._start_over_when_finished = usual_setting
            if also_early_stop and "stopped_early" in self._loaded:
                mark_stopped_early(trainer)
                self._end_at_once("stopped early")
            elif trainer._is_finished():
                self._end_at_once("finished")

        first_start = trainer.add_event_handler(Events.STARTED, at_first_start)

    def _end_at_once(self, how: str) -> None:
        lacks_completed = "lacks_completed" in self._loaded or self._unfinished.saved
        self._trainer.terminate(skip_completed=not lacks_completed)
        if get_rank() == 0:
            tell(f"the run had {how} at iteration {self._trainer.state.iteration}; there is nothing to train")

    def _clear(self) -> None:
        self._trainer.state.stopped_early = False

    def _save(self) -> dict[str, bool]:
        trainer = self._trainer
        saved = {"stopped_early": True} if trainer.state.stopped_early else {}
        is_before_completed = trainer in running_engines() and trainer.last_event_name != Events.COMPLETED
        if self._saves_when_completed and is_before_completed and (saved or trainer._is_finished()):
            saved["lacks_completed"] = True
        return saved

    def _load(self, saved: Mapping[str, bool]) -> None:
        self._loaded = saved
        self._trainer.state.stopped_early = "stopped_early" in saved
