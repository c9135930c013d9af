"""Holding options to the layout, before anything is built."""

import copy
import re
from typing import Any, NamedTuple

from trackhub.experiment.files import INCLUDE, leaves
from trackhub.experiment.layout import FACTORY_SECTIONS, KEYS, SECTIONS, Key, as_kind, names_in
from trackhub.experiment.mistakes import SURELY_A_SLIP, hint, nearest
from trackhub.experiment.options import Options
from trackhub.support.secrets import MASK, Masker

FREE_SECTIONS = ("", "misc")
"""Users keep settings of their own here."""


class Criterion(NamedTuple):
    """What `loss:min` says, and the key that says it."""

    name: str
    mode: str
    key: str

    @property
    def checkpoint(self) -> str:
        return file_stem(f"best_{self.name}")


def file_stem(checkpoint: str) -> str:
    return re.sub(r"[^\w.@+-]", "_", checkpoint)


def checked(options: Options) -> Options:
    """The options with the defaults filled in and each known key of its type."""
    for section in ("", *SECTIONS):
        _check_names(options, section)
    _check_secrets(options)
    complete = copy.copy(options)
    complete._values = options.to_dict()
    for key, rule in KEYS.items():
        if (value := _checked_value(options, key, rule)) is not None:
            put(complete, key, value)
    for key in ("exp.dir", "dataset.import"):
        require(complete, key)
    if not (complete.get("dataset.train_split") or complete.get("dataset.eval_split")):
        raise options._mistake("dataset", "give a train_split, an eval_split or both")
    if complete.get("engine.early_stopping"):
        for key in ("engine.early_stopping.criterion", "engine.early_stopping.patience", "dataset.eval_split"):
            require(complete, key, "early stopping needs it")
    all_criteria(complete)
    return complete


def put(options: Options, key: str, value: Any) -> None:
    *path, name = key.split(".")
    section = options._values
    for part in path:
        section[part] = section.get(part) or {}
        section = section[part]
    section[name] = value


def require(options: Options, key: str, reason: str = "it is required") -> Any:
    if (value := options.get(key)) in (None, ""):
        raise options._mistake(key, f"{reason}, and has no value")
    return value


def criteria_at(options: Options, key: str) -> list[Criterion]:
    found: dict[str, Criterion] = {}
    for text in as_kind(options.get(key), list) or ():
        if isinstance(text, dict) and len(text) == 1:  # `- loss: min`, with a space.
            text = "{}:{}".format(*text.popitem())
        name, colon, mode = (part.strip() for part in str(text).rpartition(":"))
        if not name or mode not in ("min", "max"):
            name = name if colon else mode
            raise options._mistake(key, f"{text!r} must be '{name}:min' or '{name}:max'")
        criterion = Criterion(name, mode, key)
        if found.setdefault(criterion.checkpoint, criterion) != criterion:
            raise options._mistake(key, f"two criteria would share the checkpoint {criterion.checkpoint}")
    return list(found.values())


def all_criteria(options: Options) -> list[Criterion]:
    keys = ("engine.saving_criteria", "engine.early_stopping.criterion", "optimizer.lr_scheduler.criterion")
    return [criterion for key in keys for criterion in criteria_at(options, key)]


def _check_names(options: Options, section: str) -> None:
    given = options.get(section) if section else options
    if given is None:
        return
    if not isinstance(given, Options):
        raise options._mistake(section, f"expected a section of keys, such as {', '.join(names_in(section)[:3])}")
    known = names_in(section)
    is_open = section in (*FREE_SECTIONS, *FACTORY_SECTIONS) or given.get("import")
    for name in (name for name in given if name not in known):
        unused = [other for other in (*known, INCLUDE) if other not in given]
        if not is_open:
            raise given._mistake(name, f"there is no such option{hint(name, known)}")
        if not section and str(name).partition(".")[0] in SECTIONS:
            raise given._mistake(name, "a file nests its keys, one in the other; dots are for flags")
        if section in FREE_SECTIONS and nearest(name, unused, SURELY_A_SLIP - 0.05):
            raise given._mistake(name, f"there is no such option{hint(name, unused)}")


def _check_secrets(options: Options) -> None:
    masker = Masker()
    for key, value in leaves(options.to_dict()):
        if isinstance(value, str) and MASK in value:
            filled = value.replace(MASK, "x" * 20)
            if masker.value(filled, key) != filled:
                raise options._mistake(key, f"its secret was not saved; give --{key}, or write ${{oc.env:NAME}} here")


def _checked_value(options: Options, key: str, rule: Key) -> Any:
    value = options.get(key)
    if value is None or (value is False and rule.kind is str):  # As in `resume: false`.
        return rule.default
    try:
        value = as_kind(value.to_dict() if isinstance(value, Options) else value, rule.kind)
    except ValueError as expected:
        advice = hint(value, ["true", "false"]) if rule.kind is bool else ""
        raise options._mistake(key, f"expected {expected}, not {value!r}{advice}") from None
    if rule.least is not None and not value >= rule.least:
        raise options._mistake(key, f"it must be {rule.least} or more, not {value}")
    if rule.choices and value not in rule.choices:
        raise options._mistake(key, f"it cannot be {value!r}{hint(value, rule.choices)}")
    return value
