"""Making TensorBoard's readers drop the points that a resume has superseded, and no others.

The default server always lets a point replace its tag's points from that step on. In a file of version 1, the Python
readers do so only for an event whose step is below the one before it, which empty events can steer. The usual way, a
START event, would also drop the points of tags on other axes.
"""

import math


class Steering:
    """Makes the empty events that go before an event, and knows the step that the Python readers have seen last."""

    def __init__(self) -> None:
        from tensorboard.compat.proto import event_pb2

        self._event = event_pb2.Event
        self._last_step = math.inf

    def replacing(self, step: int) -> list[bytes]:
        """Return what makes the next event, which is at `step`, replace its tags' points from that step on."""
        self._last_step = math.inf  # The two readers now disagree.
        return [self._event(step=step + 1, summary={}).SerializeToString()]

    def keeping(self, step: int) -> list[bytes]:
        """Return what makes the next event, which is at `step`, replace nothing."""
        goes_back = step < self._last_step
        self._last_step = step
        if not goes_back:
            return []
        # One reader takes its step from an event without a summary, and the other from one with a summary.
        return [self._event(step=step).SerializeToString(), self._event(step=step, summary={}).SerializeToString()]

    def erasing(self, tag: str, step: int) -> list[bytes]:
        """Return what drops a curve's points from `step` on and adds none: a value of a type that no reader shows."""
        metadata = {"plugin_data": {"plugin_name": "scalars"}, "data_class": "DATA_CLASS_SCALAR"}
        value = {"tag": tag, "metadata": metadata, "obsolete_old_style_histogram": b""}
        return [*self.replacing(step), self._event(step=step, summary={"value": [value]}).SerializeToString()]
