from .backend_contract import BackendContract as BackendContract
from .binding_contract import BindingContract as BindingContract
from .binding_contract import TrainingTask as TrainingTask
from .memory import MemoryBackend as MemoryBackend
from .source_contract import SourceContract as SourceContract
from .stored import Point as Point
from .stored import Stored as Stored
