"""Checking that an SDK still has the undocumented names that its adapter uses."""

import pkgutil
import sys
from collections.abc import Iterable

from trackhub.backends.errors import RefusedError


def check_private_names(names: Iterable[str]) -> None:
    """Raise unless each name, such as `package.module:Class.method`, can be imported."""
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            raise _unknown_version(name.partition(":")[0], name.replace(":", ".")) from None


def check_private_attributes(sdk_object: object, names: Iterable[str]) -> None:
    """Raise unless one of the SDK's objects has each of these attributes."""
    kind = type(sdk_object)
    for name in names:
        if not hasattr(sdk_object, name):
            raise _unknown_version(kind.__module__, f"{kind.__name__}.{name}")


def _unknown_version(module: str, missing: str) -> RefusedError:
    package = module.partition(".")[0]
    version = getattr(sys.modules.get(package), "__version__", "of this version")
    return RefusedError(
        f"{package} {version} has no {missing}, which trackhub needs: upgrade trackhub, or install another version of "
        f"{package}, and then run `trackhub sync`"
    )
