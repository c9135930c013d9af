"""One script on the real `wandb`, offline, and on the drop-in, compared by what each stored."""

import inspect
import io
import json
import os
import pickle
import sys
import threading
from argparse import Namespace
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
import wandb as real_wandb

from tests.backends.readers import read_wandb, wandb_records
from tests.helpers import curve, everything_in, identity, points, run_script
from tests.stand_in import OnDevice, reads_on_this_thread
from trackhub import TrackhubWarning, read_run
from trackhub.capture.params import ParamCapture
from trackhub.compat import SummaryWriter, wandb
from trackhub.runs import axis_among

PIXELS = np.arange(4 * 6 * 3, dtype=np.uint8).reshape(4, 6, 3)


@pytest.fixture(autouse=True)
def journal_alone(monkeypatch):
    monkeypatch.setenv("TRACKHUB_BACKENDS", "")
    yield
    wandb.finish()


def own_warnings(recwarn):
    """The collector may come upon a file that another test has left open."""
    return [warning for warning in recwarn if warning.category is not ResourceWarning]


def script(wandb):
    """Returns what it saw on the way."""
    torch.manual_seed(0)
    seen = {"before": wandb.run}
    config = Namespace(lr=0.1, model={"depth": 2}, skipped=1)
    labels = {"project": "lm", "name": "first", "group": "g", "tags": ["a", "b"], "notes": "why", "entity": "lab"}
    others = {"job_type": "train", "resume": None, "monitor_gym": False, "save_code": False, "fork_from": None}
    run = wandb.init(id="r1", config=config, config_exclude_keys=["skipped"], **labels, **others)
    wandb.config.update({"seed": 1})
    wandb.config.update({"lr": 0.2}, allow_val_change=True)
    wandb.config.batch = 8
    wandb.config.setdefaults({"seed": 2, "decay": 0.5})
    wandb.define_metric("val/*", step_metric="tokens")
    wandb.define_metric("acc", summary="max")
    wandb.log({"loss": 4.0, "acc": 0.1})
    wandb.log({"open": 1}, commit=False)
    wandb.log({"loss": torch.tensor(3.0, requires_grad=True), "flag": True, "nested": {"a": {"b": np.float32(0.5)}}})
    wandb.log({"loss": 2.0, "acc": 0.9}, step=5)
    wandb.log({"val/loss": 2.5, "tokens": 100}, step=5)
    wandb.log({"joined": 1})
    wandb.log({"loss": -1.0}, step=3)
    seen["step"] = run.step
    wandb.log({"loss": 1.0, "acc": 0.5, "nothing": None}, step=8, commit=True)
    wandb.log({"loss": -2.0}, step=8)
    thread = threading.Thread(target=wandb.log, args=[{"loss": float("nan"), "sample": "hello"}])
    thread.start()
    thread.join()
    table = wandb.Table(columns=["word", "score"], data=[["a", 1]])
    table.add_data("b", 2)
    table.add_column("good", [True, False])
    video = io.BytesIO()
    PIL.Image.fromarray(PIXELS).save(video, "gif")
    video.seek(0)
    media = {
        "array": wandb.Image(PIXELS, caption="an array"),
        "floats": wandb.Image(PIXELS.astype(np.float32)),
        "tensor": wandb.Image(torch.from_numpy(PIXELS).permute(2, 0, 1)),
        "list": [wandb.Image(PIL.Image.fromarray(PIXELS), caption=str(number)) for number in range(2)],
        "spread": wandb.Histogram(np.arange(50.0), num_bins=5),
        "counted": wandb.Histogram(np_histogram=np.histogram([1, 2, 2], 2)),
        "table": table,
        "video": wandb.Video(video, format="gif"),
    }
    wandb.log(media)
    model = torch.nn.Linear(2, 1)
    wandb.watch(model, log="all", log_freq=2, idx=0)
    for _ in range(4):
        model(torch.ones(3, 2)).sum().backward()
        wandb.log({"watched": 1})
    Path("model.txt").write_text("weights")
    wandb.save("model.txt")
    artifact = wandb.Artifact("data", type="dataset")
    artifact.add_file("model.txt", name="sub/copy.txt")
    wandb.log_artifact(artifact)
    wandb.summary["best"] = 0.75
    run.tags += ("c",)
    seen |= {
        name: getattr(run, name) for name in ("id", "name", "project", "group", "tags", "notes", "resumed", "step")
    }
    seen |= {"config": dict(wandb.config), "depth": wandb.config.model["depth"], "is_current": wandb.run is run}
    seen |= {"summary": [run.summary[key] for key in ("best", "tokens")], "again": wandb.init() is run}
    wandb.finish(exit_code=1)
    return seen | {"after": wandb.run}


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("scripts"))
        patch.setenv("TRACKHUB_BACKENDS", "")
        theirs_seen = script(real_wandb)
        real_wandb.teardown()
        ours_seen = script(wandb)
    (file,) = folder.glob("wandb/offline-run-*/run-r1.wandb")
    records = wandb_records(file)
    rows = [record["history"]["item"] for record in records if record["type"] == "history"]
    seen = theirs_seen, ours_seen
    return Namespace(
        seen=seen, rows=rows, files=file.parent / "files", records=records, run=read_run(folder / "runs/lm/r1")
    )


