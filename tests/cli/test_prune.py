import json
from pathlib import Path

import pytest
import torch

import trackhub
from trackhub.cli.main import main

NAMES = ["model_1.pt", "notes.txt", "model_2.pt", "fold_1.csv", "fold_2.csv", "notes.txt", "model_10.pt"]
TRACKER = {"tensorboard": {"log_dir": "board"}}


def record(backends=TRACKER, **options):
    with trackhub.HubLogger(backends, run_dir="run", provenance=False, **options) as logger:
        for step, name in enumerate(NAMES):
            logger.log_metrics({"loss": 1.0}, step)
            Path("file").write_text(f"step {step}")
            logger.log_artifact("file", name=name, step=step)


def steps_on_disk():
    return sorted(int(path.read_text().split()[1]) for path in Path("run/blobs").glob("*/file"))


def test_older_versions_and_checkpoints_go_and_the_run_says_so(capsys):
    record()
    assert main(["prune", "run", "--dry-run"]) == 0
    assert "run: would prune 3 artifact(s), 18 bytes" in capsys.readouterr().out
    assert steps_on_disk() == [*range(7)]
    assert (main(["prune", "run", "--keep", "2"]), steps_on_disk()) == (0, [1, 2, 3, 4, 5, 6])
    assert (main(["prune", "."]), steps_on_disk()) == (0, [3, 4, 5, 6])
    run = trackhub.read_run("run")
    assert (len(run.scalars["loss"]), Path(run.artifacts["model_10.pt"][0].path).read_text()) == (7, "step 6")
    capsys.readouterr()
    main(["show", "run", "--json"])
    shown = json.loads(capsys.readouterr().out)
    assert [(note["key"], note["step"]) for note in shown["pruned"]] == [(NAMES[step], step) for step in range(3)]
    main(["show", "run"])
    assert "model_2.pt of step 2 (6 bytes)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("backends", "delivery", "reason"),
    [([], "thread", "no tracker has a copy"), ("tensorboard", "thread", "no tracker has"), (TRACKER, "manual", "sync")],
)
def test_the_only_copy_stays(capsys, backends, delivery, reason):
    record(backends, delivery=delivery)
    assert (main(["prune", "run", "--keep", "0"]), steps_on_disk()) == (0, [*range(7)])
    assert reason in capsys.readouterr().out


def test_what_a_tracker_is_still_owed_stays_and_what_a_resume_superseded_goes(capsys):
    record()
    with trackhub.HubLogger(TRACKER, run_dir="run", delivery="manual", provenance=False) as logger:
        logger.rewind(4)
        for step in (7, 8):
            Path("file").write_text(f"step {step}")
            logger.log_artifact("file", name="log.txt", step=step)
    assert (main(["prune", "run"]), steps_on_disk()) == (0, [1, 2, 3, 4, 7, 8])
    assert "1 older one(s) stay, since tensorboard" in capsys.readouterr().out


def test_the_best_checkpoint_stays_by_its_score_or_else_by_its_name():
    scores = iter((0.7, 0.9, 0.8, 0.75))
    evaluator = trackhub.Engine(lambda engine, batch: engine.state.metrics.update(accuracy=next(scores)))
    with trackhub.HubLogger(TRACKER, run_dir="run", provenance=False) as logger:
        saver, model = trackhub.LoggerSaver(logger), torch.nn.Linear(1, 1)
        trackhub.gen_save_best_models_by_val_score(saver, evaluator, model, "accuracy", n_saved=4)
        for step, loss in enumerate((0.5, 0.1, 0.4, 0.3)):
            evaluator.run([0])
            Path("file").touch()
            logger.log_artifact("file", name=f"epoch={step}-loss={loss}.ckpt", step=step)
    assert main(["prune", "run", "--keep", "0"]) == 0
    kept = [name.rpartition("=")[2] for name in trackhub.read_run("run").artifacts]
    assert sorted(kept) == ["0.1.ckpt", "0.5.ckpt", "0.9000.pt"]


def test_a_version_that_the_tracker_has_overwritten_or_never_got_stays():
    with trackhub.HubLogger(TRACKER, run_dir="run", delivery="manual", provenance=False) as logger:
        for number, step in enumerate([1, 1, 2, 3]):
            mark = logger.state_dict()
            Path("file").write_text(f"step {number}")
            logger.log_artifact("file", step=step)
        logger.load_state_dict(mark)
    assert (main(["sync", "run"]), main(["prune", "run"]), steps_on_disk()) == (0, 0, [0, 2, 3])


def test_a_negative_number_is_refused(capsys):
    assert main(["prune", "run", "--keep", "-1"]) == 2
    assert "--keep" in capsys.readouterr().err
