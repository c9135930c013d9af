"""One training iteration: forward, backward and, at the end of an accumulation window, the update."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from trackhub.distributed import all_reduce, group_size
from trackhub.engine.engine import Engine
from trackhub.engine.events import EventEnum, Events
from trackhub.support.notices import WarnOnce
from trackhub.training.finite import nan_level
from trackhub.training.supervised.forward import Forward


class StepEvents(EventEnum):
    """What a supervised trainer fires inside its step. The last is counted by `state.optimizer_step`."""

    FORWARD_COMPLETED = "forward_completed"
    BACKWARD_COMPLETED = "backward_completed"
    OPTIMIZER_STEP_COMPLETED = "optimizer_step_completed"


FORWARD, BACKWARD, UPDATED = StepEvents
COUNTERS = {FORWARD: "iteration", BACKWARD: "iteration", UPDATED: "optimizer_step"}


@dataclass(kw_only=True, eq=False)
class TrainingStep:
    """The process function of a supervised trainer."""

    forward: Forward
    optimizer: torch.optim.Optimizer
    loss_fn: Callable[[Any, Any], Tensor]
    output_transform: Callable[[Any, Any, Any, Tensor], Any]
    scaler: GradScaler | None
    window: int
    max_grad_norm: float | None
    max_grad_value: float | None
    skip_nonfinite: bool
    needs_closure: bool | None

    def __post_init__(self) -> None:
        if self.needs_closure is None:
            closure = inspect.signature(type(self.optimizer).step).parameters.get("closure")
            self.needs_closure = closure is not None and closure.default is closure.empty
        if self.needs_closure and (self.window > 1 or self.scaler):
            name = type(self.optimizer).__name__
            raise ValueError(f"{name} evaluates the loss itself, so it works with neither accumulation nor a scaler")
        # These are tensors while only the device knows which updates it has skipped.
        self.skipped: Any = 0
        self.skipped_in_a_row: Any = 0
        self._window_level: float | Tensor = 0.0  # The `nan_level` of the window's losses and gradients.
        self._warn = WarnOnce()

    def attach(self, engine: Engine) -> None:
        engine.register_events(*StepEvents, event_to_attr=COUNTERS)
        self._forward_slot, self._backward_slot, self._update_slot = map(engine._slot, StepEvents)
        engine.add_event_handler(Events.STARTED, self._count_updates)
        engine.add_event_handler(Events.EPOCH_COMPLETED | Events.TERMINATE, self._read_counts)
        engine.add_event_handler(Events.EPOCH_STARTED, self.forward.set_mode)
        engine.add_state_part(
            "step",
            partial(self._save, engine),
            partial(self._load, engine),
            is_complete=lambda: engine.state.iteration % self.window == 0 or group_size() == 1,
        )

    def __call__(self, engine: Engine, batch: Any) -> Any:
        state = engine.state
        closes_window = state.iteration % self.window == 0
        if (state.iteration - 1) % self.window == 0:
            self.optimizer.zero_grad()
            self._window_level = 0.0
        x, y = self.forward.prepare(batch)
        y_pred, loss = self._evaluate(engine, x, y, closes_window)
        updated = closes_window and self._update(engine, x, y, loss)
        output = state.output = self.output_transform(x, y, y_pred, loss)
        if closes_window:
            if updated is True:
                self.skipped_in_a_row = 0
            else:
                skip = updated is False or ~updated
                self.skipped, self.skipped_in_a_row = self.skipped + skip, (self.skipped_in_a_row + 1) * skip
            state.optimizer_step = state.iteration // self.window - self.skipped
            if self._update_slot.in_use and updated:
                self._read_counts(engine)
                engine.fire_event(UPDATED)
        return output

    def lasting_tensors(self, engine: Engine) -> list[Tensor]:
        """What later steps build on: a NaN in any of these never goes away."""
        weights = [weight for weight in self._parameters() if weight.requires_grad]
        will_be_applied = engine.state.iteration % self.window and not (self.scaler or self.skip_nonfinite)
        return weights + self._gradients() if will_be_applied else weights

    def _evaluate(self, engine: Engine, x: Any, y: Any, closes_window: bool) -> tuple[Any, Tensor]:
        statistics = self._copy_statistics() if self.skip_nonfinite else ()
        # DDP decides in the forward pass whether the backward pass exchanges gradients.
        if not closes_window and hasattr(self.forward.model, "no_sync"):
            with self.forward.model.no_sync():  # type: ignore[operator]
                y_pred, loss = self._both_passes(engine, x, y)
        else:
            y_pred, loss = self._both_passes(engine, x, y)
        if self.skip_nonfinite:
            self._note_loss(nan_level(loss), statistics)
        if closes_window and self.scaler:
            self.scaler.unscale_(self.optimizer)
        if self._backward_slot.in_use:
            self._announce(engine, BACKWARD, x, y, y_pred, loss)
        if closes_window and self.max_grad_norm is not None:
            engine.state.grad_norm = torch.nn.utils.clip_grad_norm_(self._parameters(), self.max_grad_norm)
        if closes_window and self.skip_nonfinite:
            self._window_level = self._window_level + nan_level([loss, *self._gradients()])
        if closes_window and self.max_grad_value is not None:
            torch.nn.utils.clip_grad_value_(self._parameters(), self.max_grad_value)
        return y_pred, loss

    def _both_passes(self, engine: Engine, x: Any, y: Any) -> tuple[Any, Tensor]:
        y_pred, loss = self.forward.predict(x, y, self.loss_fn)
        if self._forward_slot.in_use:
            self._announce(engine, FORWARD, x, y, y_pred, loss)
        share = loss if self.window == 1 else loss / self.window
        (self.scaler.scale(share) if self.scaler else share).backward()
        return y_pred, loss

    def _announce(self, engine: Engine, event: StepEvents, *results: Any) -> None:
        engine.state.output = self.output_transform(*results)
        engine.fire_event(event)
        engine.state.output = None  # An output tells a checkpoint that the step is whole.

    def _note_loss(self, level: float | Tensor, statistics: Iterable[tuple[Tensor, Tensor]]) -> None:
        self._window_level = self._window_level + level
        if isinstance(level, Tensor) or level:
            finite = torch.as_tensor(level) == 0
            for statistic, before in statistics:
                statistic.copy_(statistic.where(finite.to(statistic.device), before))

    def _update(self, engine: Engine, x: Any, y: Any, loss: Tensor) -> bool | Tensor:
        """Step the optimizer, and say whether it changed the weights: as a tensor if only the device knows."""
        if self.skip_nonfinite:
            level = self._window_level
            level = all_reduce(level.float() if isinstance(level, Tensor) else level)
            if isinstance(level, Tensor) and self._can_skip_on_device():
                return self._update_unless(level.isnan())
            if level:
                if self.scaler:
                    self.scaler.update()
                self._warn_of_skip(f"at iteration {engine.state.iteration}")
                return False
        if self.scaler:
            return self._update_scaled(self.scaler, loss)
        if self.needs_closure:
            self.optimizer.step(self._closure(engine, x, y, loss))
        else:
            self.optimizer.step()
        return True

    def _can_skip_on_device(self) -> bool:
        optimizer = self.optimizer
        if self.needs_closure or not getattr(optimizer, "_step_supports_amp_scaling", False):
            return False
        # Fused SGD leaves its momentum uninitialised if it skips its first step.
        return all(
            group.get("fused") and (optimizer.state or not group.get("momentum")) for group in optimizer.param_groups
        )

    def _update_unless(self, skip: Tensor) -> Tensor:
        vars(self.optimizer)["found_inf"] = skip.float()  # As a GradScaler tells a fused optimizer.
        try:
            self.optimizer.step()
        finally:
            del vars(self.optimizer)["found_inf"]
        if self.scaler:
            self.scaler.update()
        return ~skip

    def _update_scaled(self, scaler: GradScaler, loss: Tensor) -> bool | Tensor:
        # A fused optimizer skips on the device; only the lowered scale tells.
        one = loss.new_ones((), dtype=torch.float32)
        before = scaler.scale(one)
        scaler.step(self.optimizer)
        scaler.update()
        updated = (scaler.scale(one) >= before) & (before > 0)
        return bool(updated) if updated.is_cpu else updated

    def _warn_of_skip(self, when: str) -> None:
        if not self.scaler:  # Overflows are how a scaler finds its scale.
            self._warn(
                f"an update was skipped {when}: a loss or gradient is not finite; later skips are silent", "skip"
            )

    def _closure(self, engine: Engine, x: Any, y: Any, loss: Tensor) -> Callable[[], Any]:
        # LBFGS begins by asking for the loss and gradients that are there already.
        known = [loss.detach()] if isinstance(self.optimizer, torch.optim.LBFGS) else []

        def closure() -> Tensor:
            if known:
                return known.pop()
            self.optimizer.zero_grad()
            with torch.enable_grad():
                return self._evaluate(engine, x, y, closes_window=True)[1].detach()

        return closure

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._parameters() if parameter.grad is not None]

    def _copy_statistics(self) -> list[tuple[Tensor, Tensor]]:
        """Batch norm learns in the forward pass, so skipping the update alone would not keep a NaN out of it."""
        layers = [layer for layer in self.forward.model.modules() if getattr(layer, "track_running_stats", False)]
        return [(statistic, statistic.clone()) for layer in layers for statistic in layer.buffers(recurse=False)]

    def _count_updates(self, engine: Engine) -> None:
        self.skipped = int(self.skipped) if engine.state.iteration else 0
        self.skipped_in_a_row = 0
        engine.state.optimizer_step = engine.state.iteration // self.window - self.skipped

    def _read_counts(self, engine: Engine) -> None:
        if isinstance(self.skipped, Tensor):
            self.skipped, engine.state.optimizer_step = int(self.skipped), int(engine.state.optimizer_step)
            if self.skipped:
                self._warn_of_skip(f"by iteration {engine.state.iteration}")

    def _save(self, engine: Engine) -> dict[str, Any]:
        self._read_counts(engine)
        state: dict[str, Any] = {"skipped": self.skipped} if self.skipped else {}
        if self.scaler:
            state["scaler"] = self.scaler.state_dict()
        if engine.state.iteration % self.window:
            gradients = [parameter.grad for parameter in self._parameters()]
            state["gradients"] = [None if grad is None else grad.detach().to("cpu", copy=True) for grad in gradients]
            if self._window_level:
                state["spoiled"] = True
        return state

    def _load(self, engine: Engine, state: Mapping[str, Any]) -> None:
        self.skipped = state.get("skipped", 0)
        self._count_updates(engine)
        self._window_level = torch.nan if "spoiled" in state else 0.0
        if self.scaler and "scaler" in state:
            self.scaler.load_state_dict(state["scaler"])
        self.optimizer.zero_grad()
        if "gradients" in state:
            for parameter, gradient in zip(self._parameters(), state["gradients"], strict=True):
                parameter.grad = None if gradient is None else gradient.to(parameter, copy=True)


def training_step_of(engine: Engine) -> TrainingStep | None:
    """The step of an engine that `create_supervised_trainer` made."""
    step = getattr(engine, "_process_function", None)
    return step if isinstance(step, TrainingStep) else None