def test_init_takes_every_keyword():
    assert list(inspect.signature(wandb.init).parameters) == list(inspect.signature(real_wandb.init).parameters)


def test_a_run_comes_from_init_alone():
    with pytest.raises(TypeError, match=r"call wandb\.init"):
        wandb.Run()
    with wandb.init(mode="disabled") as run:
        assert type(run) is wandb.Run


def test_the_script_sees_the_same(both):
    assert both.seen[1] == both.seen[0]


def test_the_same_numbers_at_the_same_steps(both):
    theirs = {}
    for row in both.rows:
        for key, value in row.items():
            is_media = any(f"{key.partition('.')[0]}._type" == other for other in row) or key.startswith(
                ("grad", "para")
            )
            if not key.startswith("_") and not is_media and value not in (None, "hello"):
                theirs.setdefault(key, []).append((row["_step"], float(value)))
    ours = {key: curve(both.run, key) for key in both.run.scalars if not key.startswith("system/")}
    late_rows = [(3, -1.0), (8, -2.0)]  # W&B drops these.
    theirs["loss"] = sorted(theirs["loss"] + late_rows, key=lambda point: point[0])
    np.testing.assert_equal(ours, theirs)
    assert [step for step, _ in ours["loss"]] == [0, 1, 3, 5, 8, 8, 9]


def test_the_same_media(both):
    run, (row,) = both.run, [row for row in both.rows if "array._type" in row]
    for key in ("array", "floats", "tensor"):
        (image,) = run.images[key]
        assert (image.step, image.caption) == (row["_step"], row.get(f"{key}.caption"))
        np.testing.assert_equal(
            *(np.asarray(PIL.Image.open(path)) for path in (image.path, both.files / row[f"{key}.path"]))
        )
    assert run.images["list"][0].caption.split(" | ") == row["list.captions"]
    for key in ("spread", "counted"):
        assert (run.histograms[key][0].counts, run.histograms[key][0].edges) == (
            row[f"{key}.values"],
            row[f"{key}.bins"],
        )
    stored = json.loads((both.files / row["table.path"]).read_text())
    assert (run.tables["table"][0].columns, run.tables["table"][0].rows) == (stored["columns"], stored["data"])
    assert Path(run.videos["video"][0].path).read_bytes() == (both.files / row["video.path"]).read_bytes()
    assert [(text.step, text.text) for text in run.texts["sample"]] == [(9, "hello")]


def test_watch_logs_the_same_keys_at_the_same_steps(both):
    theirs = [(key[:-6], row["_step"]) for row in both.rows for key in row if "/" in key and key.endswith("._type")]
    ours = [(key, item.step) for key, items in both.run.histograms.items() for item in items if "/" in key]
    assert sorted(ours) == sorted(theirs)
    assert len(ours) == 8


