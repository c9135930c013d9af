"""The mean over examples, from each batch's own mean."""

from torch import Tensor

from trackhub.device import widest_float
from trackhub.training.metrics.means import Mean


class WeightedMean(Mean):
    """The mean of numbers or 0-d tensors, each weighted by the size of its batch. `update` takes the two as a pair."""

    required_output_keys = None

    def update(self, output: tuple[float | Tensor, int | Tensor]) -> None:
        value, size = output
        if isinstance(value, Tensor):
            self._add(value.to(widest_float(value.device)) * size, size)  # A narrow type would round the product.
        else:
            self._add(float(value) * size, size)

    def totals(self) -> tuple[float, int]:
        """Return this rank's weighted sum and its number of examples. Waits for the device."""
        return float(self._sum), int(self._num_examples)

    def add_totals(self, total: float, count: int) -> None:
        """Take in what `totals` returned."""
        self._add(total, count)
