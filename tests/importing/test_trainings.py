"""An import finds each training, at its true steps, and loses nothing to an interrupt or a failure."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import trackhub
from tests.helpers import curve, identity
from tests.importing.test_resumes import flat, log, losses
from tests.sources.test_formats import PIXELS, imported
from trackhub.compat import SummaryWriter
from trackhub.importing import run_import
from trackhub.journal.writer import JournalWriter
from trackhub.sources.mlflow import MLflowSource, stores
from trackhub.sources.trainings import starts_over


def all_losses(location=".", key="loss"):
    return {result.name: curve(result.path, key) for result in trackhub.import_runs(location) if result.path}


@pytest.mark.parametrize(
    ("earlier", "later", "expected"),
    [
        ([1, 2, 3], [1, 2, 3], True),
        ([10, 20, 30], [50, 100, 150], True),
        ([50, 100, 150], [9, 19, 29], True),
        ([17, 40, 52], [23, 51, 90], True),
        ([0], [0], True),
        ([0, 1, 2], [1, 2, 3], False),
        ([10, 20, 30], [20, 30, 40], False),
        ([0, 1, 2], [0, 6, 7, 8], False),
        ([0, 1, 2], [0], False),
        ([17, 40, 52], [900, 920, 990], False),
        ([0], [99, 199], False),
    ],
)
def test_which_steps_start_over(earlier, later, expected):
    assert starts_over({"loss": earlier}, {"loss": later}) is expected


@pytest.mark.parametrize("in_parts", [False, True])
def test_event_files_of_two_trainings_of_which_one_was_resumed(in_parts):
    for process, steps in [(1, range(1, 7)), (2, [1]), (2, range(2, 6)), (3, range(4, 8))]:
        log("train", process, losses(steps, process))
        log("validation", process, [])
        if in_parts:
            trackhub.import_runs("source")
    second = flat([1, 2, 3], 2) + flat(range(4, 8), 3)
    assert all_losses("source", "train/loss") == {"source": flat(range(1, 7), 1), "source (2)": second}


@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("name", ["metrics.csv", "metrics.jsonl"])
def test_a_table_that_two_trainings_append_to(name, in_parts):
    Path("job").mkdir()
    with open(f"job/{name}", "w") as file:
        print("epoch,loss" if name.endswith("csv") else "", file=file)
        for epoch, loss in [(0, 1), (1, 1), (2, 1), (0, 2), (1, 2), (2, 2), (3, 2), (2, 3), (3, 3)]:
            print(f"{epoch},{loss}" if name.endswith("csv") else json.dumps({"epoch": epoch, "loss": loss}), file=file)
            file.flush()
            if in_parts:
                trackhub.import_runs("job")
    assert all_losses("job") == {"job": flat(range(3), 1), "job (2)": flat([0, 1], 2) + flat([2, 3], 3)}


def test_a_file_that_is_begun_anew_by_a_resume_and_then_by_another_training():
    for steps, loss in [([3, 7, 11], 1), ([11, 15], 2), ([11, 15, 19], 2), ([23], 3), ([3, 7], 4)]:
        Path("metrics.csv").write_text("".join(["step,loss\n", *(f"{step},{loss}\n" for step in steps)]))
        trackhub.import_runs("metrics.csv")
    curves = sorted(curve(run, "loss") for run in trackhub.read_runs("runs"))
    assert curves == [flat([3, 7], 1) + flat([11, 15, 19], 2) + [(23, 3)], flat([3, 7], 4)]


def test_two_trainings_in_one_output_folder():
    for age, values in enumerate([[2, 2, 2], [1, 1]]):
        path = Path(f"out/checkpoint-{len(values)}/trainer_state.json")
        path.parent.mkdir(parents=True)
        history = [{"loss": loss, "step": step} for step, loss in enumerate(values, 1)]
        path.write_text(json.dumps({"global_step": len(values), "log_history": history}))
        os.utime(path, (1e9 + age, 1e9 + age))
    assert all_losses("out") == {"out": flat([1, 2, 3], 2), "out (2)": flat([1, 2], 1)}


def test_a_value_that_was_cut_is_replaced_alone():
    text = "step,loss\n1,0.125\n2,0.25\n3,0.375\n"
    for end in (-12, -3, None):
        Path("log.csv").write_text(text[:end])
        run, _ = imported("log.csv")
    assert curve(run, "loss") == [(1, 0.125), (2, 0.25), (3, 0.375)]
    assert len(trackhub.read_run(run.path, superseded=True).scalars["loss"]) == 5


def test_values_without_a_step_make_a_curve_and_true_zeros_stay():
    for points in (
        [("loss", 0, 0), ("loss", 0, 1), ("return", 0, 5), ("return", 0, 6)],
        [("loss", 0, 2), ("return", 9, 7)],
    ):
        log("", 1, points)
        run, _ = imported()
    assert (curve(run, "loss"), curve(run, "return")) == (identity(range(3)), [(0, 5), (0, 6), (9, 7)])
    Path("history.csv").write_text("loss,accuracy\n0,1\n1,1\n")
    assert curve(imported("history.csv")[0], "loss") == identity(range(2))


@pytest.mark.parametrize("heading", ["time/total_timesteps", "Global Step", "timesteps_total", "trainer/global_step"])
def test_other_names_of_the_step(heading):
    Path("progress.csv").write_text(f"time/iterations,loss,{heading}\n1,64,64\n2,128,128\n")
    assert curve(imported(".")[0], "loss") == identity([64, 128])


def test_json_lines_with_settings_beside_and_above():
    rows = [
        {"env": "text"},
        {"step": 1, "loss": 2, "val": {"acc": 0.5}},
        {"step": 2, "loss": 1e-3, "ok": True, "mode": None},
    ]
    files = {
        "job/logs/scalars.json": "\r\n\r\n".join(map(json.dumps, rows)) + '\n{"step": 3, "lo',
        "job/logs/20260101.json": "\n".join(map(json.dumps, rows)),
        "job/logs/params.json": '{"rate": 1e-05}',
        "job/.hydra/config.yaml": "decay: 1e-3\nrate: 1\n",
        "job/data.jsonl": '{"text": "a", "step": 1}\n{"text": "b", "step": 2}\n',
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    run, result = imported("job")
    assert {key: curve(run, key) for key in run.scalars} == {
        "loss": [(1, 2), (2, 1e-3)],
        "val.acc": [(1, 0.5)],
        "ok": [(2, 1)],
    }
    assert run.params == {"decay": 1e-3, "rate": 1e-5}
    assert result.left_out == {"rows without a whole number for their step": 1, "torn last rows": 1}


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("moment", [2, 3, 4, 5])
def test_a_write_that_is_cut_short_loses_nothing(error, moment, monkeypatch):
    monkeypatch.setattr(run_import, "RECORDS_PER_WRITE", 3)
    monkeypatch.setattr(run_import, "COMMIT_SECONDS", -1)
    Path("metrics.csv").write_text("".join(["step,loss\n", *(f"{step},{step}\n" for step in range(10))]))
    append, calls = JournalWriter.append, iter(range(1, 1000))

    def failing(journal, records):
        append(journal, records[:1] if (fails := bool(records) and next(calls) == moment) else records)
        if fails:
            raise error("stop")

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(JournalWriter, "append", failing)
        assert trackhub.import_runs("metrics.csv")[0].error == "stop"
        raise KeyboardInterrupt
    run, _ = imported("metrics.csv")
    assert (curve(run, "loss"), run.status) == (identity(range(10)), "finished")


@pytest.mark.parametrize("last_step", [3, 4, 5])
def test_an_interrupt_repeats_no_part_of_a_row(last_step, monkeypatch):
    monkeypatch.setattr(run_import, "RECORDS_PER_WRITE", 3)
    monkeypatch.setattr(run_import, "COMMIT_SECONDS", -1)

    class Rows(trackhub.Source):
        interrupts = True

        def find(self, location):
            yield trackhub.SourceRun("id", "name")

        def read(self, run):
            for step in range(run.state.get("next", 0), 8):
                yield trackhub.Scalars(0, step, {"loss": step})
                yield trackhub.Text(0, "sample", step, "text")
                run.state["next"] = step + 1
                if step == last_step and self.interrupts:
                    raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trackhub.import_runs(".", source=Rows())
    Rows.interrupts = False
    run, result = imported(".", source=Rows())
    assert (curve(run, "loss"), len(run.texts["sample"])) == (identity(range(8)), 8)
    assert result.added["points"] < 8


def test_what_trackhub_delivered_is_skipped_while_its_run_folder_is_there(capsys, monkeypatch):
    monkeypatch.setenv("TRACKHUB_BACKENDS", "")
    with SummaryWriter("source") as writer:
        writer.add_scalars("loss", {"a": 1}, 1)
    with trackhub.TensorboardLogger("source/other", run_dir="original") as logger:
        logger.log_metrics({"loss": 1}, 1)
    assert trackhub.import_runs("source") == []
    assert "skipped 2 of trackhub's own runs" in capsys.readouterr().err
    shutil.rmtree("original")
    assert all_losses("source") == {"other": [(1, 1)]}


def test_wandb_synced_steps_an_id_used_twice_saved_files_and_late_media():
    import wandb
    from torch.utils.tensorboard import SummaryWriter as TorchWriter

    with wandb.init(id="a", dir=".") as run:
        Path("model.txt").write_text("weights")
        run.save("model.txt")
        run.log({"loss": 1, "image": wandb.Image(PIXELS)})
        run.summary.update({"table": wandb.Table(["x"], [[1]]), "gone": 1})
        del run.summary["gone"]
    (picture,) = Path("wandb").glob("offline-*/files/media/images/*")
    picture.rename("late.png")
    time.sleep(1)  # The SDK names its folder by the second.
    with wandb.init(id="a", dir=".", sync_tensorboard=True), TorchWriter("board") as writer:
        for step in (512, 1024):
            writer.add_scalar("loss", 2, step)
    assert all_losses("wandb") == {"a": [(0, 1)], "a (2)": flat([512, 1024], 2)}
    Path("late.png").rename(picture)
    result = trackhub.import_runs("wandb")[0]
    first = trackhub.read_run(result.path)
    assert (curve(first, "loss"), len(first.images["image"]), first.summary) == ([(0, 1)], 1, {})
    assert Path(first.artifacts["model.txt"][0].path).read_text() == "weights"
    assert result.left_out["tables, media and lists that are only in the summary"] == 1


def only_the_mlflow_run(run_id):
    class OnlyOurs(MLflowSource):  # Other tests share the server.
        def find(self, location):
            return (run for run in super().find(location) if run.id == run_id)

    return OnlyOurs()


@pytest.mark.parametrize("store", ["folder", "server"])
def test_mlflows_models_stepless_values_and_a_download_that_fails(store, monkeypatch, request):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    uri = request.getfixturevalue("mlflow_server").url if store == "server" else Path("mlruns").absolute().as_uri()
    client = MlflowClient(uri)
    experiment = client.create_experiment(f"models-{os.getpid()}")
    run_id = client.create_run(experiment).info.run_id
    for value in range(3):
        client.log_metric(run_id, "loss", value, 10**12 + value)
    Path("model.pth").write_text("weights")
    client.log_model_artifact(client.create_logged_model(experiment, "net", run_id).model_id, "model.pth")
    client.set_terminated(run_id)

    source = only_the_mlflow_run(run_id)
    with monkeypatch.context() as patch:
        patch.setattr(stores.StoredRun, "artifact", lambda *_: open("no such file"))  # noqa: SIM115
        assert sum(imported(uri, source=source)[1].left_out.values()) == 1
    assert Path(imported(uri, source=source)[0].artifacts["net/model.pth"][0].path).read_text() == "weights"
    client.log_text(run_id, "scores", "late.txt")
    run, result = imported(uri, source=source)
    assert (curve(run, "loss"), result.added) == (identity(range(3)), {"artifacts": 1})


def test_a_point_that_reaches_an_mlflow_server_late(mlflow_server):
    from mlflow import MlflowClient

    client = MlflowClient(mlflow_server.url)
    run_id = client.create_run(client.create_experiment(f"late-{os.getpid()}")).info.run_id
    client.log_text(run_id, "scores", "notes.txt")
    for steps in ([1, 3], [2], [4]):
        for step in steps:
            client.log_metric(run_id, "loss", step, 10**12 + step, step)
        run, result = imported(mlflow_server.url, source=only_the_mlflow_run(run_id))
    assert (curve(run, "loss"), len(run.artifacts["notes.txt"])) == (identity([1, 2, 3, 4]), 1)
    assert result.added == {"points": 1}


def test_a_server_that_never_answers_is_reported(monkeypatch):
    monkeypatch.setattr("trackhub.sources.mlflow.stores.FIRST_ANSWER_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(OSError, match="could not be searched"):
        trackhub.import_runs(f"http://127.0.0.1:{server.getsockname()[1]}")


def test_trackios_inbox_before_and_after_the_dashboard_takes_it():
    def trackio(source):
        environment = os.environ | {"TRACKIO_DIR": os.path.abspath("store"), "TRACKIO_STORAGE_MODE": "jsonl"}
        subprocess.run([sys.executable, "-c", f"import trackio; {source}"], env=environment, check=True)

    trackio(
        "trackio.init('my.lab', 'a', config={'rate': 1});[trackio.log({'loss': n}) for n in range(3)]; trackio.finish()"
    )
    run, _ = imported("store")
    assert (curve(run, "loss"), run.params) == (identity(range(3)), {"rate": 1})
    trackio("import trackio.fragments; trackio.fragments.import_inbox_dir()")
    assert not list(Path("store/inbox").rglob("*.jsonl"))
    again, result = imported("store")
    assert (again.path, result.added["points"]) == (run.path, 0)
