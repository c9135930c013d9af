"""Recognising secrets by their names and forms, and masking them.

A name alone rarely settles it: `api_key` always holds a secret, but `oov_token` and `obs_key` usually do not. So a name
has a `Risk`, which says how much its value must look like a secret to be masked.
"""

from trackhub.support.secrets.forms import without_login, without_password
from trackhub.support.secrets.masker import Masker
from trackhub.support.secrets.names import NOT_SECRETS_VARIABLE, SECRETS_VARIABLE, is_secret_name
from trackhub.support.secrets.values import MASK

__all__ = [
    "MASK",
    "NOT_SECRETS_VARIABLE",
    "SECRETS_VARIABLE",
    "Masker",
    "is_secret_name",
    "without_login",
    "without_password",
]
