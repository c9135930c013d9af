import argparse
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
        ("curl -s -u ann:pw https://host", "curl -s -u ann:*** https://host"),
        ("curl https://host \\\n  --user 'ann:pw'", "curl https://host \\\n  --user 'ann:***'"),
        ("https://host/x?sv=1&sig=abc%2Bdef%3D&se=2", "https://host/x?sv=1&sig=***&se=2"),
        *[(text, text) for text in ("docker run -u 1000:1000", "curl -u ann:$PASS", "plot?sig=0.5")],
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
        "- **api_key**: @",
        "- name: HF_TOKEN\n  value: @",
        '{"name": "HF_TOKEN", "value": "@"}',
        json.dumps(json.dumps({"api_key": "@", "n": 1})),
        "export VENDOR_TOKEN=@",
    ],
)
@pytest.mark.parametrize("secret", [RANDOM, "made-up-9", pytest.param(RANDOM * 40, id="long")])
def test_any_value_that_is_assigned_to_a_secret_name(form, secret):
    assert Masker().text(form.replace("@", secret)) == form.replace("@", "***")
    assert Masker().logged(form.replace("@", secret)) == form.replace("@", "***")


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
    assert RANDOM not in Masker().logged(form.replace("@", RANDOM))


@pytest.mark.parametrize(
    "value",
    [
        [{"name": "HF_TOKEN", "value": "made-up-9"}],
        ["lr", "1", "wandb.api_key", "made-up-9"],
        ["api_key", RANDOM],
        ["/usr/bin/curl", "-u", "ann:made-up"],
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
    assert Masker().text(line) == Masker().logged(line) == line


@pytest.mark.parametrize(
    "text",
    [
        "Pick a password: twelve letters or more",
        "Cookie: oatmeal",
        "authorization: needed in writing",
        "The secret: patience.",
        "def connect(host, password=DEFAULT): pass",
        "connect(\n    password=db_password,\n)",
        "connect(\n    password=password\n)",
        "self.password = new_password",
        "password = hashlib.sha256(text)",
        "passwords = [line.strip() for line in file]",
        'word = input("Password: "); print("thanks")',
        "class Login:\n    password: Optional[str]\n    api_key: SecretStr",
        'client = Client(api_key="YOUR_API_KEY")',
        "Pass the --password flag",
        '{"token": "cat", "id": 7}',
        "| password | What the user types |",
    ],
)
def test_logged_prose_and_code_stay(text):
    assert Masker().logged(text, "samples") == text


@pytest.mark.parametrize("secret", [RANDOM, "hunter2", "swordfish", "correct-horse-battery"])
@pytest.mark.parametrize(
    "dump",
    [
        json.dumps,
        yaml.safe_dump,
        str,
        lambda config: str(argparse.Namespace(**config)),
        lambda config: "|param|value|\n|-|-|\n" + "\n".join(f"|{key}|{value}|" for key, value in config.items()),
        lambda config: "  \n".join(f"{key}: {value}" for key, value in config.items()),
        lambda config: "\n".join(f"export {key.upper()}={value}" for key, value in config.items()),
    ],
)
def test_a_config_logged_as_text_is_masked(dump, secret):
    masked = Masker().logged(dump({"lr": 0.125, "db_password": secret, "data": "cifar10"}), "config")
    assert secret not in masked and "0.125" in masked and "cifar10" in masked


@pytest.mark.parametrize(
    ("key", "text", "masked"),
    [
        ("api_key", "swordfish", "***"),
        ("args/hf_token", f" {RANDOM}\n", "***"),
        ("db.password", "correct horse", "***"),
        ("Authorization", f"Bearer {RANDOM}", "***"),
        ("api_keys", str([RANDOM, RANDOM]), "['***', '***']"),
        ("token", RANDOM, "***"),
        ("token", "##ization", "##ization"),
        ("token", "<|reserved_12|>", "<|reserved_12|>"),
        ("api_key", "None", "None"),
        ("password_game/reply", "Ask gpt-4o instead.", "Ask gpt-4o instead."),
        ("commit", RANDOM, RANDOM),
    ],
)
def test_a_text_under_a_secrets_key(key, text, masked):
    assert Masker().logged(text, key) == masked


@pytest.mark.parametrize(
    ("columns", "row", "masked"),
    [
        ("name value", ["password", "swordfish"], ["password", "***"]),
        ("0 1", ["db.password", 1234], ["db.password", "***"]),
        ("option setting", ["api_key", "swordfish"], ["api_key", "***"]),
        ("name type given", ["api_key", "str", RANDOM], ["api_key", "str", "***"]),
        ("english german", ["password", "Passwort"], ["password", "Passwort"]),
        ("word tag file", ["password", "NN", "part-0001"], ["password", "NN", "part-0001"]),
        ("token count", ["secret", 12], ["secret", 12]),
        ("prompt reply", ["A snack?", "Cookie: chocolate chip"], ["A snack?", "Cookie: chocolate chip"]),
    ],
)
def test_a_cell_beside_a_secrets_name(columns, row, masked):
    assert Masker().row(columns.split(), row) == masked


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
