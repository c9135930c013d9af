"""The one way to write a run: opening an attempt, settling what it does to the run, and ending it."""
