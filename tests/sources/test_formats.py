"""Each source on files that the real SDKs and frameworks write."""

import csv
import json
import math
import shutil
import sqlite3
import time
from contextlib import closing, nullcontext
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import SummaryWriter

from tests.helpers import curve, everything_in, identity
from trackhub import import_runs, read_run
from trackhub.runs import axis_among
from trackhub.sources.csv_logs import CsvSource
from trackhub.sources.mlflow import MLflowSource
from trackhub.sources.tensorboard import TensorboardSource
from trackhub.sources.trackio import TrackioSource
from trackhub.sources.trainer_state import TrainerStateSource
from trackhub.sources.wandb import WandBSource
from trackhub.support.framing.tensorboard import framed
from trackhub.support.framing.wandb import RecordFile
from trackhub.testing import SourceContract

SECRET = "ghp_" + "a1B2c3D4e5" * 4
PIXELS = np.arange(4 * 6 * 3, dtype=np.uint8).reshape(4, 6, 3)


def imported(location="source", **options):
    (result,) = import_runs(location, **options)
    assert result.error is None
    return read_run(result.path), result


def pixels_of(image):
    return np.asarray(PIL.Image.open(image.path).convert("RGB")).tolist()


class TestTensorboard(SourceContract):
    source = TensorboardSource

    def write(self, folder, steps):
        with SummaryWriter(folder, filename_suffix=f".{steps[0]}") as writer:
            for step in steps:
                writer.add_scalar("loss", step / 4, step)

    def test_all_that_torch_writes(self):
        with SummaryWriter("source/exp") as writer:
            for step in (-1, 0, 1, 2**40):
                writer.add_scalar("loss", 0.5, step, walltime=1000.0)
            writer.add_scalar("double", 0.1, 1, new_style=True, double_precision=True)
            writer.add_text("note", f"*key* {SECRET}", 2)
            writer.add_image("image", PIXELS, 3, dataformats="HWC")
            writer.add_audio("sound", torch.zeros(10), 4, sample_rate=8000)
            writer.add_histogram("spread", torch.tensor([1.0, 2.0, 2.0]), 5)
            writer.add_pr_curve("pr", torch.tensor([0, 1]), torch.tensor([0.2, 0.7]))
            writer.add_hparams({"lr": 0.1, "depth": 2, "api_key": SECRET}, {"loss": 9.0})
        with pytest.warns(UserWarning, match="api_key"):
            run, result = imported()
        assert (run.name, run.params) == ("exp", {"lr": 0.1, "depth": 2, "api_key": "***"})
        assert (curve(run, "loss"), set(run.scalars["loss"].times)) == ([(s, 0.5) for s in (-1, 0, 1, 2**40)], {1000})
        assert (curve(run, "double"), curve(run, "hparams/loss")) == ([(1, 0.1)], [(0, 9)])
        assert (run.texts["note"][0].text, run.texts["note"][0].markdown) == ("*key* ***", True)
        assert (pixels_of(run.images["image"][0]), run.audio["sound"][0].sample_rate) == (PIXELS.tolist(), 8000)
        spread = run.histograms["spread"][0]
        assert (spread.edges[0], spread.edges[-1], sum(spread.counts), spread.sum) == (1, 2, 3, 5)
        assert (run.status, run.status_is_guess, result.left_out) == ("finished", True, {"PR curves": 1})
        assert SECRET.encode() not in everything_in("runs")

    def test_a_later_file_that_goes_back_is_a_resume(self):
        self.write("source", range(6))
        self.write("source", range(3, 5))
        run, _ = imported()
        assert run.scalars["loss"].steps.tolist() == [0, 1, 2, 3, 4]
        assert len(read_run(run.path, superseded=True).scalars["loss"]) == 8

    def test_the_folders_of_add_scalars_are_curves_of_their_run(self):
        for first, last in ((0, 4), (2, 3)):
            with SummaryWriter("source/exp", filename_suffix=f".{first}x") as writer:
                for step in range(first, last):
                    writer.add_scalars("Loss/total", {"train": step, "val_a": -step}, step)
                    writer.add_scalars("Acc", {"train": first}, step)
            time.sleep(0 if first else 1)  # Torch gives these files no suffix, and they are ordered by their second.
        run, _ = imported()
        assert {key: curve(run, key) for key in run.scalars} == {
            "Loss/total/train": identity(range(3)),
            "Loss/total/val_a": [(0, 0), (1, -1), (2, -2)],
            "Acc/train": [(0, 0), (1, 0), (2, 2)],
        }
        self.write("source/exp/fold_1", [1])
        assert [result.name for result in import_runs("source")] == ["exp", "exp/fold_1"]

    def test_add_scalars_merges_no_two_curves_and_takes_no_real_run(self):
        with SummaryWriter("source") as writer, SummaryWriter("source/loss_ablation") as other:
            writer.add_scalar("Loss/val", 1, 0)
            writer.add_scalars("Loss", {"val": 2}, 0)
            writer.add_scalars("Acc", {"top_1": 3}, 0)
            writer.add_scalars("Acc/top", {"1": 4}, 0)  # Torch puts this in the same folder.
            other.add_scalar("loss", 5, 0)
            other.add_scalar("accuracy", 6, 0)
        with pytest.warns(UserWarning, match="two folders of the run 'source' give the key 'Loss/val'"):
            runs = [read_run(result.path) for result in import_runs("source")]
        assert [{key: series.values.tolist() for key, series in run.scalars.items()} for run in runs] == [
            {"Loss/val": [1], "Loss/val (Loss_val)": [2], "Acc/top_1": [3], "Acc/top/1": [4]},
            {"loss": [5], "accuracy": [6]},
        ]

    def test_keras_folders_and_the_tensors_of_tensorflow_2(self):
        from tensorboard.util.tensor_util import make_tensor_proto

        PIL.Image.fromarray(PIXELS).save("image.png")
        values = [
            ("epoch_loss", "scalars", np.float32(0.5)),
            ("epoch_loss", "", np.float32(0.25)),  # Only a tag's first value names its plugin.
            ("weights", "histograms", np.array([[0.0, 1, 3], [1, 2, 4]])),
            ("image", "images", [b"6", b"4", Path("image.png").read_bytes()]),
            ("keras", "graph_keras_model", b"{}"),
        ]
        events = []
        for step, (tag, plugin, content) in enumerate(values):
            metadata = {"plugin_data": {"plugin_name": plugin}}
            value = {"tag": tag, "metadata": metadata, "tensor": make_tensor_proto(content)}
            events.append(Event(wall_time=1e9, step=step, summary={"value": [value]}).SerializeToString())
        for split in ("train", "validation"):
            Path("source/fit", split).mkdir(parents=True)
            Path("source/fit", split, "events.out.tfevents.1.secret-host.v2").write_bytes(framed(events))
        run, result = imported()
        assert curve(run, "train/epoch_loss") == curve(run, "validation/epoch_loss") == [(0, 0.5), (1, 0.25)]
        weights = run.histograms["train/weights"][0]
        assert (weights.edges, weights.counts, result.left_out) == ([0, 1, 2], [3, 4], {"graphs": 2})
        assert pixels_of(run.images["validation/image"][0]) == PIXELS.tolist()
        assert b"secret-host" not in everything_in("runs")

    def test_a_linked_folder_is_read_once_and_its_host_stays_behind(self):
        self.write("scratch/Dec26_10-00-00_node-17.lab-lr", [1])
        (file,) = Path("scratch").rglob("events*")
        file.rename(file.with_name("events.out.tfevents.1.node-17.lab.123.0"))
        Path("source").mkdir()
        for name, target in {"a": "../scratch", "b": "../scratch", "up": ".."}.items():
            Path("source", name).symlink_to(target)
        assert imported()[0].name == "a/Dec26_10-00-00-lr"

    def test_python_in_hparams_is_not_executed(self):
        self.write("source", [1])
        text = "lr: 0.1\nsizes: !!python/tuple [1, 2]\nevil: !!python/object/apply:os.mkdir [made]\n"
        Path("source/hparams.yaml").write_text(text)
        assert imported()[0].params == {"lr": 0.1, "sizes": [1, 2], "evil": "<os.mkdir>"}
        assert not Path("made").exists()

    def test_a_file_that_grows_inside_an_event(self):
        self.write("whole", range(1, 30))
        (whole,) = Path("whole").iterdir()
        Path("source").mkdir()
        for size in (500, 777, None):
            Path("source", whole.name).write_bytes(whole.read_bytes()[:size])
            run, result = imported()
            assert bool(result.left_out) == bool(size)
        assert read_run(run.path, superseded=True).scalars["loss"].steps.tolist() == list(range(1, 30))


