"""What a source of runs is."""

import tempfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from trackhub.journal.records import Entry
from trackhub.sources.trainings import Beginning
from trackhub.support.plugins import PluginGroup


@dataclass
class SourceRun:
    """A run in another tracker's files."""

    id: str
    """What tells it from all others of its format, the same at every import: the tracker's id, or else a path."""
    name: str
    """The run's name, unless `read` yields `Labels`."""
    path: Path | None = None
    """Its folder or file. Its media must lie in or beside this; other files are refused."""
    _: KW_ONLY
    start_time: float | None = None
    """When it started, in seconds since the epoch. By default, the time of its first record."""
    version: str | None = None
    """Anything that changes when the run does, such as its files' sizes. An unchanged run is not read again."""
    details: Any = None
    """Whatever `find` wants to tell `read`."""
    error: str | None = None
    """Why it cannot be read, if `find` knows that already. A damaged run must not end the search."""
    origin: str | None = None
    """If trackhub has delivered it, the id that it gave the run. It is not imported while its run folder is there."""
    state: dict[str, Any] = field(default_factory=dict, init=False)
    """How far `read` has got, as JSON values. It is stored, and handed to the next `read`."""
    left_out: Counter[str] = field(default_factory=Counter, init=False)
    """What `read` could not take, counted under a plural noun such as "graphs". The user is shown it."""
    _scratch: tempfile.TemporaryDirectory[str] | None = field(default=None, init=False, repr=False)
    _defaults_to_step_0: bool = field(default=False, init=False, repr=False)
    """Whether a value that was logged with no step is stored at step 0."""
    _place: tuple[str, Beginning] | None = field(default=None, init=False, repr=False)
    """For a file that a resumed job may begin anew: what stays the same then, and how the run begins."""
    _is_followed: bool = field(default=False, init=False, repr=False)
    _elsewhere: list[Path] = field(default_factory=list, init=False, repr=False)
    """The files and folders outside `path` that its media may come from."""
    _missing: set[Path] = field(default_factory=set, init=False, repr=False)
    """The files that it names and lacks. If one turns up, the run is read anew."""

    def scratch_folder(self) -> Path:
        """Return a folder for media that the source holds as bytes. A file there is deleted once it is imported."""
        self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="trackhub-import-")
        return Path(self._scratch.name)


class NewProcess(Entry):
    """Another process of the training begins here, which may go back to a checkpoint. It is not stored.

    If it does, all that came after the checkpoint is superseded, so records must come in the order of their logging.
    """

    replaces_all: bool = False
    """Whether all that came before is superseded, since it is all yielded again."""
    seq: int = 0


class Retraction(Entry):
    """The last row that was yielded is wrong, as when it was cut inside a value. `step` is that of the row before."""

    step: int


class Source(ABC):
    """Finds the runs of one format, and yields their records.

    A source never writes to what it reads, and executes nothing in it. The importer masks secrets, copies media, and
    leaves out params, summaries and labels that have not changed.
    """

    requires: ClassVar[Mapping[str, str]] = {}
    """The modules that `read` imports, each with the package that provides it."""

    @abstractmethod
    def find(self, location: str) -> Iterator[SourceRun]:
        """Yield the runs at or below a location, which is an absolute path or a URL; nothing if it is not yours."""

    @abstractmethod
    def read(self, run: SourceRun) -> Iterator[Entry]:
        """Yield the records that `run.state` does not yet cover, and update that after yielding them.

        Yield `End` last whenever the status is known. A `time` of 0 stands for that of the record before. For damage,
        count it in `run.left_out`, or raise `ValueError`: what was yielded before is kept.
        """


SOURCES = PluginGroup("trackhub.sources", "source", Source)  # type: ignore[type-abstract]
