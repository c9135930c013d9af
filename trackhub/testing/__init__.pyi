from .backend_contract import BackendContract as BackendContract
from .memory import MemoryBackend as MemoryBackend
from .stored import Point as Point
from .stored import Stored as Stored
