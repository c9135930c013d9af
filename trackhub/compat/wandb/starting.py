"""`wandb.init`."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from trackhub.backends.options import tag_list
from trackhub.capture.configs import settings_in
from trackhub.compat.named_folder import free_named_folder
from trackhub.compat.takeover import take_all
from trackhub.compat.wandb import errors, resuming, runs
from trackhub.compat.wandb.mappings import Config
from trackhub.compat.wandb.real import backend_names, unsupported
from trackhub.compat.wandb.real_run import sdk_run_of, share_sdk_run
from trackhub.compat.wandb.runs import Run
from trackhub.compat.wandb.settings import Start
from trackhub.compat.wandb.util import generate_id
from trackhub.distributed import get_rank, get_world_size
from trackhub.journal.folder import fetched
from trackhub.journal.writer import FolderInUseError
from trackhub.loggers.base import Opening
from trackhub.loggers.door import open_logger, session_of
from trackhub.loggers.hub import HubLogger, RunOptions
from trackhub.settings import DEFAULTS, read_settings
from trackhub.support.notices import warn
from trackhub.support.paths import StrPath, user_path
from trackhub.support.script import users_script

DEFAULT_PROJECT_FOLDER = "uncategorized"
DEFAULTS_FILE = "config-defaults.yaml"
MODES = ("online", "offline", "disabled", "shared")
FORMER_MODES = {"run": "online", "dryrun": "offline"}
SHORTER_VARIABLES = {"run_name": "NAME", "run_notes": "NOTES", "run_job_type": "JOB_TYPE", "root_dir": "DIR"}
"""Any other setting's variable is `WANDB_` and its name."""

early_config: list[Any] = []
"""What a script has assigned to `wandb.config` while there was no run. The next run takes it."""


def init(
    entity: str | None = None,
    project: str | None = None,
    dir: StrPath | None = None,
    id: str | None = None,
    name: str | None = None,
    notes: str | None = None,
    tags: Sequence[str] | None = None,
    config: Any = None,
    config_exclude_keys: Sequence[str] | None = None,
    config_include_keys: Sequence[str] | None = None,
    allow_val_change: bool | None = None,
    group: str | None = None,
    job_type: str | None = None,
    mode: str | None = None,
    force: bool | None = None,
    reinit: bool | str | None = None,
    resume: bool | str | None = None,
    resume_from: str | None = None,
    fork_from: str | None = None,
    save_code: bool | None = None,
    tensorboard: bool | None = None,
    sync_tensorboard: bool | None = None,
    monitor_gym: bool | None = None,
    settings: Any = None,
    anonymous: str | None = None,
) -> Run:
    """Start or resume a run with the arguments and `WANDB_*` variables of W&B's `init`.

    Its folder is `TRACKHUB_RUN_DIR`, or else `<root>/<project>/<id>`.
    """
    take_all()
    given = partial(_given, settings)
    previous = runs.current
    if previous is not None and previous._pid == os.getpid() and reinit != "create_new":
        if _keeps_previous(previous, reinit):
            return previous
        previous.finish()

    rewind = resuming.parse_moment(resume_from, "resume_from") if resume_from else None
    resume = (
        "must"
        if rewind
        else resuming.parse_resume(resume or _setting(settings, "resume") or os.environ.get("WANDB_RESUME"))
    )
    project = given("project", project) or read_settings().project.value
    project_folder = _root(given("root_dir", dir)) / resuming.folder_name(project or DEFAULT_PROJECT_FOLDER)
    id = rewind.id if rewind else given("run_id", id)
    named_folder = free_named_folder()
    is_known_by_folder = id is None and named_folder is not None
    if named_folder is not None and id is None:
        id = named_folder.name
        resume = "allow" if resume and resuming.has_died(named_folder) else None
    elif id is None and resume == "auto":
        id = resuming.unfinished_id(project_folder)
    is_id_generated = id is None
    id = id or generate_id()
    if resume:  # A script that goes on with the id which it was given has not chosen that.
        is_id_generated |= resuming.has_generated_id(project_folder / resuming.folder_name(id))
    name = given("run_name", name)
    start = Start(
        id=id,
        name=name or id,
        project=project,
        entity=given("entity", entity),
        group=given("run_group", group),
        job_type=given("run_job_type", job_type),
        notes=given("run_notes", notes),
        tags=tuple(tag_list(tags or _setting(settings, "run_tags") or os.environ.get("WANDB_TAGS"), separator=",")),
        mode=_mode(given("mode", mode) or "online"),
        syncs_tensorboard=bool(sync_tensorboard or tensorboard),
    )
    values = _config_values(config, config_include_keys, config_exclude_keys)
    fork = resuming.parse_moment(fork_from, "fork_from") if fork_from else None
    parent = None
    if fork is not None and start.mode != "disabled":
        start.step, parent = fork.step + 1, _parent_folder(fork, project_folder)

    if start.mode == "disabled":
        run = Run._started(open_logger([], {}, Opening("no rank")), start, Config(values))
    else:
        sdk_options = {"dir": dir, "force": force, "monitor_gym": monitor_gym, "settings": settings}
        sdk_options["is_id_generated"] = is_id_generated
        sdk_options["fork_from"] = None if parent else fork_from
        sdk_options["id"] = None if is_known_by_folder else id  # Other jobs' folders may have the same name.
        run_dir = named_folder or project_folder / resuming.folder_name(id)
        open_run = partial(_open, start, values, sdk_options, rewind=rewind, is_named=name is not None)
        is_shared = start.mode == "shared"
        try:
            is_guest = is_shared and _setting(settings, "x_primary") is False
            run = _join(start, run_dir, values) if is_guest else open_run(run_dir, resume)
        except FolderInUseError:
            if is_shared:
                return _make_current(_join(start, run_dir, values), reinit)
            if get_world_size() == 1:
                raise
            start.id = sdk_options["id"] = f"{generate_id() if is_known_by_folder else id}-rank{get_rank()}"
            warn(f"another rank records the run {id}, so this one is {start.id}; call wandb.init on one rank alone")
            run = open_run(project_folder / resuming.folder_name(start.id), "allow")
    if session_of(run.logger) is not None:
        if fork is not None and parent is not None and not start.resumed:
            run.logger.rewind(fork.step, parent=parent)
        if resume == "auto" and named_folder is None:
            resuming.note_for_auto_resume(project_folder, id)
        script = users_script() if save_code else None
        if script and os.path.isfile(script):
            run.logger.log_artifact(script, name=f"code/{os.path.basename(script)}")
    return _make_current(run, reinit)


