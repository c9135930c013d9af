"""pytorch-ignite's `Engine`, whose events and state have the same names as ours."""

from collections.abc import Callable, Mapping
from typing import Any

from trackhub.bindings.base import MARKS_KEY, Binding
from trackhub.engine.events import Events, name_of
from trackhub.engine.state import State


class IgniteBinding(Binding):
    """Wraps the engine's dispatch and adds no handler to it.

    A handler would run before those added later, and on EXCEPTION_RAISED its mere presence swallows the exception.
    """

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self.wrap(engine, "_fire_event", self._relay_event)
        self.wrap(engine, "_handle_exception", self._relay_exception)
        self.wrap(engine, "state_dict", self._add_marks)
        self.wrap(engine, "load_state_dict", self._take_marks)

    @classmethod
    def fits(cls, engine: object) -> bool:
        return hasattr(engine, "add_event_handler")

    @property
    def state(self) -> State:
        state: State = self.engine.state
        return state

    def offers(self, event: Any) -> bool:
        return name_of(event) in self.engine._allowed_events

    def _add_marks(self, state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        state, marks = state_dict(), self.marks()
        if marks:
            state[MARKS_KEY] = marks
        return state

    def _take_marks(self, load_state_dict: Callable[..., None], state_dict: Mapping[str, Any]) -> None:
        load_state_dict(state_dict)
        self.load_marks(state_dict.get(MARKS_KEY))

    def _relay_event(self, fire: Callable[..., None], event_name: Any, /, *args: Any, **kwargs: Any) -> None:
        fire(event_name, *args, **kwargs)
        if name_of(event_name) != "EXCEPTION_RAISED":
            self.fire(event_name)

    def _relay_exception(self, handle: Callable[[BaseException], None], error: BaseException) -> None:
        # An exception passes here twice: on its way out of the epoch, and then out of the run.
        is_new = error is not self._failure
        self._failure = None  # Unless it escapes the user's handlers.
        try:
            handle(error)
        except BaseException as escaping:
            self._failure = escaping
            raise
        finally:
            if is_new:
                self.fire(Events.EXCEPTION_RAISED)
