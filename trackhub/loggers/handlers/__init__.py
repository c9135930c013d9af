"""Handlers that log from an engine's events, and how they are attached."""
