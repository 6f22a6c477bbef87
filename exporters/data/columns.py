"""Selection of a table's text and label columns. An ambiguous table raises DataError that names the flag to pass."""

import itertools
import re
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from exporters.data.sampling import Reservoir
from exporters.data.table import MAX_NAME_LENGTH, NUMBER_PATTERN, SAMPLE_RECORD_COUNT, Table, normalize_name
from exporters.data.values import is_list_literal
from exporters.spec import DataError

NO_LABEL = "none"
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp")
AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")
# fmt: off
TEXT_COLUMN_NAMES = (
    "text", "sentence", "passage", "document", "content", "review", "body", "prompt", "query", "question", "input",
    "message", "comment", "tweet", "utterance",
)
WORD_COLUMN_NAMES = ("tokens", "words")
CHAT_COLUMN_NAMES = ("messages", "conversations", "conversation", "chat")
FILE_COLUMN_NAMES = ("filename", "file", "path", "filepath", "image", "audio")
QUESTION_ANSWERING_COLUMN_NAMES = ("question", "context")
PAIR_COLUMN_NAMES = (
    ("sentence1", "sentence2"), ("text1", "text2"), ("texta", "textb"), ("sentencea", "sentenceb"),
    ("text", "textpair"), ("question1", "question2"), ("premise", "hypothesis"), ("text", "hypothesis"),
    QUESTION_ANSWERING_COLUMN_NAMES,
    *itertools.product(("query", "question"), ("passage", "document", "text", "sentence", "answer")),
)
LABEL_COLUMN_NAMES = (
    "label", "labels", "goldlabel", "class", "category", "target", "sentiment", "score", "relevance", "similarity",
    "isduplicate", "transcription", "transcript",
)
TAG_COLUMN_NAMES = ("nertags", "ner", "tags")
ANSWER_COLUMN_NAMES = ("answers", "answer", "answertext")
KNOWN_COLUMN_NAMES = {
    *TEXT_COLUMN_NAMES, *WORD_COLUMN_NAMES, *CHAT_COLUMN_NAMES, *FILE_COLUMN_NAMES,
    *itertools.chain(*PAIR_COLUMN_NAMES), *LABEL_COLUMN_NAMES, *TAG_COLUMN_NAMES,
}
# fmt: on
SECOND_TEXT_NAME_PATTERN = re.compile(
    r".*(title|passage|document|context|premise|hypothesis)|positive|negative|pos|neg|(text|sentence)[2b]"
)
POSSIBLE_LABEL_NAME_PATTERN = re.compile(r".*(label|class|gold|truth|target|rating|stars|tags|answer|score).*|y|tag")
"""A column with such a name is not selected automatically, but is not ignored either."""
MIN_TEXT_WORDS = 3
"""A column with at least this mean word count is a text column, regardless of its name."""
MAX_LISTED_COLUMNS = 20


class ColumnSelection(NamedTuple):
    """The 0-based indices of the text columns and of the label column."""

    text_indices: tuple[int, ...]
    label_index: int | None
    has_list_literals: bool
    """Whether a text column has lists that are written as strings, as in a CSV file."""

    def format_summary(self, table: Table) -> str:
        label_indices = () if self.label_index is None else (self.label_index,)
        unused_indices = [
            index for index, name in enumerate(table.names) if name and index not in self.text_indices + label_indices
        ]
        label_name = _format_column_names(table, label_indices) if label_indices else NO_LABEL
        summary = f"text: {_format_column_names(table, self.text_indices)}; label: {label_name}"
        return f"{summary}; unused: {_format_column_names(table, unused_indices)}" if unused_indices else summary


