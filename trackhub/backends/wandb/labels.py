"""A run's labels, in W&B's own fields."""

from collections.abc import Mapping
from typing import Any

from trackhub.backends.failures import rejecting
from trackhub.backends.identity import WantedLabels
from trackhub.backends.names import safe_name, tag_names

LONGEST_PROJECT = 128
LONGEST_LABELS = {"name": 128, "group": 128, "job_type": 64}
FORBIDDEN_IN_PROJECT = r"[/\\#?%:]"


def project_name(project: str) -> str:
    """Return W&B's name for a project."""
    return safe_name(project, FORBIDDEN_IN_PROJECT, LONGEST_PROJECT)


def fitted(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the labels among the arguments of `wandb.init`, within the service's limits. It would refuse the run."""
    texts = {label: _fitted(label, arguments[label]) for label in LONGEST_LABELS if arguments.get(label)}
    return texts | {"tags": tag_names(arguments["tags"] or ()) or None}


def _fitted(label: str, text: object) -> str:
    return safe_name(str(text), r"\x00", LONGEST_LABELS[label])


def apply_labels(sdk_run: Any, wanted: WantedLabels) -> None:
    """Change the labels of a run of the SDK."""
    wanted = wanted._replace(tags=tag_names(wanted.tags), removed_tags=tag_names(wanted.removed_tags))
    with rejecting("W&B"):
        if wanted.name:
            sdk_run.name = _fitted("name", wanted.name)
        if wanted.notes is not None:
            sdk_run.notes = wanted.notes
        if wanted.tags or wanted.removed_tags:
            sdk_run.tags = wanted.tags_after(sdk_run.tags or ())
        # The SDK cannot move a run that has started to another project or group.
        for label in ("project", "group"):
            text = getattr(wanted, label)
            key = f"trackhub.{label}"
            if text is not None and (text != getattr(sdk_run, label) or key in sdk_run.config):
                sdk_run.config.update({key: text}, allow_val_change=True)
