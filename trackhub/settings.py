"""The user's defaults: from the environment, then a project's `trackhub.toml`, then the user's own."""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import platformdirs

from trackhub.support import script
from trackhub.support.notices import WarnOnce, tell
from trackhub.support.paths import user_path
from trackhub.support.secrets import NOT_SECRETS_VARIABLE, SECRETS_VARIABLE
from trackhub.support.suggestions import hint
from trackhub.support.urls import local_path, url_of

FILE_NAME = "trackhub.toml"
PREFIX = "TRACKHUB_"
DEFAULTS: dict[str, Any] = {
    "root": "runs",
    "project": None,
    "backends": (),
    "delivery": "thread",
    "provenance": True,
    "console": True,
}
FILE_KEYS = (*DEFAULTS, "options", "trusted")
VARIABLES = (*(PREFIX + key.upper() for key in DEFAULTS), "TRACKHUB_RUN_DIR", SECRETS_VARIABLE, NOT_SECRETS_VARIABLE)
DELIVERY_MODES = ("thread", "process", "manual")
SHARINGS = {"true": True, "1": True, "on": True, "false": False, "0": False, "off": False, "shared": "shared"}

Sharing = bool | Literal["shared"]
"""Whether something private is recorded, and whether it also goes to the trackers."""

_LOCAL_URI = re.compile(r"(?P<scheme>sqlite:///|file:|)(?!databricks)(?P<path>[^/:][^:]*)")
_warn = WarnOnce()
_announced: set[Path] = set()


class Setting(NamedTuple):
    """A value, and the file or the variable that gave it."""

    value: Any
    source: str


@dataclass
class Settings:
    """The settings in force. `options` has each backend's by name, whether or not `backends` chooses it."""

    root: Setting
    project: Setting
    backends: Setting
    delivery: Setting
    provenance: Setting
    console: Setting
    options: dict[str, dict[str, Setting]]

    @property
    def root_folder(self) -> Path:
        """Where new runs go."""
        return local_path(self.root.value, "root")

    def options_of(self, backend: str) -> dict[str, Any]:
        """Return the values of a backend's options."""
        return {key: setting.value for key, setting in self.options.get(backend, {}).items()}


@dataclass
class _File:
    """What one file says, checked."""

    values: dict[str, Setting] = field(default_factory=dict)
    options: dict[str, dict[str, Setting]] = field(default_factory=dict)
    trusted: list[Path] = field(default_factory=list)


def read_settings() -> Settings:
    """Read the settings as they are now. A mistake raises a `ValueError` that names its file or variable."""
    users = _read_file(user_file())
    path = _project_file()
    projects = _read_file(path) if path and _is_trusted(path, users.trusted) else _File()
    values = {key: Setting(value, "default") for key, value in DEFAULTS.items()}
    values |= users.values | projects.values | _read_environment()
    options = {}
    for backend in users.options | projects.options:
        merged = users.options.get(backend, {}) | projects.options.get(backend, {})
        options[backend] = {key: _trackers_variable(backend, key) or setting for key, setting in merged.items()}
    return Settings(**values, options=options)


def user_file() -> Path:
    """Return where the user's own settings are, or would be."""
    return platformdirs.user_config_path("trackhub") / FILE_NAME


def _project_file() -> Path | None:
    """Return the nearest file in or above the working directory, or else a place that a tuner has taken us from."""
    main = script.users_script()
    places = (
        script.working_directory(),
        os.environ.get("TUNE_ORIG_WORKING_DIR"),  # Ray's workers run none of the user's scripts.
        script.FIRST_DIRECTORY,
        main and os.path.dirname(os.path.realpath(main)),
    )
    candidates = (folder / FILE_NAME for place in places if place for folder in (Path(place), *Path(place).parents))
    return next(filter(os.path.isfile, candidates), None)


def _is_trusted(path: Path, trusted: list[Path]) -> bool:
    """Return whether a project's file may be obeyed. Anyone can leave one in a shared folder above ours."""
    if not hasattr(os, "geteuid"):
        return True
    strangers = {path.lstat().st_uid, path.stat().st_uid} - {0, os.geteuid()}
    if not strangers or any(path.is_relative_to(folder.resolve()) for folder in trusted):
        return True
    if path not in _announced:
        _announced.add(path)
        tell(
            f"{path} is ignored: it belongs to another user, and could redirect your runs and tokens. To use it, put "
            f"trusted = [{str(path.parent)!r}] at the top of {user_file()}"
        )
    return False