def select_columns(table: Table, text_columns: Sequence[str], label_column: str) -> ColumnSelection:
    """Return the columns named by text_columns and label_column, inferring those that are not specified."""
    rows = [row.cells for row in itertools.islice(table.iter_rows(), SAMPLE_RECORD_COUNT)]
    if not rows or not table.names:
        raise DataError(f"{table.path} has no rows")
    column_values = [[cell for cell in column if cell != ""] for column in zip(*rows)]
    label_column = label_column or table.default_label_column
    text_columns = text_columns or list(filter(None, [table.default_text_column]))
    has_label = label_column and (
        normalize_name(label_column) != NO_LABEL or NO_LABEL in map(normalize_name, table.names)
    )
    label_index = _find_column(table, label_column, "--label_column") if has_label else None
    text_indices = tuple(_find_column(table, name, "--text_column") for name in text_columns)
    text_indices = text_indices or _infer_text_columns(table, column_values, label_index)
    if label_index in text_indices:
        raise DataError(f"{table.path}: {table.names[label_index]} cannot be both a text and the label")
    label_index = label_index if label_column else _infer_label_column(table, column_values, text_indices)
    has_list_literals = any(_contains_list_literals(table.names[index], column_values[index]) for index in text_indices)
    return ColumnSelection(text_indices, label_index, has_list_literals)


def _contains_list_literals(name: str, values: list[Any]) -> bool:
    """A text can resemble a list, so all values must be lists unless the column's name implies them."""
    if normalize_name(name) in WORD_COLUMN_NAMES + CHAT_COLUMN_NAMES:
        return any(map(is_list_literal, values))
    return bool(values) and all(map(is_list_literal, values))


def _find_column(table: Table, name: str, flag: str) -> int:
    matches = [index for index, column_name in enumerate(table.names) if column_name == name] or [
        index for index, column_name in enumerate(table.names) if normalize_name(column_name) == normalize_name(name)
    ]
    if len(matches) != 1:
        description = "several columns" if matches else "no column"
        raise DataError(f"{flag}: {table.path} has {description} named {name}; it has {_format_column_names(table)}")
    return matches[0]


def _infer_text_columns(table: Table, column_values: list[list[Any]], label_index: int | None) -> tuple[int, ...]:
    names = ["" if index == label_index else normalize_name(name) for index, name in enumerate(table.names)]
    if len(names) == 1 and names[0] not in LABEL_COLUMN_NAMES:
        return (0,)
    file_indices = [
        index for index in _find_names(names, FILE_COLUMN_NAMES) if any(map(is_media_file, column_values[index]))
    ]
    if len(file_indices) == 1:
        return (file_indices[0],)
    has_tags = any(normalize_name(name) in TAG_COLUMN_NAMES for name in table.names)
    word_indices = [
        index for index in _find_names(names, WORD_COLUMN_NAMES) if has_tags or _contains_lists(column_values[index])
    ]
    chat_indices = [index for index in _find_names(names, CHAT_COLUMN_NAMES) if _contains_lists(column_values[index])]
    named_indices = _find_names(names, TEXT_COLUMN_NAMES)
    if len(chat_indices) == 1 or (len(word_indices) == 1 and has_tags):
        return (chat_indices[0],) if chat_indices else (word_indices[0],)
    pairs = [pair for pair in PAIR_COLUMN_NAMES if all(names.count(name) == 1 for name in pair)]
    if QUESTION_ANSWERING_COLUMN_NAMES in pairs:
        pairs = [QUESTION_ANSWERING_COLUMN_NAMES]
    if len(pairs) == 1:
        return tuple(map(names.index, pairs[0]))
    matches = named_indices + word_indices
    if matches:
        matches += [
            index
            for index, name in enumerate(names)
            if index not in (*matches, label_index) and _may_be_second_text(name, column_values[index])
        ]
    else:
        matches = [
            index for index, cells in enumerate(column_values) if index != label_index and _contains_texts(cells)
        ]
    if len(matches) == 2 and names[matches[0]] == "query" != names[matches[1]]:
        return tuple(matches)
    if len(matches) != 1:
        description = (
            f"{_format_column_names(table, sorted(matches))} could each be the text"
            if matches
            else f"none of {_format_column_names(table)} is the text"
        )
        raise DataError(f"{table.path}: {description}: name one column, or a pair, with --text_column")
    return (matches[0],)


def _may_be_second_text(name: str, values: list[Any]) -> bool:
    if name in LABEL_COLUMN_NAMES or POSSIBLE_LABEL_NAME_PATTERN.fullmatch(name):
        return False
    if SECOND_TEXT_NAME_PATTERN.fullmatch(name):
        return not all(isinstance(value, str) and NUMBER_PATTERN.fullmatch(value) for value in values)
    return _contains_texts(values)


