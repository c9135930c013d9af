"""What an experiment does differently when the user's factory has sharded the model."""

from torch import nn

from trackhub.checkpoints.shard_detection import uses_fsdp1
from trackhub.distributed import all_reduce, group_size, is_dtensor, is_fsdp2
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events
from trackhub.options.checks import CheckedOptions


def is_sharded(options: CheckedOptions, model: nn.Module) -> bool:
    """Return whether `fully_shard` has split the model. Raises for a split that would be trained wrongly."""
    if group_size() == 1 or not (uses_fsdp1(model) or any(map(is_dtensor, model.parameters()))):
        return False
    parts = filter(is_fsdp2, model.modules())
    covered = {parameter for part in parts for parameter in part.parameters()}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in covered:
            problem = f"each rank gets other data, so a sharded model must be all under fully_shard, and {name} is not"
            raise options.mistake("model", problem)
    return True


def even_out(evaluator: Engine) -> None:
    """Have ranks with fewer batches repeat their last, uncounted: every forward pass needs all of them."""
    missing = 0

    @evaluator.on(Events.STARTED)
    def count_missing() -> None:
        nonlocal missing
        length = evaluator.state.epoch_length or 0
        missing = all_reduce(length, "MAX") - length

    @evaluator.on(Events.ITERATION_COMPLETED)
    def repeat_last() -> None:
        if evaluator.state.iteration == evaluator.state.epoch_length:
            for _ in range(missing):
                evaluator._process_function(evaluator, evaluator.state.batch)
