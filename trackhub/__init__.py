"""Experiment tracking for PyTorch: log once, deliver anywhere.

The public names are listed in `__init__.pyi`, and each is imported when it is first used.
"""

import lazy_loader

from trackhub.support import moved as _moved

_moved.register_former_modules()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
