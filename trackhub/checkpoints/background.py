"""Writing a checkpoint on another thread, from a copy of the state."""

import copy
import threading
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from trackhub.checkpoints.shard_detection import is_sharded_tensor
from trackhub.support.notices import BackgroundThread, tell
from trackhub.support.shutdown import Participant, Stage
from trackhub.support.trees import Keys, map_leaves

SIGTERM_SECONDS = 600.0
"""The longest that SIGTERM waits for a write: it may have caught the main thread with a lock that the write needs."""


class BackgroundWrite:
    """Calls `write` on a thread of its own. SIGTERM and the interpreter's exit wait for it.

    The training thread makes it and calls `finish`; any thread may `join`. Every save calls `join_latest` before it
    takes any state, so a process has one write in flight, and one copy, at most.
    """

    _latest: ClassVar[threading.Thread | None] = None

    def __init__(self, filename: str, write: Callable[[], bool]) -> None:
        self._filename = filename
        self._write: Callable[[], bool] | None = write
        self._result = False
        self._error: BaseException | None = None
        self._thread = BackgroundThread("checkpoint", self._run)
        self._participants = [
            Participant(Stage.UNWIND, lambda: self.join(SIGTERM_SECONDS)),
            Participant(Stage.EXIT, self.join),
        ]
        self._thread.start()
        BackgroundWrite._latest = self._thread

    @classmethod
    def join_latest(cls) -> None:
        """Block until the write that any handler started last has ended."""
        _join(cls._latest)

    def join(self, timeout: float | None = None) -> None:
        """Block until the write has ended, well or not."""
        _join(self._thread, timeout)
        if timeout is None:
            for participant in self._participants:
                participant.leave()

    def finish(self) -> bool:
        """Wait for the write, and return its result or raise its error."""
        self.join()
        if self._error is not None:
            raise self._error
        return self._result

    def _run(self) -> None:
        write, self._write = self._write, None  # It holds the copy, which must go when this thread ends.
        try:
            self._result = write is not None and write()
        except BaseException as error:
            self._error = error
            tell(f"the checkpoint {self._filename} was not saved: {error}")  # `finish` may be far off.


def _join(thread: threading.Thread | None, timeout: float | None = None) -> None:
    if thread is not None and thread.is_alive() and thread is not threading.current_thread():
        thread.join(timeout)


class CopyMemory:
    """The tensors of the last copy, kept for the next: getting fresh memory can take far longer than filling it.

    All handlers share one, which goes with the last of them.
    """

    _shared: ClassVar["weakref.ref[CopyMemory] | None"] = None

    def __init__(self) -> None:
        self._spare: dict[Any, list[torch.Tensor]] = {}
        self._lent: list[torch.Tensor] = []

    @classmethod
    def shared(cls) -> "CopyMemory":
        """Return the process's memory for copies."""
        memory = None if cls._shared is None else cls._shared()
        if memory is None:
            memory = cls()
            cls._shared = weakref.ref(memory)
        return memory

    def take_back(self) -> None:
        """Make the last copy's tensors spare. Its write must have ended."""
        while self._lent:
            tensor = self._lent.pop()
            self._spare.setdefault((tensor.dtype, tensor.shape), []).append(tensor)

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy on the host, which is valid until `take_back`."""
        spare = self._spare.get((tensor.dtype, tensor.shape))
        with torch.inference_mode(False):  # A tensor that is made in that mode cannot be written to outside it.
            if not spare:
                self._spare.clear()  # So that there is never more than one state's worth.
            copied = spare.pop() if spare else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        copied.copy_(tensor)
        self._lent.append(copied)
        return copied

    def __reduce__(self) -> tuple[Any, ...]:
        return CopyMemory.shared, ()


def copy_to_host(state: Any, memory: CopyMemory) -> Any:
    """Return a copy of the state in the host's memory, which training cannot change. Tied weights stay tied."""
    copies: dict[Any, torch.Tensor] = {}
    memory.take_back()

    def copy_leaf(_: Keys, leaf: Any) -> Any:
        if is_sharded_tensor(leaf):
            is_on_host = all(shard.tensor.is_cpu for shard in leaf.local_shards())
            return copy.deepcopy(leaf) if is_on_host else leaf.cpu()
        if not isinstance(leaf, torch.Tensor) or torch.nn.parameter.is_lazy(leaf) or leaf.is_meta:
            return copy.deepcopy(leaf)
        identity: Any = id(leaf)
        is_plain = type(leaf) is torch.Tensor and leaf.layout == torch.strided
        if is_plain:
            identity = (leaf.device, leaf.data_ptr(), leaf.dtype, leaf.shape, leaf.stride())
        if identity not in copies and is_plain and leaf.is_contiguous() and not leaf.is_quantized:
            copies[identity] = memory.copy_of(leaf.detach())
        elif identity not in copies:
            copies[identity] = leaf.detach().to("cpu", copy=True)
        return copies[identity]

    return map_leaves(state, copy_leaf)
