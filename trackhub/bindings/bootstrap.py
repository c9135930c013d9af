"""bootstrap.pytorch's engine."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from trackhub.bindings.base import Binding
from trackhub.engine.events import Events

_BOOKKEEPING = ("epoch", "batch", "timer.process", "timer.load")


class BootstrapBinding(Binding):
    """Hooks get no arguments, so the values come from the lists in which bootstrap's own `Logger` keeps them.

    It follows `engine.hook`, which puts it after the user's hooks and shows it evaluations of any `mode`.
    """

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._lengths: dict[str, int] = {}
        self.wrap(engine, "hook", self._follow)
        self.wrap(engine, "train", self._train)
        self.watch("train")

    @classmethod
    def fits(cls, engine: object) -> bool:
        return hasattr(engine, "register_hook") and hasattr(engine, "train_epoch")

    def optimizers(self) -> Sequence[Any]:
        return [self.engine.optimizer]

    def params(self) -> object:
        return sys.modules["bootstrap.lib.options"].Options().options

    def _train(self, train: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = train(*args, **kwargs)
        self.fire(Events.COMPLETED)  # No hook marks the end.
        return result

    def _follow(self, hook: Callable[[str], None], name: str) -> None:
        mode, _, moment = name.rpartition("_on_")
        if moment == "start_epoch":
            self._take_new(f"{mode}_")  # Those from before a resume.
        hook(name)
        engine, state = self.engine, self.state
        if mode != "train":
            if moment == "flush":
                self.report("validation" if mode == "eval" else mode, self._take_new(f"{mode}_epoch."))
        elif moment == "start":
            # Its checkpoints hold the epoch alone.
            state.epoch = engine.epoch
            state.iteration = engine.epoch and engine.epoch * len(engine.dataset["train"].make_batch_loader())
            self.fire(Events.STARTED)
        elif moment == "start_epoch":
            state.epoch = engine.epoch + 1
            self.fire(Events.EPOCH_STARTED)
        elif moment == "start_batch":
            state.iteration += 1
            self.fire(Events.ITERATION_STARTED)
        elif moment == "end_batch":
            state.output = state.metrics = self._take_new("train_batch.")
            self.fire(Events.ITERATION_COMPLETED)
        elif moment == "flush":
            self.report("training", self._take_new("train_epoch."))
            self.fire(Events.EPOCH_COMPLETED)

    def _take_new(self, prefix: str) -> dict[str, Any]:
        """The last value of each series with this prefix that has grown since it was last looked at."""
        new = {}
        for key, series in sys.modules["bootstrap.lib.logger"].Logger().values.items():
            if key.startswith(prefix) and len(series) != self._lengths.get(key, 0):
                self._lengths[key] = len(series)
                if (name := key.removeprefix(prefix)) not in _BOOKKEEPING:
                    new[name] = series[-1]
        return new