class TestWandB(SourceContract):
    source = WandBSource

    def write(self, folder, steps):
        import wandb

        Path(folder).mkdir(parents=True, exist_ok=True)
        if list(Path(folder).iterdir()):
            time.sleep(1)  # The SDK names its folder by the second.
        with wandb.init(dir=folder, id=Path(folder).name) as run:
            for step in steps:
                run.log({"loss": step / 4}, step)
        wandb.teardown()

    def test_a_statistic_leaves_out_superseded_points(self):
        import wandb

        Path("source").mkdir()
        for losses in ({1: 5, 2: 4, 3: 0.5, 4: 9}, {3: 2, 4: 1}):
            with wandb.init(dir="source", id="a1", resume="allow") as run:
                run.define_metric("loss", summary="min,max,mean")
                for step, loss in losses.items():
                    run.log({"loss": loss}, step=step)
        found, _ = imported()
        assert curve(found, "loss") == [(1, 5), (2, 4), (3, 2), (4, 1)]
        assert found.summary == {"loss.min": 1, "loss.max": 5, "loss.mean": 3}

    def test_a_run_that_was_resumed_offline_goes_on_after_its_last_step(self):
        import wandb

        Path("source").mkdir()
        for losses in ([3, 1], [4, 2]):
            with wandb.init(dir="source", id="a1", name="resumed", resume="allow") as run:
                run.define_metric("loss", summary="min")
                for loss in losses:
                    run.log({"loss": loss})
                Path(run.dir, "model.txt").write_text(str(losses))
            with pytest.warns(UserWarning, match="go on from step 2") if 4 in losses else nullcontext():
                found, result = imported()
        assert (curve(found, "loss"), found.summary) == ([(0, 3), (1, 1), (2, 4), (3, 2)], {"loss.min": 1})
        assert Path(found.artifacts["model.txt"][-1].path).read_text() == "[4, 2]"
        assert result.path.name.startswith("resumed-") and imported()[1].name == "resumed"

    @pytest.mark.parametrize(
        ("first", "second", "expected"),
        [
            ([0, 10, 20], [0, 10], [[(0, 1), (10, 1), (20, 1)], [(0, 2), (10, 2)]]),
            ([0, 1, 2], [0, 1, 2], [[(0, 1), (1, 1), (2, 1)], [(0, 2), (1, 2), (2, 2)]]),
            ([0, 1, 2], [2, 3], [[(0, 1), (1, 1), (2, 2), (3, 2)]]),
        ],
    )
    def test_the_steps_that_a_restarted_script_gave_are_kept(self, first, second, expected):
        import wandb

        Path("source").mkdir()
        for attempt, steps in ((1, first), (2, second)):
            with wandb.init(dir="source", id="a1", resume="allow") as run:
                for step in steps:
                    run.log({"loss": attempt}, step)
                if attempt == 1:
                    run.summary["best"] = 0.5
                    Path(run.dir, "config.txt").write_text("saved")
            runs = [read_run(result.path) for result in import_runs("source")]
        assert ([curve(found, "loss") for found in runs], runs[0].summary) == (expected, {"best": 0.5})
        assert Path(runs[0].artifacts["config.txt"][-1].path).read_text() == "saved"

    def test_an_older_sdks_given_steps_are_kept_too(self):
        from wandb.proto.wandb_internal_pb2 import Record

        from tests.importing.test_importing import wandb_framed

        for attempt in (1, 2):  # As 0.15 writes them: no telemetry of given steps, and no step field.
            records = [Record(run={"run_id": "a1", "start_time": {"seconds": attempt}})]
            for step in (0, 10):
                items = [{"key": "_step", "value_json": str(step)}, {"key": "loss", "value_json": str(attempt)}]
                records.append(Record(history={"item": items}))
            Path(f"source/{attempt}").mkdir(parents=True)
            data = wandb_framed([record.SerializeToString() for record in records])
            Path(f"source/{attempt}/run-a1.wandb").write_bytes(data)
        assert [curve(each.path, "loss") for each in import_runs("source")] == [[(0, 1), (10, 1)], [(0, 2), (10, 2)]]

    def test_a_cut_at_any_record_makes_no_row_a_final_value(self):
        from tests.importing.test_importing import wandb_framed

        self.write("whole", range(1, 4))
        (whole,) = Path("whole").glob("wandb/offline-*/*.wandb")
        records = list(RecordFile(whole, 0).records())
        for count in range(1, len(records)):
            Path(f"source/{count}").mkdir(parents=True)
            Path(f"source/{count}/run-{count}.wandb").write_bytes(wandb_framed(records[:count]))
        runs = [read_run(result.path) for result in import_runs("source") if result.path]
        assert {len(run.scalars.get("loss", ())) for run in runs} >= {1, 2, 3}
        assert [run.summary for run in runs if run.summary] == []

    def test_one_id_in_two_projects_and_the_files_of_a_killed_run(self):
        import wandb

        for project in ("speech", "vision"):
            Path("source", project).mkdir(parents=True)
            with wandb.init(dir=f"source/{project}", id="baseline", project=project) as run:
                Path(run.dir, "model.txt").write_text(project)
                run.save(str(Path(run.dir, "model.txt")), base_path=run.dir)
                run.log({"loss": len(project), "padding": "x" * 50_000})
        for file in Path("source").glob("*/wandb/offline-*/*.wandb"):
            file.write_bytes(file.read_bytes()[:40_000])
        runs = [read_run(result.path) for result in import_runs("source")]
        found = {run.project: (run.status, Path(run.artifacts["model.txt"][0].path).read_text()) for run in runs}
        assert found == {"speech": ("killed", "speech"), "vision": ("killed", "vision")}

    def test_all_that_the_sdk_writes(self):
        import wandb

        Path("source").mkdir()
        labels = {"name": "first", "project": "lm", "group": "g", "tags": ["a"], "notes": "why"}
        run = wandb.init(dir="source", config={"model": {"depth": 2}}, **labels)
        print("console output")
        run.define_metric("val/*", step_metric="tokens")
        run.log({"loss": math.nan, "nested": {"a": 1}, "word": f"is {SECRET}", "list": [1, 2]})
        run.log({"loss": 2.0, "image": wandb.Image(PIXELS, caption="c"), "two": [wandb.Image(PIXELS)] * 2}, step=5)
        run.log({"spread": wandb.Histogram([1, 2], num_bins=2), "table": wandb.Table(["x"], [[1]])}, step=5)
        run.config.update({"seed": 1})
        run.summary["best"] = 0.5
        Path(run.dir, "model.txt").write_text("weights")
        run.save(str(Path(run.dir, "model.txt")), base_path=run.dir)
        for name in ("diffusion.pt", "diff.patch", "diff_1a2b.patch"):
            Path(run.dir, name).write_text("text")
        run.finish(1)
        found, _ = imported()
        assert {label: getattr(found, label) for label in labels} == labels
        assert (found.params, found.summary, found.status) == ({"model.depth": 2, "seed": 1}, {"best": 0.5}, "failed")
        np.testing.assert_equal(curve(found, "loss"), [(0, math.nan), (5, 2)])
        assert (sorted(found.scalars), axis_among(found.axes, "val/loss")) == (
            ["list/0", "list/1", "loss", "nested.a"],
            "tokens",
        )
        assert (sorted(found.images), found.images["image"][0].caption) == (["image", "two/0", "two/1"], "c")
        assert (found.histograms["spread"][0].counts, found.tables["table"][0].rows) == ([1, 1], [[1]])
        assert Path(found.artifacts["model.txt"][0].path).read_text() == "weights"
        assert sorted(found.artifacts) == ["diffusion.pt", "model.txt"]
        assert not any(word in everything_in("runs") for word in (SECRET.encode(), b"console output"))


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    from mlflow import MlflowClient

    path = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


