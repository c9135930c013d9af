"""Holding an experiment's options to the schema, before anything is built."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from trackhub.options.conversion import NotUnderstood, convert
from trackhub.options.criteria import STOPPING, all_criteria
from trackhub.options.document import Document
from trackhub.options.files import INCLUDE
from trackhub.options.schema import FACTORY_SECTIONS, KEYS, SECTIONS, Key, names_in
from trackhub.options.trees import Tree, dotted, get, put
from trackhub.support.paths import user_path
from trackhub.support.secrets import MASK, Masker
from trackhub.support.suggestions import SURELY_A_SLIP, hint, nearest
from trackhub.support.trees import flattened
from trackhub.support.urls import local_path

FREE_SECTIONS = ("", "misc")
"""Users keep settings of their own here."""

_SLIP_IN_A_SHORT_NAME = SURELY_A_SLIP - 0.05  # Two swapped letters in four, as in `sede`.
_SAMPLE_SECRET = "q7Zk2Xv9Lm4Tb8Rw3Np6Hd5Y"


@dataclass(frozen=True, kw_only=True)
class CheckedOptions(Document):
    """An experiment's options, with the defaults filled in and each key of the schema converted to its type."""

    known: SimpleNamespace
    """The sections and keys of the schema, as attributes. A key that is left out is None."""
    run_dir: Path
    """`exp.dir`, as an absolute path. For a URL it is that of the local copy."""
    search_path: list[Path]
    """The absolute folders to look for factories in, in order."""

    def require(self, key: str, reason: str = "it is required") -> None:
        """Raise unless the key has a value."""
        if self.get(key) in (None, ""):
            raise self.mistake(key, f"{reason}, and has no value")


def check(options: Document) -> CheckedOptions:
    """Return the options of an experiment, or raise an `OptionsError` for the first mistake in them."""
    for section in ("", *SECTIONS):
        _check_names(options, section)
    _check_secrets(options)
    values = copy.deepcopy(options.values)
    for key, rule in KEYS.items():
        value = _checked_value(options, key, rule)
        if value is not None:
            put(values, key, value)
    known = _as_attributes(values, "")
    folders = [file.parent for file in options.sources.files]
    folders += [_path(options, "exp.import_path", folder) for folder in known.exp.import_path or ()]
    checked = CheckedOptions(
        values,
        options.written,
        options.sources,
        known=known,
        run_dir=_path(options, "exp.dir", known.exp.dir, local_path),
        search_path=[folder.resolve() for folder in (*folders, Path.cwd())],
    )
    _check_required(checked)
    all_criteria(checked)
    return checked


def _as_attributes(values: Tree, key: str) -> Any:
    if key in KEYS:
        return get(values, key)
    return SimpleNamespace(**{name: _as_attributes(values, dotted(key, name)) for name in names_in(key)})


def _check_required(options: CheckedOptions) -> None:
    options.require("exp.dir")
    options.require("dataset.import")
    if not (options.known.dataset.train_split or options.known.dataset.eval_split):
        raise options.mistake("dataset", "give a train_split, an eval_split or both")
    if options.get("engine.early_stopping"):
        for key in (STOPPING, "engine.early_stopping.patience", "dataset.eval_split"):
            options.require(key, "early stopping needs it")


def _check_names(options: Document, section: str) -> None:
    given = options.get(section)
    if given is None:
        return
    known = names_in(section)
    if not isinstance(given, dict):
        raise options.mistake(section, f"expected a section of keys, such as {', '.join(known[:3])}")
    takes_other_keys = section in (*FREE_SECTIONS, *FACTORY_SECTIONS) or given.get("import")
    left_out = [name for name in (*known, INCLUDE) if name not in given]
    for name in given:
        if name in known:
            continue
        key = dotted(section, name)
        if not takes_other_keys:
            raise options.mistake(key, f"there is no such option{hint(name, known)}")
        if not section and key.partition(".")[0] in SECTIONS:
            raise options.mistake(key, "a file nests its keys, one in the other; dots are for flags")
        if section in FREE_SECTIONS and nearest(name, left_out, _SLIP_IN_A_SHORT_NAME):
            raise options.mistake(key, f"there is no such option{hint(name, left_out)}")


def _check_secrets(options: Document) -> None:
    """Refuse a mask that stands where a secret would be masked, as in a run's saved options."""
    masker = Masker()
    for key, value in flattened(options.values):
        if not isinstance(value, str) or MASK not in value:
            continue
        filled = value.replace(MASK, _SAMPLE_SECRET)
        if masker.value(filled, key) != filled:
            raise options.mistake(key, f"its secret was not saved; give --{key}, or write ${{oc.env:NAME}} here")


def _checked_value(options: Document, key: str, rule: Key) -> Any:
    given = options.get(key)
    is_switched_off = given is False and rule.type is str  # As in `resume: false`.
    if given is None or is_switched_off:
        return rule.default
    try:
        value = convert(given, rule.type)
    except NotUnderstood as expected:
        advice = hint(given, ["true", "false"]) if rule.type is bool else ""
        raise options.mistake(key, f"expected {expected}, not {options.masker().value(given)!r}{advice}") from None
    if rule.least is not None and not value >= rule.least:  # NaN fails too.
        raise options.mistake(key, f"it must be {rule.least} or more, not {value}")
    if rule.choices and value not in rule.choices:
        raise options.mistake(key, f"it cannot be {value!r}{hint(value, rule.choices)}")
    return value


def _path(options: Document, key: str, value: object, as_path: Callable[[str, str], Path] = user_path) -> Path:
    try:
        return as_path(str(value), "it")
    except ValueError as error:
        raise options.mistake(key, str(error)) from None
