"""An event whose handlers a signal cut short, such as in a long validation. A resume runs the rest of them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trackhub.distributed import gather_objects, get_rank, is_dtensor
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events
from trackhub.support.trees import Keys, map_leaves, portable_part


class UnfinishedEvents:
    """The part of a trainer's state that says which handlers have yet to run, and holds what they read."""

    def __init__(self, trainer: Engine) -> None:
        self._trainer = trainer
        self.saved: dict[str, Any] = {}
        """Empty unless a run was cut short, and has not started again."""
        trainer.add_state_part("unfinished", lambda: self.saved, self._load)
        trainer._add_final_observer(Events.STARTED, self._finish)

    def note(self) -> None:
        """Record the handler that an exception has just left. Every rank must call this."""
        trainer, state = self._trainer, self._trainer.state
        events = [trainer._failed_handlers.get(name) for name in ("ITERATION_COMPLETED", "EPOCH_COMPLETED")]
        places = [place for place in events if place is not None]
        seen = map_leaves(portable_part({"output": state.output, "metrics": state.metrics}), _on_host)
        by_rank = gather_objects({"places": places, **seen})  # Rank 0 often has more handlers.
        if not self.saved:  # Or this run was cut short before it had come to those of the last.
            self.saved = {"ranks": by_rank, "iteration": state.iteration, "epoch": state.epoch}

    def _load(self, saved: Mapping[str, Any]) -> None:
        self.saved = dict(saved)

    def _finish(self) -> None:
        saved, self.saved = self.saved, {}
        trainer, state = self._trainer, self._trainer.state
        if saved.get("iteration") != state.iteration or trainer.should_terminate:
            return
        epochs_done, state.epoch = state.epoch, saved["epoch"]
        own = saved["ranks"][min(get_rank(), len(saved["ranks"]) - 1)]
        state.output = own["output"]
        state.metrics.update(own["metrics"])
        for name, turn, index in own["places"]:
            trainer._fire(trainer._handlers_of(name).starting_at(turn, index))
        state.epoch = epochs_done


def _on_host(keys: Keys, leaf: Any) -> Any:
    if is_dtensor(leaf):
        return None
    return leaf.cpu() if isinstance(leaf, Tensor) else leaf
