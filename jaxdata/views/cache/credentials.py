"""What looks like a credential. It changes no row, and not even its digest belongs in a cache."""

import os
import re
from typing import Any

from jaxdata.storage.urls import is_url, shown

_WORDS = (
    r"(API|AUTH|ACCESS|ACCOUNT|SESSION|SECRET|PRIVATE|SAS|HF|HUB)_?(KEY|TOKEN)(_?ID)?"
    r"|SECRET|PASSW(OR)?D|CREDENTIALS?|AUTHORIZATION|CONNECTION_STRING"
)
is_secret_variable = re.compile(f"({_WORDS})(?![a-z])", re.IGNORECASE).search
# At the end only, since `PASSWORD_PATTERN` is a setting.
_is_secret_name = re.compile(f"({_WORDS})$", re.IGNORECASE).search
is_secret_file = re.compile(
    r"(^|/)(\.aws/|\.ssh/|run/secrets/)"
    r"|(^|/)(\.netrc|\.?token|stored_tokens|\.?secrets?|\.?credentials?)(\.(json|ya?ml|toml))?$"
    r"|_credentials\.json$|\.pem$"
).search


def is_credential(name: str, value: Any) -> bool:
    if type(value) is dict:
        return name.lower().endswith("storage_options")
    if type(value) not in (str, bytes) or not _is_secret_name(name):
        return False
    # `session_key = "session_id"` names a column.
    return not (name.lower().endswith("key") and re.fullmatch("[A-Za-z_]{,20}", str(value)))


def secret_values() -> set[str]:
    """The values of variables that are named like credentials, less switches such as "true"."""
    values = (value for name, value in os.environ.items() if is_secret_variable(name))
    return {value for value in values if len(value) >= 8}


def without_credentials(text: str) -> str:
    """A URL without its password, signature and expiry. Any other text is left as it is."""
    return shown(text) if is_url(text) and len(text.split()) == 1 else text
