"""What every binding must do, as a pytest suite."""

import signal
from collections.abc import Iterator, Set
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import pytest
import torch
from torch.utils.data import DataLoader

from trackhub.bindings.discovery import bind
from trackhub.engine.events import Events
from trackhub.loggers.handlers.output import global_step_from_engine
from trackhub.loggers.hub import HubLogger
from trackhub.loggers.setup.helpers import setup_logging
from trackhub.runs.loading import read_run
from trackhub.testing.contract import Contract, check_equal

CAPABILITIES = {
    "optimizers": "learning rates are found without being passed",
    "evaluation": "the engine evaluates by itself",
    "resume": "a new engine can go on from where another ended",
    "rewind": "at STARTED, the counters say where the engine has resumed",
}


class TrainingTask(torch.nn.Module):
    """A small model that returns its loss: `task(batch)`. It notes the true loss and learning rate of every step.

    Train it with `optimizer` for `epochs` passes over `batches`.
    """

    def __init__(self, folder: Path, epochs: int = 2) -> None:
        super().__init__()
        self.folder = folder
        """A folder for checkpoints."""
        self.epochs = epochs
        """How many passes to make over `batches`."""
        rows = [torch.tensor([1 + index / 8]) for index in range(8)]
        self.batches = DataLoader[torch.Tensor](rows, batch_size=2)  # type: ignore[arg-type]
        """The data, as a loader of four batches."""
        self.weight = torch.nn.Parameter(torch.tensor(3.0))
        """The model's only parameter."""
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.05)
        """The optimizer to train with."""
        self.optimizer.register_step_post_hook(self._after_step)
        self.losses: list[float] = []
        """The loss of each training step so far."""
        self.rates: list[float] = []
        """The learning rate of each step so far."""
        self.error_in_step_3: BaseException | None = None
        """An exception for the third step to raise."""

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        """Return the batch's loss. In training it is noted, or the third step raises `error_in_step_3`."""
        loss = (self.weight * batch).square().mean()
        if torch.is_grad_enabled():
            if self.error_in_step_3 and len(self.losses) == 2:
                raise self.error_in_step_3
            self.losses.append(loss.item())
        return loss

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Note the step's learning rate, and lower it so that each step has its own."""
        self.rates.append(optimizer.param_groups[0]["lr"])
        optimizer.param_groups[0]["lr"] *= 0.9


