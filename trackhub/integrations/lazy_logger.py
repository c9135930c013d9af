"""What the classes for frameworks' logger slots share."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trackhub.backends.discovery import BACKENDS
from trackhub.journal.folder import new_run_dir
from trackhub.journal.loading import read_run
from trackhub.loggers.hub import Choices, HubLogger, RunOptions
from trackhub.support.paths import user_path
from trackhub.support.suggestions import suggest


class LazyLogger:
    """Holds a `HubLogger` that opens at its first use, in the process that trains.

    A framework is given its logger before it starts processes or knows ranks, and may pickle it. Paths are settled at
    once, so that every opening, in whichever process and working directory, continues the same run.
    """

    def __init__(self, backends: Choices, options: RunOptions) -> None:
        known = RunOptions.__annotations__
        for option in options:
            if option not in known:
                raise TypeError(f"there is no option {option!r}. {suggest(option, known)}")
        self.run_dir = _settled_run_dir(options)
        self.options: RunOptions = {**options, "run_dir": self.run_dir}
        self.opened: HubLogger | None = None
        self._backends = _with_settled_paths(backends)
        self._last_step: int | None = None

    @property
    def logger(self) -> HubLogger:
        """The logger, which is opened now if it is not open."""
        if self.opened is None:
            self.opened = HubLogger(self._backends, **self.options)
        return self.opened

    def log(self, values: Mapping[str, Any], step: int | None) -> None:
        """Log strings as text and the rest as metrics. With no step, it is the one after the run's last."""
        if step is None:
            step = self._next_step()
        self._last_step = step
        texts = {key: value for key, value in values.items() if isinstance(value, str)}
        self.logger.log_metrics({key: value for key, value in values.items() if key not in texts}, step)
        for key, text in texts.items():
            self.logger.log_text(key, text, step)

    def close(self) -> None:
        """Close the logger if it is open. The next use opens it again."""
        logger = self.opened
        self.opened = None
        if logger:
            logger.close()

    def _next_step(self) -> int:
        if self._last_step is not None:
            return self._last_step + 1
        if self.logger.run_dir is None:  # Not rank 0.
            return 1
        # Starting again from 1 would supersede all that a continued run holds.
        curves = read_run(self.run_dir).scalars.values()
        return max((int(curve.steps[-1]) for curve in curves), default=0) + 1

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "opened": None}


def _settled_run_dir(options: RunOptions) -> Path:
    given = options.get("run_dir")
    if given:
        return user_path(given, "run_dir")
    return user_path(os.environ.get("TRACKHUB_RUN_DIR") or new_run_dir(), "TRACKHUB_RUN_DIR")


def _with_settled_paths(backends: Any) -> Any:
    """Return a choice of backends with its paths made absolute. Whatever is wrong with it is left to `HubLogger`."""
    if isinstance(backends, Mapping):
        return {name: _settled_options(name, options) for name, options in backends.items()}
    if isinstance(backends, Iterable) and not isinstance(backends, str):
        return [_with_settled_paths(choice) for choice in backends]
    return backends


def _settled_options(name: str, options: Any) -> Any:
    if not isinstance(options, Mapping):
        return options
    location = BACKENDS.named(name).locate(options)
    paths = [key for key, value in options.items() if isinstance(value, str | os.PathLike)]
    return {**options, **{key: location[key] for key in paths if location.get(key)}}
