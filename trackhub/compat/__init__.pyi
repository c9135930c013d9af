from . import wandb as wandb
from .summary_writer import SummaryWriter as SummaryWriter
from .takeover import install as install
