"""A backend for tests."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from trackhub.backends.base import Backend, RunInfo
from trackhub.journal.records import Artifact, Histogram, Image, Params, Scalars, Status, Text
from trackhub.testing.stored import Point


class MemoryBackend(Backend):
    """A backend that keeps what it is sent, in order. Look at it after the logger's `flush` or `close`."""

    def __init__(self) -> None:
        self.scalars: dict[str, list[Point]] = {}
        """The points of each key."""
        self.params: dict[str, object] = {}
        """The latest value of each param."""
        self.texts: list[Text] = []
        """The texts."""
        self.histograms: list[Histogram] = []
        """The histograms."""
        self.images: list[Image] = []
        """The images."""
        self.artifacts: list[Artifact] = []
        """The files and folders."""
        self.status: Status | None = None
        """The run's status, once it has been opened."""

    def open(self, run: RunInfo) -> None:
        self.status = "running"

    def write_scalars(self, batch: Sequence[Scalars]) -> None:
        for record in batch:
            for key, value in record.values.items():
                self.scalars.setdefault(key, []).append(Point(record.step, value, record.time))

    def take_back(self, first_steps: Mapping[str, int], results: Collection[str]) -> None:
        for key in first_steps.keys() & self.scalars.keys():
            self.scalars[key] = [point for point in self.scalars[key] if point.step < first_steps[key]]

    def take_back_media(self, first_steps: Mapping[str, int]) -> None:
        for media in (self.texts, self.histograms, self.images):
            kept: list[Any] = [record for record in media if record.step < first_steps.get(record.key, math.inf)]
            media[:] = kept

    def write_params(self, params: Params) -> None:
        self.params.update(params.values)

    def write_text(self, text: Text) -> None:
        self.texts.append(text)

    def write_histogram(self, histogram: Histogram) -> None:
        self.histograms.append(histogram)

    def write_image(self, image: Image) -> None:
        self.images.append(image)

    def write_artifact(self, artifact: Artifact) -> None:
        self.artifacts.append(artifact)

    def close(self, status: Status) -> None:
        self.status = status
