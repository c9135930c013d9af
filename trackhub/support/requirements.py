"""Whether optional packages, such as those that a backend or a source `requires`, are installed."""

import importlib.util
from collections.abc import Mapping


def missing_packages(requires: Mapping[str, str]) -> list[str]:
    """Given modules and the packages that provide them, return the packages that are missing. Nothing is imported."""
    # A bare folder such as ./wandb looks like a package too, but has no origin.
    found = {package: importlib.util.find_spec(module) for module, package in requires.items()}
    return [package for package, spec in found.items() if spec is None or spec.origin is None]


def check_installed(subject: str, requires: Mapping[str, str]) -> None:
    """Raise an error that says what to install, if `subject` needs a package that is missing."""
    missing = " ".join(missing_packages(requires))
    if missing:
        raise ModuleNotFoundError(f"{subject} needs a package that is not installed: pip install {missing}")