class TestMLflowFolders(SourceContract):
    source = MLflowSource

    @pytest.fixture(autouse=True)
    def allow_folders(self, monkeypatch):
        monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")

    def client(self, folder):
        from mlflow import MlflowClient

        return MlflowClient(Path(folder, "mlruns").absolute().as_uri())

    def experiment(self, client, folder):
        found = client.get_experiment_by_name("lm")
        return found.experiment_id if found else client.create_experiment("lm")

    def write(self, folder, steps):
        from mlflow.entities import Metric

        client = self.client(folder)
        experiment = self.experiment(client, folder)
        (run,) = client.search_runs([experiment]) or [client.create_run(experiment)]
        client.log_batch(run.info.run_id, [Metric("loss", step / 4, 10**12 + step, step) for step in steps])

    def test_all_that_the_sdk_writes(self):
        client = self.client("source")
        experiment = self.experiment(client, "source")
        client.delete_run(client.create_run(experiment).info.run_id)
        tags = {"team": "vision", "mlflow.note.content": "why", "mlflow.source.git.commit": "abc", "mlflow.user": "who"}
        run_id = client.create_run(experiment, 10**12, tags, "first").info.run_id
        for key, value in {"lr": 1e-05, "code": "007", "sizes": [1, 2], "on": True, "version": "1.10"}.items():
            client.log_param(run_id, key, value)
        for step, value in enumerate([math.nan, math.inf, 0.5]):
            client.log_metric(run_id, "val/a b", value, 10**12 + 1000 * step, step)
        client.log_text(run_id, "hello", "notes/a.txt")
        client.log_image(run_id, PIXELS, key="val/image", step=3, synchronous=True)
        client.set_terminated(run_id, "FAILED", 10**12 + 9000)
        run, _ = imported(self.location(client))
        assert (run.name, run.project, run.tags, run.notes) == ("first", "lm", ["team=vision"], "why")
        assert run.params == {"lr": 1e-05, "code": "007", "sizes": [1, 2], "on": True, "version": "1.10"}
        np.testing.assert_equal(curve(run, "val/a b"), [(0, math.nan), (1, math.inf), (2, 0.5)])
        assert run.scalars["val/a b"].times.tolist() == [1e9, 1e9 + 1, 1e9 + 2]
        assert (run.status, run.start_times, run.end_time) == ("failed", [1e9], 1e9 + 9)
        assert (run.provenance, Path(run.artifacts["notes/a.txt"][0].path).read_text()) == (
            [{"git": {"commit": "abc"}}],
            "hello",
        )
        assert [(image.step, pixels_of(image)) for image in run.images["val/image"]] == [(3, PIXELS.tolist())]

    def location(self, client):
        return "source"


