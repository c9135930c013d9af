"""The event engine: events, state and the loop. Standard library only."""
