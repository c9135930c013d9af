import math
import shutil
import uuid

import pytest
import trackio

from tests.backends.readers import read_trackio
from tests.helpers import identity, log_steps, points
from trackhub import HubLogger, TrackhubWarning, import_runs, read_run, read_runs
from trackhub.backends.trackio import TrackioBackend
from trackhub.cli.main import main
from trackhub.testing import BackendContract


class TestContract(BackendContract):
    def make_backend(self, folder):
        return TrackioBackend(folder.name)

    def read_back(self, folder, run):
        return read_trackio(folder.name, run.id)


def test_it_is_chosen_by_name_and_takes_the_project_from_the_label():
    with HubLogger("trackio", run_dir="run", project="by-label") as logger:
        log_steps(logger, [1, 2])
    assert main(["label", "run", "--project", "other"]) == main(["sync", "run"]) == 0
    (run,) = trackio.Api().runs("by-label")
    assert (run.name, run.config["trackhub.project"]) == ("run", "other")
    assert points(read_trackio("by-label", run.id), "loss") == identity([1, 2])


def test_a_correction_leaves_media_in_force_and_the_users_own_rows():
    with HubLogger("trackio", run_dir="run", project="registry-of_configs") as logger:
        logger.log_text("loss", "a note", 3)
        log_steps(logger, [1, 2, 3])
    run_id, project = read_run("run").id, next(p for p in trackio.SQLiteStorage.get_projects() if "registry" in p)
    trackio.SQLiteStorage.bulk_log(project, "run", [{"loss": 9}], [9], log_ids=[str(uuid.uuid4())], run_id=run_id)
    with HubLogger("trackio", run_dir="run") as logger:
        logger.rewind(1)
        logger.log_metrics({"loss": 0.5}, 2)
    stored = read_trackio(project, run_id)
    assert (sorted(points(stored, "loss")), stored.texts) == ([(1, 1), (2, 0.5), (9, 9)], ["a note"])


def test_wrong_settings_raise_at_the_call():
    with pytest.raises(ValueError, match=r"set TRACKIO_DIR=.*elsewhere"):
        HubLogger({"trackio": {"dir": "elsewhere"}})
    with pytest.raises(ValueError, match="reserved"):
        HubLogger({"trackio": {"project": "registry-of-mine"}})


@pytest.mark.parametrize("obstacle", ["TRACKIO_STORAGE_MODE=sqlite", r"trackio 0\..* has no .*bulk_log_system"])
def test_a_shared_folder_or_an_unknown_version_loses_nothing(obstacle, monkeypatch):
    with monkeypatch.context() as patch:
        if "MODE" in obstacle:
            patch.setenv("TRACKIO_STORAGE_MODE", "jsonl")
        else:
            patch.delattr(trackio.SQLiteStorage, "bulk_log_system")
        with pytest.warns(TrackhubWarning, match=obstacle) as caught, HubLogger("trackio", run_dir="run") as logger:
            log_steps(logger, [1])
    assert len(caught) == 1
    assert main(["sync", "run"]) == 0
    assert points(read_trackio("trackhub", read_run("run").id), "loss") == identity([1])


def test_an_import_gets_the_nan_and_neither_its_mark_nor_the_status_as_a_param():
    with pytest.warns(TrackhubWarning, match="not_finite"), HubLogger("trackio", project="with-nan") as logger:
        logger.log_metrics({"loss": math.nan}, 1)
    shutil.rmtree(logger.run_dir)  # An import skips the runs that are at hand.
    import_runs(trackio.SQLiteStorage.get_project_db_path("with-nan"), into="imported")
    (run,) = read_runs("imported")
    assert (list(run.scalars), run.params, run.status) == (["loss"], {}, "finished")
    assert math.isnan(run.scalars["loss"].values[0])
