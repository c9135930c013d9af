"""Handlers that watch a run: the NaN stop, progress bars, timers and GPU statistics."""
