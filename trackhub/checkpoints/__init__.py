"""Saving checkpoints, choosing which to keep, and resuming from them."""