def _parent_folder(fork: resuming.Moment, project_folder: Path) -> Path | None:
    """Return the folder of the run to fork, or None if only W&B can know that run."""
    path = project_folder / resuming.folder_name(fork.id)
    if fetched(path).is_run():
        return path
    if "wandb" not in backend_names():
        raise errors.UsageError(f"there is no run {fork.id} to fork: {path} holds none")
    return None


def _make_current(run: Run, reinit: bool | str | None) -> Run:
    if reinit != "create_new":
        runs.current = run
        with suppress(IndexError, TypeError):
            run.config.setdefaults(early_config.pop())
        for part in ("run", "config", "summary"):  # What a script has assigned would hide the new run's.
            vars(sys.modules["trackhub.compat.wandb"]).pop(part, None)
    return run


def _join(start: Start, run_dir: Path, values: dict[str, Any]) -> Run:
    """Log into a run that another job owns, from its latest step on."""
    options = RunOptions(run_dir=run_dir, name=start.name, if_exists="join")
    logger = open_logger([], options, Opening("any rank"))
    session = session_of(logger)
    start.step = (session and session.steps.highest_so_far) or 0
    return Run._started(logger, start, _logged_config(logger, values))


def _open(
    start: Start,
    values: dict[str, Any],
    sdk_options: dict[str, Any],
    run_dir: Path,
    resume: str | None,
    *,
    rewind: resuming.Moment | None,
    is_named: bool,
) -> Run:
    """Open the run's logger, and take over what an earlier attempt has left."""
    names = backend_names()
    exists = fetched(run_dir, or_nothing=True).has_had_owner()
    if resume == "never" and exists:
        raise errors.UsageError(f"the run {start.id} exists already, in {run_dir}, and resume is 'never'")
    if resume == "must" and not exists and "wandb" not in names:
        raise errors.UsageError(f"there is no run {start.id} to resume: {run_dir} holds none")
    if resume and exists:
        values = resuming.take_up_folder(start, run_dir, is_named=is_named) | values
    if sdk_options["monitor_gym"] and "wandb" not in names:
        warn(unsupported("monitor_gym"))

    sdk_options |= {"entity": start.entity, "project": start.project, "job_type": start.job_type}
    sdk_options["mode"] = start.mode if start.mode == "offline" else None
    if resume == "must" and not exists:  # Only W&B can know the run, and it refuses if it does not.
        sdk_options["resume"] = "must"
    elif resume == "allow" and not exists and start.mode != "offline":
        sdk_options["resume"] = "allow"
    given = {option: value for option, value in sdk_options.items() if value}
    job_tags = [f"job_type={start.job_type}"] if start.job_type and "wandb" not in names else []
    options = RunOptions(
        run_dir=run_dir,
        name=start.name,
        project=start.project,
        group=start.group,
        notes=start.notes,
        tags=[*start.tags, *job_tags],
        if_exists="continue" if resume else None,
        system_metrics=not _setting(sdk_options["settings"], "x_disable_stats"),
        console=False if _given(sdk_options["settings"], "console") == "off" else None,
    )
    # As in W&B, the script chooses the rank: a pipeline's loss is known on its last rank alone.
    opening = Opening("any rank", uses_sdk="wandb" in names, prepare=partial(share_sdk_run, values))
    logger = open_logger({name: given if name == "wandb" else {} for name in names}, options, opening)
    sdk_run = sdk_run_of(logger)
    if sdk_run is not None and sdk_options["id"] is None:
        start.id = sdk_run.id
    if sdk_run is not None and sdk_run.resumed and not exists:  # It was begun on another disk, or without trackhub.
        values = resuming.take_up_sdk_run(start, sdk_run) | values
    if rewind is not None:
        logger.rewind(rewind.step)
        start.step = rewind.step + 1
    return Run._started(logger, start, _logged_config(logger, values))


