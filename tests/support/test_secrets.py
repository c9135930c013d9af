import json
import sys

import pytest
import yaml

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


RANDOM = "Zq8vN3xT1mK7pL2wR9sD4fG6"


@pytest.mark.parametrize(
    "form",
    [
        "hub:\n  token: @\n",
        "secret: @\n",
        "api_keys:\n- @\n- '@'\nnext: 1",
        "+api_keys:\n+  - @",
        "api_key                 : @",
        "os.environ['HF_TOKEN'] = '@'",
        'api_key: str = "@"',
        'login(password="@", user="ann")',
        "- name: HF_TOKEN\n  value: @",
        '{"name": "HF_TOKEN", "value": "@"}',
        json.dumps(json.dumps({"api_key": "@", "n": 1})),
        "export VENDOR_TOKEN=@",
    ],
)
@pytest.mark.parametrize("secret", [RANDOM, "made-up-9", pytest.param(RANDOM * 40, id="long")])
def test_any_value_that_is_assigned_to_a_secret_name(form, secret):
    assert Masker().text(form.replace("@", secret)) == form.replace("@", "***")


@pytest.mark.parametrize(
    "form",
    [
        "api_key ........ @",
        "| api_key | @ |",
        "my token is @",
        "api_key: |\n  @",
        "os.environ.setdefault('HF_TOKEN', '@')",
        "<password>@</password>",
        "Authorization: Token @",
        "api_keys = ['@', '@']",
        "vendor_key=@",
        "-----BEGIN RSA PRIVATE KEY-----\n@\n-----END RSA PRIVATE KEY-----",
        "sent eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxMjM0In0.@",
    ],
)
def test_a_random_value_near_a_secret_name(form):
    assert RANDOM not in Masker().text(form.replace("@", RANDOM))


@pytest.mark.parametrize(
    "value",
    [
        [{"name": "HF_TOKEN", "value": "made-up-9"}],
        ["lr", "1", "wandb.api_key", "made-up-9"],
        ["api_key", RANDOM],
        {"token": {"value": "made-up-9"}},
        {"auth": {"user": "ann", "pass": "made-up-9"}},
        {"auth": ["ann", "made-up-9"]},
        {"vendor_token": "made-up-9"},
        {"vendor_key": "123e4567-e89b-12d3-a456-426614174000"},
    ],
)
def test_secrets_in_the_shapes_of_configs(value):
    masked = str(Masker().value(value))
    assert "***" in masked and not any(secret in masked for secret in ("made-up", RANDOM, "123e"))


ORDINARY = {
    "model": "/models/hf_Meta-Llama-3-8B-Instruct-lora-r16",
    "merged": "out/hf_MistralInstructFinetunedOnAlpacaCleaned",
    "baseline": "sk-Learn-random-forest-depth-12-seed-0",
    "monitor_key": "validation_top1_accuracy",
    "cache_key": "ab12" * 10,
    "oov_token": "<OOV>",
    "unknown_token": "[UNK]",
    "pool_token": "cls",
    "role_token": "assistant",
    "token": "<|endoftext|>",
    "use_auth_token": "True",
    "data": "abfss://imagenettrainingdata2024@account.example/x",
    "repo": "https://northern-vision-laboratory@git.example/x",
    "image": "docker://pytorch:2.1@sha256:abcd",
}


def test_ordinary_values_stay_wherever_they_are(monkeypatch):
    flags = [word for name, value in ORDINARY.items() for word in (f"--{name}", value)]
    monkeypatch.setattr(sys, "argv", flags)
    nested = {"token": {"kind": "bpe"}, "auth": {"type": "basic"}, "columns": ["password", "created_at"]}
    for value in (ORDINARY, nested, flags, " ".join(flags), json.dumps(ORDINARY), yaml.safe_dump(ORDINARY)):
        assert Masker().value(value) == value


@pytest.mark.parametrize(
    "line",
    [
        "token = tokens[index]",
        "login(token=os.environ['HF_TOKEN'], password=args.password)",
        "def load(token: str, api_key=None):",
        "if token == eos:",
        "token: the",
        "credentials.json: No such file",
        '{"auth": {"type": "basic"}}',
        "train --api-key $API_KEY",
    ],
)
def test_code_without_a_secret_stays(line):
    assert Masker().text(line) == line


def test_it_can_be_told_what_is_secret_and_what_is_not(monkeypatch):
    monkeypatch.setenv("TRACKHUB_SECRETS", "patient-*, vault,LAB_PIN")
    monkeypatch.setenv("TRACKHUB_NOT_SECRETS", "stego.secret,vault.host")
    monkeypatch.setenv("LAB_PIN", "made-up-pin")
    given = {"a": {"patient_id": 7}, "vault": {"x": "y", "host": "h"}, "stego": {"secret": "cat.png"}, "secret": "z"}
    masked = given | {"a": {"patient_id": "***"}, "vault": {"x": "***", "host": "h"}, "secret": "***"}
    assert Masker().value(given) == masked
    text = "--patient-name Ann --stego.secret cat.png made-up-pin"
    assert Masker().text(text) == "--patient-name *** --stego.secret cat.png ***"
    assert Masker(ambient=False).value({"patient_id": "7"}) == {"patient_id": "7"}


def test_the_secrets_of_settings_are_found_under_other_names():
    masker = Masker(settings={"db": {"password": "made-up-9"}, "credentials": {"user": "imagenet"}})
    assert masker.text("made-up-9 in /data/imagenet") == "*** in /data/imagenet"
