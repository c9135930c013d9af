"""From a user's engine to the events and state that loggers read."""

from trackhub.engine.engine import Engine


def bind(engine: object) -> Engine:
    if not isinstance(engine, Engine):
        raise TypeError(f"loggers attach to a trackhub.Engine, not to a {type(engine).__name__}")
    return engine