def test_the_same_labels_config_files_and_status(both):
    def bodies(kind):
        return [record[kind] for record in both.records if record["type"] == kind]

    run, labels = both.run, bodies("run")[-1]
    config = bodies("run")[0]["config"]["update"]
    for change in bodies("config"):
        config |= change.get("update", {})
    assert run.params == ParamCapture().flatten(
        {key: value for key, value in config.items() if not key.startswith("_wandb")}
    )
    assert run.params == {"lr": 0.2, "model.depth": 2, "seed": 1, "batch": 8, "decay": 0.5}
    assert [run.name, run.group, run.notes] == [labels[key] for key in ("display_name", "run_group", "notes")]
    assert set(run.tags) == {*labels["tags"], f"job_type={labels['job_type']}"}
    assert (run.status, bodies("exit")[0]["exit_code"]) == ("failed", 1)
    assert (run.summary, axis_among(run.axes, "val/loss")) == ({"best": 0.75, "acc.max": 0.9}, "tokens")
    assert Path(run.artifacts["model.txt"][0].path).read_bytes() == (both.files / "model.txt").read_bytes()
    ((entry,),) = [body["manifest"]["contents"] for body in bodies("artifact") if body["name"] == "data"]
    assert Path(run.artifacts["data"][0].path, entry["path"]).read_bytes() == Path(entry["local_path"]).read_bytes()


def test_with_no_backend_configured_it_delivers_to_wandb(monkeypatch):
    monkeypatch.delenv("TRACKHUB_BACKENDS")
    with wandb.init(
        id="r2", name="second", config={"model": {"depth": 2}}, settings=wandb.Settings(silent=True)
    ) as run:
        assert real_wandb.run.id == "r2" == run.settings.run_id
        run.log({"loss": 1.0, "page": wandb.Html("<pre>mine</pre>", inject=False)}, step=4)
        table = wandb.Table(["x", "y"], [[1, 2]])
        run.log(
            {"plot": wandb.plot.line(table, "x", "y"), "table": table, "images": [wandb.Image(PIXELS, caption="c")]}
        )
        assert isinstance(wandb.Image(PIXELS), real_wandb.Image)
        Path("model.txt").write_text("weights")
        assert run.log_artifact("model.txt", name="model", type="model").type == "model"
        artifact = wandb.Artifact("data", "dataset", "what it is", {"rows": 3, "password": "hunter2"})
        artifact.add_file("model.txt")
        with pytest.warns(TrackhubWarning, match="password"):
            sent = run.log_artifact(artifact)
        assert (sent.description, sent.metadata) == ("what it is", {"rows": 3, "password": "***"})
        assert list(sent.manifest.entries) == ["model.txt"]
    assert (wandb.CommError, wandb.errors.UsageError) == (real_wandb.CommError, real_wandb.UsageError)
    assert wandb.sdk is real_wandb.sdk
    with pytest.raises(real_wandb.Error, match="needs a run"):
        wandb.log({})
    stored = read_wandb("runs/uncategorized/r2", "r2")
    assert (points(stored, "loss"), stored.labels["name"], stored.status) == ([(4, 1.0)], "second", "finished")
    assert list(Path().glob("runs/**/media/html/page*"))
    found = read_run("runs/uncategorized/r2")
    assert (found.tables["table"][0].rows, found.images["images"][0].caption) == ([[1, 2]], "c")


def test_it_works_without_the_package_and_replaces_no_module():
    result = run_script(
        """
        import sys
        sys.modules["wandb"] = None
        from trackhub.compat import wandb
        assert wandb.login() and wandb.init(id="r3").url.startswith("file:")
        wandb.log({"loss": 1, "chart": wandb.plot.confusion_matrix(y_true=[0], preds=[0])})
        assert sys.modules["wandb"] is None and "torch" not in sys.modules
        wandb.Api()
        """,
        env={name: value for name, value in os.environ.items() if name != "TRACKHUB_BACKENDS"},
    )
    run = read_run("runs/uncategorized/r3")
    assert "wandb.Api is not supported" in result.stderr and "'chart' is left out: wandb.plot" in result.stderr
    assert (curve(run, "loss"), run.status, run.error.type) == ([(0, 1)], "failed", "AttributeError")


def test_resuming_by_id():
    with pytest.raises(wandb.errors.UsageError, match="no run r4"):
        wandb.init(id="r4", resume="must")
    with wandb.init(id="r4", name="mine", resume="allow", config={"a": {"b": 1}}) as run:
        for step in range(4):
            run.log({"loss": step})
        run.summary["verdict"] = "good"
    with pytest.raises(wandb.Error, match="exists already"):
        wandb.init(id="r4", resume="never")
    with wandb.init(id="r4", resume="must") as run:
        assert (run.resumed, run.step, run.name, run.config.a) == (True, 4, "mine", {"b": 1})
        assert dict(run.summary) == {"loss": 3, "verdict": "good", "_step": 3}
        run.log({"loss": 4})
    assert curve("runs/uncategorized/r4", "loss") == identity(range(5))
    with wandb.init(resume_from="r4?_step=1") as run:
        run.log({"loss": 2})
    assert curve("runs/uncategorized/r4", "loss") == identity(range(3))


