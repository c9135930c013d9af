import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import trackhub
from tests import stand_in
from tests.experiment.project import OPTIONS, assert_same_run, checkpoint
from tests.helpers import curve, everything_in
from tests.quiet import ROOT
from trackhub import Events, Options, read_run, run_experiment
from trackhub.cli.main import main


def run(options, flags="", **keywords):
    return run_experiment(options, flags.split(), **keywords)


def values(folder, key):
    return read_run(folder).scalars[key].values.tolist()


def fail_at(iteration):
    return lambda trainer: trainer.add_event_handler(Events.ITERATION_STARTED(once=iteration), lambda: 1 / 0)


@pytest.mark.parametrize(
    ("typed", "tags"), [("paper", ["paper"]), ("paper,2026", ["paper", "2026"]), ("[a,1]", ["a", "1"])]
)
def test_the_options_label_the_run(options, typed, tags):
    run(
        options,
        f"--engine.nb_epochs 1 --tracking.project lm --tracking.group 7 --tracking.notes new --tracking.tags {typed}",
    )
    record = read_run("run")
    assert (record.project, record.group, record.notes, record.tags) == ("lm", "7", "new", tags)


def test_what_a_run_records(options, capsys):
    outcome = run(options, "--optimizer.lr 1e-2 --engine.print_freq 5 --tracking.backends tensorboard")
    record = read_run("run")
    assert (record.status, record.params["optimizer.lr"], record.params["misc.seed"]) == ("finished", 0.01, 0)
    for name in ("loss", "accuracy_top2", "time/load", "time/process"):
        for batches, means, sizes in (
            ("training", "training/epoch", [8] * 6 + [2]),
            ("validation/batch", "validation", [8, 8, 5]),
        ):
            assert record.scalars[f"{batches}/{name}"].steps.tolist() == list(range(1, 3 * len(sizes) + 1))
            expected = np.average(record.scalars[f"{batches}/{name}"].values.reshape(3, -1), 1, sizes)
            assert curve(record, f"{means}/{name}") == list(zip([7, 14, 21], map(pytest.approx, expected), strict=True))
    assert values("run", "lr/group_0") == [0.01] * 7 + [0.005] * 7 + [0.0025] * 7
    assert outcome.metrics["loss"] == values("run", "validation/loss")[-1]
    for name, best in (("loss", np.argmin), ("accuracy_top1", np.argmax)):
        epoch = best(values("run", f"validation/{name}")) + 1
        assert checkpoint("run", f"best_{name}")["trainer"]["iteration"] == 7 * epoch
    assert checkpoint("run")["trainer"]["iteration"] == 21
    assert not record.texts and "train batch 5/7  loss" in record.console
    assert list(Path("run").rglob("events.out.*"))
    printed = capsys.readouterr().out
    assert (printed.count("train batch 5/7  loss"), printed.count("/3  eval ")) == (3, 3)
    assert str(options.parent) not in sys.path


def test_saved_options_rerun_without_their_secrets(options, monkeypatch):
    monkeypatch.setenv("PLAIN", "made-up-from-env")
    options.write_text(OPTIONS + "db:\n  token: ${oc.env:PLAIN}\n  note: a ${db.token}\n  password: made-up-typed")
    run(options)
    assert b"made-up" not in everything_in("run")
    options.unlink()
    with pytest.raises(ValueError, match=r"run/options.yaml:\d+: db.password: its secret was not saved"):
        run("run/options.yaml", "--exp.dir again")
    run("run/options.yaml", "--exp.dir again --db.password made-up-typed")
    assert_same_run("run", "again")


@pytest.mark.parametrize("flags", ["", "--engine.accumulation_steps 2 --engine.precision bf16 --dataset.nb_threads 1"])
def test_auto_starts_continues_and_then_does_nothing(options, flags):
    flags += " --exp.resume auto --engine.save_every_iters 5 --optimizer.grad_clip 0.5"
    run(options, flags + " --exp.dir unbroken")
    with pytest.raises(ZeroDivisionError):
        run(options, flags, setup=fail_at(13))
    assert (read_run("run").status, checkpoint("run")["trainer"]["iteration"]) == ("failed", 10)
    run(options, flags)
    assert_same_run("run", "unbroken")
    run(options, flags, setup=lambda trainer: trainer.add_event_handler(Events.ITERATION_STARTED, pytest.fail, "ran"))
    assert_same_run("run", "unbroken")
    assert read_run("run").status == "finished"


