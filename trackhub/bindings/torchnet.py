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
        self._test_loss_sum: Any = None
        self._starting: dict[str, Any] | None = None
        """The state of a training whose `on_start` hook is running."""
        self.wrap(engine, "hook", self._follow)
        self.watch("train")

    @classmethod
    def fits(cls, engine: object) -> bool:
        return hasattr(engine, "hooks")

    def optimizers(self) -> Sequence[Any]:
        return [self._optimizer]

    def _follow(self, hook: Callable[..., None], name: str, state: dict[str, Any]) -> None:
        if state["train"]:
            self._starting = state if name == "on_start" else None
        hook(name, state)
        if state["train"]:
            self._follow_training(name, state)
        else:
            self._follow_test(name, state)

    def _follow_training(self, name: str, torchnet_state: dict[str, Any]) -> None:
        state = self.state
        state.metrics = torchnet_state.get("metrics", {})
        self._optimizer = torchnet_state["optimizer"]
        if name == "on_start":
            self._starting = None
            self._catch_up(torchnet_state)
            self.fire(Events.STARTED)
        elif name == "on_start_epoch":
            state.epoch = torchnet_state["epoch"] + 1
            self.fire(Events.EPOCH_STARTED)
        elif name == "on_sample":
            state.iteration = self._earlier_iterations + torchnet_state["t"] + 1
            state.output = None
            self.fire(Events.ITERATION_STARTED)
        elif name == "on_forward" and state.output is None:  # L-BFGS goes forward many times in a step.
            state.output = {"loss": torchnet_state["loss"].detach()}
        elif name == "on_update":
            self.fire(Events.ITERATION_COMPLETED)
        elif name == "on_end_epoch":
            self.fire(Events.EPOCH_COMPLETED)
        elif name == "on_end":
            self.fire(Events.COMPLETED)

    def _catch_up(self, torchnet_state: dict[str, Any]) -> None:
        """Take the counters of a training that starts, which the user's hook may have resumed."""
        self._earlier_iterations = _uncounted_iterations(torchnet_state)
        self.state.iteration = self._earlier_iterations + torchnet_state["t"]
        self.state.epoch = torchnet_state["epoch"]

    def _follow_test(self, name: str, torchnet_state: dict[str, Any]) -> None:
        if name == "on_start":
            self._test_loss_sum = None
        elif name == "on_forward" and torchnet_state["loss"] is not None:
            self._add_test_loss(torchnet_state["loss"])
        elif name == "on_end":
            if self._starting is not None:  # A baseline belongs where the training starts.
                self._catch_up(self._starting)
            self.state.dataloader = torchnet_state["iterator"]  # Nothing else tells a test set from validation.
            mean = {} if self._test_loss_sum is None else {"loss": self._test_loss_sum / torchnet_state["t"]}
            self.report("validation", {**mean, **torchnet_state.get("metrics", {})})

    def _add_test_loss(self, loss: Any) -> None:
        if hasattr(loss, "detach"):
            loss = loss.detach().float().mean()
        self._test_loss_sum = loss if self._test_loss_sum is None else self._test_loss_sum + loss


def _uncounted_iterations(torchnet_state: dict[str, Any]) -> int:
    """Return the iterations before a resume that torchnet's counter `t` lacks: a hook often sets only `epoch`."""
    if torchnet_state["t"] or not torchnet_state["epoch"] or not isinstance(torchnet_state["iterator"], Sized):
        return 0
    return int(torchnet_state["epoch"] * len(torchnet_state["iterator"]))
