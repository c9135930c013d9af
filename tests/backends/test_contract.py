"""How a plugin declares what its tracker cannot do."""

import pytest

from trackhub.testing import BackendContract


def contract(**declarations):
    return type("Plugin", (BackendContract,), declarations)()


def test_a_test_is_skipped_only_for_what_the_backend_lacks():
    contract()._needs("labels")
    with pytest.raises(pytest.skip.Exception):
        contract(lacks={"labels"})._needs("labels")


def test_lacks_must_be_right_both_ways():
    for lacks, holds in [({"text"}, True), (set(), False)]:
        with pytest.raises(AssertionError, match="'text' in lacks"):
            contract(lacks=lacks)._check_claim("text", holds)
