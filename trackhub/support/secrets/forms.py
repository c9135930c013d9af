"""Secrets that show by their form alone: private keys, logins, signed URLs, and the tokens of well-known services."""

import re

from trackhub.support.secrets.values import MASK, SHORTEST_RANDOM_SECRET, looks_random

_ISSUED_TOKEN = re.compile(
    r"\b(?:(?:hf|gh[pousr])_[A-Za-z0-9]{30}|(?:github_pat_|sk-|xox[abp]-)[\w-]{30}|glpat-[\w-]{20})[\w-]*+"
    r"|(?<![\w-])eyJ[\w-]{10,}+\.eyJ[\w-]{10,}+\.[\w-]++"  # A JSON Web Token.
)
_BEGUN_TOKEN = re.compile(r"\b(?:hf_|gh[pousr]_|github_pat_|sk-|xox[abp]-|glpat-|eyJ)[\w.-]++\Z")
_PREFIXES_THAT_NAMES_HAVE_TOO = ("hf_", "sk-")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(-----END [A-Z ]*PRIVATE KEY-----|\Z)", re.DOTALL)
_USERINFO = re.compile(
    r"(?<=://)(?<!abfs://)(?<!abfss://)(?<!wasb://)(?<!wasbs://)"  # Azure puts a container's name there.
    r"""(?P<user>[^\s/:\["']{0,256})(?P<password>:(?![0-9]{1,5}[/?#])[^\s"']{0,512})?"""
    r"@(?!sha256:)"  # A container image's digest.
)
_URL_SIGNATURE = re.compile(r"(?i)(?P<before>(?:[?&]|&amp;)(?:sig|(?:x-\w+-)?signature)=)[\w%+/=~-]{6,}")
_CURL_LOGIN = re.compile(
    r"(?P<before>\bcurl\b(?:\\\r?\n|(?!curl ).){0,500}?"
    r"""[ \t](?:-[a-zA-Z]{0,5}[uU] ?|--(?:proxy-)?user[ =])["']?[^\s:"']{0,256}:)"""
    r"""(?!\$)[^\s"']+"""  # With a dollar sign, it only names a variable.
)


def mask_by_form(text: str) -> str:
    """Return a text with its private keys, logins, signatures of URLs and tokens of well-known services masked."""
    text = _PRIVATE_KEY.sub(MASK, text)
    if "=" in text:
        text = _URL_SIGNATURE.sub(rf"\g<before>{MASK}", text)
    if "curl" in text:
        text = _CURL_LOGIN.sub(rf"\g<before>{MASK}", text)
    if "@" in text:
        text = _USERINFO.sub(_masked_login, text)
    return _ISSUED_TOKEN.sub(lambda token: token[0] if _reads_as_words(token[0]) else MASK, text)


def mask_begun_token(text: str) -> str:
    """Return a text with its end masked if that is how a token of a well-known service begins."""
    return _BEGUN_TOKEN.sub(lambda token: token[0] if _reads_as_words(token[0]) else MASK, text)


def without_password(url: str) -> str:
    """Return a URL without its password or token, but with its user's name."""
    return _USERINFO.sub(lambda login: "" if _is_token(login["user"]) else f"{login['user']}@", url)


def without_login(url: str) -> str:
    """Return a URL without its user's name and password."""
    return _USERINFO.sub("", url)


def _reads_as_words(text: str) -> bool:
    """Return whether something with a token's prefix is a name, such as `hf_MistralInstructFinetunedOnAlpaca`."""
    if not text.startswith(_PREFIXES_THAT_NAMES_HAVE_TOO):
        return False
    letters_in_words = sum(map(len, re.findall(r"[A-Z]?[a-z]{3,}", text)))
    return letters_in_words > 0.75 * sum(map(str.isalpha, text)) and not looks_random(text)


def _is_token(user: str) -> bool:
    """Return whether a URL has a token in the place of the user's name, as some services take it."""
    if len(user) < SHORTEST_RANDOM_SECRET or "@" in user:
        return False
    return user.isalnum() or "%" in user or looks_random(user)


def _masked_login(login: re.Match[str]) -> str:
    if _is_token(login["user"]):
        return f"{MASK}@"
    return f"{login['user']}:{MASK}@" if login["password"] else login[0]
