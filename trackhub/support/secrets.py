"""Recognising secrets by their names and forms, and masking them.

A name alone rarely settles it: `api_key` always holds a secret, but `oov_token` and `obs_key` usually do not. So a name
has a `Risk`, which says how much its value must look like a secret to be masked.
"""

import fnmatch
import itertools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import Any

MASK = "***"
SECRETS_VARIABLE = "TRACKHUB_SECRETS"
NOT_SECRETS_VARIABLE = "TRACKHUB_NOT_SECRETS"
SHORTEST_KNOWN_SECRET = 8  # A shorter one could be an ordinary word elsewhere.
SHORTEST_RANDOM_SECRET = 20


class Risk(Enum):
    """Which values under a name are secret."""

    NONE = auto()
    IF_RANDOM = auto()
    """Those that look random, as under `vendor_key`."""
    UNLESS_VOCABULARY = auto()
    """All but those that could be in a tokenizer's vocabulary, as under `vendor_token`."""
    ALWAYS = auto()


# These patterns are matched against a name's words, in lower case and with a space between them.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|secret|credentials?|apikey|(auth|access|api|hf)token)s?$"
    r"|\b(auth|authorization|cookie|dsn|(github|gitlab) pat|amz signature"
    r"|webhook( url)?|connection string|secret (id|value))$"
    r"|(^|\b(hub|wandb|github|gitlab|slack|bot|bearer|refresh|session|secret|private) )token$"
    r"|\b(password|(api|access|secret|private|auth|license|account|signing|encryption|ssh|wandb) keys?"
    r"|(api|access|auth|hf) tokens?)\b(?!.* (file|path|dir|name|env|var|length|header|type|field)$)"
    r"|\b(db|user|admin|login|mysql|auth) (pwd|pass)$"
)
_VOCABULARY_NAME = re.compile(
    r"\b(pad|padding|[bes]os|eo[td]|unk|mask|cls|class|sep|start|end|stop|special|image|video|audio|blank|per|next"
    r"|first|last|placeholder|initializer|delimiter|instance|trigger|prompt|think|prefix|suffix) token$"
)
_LOOKUP_KEY_NAME = re.compile(r"\b(cache|hash|sort|primary|partition|object|public) key$")
_SECRET_SECTION = re.compile(r"(?i)(^|[._])(secrets?|credentials?|passwords?|cookies?|api_?keys)\.")
_PROSE_NAMES = ("token", "secret", "credentials", "cookie", "auth")

