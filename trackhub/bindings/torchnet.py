"""torchnet's hook engine."""

from collections.abc import Callable, Sequence, Sized
from typing import Any

from trackhub.bindings.base import Binding
from trackhub.engine.events import Events


class TorchnetBinding(Binding):
    """Follows `engine.hook`, so the user's one hook per name stays, runs first and may be set at any time.

    What those hooks put in `state["metrics"]` is the metrics.
    """

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._optimizer: Any = None
        self._earlier_iterations = 0
        self._test_loss: Any = None
        self.wrap(engine, "hook", self._follow)
        self.watch("train")

    @classmethod
    def fits(cls, engine: object) -> bool:
        return hasattr(engine, "hooks")

    def optimizers(self) -> Sequence[Any]:
        return [self._optimizer]

    def _follow(self, hook: Callable[..., None], name: str, state: dict[str, Any]) -> None:
        hook(name, state)
        (self._follow_training if state["train"] else self._follow_test)(name, state)

    def _follow_training(self, name: str, theirs: dict[str, Any]) -> None:
        state = self.state
        state.metrics, self._optimizer = theirs.get("metrics", {}), theirs["optimizer"]
        if name == "on_start":
            # To resume, a hook sets `epoch`, and seldom `t` too.
            unset = not theirs["t"] and theirs["epoch"] and isinstance(theirs["iterator"], Sized)
            self._earlier_iterations = theirs["epoch"] * len(theirs["iterator"]) if unset else 0
            state.iteration, state.epoch = self._earlier_iterations + theirs["t"], theirs["epoch"]
            self.fire(Events.STARTED)
        elif name == "on_start_epoch":
            state.epoch = theirs["epoch"] + 1
            self.fire(Events.EPOCH_STARTED)
        elif name == "on_sample":
            state.iteration, state.output = self._earlier_iterations + theirs["t"] + 1, None
            self.fire(Events.ITERATION_STARTED)
        elif name == "on_forward" and state.output is None:  # L-BFGS goes forward many times in a step.
            state.output = {"loss": theirs["loss"].detach()}
        elif name == "on_update":
            self.fire(Events.ITERATION_COMPLETED)
        elif name == "on_end_epoch":
            self.fire(Events.EPOCH_COMPLETED)
        elif name == "on_end":
            self.fire(Events.COMPLETED)

    def _follow_test(self, name: str, theirs: dict[str, Any]) -> None:
        if name == "on_start":
            self._test_loss = None
        elif name == "on_forward" and (loss := theirs["loss"]) is not None:
            loss = loss.detach().float().mean() if hasattr(loss, "detach") else loss
            self._test_loss = loss if self._test_loss is None else self._test_loss + loss
        elif name == "on_end":
            mean = {} if self._test_loss is None else {"loss": self._test_loss / theirs["t"]}
            self.report("validation", {**mean, **theirs.get("metrics", {})})
