"""A target's id names its cursor in stored folders."""

import pytest

from trackhub import Backend
from trackhub.delivery.target import Target

# As version 0.1.0 made them.
RELEASED_IDS = [
    ({"log_dir": "/runs/hf_Meta-Llama-3-8B-Instruct-finetuned-v2/tb"}, "x-51530bfb"),
    ({"uri": "abfss://container@account.example/runs"}, "x-77fa79e9"),
    ({"uri": "https://ada:hunter2@host.example/?token=abc", "project": "vision"}, "x-7c77c5f1"),
    ({"project": "vision", "vendor_token": "word", "headers": {"Authorization": "x"}}, "x-e76e9dfe"),
]


@pytest.mark.parametrize("variable", ["UNRELATED", "TRACKHUB_SECRETS", "TRACKHUB_NOT_SECRETS"])
@pytest.mark.parametrize(("location", "released"), RELEASED_IDS)
def test_an_id_is_what_it_was_whatever_is_declared_secret(location, released, variable, monkeypatch):
    monkeypatch.setenv(variable, "project,uri,log_dir,vendor_token")
    assert Target("x", Backend, {}, location).id == released


def test_a_new_password_is_the_same_target_and_is_not_shown():
    old, new = (Target("x", Backend, {}, {"uri": f"https://ada:{word}@host.example"}) for word in ("first", "second"))
    assert old.id == new.id
    assert str(new) == "x (uri=https://host.example)"
