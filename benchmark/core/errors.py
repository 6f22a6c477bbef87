"""User-facing exceptions, and helpers that format error messages."""

import difflib
from collections.abc import Iterable

from exporters.error_messages import split_sentences

MAX_REASON_LENGTH = 400


class UsageError(ValueError):
    """The request is invalid. The command exits with code 2."""


class Unavailable(Exception):
    """An engine or a device is not available on this host. The message states the cause and the remedy."""


class PlanWarning(UserWarning):
    """A plan's measurements may not be valid for this host or this input."""


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return a " (did you mean X?)" suffix with the closest match for `name` in `known_names`, or "" if none."""
    matches = difflib.get_close_matches(name.lower(), list(known_names), n=1)
    return f" (did you mean {matches[0]}?)" if matches else ""


def format_one_line(message: object) -> str:
    """Return `message` as one line, dropping the trailing sentences that exceed MAX_REASON_LENGTH.

    No sentence is truncated, and the first is always included.
    """
    line, *remaining_sentences = split_sentences(message)
    for sentence in remaining_sentences:
        if len(line) + len(sentence) >= MAX_REASON_LENGTH:
            break
        line += f" {sentence}"
    return line


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def format_list(items: Iterable[str], max_items: int, separator: str = ", ") -> str:
    """Join the first `max_items` unique `items`, and append the count of those omitted."""
    unique_items = list(dict.fromkeys(items))
    suffix = f" and {len(unique_items) - max_items} more" if len(unique_items) > max_items else ""
    return separator.join(unique_items[:max_items]) + suffix
