"""Engines that train and evaluate a model on batches of `(x, y)`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

from trackhub.engine.engine import Engine
from trackhub.engine.events import Events
from trackhub.support.arguments import refuse_text
from trackhub.training.deterministic.engine import DeterministicEngine
from trackhub.training.metrics.base import as_metric, unchanged
from trackhub.training.metrics.means import loss_contexts
from trackhub.training.metrics.padding import padding_of
from trackhub.training.supervised.forward import Device, Forward, call_model, move_pair
from trackhub.training.supervised.step import StepEvents, TrainingStep
from trackhub.training.supervised.windows import Windows

__all__ = ["StepEvents", "create_supervised_evaluator", "create_supervised_trainer"]


def detached_loss(x: Any, y: Any, y_pred: Any, loss: Tensor) -> Tensor:
    """The trainer's default `output_transform`."""
    # A model that is compiled to CUDA graphs writes its next result to the same memory.
    return loss.detach() if loss.is_cpu else loss.detach().clone()


def prediction_and_target(x: Any, y: Any, y_pred: Any) -> tuple[Any, Any]:
    """The evaluator's default `output_transform`."""
    return y_pred, y


def create_supervised_trainer(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss_fn: Callable[[Any, Any], Tensor],
    device: Device = None,
    non_blocking: bool | None = None,
    prepare_batch: Callable[..., Any] = move_pair,
    model_transform: Callable[[Any], Any] = unchanged,
    output_transform: Callable[[Any, Any, Any, Tensor], Any] = detached_loss,
    deterministic: bool = False,
    amp_mode: str | None = None,
    scaler: bool | GradScaler = False,
    gradient_accumulation_steps: int = 1,
    model_fn: Callable[[nn.Module, Any], Any] = call_model,
    *,
    amp_dtype: torch.dtype | None = None,
    max_grad_norm: float | None = None,
    max_grad_value: float | None = None,
    skip_nonfinite: bool = False,
    prefetch: bool = False,
    needs_closure: bool | None = None,
    update_at_epoch_end: bool = False,
) -> Engine:
    """Return an engine that trains `model` and fires `StepEvents`. Its output is the batch's loss, detached.

    Batches are moved to `device`; the model is not. A step waits for the device only with a `scaler` or
    `skip_nonfinite`, and then not if the optimizer is fused and OPTIMIZER_STEP_COMPLETED has no handler.
    """
    refuse_text(max_grad_norm=max_grad_norm, max_grad_value=max_grad_value)
    steps = gradient_accumulation_steps
    if not isinstance(steps, int) or steps < 1:
        raise ValueError(f"gradient_accumulation_steps must be an integer from 1 up, not {steps!r}")
    for name, limit in (("max_grad_norm", max_grad_norm), ("max_grad_value", max_grad_value)):
        if limit is not None and not limit > 0:
            raise ValueError(f"{name} must be above 0, or None for no clipping, not {limit}")
    forward = Forward(
        model=model,
        training=True,
        device=device,
        non_blocking=non_blocking,
        prefetch=prefetch,
        prepare_batch=prepare_batch,
        model_fn=model_fn,
        model_transform=model_transform,
        amp_mode=amp_mode,
        amp_dtype=amp_dtype,
    )
    if scaler and not forward.uses_amp:
        raise ValueError("a scaler is for mixed precision; also pass amp_mode='amp' or amp_dtype=torch.float16")
    grad_scaler = GradScaler(forward.device_type) if scaler is True else scaler or None
    step = TrainingStep(
        forward=forward,
        optimizer=optimizer,
        loss_fn=loss_fn,
        output_transform=output_transform,
        scaler=grad_scaler if grad_scaler and grad_scaler.is_enabled() else None,
        windows=Windows(steps, per_epoch=bool(update_at_epoch_end)),
        max_grad_norm=max_grad_norm,
        max_grad_value=max_grad_value,
        skip_nonfinite=skip_nonfinite,
        needs_closure=needs_closure,
    )
    trainer = DeterministicEngine(step) if deterministic else Engine(step)
    step.attach(trainer)
    if grad_scaler:
        trainer.state.scaler = grad_scaler
    return trainer


def create_supervised_evaluator(
    model: nn.Module,
    metrics: Mapping[str, Any] | None = None,
    device: Device = None,
    non_blocking: bool | None = None,
    prepare_batch: Callable[..., Any] = move_pair,
    model_transform: Callable[[Any], Any] = unchanged,
    output_transform: Callable[[Any, Any, Any], Any] = prediction_and_target,
    amp_mode: str | None = None,
    model_fn: Callable[[nn.Module, Any], Any] = call_model,
    *,
    amp_dtype: torch.dtype | None = None,
    prefetch: bool = False,
) -> Engine:
    """Return an engine that runs `model` without gradients. `metrics` names trackhub or torchmetrics metrics."""
    forward = Forward(
        model=model,
        training=False,
        device=device,
        non_blocking=non_blocking,
        prefetch=prefetch,
        prepare_batch=prepare_batch,
        model_fn=model_fn,
        model_transform=model_transform,
        amp_mode=amp_mode,
        amp_dtype=amp_dtype,
    )

    def evaluate(engine: Engine, batch: Any) -> Any:
        padding = padding_of(engine.state)
        if padding is not None:
            padding.remove_from_batch(engine.state)
            batch = engine.state.batch
        with torch.no_grad():
            x, y = forward.prepare(batch)
            y_pred, _ = forward.predict(x)
            return output_transform(x, y, y_pred)

    evaluator = Engine(evaluate)
    if forward.uses_amp:
        loss_contexts[evaluator] = forward.autocast
    evaluator.add_event_handler(Events.EPOCH_STARTED, forward.set_mode)
    for name, metric in (metrics or {}).items():
        as_metric(metric).attach(evaluator, name)
    return evaluator
