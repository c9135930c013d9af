"""What a tracker's adapter is."""

import inspect
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self

from trackhub.journal.records import Failure, Labels, Scalars, Status
from trackhub.support.requirements import check_installed


@dataclass
class Predecessor:
    """A run of the tracker that a successor has replaced."""

    id: str
    """The `id` that it was opened with."""
    state: dict[str, str]
    """The backend's notes on it."""


@dataclass
class RunInfo:
    """The run, as a backend needs to know it."""

    id: str
    """32 hex digits, the same through every resume and every sync. A successor has an id of its own."""
    name: str
    """The run's name at `open`. It may change, so find the run by its `id`."""
    start_time: float
    """When the run first started, in seconds since the epoch."""
    directory: Path
    """A place in the run folder for this backend's own files. It may not exist yet."""
    state: dict[str, str] = field(default_factory=dict)
    """The backend's notes, such as the tracker's id for the run. They are stored, and handed to the next `open`."""
    from_start: bool = False
    """Delivery begins at the run's first record. `open` sets it to ask for that, if the tracker's run is a new one."""
    end_time: float | None = None
    """When the run ended. It is set before `close`, unless the run is still running."""
    labels: Labels | None = None
    """The run's labels at `open`."""
    path: Path | None = None
    """The run folder, to be shown or to name the run by. Write only in `directory`."""
    url: str | None = None
    """`open` sets it to the run's page on the tracker, if there is one. The user is shown it."""
    failure: Failure | None = None
    """The `type`, `message` and `traceback` of the exception that ended the run, if any. It is set before `close`."""
    is_replay: bool = False
    """Whether another process than the one that trains delivers the run."""
    lasting_id: str = ""
    """The id of the run folder's run. It is `id` too, unless the tracker's run is a successor."""
    has_stale_params: bool = False
    """`write_params` sets it if a param has changed and the tracker cannot follow. The run then gets a successor."""
    successor_id: str | None = None
    """Set before `close` if a successor is about to be opened: its `id`."""
    users_id: str | None = None
    """The backend's `users_id`, if that run of the tracker is for this run. `open` then continues it."""
    parent_id: str | None = None
    """The backend's `users_id`, if that holds another training. `open` then makes a run, nested in it if it can."""
    is_adopted: bool = False
    """Whether the tracker's run is one that the user has started, now or earlier. Leave its status alone."""
    may_repeat: bool = False
    """Whether the tracker may have some of the next records already, as after a kill. It is set after `open`."""

    def __post_init__(self) -> None:
        self.lasting_id = self.lasting_id or self.id


