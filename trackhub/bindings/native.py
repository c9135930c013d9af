"""The bundled engine, which needs no translating."""

from typing import Any

from trackhub.bindings.base import MARKS_KEY, Binding, Callback
from trackhub.engine.engine import Engine
from trackhub.engine.events import name_of
from trackhub.engine.state import State


class NativeBinding(Binding):
    """Hands on the events and the state of trackhub's own `Engine`."""

    engine: Engine

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        engine.add_state_part(MARKS_KEY, self.marks, self.load_marks)

    @classmethod
    def fits(cls, engine: object) -> bool:
        return isinstance(engine, Engine)

    @property
    def state(self) -> State:
        return self.engine.state

    @property
    def failure(self) -> BaseException | None:
        return self.engine.failure

    def offers(self, event: Any) -> bool:
        return self.engine.has_registered_events(event)

    def subscribe(self, event: Any, callback: Callback) -> Callback:
        if name_of(event) == "EXCEPTION_RAISED":
            return self.engine.add_event_observer(event, lambda engine, error: callback()).remove
        # The engine applies filters itself, and the commonest without a call.
        return self.engine.add_event_observer(event, callback).remove
