"""Recognising secrets by their names and forms, and masking them."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

MASK = "***"
SHORTEST_KNOWN_SECRET = 8  # A shorter one could be an ordinary word elsewhere.

_PROSE = ("token", "secret", "credentials", "cookie", "auth")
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


def is_secret_name(name: str) -> bool:
    """True for `api_key`, `hfToken` or `db.password`; false for `num_tokens`, `eos_token` or `sort_key`."""
    words = " ".join(_WORD.findall(name[-200:])).lower()
    is_odbc_password = name in ("pwd", "Pwd")  # In capitals it is the shell's working directory.
    return is_odbc_password or (bool(_SECRET_NAME.search(words)) and not _VOCABULARY_TOKEN.search(words))


def without_password(url: str) -> str:
    return _USERINFO.sub(lambda match: "" if _is_token(match) else f"{match[1]}@", url)


def without_login(url: str) -> str:
    return _USERINFO.sub("", url)


def _is_token(userinfo: re.Match[str]) -> bool:
    """Some services take a token in the place of the user's name."""
    return len(userinfo[1]) >= 20 and "@" not in userinfo[1]


def _mask_userinfo(match: re.Match[str]) -> str:
    return f"{MASK}@" if _is_token(match) else f"{match[1]}:{MASK}@" if match[2] else match[0]


def _after_secret_flags(words: Sequence[object]) -> Iterator[int]:
    for index, flag in enumerate(words[:-1], 1):
        is_header = len(words) == 2 and str(flag)[:1].isupper()
        is_flag = isinstance(flag, str) and (flag.startswith("-") or is_header) and "=" not in flag
        if is_flag and is_secret_name(str(flag)) and not str(words[index]).startswith("--"):
            yield index


class Masker:
    """Masks secrets. It also knows the values that the environment and the command line hold under secret names."""

    def __init__(self, *, ambient: bool = True, settings: Mapping[Any, Any] | None = None) -> None:
        """Without `ambient` it goes by names and forms alone, and so gives the same result in every process."""
        named: Iterable[Sequence[str]] = [*os.environ.items(), *(word.partition("=")[::2] for word in sys.argv)]
        known = {value for name, value in named if is_secret_name(name)}
        known.update(sys.argv[index] for index in _after_secret_flags(sys.argv))
        known = known if ambient else set()
        self._known: list[str] = []
        known.update(self._secrets_in(settings or {}, ""))
        self._known = sorted((value for value in known if len(value) >= SHORTEST_KNOWN_SECRET), key=len, reverse=True)

    def _secrets_in(self, settings: Mapping[Any, Any], prefix: str) -> Iterator[str]:
        for name, value in settings.items():
            if isinstance(value, Mapping):
                yield from self._secrets_in(value, f"{prefix}{name}.")
            elif isinstance(value, str) and self.value(value, f"{prefix}{name}") == MASK:
                yield value

    def text(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, MASK)
        text = _ISSUED_TOKEN.sub(MASK, _USERINFO.sub(_mask_userinfo, text))
        pieces, done = [], 0
        for match in _ASSIGNMENT.finditer(text):
            name, sign = match["name"], match["sign"].strip()
            # "The next token: cat" is prose; a flag, an `=` or a quoted name is a setting.
            is_prose = (not sign and not name.startswith("-")) or (sign == ":" and name.lower() in _PROSE)
            if is_prose or match.start() < done or not is_secret_name(name):
                continue
            if value := _VALUE.match(text, match.end()):
                quote = value[0][-1] if value[0][-1] in "\"'" else ""
                pieces += [text[done : match.end()], f"{quote}{MASK}{quote}"]
                done = value.end()
        return "".join([*pieces, text[done:]])

    def value(self, value: Any, name: str = "", *, secret: bool = False) -> Any:
        """A masked copy of a string, or of the mappings and lists that hold some. `name` may be a dotted path."""
        secret = secret or is_secret_name(name) or bool(_SECRET_SECTION.search(name))
        if isinstance(value, Mapping):
            return {key: self.value(item, str(key), secret=secret) for key, item in value.items()}
        if isinstance(value, list | tuple):
            flagged = set(_after_secret_flags(value))
            return [self.value(item, secret=secret or index in flagged) for index, item in enumerate(value)]
        if isinstance(value, str):
            secret = secret or (name.lower().endswith("key") and bool(_RANDOM_LOOKING.fullmatch(value)))
            return MASK if secret and value else self.text(value)
        return MASK if type(value) is int and name.lower().endswith(("password", "passwd")) else value
