import random
import signal
import struct
import tracemalloc
import zlib
from pathlib import Path

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import SummaryWriter, summary
from wandb.proto.wandb_internal_pb2 import Record

import trackhub
import trackhub.testing
from tests.backends.readers import read_mlflow
from tests.helpers import curve, identity, points, start_script
from tests.sources.test_formats import PIXELS
from trackhub.cli.main import main
from trackhub.support.framing.tensorboard import framed
from trackhub.support.framing.wandb import FILE_HEADER
from trackhub.support.waiting import wait_until

MEMORY_CAP = 30_000_000


def write_log(path, text="step,val_loss,acc\n1,1,1\n"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def test_the_command_reports_each_run_and_goes_on_after_a_bad_one(capsys):
    write_log("logs/a\x1b[2J/metrics.csv", "step,loss,note\n1,1,x\n")
    write_log("logs/b/trainer_state.json", "{")
    assert main(["import", "logs", "--dry-run"]) == 1
    assert not Path("runs").exists()
    capsys.readouterr()
    assert main(["import", "logs", "--into", "here"]) == 1
    first, second = capsys.readouterr().out.splitlines()
    assert (
        first.startswith(r"a\x1b[2J (csv) -> here/a-2J-") and "points 1; left out: cells that are not numbers" in first
    )
    assert "b (transformers): no points; stopped:" in second and "not valid JSON" in second
    assert main(["import", "logs", "--into", "here", "--from", "csv"]) == 0
    assert capsys.readouterr() == ("", "trackhub: found 1 run: 1 with nothing new\n")


def test_runs_of_one_name_in_several_locations_are_told_apart():
    for folder in ("jan/baseline", "jan/other", "feb/baseline", "mar/baseline"):
        write_log(f"logs/{folder}/metrics.csv")
    results = trackhub.import_runs("logs/jan", "logs/feb", "logs/mar/baseline")
    names = [trackhub.read_run(result.path).name for result in results]
    assert names == ["jan/baseline", "other", "feb/baseline", "mar/baseline"]


def test_the_project_of_the_settings_labels_new_runs_alone(monkeypatch):
    for name in ("first", "second"):
        monkeypatch.setenv("TRACKHUB_PROJECT", name)
        write_log(f"logs/{name}/metrics.csv")
        write_log("logs/first/metrics.csv", "step,val_loss,acc\n1,1,1\n" + "2,2,2\n" * (name == "second"))
        results = trackhub.import_runs("logs")
    assert [trackhub.read_run(result.path).project for result in results] == ["first", "second"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing"], "no file or folder missing"),
        (["empty"], "no run at or below"),
        (["logs", "--from", "tensorbord"], "tensorboard"),
        (["logs", "--to", "mlfow"], "mlflow"),
        (["logs", "--rename", "a"], "OLD=NEW"),
        (["logs", "--rename", "a*=b"], "end in *"),
        (["logs", "--follow", "--dry-run"], "cannot follow"),
    ],
)
def test_a_mistake_is_named_and_imports_nothing(words, message, capsys):
    write_log("logs/metrics.csv")
    Path("empty").mkdir()
    assert main(["import", *words]) == 2
    assert message in capsys.readouterr().err and not Path("runs").exists()


def test_renames_are_remembered_and_never_merge_keys():
    write_log("logs/metrics.csv")
    assert "would both be named 'acc'" in trackhub.import_runs("logs", into="x", rename={"val_loss": "acc"})[0].error
    trackhub.import_runs("logs", rename={"val_*": "validation/*", "acc": "accuracy"})
    write_log("logs/metrics.csv", "step,val_loss,acc\n1,1,1\n2,2,2\n")
    assert "other renames" in trackhub.import_runs("logs", rename={"acc": "other"})[0].error
    (result,) = trackhub.import_runs("logs")
    assert curve(result.path, "validation/loss") == curve(result.path, "accuracy") == identity([1, 2])


def test_a_label_set_by_hand_stays_and_imported_runs_are_not_sources():
    write_log("runs/old/metrics.csv")
    (result,) = trackhub.import_runs("runs", to="tensorboard")
    assert result.is_delivered and main(["label", str(result.path), "--name", "mine"]) == 0
    write_log("runs/old/metrics.csv", "step,val_loss,acc\n1,1,1\n2,2,2\n")
    (again,) = trackhub.import_runs("runs")
    assert (again.path, trackhub.read_run(again.path).name) == (result.path, "mine")


