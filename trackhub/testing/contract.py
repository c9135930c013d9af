"""What the contracts share: capabilities that a plugin may lack, and checks that explain themselves."""

from collections.abc import Mapping, Set
from typing import ClassVar

import pytest


class Contract:
    """A suite whose tests are demanded of a plugin unless it `lacks` what they need."""

    lacks: ClassVar[Set[str]]
    _capabilities: ClassVar[Mapping[str, str]]
    """For each name, what is so if the plugin has it."""

    @pytest.fixture(autouse=True)
    def _check_lacks(self) -> None:
        unknown = set(self.lacks) - self._capabilities.keys()
        check(not unknown, f"lacks has {unknown}; the capabilities are {list(self._capabilities)}")

    def _needs(self, capability: str) -> None:
        """Skip the test if the plugin lacks this capability."""
        if capability in self.lacks:
            pytest.skip(f"it is not so that {self._capabilities[capability]}")

    def _check_claim(self, capability: str, holds: bool) -> None:
        """Fail if what was observed contradicts the declaration. `lacks` must be right both ways."""
        truth = "it is so" if holds else "it is not so"
        is_claimed = capability not in self.lacks
        check(holds == is_claimed, f"{truth} that {self._capabilities[capability]}; see {capability!r} in lacks")


def check(holds: bool, complaint: str) -> None:
    """Fail with a complaint unless something holds. pytest explains a failed `assert` only in test files."""
    if not holds:
        raise AssertionError(complaint)


def check_equal(found: object, expected: object, subject: str = "in the tracker") -> None:
    """Fail unless the two are equal."""
    check(found == expected, f"{subject}: found {found!r}, expected {expected!r}")
