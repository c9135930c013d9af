"""The drop-in for `torch.utils.tensorboard.SummaryWriter`."""

from typing import Any

import torch.utils.tensorboard

from trackhub.compat.log_dirs import Recording
from trackhub.compat.writers import JournaledWriter
from trackhub.loggers.hub import HubLogger
from trackhub.support.notices import WarnOnce
from trackhub.support.paths import StrPath

_TorchWriter: Any = torch.utils.tensorboard.SummaryWriter


class SummaryWriter(JournaledWriter, _TorchWriter):  # type: ignore[misc]
    """Torch's writer, with the same arguments, whose calls are recorded in `log_dir/trackhub` and delivered from there.

    Event files still go to `log_dir`, and the backends of the settings get the run too. What has no kind of record,
    such as a graph, an embedding or a mesh, goes to TensorBoard alone.
    """

    _summaries = "torch.utils.tensorboard.summary"

    def __init__(
        self,
        log_dir: StrPath | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
    ) -> None:
        super().__init__(log_dir, comment, purge_step, max_queue, flush_secs, filename_suffix)
        self._set_up(purge_step)


class LoggersWriter(SummaryWriter):
    """A writer for a logger that is open already. Closing it leaves the logger open."""

    def __init__(self, logger: HubLogger, log_dir: str, **options: Any) -> None:
        _TorchWriter.__init__(self, log_dir, **options)
        self._recording = Recording(logger, writes_events=True)
        self._logger, self._prefix, self._given_hparams, self._warn = logger, "", {}, WarnOnce()

    def _leave(self) -> None:
        _TorchWriter.close(self)
