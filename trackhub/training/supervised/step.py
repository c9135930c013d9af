"""One training iteration: forward, backward and, at the end of an accumulation window, the update."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel

from trackhub.checkpoints.shard_detection import is_sharded_object, parameters_of, uses_fsdp1
from trackhub.distributed import all_meet, all_reduce, gather_objects, group_size, is_dtensor, next_key
from trackhub.engine.engine import Engine
from trackhub.engine.events import EventEnum, Events
from trackhub.support.notices import WarnOnce, warn
from trackhub.training.finite import nan_level, nan_level_of_all
from trackhub.training.supervised.forward import Forward
from trackhub.training.supervised.gradients import (
    copy_out_of_graphs,
    exchange_gradients,
    gradients_on_host,
    restore_gradients,
)
from trackhub.training.supervised.windows import Windows

MEETING_SECONDS = 20.0
"""How long a save inside a window waits for the other ranks' gradients."""


class StepEvents(EventEnum):
    """What a supervised trainer fires inside its step. The last is counted by `state.optimizer_step`."""

    FORWARD_COMPLETED = "forward_completed"
    """The loss is known, and its backward pass is yet to come."""
    BACKWARD_COMPLETED = "backward_completed"
    """The batch's gradients have been added, and are not yet clipped."""
    OPTIMIZER_STEP_COMPLETED = "optimizer_step_completed"
    """The weights have been updated. A skipped update fires nothing."""


FORWARD, BACKWARD, UPDATED = StepEvents
COUNTERS = {FORWARD: "iteration", BACKWARD: "iteration", UPDATED: "optimizer_step"}


