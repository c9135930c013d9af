"""What the classes for frameworks' logger slots share."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trackhub.backends.discovery import BACKENDS
from trackhub.bindings.base import Binding
from trackhub.distributed import get_rank
from trackhub.journal.folder import fetched, new_run_dir
from trackhub.loggers.base import Opening
from trackhub.loggers.door import open_logger, session_of
from trackhub.loggers.hub import Choices, HubLogger, RunOptions
from trackhub.settings import read_settings
from trackhub.support.suggestions import hint
from trackhub.support.urls import local_path, named


class LazyLogger:
    """Holds a `HubLogger` that opens at its first use, in the process that trains.

    A framework is given its logger before it starts processes or knows ranks, and may pickle it. Paths are settled at
    once, so that every opening, in whichever process and working directory, continues the same run.
    """

    def __init__(self, backends: Choices, options: RunOptions, kind: type[HubLogger] = HubLogger) -> None:
        known = RunOptions.__annotations__
        for option in options:
            if option not in known:
                raise TypeError(f"there is no option {option!r}{hint(option, known)}")
        self.run_dir = _settled_run_dir(options)
        self.options: RunOptions = {**options, "run_dir": self.run_dir}
        self.opened: HubLogger | None = None
        self._backends = _with_settled_paths(backends)
        self._kind = kind
        self._last_step: int | None = None
        self._has_opened = False
        if options.get("if_exists") == "error":  # Asked once and here, since later openings find this logger's own run.
            if get_rank() == 0 and fetched(self.run_dir, or_nothing=True).has_had_owner():
                place = named(self.run_dir)
                raise FileExistsError(f"{place} holds a run, and if_exists is 'error': choose another run_dir")
            self.options["if_exists"] = "continue"

    @property
    def logger(self) -> HubLogger:
        """The logger, which is opened now if it is not open."""
        if self.opened is None:
            self.opened = open_logger(self._backends, self.options, Opening(announces=not self._has_opened), self._kind)
            self._has_opened = True
            self.options["if_exists"] = self.options.get("if_exists") or "continue"
            self.options.pop("params", None)  # The framework may since have logged what it really used.
        return self.opened

    @property
    def last_step(self) -> int:
        """The step of the last call to `log`, or 0."""
        return self._last_step or 0

    def follow(self, trainer: Binding) -> None:
        """Open the logger, and have it record where this trainer is and where it resumes."""
        session = session_of(self.logger)
        if session is not None:
            session.trainers.watch(trainer, is_named=True)

    def rewind(self, step: int) -> None:
        """Supersede what was logged after a step, and count on from there."""
        self.logger.rewind(step)
        self._last_step = step

    def state_dict(self) -> dict[str, Any]:
        """Return how far the run has got, once its journal has all of that."""
        return {"mark": self.logger.state_dict(), "last_step": self._last_step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to where `state_dict` was called. Checkpoints of format 2 have a bare step in place of the mark."""
        if state.get("highest_step") is not None:
            self.rewind(state["last_step"] or state["highest_step"])
        self.logger.load_state_dict(state.get("mark", {}))
        self._last_step = state["last_step"]

    def log(self, values: Mapping[str, Any], step: int | None) -> None:
        """Log strings as text and the rest as metrics. With no step, it is the one after the run's last."""
        if step is None:
            step = self._next_step()
        self._last_step = step
        texts = {key: value for key, value in values.items() if isinstance(value, str)}
        self.logger.log_metrics({key: value for key, value in values.items() if key not in texts}, step)
        for key, text in texts.items():
            self.logger.log_text(key, text, step)

    def sync(self) -> None:
        """Put all that was logged on disk."""
        session = session_of(self.opened) if self.opened else None
        if session is not None:
            session.sync()

    def close(self) -> None:
        """Close the logger if it is open. The next use opens it again."""
        logger = self.opened
        self.opened = None
        if logger:
            logger.close()

    def _next_step(self) -> int:
        if self._last_step is not None:
            return self._last_step + 1
        session = session_of(self.logger)
        highest = session.steps.highest_so_far if session else None
        return 1 if highest is None else highest + 1

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "opened": None}


def _settled_run_dir(options: RunOptions) -> Path:
    given = options.get("run_dir")
    if given:
        return local_path(given, "run_dir")
    path = os.environ.get("TRACKHUB_RUN_DIR") or new_run_dir(root=read_settings().root_folder)
    return local_path(path, "TRACKHUB_RUN_DIR")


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
