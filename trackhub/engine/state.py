"""What an engine knows about its run."""

from collections.abc import Mapping
from numbers import Number
from typing import TYPE_CHECKING, Any

from trackhub.engine.events import Events, name_of


class State:
    """Counters, the current batch and output, and metrics. Handlers may add attributes of their own."""

    event_to_attr: dict[Any, str] = {
        "GET_BATCH_STARTED": "iteration",
        "GET_BATCH_COMPLETED": "iteration",
        "ITERATION_STARTED": "iteration",
        "ITERATION_COMPLETED": "iteration",
        "EPOCH_STARTED": "epoch",
        "EPOCH_COMPLETED": "epoch",
        "STARTED": "epoch",
        "COMPLETED": "epoch",
    }
    """The attribute that counts each event. An event and its name are the same key.

    The class has the built-in events. The state of an engine with counted events of its own has a copy with those too.
    """

    def __init__(self, **kwargs: Any) -> None:
        self.iteration = 0
        """The number of the current iteration, counted from 1 across all epochs; 0 before the first."""
        self.epoch = 0
        """The number of the current epoch, counted from 1; 0 before the first."""
        self.epoch_length: int | None = None
        """The iterations in an epoch; None while that is not known."""
        self.max_epochs: int | None = None
        """The epoch after which the run ends, unless it is limited by `max_iters`."""
        self.max_iters: int | None = None
        """The iteration after which the run ends, unless it is limited by `max_epochs`."""
        self.output: Any = None
        """What the engine's function returned for the latest batch."""
        self.batch: Any = None
        """The current batch."""
        self.metrics: dict[str, Any] = {}
        """The latest value of each attached metric, by name."""
        self.dataloader: Any = None
        """The data that the run goes through."""
        self.seed: int | None = None
        """This rank's seed, which a `DeterministicEngine` sets as its epochs begin. Setting it seeds nothing."""
        self.times: dict[str, float | None] = {Events.EPOCH_COMPLETED.name: None, Events.COMPLETED.name: None}
        """The seconds that the last epoch and the run took, under "EPOCH_COMPLETED" and "COMPLETED"."""
        for name, value in kwargs.items():
            setattr(self, name, value)
        self._add_counters({})

    def _add_counters(self, event_to_attr: Mapping[Any, str]) -> None:
        """Count these events too, in this state alone, and start at 0 each counter that it lacks."""
        if event_to_attr:
            self.event_to_attr = {**State.event_to_attr, **event_to_attr}
        for counter in self.event_to_attr.values():
            if not hasattr(self, counter):
                setattr(self, counter, 0)

    def get_event_attrib_value(self, event_name: Any) -> int:
        """Return the value of the event's counter."""
        counter = self.event_to_attr.get(name_of(event_name))
        if counter is None:
            raise RuntimeError(f"{event_name} has no counter; give it one with register_events(..., event_to_attr=)")
        count: int = getattr(self, counter)
        return count

    def __repr__(self) -> str:
        lines = ["State:\n"]
        for name, value in vars(self).items():
            if name != "event_to_attr":
                shown = value if isinstance(value, Number | str) else type(value)
                lines.append(f"\t{name}: {shown}\n")
        return "".join(lines)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...