def test_a_plugin_cannot_bring_in_a_file_from_elsewhere():
    class Prying(trackhub.Source):
        def find(self, location):
            yield trackhub.SourceRun("id", "name", Path(location))

        def read(self, run):
            yield trackhub.Scalars(0, 1, {"loss": 1.0, "": 2.0})
            yield trackhub.Artifact(0, "outside", None, "private.txt")
            yield trackhub.Artifact(0, "link", None, "source/link")
            raise KeyError("a bug")

    Path("private.txt").write_text("private")
    Path("source").mkdir()
    Path("source/link").symlink_to("../private.txt")
    (result,) = trackhub.import_runs("source", source=Prying())
    run = trackhub.read_run(result.path)
    assert (curve(run, "loss"), run.artifacts, result.left_out.total()) == ([(1, 1)], {}, 3)
    assert result.error == "KeyError('a bug')"


def test_following_takes_an_unchanged_script_to_mlflow_live(mlflow_server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server.url)
    Path("logs").mkdir()
    source = "from trackhub.cli.main import main; raise SystemExit(main('import logs --follow --to mlflow'.split()))"

    def in_mlflow():
        try:
            return read_mlflow(mlflow_server.url, trackhub.read_run(next(Path("runs").iterdir())))
        except (ValueError, OSError, StopIteration):
            return trackhub.testing.Stored()

    with start_script(source) as process, SummaryWriter("logs/live") as writer:
        try:
            for step in (1, 2):
                writer.add_scalar("loss", step, step)
                writer.flush()
                assert wait_until(lambda step=step: len(points(in_mlflow(), "loss")) == step, 120, lambda: 0)
            assert in_mlflow().status == "running"
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait() == 0
    assert (points(in_mlflow(), "loss"), in_mlflow().status) == (identity([1, 2]), "finished")


def event_payloads():
    summaries = [summary.scalar("loss", 1.0), summary.scalar("new", 1.0, new_style=True), summary.text("text", "hi")]
    summaries += [summary.image("image", PIXELS, dataformats="HWC"), summary.histogram("spread", PIXELS, 4)]
    summaries += summary.hparams({"lr": 0.1}, {})
    return [
        Event(wall_time=1e9, step=step, summary=item).SerializeToString() for step, item in enumerate(summaries * 2)
    ]


def wandb_payloads():
    histogram = '{"_type": "histogram", "bins": [0, 1], "values": [2]}'
    items = {"loss": "1.5", "_step": "1", "_timestamp": "1e9", "a": '{"b": [1]}', "spread": histogram}
    row = [{"key": key, "value_json": value} for key, value in items.items()]
    records = [Record(run={"display_name": "a", "start_time": {"seconds": 10**9}, "config": {"update": row}})]
    records += [Record(history={"item": row}), Record(summary={"update": row}), Record(exit={"runtime": 5})]
    return [record.SerializeToString() for record in records]


def wandb_framed(payloads):
    chunks = [struct.pack("<IHB", zlib.crc32(b"\x01" + data), len(data), 1) + data for data in payloads]
    return FILE_HEADER + b"".join(chunks)


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(data) or 1)
        data[start : start + chance.randint(0, 3)] = chance.choice([b"", b"\xff" * 8, chance.randbytes(1), b"9e999"])
    return bytes(data)


@pytest.mark.parametrize(
    ("name", "payloads", "frame"),
    [("events.out.tfevents.1", event_payloads, framed), ("run-a.wandb", wandb_payloads, wandb_framed)],
    ids=["tensorboard", "wandb"],
)
@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning", "ignore::RuntimeWarning")
def test_fuzzed_files_give_a_whole_run_within_a_cap(name, payloads, frame, rounds=80):
    """Half are damaged as on a disk; the others inside their records, under right checksums."""
    chance, whole = random.Random(0), payloads()
    for number in range(rounds):
        inside = [mutated(data, chance) if chance.random() < 0.5 else data for data in whole]
        damaged = mutated(frame(whole), chance) if number % 2 else frame(inside)
        Path("source", str(number)).mkdir(parents=True)
        Path("source", str(number), name.replace("-a", f"-{number}")).write_bytes(damaged)
    trackhub.import_runs("source/0", dry_run=True)  # Imports are not to count.
    tracemalloc.start()
    try:
        results = trackhub.import_runs("source")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (len(results), peak < MEMORY_CAP) == (rounds, True)
    assert [result.error for result in results if result.error and "not a W&B run file" not in result.error] == []
    runs = [trackhub.read_run(result.path) for result in results if result.path]
    assert len(runs) > rounds / 3 and not any(run.damaged_lines for run in runs)