@dataclass(kw_only=True, eq=False)
class TrainingStep:
    """The process function of a supervised trainer.

    A *window* is the iterations whose gradients add up to one update.
    """

    forward: Forward
    optimizer: torch.optim.Optimizer
    loss_fn: Callable[[Any, Any], Tensor]
    output_transform: Callable[[Any, Any, Any, Tensor], Any]
    scaler: GradScaler | None
    windows: Windows
    max_grad_norm: float | None
    max_grad_value: float | None
    skip_nonfinite: bool
    needs_closure: bool | None

    def __post_init__(self) -> None:
        if self.needs_closure is None:
            closure = inspect.signature(type(self.optimizer).step).parameters.get("closure")
            self.needs_closure = closure is not None and closure.default is closure.empty
        if self.needs_closure and (self.windows.size > 1 or self.scaler):
            name = type(self.optimizer).__name__
            raise ValueError(f"{name} evaluates the loss itself, so it works with neither accumulation nor a scaler")
        # These are tensors while only the device knows which updates it has skipped.
        self.skipped: Any = 0
        self.skipped_in_a_row: Any = 0
        self._window_level: float | Tensor = 0.0  # The `nan_level` of the window's losses and gradients.
        self._warn = WarnOnce()
        model: Any = self.forward.model
        # FSDP1's gradients are plain tensors that hold one shard, so only the model can find their whole norm.
        self._clip_shards = getattr(model, "clip_grad_norm_", None) if uses_fsdp1(model) else None
        # Should a window end early, only DDP's gradients can be exchanged after the backward pass.
        self._ddp = next((part for part in model.modules() if isinstance(part, DistributedDataParallel)), None)
        self._defers_exchange = hasattr(model, "no_sync") and (not self.windows.per_epoch or self._ddp is not None)
        self._length = self.windows.size  # Of the window under way.
        self._meeting_seconds = MEETING_SECONDS

    def attach(self, engine: Engine) -> None:
        """Give the engine that calls this step its events, counters and saved state."""
        engine.register_events(*StepEvents, event_to_attr=COUNTERS)
        self._forward_handlers = engine._handlers_of(FORWARD)
        self._backward_handlers = engine._handlers_of(BACKWARD)
        self._update_handlers = engine._handlers_of(UPDATED)
        engine.add_event_handler(Events.STARTED, self._count_updates)
        if self.windows.per_epoch:
            engine.add_event_handler(Events.TERMINATE_SINGLE_EPOCH | Events.EPOCH_COMPLETED, self._end_window)
        if self.windows.size > 1:
            engine.add_event_handler(Events.EPOCH_COMPLETED | Events.COMPLETED, self._end_last_window)
        engine.add_event_handler(Events.EPOCH_COMPLETED | Events.TERMINATE, self._read_counts)
        engine.add_event_handler(Events.EPOCH_STARTED, self.forward.set_mode)
        engine.add_state_part(
            "step",
            partial(self._save, engine),
            partial(self._load, engine),
            is_complete=lambda: not self._has_flat_gradients(engine),
        )

    def __call__(self, engine: Engine, batch: Any) -> Any:
        state = engine.state
        windows = self.windows
        earlier_batches = windows.pending(state.iteration - 1)
        if windows.size > 1:
            self._set_length(windows.length(state), earlier_batches)
        ends_window = earlier_batches + 1 >= self._length
        if not earlier_batches:
            self.optimizer.zero_grad()
            self._window_level = 0.0
        x, y = self.forward.prepare(batch)
        fresh = () if ends_window else self._without_gradients()
        y_pred, loss = self._compute_gradients(engine, x, y, ends_window)
        if fresh:
            copy_out_of_graphs(fresh)
        updated = ends_window and self._update(engine, x, y, loss)
        output = state.output = self.output_transform(x, y, y_pred, loss)
        if ends_window:
            ends_epoch = windows.per_epoch and state.iteration - windows.origin == state.epoch_length
            if ends_epoch or self._length < windows.size:
                windows.end_at(state.iteration)
            self._announce_update(engine, updated)
        return output

    def _announce_update(self, engine: Engine, updated: bool | Tensor) -> None:
        if updated is True:
            self.skipped_in_a_row = 0
        elif updated is False:
            self._count_skip(True)
        else:
            self._count_skip(~updated)
        engine.state.optimizer_step = self.windows.ended(engine.state.iteration) - self.skipped
        if self._update_handlers.in_use and updated:
            self._read_counts(engine)
            engine.fire_event(UPDATED)

    def _set_length(self, length: int, batches: int) -> None:
        """Make the window's gradients a mean over `length` batches, also those of the `batches` that it has had."""
        if batches and length != self._length:
            for gradient in self._gradients():
                gradient.mul_(self._length / length)
        self._length = length

    def _end_last_window(self, engine: Engine) -> None:
        """Apply what is left when the run is over. One that was only stopped goes on inside its window."""
        if engine.last_event_name == Events.COMPLETED:
            is_over = not engine.should_terminate or getattr(engine.state, "stopped_early", False)
        else:
            is_over = engine._is_finished()
        if is_over and self.windows.pending(engine.state.iteration):
            self._end_window(engine)

    def _end_window(self, engine: Engine) -> None:
        """Apply a short window whose end could not be foreseen."""
        batches = self.windows.pending(engine.state.iteration)
        gradients = self._gradients()
        self.windows.end_at(engine.state.iteration)
        if not (batches and gradients):
            return
        if self._ddp is not None:
            exchange_gradients(self._parameters(), self._ddp.process_group)
        elif self._defers_exchange:
            warn(f"the last {batches} batches make no update: the model must know of a window's end beforehand")
            return
        self._set_length(batches, batches)
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        zero = torch.zeros((), device=gradients[0].device)  # In the place of the loss, which has been looked at.
        self._clip_gradients(engine, zero)
        event = engine.last_event_name
        self._announce_update(engine, self._update(engine, None, None, zero))
        engine.last_event_name = event  # The handlers after this one still belong to that event.

    def lasting_tensors(self, engine: Engine) -> list[Tensor]:
        """Return what later steps build on: a NaN in any of these never goes away."""
        weights = [weight for weight in self._parameters() if weight.requires_grad]
        is_inside_window = self.windows.pending(engine.state.iteration) != 0
        can_be_skipped = self.scaler or self.skip_nonfinite
        if is_inside_window and not can_be_skipped:
            return weights + self._gradients()
        return weights

    def _count_skip(self, was_skipped: bool | Tensor) -> None:
        # Arithmetic, since a branch on a tensor would wait for its device.
        self.skipped = self.skipped + was_skipped
        self.skipped_in_a_row = (self.skipped_in_a_row + 1) * was_skipped

    def _has_flat_gradients(self, engine: Engine) -> bool:
        """Return whether this is inside a window of FSDP1, whose gradients no checkpoint can hold."""
        is_inside_window = self.windows.pending(engine.state.iteration) != 0
        return is_inside_window and uses_fsdp1(self.optimizer) and is_sharded_object(self.optimizer)

    def _compute_gradients(self, engine: Engine, x: Any, y: Any, ends_window: bool) -> tuple[Any, Tensor]:
        statistics = self._copy_statistics() if self.skip_nonfinite else ()
        # DDP decides in the forward pass whether the backward pass exchanges gradients.
        if not ends_window and self._defers_exchange:
            with self.forward.model.no_sync():  # type: ignore[operator]
                y_pred, loss = self._forward_and_backward(engine, x, y)
        else:
            y_pred, loss = self._forward_and_backward(engine, x, y)
        if self.skip_nonfinite:
            self._note_loss(nan_level(loss), statistics)
        if ends_window and self.scaler:
            self.scaler.unscale_(self.optimizer)
        if self._backward_handlers.in_use:
            self._fire_with_output(engine, BACKWARD, x, y, y_pred, loss)
        if ends_window:
            self._clip_gradients(engine, loss)
        return y_pred, loss

    def _clip_gradients(self, engine: Engine, loss: Tensor) -> None:
        if self.max_grad_norm is not None:
            if self._clip_shards is None:
                engine.state.grad_norm = torch.nn.utils.clip_grad_norm_(self._parameters(), self.max_grad_norm)
            else:
                engine.state.grad_norm = self._clip_shards(self.max_grad_norm)
        if self.skip_nonfinite:
            self._window_level = self._window_level + nan_level_of_all([loss, *self._gradients()])
        if self.max_grad_value is not None:
            torch.nn.utils.clip_grad_value_(self._parameters(), self.max_grad_value)

    def _forward_and_backward(self, engine: Engine, x: Any, y: Any) -> tuple[Any, Tensor]:
        y_pred, loss = self.forward.predict(x, y, self.loss_fn)
        if self._forward_handlers.in_use:
            self._fire_with_output(engine, FORWARD, x, y, y_pred, loss)
        share = loss if self._length == 1 else loss / self._length
        if self.scaler:
            share = self.scaler.scale(share)
        share.backward()
        return y_pred, loss

    def _fire_with_output(self, engine: Engine, event: StepEvents, *results: Any) -> None:
        engine.state.output = self.output_transform(*results)
        engine.fire_event(event)
        engine.state.output = None  # An output tells a checkpoint that the step is whole.

    def _note_loss(self, level: float | Tensor, statistics: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Add a loss's `nan_level` to the window's, and put the batch norm statistics back if it is NaN."""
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
        """Step a fused optimizer that decides on the device whether to skip."""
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
                return self._compute_gradients(engine, x, y, ends_window=True)[1].detach()

        return closure

    def _parameters(self) -> list[Tensor]:
        return parameters_of(self.optimizer)

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._parameters() if parameter.grad is not None]

    def _without_gradients(self) -> list[Tensor]:
        return [parameter for parameter in self._parameters() if parameter.grad is None]

    def _copy_statistics(self) -> list[tuple[Tensor, Tensor]]:
        """Return each batch norm statistic with a copy. They change in the forward pass, even if no update follows."""
        layers = [layer for layer in self.forward.model.modules() if getattr(layer, "track_running_stats", False)]
        return [(statistic, statistic.clone()) for layer in layers for statistic in layer.buffers(recurse=False)]

    def _count_updates(self, engine: Engine) -> None:
        self.skipped = int(self.skipped) if engine.state.iteration else 0
        self.skipped_in_a_row = 0
        since_origin = engine.state.iteration - self.windows.origin
        longest = engine.state.epoch_length if self.windows.per_epoch else None
        if not 0 <= since_origin <= (longest or since_origin):  # The counters have been set anew.
            self.windows.infer(engine.state)
        engine.state.optimizer_step = self.windows.ended(engine.state.iteration) - self.skipped

    def _read_counts(self, engine: Engine) -> None:
        """Bring counts that only the device knows to the host, which waits for it."""
        if isinstance(self.skipped, Tensor):
            self.skipped = int(self.skipped)
            engine.state.optimizer_step = int(engine.state.optimizer_step)
            if self.skipped:
                self._warn_of_skip(f"by iteration {engine.state.iteration}")

    def _save(self, engine: Engine) -> dict[str, Any]:
        self._read_counts(engine)
        state: dict[str, Any] = {"skipped": self.skipped} if self.skipped else {}
        if self.scaler:
            state["scaler"] = self.scaler.state_dict()
        if self.windows.per_epoch or self.windows.origin or self._length != self.windows.size:
            state["windows"] = [self.windows.origin, self.windows.earlier, self._length]
        if self.windows.pending(engine.state.iteration):
            state |= self._saved_gradients(engine)
            if self._window_level:
                state["spoiled"] = True
        return state

    def _saved_gradients(self, engine: Engine) -> dict[str, Any]:
        """Return the gradients of the window so far, of which each rank has its own unless they are sharded."""
        if self._has_flat_gradients(engine):
            return {"lacks_gradients": True}
        if group_size() == 1 or (not self._defers_exchange and any(map(is_dtensor, self._parameters()))):
            return {"gradients": gradients_on_host(self._parameters())}
        # One rank may ask for the trainer's state by itself.
        if not all_meet(next_key(f"gradients/{engine.state.iteration}"), self._meeting_seconds):
            self._meeting_seconds = min(self._meeting_seconds, 1.0)
            return {"gradients": gradients_on_host(self._parameters()), "lacks_gradients": True}
        if self._ddp is None or engine._resumes_exactly:
            return {"gradients_by_rank": gather_objects(gradients_on_host(self._parameters()))}
        exchange_gradients(self._parameters(), self._ddp.process_group)  # It changes the update only by rounding.
        return {"gradients": gradients_on_host(self._parameters())}

    def _load(self, engine: Engine, state: Mapping[str, Any]) -> None:
        self.skipped = state.get("skipped", 0)
        self.windows.infer(engine.state)
        self._length = self.windows.size
        if "windows" in state:
            self.windows.origin, self.windows.earlier, self._length = state["windows"]
        self._count_updates(engine)
        self._window_level = torch.nan if "spoiled" in state else 0.0
        if self.scaler and "scaler" in state:
            self.scaler.load_state_dict(state["scaler"])
        self.optimizer.zero_grad()
        restore_gradients(self._parameters(), state)
        if "lacks_gradients" in state:
            warn(
                "the resume is not exact: the checkpoint fell inside an accumulation window, and lacks gradients, as "
                "it does under FullyShardedDataParallel or if one rank saved alone; "
                "save at multiples of gradient_accumulation_steps"
            )


def training_step_of(engine: Engine) -> TrainingStep | None:
    """Return the step of an engine that `create_supervised_trainer` made, or None for any other."""
    step = engine._process_function if isinstance(engine, Engine) else None
    return step if isinstance(step, TrainingStep) else None