def _infer_label_column(table: Table, column_values: list[list[Any]], text_indices: tuple[int, ...]) -> int | None:
    names = ["" if index in text_indices else normalize_name(name) for index, name in enumerate(table.names)]
    name_groups = _get_label_name_groups(table, column_values[text_indices[0]], text_indices)
    matches = next(filter(None, (_find_names(names, group) for group in name_groups)), [])
    if len(matches) == 1 and column_values[matches[0]]:
        return matches[0]
    # The leading rows of a sorted file have a single class, or no label.
    samples = _sample_columns(table, [index for index in range(len(names)) if index not in text_indices])
    names = [name if index in samples else "" for index, name in enumerate(names)]
    matches = next(filter(None, (_find_names(names, group) for group in name_groups)), [])
    if len(matches) == 1:
        return matches[0]
    matches = matches or [
        index
        for index, values in samples.items()
        if POSSIBLE_LABEL_NAME_PATTERN.fullmatch(names[index]) or _contains_classes(values)
    ]
    if not matches:
        return None
    if len(column_values) == 2 and not table.has_header:
        return matches[0]
    raise DataError(
        f"{table.path}: {_format_column_names(table, matches, ' or ')} may be the label: "
        f"name the label with --label_column, or pass --label_column {NO_LABEL}"
    )


def _get_label_name_groups(
    table: Table, text_values: list[Any], text_indices: tuple[int, ...]
) -> list[tuple[str, ...]]:
    """Return the names that identify the label column, in groups of descending precedence."""
    text_names = tuple(normalize_name(table.names[index]) for index in text_indices)
    if any(map(is_media_file, text_values)):  # For an audio file, a text column is its transcript.
        return [LABEL_COLUMN_NAMES + TEXT_COLUMN_NAMES]
    if text_names == QUESTION_ANSWERING_COLUMN_NAMES:
        return [ANSWER_COLUMN_NAMES, LABEL_COLUMN_NAMES]
    if text_names[0] in WORD_COLUMN_NAMES or _contains_lists(text_values):
        return [TAG_COLUMN_NAMES, LABEL_COLUMN_NAMES]
    return [LABEL_COLUMN_NAMES, ("gold",)]


def _sample_columns(table: Table, indices: list[int]) -> dict[int, list[Any]]:
    """Return a sample of the non-empty cells of each column in `indices` that has any, from all rows of the table."""
    reservoirs = {index: Reservoir[Any](SAMPLE_RECORD_COUNT) for index in indices}
    for row in table.iter_rows() if indices else ():
        for index, reservoir in reservoirs.items():
            if row.cells[index] != "":
                reservoir.add_value(row.cells[index])
    return {index: reservoir.values for index, reservoir in reservoirs.items() if reservoir.values}


def _find_names(names: Sequence[str], expected_names: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(names) if name in expected_names]


def _contains_lists(values: list[Any]) -> bool:
    return any(isinstance(value, list) or is_list_literal(value) for value in values)


def _contains_texts(values: list[Any]) -> bool:
    if not values or not all(isinstance(value, str) for value in values) or all(map(is_list_literal, values)):
        return False
    word_counts = [len(value.split(maxsplit=SAMPLE_RECORD_COUNT)) for value in values]
    return is_media_file(values[0]) or statistics.fmean(word_counts) >= MIN_TEXT_WORDS


def _contains_classes(values: list[Any]) -> bool:
    """Return whether values look like labels: lists, repeated values, or numbers that are not all plain digits."""
    if _contains_lists(values):
        return True
    values = [value for value in values if isinstance(value, str)]
    has_fractions = all(map(NUMBER_PATTERN.fullmatch, values)) and not all(value.isdigit() for value in values)
    return has_fractions or 1 < len(set(values)) <= len(values) / 2


def _format_column_names(table: Table, indices: Sequence[int] = (), separator: str = ", ") -> str:
    names = [table.names[index][:MAX_NAME_LENGTH] or "(unnamed)" for index in indices or range(len(table.names))]
    listed_names = separator.join(names[:MAX_LISTED_COLUMNS] + ["..."] * (len(names) > MAX_LISTED_COLUMNS))
    return listed_names if table.has_header else f"column {listed_names}"


def is_media_file(name: Any) -> bool:
    return isinstance(name, str) and name.lower().endswith(IMAGE_SUFFIXES + AUDIO_SUFFIXES)
