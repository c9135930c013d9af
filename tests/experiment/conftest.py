import pytest

from tests.experiment.project import write_project


@pytest.fixture
def options(tmp_path):
    return write_project(tmp_path / "project")