def _read_environment() -> dict[str, Setting]:
    known = [name.removeprefix(PREFIX) for name in VARIABLES]
    for name in list(os.environ):
        if name.upper().startswith(PREFIX) and name not in VARIABLES:
            # The shared prefix would make every name look near.
            advice = re.sub(r"\b(?=[A-Z]{3})", PREFIX, hint(name[len(PREFIX) :], known))
            _warn(f"the environment variable {name} is no setting, and is ignored{advice}")
    values = {}
    for key in DEFAULTS:
        name = PREFIX + key.upper()
        text = os.environ.get(name)
        if text or (key == "backends" and text is not None):  # An empty list of backends is a choice.
            try:
                values[key] = Setting(_checked(key, text, Path()), name)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
    return values


def _trackers_variable(backend: str, option: str) -> Setting | None:
    """Return what a variable such as `WANDB_MODE` says in the place of a file's option."""
    name = f"{backend}_{option}".upper()
    return Setting(os.environ[name], name) if os.environ.get(name) else None


def _read_file(path: Path) -> _File:
    if not os.path.isfile(path):
        return _File()
    try:
        return _parse(tomllib.loads(path.read_text("utf-8-sig")), path)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as that") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    except (ValueError, OSError) as error:
        raise ValueError(f"{path}: {error}") from None


def _parse(document: Mapping[str, Any], path: Path) -> _File:
    file = _File()
    for key, value in document.items():
        if key not in FILE_KEYS:
            advice = hint(key, FILE_KEYS)
            if isinstance(value, dict) and "did you mean" not in advice:
                advice += f". A backend's options go under [backends.{key}]"
            raise ValueError(f"there is no setting {key!r}{advice}")
        if key in DEFAULTS:
            file.values[key] = Setting(_checked(key, value, path.parent), str(path))
        if key == "trusted":
            file.trusted = [_path_from(path.parent, folder, key) for folder in _texts(key, value)]
        if key == "options" or (key == "backends" and isinstance(value, dict)):
            for backend, options in _table(key, value).items():
                settings = file.options.setdefault(backend, {})
                for option, given in _table(f"{key}.{backend}", options).items():
                    settings[option] = Setting(given, str(path))
    return file


def _checked(key: str, value: Any, folder: Path) -> Any:
    """Return a setting's value in the form that is used. Relative paths start at `folder`."""
    if key == "backends":
        names = list(value) if isinstance(value, dict) else _texts(key, value)
        return tuple(" ".join(names).replace(",", " ").split())
    if key in ("provenance", "console"):
        word = str(value).strip().lower()
        if word not in SHARINGS:
            raise ValueError(f'{key} must be true, false or "shared", not {value!r}')
        return SHARINGS[word]
    if not isinstance(value, str):
        raise ValueError(f"{key} must be text in quotes, not {type(value).__name__}")
    if key == "root":
        if not value.strip():
            raise ValueError("root is empty: name a folder, or leave the setting out")
        return url_of(local_path(value, key)) or str(_path_from(folder, value, key))
    if key == "project":
        return value.strip() or None
    mode = value.strip().lower()
    if mode not in DELIVERY_MODES:
        raise ValueError(f"there is no delivery {value!r}{hint(value, DELIVERY_MODES)}")
    return mode


def _texts(key: str, value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise ValueError(f"{key} must be a list of texts in quotes")
    return items


def _table(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{key} must be a backend's options, under a heading such as [backends.mlflow]")
    return value


def _path_from(folder: Path, text: str, option: str) -> Path:
    user_path(text, option)  # Refuses a URL.
    return user_path(folder / os.path.expanduser(text), option)


def anchored(option: str, setting: Setting, *, is_uri: bool) -> Setting:
    """Return a path, or a URI that may be a local one, made to start at the folder of the file that gave it."""
    value, file = setting.value, Path(setting.source)
    if not isinstance(value, str) or not value or file.name != FILE_NAME:
        return setting
    if is_uri:
        uri = _LOCAL_URI.fullmatch(value)
        if uri:
            value = uri["scheme"] + str(_path_from(file.parent, uri["path"], option))
    elif "://" not in value:
        value = str(_path_from(file.parent, value, option))
    return Setting(value, setting.source)
