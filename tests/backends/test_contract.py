"""A capability that is added to the contract asks nothing of a plugin that has not heard of it."""

import pytest

from trackhub.testing import BackendContract, backend_contract


def contract(**declarations):
    return type("Plugin", (BackendContract,), declarations)()


def test_a_new_capability_is_tested_only_where_it_is_claimed(monkeypatch):
    monkeypatch.setitem(backend_contract.OPTIONAL_CAPABILITIES, "audio", "audio is stored")
    for holds in (True, False):
        contract()._check_claim("audio", holds)
    with pytest.raises(pytest.skip.Exception):
        contract()._needs("audio")
    contract(supports={"audio"})._check_claim("audio", True)
    with pytest.raises(AssertionError, match="not so that audio is stored"):
        contract(supports={"audio"})._check_claim("audio", False)


def test_lacks_must_be_right_both_ways():
    for lacks, holds in [({"text"}, True), (set(), False)]:
        with pytest.raises(AssertionError, match="'text' in lacks"):
            contract(lacks=lacks)._check_claim("text", holds)


def test_no_capability_is_added_to_those_that_every_plugin_must_answer_for():
    released = "params text histograms images artifacts times nan infinity status killed once rewind parallel"
    assert set(backend_contract.CAPABILITIES) == set(released.split())
