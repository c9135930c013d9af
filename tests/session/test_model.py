"""Random lives of a run folder, against a plain model: a list for each run, of which a checkpoint keeps a copy."""

import itertools
import random
import time
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.helpers import curve
from trackhub import Engine, Events, HubLogger, read_run, read_runs, setup_logging
from trackhub.journal.folder import RunFolder
from trackhub.runs.overview_reader import OverviewReader

pytestmark = pytest.mark.filterwarnings("error::trackhub.TrackhubWarning")


@dataclass(eq=False)
class ModelRun:
    params: dict
    items: list = field(default_factory=list)
    """Each is a key, a step and a value."""
    scores: list = field(default_factory=list)
    """Each late score, with the items that its checkpoint had."""
    status: str = "killed"


@dataclass
class Checkpoint:
    run: ModelRun
    step: int
    items: list
    state: dict


class Lab:
    """Logs the same things to a run folder and to the model."""

    def __init__(self, seed, monkeypatch):
        self.rng = rng = random.Random(seed)
        self.values = itertools.count()
        self.runs, self.checkpoints = [], []
        self.current = None
        self.has_baseline = rng.random() < 0.5
        self.skew, clock = 0, time.time
        monkeypatch.setattr(time, "time", lambda: clock() + self.skew)
        self.every = every = rng.choice([1, 2, 5])
        self.series = {"loss": lambda step: [step] * (step % every == 0)}
        rate, epoch, batches = rng.choice([2, 8]), rng.choice([3, 7]), rng.choice([1, 12])
        others = {
            "tokens": lambda step: [step * 512] * (step % 3 == 0),
            "reward": lambda step: range((step - 1) * rate + 1, step * rate + 1),
            "accuracy": lambda step: [step // epoch] * (step % epoch == 0),
            "val/batch": lambda step: range((step // 6 - 1) * batches, step // 6 * batches) if step % 6 == 0 else [],
            "validation/loss": lambda step: [step] * (step % 4 == 0),
            "text": lambda step: [step] * (step % 2 == 0),
            "table": lambda step: [step // 4] * (step % 4 == 0),
        }
        self.series |= dict(rng.sample(sorted(others.items()), rng.randint(0, len(others))))
        self.series = dict(rng.sample(list(self.series.items()), len(self.series)))

    def log(self, logger, key, step):
        value = next(self.values)
        if key == "text":
            logger.log_text(key, str(value), step)
        elif key == "table":
            logger.log_table(key, [{"value": value}], step)
        else:
            logger.log_metrics({key: value}, step, time=self.rng.choice([None, self.rng.uniform(1e9, 2e9)]))
        return key, step, value

    def log_step(self, logger, step):
        self.current.items.append((None, step, next(self.values)))  # A step may log nothing.
        self.current.items += [self.log(logger, key, at) for key, steps in self.series.items() for at in steps(step)]

    def save(self, step, state):
        self.checkpoints.append(Checkpoint(self.current, step, list(self.current.items), state))

    def train(self, checkpoint, how):
        """One attempt, from a checkpoint or from nothing."""
        rng = self.rng
        self.skew = rng.choice([0, -3600, 3600])
        params = {"lr": next(self.values)}
        if checkpoint is None:
            self.runs.append(ModelRun(params))
        self.current = run = checkpoint.run if checkpoint else self.runs[-1]
        run.params, run.items = params, list(checkpoint.items if checkpoint else [])
        run.status = rng.choice(["killed", "failed", "finished"])
        first = checkpoint.step if checkpoint else 0
        last = first + rng.randint(12, 30)
        trainer = Engine(lambda engine, batch: self.log_step(logger, engine.state.iteration))
        options = {"run_dir": "runs/a", "params": params, "provenance": False}
        logger = setup_logging(trainer, **options) if how == "trainer" else HubLogger(**options)
        if self.has_baseline:
            baseline = self.log(logger, "baseline/accuracy", 0)
            run.items += [] if checkpoint else [baseline]
        if how == "trainer":
            trainer.load_state_dict(checkpoint.state | {"max_iters": last} if checkpoint else self.at_zero(last))
            trainer.on(Events.ITERATION_COMPLETED(lambda _, step: step > 9 and rng.random() < 0.3))(
                lambda: self.save(trainer.state.iteration, trainer.state_dict())
            )
            trainer.run(itertools.repeat(0))
        else:
            if how == "mark" and checkpoint:
                logger.load_state_dict(checkpoint.state)
            elif how == "step":
                logger.rewind(first)
            for step in range(first + 1, last + 1):
                self.log_step(logger, step)
                if step > 9 and step % self.every == 0 and rng.random() < 0.3:
                    self.save(step, logger.state_dict())
        logger.close(status=run.status)

    @staticmethod
    def at_zero(last):
        return {"iteration": 0, "epoch_length": 1000, "max_iters": last}

    def on_the_line(self):
        """The checkpoints that the latest training descends from."""
        items = self.current.items
        return [one for one in self.checkpoints if one.run is self.current and one.items == items[: len(one.items)]]

    def evaluate(self, checkpoint):
        with HubLogger(run_dir="runs/a", params={"lr": "not the training's"}, provenance=False) as logger:
            self.current.scores.append((self.log(logger, "benchmark", checkpoint.step), checkpoint.items))

    def check(self, reader):
        runs = {run.params["lr"]: run for run in read_runs("runs")}
        assert sorted(runs) == sorted(run.params["lr"] for run in self.runs)
        assert read_run("runs/a").params == self.current.params
        for model in self.runs:
            run = runs[model.params["lr"]]
            found = {key: curve(run, key) for key in run.scalars}
            found |= {key: [(text.step, int(text.text)) for text in texts] for key, texts in run.texts.items()}
            found |= {key: [(one.step, one.rows[0][0]) for one in tables] for key, tables in run.tables.items()}
            expected = {}
            scores = [score for score, items in model.scores if items == model.items[: len(items)]]
            for key, step, value in sorted(model.items + scores, key=lambda item: item[1]):
                if key:
                    expected.setdefault(key, []).append((step, value))
            assert run.status == model.status
            for key in found | expected:
                assert found.get(key) == expected.get(key), key
        self.check_overviews(reader)

    def check_overviews(self, reader):
        """That which the writer has stored, that of a reader who has followed, and one made of the journal alone."""
        overviews = [OverviewReader(RunFolder("runs/a")).read(), reader.read()]
        Path("runs/a/.trackhub-cache/overview").unlink()
        overviews.append(OverviewReader(RunFolder("runs/a")).read())
        assert overviews[0] == overviews[1] == overviews[2]
        outlined = {
            key: (outline.points, outline.last, outline.lowest.value, outline.highest.value)
            for key, outline in overviews[0].curves.items()
        }
        assert outlined == {
            key: (len(series), (series.values[-1], series.steps[-1]), series.values.min(), series.values.max())
            for key, series in read_run("runs/a").scalars.items()
        }


@pytest.mark.parametrize("seed", [*range(20), 45])
@pytest.mark.parametrize("has_trainer", [False, True])
def test_a_folder_shows_each_training_with_exactly_the_history_of_its_last_resume(seed, has_trainer, monkeypatch):
    lab = Lab(seed, monkeypatch)
    rng, reader = lab.rng, OverviewReader(RunFolder("runs/a"))
    for _ in range(7):
        line = lab.on_the_line() if lab.current else []
        action = rng.choice(["start", "mark", "mark", "evaluate", "step", "silent"]) if line else "start"
        if action == "start":
            lab.train(None, "trainer" if has_trainer else rng.choice(["step", "silent"]))
        elif action == "evaluate":
            lab.evaluate(rng.choice(line))
        elif has_trainer and action != "mark":
            checkpoint = rng.choice(line)
            state = {key: value for key, value in checkpoint.state.items() if key != "trackhub_marks"}
            lab.train(Checkpoint(checkpoint.run, checkpoint.step, checkpoint.items, state), "trainer")
        elif action == "mark":
            lab.train(rng.choice(lab.checkpoints), "trainer" if has_trainer else "mark")
        elif action == "step" or lab.current.status != "finished":
            lab.train(rng.choice(line), action)
        lab.check(reader)
