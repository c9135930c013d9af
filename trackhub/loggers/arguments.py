"""Checks of the arguments that loggers take. Each raises for misuse, and names the fix."""

import math
import operator
import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from numbers import Real
from pathlib import Path
from typing import Any

from trackhub.backends.base import Backend
from trackhub.delivery.modes import Mode
from trackhub.delivery.target import Target
from trackhub.delivery.trust import note_as_used
from trackhub.journal.records import MAX_STEP, MAX_TIME
from trackhub.settings import Settings
from trackhub.support.paths import StrPath
from trackhub.support.urls import local_path

SYSTEM_INTERVAL = 10.0
MAX_SAMPLE_RATE = 10_000_000
MAX_FPS = 1_000


def choose_run_dir(given: StrPath | None) -> Path | None:
    """Return the run folder that the argument or else `TRACKHUB_RUN_DIR` names; None if neither does."""
    if given:
        return local_path(given, "run_dir")
    named = os.environ.get("TRACKHUB_RUN_DIR")
    return local_path(named, "TRACKHUB_RUN_DIR") if named else None


def choose_mode(given: Mode | None, settings: Settings, targets: list[Target]) -> Mode:
    """Return the delivery that the argument or else the settings name."""
    if given is not None:
        return given
    # Only this process can reach a backend that has no entry point, whatever the lab's default is.
    mode: Mode = settings.delivery.value if all(target.registered for target in targets) else "thread"
    return mode


def as_targets(backends: tuple[Backend | Target, ...]) -> list[Target]:
    """Return a target for each backend. Those that look the same are numbered, so that each has its own cursor."""
    targets: list[Target] = []
    for backend in backends:
        if not isinstance(backend, Backend | Target):
            raise TypeError(f"BaseLogger takes Backend objects, not {backend!r}; HubLogger picks backends by name")
        target = backend if isinstance(backend, Target) else Target.of(backend)
        target.twin = sum((other.name, other.key) == (target.name, target.key) for other in targets)
        if target.registered:
            note_as_used(target)
        targets.append(target)
    return targets


def check_step(step: Any) -> int:
    """Return a whole number of any type, such as 50.0, 1e6 or a tensor, as an int."""
    whole = _whole_number(step)
    if whole is None:
        raise TypeError(f"step must be an integer, not {step!r}")
    if abs(whole) > MAX_STEP:
        raise ValueError(f"step must fit in 64 bits, which {whole} does not")
    return whole


def check_time(time: float | datetime) -> float:
    """Return a wall time as seconds since the epoch."""
    seconds = time.timestamp() if isinstance(time, datetime) else time
    if not isinstance(seconds, Real):
        raise TypeError(f"time must be a datetime or seconds since the epoch, not {time!r}")
    if not 0 <= float(seconds) <= MAX_TIME:
        raise ValueError(f"time must be in seconds since the epoch, not milliseconds, from 0 to {MAX_TIME:g}: {time!r}")
    return float(seconds)


def check_count(name: str, count: Any, highest: float = math.inf) -> int:
    """Return a whole number from 1 up, of any type, as an int."""
    whole = _whole_number(count)
    if whole is None or not 1 <= whole <= highest:
        wanted = "a positive integer" if highest == math.inf else f"an integer from 1 to {highest}"
        raise ValueError(f"{name} must be {wanted}, not {count!r}")
    return whole


def check_timeout(timeout: object) -> float:
    if not isinstance(timeout, Real) or not float(timeout) >= 0:
        raise ValueError(f"a timeout must be a number of seconds, 0 or more, not {timeout!r}")
    return float(timeout)


def check_system_metrics(system_metrics: object) -> float | None:
    """Return the seconds between samples of the machine, or None for no samples."""
    if isinstance(system_metrics, bool):
        return SYSTEM_INTERVAL if system_metrics else None
    if not isinstance(system_metrics, Real) or not 1 <= float(system_metrics) <= MAX_TIME:
        raise ValueError(f"system_metrics must be True, False or 1 second or more, not {system_metrics!r}")
    return float(system_metrics)


def check_rate(name: str, rate: Any, highest: int) -> float:
    """Return a number of samples or frames a second."""
    if not isinstance(rate, Real) or not 0.01 <= float(rate) <= highest:
        raise ValueError(f"{name} must be a positive number up to {highest:,}, not {rate!r}")
    return float(rate)


def check_channels(channels: object) -> None:
    if channels not in ("first", "last", None):
        raise ValueError(f"channels must be 'first', 'last' or None, not {channels!r}")


def check_mapping(metrics: object) -> None:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a mapping of name to value, not {type(metrics).__name__}")


def check_value_range(value_range: Any) -> tuple[float, float] | None:
    if value_range is None:
        return None
    with suppress(TypeError, ValueError):
        low, high = map(float, () if isinstance(value_range, str) else value_range)
        if low < high and math.isfinite(high - low):
            return low, high
    raise ValueError(f"value_range must be two rising numbers, such as (-1, 1), not {value_range!r}")


def _whole_number(value: Any) -> int | None:
    with suppress(TypeError):
        return operator.index(value)
    with suppress(TypeError, ValueError, ArithmeticError, RuntimeError):
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, str | bytes) and int(number) == number:
            return int(number)
    return None