def test_going_on_with_other_options(options):
    run(options, "--engine.nb_epochs 2")
    before = everything_in("run")
    for flags, message in {
        "": "holds a run already",
        "--exp.resume auto --optimizer.lr 0.5": "has 0.05, not 0.5",
        "--exp.resume best_los": "did you mean 'best_loss'",
        "--exp.resume last --dataset.batch_size 4": "had 7 batches and now has 13",
        "--exp.resume last --model.network.hidden 4": "does not fit",
        "--exp.resume last --optimizer.name sgd": "cannot change",
        "--exp.resume last --engine.nb_epochs 1": "reached epoch 2",
        "--exp.resume auto --exp.dir project": "holds other files",
    }.items():
        with pytest.raises(ValueError, match=message):
            run(options, flags)
    assert everything_in("run") == before
    run(options, "--exp.resume last --optimizer.lr 0.5")
    assert values("run", "lr/group_0")[::7] == [0.05, 0.025, 0.125]
    assert [Options.load(f"run/options{part}.yaml").optimizer.lr for part in (".1", "")] == [0.05, 0.5]


def test_numbers_in_quotes_or_from_the_environment(options, monkeypatch):
    monkeypatch.setenv("RATE", "5e-2")
    run(options)
    options.write_text(OPTIONS.replace("0.05", "${oc.env:RATE}").replace(": 8", ': "8"').replace("false", '"False"'))
    run(options, "--exp.dir quoted")
    assert_same_run("run", "quoted")
    assert not Path("quoted/view.html").exists()


def test_resuming_from_the_best_is_exact(options):
    worst = "--engine.saving_criteria loss:min accuracy_top1:min"
    run(options, f"{worst} --exp.dir unbroken")
    run(options, worst)
    assert checkpoint("run", "best_accuracy_top1")["trainer"]["iteration"] < 21
    run(options, f"{worst} --exp.resume best_accuracy_top1")
    assert_same_run("run", "unbroken")


def test_evaluation_only_leaves_the_training_alone(options):
    run(options)
    before = everything_in("run/journal"), everything_in("run/checkpoints"), Path("run/options.yaml").read_text()
    outcome = run("run/options.yaml", "--dataset.train_split --exp.resume best_loss")
    assert outcome.run_dir == Path("run/evaluations/val-best_loss-1").resolve()
    assert values(outcome.run_dir, "evaluation/loss") == [min(values("run", "validation/loss"))]
    assert before == (
        everything_in("run/journal"),
        everything_in("run/checkpoints"),
        Path("run/options.yaml").read_text(),
    )
    assert "loss" in run(options, "--dataset.train_split null --exp.dir untrained").metrics


def test_early_stopping_holds_after_a_resume(options):
    flags = "--engine.early_stopping.criterion loss:min --engine.early_stopping.patience 2 --engine.nb_epochs 9"
    for _ in range(2):
        run(options, f"{flags} --engine.early_stopping.threshold 100 --exp.resume auto")
        assert (len(values("run", "validation/loss")), read_run("run").status) == (3, "finished")
    flags += " --engine.early_stopping.threshold 100"
    run(options, f"{flags} --exp.resume last")
    assert len(values("run", "validation/loss")) == 3
    run(options, f"{flags} --exp.resume auto --engine.early_stopping.patience 4")
    assert len(values("run", "validation/loss")) == 5