def test_the_summary_is_never_stale():
    with wandb.init(id="r5", config={"opt": {"name": "sgd", "momentum": 0.9}}, tags=["a"]) as run:
        run.define_metric("val", summary="max")
        run.summary["acc"] = 0
        run.log({"acc": 0.7, "val": 0.9})
        run.config.opt = {"name": "adam"}
    wandb.config = {"opt": "assigned"}
    with wandb.init(id="r5", resume="must") as run:
        assert (run.summary["acc"], run.tags, wandb.config.opt) == (0.7, ("a",), {"name": "adam", "momentum": None})
        run.log({"acc": 0.8, "val": 0.99})
        assert pickle.loads(pickle.dumps(run)).id == "r5"
    assert read_run("runs/uncategorized/r5").summary == {"acc": 0.8, "val.max": 0.99}


def test_any_rank_that_starts_a_run_records_it(monkeypatch):
    monkeypatch.setattr("trackhub.journal.writer.LOCK_WAIT", 0)
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("RANK", "4")
    with wandb.init(id="r6") as first:
        first.log({"loss": 1})
        with pytest.warns(TrackhubWarning, match="another rank"), wandb.init(id="r6", reinit="create_new") as second:
            second.log({"loss": 2})
    assert [curve(f"runs/uncategorized/{name}", "loss") for name in ("r6", "r6-rank4")] == [[(0, 1)], [(0, 2)]]


def test_auto_resumes_only_a_run_that_died():
    ids = []
    for exit_code in (1, 0, 0):
        ids.append(wandb.init(resume="auto").id)
        wandb.finish(exit_code)
    assert ids[0] == ids[1] != ids[2]


def test_disabled_writes_and_says_nothing(monkeypatch, capsys, recwarn):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    run = wandb.init(config={"lr": 1})
    wandb.log({"loss": 1.0, "image": wandb.Image(PIXELS)})
    wandb.watch(torch.nn.Linear(1, 1))
    wandb.save("*.pt")
    run.name = "renamed"
    assert (run.disabled, wandb.config.lr, wandb.summary["loss"], os.path.isdir(run.dir)) == (True, 1, 1.0, True)
    wandb.finish()
    assert (list(Path().iterdir()), capsys.readouterr().err, own_warnings(recwarn)) == ([], "", [])


def test_sync_tensorboard_takes_our_writers_calls():
    run = wandb.init(sync_tensorboard=True)
    for folder in ("logs/train", "logs/val"):
        with SummaryWriter(folder) as writer:
            writer.add_scalar("loss", len(folder), 7)
    wandb.log({"after": 1})
    wandb.finish()
    found = read_run(run.logger.run_dir)
    assert [curve(found, key) for key in ("loss", "val/loss", "after")] == [[(7, 10)], [(7, 8)], [(0, 1)]]
    assert b"loss" in everything_in("logs/val") and not Path("logs/val/trackhub").exists()
    with pytest.warns(TrackhubWarning, match="saw no writer"):
        wandb.init(sync_tensorboard=True).finish()


def test_files_are_logged_again_at_the_end_if_they_change():
    with wandb.init() as run:
        Path("a.pt").write_text("1")
        Path("same.pt").write_text("1")
        assert len(run.save("*.pt")) == 2
        run.save("later.txt", policy="end")
        Path("a.pt").write_text("22")
        Path("later.txt").write_text("3")
        Path(run.dir, "own.txt").write_text("4")
    artifacts = read_run(run.logger.run_dir).artifacts
    assert {key: [Path(item.path).read_text() for item in items] for key, items in artifacts.items()} == {
        "a.pt": ["1", "22"],
        "same.pt": ["1"],
        "later.txt": ["3"],
        "own.txt": ["4"],
    }