class TestMLflowDatabase(TestMLflowFolders):
    @pytest.fixture(autouse=True)
    def database(self, empty_database):
        self.empty = empty_database

    def client(self, folder):
        from mlflow import MlflowClient

        path = Path(folder, "mlflow.db").absolute()
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.empty, path)
        return MlflowClient(f"sqlite:///{path}")

    def experiment(self, client, folder):
        found = client.get_experiment_by_name("lm")
        return found.experiment_id if found else client.create_experiment("lm", str(Path(folder, "files").absolute()))

    def location(self, client):
        return client.tracking_uri


class TestTrackio(SourceContract):
    source = TrackioSource

    def write(self, folder, steps):
        """The oldest layout, with no run ids, in WAL mode. The round trip has the newest, from the real SDK."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(Path(folder, "lm.db"))) as database, database:
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("CREATE TABLE IF NOT EXISTS configs (run_name, config)")
            database.execute(
                "CREATE TABLE IF NOT EXISTS metrics (id INTEGER PRIMARY KEY, timestamp, run_name, step, metrics)"
            )
            rows = [("2025-01-01T00:00:00", "a", step, json.dumps({"loss": step / 4})) for step in steps]
            database.executemany("INSERT INTO metrics VALUES (NULL, ?, ?, ?, ?)", rows)


class TestTrainerState(SourceContract):
    source = TrainerStateSource

    def write(self, folder, steps):
        from transformers import TrainerState

        history = [{"step": step, "loss": step / 4} for step in range(1, steps[-1] + 1)]
        Path(folder, f"checkpoint-{steps[-1]}").mkdir(parents=True)
        state = TrainerState(global_step=steps[-1], max_steps=10, log_history=history)
        state.save_to_json(Path(folder, f"checkpoint-{steps[-1]}", "trainer_state.json"))

    def test_an_earlier_final_state_hides_no_checkpoint(self):
        self.write("source/out", [2])
        Path("source/out/checkpoint-2/trainer_state.json").rename("source/out/trainer_state.json")
        self.write("source/out", [4])
        assert len(imported()[0].scalars["loss"]) == 4

    def test_the_latest_checkpoint_tells_the_status(self):
        self.write("source/out", range(1, 10))
        assert (imported()[0].name, imported()[0].status) == ("out", "killed")
        self.write("source/out", [10])
        assert (imported()[0].status, len(imported()[0].scalars["loss"])) == ("finished", 10)


class TestCsv(SourceContract):
    source = CsvSource

    def write(self, folder, steps):
        from lightning.pytorch.loggers import CSVLogger

        logger = CSVLogger(folder, version=0)
        for step in range(1, steps[-1] + 1):
            logger.log_metrics({"loss": step / 4} | ({"a new key": 1} if step > 3 else {}), step)
        logger.save()

    def test_a_date_is_read_if_it_begins_with_its_year_and_else_reported(self):
        Path("log.csv").write_text("step,time,loss\n1,2026-03-01 10:00,1\n2,2026/03/02 10:00,2\n3,03/04/2026,3\n")
        run, result = imported("log.csv")
        assert run.scalars["loss"].times.tolist()[:2] == [1772359200, 1772445600]
        assert curve(run, "loss") == identity([1, 2, 3])
        assert result.left_out == {"times that are neither seconds nor like 2026-03-01 14:00": 1}

    @pytest.mark.parametrize(
        "text",
        [
            "epoch,loss,val_loss\n0,1.5,NA\n1,1200.25,0.125\n",
            "\ufeffMy run\r\n\r\nEPOCH;loss;val_loss\r\n0;1,5;\r\n;;\r\n1;1.200,25;0,125",
            "   epoch,   loss,  val_loss\n 0,  1.5,\n 1.0, 1200.25,  1.25E-01\n",
            'epoch\tloss\tval_loss\t\n0\t1.5\t\t\nepoch\tloss\tval_loss\t\n1\t"1,200.25"\t0.125\t\n',
        ],
    )
    def test_as_people_save_it(self, text):
        Path("training.log").write_text(text, newline="")
        run, result = imported(".")
        assert (curve(run, "loss"), curve(run, "val_loss")) == ([(0, 1.5), (1, 1200.25)], [(1, 0.125)])
        assert (run.name, sorted(run.scalars), result.left_out) == ("training", ["loss", "val_loss"], {})

    @pytest.mark.parametrize(
        ("content", "message"),
        [
            (b"step;loss\n1;1,200\n", "line 2: the comma in 1,200"),
            (b"step,loss\n1,0,5\n", "line 2: there are 3 cells"),
            (b"step,loss,loss\n1,1,2\n", "two columns named 'loss'"),
            (b"step,pr\xe9cision\n1,1\n", "not UTF-8"),
        ],
    )
    def test_what_is_ambiguous_is_named(self, content, message):
        Path("log.csv").write_bytes(content)
        assert message in import_runs("log.csv")[0].error

    def test_ultralytics_keras_lists_and_a_data_set(self):
        Path("source/train").mkdir(parents=True)
        with open("source/train/results.csv", "w", newline="") as file:
            csv.writer(file).writerows([["epoch", "time", "metrics/mAP50(B)", "f1"], [1, 7.5, 0.25, '"[0.5, 1.0]"']])
        Path("source/train/args.yaml").write_text("imgsz: 640\n")
        Path("source/payments.csv").write_text("step,amount\n1,9.5\n")
        run, _ = imported()
        assert (run.name, run.params) == ("train", {"imgsz": 640})
        assert {key: curve(run, key)[0][1] for key in run.scalars} == {
            "time": 7.5,
            "metrics/mAP50(B)": 0.25,
            "f1/0": 0.5,
            "f1/1": 1,
        }

    @pytest.mark.parametrize("text", ["step,loss,acc\n11,2,1\n12,1", "loss,step\n2,11\n1.5,1"])
    def test_a_torn_last_row_is_left_out(self, text):
        Path("log.csv").write_text(text)
        run, result = imported("log.csv")
        assert (curve(run, "loss"), result.left_out) == ([(11, 2)], {"torn last rows": 1})

    def test_a_log_that_goes_back_or_is_written_anew_supersedes(self):
        Path("log.csv").write_text("epoch,loss\n0,9\n1,9\n2,9\n3,9\n1,1\n2,2\n")
        assert curve(imported("log.csv")[0], "loss") == [(0, 9), (1, 1), (2, 2)]
        Path("log.csv").write_text("epoch,loss\n0,9\n1,5\n")
        run, result = imported("log.csv")
        assert (curve(run, "loss"), list(result.left_out.values())) == ([(0, 9), (1, 5)], [6])
        Path("log.csv").write_text("epoch,other\n0,0\n")
        another, _ = imported("log.csv")
        assert (another.path != run.path, list(another.scalars), curve(another, "other")) == (
            True,
            ["other"],
            identity([0]),
        )

    def test_a_later_header_and_a_column_of_splits(self):
        Path("log.csv").write_text("epoch,phase,loss,acc\n0,train,9,1\n0,val,8,2\nacc,epoch,phase,loss\n3,1,val,7\n")
        run, _ = imported("log.csv")
        assert (curve(run, "train/loss"), curve(run, "val/loss")) == ([(0, 9)], [(0, 8), (1, 7)])
