"""Observing which exception ends the program.

Python shows an exit hook every exception but `SystemExit`. Of that one it only reads the `code`, once no Python frame
is left. So `code` is made a property which notices that reading: one that was caught, or ended a thread, never gets it.
"""

import ctypes
import functools
import gc
import os
import sys
import traceback
from contextlib import suppress
from types import BuiltinFunctionType, ModuleType
from typing import NoReturn

_CODE = vars(SystemExit)["code"]
_FASTCALL = 0x80
_endings: dict[int, BaseException | None] = {}
"""By process, since a forked child has an ending of its own."""


def watch_exit() -> None:
    """Begin to observe, for the rest of the process's life. It changes neither how the program ends, nor its speed."""
    _watch_system_exit()
    _watch_worker(os.getpid())


def uncaught_error() -> BaseException | None:
    """Return the exception that is ending the program. At a prompt, the last one that was shown has ended nothing."""
    if (error := _endings.get(os.getpid())) is not None:
        return error
    for frame, _ in traceback.walk_stack(sys._getframe()):
        # Later versions of multiprocessing keep nothing of a worker's exception but this.
        if frame.f_globals.get("__name__") == "multiprocessing.process" and frame.f_locals.get("exitcode"):
            return SystemExit(frame.f_locals["exitcode"])
    shown = getattr(sys, "last_traceback", None)  # Debuggers and pytest also set this, for errors that they caught.
    if shown is None or shown.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return None
    return getattr(sys, "last_value", None)


@functools.cache
def _watch_worker(pid: int) -> None:
    """A worker of multiprocessing catches every exception, but first runs its finalizers with that in hand."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, lambda: _endings.setdefault(pid, sys.exception()), exitpriority=0)


@functools.cache
def _watch_system_exit() -> None:
    (attributes,) = gc.get_referents(vars(SystemExit))  # The mapping behind the read-only view.
    attributes["code"] = property(_read_code, _CODE.__set__, _CODE.__delete__, _CODE.__doc__)
    clear_cache = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache
    clear_cache()
    if sys.version_info < (3, 12):
        with suppress(AttributeError):  # This build of Python hides its C functions.
            _make_exit_raise_an_instance()


def _read_code(error: SystemExit) -> object:
    code = _CODE.__get__(error)
    is_clean = code is None or (isinstance(code, int) and not code)
    if sys._getframe().f_back is None and not is_clean:  # Keeping an exception keeps all that its frames hold.
        _endings[os.getpid()] = error
    return code


class _Exit(ModuleType):
    """Does the work of `sys.exit`. It passes for the module, so that the function prints and pickles as before."""

    def __call__(self, status: object = None, /) -> NoReturn:
        if isinstance(status, SystemExit):
            raise status
        if isinstance(status, tuple):
            raise SystemExit(*status)
        raise SystemExit if status is None else SystemExit(status)


class _MethodDef(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class _Function(ctypes.Structure):
    """What follows the object's header in CPython 3.11's `PyCFunctionObject`."""

    _fields_ = (("definition", ctypes.POINTER(_MethodDef)), ("owner", ctypes.c_void_p))


def _make_exit_raise_an_instance() -> None:
    """Python 3.11's `sys.exit` raises a bare code, and makes no `SystemExit` of it unless someone catches it.

    Replacing the name would miss `sys.exit(main())`, which has looked it up before any logger opens. So the function
    itself is pointed at `_Exit`.
    """
    candidates = [sys.exit] if isinstance(sys.exit, BuiltinFunctionType) else gc.get_referrers(sys)  # SDKs wrap it.
    for builtin in candidates:
        if type(builtin) is not BuiltinFunctionType or builtin.__self__ is not sys or builtin.__name__ != "exit":
            continue
        function = _Function.from_address(id(builtin) + object.__basicsize__)
        if function.owner != id(sys) or function.definition.contents.flags != _FASTCALL:
            continue
        definition, owner = _MethodDef.from_buffer_copy(function.definition.contents), _Exit("sys")
        definition.code = ctypes.cast(ctypes.pythonapi["_PyObject_FastCall"], ctypes.c_void_p)
        for part in (definition, owner):  # The function outlives this module.
            ctypes.pythonapi["Py_IncRef"](ctypes.py_object(part))
        ctypes.pointer(function)[0] = _Function(ctypes.pointer(definition), id(owner))
