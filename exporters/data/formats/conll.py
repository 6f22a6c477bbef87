"""CoNLL column files and CoNLL-U: one word per line, and an empty line after each sentence.

Each table row is a sentence, and each of its cells is a list with one value per word.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from exporters.data.data_file import DataFile
from exporters.data.table import SAMPLE_RECORD_COUNT, Table, TableRow, make_column_numbers
from exporters.spec import DataError

SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
CONLLU_COLUMNS = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
DOCUMENT_MARKER = "-DOCSTART-"
COMMENT_PATTERN = re.compile(r"#begin |#end |# ?(newdoc|newpar|[\w.: -]+ =( |$))|# \w+ [a-z]+[^\t]*$")
"""`#` alone does not start a comment, because it is a word in tweets and in the Penn Treebank."""
ENTITY_TAG_PATTERN = re.compile(r"O|[BIESLU]-\S+")
PART_OF_SPEECH_PATTERN = re.compile(r"[A-Z$]+|\W+|-[LR]RB-")
NON_WORD_ID_PATTERN = re.compile(r"\d+[-.]\d+")
"""The id of a multiword token or an empty node in CoNLL-U."""
MAX_COLUMN_COUNT = 32
"""Bounds the cost of format detection on a file of long texts."""
MIN_VALID_FRACTION = 0.8
MIN_SENTENCE_WORDS = 3
"""The mean sentence length from which a file with part-of-speech tags is detected by its content."""


def is_conll(file: DataFile) -> bool:
    if file.suffix in SUFFIXES:
        return True
    sentences = list(_iter_sentences(itertools.islice(file.iter_lines(), SAMPLE_RECORD_COUNT)))
    words = [word.cells for sentence in sentences for word in sentence]
    # A file with a few malformed lines is still detected, so that it is rejected instead of being read as plain text.
    line_count, words = len(words), [cells for cells in words if len(cells) > 1 and " " not in "".join(cells[:2])]
    if len(words) <= line_count * MIN_VALID_FRACTION:
        return False
    if _is_conllu(words) or (len(words) > 1 and _find_entity_column(words)):
        return True
    has_sentences = 1 < len(sentences) <= len(words) / MIN_SENTENCE_WORDS and len(set(map(len, words))) == 1
    return has_sentences and _match_most(PART_OF_SPEECH_PATTERN, [cells[-1] for cells in words])


def open_conll(file: DataFile) -> Table:
    """By default the words are the first column that is not an index, and the tags are the last entity column."""
    sentences = list(itertools.islice(_iter_sentences(file.iter_lines()), SAMPLE_RECORD_COUNT))
    if not sentences:
        raise DataError(f"{file.path} has no rows")
    words = [word.cells for sentence in sentences for word in sentence]
    column_count, is_conllu = len(words[0]), _is_conllu(words)

    def iter_rows() -> Iterator[TableRow]:
        for sentence in _iter_sentences(file.iter_lines()):
            for number, cells in sentence:
                if len(cells) != column_count:
                    raise DataError(f"{file.path}, line {number}: {len(cells)} values for {column_count} columns")
            rows = [cells for _, cells in sentence if not (is_conllu and NON_WORD_ID_PATTERN.fullmatch(cells[0]))]
            yield TableRow(sentence[0].number, [list(column) for column in zip(*rows)] or [""] * column_count)

    if is_conllu:
        return Table(file.path, CONLLU_COLUMNS, iter_rows, default_text_column="form", default_label_column="upos")
    names = make_column_numbers(column_count)
    word_index = 1 if column_count > 1 and all(cells[0].isdigit() for cells in words) else 0
    tag_index = _find_entity_column(words) or column_count - 1
    tag_column = names[tag_index] if tag_index > word_index else ""
    return Table(
        file.path, names, iter_rows, False, default_text_column=names[word_index], default_label_column=tag_column
    )


def _is_conllu(words: Sequence[list[str]]) -> bool:
    has_ids = all(cells[0].isdigit() or NON_WORD_ID_PATTERN.fullmatch(cells[0]) for cells in words)
    return has_ids and len(words[0]) == len(CONLLU_COLUMNS) and any("_" in cells for cells in words)


def _find_entity_column(words: Sequence[list[str]]) -> int | None:
    """Return the index of the last column, other than the first, whose values are entity tags such as B-PER."""
    indices = [index for index, values in enumerate(zip(*words)) if index and _match_most(ENTITY_TAG_PATTERN, values)]
    return max(indices, default=None)


def _match_most(pattern: re.Pattern[str], values: Sequence[str]) -> bool:
    return sum(bool(pattern.fullmatch(value)) for value in values) > len(values) * MIN_VALID_FRACTION


def _iter_sentences(lines: Iterable[str]) -> Iterator[list[TableRow]]:
    """Yield each sentence as one row per word."""
    sentence: list[TableRow] = []
    for number, line in enumerate(itertools.chain(lines, [""]), 1):
        line = line.strip(" \t\n")  # Other whitespace, such as a no-break space, can be a word.
        if not line or line.startswith(DOCUMENT_MARKER):
            if sentence:
                yield sentence
            sentence = []
        elif sentence or not COMMENT_PATTERN.match(line):
            sentence.append(
                TableRow(number, re.split(r" *\t *" if "\t" in line else " +", line, maxsplit=MAX_COLUMN_COUNT))
            )
