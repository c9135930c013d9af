"""Which iterations add up to one update."""

import math
from dataclasses import dataclass

from trackhub.engine.state import State


@dataclass
class Windows:
    """Counts accumulation windows of `size` iterations: across epochs, or with `per_epoch` anew in each."""

    size: int
    per_epoch: bool
    origin: int = 0
    """The iteration after which the windows under way are counted: 0, or the end of the last short one or epoch."""
    earlier: int = 0
    """How many windows ended up to there."""

    def pending(self, iteration: int) -> int:
        """Return how many iterations, up to and with this one, have yet to make an update."""
        return (iteration - self.origin) % self.size

    def ended(self, iteration: int) -> int:
        """Return how many windows have ended by this iteration."""
        return self.earlier + (iteration - self.origin) // self.size

    def length(self, state: State) -> int:
        """Return the length of the window that the current iteration is in, as far as can be known."""
        before = state.iteration - 1 - self.pending(state.iteration - 1)
        ends = [before + self.size, state.max_iters]
        if state.epoch_length and self.per_epoch:
            ends.append(self.origin + state.epoch_length)
        elif state.epoch_length and state.max_epochs:
            ends.append(state.epoch_length * state.max_epochs)
        return min(end for end in ends if end is not None and end >= state.iteration) - before

    def end_at(self, iteration: int) -> None:
        """End the window under way, however short, and count anew."""
        self.earlier += math.ceil((iteration - self.origin) / self.size)
        self.origin = iteration

    def infer(self, state: State) -> None:
        """Work out where the count stands from the engine's counters, as if every epoch had been whole."""
        length = state.epoch_length if self.per_epoch else None
        epochs = state.iteration // length if length else 0
        self.origin = epochs * (length or 0)
        self.earlier = epochs * math.ceil((length or 0) / self.size)
