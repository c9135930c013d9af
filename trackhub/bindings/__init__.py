"""Bindings, which present each kind of engine to the loggers in the same way."""
