"""Experiment tracking for PyTorch: log once, deliver anywhere.

The public names are listed in `__init__.pyi`, and each is imported when it is first used.
"""

import lazy_loader

from trackhub.support import script as _script  # noqa: F401  It notes the working directory, which a tuner may change.

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
