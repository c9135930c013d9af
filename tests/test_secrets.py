import sys

import pytest

from trackhub.support.secrets import Masker, is_secret_name, without_password


@pytest.mark.parametrize(
    "name",
    [
        "api_key",
        "apiKey",
        "APIKEY",
        "--token",
        "hf_token",
        "HF_TOKEN",
        "db.password",
        "AWS_SECRET_ACCESS_KEY",
        "aws_access_key_id",
        "client-secret",
        "credentials",
        "Authorization",
        "wandb_key",
        "NEPTUNE_API_TOKEN",
        "slack_webhook_url",
        "PGPASSWORD",
    ],
)
def test_secret_names(name):
    assert is_secret_name(name)


@pytest.mark.parametrize(
    "name",
    [
        "num_tokens",
        "max_new_tokens",
        "tokenizer",
        "token_dim",
        "eos_token",
        "pad_token_id",
        "key",
        "sort_key",
        "metric_key",
        "PWD",
        "author",
        "password_file",
        "forward_pass",
        "secretary",
    ],
)
def test_ordinary_names(name):
    assert not is_secret_name(name)


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("postgres://ann:p@ss@db/x", "postgres://ann:***@db/x"),
        ("https://0123456789abcdefghijkl@git/x", "https://***@git/x"),
        ("http://host/x?a=1&token=abc&b=2", "http://host/x?a=1&token=***&b=2"),
        ("train --token abc --lr 3 --api-key=def", "train --token *** --lr 3 --api-key=***"),
        ('{"api_key": "a b", "n": 1}', '{"api_key": "***", "n": 1}'),
        ("password: hunter2\nnum_tokens: 5", "password: ***\nnum_tokens: 5"),
        (
            "https://me@corp.example:pw@host/x s3://id:a/b@bucket",
            "https://me@corp.example:***@host/x s3://id:***@bucket",
        ),
        ("Server=x;Pwd=abc", "Server=x;Pwd=***"),
        ("use hf_" + "aB3" * 12, "use ***"),
        ("Authorization: Bearer abc", "Authorization: ***"),
        *[(text, text) for text in ("the next token: cat", "a secret plan", "http://host:80/a@b", "ssh://git@host")],
    ],
)
def test_text(text, masked):
    assert Masker().text(text) == masked


def test_values_known_from_the_environment_and_the_command_line(monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "made-up-one")
    monkeypatch.setattr(
        sys, "argv", ["x", "--password", "made-up-two", "--api_key=made-up-three", "--name", "not-secret"]
    )
    assert Masker().text("made-up-one made-up-two made-up-three not-secret") == "*** *** *** not-secret"


def test_containers():
    given = {"argv": ["--token", "abc", "-n", "1"], "credentials": {"user": "x", "retries": 3}, "use_auth_token": True}
    assert Masker().value(given) == {
        "argv": ["--token", "***", "-n", "1"],
        "credentials": {"user": "***", "retries": 3},
        "use_auth_token": True,
    }


def test_what_a_name_leaves_open_the_value_decides():
    params = {"vendor_key": "a1" * 16, "levels": ["token", "word"], "model.token.kind": "bpe", "secrets.db": "x"}
    params |= {"api_key_prod": "x", "api_key_file": "key.txt", "headers": [["Authorization", "x"]]}
    masked = [key for key, value in params.items() if "***" in str(Masker().value(value, key))]
    assert masked == ["vendor_key", "secrets.db", "api_key_prod", "headers"]


def test_an_address_without_its_password_still_works():
    assert without_password("http://ann:pw@host:5000/x") == "http://ann@host:5000/x"
