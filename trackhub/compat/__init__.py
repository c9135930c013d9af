"""Drop-ins for other trackers' own interfaces: a script moves to trackhub by changing its import line."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
