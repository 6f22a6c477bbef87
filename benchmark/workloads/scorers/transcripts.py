"""Word error rate of transcripts, or character error rate for scripts that are written without spaces."""

import unicodedata
from collections.abc import Sequence

import regex

from benchmark.workloads.scorers.base import (
    CHARACTER_ERROR_RATE,
    WORD_ERROR_RATE,
    ColumnValues,
    ScoredRows,
    build_score_columns,
    compute_flips,
)

UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
UNSPACED_CHARACTER_PATTERN = regex.compile("|".join(rf"\p{{scx={script}}}" for script in UNSPACED_SCRIPTS))
WORD_SEPARATOR_PATTERN = regex.compile(r"[\p{Dash_Punctuation}/]")
PUNCTUATION_PATTERN = regex.compile(r"\p{Punctuation}")


def score_transcripts(rows: ScoredRows) -> ColumnValues:
    """Without labels, fp32's transcripts are the ground truth."""
    import jiwer

    ground_truth = [normalize_transcript(row.expected if row.label is None else row.label) for row in rows]
    actual = [normalize_transcript(row.actual) for row in rows]
    expected = [normalize_transcript(row.expected) for row in rows]
    metric, compute_error_rate = WORD_ERROR_RATE, jiwer.wer
    if _is_unspaced(ground_truth):
        metric, compute_error_rate = CHARACTER_ERROR_RATE, jiwer.cer
        ground_truth, actual, expected = (
            [text.replace(" ", "") for text in texts] for texts in (ground_truth, actual, expected)
        )
    error_rates = (compute_error_rate(ground_truth, texts) for texts in (actual, expected))
    return compute_flips(rows) | build_score_columns(metric, *error_rates)


def normalize_transcript(text: str) -> str:
    """Fold case and Unicode variants, split words at hyphens and slashes, and remove other punctuation."""
    text = WORD_SEPARATOR_PATTERN.sub(" ", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(PUNCTUATION_PATTERN.sub("", text).split())


def _is_unspaced(texts: Sequence[str]) -> bool:
    """Return whether `texts` have more characters of unspaced scripts than words of other scripts."""
    character_count = word_count = 0
    for text in texts:
        remaining_text, count = UNSPACED_CHARACTER_PATTERN.subn(" ", text)
        character_count += count
        word_count += len(remaining_text.split())
    return character_count > word_count
