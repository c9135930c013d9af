"""The event engine: events, state and the loop. It needs no torch."""
