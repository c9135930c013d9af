"""Which run a logger records, what it is labelled, and what ended it."""

import gc
import json
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.helpers import curve, everything_in, log_steps, run_script
from trackhub import BaseLogger, Engine, HubLogger, TrackhubWarning, read_run, setup_logging
from trackhub.journal.folder import RunFolder
from trackhub.journal.labels import LabelChange, change_labels
from trackhub.testing import MemoryBackend


def test_one_line_says_where_the_run_is_and_the_link_follows(capsys):
    class Linked(MemoryBackend):
        def open(self, run):
            run.url = "http://ann:made-up-password@127.0.0.1/runs/7"

    HubLogger(run_dir="runs/a").close()
    with BaseLogger(Linked(), run_dir="runs/a") as logger:
        assert repr(logger) == f"<BaseLogger 'a' in {logger.run_dir}, for Linked: open>"
    assert capsys.readouterr().err.splitlines() == [
        "trackhub: recording a new run in runs/a",
        "trackhub: see 'a' at http://127.0.0.1/runs/7",
        "trackhub: continuing the finished run 'a' in runs/a",
    ]
    BaseLogger(Linked(), run_dir="runs/a").close()
    assert "runs/7" not in capsys.readouterr().err


def test_if_exists_error_leaves_the_run_untouched():
    HubLogger(run_dir="run", if_exists="error").close()
    before = everything_in("run")
    with pytest.raises(FileExistsError, match="choose another run_dir"):
        HubLogger(run_dir="run", if_exists="error")
    with pytest.raises(ValueError, match="if_exists must be"):
        HubLogger(run_dir="run", if_exists="overwrite")
    assert everything_in("run") == before


def test_labels_and_the_summary_reach_the_run_and_a_backend_without_a_form_for_them():
    backend = MemoryBackend()
    labels = {"project": "lm", "group": "baseline", "tags": "paper, v2", "notes": "run with --token made-up-token"}
    with BaseLogger(backend, run_dir="run", **labels) as logger:
        logger.log_summary({"test": {"accuracy": 0.91}, "odd": float("inf")})
        logger.set_axis("validation/*", "tokens")
        assert logger.flush()
    run = read_run("run")
    assert (run.project, run.group, run.tags, run.notes) == ("lm", "baseline", ["paper", "v2"], "run with --token ***")
    assert run.summary == {"test/accuracy": 0.91, "odd": float("inf")}
    assert (run.axes, run.params) == ({"validation/*": "tokens"}, {})
    assert backend.params == {"summary.test/accuracy": 0.91, "summary.odd": "inf", "axis.validation/*": "tokens"}
    assert ["tags: paper, v2" in text.text for text in backend.texts] == [True]


