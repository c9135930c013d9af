import pytest


@pytest.fixture
def on_another_machine(monkeypatch):
    """What trackhub delivered is imported only where its run folder is not."""
    monkeypatch.setattr("trackhub.importing.delivered.RunsAtHand.__contains__", lambda self, origin: False)
