"""What an engine must offer to be logged: events to subscribe to, and a view of its state."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial, update_wrapper
from typing import Any, ClassVar, Literal

from trackhub.engine.events import CallableEventWithFilter, Events, name_of
from trackhub.engine.state import State

Callback = Callable[[], object]

MARKS_KEY = "trackhub_marks"
"""Where an engine's saved state keeps the marks."""


def step_of(state: State, event_name: Any, fallback_attr: str = "iteration") -> int:
    """Return the value of the counter that an event advances, or of `fallback_attr` for an event that has none."""
    counter = state.event_to_attr.get(name_of(event_name), fallback_attr)
    step: int = getattr(state, counter)
    return step


class Binding:
    """Stands between one engine and its loggers. A subclass hooks into the engine, updates `state` and calls `fire`.

    `state.iteration` and `state.epoch` count from 1. `failure` is the exception that ended the last training, if any.
    Making a binding marks the engine, so that every logger finds this same binding. It is used only on the
    thread that runs the engine.
    """

    EVALUATED: ClassVar = CallableEventWithFilter("evaluated", name="EVALUATED")
    """An engine that evaluates by itself has results: `state.metrics` holds them, and `state.tag` says of what."""
    REPORTED: ClassVar = CallableEventWithFilter("reported", name="REPORTED")
    """Likewise for figures of the training that belong to no single step, such as an epoch's means."""
    _NEW_MODEL: ClassVar = CallableEventWithFilter("new_model", name="NEW_MODEL")
    """An engine that has trained is about to start on a model that it has made afresh, as for a search's next trial."""

    events: ClassVar[Sequence[Any]] = (
        Events.STARTED,
        Events.EPOCH_STARTED,
        Events.ITERATION_STARTED,
        Events.ITERATION_COMPLETED,
        Events.EPOCH_COMPLETED,
        Events.COMPLETED,
        Events.EXCEPTION_RAISED,
        EVALUATED,
        REPORTED,
    )
    """The events that this binding fires."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        """The framework's own trainer object."""
        self._state = State()
        self._failure: BaseException | None = None
        self._callbacks: dict[str, list[Callback]] = {}
        self._has_trained = False
        self._evaluated_at: int | None = None
        self._evaluations = Counter[tuple[str, str]]()
        """How often each tag and name was reported at that iteration."""
        self._followers: list[Any] = []
        """What follows this engine for each open logger, the oldest first."""
        self._loaded_marks: Sequence[Any] = ()
        engine._trackhub_binding = self

    @classmethod
    def fits(cls, engine: object) -> bool:
        """Return whether this object, which comes from the binding's package, is an engine."""
        return True

    @property
    def state(self) -> State:
        """The engine's counters, output and metrics, as handlers read them."""
        return self._state

    @property
    def failure(self) -> BaseException | None:
        """The exception that ended the last training, if any."""
        return self._failure

    def optimizers(self) -> Sequence[Any]:
        """Return the optimizers in use now, for a set-up that was given none. Asked at each ITERATION_STARTED."""
        return ()

    def params(self) -> object:
        """Return the run's settings, in any form that `log_params` takes, or None. Asked at STARTED."""
        return None

    def run_name(self) -> str | None:
        """Return what the user has told the engine to call the run, if anything. It names a run that has no name."""
        return None

    def _log_interval(self) -> int | None:
        """Return every how many iterations the user has told the engine to log, if it has such a setting."""
        return None

    def _goal(self) -> tuple[str, Literal["min", "max"], str] | None:
        """Return the metric that the engine was told to judge by, which way is better, and the setting that says so."""
        return None

    def offers(self, event: Any) -> bool:
        """Return whether this engine ever fires the event."""
        return event in self.events

    def subscribe(self, event: Any, callback: Callback) -> Callback:
        """Call `callback()` on an event, if its filter agrees. Returns the function that ends the subscription."""
        name = name_of(event)
        event_filter = getattr(event, "filter", None)

        def call() -> None:
            if event_filter is None or event_filter(self.engine, step_of(self.state, name)):
                callback()

        def unsubscribe() -> None:
            # A new list, since the old one may be in the middle of firing.
            self._callbacks[name] = [other for other in self._callbacks[name] if other is not call]

        self._callbacks.setdefault(name, []).append(call)
        return unsubscribe

    def fire(self, event: Any) -> None:
        """Call the event's subscribers. STARTED also forgets the last failure."""
        name = name_of(event)
        if name == "STARTED":
            self._failure = None
            self._has_trained = True
            self._evaluations.clear()
        for callback in self._callbacks.get(name, ()):
            callback()

    def report(self, tag: str, values: Mapping[str, Any]) -> None:
        """Fire REPORTED for the tag "training", and EVALUATED for any other, with `values` as the metrics.

        An evaluation that would replace another, since no training lies between them, is tagged `repeat_<n>/<tag>`.
        """
        if not values:
            return
        if tag != "training" and self._has_trained:  # An engine that only evaluates counts no iterations.
            tag = self._unused_tag(tag, values)
        state = self.state
        earlier_metrics = state.metrics
        state.metrics = dict(values)
        state.tag = tag
        try:
            self.fire(self.REPORTED if tag == "training" else self.EVALUATED)
        finally:
            state.metrics = earlier_metrics

    def fail(self, error: BaseException) -> None:
        """Note what ended the training, for the run's final status, and fire EXCEPTION_RAISED."""
        self._failure = error
        self.fire(Events.EXCEPTION_RAISED)

    def marks(self) -> list[Any]:
        """Return the place that each logger has reached, as plain data. Put it into the engine's checkpoints."""
        return [mark for follower in self._followers if (mark := follower.mark_for(self))]

    def load_marks(self, marks: Sequence[Any] | None) -> None:
        """Take the `marks` of a checkpoint, before STARTED. Without them, a resume goes by its iteration."""
        self._loaded_marks = marks or ()

    def watch(self, method: str) -> None:
        """Pass whatever this method of the engine raises to `fail`, on its way to the user."""
        self.wrap(self.engine, method, self._call_and_note_failure)

    @staticmethod
    def wrap(owner: object, method: str, wrapper: Callable[..., Any]) -> None:
        """On this one object, turn `owner.method(...)` into `wrapper(original, ...)`."""
        original = getattr(owner, method)
        setattr(owner, method, update_wrapper(partial(wrapper, original), original))

    def _unused_tag(self, tag: str, values: Mapping[str, Any]) -> str:
        if self._evaluated_at != self.state.iteration:
            self._evaluated_at = self.state.iteration
            self._evaluations.clear()
        results = [(tag, name) for name in values]
        repeats = max(self._evaluations[result] for result in results)
        self._evaluations.update(results)
        return f"repeat_{repeats}/{tag}" if repeats else tag

    def _call_and_note_failure(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            self.fail(error)
            raise
