"""One attempt of a run: opening it, following its trainer, and ending it."""