@pytest.mark.filterwarnings("error::trackhub.TrackhubWarning")
class BindingContract(Contract):
    """The tests that a binding must pass.

    Subclass it as `Test...`. Write `make_engine` and `train`, and `evaluate` and `resume` unless it `lacks` those.
    """

    lacks: ClassVar[Set[str]] = frozenset()
    """The capabilities that the engine does not have: "optimizers", "evaluation", "resume" or "rewind"."""
    _capabilities = CAPABILITIES

    def make_engine(self, task: TrainingTask) -> Any:
        """Return a new engine, as a user would pass it to `setup_logging`."""
        raise NotImplementedError

    def train(self, engine: Any, task: TrainingTask) -> None:
        """Train with one optimizer step a batch. The step's output is its loss, or a mapping with "loss"."""
        raise NotImplementedError

    def evaluate(self, engine: Any, task: TrainingTask) -> None:
        """Have the engine find the mean loss over the batches, without gradients."""
        raise NotImplementedError

    def resume(self, engine: Any, task: TrainingTask) -> None:
        """Train this new engine's second epoch. Another has trained the first, with the same `task.folder`."""
        raise NotImplementedError

    @pytest.fixture(autouse=True)
    def _fresh(self, tmp_path: Path) -> Iterator[None]:
        self._run_dir = tmp_path / "run"
        self._task = TrainingTask(tmp_path)
        on_interrupt = signal.getsignal(signal.SIGINT)  # A framework may switch Ctrl-C off once it has seen one.
        yield
        signal.signal(signal.SIGINT, on_interrupt)

    def _setup(self, engine: Any, *args: Any, **options: Any) -> HubLogger:
        return setup_logging(engine, *args, **{"log_every_iters": 1, **options}, backends=[], run_dir=self._run_dir)

    def _check_curve(self, key: str, steps: Any, values: Any = None) -> None:
        scalars = read_run(self._run_dir).scalars
        check_equal(key in scalars, True, f"whether {key!r} is among {list(scalars)}")
        check_equal(scalars[key].steps.tolist(), list(steps), f"the steps of {key!r}")
        if values is not None:
            check_equal(scalars[key].values.tolist(), pytest.approx(values), f"the values of {key!r}")

    def _trace(self, event: Any) -> list[tuple[str, int, int]]:
        """Train, and return the name, epoch and iteration of each time that the event fired."""
        engine = self.make_engine(self._task)
        seen = []
        binding = bind(engine)

        def note(given: Any, logger: HubLogger, event: Any) -> None:
            check_equal(given, binding.engine, "the engine that a handler gets")
            seen.append((event.name, binding.state.epoch, binding.state.iteration))

        with HubLogger([], run_dir=self._run_dir) as logger:
            logger.attach(engine, note, event)
            self.train(engine, self._task)
        return seen

    def test_each_step_has_its_own_loss_and_rate(self) -> None:
        task = self._task
        engine = self.make_engine(task)
        with self._setup(engine, task.optimizer):
            self.train(engine, task)
        self._check_curve("training/loss", range(1, 9), task.losses)
        self._check_curve("lr/group_0", range(1, 9), task.rates)
        check_equal(read_run(self._run_dir).status, "finished", "the status")

    def test_learning_rates_are_found(self) -> None:
        self._needs("optimizers")
        task = self._task
        engine = self.make_engine(task)
        with self._setup(engine):
            self.train(engine, task)
        self._check_curve("lr/group_0", range(1, 9), task.rates)

    def test_the_last_step_is_logged_when_training_ends(self) -> None:
        engine = self.make_engine(self._task)
        with self._setup(engine, log_every_iters=3) as logger:
            self.train(engine, self._task)
            logger.flush()
            self._check_curve("training/loss", [3, 6, 8])

    def test_events_come_in_order_with_their_counters(self) -> None:
        expected = [("STARTED", 0, 0)]
        for epoch in (1, 2):
            expected.append(("EPOCH_STARTED", epoch, 4 * epoch - 4))
            for iteration in range(4 * epoch - 3, 4 * epoch + 1):
                expected += [("ITERATION_STARTED", epoch, iteration), ("ITERATION_COMPLETED", epoch, iteration)]
            expected.append(("EPOCH_COMPLETED", epoch, 4 * epoch))
        starts = Events.STARTED | Events.EPOCH_STARTED | Events.ITERATION_STARTED
        ends = Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED | Events.COMPLETED
        check_equal(self._trace(starts | ends), [*expected, ("COMPLETED", 2, 8)], "the events")

    def test_filters(self) -> None:
        events = (
            Events.ITERATION_COMPLETED(every=3)
            | Events.EPOCH_STARTED(once=2)
            | Events.ITERATION_STARTED(lambda engine, count: count == 7 and bind(engine).engine is engine)
        )
        check_equal([iteration for _, _, iteration in self._trace(events)], [3, 4, 6, 7], "the iterations")

    def test_steps_can_come_from_the_engine(self) -> None:
        engine = self.make_engine(self._task)
        with HubLogger([], run_dir=self._run_dir) as logger:
            for tag, counted in (("epochs", None), ("iterations", Events.ITERATION_COMPLETED)):
                step = global_step_from_engine(engine, counted)
                logger.attach_output_handler(engine, Events.EPOCH_COMPLETED, tag, None, lambda _: 1, step)
            self.train(engine, self._task)
        self._check_curve("epochs/output", [1, 2])
        self._check_curve("iterations/output", [4, 8])

    def test_removing_one_handler_and_closing_one_logger_leave_the_others(self) -> None:
        engine = self.make_engine(self._task)
        calls = []
        with HubLogger([], run_dir=self._run_dir.with_name("other")) as other:
            other.attach(engine, lambda *_: calls.append("closed"), Events.ITERATION_COMPLETED)
        with self._setup(engine) as logger:
            handle = logger.attach(engine, lambda *_: calls.append("removed"), Events.ITERATION_COMPLETED)
            logger.attach(engine, lambda *_: handle.remove(), Events.ITERATION_COMPLETED(once=2))
            self.train(engine, self._task)
        check_equal(calls, ["removed"] * 2, "the calls")
        self._check_curve("training/loss", range(1, 9))

    @pytest.mark.parametrize(("kind", "status"), [(ArithmeticError, "failed"), (KeyboardInterrupt, "killed")])
    def test_an_error_reaches_the_user_and_sets_the_status(self, kind: type[BaseException], status: str) -> None:
        engine = self.make_engine(self._task)
        calls = []
        self._task.error_in_step_3 = kind()
        with self._setup(engine, log_every_iters=100) as logger:
            logger.attach(engine, lambda *_: calls.append("raised"), Events.EXCEPTION_RAISED)
            # A framework may answer Ctrl-C by exiting.
            expected = (kind, SystemExit) if kind is KeyboardInterrupt else kind
            with pytest.raises(expected):
                self.train(engine, self._task)
        check_equal(read_run(self._run_dir).status, status, "the status")
        check_equal(calls, ["raised"], "the calls on EXCEPTION_RAISED")
        self._check_curve("training/loss", [2], self._task.losses[1:])

    def test_a_second_try_that_succeeds_is_finished(self) -> None:
        engine = self.make_engine(self._task)
        self._task.error_in_step_3 = ArithmeticError()
        with self._setup(engine):
            with suppress(ArithmeticError):
                self.train(engine, self._task)
            self._task.error_in_step_3 = None
            self.train(engine, self._task)
        check_equal(read_run(self._run_dir).status, "finished", "the status")

    @pytest.mark.parametrize(("axis", "step"), [("iteration", 8), ("epoch", 2)])
    def test_evaluation_lands_on_the_trainers_axis(self, axis: str, step: int) -> None:
        self._needs("evaluation")
        task = self._task
        engine = self.make_engine(task)
        with self._setup(engine, evaluator_axis=axis):
            self.train(engine, task)
            self.evaluate(engine, task)
        with torch.no_grad():
            mean_loss = task(torch.cat(list(task.batches))).item()
        self._check_curve("validation/loss", [step], [mean_loss])
        self._check_curve("training/loss", range(1, 9), task.losses)

    def test_steps_go_on_after_a_resume(self) -> None:
        self._needs("resume")
        first = TrainingTask(self._task.folder, epochs=1)
        second = self._task
        for task, train in ((first, self.train), (second, self.resume)):
            engine = self.make_engine(task)
            with self._setup(engine) as logger:
                logger.attach_output_handler(engine, Events.EPOCH_COMPLETED, "epochs", output_transform=lambda _: 1)
                train(engine, task)
        self._check_curve("training/loss", range(1, 9), first.losses + second.losses)
        self._check_curve("epochs/output", [1, 2])

    def test_a_resume_supersedes_exactly_what_came_after_its_checkpoint(self) -> None:
        self._needs("rewind")
        folder = self._task.folder
        first = TrainingTask(folder, epochs=1)
        self.train(self.make_engine(first), first)  # This leaves the checkpoint.
        abandoned = TrainingTask(folder / "abandoned", epochs=3)
        abandoned.folder.mkdir()
        for task, train, tag in ((abandoned, self.train, "abandoned"), (self._task, self.resume, "resumed")):
            engine = self.make_engine(task)
            with self._setup(engine) as logger:
                for name in ("epochs", tag):
                    logger.attach_output_handler(engine, Events.EPOCH_COMPLETED, name, output_transform=lambda _: 1)
                logger.log_metrics({f"baseline/{tag}": 1}, 0)
                train(engine, task)
        self._check_curve("training/loss", range(1, 9), abandoned.losses[:4] + self._task.losses)
        self._check_curve("epochs/output", [1, 2])
        self._check_curve("abandoned/output", [1])
        self._check_curve("baseline/abandoned", [0])
        self._check_curve("baseline/resumed", [0])

    def test_a_second_training_replaces_nothing(self) -> None:
        self._needs("rewind")
        engine = self.make_engine(self._task)
        with self._setup(engine) as logger:
            self.train(engine, self._task)
            self.train(engine, self._task)
        assert logger.run_dir is not None
        found = sorted(read_run(logger.run_dir).scalars["training/loss"].values.tolist())
        check_equal(found, pytest.approx(sorted(self._task.losses), rel=1e-4), "the losses of both trainings")

    def test_a_second_evaluation_is_kept_apart(self) -> None:
        self._needs("rewind")
        self._needs("evaluation")
        engine = self.make_engine(self._task)
        with self._setup(engine):
            self.train(engine, self._task)
            self.evaluate(engine, self._task)
            self._task.weight.data.zero_()
            self.evaluate(engine, self._task)
        self._check_curve("validation/loss", [8])
        self._check_curve("repeat_1/validation/loss", [8], [0])