def test_audio_frames_and_images_in_a_table():
    with wandb.init() as run:
        table = wandb.Table(["image", "label"], [[wandb.Image(torch.full((1, 2, 2), 0.5)), 7]])
        sound, frames = wandb.Audio(np.zeros(80), 8000, "quiet"), wandb.Video(np.zeros((2, 3, 4, 4), np.uint8))
        run.log({"table": table, "sound": sound, "frames": frames, "long": torch.arange(40)})
    found = read_run(run.logger.run_dir)
    assert found.tables["table"][0].rows == [["table/image [0]", 7]]
    assert PIL.Image.open(found.images["table/image"][0].path).getpixel((0, 0)) == 128
    assert (found.audio["sound"][0].sample_rate, found.texts["sound/caption"][0].text) == (8000, "quiet")
    assert (found.videos["frames"][0].fps, sum(found.histograms["long"][0].counts)) == (4, 40)


def test_a_value_on_a_device_is_not_waited_for():
    with wandb.init() as run:
        before = reads_on_this_thread()
        run.log({"loss": OnDevice(torch.tensor(1.5))})
        assert reads_on_this_thread() == before
    assert curve(run.logger.run_dir, "loss") == [(0, 1.5)]


@pytest.mark.filterwarnings("error::trackhub.TrackhubWarning")
def test_without_wandb_a_chart_keeps_its_table_and_a_page_its_markup():
    with wandb.init() as run:
        line = wandb.plot.line(wandb.Table(["x", "y"], [[1, 2]]), "x", "y")
        matrix = wandb.plot.confusion_matrix(y_true=[0, 0], preds=[0, 0], class_names=["cat"])
        run.log({"line": line, "matrix": matrix, "page": wandb.Html("<b>bold</b>", inject=False)})
    found = read_run(run.logger.run_dir)
    rows = {key: tables[0].rows for key, tables in found.tables.items()}
    assert rows == {"line_table": [[1, 2]], "matrix_table": [["cat", "cat", 2]]}
    assert found.texts["page"][0].text == "<b>bold</b>"


def test_what_is_unsupported_says_so_by_name():
    with pytest.raises(wandb.Error, match=r"wandb\.log needs a run"):
        wandb.log({})
    with wandb.init() as run:
        with pytest.raises(AttributeError, match="use_artifact is not supported"):
            run.use_artifact("data:latest")
        with pytest.warns(TrackhubWarning, match="'graph' is left out: a wandb.Graph"):
            run.log({"graph": real_wandb.Graph(), "loss": 1})
        with pytest.warns(TrackhubWarning, match="log_code"):
            run.log_code()
    assert curve(run.logger.run_dir, "loss") == [(0, 1)]
    assert sys.modules["wandb"] is real_wandb


def test_the_environment_a_config_file_and_copies(monkeypatch, recwarn):
    for name, value in {"PROJECT": "../p", "NAME": "n", "TAGS": "a, b", "RUN_GROUP": "g", "DIR": "scratch"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    Path("config-defaults.yaml").write_text("epochs:\n  desc: how many\n  value: 3\nlr: 0.5\n")
    model = torch.nn.Linear(1, 1)
    with wandb.init(config={"lr": 0.1}) as run:
        run.watch(model, log="all")
        assert pickle.loads(pickle.dumps(run.config)).epochs == 3
        assert pickle.loads(pickle.dumps(model))(torch.ones(1)).shape == (1,)
    (found,) = [read_run(path.parent) for path in Path("scratch/runs").glob("*/*/run.json")]
    assert (found.project, found.name, found.tags, found.group) == ("../p", "n", ["a", "b"], "g")
    assert (found.params, own_warnings(recwarn)) == ({"epochs": 3, "lr": 0.1}, [])


def test_an_id_that_is_used_again_without_resume_is_a_new_run():
    for lr in (1, 2):
        with wandb.init(id="again", config={"lr": lr}) as run:
            run.log({"loss": lr})
            run.log({"loss": lr / 2})
    for name, lr in (("again~1", 1), ("again", 2)):
        run = read_run(f"runs/uncategorized/{name}")
        assert (run.params, curve(run, "loss")) == ({"lr": lr}, [(0, lr), (1, lr / 2)])


@pytest.mark.parametrize("resume", [None, "allow"])
def test_a_script_that_died_goes_on_to_one_clean_curve(resume):
    for steps, sign in ((range(1, 8), 1), (range(5, 10), -1)):
        run = wandb.init(id="job", resume=resume)
        for step in steps:
            run.log({"loss": sign * step}, step=step)
        run.finish(exit_code=int(sign == 1))
    assert curve("runs/uncategorized/job", "loss") == identity(range(1, 5)) + [(step, -step) for step in range(5, 10)]
