import pytest

from trackhub import Backend
from trackhub.backends.clearml import ClearMLBackend
from trackhub.backends.wandb import WandBBackend


@pytest.fixture(autouse=True)
def waiting_for_the_first_answer(monkeypatch):
    """On a busy machine it may take longer than a logger waits, which would add a warning, and put off an error."""
    for kind in (Backend, ClearMLBackend, WandBBackend):
        monkeypatch.setattr(kind, "open_wait", 120)
