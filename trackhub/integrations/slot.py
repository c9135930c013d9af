"""What the slot classes share: a `HubLogger` that opens late, in the process that trains."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trackhub.journal.folder import new_run_dir
from trackhub.journal.run import read_run
from trackhub.loggers.hub import Choices, HubLogger, RunOptions


class Slot:
    """A framework is given its logger before it starts processes or knows ranks, and may pickle it.

    The folder is chosen at once, so that every opening, in whichever process, continues the same run.
    """

    def __init__(self, backends: Choices, options: RunOptions) -> None:
        if unknown := options.keys() - RunOptions.__annotations__.keys():
            raise TypeError(f"{', '.join(sorted(unknown))}: the options are {', '.join(RunOptions.__annotations__)}")
        run_dir = options.get("run_dir") or os.environ.get("TRACKHUB_RUN_DIR") or new_run_dir()
        self.run_dir = Path(run_dir).expanduser().absolute()
        self.options: RunOptions = {**options, "run_dir": self.run_dir}
        self.opened: HubLogger | None = None
        self._backends = backends
        self._last_step: int | None = None

    @property
    def logger(self) -> HubLogger:
        if self.opened is None:
            self.opened = HubLogger(self._backends, **self.options)
        return self.opened

    def log(self, values: Mapping[str, Any], step: int | None) -> None:
        """Strings are logged as text. With no step, it is the one after the run's last."""
        self._last_step = step = self._next_step() if step is None else step
        self.logger.log_metrics({key: value for key, value in values.items() if not isinstance(value, str)}, step)
        for key, value in values.items():
            if isinstance(value, str):
                self.logger.log_text(key, value, step)

    def close(self) -> None:
        logger, self.opened = self.opened, None
        if logger:
            logger.close()

    def _next_step(self) -> int:
        if self._last_step is not None:
            return self._last_step + 1
        # Starting again from 1 would supersede all that a continued run holds.
        curves = read_run(self.run_dir).scalars.values() if self.logger.run_dir else ()
        return max((int(curve.steps[-1]) for curve in curves), default=0) + 1

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "opened": None}
