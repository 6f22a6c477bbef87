"""Conversion of table cells to texts, words, chat messages and labels. No structured value becomes a text."""

import ast
import json
import re
import warnings
from typing import Any

from exporters.data.table import ErrorCell, replace_surrogates, to_cell

LIST_LITERAL_PATTERN = re.compile(r"""\[\s*(['"{].*['"}]\s*|[-.]?\d[-\d.,\s]*)?\]""", re.DOTALL)
LITERAL_PATTERN = re.compile(LIST_LITERAL_PATTERN.pattern + r"""|\{\s*['"].*\}""", re.DOTALL)
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class CellError(ValueError):
    """A cell that cannot be converted. The message completes a sentence that starts with the column's name."""


def is_list_literal(cell: Any) -> bool:
    return isinstance(cell, str) and bool(LIST_LITERAL_PATTERN.fullmatch(cell))


def parse_literal(cell: Any) -> Any:
    """Return the list or the dict that a string spells in JSON or in Python syntax, as `DataFrame.to_csv` writes it.

    Return any other cell unchanged.
    """
    if not (isinstance(cell, str) and LITERAL_PATTERN.fullmatch(cell)):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(cell)
        # NumPy prints ['a' 'b'], which Python evaluates as ['ab'].
        if "".join(repr(value).split()) == "".join(cell.split()):
            return value
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    raise CellError("has a list or an object that is not valid JSON: save the file as JSON Lines or Parquet")


def to_text(cell: Any) -> str:
    if not isinstance(cell, str):
        raise CellError(f"has {_describe_value(cell)}, where a text is expected")
    return cell


def is_chat(cell: Any) -> bool:
    return isinstance(cell, list) and any(isinstance(element, dict) for element in cell)


def to_words(cell: list[Any], is_word_column: bool) -> tuple[str, ...]:
    """Return the words of a list. Unless `is_word_column`, strings that contain spaces are texts, and are rejected."""
    if not all(isinstance(word, str) for word in cell):
        raise CellError("has a list whose elements are not all strings, where words or chat messages are expected")
    if not is_word_column and any(" " in word.strip() for word in cell):
        raise CellError("has a list of texts: write one text per row, or name a column of words `tokens`")
    return tuple(map(replace_surrogates, cell))


def to_messages(cell: list[Any]) -> tuple[dict[str, Any], ...]:
    """Return a chat in the format of `apply_chat_template`. ShareGPT's `from` and `value` are converted."""
    return tuple(_to_message(message, number) for number, message in enumerate(cell, 1))


def _to_message(value: Any, number: int) -> dict[str, Any]:
    # A Parquet struct has None for each key that only other messages have.
    message = {key: element for key, element in value.items() if element is not None} if isinstance(value, dict) else {}
    if "role" not in message and isinstance(sender := message.get("from"), str):
        message = {"role": SHAREGPT_ROLES.get(sender, sender), "content": message.get("value")}
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(isinstance(part, dict) and type(part.get("text")) is str for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(message.get("role"), str) or not isinstance(content, str):
        raise CellError(f"has a list whose element {number} is not a chat message with a `role` and a text `content`")
    return message | {"content": replace_surrogates(content)}


def to_label(cell: Any) -> str | tuple[str, ...]:
    """Return a scalar label, or the elements of a list. Both layouts of SQuAD's `answers` give the answers' texts."""
    value = parse_literal(cell)
    if isinstance(value, dict) and "text" in value:
        value = value["text"] if isinstance(value["text"], list) else [value["text"]]
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise CellError(f"has {_describe_value(value)}, where a label is expected")
    labels = tuple(to_cell(element.get("text") if _is_answer(element) else element) for element in value)
    if not all(isinstance(label, str) and label for label in labels):
        raise CellError("has a list with an empty or structured element, where names or numbers are expected")
    return labels


def _is_answer(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() <= {"text", "answer_start", "answer_end", "answer_id", "id"}


def _describe_value(value: Any) -> str:
    descriptions = {list: "a list", dict: "an object", bytes: "binary data", ErrorCell: "an error value such as #N/A"}
    return descriptions.get(type(value), f"a value of type {type(value).__name__}")