def test_schedulers_by_step_and_by_score(options):
    run(options, "--optimizer.lr_scheduler.interval step --engine.accumulation_steps 2 --engine.debug")
    assert values("run", "lr/group_0") == [0.05 / 2 ** (step // 2) for step in range(12)]
    plateau = {"name": "reduce_lr_on_plateau", "criterion": "loss:max", "patience": 0, "factor": 0.5}
    run_experiment(options, {"exp.dir": "plateau", "optimizer.lr_scheduler": plateau})
    assert values("plateau", "lr/group_0")[::7] == [0.05, 0.05, 0.025]


def test_the_users_handlers_metrics_and_state(options):
    def setup(trainer, evaluator, logger, to_save):
        trackhub.Average(lambda output: output["loss"]).attach(evaluator, "val/mine")
        logger.attach_output_handler(trainer, Events.EPOCH_COMPLETED, "own", state_attributes=["iteration"])
        to_save["extra"] = torch.nn.Linear(1, 1)

    run(options, "--engine.saving_criteria val/mine:min", setup=setup)
    assert len(values("run", "validation/val/mine")) == 3
    assert curve("run", "own/iteration") == [(1, 7), (2, 14), (3, 21)]
    assert "weight" in checkpoint("run", "best_val_mine")["extra"]


def test_a_loss_that_is_not_finite_fails_the_run(options):
    with pytest.raises(FloatingPointError):
        run(options, "--optimizer.lr 1e38 --optimizer.name sgd")
    assert read_run("run").status == "failed"
    assert not list(Path("run/checkpoints").iterdir())


def test_a_step_never_waits_for_the_device(options):
    reads = []

    def setup(trainer, model, optimizer):
        optimizer.param_groups[0]["params"] = list(stand_in.move_model(model).parameters())
        trainer.add_event_handler(Events.GET_BATCH_STARTED, lambda: reads.append(stand_in.reads_on_this_thread()))
        trainer.add_event_handler(Events.ITERATION_STARTED(once=7), lambda: 1 / 0)

    options.write_text(OPTIONS.replace("toy:network", "linear").replace("    hidden: 8\n", ""))
    (options.parent / "linear.py").write_text("import torch\ndef factory():\n    return torch.nn.Linear(4, 3)")
    with stand_in.MetaIsTheDevice(), pytest.raises(ZeroDivisionError):
        run(options, "--optimizer.name sgd --engine.print_freq 1", setup=setup)
    assert (len(reads), len(set(reads))) == (7, 1)
    assert len(values("run", "training/loss")) == 6


def test_bootstraps_layout_and_factories(options):
    (package := options.parent / "theirs").mkdir()
    (package / "data.py").write_text(
        "import toy\n"
        "def factory(options, engine=None):\n"
        "    def items(split):\n"
        "        return [{'data': x, 'class_id': y[None]} for x, y in toy.Points(split)]\n"
        "    assert options['dataset']['dir'] == 'data'\n"
        "    return {'train': items(options['dataset.train_split']), 'eval': items('val')}\n"
    )
    options.write_text("""
        exp: {dir: run, resume: }
        dataset: {import: theirs.data, name: points, dir: data, train_split: train, eval_split: val, nb_threads: 0}
        model:
          name: simple
          network: {import: "toy:network", name: net, hidden: 4}
          criterion: {name: nll, weight: [1, 2, 1]}
          metric: {name: accuracy, topk: [1, 5]}
        optimizer: {name: sgd, lr: 0.01, momentum: 0.5, grad_clip: 0}
        engine:
          name: logger
          debug: False
          print_freq: 10
          nb_epochs: 1
          saving_criteria:
          - loss: min
        misc: {logs_name: , cuda: False, seed: 1337}
        views:
          name: plotly
          items:
          - logs:train_epoch.loss+logs:eval_epoch.loss
          - logs:train_batch.timer.load
          - logs:eval_epoch.los
    """)
    with pytest.warns(trackhub.TrackhubWarning, match="did you mean 'validation/loss'"):
        run(options)
    assert values("run", "validation/accuracy_top5") == [1.0]
    assert checkpoint("run", "best_loss")
    page = Path("run/view.html").read_text()
    assert "training/epoch/loss + validation/loss" in page
    assert not Path("run/.view").exists()


@pytest.mark.parametrize(
    ("wrong", "right", "message"),
    [
        (
            "nb_epoch:",
            "nb_epochs:",
            "options.yaml:22: engine.nb_epoch: there is no such option; did you mean 'nb_epochs'?",
        ),
        ("optimiser:", "optimizer:", "did you mean 'optimizer'?"),
        ("bach_size", "batch_size", "did you mean 'batch_size'?"),
        ("batch_size: 0", "batch_size: 8", "it must be 1 or more"),
        ("hiden", "hidden", "network takes no such option; did you mean 'hidden'?"),
        ("hidden: wide", "hidden: 8", "expected a whole number, not 'wide'"),
        ("lr: 0,05", "lr: 0.05", "optimizer.lr: expected a number"),
        ("adma", "adam", "did you mean 'Adam'?"),
        ("gama", "gamma", "did you mean 'gamma'?"),
        ("cros_entropy", "cross_entropy", "did you mean 'CrossEntropyLoss'?"),
        ("acuracy_top1:max", "accuracy_top1:max", "did you mean 'accuracy_top1'?"),
        ("loss:minimum", "loss:min", "must be 'loss:min' or 'loss:max'"),
        ("toys:dataset", "toy:dataset", "did you mean 'toy'?"),
        ("toy:netwrk", "toy:network", "did you mean 'network'?"),
        ("--engine.precision bf17", None, "did you mean 'bf16'?"),
        ("--optimizer.wieght_decay 0.1", None, "did you mean 'weight_decay'?"),
        ("--optimizer.eps -1", None, "Adam refuses these options"),
        ("--engine.epochs 2", None, "did you mean --engine.nb_epochs?"),
        ("--tracking.backends tensorbord", None, "did you mean 'tensorboard'?"),
        ("--exp.dir s3://bucket/../run", None, "exp.dir: it must name a bucket"),
        ("--exp.import_path gs://bucket/code", None, "exp.import_path: it must be a local path"),
        ("--optimizer.betas 0,9", None, "optimizer.betas: expected a list of numbers"),
        ("--model.criterion.weight heavy", None, "model.criterion.weight: expected a number or a list"),
        ("MultiStepLR, milestones: (1, 2)", "StepLR, step_size: 1", "milestones: expected a list of numbers"),
        ("--exp.resume last", None, "there is no checkpoint 'last'"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_no_folder(options, capsys, wrong, right, message):
    if right:
        options.write_text(OPTIONS.replace(right, wrong))
    assert main(["run", str(options), *([] if right else wrong.split())]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(options) in line
    assert message in line
    assert not Path("run").exists()


@pytest.mark.parametrize(("factory", "error"), [("toy:broken", "the user's own error"), ("needy", "'not_installed'")])
def test_the_users_own_error_keeps_its_traceback(options, capsys, factory, error):
    (options.parent / "needy.py").write_text("import not_installed")
    assert main(["run", str(options), "--model.network.import", factory]) == 1
    printed = capsys.readouterr().err
    assert f'{factory.partition(":")[0]}.py", line' in printed
    assert error in printed


def test_the_digits_example():
    outcome = run(ROOT / "examples/digits/options.yaml", "--views.enabled false")
    assert outcome.metrics["accuracy_top1"] > 0.97


@pytest.mark.parametrize("resume", ["last", "best_loss"])
def test_the_saved_options_of_a_resumed_run_repeat_it_and_do_not_rewind_it(options, resume):
    run(options, "--engine.nb_epochs 1")
    run(options, f"--exp.resume {resume}")
    with pytest.raises(ValueError, match="holds a run already"):
        run("run/options.yaml")
    run("run/options.yaml", "--exp.dir again")
    assert_same_run("run", "again")


def test_slips_in_the_command_show_the_way(options, capsys):
    assert main(["run", str(options), "--help"]) == 0
    assert "usage: trackhub run" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        main(["run", "--optimizer.lr", "1", "options.yaml"])
    usage, error = capsys.readouterr().err.splitlines()
    assert usage.endswith("run OPTIONS.yaml [--KEY VALUE ...]") and error.endswith("--optimizer.lr")
    with pytest.raises(ValueError, match=r"is a folder, not an options file; did you mean '.*options.yaml'"):
        run(options.parent)
    with pytest.raises(ValueError, match=r"a colon goes before the function: torch.nn:Identity"):
        run(options, "--model.network.import torch.nn.Identity")


def test_auto_leaves_a_scripts_run_alone_but_takes_up_an_empty_start(options):
    with trackhub.HubLogger([], run_dir="run") as logger:
        logger.log_metrics({"training/loss": 5.0}, step=1)
    before = everything_in("run")
    with pytest.raises(ValueError, match="no experiment's"):
        run(options, "--exp.resume auto")
    assert everything_in("run") == before
    trackhub.HubLogger([], run_dir="empty").close()
    assert "loss" in run(options, "--exp.resume auto --exp.dir empty").metrics


def test_lists_typed_as_text(options):
    changes = {
        "optimizer.lr_scheduler": {"name": "MultiStepLR", "milestones": "(1, 2)"},
        "optimizer.betas": "(0.5, 0.6)",
        "model.criterion.weight": "(1, 2, 1)",
        "model.metric.topk": "(1, 2)",
        "engine.saving_criteria": "loss:min, accuracy_top2:max",
    }
    run_experiment(options, changes)
    assert values("run", "lr/group_0")[::7] == pytest.approx([0.05, 0.005, 0.0005])
    assert checkpoint("run", "best_accuracy_top2")["model"]["train_criterion.loss.weight"].tolist() == [1, 2, 1]
    assert list(checkpoint("run")["optimizer"]["param_groups"][0]["betas"]) == [0.5, 0.6]
    run_experiment(options, changes | {"optimizer.betas": "(0.7, 0.8)", "exp.resume": "last", "engine.nb_epochs": 4})
    assert list(checkpoint("run")["optimizer"]["param_groups"][0]["betas"]) == [0.7, 0.8]


def test_paths_are_settled_when_they_are_given(options, monkeypatch, tmp_path):
    loaded = Options.load("project/options.yaml")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert run(loaded, "--exp.dir ~/run --engine.debug").run_dir == (tmp_path / "home/run").resolve()
    outcome = run(loaded, "--engine.debug", setup=lambda: monkeypatch.chdir(tmp_path))
    assert outcome.run_dir == (tmp_path / "elsewhere/run").resolve()
    assert checkpoint(outcome.run_dir)["trainer"]["iteration"] == 12


def test_a_folder_that_cannot_be_made_names_the_path_the_cause_and_the_option(options):
    Path("file").touch()
    with pytest.raises(OSError, match=r"file/run cannot be written \(Not a directory\).* exp\.dir"):
        run(options, "--exp.dir file/run")


def test_auto_goes_on_where_the_saved_options_mask_what_is_not_masked_now(options):
    run(options, "--engine.nb_epochs 1 --model.network.name net")
    saved = Path("run/options.yaml")
    saved.write_text(saved.read_text().replace("name: net", "name: '***'"))
    run(options, "--exp.resume auto --model.network.name net")
    assert checkpoint("run")["trainer"]["iteration"] == 21


def test_panels_typed_without_brackets(options):
    flags = {"views.enabled": True, "views.items": "training/loss+validation/loss, lr/group_0", "engine.debug": True}
    run_experiment(options, flags)
    assert '"training/loss + validation/loss"' in Path("run/view.html").read_text()


@pytest.mark.parametrize(
    ("choice", "inside"), [(None, (True, True, False)), (False, (False, False, True)), (True, (True, False, False))]
)
def test_deterministic_kernels_are_a_choice_and_torchs_flags_come_back(options, monkeypatch, choice, inside):
    def flags():
        warns_only = torch.is_deterministic_algorithms_warn_only_enabled()
        return torch.are_deterministic_algorithms_enabled(), warns_only, torch.backends.cudnn.benchmark

    def setup(trainer):
        trainer.add_event_handler(Events.STARTED, lambda: monkeypatch.setattr(torch.cuda, "is_available", lambda: True))
        trainer.add_event_handler(Events.EPOCH_STARTED, note)

    def note():
        seen.append(flags())
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    seen = []
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    run_experiment(options, {"misc.deterministic_kernels": choice, "engine.nb_epochs": 1}, setup=setup)
    assert (seen, flags()) == ([inside], (False, False, True))


def test_a_start_that_died_before_its_first_checkpoint_is_set_aside(options):
    with pytest.raises(ZeroDivisionError):
        run(options, "--exp.resume auto", setup=fail_at(4))
    run(options, "--exp.resume auto --engine.nb_epochs 1")
    assert [step for step, _ in curve("run", "training/loss")] == list(range(1, 8))
    assert (read_run("run~1").status, len(values("run~1", "training/loss"))) == ("failed", 3)


def test_a_checkpoint_of_an_abandoned_branch_brings_its_curves_back(options):
    last, kept = Path("run/checkpoints/last.pt"), {}
    for epochs in (1, 2):
        run(options, f"--exp.resume auto --engine.nb_epochs {epochs}")
        kept[epochs] = last.read_bytes()
    first = values("run", "training/loss")
    last.write_bytes(kept[1])
    run(options, "--exp.resume last --engine.nb_epochs 2 --optimizer.lr 0.5")
    assert values("run", "training/loss") != first
    last.write_bytes(kept[2])
    run(options, "--exp.resume last --engine.nb_epochs 3")
    assert values("run", "training/loss")[:-7] == first