# Values.
_SPECIAL_TOKEN = re.compile(r"<.{1,40}>|\[[A-Za-z_]{1,20}[0-9]{0,4}\]")
_PLAIN_WORD = re.compile(r"_*([A-Z]?[a-z]{1,15}|[A-Z]{1,15})_*")
_KEY_CHARACTERS = re.compile(r"[A-Za-z0-9_+/.-]++=*")
_HEX_OR_UUID = re.compile(r"(?i)[0-9a-f]{20}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_UNBROKEN_RUN = re.compile(r"[A-Za-z0-9]{12,}")
_CONSTANTS = ("", "none", "null", "true", "false", "???")

# Secrets that show by their form alone.
_ISSUED_TOKEN = re.compile(
    r"\b(?:(?:hf|gh[pousr])_[A-Za-z0-9]{30}|(?:github_pat_|sk-|xox[abp]-)[\w-]{30}|glpat-[\w-]{20})[\w-]*+"
    r"|(?<![\w-])eyJ[\w-]{10,}+\.eyJ[\w-]{10,}+\.[\w-]++"  # A JSON Web Token.
)
_PREFIXES_THAT_NAMES_HAVE_TOO = ("hf_", "sk-")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(-----END [A-Z ]*PRIVATE KEY-----|\Z)", re.DOTALL)
_USERINFO = re.compile(
    r"(?<=://)(?<!abfs://)(?<!abfss://)(?<!wasb://)(?<!wasbs://)"  # Azure puts a container's name there.
    r"""(?P<user>[^\s/:\["']{0,256})(?P<password>:(?![0-9]{1,5}[/?#])[^\s"']{0,512})?"""
    r"@(?!sha256:)"  # A container image's digest.
)

# A setting inside a text is a name, a separator and a value. Quotes are escaped where JSON is inside JSON.
_NAME = re.compile(r"(?<![\w.-])[\w.-]{1,80}+")
_ASSIGNS = re.compile(
    r"""(?:\\*+["'])?\]?(?:
        ,?\s{1,40}+(?:\\*+["'])?value(?:\\*+["'])?:              # name: HF_TOKEN, value: x
      | :[ ]?(?:str|bytes|Optional|Final|SecretStr)\b[\w\[\]| ]{0,30}+=  # api_key: str = x
      | [ \t.]{0,120}+(?:=>|:=|[=:](?!=))                        # api_key = x, also in aligned columns
    )[ \t]{0,120}+""",
    re.VERBOSE,
)
# A row of a Markdown table of settings, unless it is the header.
_TABLE_ROW = re.compile(r"(?m)^\| ?(?P<name>[\w.-]{1,80}+) *+\|(?P<value>[^|\n]{1,500}+)\|\r?$(?!\n\|[ :]*-)")
_BLANKS = re.compile(r"[ \t]{1,8}+")
_LOOSE_SEPARATOR = re.compile(r"""(?:\\*+["'])?(?:[\s.,:=|>*`]|is\b){1,120}+""")
_VALUE = re.compile(
    r"""(?:(?:Bearer|Basic|Token)[ ])?(?:
        [bru]?(?P<quote>["'])(?P<quoted>(?:\\.|(?!(?P=quote)).)++)(?P=quote)
      | (?P<escaped_quote>\\++["'])(?P<escaped>.{1,2000}?)(?P=escaped_quote)
      | (?P<list>\[[^\]\n]{1,2000}+\])
      | (?P<bare>(?!--|\\+["']|[|>]-?$)[^\s&"']{1,256}+)  # Only its start is judged, which keeps a scan linear.
    )""",
    re.VERBOSE | re.MULTILINE,
)
_REST_OF_BARE_VALUE = re.compile(r"""[^\s&"']*""")
_NEXT_ITEM = re.compile(r"[ \t]*+\r?\n[+-]?[ \t]*- ")  # Of a YAML list, perhaps in a diff.
_END_OF_WORD = re.compile(r"[,;)}`]|</|[.|]$")
_FILE_NAME = re.compile(r"\.(py|json|ya?ml|txt|toml|ini|cfg|env|pem)$")
_CODE = re.compile(
    r"[a-z_.]+[(\[].{0,200}[)\]]|(args|self|cfg|config|settings|os)\.[A-Za-z_]"
    r"|(str\b|\$[A-Z_]+|\$\{[\w.:]+\})(?![^\s,)])"
)


def is_secret_name(name: str) -> bool:
    """Return whether a name is likely to hold a secret, as `api_key` and `hfToken` do and `eos_token` does not."""
    return _Names(os.environ).risk_of(name) in (Risk.ALWAYS, Risk.UNLESS_VOCABULARY)


def without_password(url: str) -> str:
    """Return a URL without its password or token, but with its user's name."""
    return _USERINFO.sub(lambda login: "" if _is_token(login["user"]) else f"{login['user']}@", url)


def without_login(url: str) -> str:
    """Return a URL without its user's name and password."""
    return _USERINFO.sub("", url)


class Masker:
    """Replaces secrets by `MASK`, in texts and in nested values.

    It also finds, anywhere, the secrets that the environment, the command line and `settings` hold. Without `ambient`
    it ignores the environment and the command line, and so gives the same result in every process.
    """

    def __init__(self, *, ambient: bool = True, settings: Mapping[Any, Any] | None = None) -> None:
        self._names = _Names(os.environ if ambient else {})
        named = list(_named_strings(settings or {}))
        if ambient:
            flags = [word.partition("=") for word in sys.argv]
            named += os.environ.items()
            named += [(name, value) for name, _, value in flags]
            named += [(flag, value) for flag, value in itertools.pairwise(sys.argv) if _is_flag_of(flag, value)]
        known = {value for name, value in named if self._is_secret_anywhere(name, value)}
        self._known = sorted(known, key=len, reverse=True)

    def text(self, text: str) -> str:
        """Return a text with its secrets masked. It may be prose, code, a command line, a diff or a config file."""
        for secret in self._known:
            text = text.replace(secret, MASK)
        text = _PRIVATE_KEY.sub(MASK, text)
        if "@" in text:
            text = _USERINFO.sub(_masked_login, text)
        text = _ISSUED_TOKEN.sub(lambda token: token[0] if _reads_as_words(token[0]) else MASK, text)
        if "|" in text:
            text = _TABLE_ROW.sub(self._masked_row, text)
        return self._mask_settings(text)

    def _masked_row(self, row: re.Match[str]) -> str:
        name, value = row["name"], row["value"].strip()
        is_secret = self._names.risk_of(name) is Risk.ALWAYS and name.lower() not in _PROSE_NAMES
        if is_secret and _is_secret(name, value, Risk.ALWAYS):
            return f"|{name}|{MASK}|"
        return row[0]

    def value(self, value: Any, name: str = "", *, secret: bool = False) -> Any:
        """Return a masked copy of a value, or of the mappings and lists that hold some. `name` may be a dotted path.

        With `secret`, every string in it is masked.
        """
        if isinstance(value, Mapping):
            return {key: self.value(item, _name_in(value, key, name), secret=secret) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return self._masked_list(value, name, secret)
        if self._names.is_declared_ordinary(name):
            return value
        if isinstance(value, str):
            risk = Risk.ALWAYS if secret else self._names.risk_of(name)
            return MASK if _is_secret(name, value, risk) else self.text(value)
        is_secret_number = name.lower().endswith(("password", "passwd")) or self._names.is_declared_secret(name)
        return MASK if type(value) in (int, float) and is_secret_number else value

    def _is_secret_anywhere(self, name: str, value: str) -> bool:
        if len(value) < SHORTEST_KNOWN_SECRET:
            return False
        risk = self._names.risk_of(name)
        if risk is Risk.ALWAYS and self._names.risk_of(name.rpartition(".")[2]) is Risk.NONE:
            # Only its section is secret, and that may hold a user's name or a region too.
            return self._names.is_declared_secret(name) or not _PLAIN_WORD.fullmatch(value)
        return _is_secret(name, value, risk)

    def _masked_list(self, items: Sequence[Any], name: str, secret: bool) -> list[Any]:
        masked = [self.value(item, name, secret=secret) for item in items]
        for index in range(1, len(items)):
            if self._follows_its_name(items, index):
                masked[index] = MASK
        return masked

    def _follows_its_name(self, items: Sequence[Any], index: int) -> bool:
        """Return whether an item is a secret that the one before it names, as in a command line or a header."""
        name, value = items[index - 1], items[index]
        if not (isinstance(name, str) and isinstance(value, str) and _NAME.fullmatch(name)):
            return False
        risk = self._names.risk_of(name)
        is_header = len(items) == 2 and name[0].isupper() and name != "Token"
        is_override = "." in name and index % 2 == 1
        if risk is not Risk.NONE and not (_is_flag_of(name, value) or is_header or is_override):
            risk = Risk.IF_RANDOM  # It may be a list of names, such as columns.
        return _is_secret(name, value, risk)

    def _mask_settings(self, text: str) -> str:
        pieces = []
        done = 0
        for name in _NAME.finditer(text):
            risk = self._names.risk_of(name[0])
            if risk is Risk.NONE or name.start() < done or _FILE_NAME.search(name[0]):
                continue
            for value in _secret_values_after(name, risk):
                quote = value["quote"] or value["escaped_quote"] or ""
                pieces += [text[done : value.start()], quote, MASK, quote]
                done = _end_of(value)
        return "".join([*pieces, text[done:]])


class _Names:
    """Judges names, by what the user has declared in an environment and otherwise by their words."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._secret = _declared(environment.get(SECRETS_VARIABLE, ""))
        self._ordinary = _declared(environment.get(NOT_SECRETS_VARIABLE, ""))

    def is_declared_secret(self, name: str) -> bool:
        return self._secret is not None and bool(self._secret.match(f".{_normalized(name)}."))

    def is_declared_ordinary(self, name: str) -> bool:
        return self._ordinary is not None and bool(self._ordinary.match(f".{_normalized(name)}."))

    def risk_of(self, name: str) -> Risk:
        # The two variables hold names, which are no secrets themselves.
        if name in (SECRETS_VARIABLE, NOT_SECRETS_VARIABLE) or self.is_declared_ordinary(name):
            return Risk.NONE
        if self.is_declared_secret(name):
            return Risk.ALWAYS
        return _risk_by_words(name[-200:])


def _declared(listing: str) -> re.Pattern[str] | None:
    """Return a pattern for the dotted paths that have one of the listed names in them, with a dot at each end."""
    names = listing.replace(",", " ").split()
    if not names:
        return None
    return re.compile("|".join(fnmatch.translate(f"*.{_normalized(name)}.*") for name in names))


def _normalized(name: str) -> str:
    return name.lower().lstrip("-").replace("-", "_")


def _words_of(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


@lru_cache(maxsize=4096)
def _risk_by_words(name: str) -> Risk:
    section, _, own_name = name.rstrip(".").rpartition(".")
    words = _words_of(name)
    is_odbc_password = own_name in ("pwd", "Pwd")  # In capitals it is the shell's working directory.
    if _VOCABULARY_NAME.search(words):
        return Risk.NONE
    if is_odbc_password or _SECRET_NAME.search(words) or _SECRET_SECTION.search(name):
        return Risk.ALWAYS
    if words.endswith(" token"):
        return Risk.UNLESS_VOCABULARY
    if section and _risk_by_words(section) is not Risk.NONE:
        return _risk_by_words(section) if own_name == "value" else Risk.IF_RANDOM
    if words in ("bearer", "pass") or (words.endswith("key") and not _LOOKUP_KEY_NAME.search(words)):
        return Risk.IF_RANDOM
    return Risk.NONE


def _is_secret(name: str, value: str, risk: Risk) -> bool:
    """Return whether a whole value is a secret, under a name of the given risk."""
    if risk is Risk.NONE or value.lower() in _CONSTANTS:
        return False
    if _looks_random(value):
        return True
    if risk is Risk.IF_RANDOM or (name.lower().endswith("token") and _SPECIAL_TOKEN.fullmatch(value)):
        return False
    return risk is Risk.ALWAYS or not _could_be_vocabulary(value)


def _could_be_vocabulary(value: str) -> bool:
    is_text = " " in value or "\n" in value or not value.isascii()
    return is_text or len(value) < SHORTEST_KNOWN_SECRET or bool(_PLAIN_WORD.fullmatch(value))


def _looks_random(value: str) -> bool:
    """Return whether a value looks generated, and not like words such as `robot0_eye_in_hand_image`."""
    if len(value) < SHORTEST_RANDOM_SECRET or not _KEY_CHARACTERS.fullmatch(value):
        return False
    if _HEX_OR_UUID.search(value):
        return True
    changes_case_often = len(re.findall(r"[a-z][A-Z]", value)) >= 3
    if changes_case_often and sum(map(str.isupper, value)) > len(value) / 3:
        return True
    for run in _UNBROKEN_RUN.findall(value):
        has_scattered_digits = len(re.findall(r"[0-9]+", run)) >= 3
        # Half of random letters are capitals, and far fewer of those in CamelCase.
        has_many_capitals = not run.isupper() and sum(map(str.isupper, run)) > len(run) / 4
        if has_scattered_digits or has_many_capitals:
            return True
    return False


def _reads_as_words(text: str) -> bool:
    """Return whether something with a token's prefix is a name, such as `hf_MistralInstructFinetunedOnAlpaca`."""
    if not text.startswith(_PREFIXES_THAT_NAMES_HAVE_TOO):
        return False
    letters_in_words = sum(map(len, re.findall(r"[A-Z]?[a-z]{3,}", text)))
    return letters_in_words > 0.75 * sum(map(str.isalpha, text)) and not _looks_random(text)


def _is_token(user: str) -> bool:
    """Return whether a URL has a token in the place of the user's name, as some services take it."""
    if len(user) < SHORTEST_RANDOM_SECRET or "@" in user:
        return False
    return user.isalnum() or "%" in user or _looks_random(user)


def _masked_login(login: re.Match[str]) -> str:
    if _is_token(login["user"]):
        return f"{MASK}@"
    return f"{login['user']}:{MASK}@" if login["password"] else login[0]


def _is_flag_of(flag: str, value: str) -> bool:
    return flag.startswith("-") and "=" not in flag and not value.startswith("--")


def _name_in(mapping: Mapping[Any, Any], key: object, section: str) -> str:
    """Return the dotted name of a mapping's item. In `{"name": "HF_TOKEN", "value": ...}` a sibling gives it."""
    name = f"{section}.{key}" if section else str(key)
    if key in ("value", "Value"):
        for label in ("name", "Name", "key", "Key"):
            if isinstance(mapping.get(label), str):
                return f"{section}.{mapping[label]}.value".lstrip(".")
    return name


def _named_strings(settings: Mapping[Any, Any], section: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _named_strings(value, _name_in(settings, key, section))
        elif isinstance(value, str):
            yield _name_in(settings, key, section), value


def _secret_values_after(name: re.Match[str], risk: Risk) -> Iterator[re.Match[str]]:
    """Yield the secrets that follow a name in a text: one value, or the items of a YAML list."""
    text = name.string
    separator = _ASSIGNS.match(text, name.end())
    if separator is None and name[0].startswith("-"):
        separator = _BLANKS.match(text, name.end())
    if separator is not None:
        if separator[0].strip() == ":" and name[0].lower() in _PROSE_NAMES:
            risk = _risk_in_prose(name)
        value = _VALUE.match(text, separator.end())
        if value is not None and _is_secret_in_text(name[0], value, risk):
            yield value
        item = _NEXT_ITEM.match(text, separator.end())
        if value is not None or item is not None:
            yield from _secret_items(name[0], item, risk)
            return
    # Whatever stands between them, as in a table or a sentence, a random value right after such a name is a secret.
    separator = _LOOSE_SEPARATOR.match(text, name.end())
    value = _VALUE.match(text, separator.end()) if separator else None
    if value is not None and _is_secret_in_text(name[0], value, Risk.IF_RANDOM):
        yield value


def _secret_items(name: str, item: re.Match[str] | None, risk: Risk) -> Iterator[re.Match[str]]:
    while item is not None:
        value = _VALUE.match(item.string, item.end())
        if value is None:
            return
        if _is_secret_in_text(name, value, risk):
            yield value
        item = _NEXT_ITEM.match(item.string, _end_of(value))


def _end_of(value: re.Match[str]) -> int:
    rest = _REST_OF_BARE_VALUE.match(value.string, value.end()) if value["bare"] else None
    return (rest or value).end()


def _risk_in_prose(name: re.Match[str]) -> Risk:
    """Return the risk of a common word before a colon. "The next token: cat" is prose, but a line's start is a key."""
    before = name.string[max(0, name.start() - 80) : name.start()]
    starts_its_line = not before.rpartition("\n")[2].strip(" \t+-")
    if not starts_its_line:
        return Risk.IF_RANDOM
    return Risk.UNLESS_VOCABULARY if name[0].lower() == "token" else Risk.ALWAYS


def _is_secret_in_text(name: str, value: re.Match[str], risk: Risk) -> bool:
    if value["bare"] is None:
        return _is_secret(name, value["quoted"] or value["escaped"] or value["list"], risk)
    if _CODE.match(value.string, value.start("bare")):
        return False  # It says where the secret is, as in `token=os.environ["HF_TOKEN"]`.
    word = _END_OF_WORD.split(value["bare"])[0] or value["bare"]
    opens_a_block = word in ("{", "[", "(")
    return not opens_a_block and _is_secret(name, word, risk)
