"""Finding the functions that options name, and calling them with the arguments that they ask for."""

import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from trackhub.experiment.files import leaves
from trackhub.experiment.layout import as_kind, names_in
from trackhub.experiment.mistakes import SURELY_A_SLIP, hint, nearest
from trackhub.experiment.options import Options
from trackhub.support.secrets import Masker

Factory = Callable[..., Any]
_SIMPLE_KINDS: dict[object, type] = {
    spelling: kind for kind in (bool, int, float, str) for spelling in (kind, kind.__name__)
}


def import_folders(options: Options) -> dict[str, Path]:
    """For each top-level module that the options import and that is the user's own, the folder that holds it."""
    folders = _candidates(options)
    names = [str(value) for key, value in leaves(options.to_dict()) if key.endswith(".import") and value]
    found = {}
    for path in (name.partition(":")[0].split(".") for name in names):
        ends = (f"{path[0]}.py", f"{path[0]}/__init__.py", f"{'/'.join(path)}.py", f"{'/'.join(path)}/__init__.py")
        if folder := next((folder for folder in folders if any((folder / end).is_file() for end in ends)), None):
            found[path[0]] = folder
    return found


def _candidates(options: Options) -> list[Path]:
    given = [Path(str(folder)).expanduser() for folder in options.get("exp.import_path") or ()]
    return [folder.resolve() for folder in (*(file.parent for file in options._sources.files), *given, Path())]


@contextmanager
def importable(modules: Mapping[str, Path]) -> Iterator[None]:
    """Have the folders on `sys.path`, where loaders' workers need them too."""
    for top, folder in modules.items():
        origin = getattr(sys.modules.get(top), "__file__", None)
        if origin and Path(origin).resolve() not in (folder / f"{top}.py", folder / top / "__init__.py"):
            for name in [name for name in sys.modules if name.partition(".")[0] == top]:
                del sys.modules[name]  # It is another experiment's module of the same name.
    added = list(dict.fromkeys(map(str, modules.values())))
    sys.path[:0] = added
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for entry in added:
            if entry in sys.path:
                sys.path.remove(entry)


def imported(options: Options, section: str) -> Factory:
    """What a section's `import` names: `module:function`, or `module` for its `factory`."""
    key = f"{section}.import"
    path, _, name = options[key].partition(":")
    if not all(part.isidentifier() for part in path.split(".")) or path.endswith(".py"):
        raise options._mistake(key, f"write a module or module:function, as in models.resnet:build, not {path!r}")
    try:
        module = importlib.import_module(path)
    except ModuleNotFoundError as error:
        if not f"{path}.".startswith(f"{error.name}."):
            raise  # The module is there, and lacks something itself.
        parent, _, missing = str(error.name).rpartition(".")
        if callable(getattr(sys.modules.get(parent), missing, None)):
            raise options._mistake(key, f"a colon goes before the function: {parent}:{missing}") from None
        folders = getattr(sys.modules.get(parent), "__path__", []) if parent else map(str, _candidates(options))
        beside = [item.name for item in pkgutil.iter_modules(folders)]
        raise options._mistake(key, f"there is no module {error.name!r}{hint(missing, beside)}") from None
    factory: Factory = getattr(module, name or "factory", None)  # type: ignore[assignment]
    if not callable(factory):
        public = [other for other, item in vars(module).items() if callable(item) and not other.startswith("_")]
        raise options._mistake(key, f"{path} has no function {name or 'factory'!r}{hint(name, public)}")
    return factory


def built_in(options: Options, section: str, choices: Mapping[str, Factory], suffix: str = "") -> Factory:
    """What a section's `name` picks. Case, underscores and the `suffix` make no difference."""

    def simple(name: str) -> str:
        return name.lower().replace("_", "").removesuffix(suffix)

    if not (name := options.get(f"{section}.name")):
        raise options._mistake(section, "give the `name` of a built-in, or the `import` of your own factory")
    for known, factory in choices.items():
        if simple(known) == simple(name):
            return factory
    close = nearest(simple(name), map(simple, choices))
    advice = hint(next((known for known in choices if simple(known) == close), name), choices)
    raise options._mistake(f"{section}.name", f"there is no built-in {name!r}{advice}")


def bound(
    factory: Factory, options: Options, section: str, offered: Collection[str] = (), taken: Collection[str] = ()
) -> Factory:
    """`factory` with its section's keys checked and bound. Call the result with every one of `offered`, by keyword.

    The factory gets those of them that it names, and `options` likewise. `taken` are keys that its caller reads.
    """
    given = options[section].to_dict() if section and options.get(section) else {}
    everything = inspect.signature(factory).parameters.values()
    parameters = {item.name: item for item in everything if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)}
    takes_any = any(item.kind is item.VAR_KEYWORD for item in everything)
    ours, label = [*names_in(section), *taken], getattr(factory, "__name__", "the factory")
    arguments: dict[str, Any] = {"options": options} if "options" in parameters else {}
    for name, value in given.items():
        key = f"{section}.{name}"
        if name in parameters and name not in (*offered, "options"):
            if value is not None or given.get("import"):
                arguments[name] = _as_declared(options, key, value, parameters[name])
        elif name not in ours and value is not None:
            unused = [other for other in (*parameters, *ours) if other not in (*given, *offered, "options")]
            may_read_it = "options" in parameters and not any(
                f"{new}.".startswith(f"{key}.") for new in options._sources.added
            )
            if not (takes_any or may_read_it) or nearest(name, unused, SURELY_A_SLIP + 0.05):
                choices = {*parameters, *ours, *given} - {name, *offered, "options"}
                raise options._mistake(key, f"{label} takes no such option{hint(name, choices)}")
            if takes_any:
                arguments[name] = value
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in (*arguments, *offered):
            others = ", ".join(["options", *offered])
            raise options._mistake(section, f"{label} needs {name!r}: add that key (it may also ask for {others})")
    return partial(_call, factory, arguments, [name for name in offered if name in parameters])


def _call(factory: Factory, arguments: dict[str, Any], wanted: list[str], /, **offers: Any) -> Any:
    return factory(**arguments, **{name: offers[name] for name in wanted})


def _as_declared(options: Options, key: str, value: Any, parameter: inspect.Parameter) -> Any:
    annotation, default = parameter.annotation, parameter.default
    kind = _SIMPLE_KINDS.get(annotation) if isinstance(annotation, type | str) else None
    if kind is None and isinstance(value, str) and isinstance(default, int | float):
        is_text_too = "str" in str(annotation) or "Literal" in str(annotation)
        kind = None if is_text_too else bool if isinstance(default, bool) else float
    try:
        return value if kind is None else as_kind(value, kind)
    except ValueError as expected:
        raise options._mistake(key, f"expected {expected}, not {Masker().value(value, key)!r}") from None
