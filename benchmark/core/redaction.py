"""Redaction of passwords, tokens and keys from all printed and saved output.

An option's value is redacted when it enters a Sweep, so the rest of the program cannot leak it. Code that must pass the
real value to a server or a library calls `get_unredacted`.

A known credential becomes `***`, so that rotating it changes no Config. Any other value that is not known to be
harmless becomes `***` and a digest, because it may be a setting, whose change must stay visible.
"""

import hashlib
import os
import re
import shlex
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import unquote

from benchmark.core import harmless_values
from benchmark.core.errors import UsageError

REDACTED = "***"
SECRETS_ENV_VAR = "BENCHMARK_SECRETS"
"""The environment variable with the unredacted option values of a record or a plan, one per line."""
MIN_SECRET_LENGTH = 4
"""A shorter secret would match unrelated substrings of a message."""
DIGEST_BYTES = 3
"""Enough to detect a change, and too few to confirm a guess among many."""

_DIGEST = rf"\*\*\*[0-9a-f]{{{2 * DIGEST_BYTES}}}"
_REDACTION = re.compile(rf"{_DIGEST}|\*\*\*")
_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]+:/+"
_SECRET_KEY = r"(?i:(?<!cache)(?<!cache_)key|token|secret|pass(?:word|wd|phrase)?|pwd|credentials?|auth(?:orization)?)"
_ADDRESS = re.compile(rf"({_SCHEME})?(.*)", re.DOTALL)
_REDACTED_ADDRESS = re.compile(rf"((?:{_SCHEME})?(?:\*\*\*@?)?[\w.:\[\]-]*)(/[^?#]*)?([?#].*)?", re.DOTALL)
_ASSIGNMENT = re.compile(r"""(\w+)=((?:'[^']*'|"'"|[\w@%+=:,./*-])*)""")
_URL = re.compile(rf"\b{_SCHEME}\S*")
_LOGIN = re.compile(r"""(?<![^\s=,'"])[^\s/\\:=,'"]+:[^\s/\\]*@""")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_SECRET_IN_TEXT = re.compile(rf"({_SECRET_KEY}=)(?!\*\*\*)[^\s,]+")
_OPTION_SEPARATOR = re.compile(r",(?=\s*[\w.]+\s*=[^=])")


class RedactedString(str):
    """An option's value as it appears in results. The attribute `unredacted` holds the user's original value."""

    unredacted: str

    @classmethod
    def from_values(cls, redacted: str, unredacted: str) -> "RedactedString":
        value = cls(redacted)
        value.unredacted = unredacted
        return value

    def __str__(self) -> str:
        return self  # `Config.from_dict` calls str(), which must preserve `unredacted`.


def needs_secret(name: str) -> bool:
    """Return whether a run needs the unredacted value of the option `name`."""
    return _is_address_option(name) or name.endswith("_options") or _is_secret_name(name)


def redact_option(name: str, value: str) -> str:
    """Return `value` with its secrets redacted. `get_unredacted` recovers the original if `needs_secret(name)`."""
    if isinstance(value, RedactedString) or (redacted := redact_value(name, value)) == value:
        return value
    return RedactedString.from_values(redacted, value) if needs_secret(name) else redacted


def redact_plugin_option(name: str, value: str) -> str:
    """Like `redact_option`, for a free-form string that its plug-in does not declare to be public."""
    if isinstance(value, RedactedString) or _is_address_option(name) or _is_secret_name(name):
        return redact_option(name, value)
    if harmless_values.is_trivial(value) or is_digest(value):
        return value
    return RedactedString.from_values(_compute_digest(name, value), value)


def format_variables(variables: Mapping[str, str]) -> str:
    """Return shell-quoted assignments, with a digest for each value that is not known to be harmless."""
    assignments = []
    for name, value in variables.items():
        if harmless_values.is_harmless_variable(name, value) and not is_digest(value):
            assignments.append(f"{name}={shlex.quote(value)}")
        else:
            assignments.append(f"{name}={value if is_digest(value) else _compute_digest(name, value)}")
    return " ".join(assignments)


def is_digest(value: str) -> bool:
    """Return whether `value` is the saved form of a value that was not known to be harmless."""
    return bool(re.fullmatch(_DIGEST, value))


def get_unredacted(value: str) -> str:
    """Return the user's original value. Never print or save the result."""
    return value.unredacted if isinstance(value, RedactedString) else value


def restore_secret(name: str, value: str) -> str:
    """Return `value` with its original, which is read from SECRETS_ENV_VAR if `value` was saved redacted.

    Raise UsageError if no line of that variable matches.
    """
    specified = get_unredacted(value)
    if (redacted := redact_value(name, specified)) != specified:
        return RedactedString.from_values(redacted, specified)
    if REDACTED not in specified:
        return value
    for line in os.environ.get(SECRETS_ENV_VAR, "").splitlines():
        unredacted = line.removeprefix(f"{name}=")
        is_candidate = unredacted != line or value != REDACTED  # Every line would match a fully redacted value.
        is_match = redact_value(name, unredacted) == value or (
            is_digest(value) and _compute_digest(name, unredacted) == value
        )
        if is_candidate and unredacted != value and is_match:
            return RedactedString.from_values(value, unredacted)
    raise UsageError(f"the secret in --{name} {value} was not saved: set the full value in ${SECRETS_ENV_VAR}")


