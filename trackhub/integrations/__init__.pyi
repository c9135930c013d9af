from .accelerate import AccelerateTracker as AccelerateTracker
from .lightning import LightningLogger as LightningLogger
from .transformers import TrackhubCallback as TrackhubCallback
