"""An event whose handlers a signal cut short, such as in a long validation. A resume runs the rest of them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trackhub.distributed import gather_objects, get_rank, is_dtensor
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events
from trackhub.engine.handlers import Place
from trackhub.support.trees import Keys, map_leaves, portable_part


class UnfinishedEvents:
    """The part of a trainer's state that says which handlers have yet to run, and holds what they read.

    The one that was cut short is called again. So that its evaluations count once, the trainer's `_evaluation_parts`
    go back to where they were before the first of those.
    """

    def __init__(self, trainer: Engine) -> None:
        self._trainer = trainer
        self._events = [trainer._handlers_of(event) for event in (Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED)]
        self.saved: dict[str, Any] = {}
        """Empty unless a run was cut short, and has not started again."""
        self._evaluating: tuple[int, list[Place]] | None = None  # The last call of a handler that ran an engine.
        self._before: dict[str, Any] = {}  # The parts, as that call found them.
        trainer._before_inner_run = self._remember_parts
        trainer.add_state_part("unfinished", lambda: self.saved, self._load)
        trainer.add_event_handler(Events.STARTED, self._take_back_evaluations)
        trainer._add_final_observer(Events.STARTED, self._finish)

    def note(self) -> None:
        """Record the handler that an exception has just left. Every rank must call this."""
        state, places = self._trainer.state, self._places()
        seen = map_leaves(portable_part({"output": state.output, "metrics": state.metrics}), _on_host)
        before = self._before if places and self._evaluating == (state.iteration, places) else {}
        by_rank = gather_objects({"places": places, "before": before, **seen})  # Rank 0 often has more handlers.
        if not self.saved:  # Or this run was cut short before it had come to those of the last.
            self.saved = {"ranks": by_rank, "iteration": state.iteration, "epoch": state.epoch}

    def _places(self) -> list[Place]:
        places = [place for handlers in self._events if (place := handlers.place_of_current())]
        return places[-1:]  # An epoch is also completed after an iteration's error that a handler took over.

    def _remember_parts(self) -> None:
        call = self._trainer.state.iteration, self._places()
        if call != self._evaluating:
            self._evaluating = call
            self._before = {key: part.save() for key, part in self._trainer._evaluation_parts.items()}

    def _load(self, saved: Mapping[str, Any]) -> None:
        self.saved = dict(saved)

    def _own_share(self) -> dict[str, Any]:
        """Return what was saved for this rank, unless the trainer has moved on from there."""
        if self.saved.get("iteration") != self._trainer.state.iteration:
            return {}
        ranks: list[dict[str, Any]] = self.saved["ranks"]
        return ranks[min(get_rank(), len(ranks) - 1)]

    def _take_back_evaluations(self, trainer: Engine) -> None:
        self._evaluating = None
        for handlers in self._events:
            handlers.current = None  # The last run may have ended in one of them.
        for key, state in self._own_share().get("before", {}).items():
            if key in trainer._evaluation_parts:
                trainer._evaluation_parts[key].load(state)

    def _finish(self, trainer: Engine) -> None:
        own, state = self._own_share(), trainer.state
        saved, self.saved = self.saved, {}
        if not own:
            return
        epochs_done, state.epoch = state.epoch, saved["epoch"]
        state.output = own["output"]
        state.metrics.update(own["metrics"])
        for name, turn, index in own["places"]:
            handlers = trainer._handlers_of(name)
            trainer._fire(handlers, by_turn=handlers.starting_at(turn, index))
        state.epoch = epochs_done


def _on_host(keys: Keys, leaf: Any) -> Any:
    if is_dtensor(leaf):
        return None
    return leaf.cpu() if isinstance(leaf, Tensor) else leaf