class Backend(ABC):
    """Translates records for one tracker.

    It takes a kind of record if it has the method `write_<kind>(record)`, such as `write_params`, `write_text`,
    `write_histogram`, `write_image` or `write_artifact`. Otherwise it gets the kind's fallback, if there is one.

    The constructor runs on the user's thread and uses no network. `open`, the writes, `flush` and `close` run on one
    worker thread, may block, and report failure by raising:

    - `RejectedError`: the tracker will never take this. In `open` that is a wrong setting; in a write, the batch is
      split until the culprit is found and skipped.
    - `RefusedError`, or any `PermissionError`: access is refused. Delivery pauses, and keeps everything.
    - Anything else: the call is made again later, so writing something twice should do no harm. If the exception has
      a `retry_after`, that is no sooner than so many seconds. A point that fails alone while others pass is skipped.
    """

    requires: ClassVar[Mapping[str, str]] = {}
    """The modules that the backend imports, each with the package that provides it."""
    address_options: ClassVar[Sequence[str] | None] = None
    """The options that choose the server, which `sync` checks before it sends credentials. With None, all do."""
    path_options: ClassVar[Sequence[str]] = ()
    """The options that may be local paths. In a `trackhub.toml`, a relative one starts at that file."""
    batch_points: ClassVar[int] = 10_000
    """The most points in one `write_scalars`."""
    open_wait: float = 5.0
    """How long a new logger waits for `open`, so that a wrong setting can raise at the call."""
    settle_time: ClassVar[float] = 0.0
    """For how long a record may still die with the process after `flush`. Above 0, only `close` confirms delivery."""
    shows_captions: ClassVar[bool] = False
    """Whether `write_image` shows `image.caption`. If not, a caption also arrives as a text."""
    takes_any_order: ClassVar[bool] = False
    """Whether the order in which points arrive changes nothing. Then live ones go first while others are sent again."""
    needs_rising_steps: ClassVar[bool] = False
    """Whether a step that goes back spoils a curve. Such a curve is then taken back now and then, and sent sorted."""
    keeps_files: bool = True
    """Whether the tracker stores a copy of its own of each file, and not just its path. `open` may set it."""
    largest_value: ClassVar[float | None] = None
    """Set it if the tracker has no NaN. A NaN, or a value past this, then arrives as 1 in `not_finite/<key>`."""
    statuses: Collection[Status] = ("finished", "failed", "killed")
    """The endings that the tracker tells apart. A run that fails or is killed in another gets that as a tag."""
    id_options: ClassVar[Mapping[str, str | None]] = {}
    """The options of the location that name an existing run of the tracker, each with its variable if it has one."""
    users_id: str | None
    """The tracker's id for the run that the user has named through `id_options`, or has started: see `adopt`."""

    options: dict[str, Any]
    """The constructor's arguments by name."""
    location: dict[str, Any]
    """What `locate` made of them."""

    # For the built-in adapters alone.
    _private_names: ClassVar[Sequence[str]] = ()
    """The SDK's undocumented names in use, as `module:Class.method`. If one is gone, delivery pauses before `open`."""
    _stores_retries_twice: ClassVar[bool] = False
    """Whether the points that may have arrived before a kill should be taken back before they come again."""
    _always_verify: bool = False
    """Whether `has_run` is so cheap that every delivery asks it, and not only `sync --verify`."""
    _stores_nan_unseen: ClassVar[bool] = False
    """Whether a value past `largest_value` is stored, and only not shown. It then arrives beside its mark."""
    _shares_directory: ClassVar[bool] = False
    """Whether a successor's files can lie beside those of the run that it replaces."""
    _adopts: bool = False
    """Whether the user has started the run of `users_id`."""
    _has_lost_records: bool = False
    """Whether the tracker has turned down records long after their writes returned. `close` will raise."""
    _process_variables: ClassVar[Sequence[str]] = ()
    """Environment variables that tie the SDK to this process, and that a delivering child must not inherit."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        check_installed(cls.__name__, cls.requires)
        self = super().__new__(cls)
        self.options = dict(zip(option_names(cls), args, strict=False)) | kwargs
        self.location = cls.locate(self.options)
        self.users_id = cls._id_in(self.location)
        return self

    @classmethod
    def locate(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options that say where records go, with defaults, the environment and relative paths settled.

        Each location has its own cursor. This must work without the SDK and without a network.
        """
        return {key: os.path.abspath(item) if isinstance(item, os.PathLike) else item for key, item in options.items()}

    @classmethod
    def _server(cls, options: Mapping[str, Any]) -> str:
        """For the built-in adapters: what chooses the server in this process, and is no part of the location."""
        return ""

    @classmethod
    def _id_in(cls, location: Mapping[str, Any]) -> str | None:
        return next((str(location[option]) for option in cls.id_options if location.get(option)), None)

    def adopt(self, users_id: str) -> None:
        """Say, in the constructor, that the user has started this run of the tracker, and will end it."""
        self.users_id, self._adopts = users_id, True

    def claim(self, run: RunInfo) -> bool:
        """Note `run.lasting_id` in the tracker's run `users_id`, unless another is noted. Return whether it is ours.

        This comes before `open`, and keeps apart the runs of different processes.
        """
        return True

    def unclaim(self, run: RunInfo) -> None:  # noqa: B027
        """Remove the note of `claim`: the run was only opened, and the user meant theirs for another."""

    def name_for(self, key: str) -> str:
        """The tracker's name for a key; records arrive renamed. `safe_name` keeps such names apart and stable."""
        return key

    def native(self) -> Any:
        """The SDK's own object for the run, once it is open. Named loggers hand it to the user's thread."""
        return None

    def as_current_run(self) -> AbstractContextManager[object]:
        """Entered by named loggers, on the user's thread and before `open`: the SDK's global calls reach this run."""
        return nullcontext()

    def has_run(self, run: RunInfo) -> bool:
        """Ask the tracker whether it still has the run, and change nothing there. If not, all is sent again.

        This comes before `open`, which may never follow. It should drop notes from `run.state` that no longer hold.
        """
        raise NotImplementedError

    def open(self, run: RunInfo) -> None:  # noqa: B027
        """Start the tracker's run, or continue the one that it has for `run.id`.

        After `close` it may be called for another run, of which nothing that was kept of the first may be part.
        """

    @abstractmethod
    def write_scalars(self, batch: Sequence[Scalars]) -> None:
        """Write the points of several steps, in order. This is the only method that a backend must have."""

    def take_back(self, first_steps: Mapping[str, int], results: Collection[str]) -> Mapping[str, int] | None:
        """Delete each of some curves' points from a step on, and some keys of the summary. They may not exist.

        What is in force of those points then arrives again. If more had to go, return each such curve's lower step.
        Without this method, training goes on in a successor: `open` is called for a new run, which gets the history.
        """
        raise NotImplementedError

    def take_back_media(self, first_steps: Mapping[str, int]) -> Mapping[str, int] | None:
        """Do as `take_back` does for the media under some keys, of all kinds. Leave artifacts, and curves.

        It is called for media that a resume has superseded, and for those that may have arrived before a kill.
        """
        raise NotImplementedError

    def succeed(self, predecessor: Predecessor, keys: Collection[str]) -> None:  # noqa: B027
        """Finish with the run that the open one has replaced, now that this has its history.

        It is renamed and tagged already. `keys` are the curves that it may have got from trackhub.
        """

    def flush(self) -> None:  # noqa: B027
        """Return once all that was written is with the tracker. The cursor moves only after this."""

    def bytes_uploaded(self) -> int | None:
        """For an SDK that uploads in another process: how much that has sent. Another thread asks, while one waits."""
        return None

    def close(self, status: Status) -> None:  # noqa: B027
        """End the run with its status. With "running" the run goes on: only let go of it."""

    def _sure_until(self) -> float:
        """Return the `time.monotonic` after which the tracker may lack what was flushed. The stored cursor waits."""
        return math.inf

    def _give_up(self) -> None:  # noqa: B027
        """Called on another thread, and must not block: nobody waits for the upload in hand any more."""

    def _around_call(self, *, opening: bool = False) -> AbstractContextManager[object]:
        """Delivery enters this for each call, so that a built-in adapter translates its SDK's errors in one place."""
        return nullcontext()


@cache
def option_names(kind: type[Backend]) -> Sequence[str]:
    """The options that a backend names, as opposed to those that it hands on to its SDK unseen."""
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    return [item.name for item in parameters if item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY)]
