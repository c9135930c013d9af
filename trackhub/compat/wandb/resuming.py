"""Where a run with an id is kept, and what it goes on from."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from trackhub.backends.names import safe_name
from trackhub.backends.wandb.config import nested
from trackhub.compat.wandb import errors
from trackhub.compat.wandb.settings import Start
from trackhub.compat.wandb.statistics import statistics_in
from trackhub.journal.folder import fetched
from trackhub.runs.loading import read_run
from trackhub.runs.overview_reader import read_overview
from trackhub.support.secrets import MASK

LONGEST_FOLDER_NAME = 200
RESUME_CHOICES = ("allow", "must", "never", "auto")
_AUTO_RESUME_NOTE = ".auto-resume"
_MOMENT = re.compile(r"(?P<id>[^?]+)\?_step=(?P<step>[0-9]+)")


class Moment(NamedTuple):
    """A step of a run."""

    id: str
    step: int


def parse_moment(text: str, option: str) -> Moment:
    """Parse W&B's `ID?_step=N`."""
    found = _MOMENT.fullmatch(text)
    if found is None:
        raise errors.UsageError(f"{option} must have the form 'ID?_step=N', not {text!r}")
    return Moment(found["id"], int(found["step"]))


def parse_resume(resume: bool | str | None) -> str | None:
    """Return one of `RESUME_CHOICES`, or None."""
    if resume is True:
        return "auto"
    if resume and resume not in RESUME_CHOICES:
        raise errors.UsageError(f"resume must be one of {', '.join(RESUME_CHOICES)}, not {resume!r}")
    return resume or None


def folder_name(text: str) -> str:
    """Return a project or an id as one part of a path."""
    return safe_name(text, r'[\x00-\x1f/\\:*?"<>|]|^\.', LONGEST_FOLDER_NAME)


def has_died(run_dir: Path) -> bool:
    """Return whether a folder holds a run that failed or was killed."""
    folder = fetched(run_dir, or_nothing=True)
    return folder.is_run() and read_overview(folder).status in ("failed", "killed")


def unfinished_id(project_folder: Path) -> str | None:
    """Return the id of the project's last run with `resume="auto"`, if that has died."""
    with suppress(OSError, ValueError):
        run_id = (project_folder / _AUTO_RESUME_NOTE).read_text("utf-8")
        if has_died(project_folder / folder_name(run_id)):
            return run_id
    return None


def has_generated_id(run_dir: Path) -> bool:
    """Return whether `init` has made up the id of the run in this folder."""
    folder = fetched(run_dir, or_nothing=True)
    return folder.is_run() and any(each.options.get("is_id_generated") for each in folder.read_manifest().backends)


def note_for_auto_resume(project_folder: Path, run_id: str) -> None:
    """Let `unfinished_id` find this run."""
    (project_folder / _AUTO_RESUME_NOTE).write_text(run_id, "utf-8")


def take_up_folder(start: Start, run_dir: Path, *, is_named: bool) -> dict[str, Any]:
    """Go on from the run in a folder, and return its config. Its labels stay, unless `init` was given others."""
    run = read_run(run_dir)
    curves = {key: series for key, series in run.scalars.items() if not key.startswith("system/")}
    steps = [int(series.steps[-1]) for series in curves.values()]
    for kind in (run.texts, run.histograms, run.images, run.tables, run.audio, run.videos):
        steps += [records[-1].step for records in kind.values()]
    start.resumed, start.step = True, max(steps, default=-1) + 1
    start.name = start.name if is_named else run.name
    start.group = start.group or run.group
    start.notes = start.notes or run.notes
    start.tags = start.tags or tuple(run.tags)
    texts = {key.removeprefix("summary."): text for key, text in run.params.items() if key.startswith("summary.")}
    start.summary = {key: float(series.values[-1]) for key, series in curves.items()} | run.summary | texts
    start.set_by_hand, start.statistics = tuple(run.summary), statistics_in(run)
    # The script must not be handed a mask for a secret.
    params = {key: value for key, value in run.params.items() if MASK not in str(value)}
    return nested({key: value for key, value in params.items() if not key.startswith(("summary.", "artifacts."))}, ())


def take_up_sdk_run(start: Start, sdk_run: Any) -> dict[str, Any]:
    """Go on from a run that only W&B has, and return its config."""
    start.resumed = True
    start.summary = {key: value for key, value in sdk_run.summary._as_dict().items() if key != "_wandb"}
    last_step = start.summary.get("global_step")  # W&B's own step only counts the rows that trackhub has sent.
    start.step = int(last_step) + 1 if isinstance(last_step, int | float) else sdk_run.step
    return dict(sdk_run.config)
