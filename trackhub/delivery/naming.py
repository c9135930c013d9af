"""A location as a target's id hashes it.

The id names a cursor in stored run folders, so this is part of their format and must never change. It leaves out
secrets, so that a new password is no new target, by the rules of version 0.1.0. `support/secrets` cannot serve: its
rules improve, and users can add to them. The result is only ever hashed or compared, never shown.
"""

import re
from collections.abc import Mapping
from typing import Any

_MASK = "***"
_SHORTEST_TOKEN = 20
_PROSE_NAMES = ("token", "secret", "credentials", "cookie", "auth")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|secret|credentials?|apikey|(auth|access|api|hf)token)s?$"
    r"|\b(token|auth|authorization|cookie|dsn|(github|gitlab) pat|amz signature"
    r"|webhook( url)?|connection string|secret (id|value))$"
    r"|\b(password|(api|access|secret|private|auth|license|account|signing|encryption|ssh|wandb) keys?"
    r"|(api|access|auth|hf) tokens?)\b(?!.* (file|path|dir|name|env|var|length|header)$)"
    r"|\b(db|user|admin|login|mysql) (pwd|pass)$"
)
_VOCABULARY_TOKEN = re.compile(
    r"\b(pad|padding|[bes]os|eo[td]|unk|mask|cls|class|sep|start|end|stop|special|image|video|audio|blank|per|next"
    r"|first|last|placeholder|initializer|delimiter|instance|trigger|prompt|think|prefix|suffix) token$"
)
_SECRET_SECTION = re.compile(r"(?i)(^|[._])(secrets?|credentials?|passwords?|api_?keys)\.")
_RANDOM_LOOKING = re.compile(r"(?=.*[0-9])(?=.*[A-Za-z])[A-Za-z0-9_+=-]{20,}")
_ISSUED_TOKEN = re.compile(r"\b(hf_|gh[pousr]_|github_pat_|sk-|xox[abp]-|glpat-)(?=[\w-]{0,80}[A-Z])[\w-]{30,}")
_USERINFO = re.compile(r"""(?<=://)([^\s/:\["']{0,256})(:(?![0-9]{1,5}[/?#])[^\s"']{0,512})?@""")
_NAME = r"(?<![\w.-])(?P<name>[\w.-]{1,80}+)"
_ASSIGNMENT = re.compile(_NAME + r"""(?P<sign>["']?[ \t]{0,8}[=:][ \t]{0,8}|[ \t]{1,8})""")
_VALUE = re.compile(r"""(?:(?:Bearer|Basic) )?(?:"[^"\n]+"|'[^'\n]+'|(?!--)[^\s&"']+)""")


def location_key(location: Mapping[str, Any]) -> str:
    """Return the text that stands for a location, whose values are of JSON's types, in every process and version."""
    parts = []
    for name in sorted(location):
        value = location[name]
        if _is_secret_name(name):
            continue
        if isinstance(value, str):
            value = _USERINFO.sub(lambda login: "" if _is_token(login) else f"{login[1]}@", value)
        parts.append(f"{name}={_USERINFO.sub('', str(_masked(value)))}")
    return ", ".join(parts)


def _is_secret_name(name: str) -> bool:
    words = " ".join(_WORD.findall(name[-200:])).lower()
    return name in ("pwd", "Pwd") or bool(_SECRET_NAME.search(words) and not _VOCABULARY_TOKEN.search(words))


def _is_token(login: re.Match[str]) -> bool:
    return len(login[1]) >= _SHORTEST_TOKEN and "@" not in login[1]


def _masked(value: Any, name: str = "", secret: bool = False) -> Any:
    secret = secret or _is_secret_name(name) or bool(_SECRET_SECTION.search(name))
    if isinstance(value, dict):
        return {key: _masked(item, key, secret) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, secret=secret or _follows_secret_flag(value, index)) for index, item in enumerate(value)]
    if isinstance(value, str):
        is_random_key = name.lower().endswith("key") and _RANDOM_LOOKING.fullmatch(value)
        return _MASK if value and (secret or is_random_key) else _masked_text(value)
    return _MASK if type(value) is int and name.lower().endswith(("password", "passwd")) else value


def _follows_secret_flag(words: list[Any], index: int) -> bool:
    flag = words[index - 1] if index else None
    if not isinstance(flag, str) or "=" in flag or str(words[index]).startswith("--"):
        return False
    is_header = len(words) == 2 and flag[:1].isupper()
    return (flag.startswith("-") or is_header) and _is_secret_name(flag)


def _masked_login(login: re.Match[str]) -> str:
    if _is_token(login):
        return f"{_MASK}@"
    return f"{login[1]}:{_MASK}@" if login[2] else login[0]


def _masked_text(text: str) -> str:
    text = _ISSUED_TOKEN.sub(_MASK, _USERINFO.sub(_masked_login, text))
    pieces = []
    done = 0
    for setting in _ASSIGNMENT.finditer(text):
        name, sign = setting["name"], setting["sign"].strip()
        is_prose = (not sign and not name.startswith("-")) or (sign == ":" and name.lower() in _PROSE_NAMES)
        if is_prose or setting.start() < done or not _is_secret_name(name):
            continue
        value = _VALUE.match(text, setting.end())
        if value:
            quote = value[0][-1] if value[0][-1] in "\"'" else ""
            pieces += [text[done : setting.end()], quote, _MASK, quote]
            done = value.end()
    return "".join([*pieces, text[done:]])
