"""bootstrap.pytorch's engine."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from trackhub.bindings.base import Binding
from trackhub.engine.events import Events

# Series that bootstrap logs about its own loop.
_BOOKKEEPING = ("epoch", "batch", "timer.process", "timer.load")


class BootstrapBinding(Binding):
    """Follows `engine.hook`, which puts it after the user's hooks and shows it evaluations of any `mode`.

    Hooks get no arguments, so the values come from the lists in which bootstrap's own `Logger` keeps them.
    """

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._seen_lengths: dict[str, int] = {}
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
        if mode == "train":
            self._follow_training(moment)
        elif moment == "flush":
            if not self._has_trained and "train" in self.engine.dataset:  # A baseline belongs where it was resumed.
                self._catch_up()
            tag = "validation" if mode == "eval" else mode
            self.report(tag, self._take_new(f"{mode}_epoch."))

    def _follow_training(self, moment: str) -> None:
        state = self.state
        if moment == "start":
            self._catch_up()
            self.fire(Events.STARTED)
        elif moment == "start_epoch":
            state.epoch = self.engine.epoch + 1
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

    def _catch_up(self) -> None:
        self.state.epoch = self.engine.epoch
        self.state.iteration = self._iterations_done()

    def _iterations_done(self) -> int:
        """Return the iterations before a resume. Bootstrap's checkpoints hold the epoch alone."""
        epochs: int = self.engine.epoch
        if not epochs:
            return 0
        return epochs * len(self.engine.dataset["train"].make_batch_loader())

    def _take_new(self, prefix: str) -> dict[str, Any]:
        """Return the last value of each series with this prefix that has grown since it was last looked at."""
        new = {}
        for key, series in sys.modules["bootstrap.lib.logger"].Logger().values.items():
            if not key.startswith(prefix) or len(series) == self._seen_lengths.get(key, 0):
                continue
            self._seen_lengths[key] = len(series)
            name = key.removeprefix(prefix)
            if name not in _BOOKKEEPING:
                new[name] = series[-1]
        return new
