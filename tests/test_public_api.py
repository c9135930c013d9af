"""Pins the public names, their parameters and attributes, and the command's flags."""

import argparse
import ast
import enum
import importlib
import inspect
import re
import textwrap
from importlib.metadata import distribution
from pathlib import Path

PINNED = Path(__file__).with_name("public_api.txt")
REFERENCE = "".join(page.read_text() for page in PINNED.parents[1].glob("docs/api/*.md"))
SHOWN_WITH_BASES = re.findall(r"(\w+)\n +options: .*inherited_members: true", REFERENCE)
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
    kept = [bare(item) for item in signature.parameters.values() if not re.fullmatch(r"self|_[a-z]+", item.name)]
    return str(signature.replace(parameters=kept, return_annotation=signature.empty))


class Plain(str):
    __repr__ = str.__str__


def instance_attributes(kind):
    """The names that the class's own constructor assigns on `self`."""
    if not kind.__module__.startswith("trackhub"):
        return set()
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    nodes = [node for part in definition.body if getattr(part, "name", "") == "__init__" for node in ast.walk(part)]
    assigned = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return {node.attr for node in assigned if ast.unparse(node.value) == "self"}


def members(kind):
    """Those that the reference shows. Inherited ones are listed under the public class that they come from."""
    public = {getattr(module, name) for module in map(importlib.import_module, MODULES) for name in module.__all__}
    found = set()
    for base in kind.__mro__ if kind.__name__ in SHOWN_WITH_BASES else [kind]:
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


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_api()))
