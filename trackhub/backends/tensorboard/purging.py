"""Making TensorBoard's readers drop the points that a resume has superseded, and no others.

The default server always lets a point replace its tag's points from that step on. In a file of version 1, the Python
readers do so only for an event whose step is below the one before it, which empty events can steer. The usual way, a
START event, would also drop the points of tags on other axes.

That does not do for media: one reader never drops a text, and another fails on a tag that has lost all its images.
"""

import math
from collections.abc import Mapping
from pathlib import Path

from trackhub.support.files import atomic_write
from trackhub.support.framing.tensorboard import EventFile, framed

_UNKNOWN_FIELD = b"\x7a"  # In protobuf, the start of field 15, which an event does not have.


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


def blank_media(path: Path, first_steps: Mapping[str, int]) -> None:
    """Make a file's media under some tags, each from a step on, into events that show nothing.

    Each keeps its length, since a reader may be in the middle of the file.
    """
    from tensorboard.compat.proto.event_pb2 import Event

    def blanked(data: bytes) -> bytes:
        event = Event.FromString(data)
        for value in event.summary.value[:1]:
            is_medium = value.WhichOneof("value") in ("image", "audio", "histo", "tensor")
            if is_medium and event.step >= first_steps.get(value.tag, math.inf):
                summary_at = Event(wall_time=event.wall_time, step=event.step).ByteSize()
                return data[:summary_at] + _UNKNOWN_FIELD + data[summary_at + 1 :]
        return data

    if any(blanked(data) is not data for batch in EventFile(path, 0).batches() for data in batch):
        with atomic_write(path) as file:
            for batch in EventFile(path, 0).batches():
                file.write(framed(map(blanked, batch)))
