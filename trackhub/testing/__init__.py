"""For testing code that logs, and for testing plugins. The contracts need pytest."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
