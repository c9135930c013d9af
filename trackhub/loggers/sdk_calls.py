"""The SDKs' common calls, with their own signatures, as calls on a logger. What does not fit goes to the SDK."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from trackhub.capture.limits import MAX_KEY_LENGTH
from trackhub.loggers.base import BaseLogger
from trackhub.loggers.door import session_to_log_to
from trackhub.session.labels import label_change
from trackhub.support.secrets import Masker


class NoRecordError(Exception):
    """No kind of record has a place for the call's values."""


class MLflow:
    """Times are in milliseconds. `synchronous` changes nothing, since no call waits for the server."""

    @staticmethod
    def log_metric(
        logger: BaseLogger,
        key: str,
        value: Any,
        step: int | None = None,
        synchronous: bool | None = None,
        timestamp: int | None = None,
    ) -> None:
        logger.log_metrics({key: value}, step, None if timestamp is None else timestamp / 1000)

    @staticmethod
    def log_param(logger: BaseLogger, key: str, value: Any, synchronous: bool | None = None) -> Any:
        logger.log_params({key: value})
        return value

    @staticmethod
    def set_tag(logger: BaseLogger, key: str, value: Any, synchronous: bool | None = None) -> None:
        MLflow.set_tags(logger, {key: value})

    @staticmethod
    def set_tags(logger: BaseLogger, tags: Mapping[str, Any], synchronous: bool | None = None) -> None:
        texts = {str(key): str(value) for key, value in tags.items()}
        name, notes = texts.pop("mlflow.runName", None), texts.pop("mlflow.note.content", None)
        added = [f"{key}={text}" if text else key for key, text in Masker().value(texts).items()]
        are_labels = all(len(tag) <= MAX_KEY_LENGTH and tag.isprintable() for tag in added)
        if not are_labels or any("=" in key for key in texts):
            raise NoRecordError
        session = session_to_log_to(logger)
        if session is not None:
            change = label_change(name=name, notes=notes, tags=added)
            labels = getattr(session.journal, "labels", None)
            earlier = [tag for tag in labels.tags if tag.partition("=")[0] in texts] if labels else []
            change.remove_tags = [tag for tag in earlier if tag not in change.add_tags]
            session.label(change)

    @staticmethod
    def log_batch(
        logger: BaseLogger,
        metrics: Sequence[Any] = (),
        params: Sequence[Any] = (),
        tags: Sequence[Any] = (),
        synchronous: bool | None = None,
    ) -> None:
        if tags:
            MLflow.set_tags(logger, {tag.key: tag.value for tag in tags})
        logger.log_params({param.key: param.value for param in params})
        for metric in metrics:
            MLflow.log_metric(logger, metric.key, metric.value, metric.step, timestamp=metric.timestamp)


class ClearML:
    """A title and a series make the key `title/series`."""

    @staticmethod
    def report_scalar(logger: BaseLogger, title: str, series: str, value: Any, iteration: int) -> None:
        logger.log_metrics({f"{title}/{series}": value}, iteration)

    @staticmethod
    def report_single_value(logger: BaseLogger, name: str, value: Any) -> None:
        logger.log_summary({name: value})

    @staticmethod
    def report_image(
        logger: BaseLogger,
        title: str,
        series: str,
        iteration: int | None = None,
        local_path: str | None = None,
        image: Any = None,
    ) -> None:
        import PIL.Image

        if image is None and local_path is not None:
            with PIL.Image.open(local_path) as file:
                image = file.copy()
        logger.log_image(f"{title}/{series}", image, iteration or 0)

    @staticmethod
    def report_table(
        logger: BaseLogger, title: str, series: str, iteration: int | None = None, table_plot: Any = None
    ) -> None:
        if isinstance(table_plot, Sequence) and table_plot:  # The first row has the columns' names.
            table_plot = [dict(zip(map(str, table_plot[0]), row, strict=False)) for row in table_plot[1:]]
        logger.log_table(f"{title}/{series}", table_plot, iteration or 0)


class Polyaxon:
    """Inputs are params, and outputs the summary."""

    @staticmethod
    def log_metric(logger: BaseLogger, name: str, value: Any, step: int | None = None, timestamp: Any = None) -> None:
        logger.log_metrics({name: value}, step, timestamp)

    @staticmethod
    def log_inputs(logger: BaseLogger, /, reset: bool = False, async_req: bool = True, **inputs: Any) -> None:
        if reset:
            raise NoRecordError
        logger.log_params(inputs)

    @staticmethod
    def log_outputs(logger: BaseLogger, /, reset: bool = False, async_req: bool = True, **outputs: Any) -> None:
        if reset or not all(isinstance(value, numbers.Real) for value in outputs.values()):
            raise NoRecordError
        logger.log_summary(outputs)