@lru_cache(maxsize=4096)
def redact_value(name: str, value: str) -> str:
    """Return `value` of the option or column `name`, with each secret replaced by `***`."""
    if _is_secret_name(name):
        return REDACTED
    if _is_address_option(name):
        return value if is_digest(value) else _redact_server_address(value)
    if name == "provider_options":
        return ",".join(map(_redact_setting, _OPTION_SEPARATOR.split(value)))
    if name == "variables":
        return _redact_stored_variables(value)
    return _redact_address(value) if re.match(_SCHEME, value) else _redact_logins(value)


def redact_message(message: str) -> str:
    """Redact logins, hub tokens and `key=value` secrets in a `message` that may quote any argument."""
    return _SECRET_IN_TEXT.sub(rf"\1{REDACTED}", _redact_logins(message))


def redact_secrets(message: str, value: str) -> str:
    """Remove the secrets of the RedactedString `value` from a library's or a server's `message`."""
    if (unredacted := get_unredacted(value)) == value:
        return message
    match = re.fullmatch("(.*)".join(map(re.escape, _REDACTION.split(value))), unredacted, re.DOTALL)
    secrets = list(match.groups()) if match else []
    for compound_secret in list(secrets):  # Add the password of `name:password` and each query value.
        secrets.append(compound_secret.partition(":")[2])
        secrets += [pair.partition("=")[2] for pair in compound_secret.split("&")]
    secrets += [unquote(secret) for secret in secrets]
    message = message.replace(unredacted, value)
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= MIN_SECRET_LENGTH:
            message = message.replace(secret, REDACTED)
    return message


def _is_address_option(name: str) -> bool:
    return name == "cluster" or name.endswith("_url")


def _is_secret_name(name: str) -> bool:
    return bool(re.search(rf"{_SECRET_KEY}\s*$", name))


def _redact_address(address: str) -> str:
    """Redact the login and the query. A password may contain any character, so the login extends to the last `@`."""
    scheme, remainder = _ADDRESS.findall(address)[0]
    login, at_sign, location = remainder.rpartition("@")
    if re.search("[?#]", login):  # The `@` may be part of the query.
        return scheme + REDACTED
    location = re.sub(r"([?#]).+", rf"\1{REDACTED}", location, flags=re.DOTALL)
    return f"{scheme}{REDACTED}@{location}" if at_sign else scheme + location


def _redact_server_address(address: str) -> str:
    """Like `_redact_address`, and also replace a path that is not known to be harmless, or a malformed address."""
    if not (match := _REDACTED_ADDRESS.fullmatch(_redact_address(address))):
        return _compute_digest("address", address)
    origin, path, query = match.groups("")
    if not harmless_values.is_harmless_url_path(path) and not is_digest(path[1:]):
        path = f"/{_compute_digest('path', path)}"
    return origin + path + query


def _redact_setting(setting: str) -> str:
    key, equals, value = setting.partition("=")
    if not equals or not re.fullmatch(r"\s*[\w.-]+\s*", key):  # A malformed setting may be a bare secret.
        return setting if not setting or is_digest(setting) else _compute_digest("", setting)
    if value and _is_secret_name(key):
        return f"{key}={REDACTED}"
    if re.match(_SCHEME, value):
        return f"{key}={_redact_server_address(value)}"
    # The last setting of a list may end with a comma.
    if harmless_values.is_harmless_provider_option(key.strip(), value.rstrip(",")) or is_digest(value):
        return setting
    return f"{key}={_compute_digest(key.strip(), value)}"


def _redact_stored_variables(assignments: str) -> str:
    """Redact a value of the column `variables`, which releases up to 0.3.0 saved in clear."""

    def redact_assignment(match: re.Match[str]) -> str:
        return format_variables({match[1]: "".join(shlex.split(match[2]))})

    return _ASSIGNMENT.sub(redact_assignment, assignments)


@lru_cache(maxsize=256)
def _compute_digest(name: str, value: str) -> str:
    """Return `***` and a digest that is the same on every host. scrypt makes each guess of `value` expensive."""
    value_bytes, salt = (text.encode(errors="backslashreplace") for text in (value, f"benchmark:{name}"))
    return REDACTED + hashlib.scrypt(value_bytes, salt=salt, n=1 << 13, r=8, p=1, dklen=DIGEST_BYTES).hex()


def _redact_logins(text: str) -> str:
    text = _URL.sub(lambda url: _redact_address(url[0]), text)
    text = _LOGIN.sub(lambda login: login[0] if re.match(_SCHEME, login[0]) else f"{REDACTED}@", text)
    return _HUB_TOKEN.sub(REDACTED, text)