def test_a_resumed_script_does_not_undo_labels_that_were_changed_by_hand():
    given = {"run_dir": "run", "name": "first", "tags": ["draft"], "notes": "from the script"}
    HubLogger(**given).close(status="failed")
    change_labels(RunFolder("run"), LabelChange(name="best", notes="by hand", remove_tags=["draft"]))
    assert (read_run("run").status, len(read_run("run").start_times)) == ("failed", 1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        HubLogger(**given | {"tags": ["draft", "long"]}).close()
    run = read_run("run")
    assert (run.name, run.notes, run.tags, caught) == ("best", "by hand", ["long"], [])


def test_a_failed_run_keeps_its_masked_exception_until_it_is_continued():
    def connect():
        raise ConnectionError("cannot reach mysql://ann:" + "made-up-pw@db/x")

    with pytest.raises(ConnectionError), HubLogger(run_dir="run"):
        connect()
    error = read_run("run").error
    assert (error.type, error.message) == ("ConnectionError", "cannot reach mysql://ann:***@db/x")
    assert "in connect" in error.traceback and b"ann:made-up" not in everything_in("run")
    HubLogger(run_dir="run").close()
    assert read_run("run").error is None


def test_exit_goes_by_the_exception_that_it_is_given():
    with pytest.raises(ZeroDivisionError), ExitStack() as stack:
        stack.enter_context(HubLogger(run_dir="inner exit raised"))
        stack.callback(lambda: 1 / 0)
    with ExitStack() as stack:
        stack.enter_context(HubLogger(run_dir="suppressed"))
        stack.enter_context(suppress(ZeroDivisionError))
        raise ZeroDivisionError
    assert (read_run("inner exit raised").status, read_run("suppressed").status) == ("failed", "finished")


def test_a_pruned_trial_is_not_failed():
    import optuna

    def objective(trial):
        with HubLogger(run_dir="run"):
            raise optuna.TrialPruned

    optuna.create_study().optimize(objective, n_trials=1)
    run = read_run("run")
    assert (run.status, run.tags, run.error) == ("finished", ["pruned"], None)


def test_one_jobs_error_is_not_the_status_of_others_left_open():
    result = run_script("""
        import trackhub
        trainer = trackhub.Engine(lambda engine, batch: 1.0)
        loggers = [trackhub.setup_logging(trainer, run_dir="trained")]
        trainer.run([0])
        loggers.append(trackhub.HubLogger(run_dir="plain"))
        loggers[-1].log_metrics({"loss": 1}, 1)
        pair = [trackhub.HubLogger(run_dir=name) for name in ("last", "beside it")]
        for logger in pair:
            logger.log_metrics({"loss": 1}, 1)
        raise RuntimeError("the last job")
    """)
    endings = [(run.status, run.status_is_guess) for run in map(read_run, ["trained", "plain", "last", "beside it"])]
    assert endings == [("finished", False), ("finished", False), ("failed", False), ("failed", False)]
    assert "guess" not in result.stderr


def test_a_logger_that_nobody_can_close_gives_up_its_folder():
    def train(divisor):
        trainer = Engine(lambda engine, batch: 1 / divisor)
        setup_logging(trainer, run_dir="run")
        trainer.run([0])

    with pytest.raises(ZeroDivisionError):
        train(0)
    log_steps(HubLogger(run_dir="run"), [1])
    gc.collect()
    HubLogger(run_dir="run").close()
    lines = [json.loads(path.read_text().splitlines()[-1]) for path in sorted(Path("run/journal").glob("*.jsonl"))]
    assert [line["status"] for line in lines] == ["failed", "finished", "finished"]


def test_notebook_cells_can_be_run_again():
    result = run_script("""
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        cell = "import trackhub; logger = trackhub.HubLogger(run_dir='run'); logger.log_metrics({'loss': 1 / x})"
        results = [shell.run_cell(f"x = {x}; {cell}", store_history=True) for x in (0, 1, 2)]
        shell.run_cell("logger.close()", store_history=True)
        print([result.success for result in results])
    """)
    assert result.stdout.endswith("[False, True, True]\n"), result.stderr
    assert curve("run", "loss") == [(0, 1), (1, 0.5)]
    ends = [json.loads(path.read_text().splitlines()[-1]) for path in sorted(Path("run/journal").glob("*.jsonl"))]
    assert [(end["status"], end.get("guessed")) for end in ends] == [("failed", None), *[("finished", None)] * 2]


@pytest.mark.parametrize("first_fails", [False, True])
def test_a_cell_that_is_run_again_on_the_same_trainer_leaves_the_first_run_alone(first_fails):
    trainer = Engine(lambda engine, batch: 1 / batch)
    first = setup_logging(trainer, run_dir="first")
    with suppress(ZeroDivisionError):
        trainer.run([1, 1, 0 if first_fails else 1], max_epochs=1)
    second = setup_logging(trainer, run_dir="second")
    trainer.state.max_epochs = None
    with pytest.warns(TrackhubWarning, match="no longer follows"):
        trainer.run([2, 2, 2], max_epochs=1)
    first.close()
    second.close()
    assert {value for _, value in curve("first", "training/loss")} == {1}
    assert curve("second", "training/loss") == [(1, 0.5), (2, 0.5), (3, 0.5)]
    assert (read_run("first").status, read_run("second").status) == (
        "failed" if first_fails else "finished",
        "finished",
    )


def test_warnings_point_at_the_users_line_and_are_bounded():
    with warnings.catch_warnings(record=True, action="always") as caught, HubLogger() as logger:
        for step in range(500):
            logger.log_metrics({f"sample{step}": "cat"}, step)
    assert {item.filename for item in caught} == {__file__}
    assert len(caught) == 20


def test_the_stand_in_for_an_sdk_on_other_ranks_is_empty_and_false(monkeypatch):
    from trackhub import WandBLogger

    with WandBLogger(delivery="manual", project="lm", tags=("a",)) as logger:
        assert not hasattr(logger, "run")
    assert (read_run(logger.run_dir).project, read_run(logger.run_dir).tags) == ("lm", ["a"])
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with WandBLogger(delivery="manual") as logger:
        logger.log({"loss": 1})
        assert ("debug" in logger.run.tags, bool(logger.run.resumed)) == (False, False)


def test_a_run_folder_is_settled_when_it_is_given(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    HubLogger(run_dir="~/run").close()
    assert read_run(tmp_path / "run").status == "finished"
    for url in ("s3://", Path("gs://bucket/../run")):
        with pytest.raises(ValueError, match="run_dir must name a bucket"):
            HubLogger(run_dir=url)
    with pytest.raises(OSError, match=r"run\.json/below.* cannot be written \(Not a directory\).*run_dir"):
        HubLogger(run_dir="run/run.json/below")


def test_a_later_logger_that_ended_well_does_not_take_the_blame_off_an_open_one():
    run_script("""
        import trackhub
        outer = trackhub.HubLogger(run_dir="outer")
        outer.log_metrics({"loss": 1}, 1)
        trackhub.HubLogger(run_dir="inner").close()
        raise RuntimeError("the outer job")
    """)
    assert (read_run("outer").status, read_run("inner").status) == ("failed", "finished")


def test_a_wrong_setting_leaves_the_earlier_error():
    with pytest.raises(ZeroDivisionError), HubLogger(run_dir="run"):
        raise ZeroDivisionError
    with pytest.raises(ValueError, match="log_dir"):
        HubLogger({"tensorboard": {"log_dir": "run/run.json"}}, run_dir="run")
    assert read_run("run").error.type == "ZeroDivisionError"


def test_flush_sends_a_change_of_the_labels():
    with BaseLogger(backend := MemoryBackend(), run_dir="run") as logger:
        logger.flush()
        change_labels(RunFolder("run"), LabelChange(add_tags=["late"]))
        assert logger.flush() and "late" in backend.texts[-1].text
