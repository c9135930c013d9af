"""Pins the public names, their parameters and attributes, and the command's flags."""

import argparse
import ast
import enum
import importlib
import inspect
import re
import subprocess
import sys
import textwrap
from importlib.metadata import distribution
from pathlib import Path

from tests.quiet import ROOT
from tests.test_docs import samples_in

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = [
    "trackhub",
    "trackhub.compat",
    "trackhub.compat.wandb",
    "trackhub.distributed",
    "trackhub.integrations",
    "trackhub.testing",
]


def parameters(function):
    def bare(item):
        default = item.default
        shown = re.sub(r"<function .*>", "...", repr(default))
        return item.replace(annotation=item.empty, default=default if default is item.empty else Plain(shown))

    signature = inspect.signature(function)
    kept = [bare(item) for item in signature.parameters.values() if item.name != "self"]
    return str(signature.replace(parameters=kept, return_annotation=signature.empty))


class Plain(str):
    __repr__ = str.__str__


def instance_attributes(kind):
    """The names that the class's own methods assign on `self`."""
    if not kind.__module__.startswith("trackhub"):
        return set()
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind))))
    assigned = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return {node.attr for node in assigned if ast.unparse(node.value) == "self"}


def members(kind):
    """Inherited ones are listed under the public class that they come from."""
    public = {getattr(module, name) for module in map(importlib.import_module, MODULES) for name in module.__all__}
    found = set()
    for base in kind.__mro__:
        if base is not kind and (base in public or not base.__module__.startswith("trackhub")):
            break
        found |= {*vars(base), *vars(base).get("__annotations__", ()), *instance_attributes(base)}
    return sorted(name for name in found if not name.startswith(("_", "test_", "pytestmark")))


def describe(path, value):
    is_class = inspect.isclass(value)
    has_parameters = inspect.isfunction(value.__init__) and not issubclass(value, enum.Enum) if is_class else False
    if has_parameters or inspect.isfunction(value) or inspect.ismethod(value):
        yield path + parameters(value.__init__ if is_class else value)
    else:
        yield path
    for name in members(value) if is_class else ():
        member = getattr(value, name, None)
        yield from describe(f"{path}.{name}", None if inspect.isclass(member) else member)


def public_api():
    from trackhub.backends.base import option_names
    from trackhub.cli.main import COMMANDS, command_parser

    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for entry in sorted(distribution("trackhub-ml").entry_points, key=lambda entry: (entry.group, entry.name)):
        options = f"({', '.join(option_names(entry.load()))})" if entry.group == "trackhub.backends" else ""
        yield f"[{entry.group}] {entry.name}{options}"
    for command in COMMANDS:
        actions = [item for item in command_parser(command)._actions if item.dest != "help"]
        flags = [flag for item in actions if item.help != argparse.SUPPRESS for flag in item.option_strings]
        yield " ".join(["trackhub", command, *flags])


def test_the_public_api_is_the_pinned_one():
    assert list(public_api()) == PINNED.read_text().splitlines()


def test_a_users_script_type_checks_and_sees_every_public_name():
    lines = [f"import {name}" for name in MODULES]
    names = [f"{module}.{name}" for module in MODULES for name in importlib.import_module(module).__all__]
    lines += [f"reveal_type({name})" for name in names]
    Path("script.py").write_text("\n".join([*lines, *samples_in(ROOT / "README.md")]))
    # With the same settings as `make lint`, its cache spares analysing torch again.
    flags = ["--config-file", ROOT / "pyproject.toml", "--cache-dir", ROOT / ".mypy_cache"]
    result = subprocess.run(
        [sys.executable, "-m", "mypy", *flags, Path("script.py").resolve()], cwd=ROOT, capture_output=True, text=True
    )
    revealed = re.findall(r'Revealed type is "(.*)"', result.stdout)
    assert len(revealed) == len(names) and "Any" not in revealed
    assert result.returncode == 0, [line for line in result.stdout.splitlines() if "error" in line]


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_api()))
