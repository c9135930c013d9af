"""Sorting the values of `wandb.log` into kinds of record."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import PIL.Image

from trackhub.capture.limits import MAX_NESTING, MAX_VALUES_PER_CALL
from trackhub.compat.wandb.charts import Maker
from trackhub.compat.wandb.data_types import Media, as_ours, is_real, log_several
from trackhub.loggers.hub import HubLogger

LONGEST_LIST = 32
"""W&B makes a histogram of an array with more elements."""


class Sorted(NamedTuple):
    """What is left of a row once its media has been logged."""

    numbers: dict[str, Any]
    for_sdk: dict[str, Any]
    """The real package's own objects, which have no kind of record."""


def flattened(values: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield each value of nested mappings under a dotted key, as W&B names them."""
    for key, value in values.items():
        if (
            type(value) is not float
            and isinstance(value, Mapping)
            and depth < MAX_NESTING
            and len(value) < MAX_VALUES_PER_CALL
        ):
            yield from flattened(value, f"{prefix}{key}.", depth + 1)
        else:
            yield f"{prefix}{key}", value


def log_media(row: Mapping[Any, Any], logger: HubLogger, step: int) -> Sorted:
    """Log all in a row that is not a number, and return the rest."""
    rest = Sorted({}, {})
    for key, value in flattened(row):
        while key in rest.numbers:  # As with `a.b` beside `b` within `a`.
            key += "_2"
        if type(value) is float or type(value) is int:
            rest.numbers[key] = value
            continue
        value = as_ours(value)
        if _is_sdk_object(value):
            rest.for_sdk[key] = value
        elif value is not None and not _log_if_media(value, logger, key, step):
            rest.numbers[key] = value
    return rest


def kept_copy(value: Any) -> Any:
    """Return a logged number in a form that holds no graph, and that the script cannot change."""
    if hasattr(value, "detach"):
        single = value.detach().squeeze()
        return single.item() if single.is_cpu and not single.ndim else single.clone()
    return value.copy() if hasattr(value, "shape") else value


def _log_if_media(value: Any, logger: HubLogger, key: str, step: int) -> bool:
    if isinstance(value, Media):
        value._log_to(logger, key, step)
    elif isinstance(value, str):
        logger.log_text(key, value, step)
    elif isinstance(value, list | tuple) and value and all(isinstance(item, Media) for item in value):
        log_several(value, logger, key, step)
    elif isinstance(value, list | tuple) and value and all(isinstance(item, str) for item in value):
        logger.log_text(key, "\n".join(value), step)
    elif hasattr(value, "savefig"):
        logger.log_image(key, value.gcf() if hasattr(value, "gcf") else value, step)
    elif isinstance(value, PIL.Image.Image):
        logger.log_image(key, value, step)
    elif hasattr(value, "itertuples"):
        logger.log_table(key, value, step)
    elif math.prod(getattr(value, "shape", ())) > LONGEST_LIST:
        logger.log_histogram(key, value, step)
    else:
        return False
    return True


def _is_sdk_object(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else value
    return is_real(first) or isinstance(first, Maker) or type(first).__module__.startswith("plotly")
