"""Validation of `--tag KEY=VALUE`, which labels a run."""

import re
from collections.abc import Iterable

from benchmark.core.errors import UsageError
from benchmark.core.redaction import redact_message

TAG_PATTERN = re.compile(r"([\w.-]+)=(.+)")


def validate_tags(tags: Iterable[str]) -> tuple[str, ...]:
    """Return `tags` with their secrets redacted. Raise UsageError for a malformed tag or a repeated key."""
    tags_by_key: dict[str, str] = {}
    for tag in tags:
        if not (match := TAG_PATTERN.fullmatch(tag)):
            raise UsageError(f"--tag takes KEY=VALUE, such as commit=1a2b3c4, not {redact_message(tag)}")
        key, value = match.groups()
        if key in tags_by_key:
            raise UsageError(f"--tag has two values for {key}: keep one")
        tags_by_key[key] = f"{key}={redact_message(value)}" if key.lower() == "key" else redact_message(tag)
    return tuple(tags_by_key.values())
