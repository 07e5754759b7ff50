"""Keeps tokens, passwords and signed URLs out of all that a run stores, prints or sends, and out of its identity."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

HIDDEN = "<hidden>"

_KEY = re.compile(
    r"(?i)(.*[_-])?(password|passwd|secret|credentials|authorization|connection_string"
    r"|(api|access|account|private|secret)[_-]?key([_-]id)?"
    r"|(access|api|auth|bearer|hf|hub|refresh|sas|session)[_-]token)|token"
)
# Most other keys that end in `token` are a tokenizer's or a model's, such as `pad_token`, so their value must tell.
_RANDOM = re.compile(r"hf_\w+|(?![<\[])\S*[A-Za-z0-9]{16}\S*")
_VARIABLE = re.compile(r"(?i).*(token|secret|password|passwd|key|key_id)")
_URL = re.compile(r"\w://[^\s'\"]+")
_SIGNING = (
    r"x-(?:amz|goog)-[\w-]+|(?:awsaccesskey|googleaccess|key-pair-)id|signature|expires|policy|[\w-]*token|api_?key"
    r"|key(?==AIza)|password|secret|sig|s[etv]|sk(?:oid|tid|t|e)"
)
_IN_A_URL = re.compile(
    r"(?i)(?<=://)(?!\$\{)[^/:@]*:(?!\d+/)[^@]*(?=@)"  # user:password@
    r"|(?<=https://)[^/:@$]+(?=@)"  # token@
    rf"|(?P<name>[?&](?:{_SIGNING})=)(?!\$\{{)[^&#,\]]+"
)

_known: set[str] = set()  # the secrets of the configs that this process has seen


def is_secret(key: str, value: object) -> bool:
    """Whether a setting's name says so. `key` is dotted."""
    name = str(key).rpartition(".")[2].lower()
    if not isinstance(value, str):
        return type(value) is int and name.endswith(("password", "passwd"))
    if name != "token" and _KEY.fullmatch(name):
        return True
    is_fsspecs = str(key).endswith("storage_options.key")
    return is_fsspecs or (name.endswith("token") and bool(_RANDOM.fullmatch(value)))


def in_urls(text: str, stand_in: Callable[[str], str]) -> str:
    """With `stand_in(secret)` for each login, and for each part of a query that signs its URL."""

    def replaced(found: re.Match[str]) -> str:
        name = found["name"] or ""
        return name + stand_in(found[0].removeprefix(name))

    return _URL.sub(lambda url: _IN_A_URL.sub(replaced, url[0]), text) if "://" in text else text


def _in_a_value(text: str) -> str:
    # A short one, such as a database's "postgres", could be any setting's value by chance.
    if len(text) >= 16:
        for name, value in os.environ.items():
            if len(value) >= 16 and value in text and _VARIABLE.fullmatch(name):
                text = text.replace(value, HIDDEN)
    return in_urls(text, lambda _: HIDDEN)


def hidden(node: Any, key: str = "") -> Any:
    """A copy of a config, with None for each secret setting, and `HIDDEN` for a secret within any other."""
    if isinstance(node, Mapping):
        return {name: hidden(value, f"{key}.{name}") for name, value in node.items()}
    if isinstance(node, list | tuple):
        return [hidden(value, key) for value in node]
    if is_secret(key, node):
        _known.add(str(node))
        return None
    return _in_a_value(node) if isinstance(node, str) else node


def hidden_in(text: str) -> str:
    """A message, a command or a diff, without the secrets that `hidden` has seen or would see."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN) if len(secret) >= 6 else text
    return _in_a_value(text)


def unsigned(value: Any) -> Any:
    """A setting's value as it is with any credentials, or with none."""
    if isinstance(value, list):
        return [unsigned(entry) for entry in value]
    if not isinstance(value, str):
        return value
    return re.sub(rf"[?&][\w-]+={HIDDEN}|{HIDDEN}@", "", _in_a_value(value))


def without_secrets(settings: Mapping[str, object]) -> dict[str, object]:
    """Of settings by dotted key, those that may count in an identity."""
    return {
        key: unsigned(value)
        for key, value in settings.items()
        if not (is_secret(key, value) or (value is None and _KEY.fullmatch(str(key).rpartition(".")[2])))
    }