def _logged_config(logger: HubLogger, values: dict[str, Any]) -> Config:
    sdk_run = sdk_run_of(logger)
    config = Config({}, logger.log_params)
    if sdk_run is not None and sdk_run.sweep_id:
        config._lock(dict(sdk_run.config))
    config.update(values)
    return config


def _keeps_previous(previous: Run, reinit: bool | str | None) -> bool:
    """Return whether `init` hands back the open run. By default it does so in a script, and not in a notebook."""
    if reinit in (None, "default"):
        is_next_trial = os.environ.get("WANDB_RUN_ID", previous.id) != previous.id
        return "ipykernel" not in sys.modules and not is_next_trial
    return reinit in (False, "return_previous")


def _given(settings: Any, name: str, argument: StrPath | None = None) -> str | None:
    """Return an argument of `init`, or else the setting of this name, or else its variable."""
    variable = f"WANDB_{SHORTER_VARIABLES.get(name, name.upper())}"
    given = argument or _setting(settings, name) or os.environ.get(variable)
    return str(given) if given else None


def _setting(settings: Any, name: str) -> Any:
    """Return what the script has set. The real class also has defaults, which must not hide the variables."""
    if isinstance(settings, Mapping):
        return settings.get(name)
    return getattr(settings, name, None) if name in getattr(settings, "model_fields_set", [name]) else None


def _mode(mode: str) -> str:
    mode = FORMER_MODES.get(mode, mode)
    if mode not in MODES:
        raise errors.UsageError(f"mode must be 'online', 'offline', 'shared' or 'disabled', not {mode!r}")
    return mode


def _root(folder: str | None) -> Path:
    """Return the root of the settings. Where that is left at its default, it lies in W&B's `dir`, if one is given."""
    settings = read_settings()
    if folder and settings.root.source == "default":
        return user_path(folder, "dir") / str(DEFAULTS["root"])
    return settings.root_folder


def _config_values(config: Any, included: Sequence[str] | None, excluded: Sequence[str] | None) -> dict[str, Any]:
    if isinstance(config, str | os.PathLike):
        values = _read_config_file(config)
    else:
        values = {} if config is None else dict(settings_in(config))
    values = {
        key: value for key, value in values.items() if key in (included or values) and key not in (excluded or ())
    }
    return (_read_config_file(DEFAULTS_FILE) if os.path.isfile(DEFAULTS_FILE) else {}) | values


def _read_config_file(path: StrPath) -> dict[str, Any]:
    """Read W&B's form of a config in YAML, where a setting may be a mapping with its `value` and a `desc`."""
    try:
        document = yaml.safe_load(user_path(path, "config").read_bytes()) or {}
    except yaml.YAMLError as error:
        raise errors.UsageError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(document, dict):
        raise errors.UsageError(f"{path} must hold a mapping of settings")
    document.pop("wandb_version", None)
    return {key: item.get("value", item) if isinstance(item, dict) else item for key, item in document.items()}
