"""Secrets that follow their names inside a text: a command line, a config file, code, a table or prose."""

import re
from collections.abc import Iterator

from trackhub.support.secrets.names import Names, Risk
from trackhub.support.secrets.values import MASK, PLAIN_WORD, is_secret_value, looks_like_password

_PROSE_NAMES = ("token", "secret", "credentials", "cookie", "auth")

# A setting inside a text is a name, a separator and a value. Quotes are escaped where JSON is inside JSON.
NAME = re.compile(r"(?<![\w.-])[\w.-]{1,80}+")
_ASSIGNS = re.compile(
    r"""(?:\\*+["']|\*\*|`)?\]?(?:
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
_SETTING_START = re.compile(r"[ \t+-]*+[\w.-]++ *+: *+|(export )?[\w.-]++=")  # Of YAML, or of a shell.
_EXPRESSION = re.compile(r"[\w.]++\(|[),;]")  # A call, or the code after a string that ends in a name.
_LIST_ITEM = re.compile(r"""[^\s"',\[\]]++""")
_END_OF_LINE = re.compile(r"(?m)[ \t\r]*+$")
_PLACEHOLDER = re.compile(r"(?i)your|example|placeholder|xxx|\.\.\.|^<.*>$")
_FILE_NAME = re.compile(r"\.(py|json|ya?ml|txt|toml|ini|cfg|env|pem)$")
_CODE = re.compile(
    r"(?:[a-z_.]+|Optional)[(\[].{0,200}[)\]]|(args|self|cfg|config|settings|os)\.[A-Za-z_]"
    r"|((Secret)?[sS]tr\b|\$[A-Z_]+|\$\{[\w.:]+\})(?![^\s,)])"
)


def mask_by_name(text: str, names: Names, *, may_be_prose: bool) -> str:
    """Return a text with the secrets masked that follow their names.

    In what may be prose or a model's code, such names are ordinary words. There a value is masked only if it looks
    like a password, or stands as a setting does.
    """
    if "|" in text:
        text = _TABLE_ROW.sub(lambda row: _masked_row(row, names), text)
    pieces = []
    done = 0
    for name in NAME.finditer(text):
        risk = names.risk_of(name[0])
        if risk is Risk.NONE or name.start() < done or _FILE_NAME.search(name[0]):
            continue
        for value in _secret_values_after(name, risk):
            if not may_be_prose or names.is_declared_secret(name[0]) or _stands_out_from_prose(name, value):
                quote = value["quote"] or value["escaped_quote"] or ""
                pieces += [text[done : value.start()], quote, MASK, quote]
                done = _end_of(value)
    return "".join([*pieces, text[done:]])


def _masked_row(row: re.Match[str], names: Names) -> str:
    name, value = row["name"], row["value"].strip()
    is_setting = name.lower() not in _PROSE_NAMES and (" " not in value or names.is_declared_secret(name))
    if is_secret_value(name, value, names.risk_of(name)) and (is_setting or looks_like_password(value)):
        return f"|{name}|{MASK}|"
    return row[0]


def _stands_out_from_prose(name: re.Match[str], value: re.Match[str]) -> bool:
    word = _word_of(value)
    if _EXPRESSION.match(word):
        return False
    if any(map(looks_like_password, _LIST_ITEM.findall(word))):
        return True
    if name[0].lower() in _PROSE_NAMES or _PLACEHOLDER.search(word):
        return False
    if value["bare"] is None:
        return value["list"] is None or word[1] in "\"'"
    if name[0].startswith("--"):
        return not PLAIN_WORD.fullmatch(word)  # Not "the --password flag".
    is_alone = _END_OF_LINE.match(value.string, value.start() + len(word))
    return bool(is_alone and _SETTING_START.fullmatch(_line_before(value)))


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
    if _line_before(name).strip(" \t+-"):
        return Risk.IF_RANDOM
    return Risk.UNLESS_VOCABULARY if name[0].lower() == "token" else Risk.ALWAYS


def _line_before(found: re.Match[str]) -> str:
    return found.string[max(0, found.start() - 200) : found.start()].rpartition("\n")[2]


def _is_secret_in_text(name: str, value: re.Match[str], risk: Risk) -> bool:
    if value["bare"] and _CODE.match(value.string, value.start("bare")):
        return False  # It says where the secret is, as in `token=os.environ["HF_TOKEN"]`.
    word = _word_of(value)
    opens_a_block = value["bare"] and word in ("{", "[", "(")
    return not opens_a_block and is_secret_value(name, word, risk)


def _word_of(value: re.Match[str]) -> str:
    """Return a value without its quotes, or the punctuation after it."""
    if value["bare"] is None:
        return value["quoted"] or value["escaped"] or value["list"]
    return _END_OF_WORD.split(value["bare"])[0] or value["bare"]
