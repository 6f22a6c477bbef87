"""User datasets: texts, text pairs, words, chats, retrieval sets, images or audio."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from exporters.data import columns
from exporters.data.sampling import sample_values
from exporters.pipeline.request import Request, TextRole
from exporters.spec import DataError

TEXT, VISION, SPEECH = "text", "vision", "speech"

Label = str | tuple[str, ...]
"""A tuple has the tags of an item's words, its accepted answers or its classes, and may be empty. "" is no label."""
Qrels = dict[int, dict[int, int]]
"""The relevance of each judged document, by the query's row and then the document's row."""


class DatasetItem(NamedTuple):
    row: int
    """The 1-based row number. Title lines, the header and empty rows are not counted."""
    sources: tuple[str, ...]
    """One text, a text pair, or the path of one image or audio file. Empty if the item has `words` or `messages`."""
    label: Label = ""
    words: tuple[str, ...] = ()
    messages: tuple[dict[str, Any], ...] = ()
    role: TextRole = ""
    """Set for the items of a retrieval set."""

    def to_request(self) -> Request:
        return Request(self.sources, self.words, self.messages, self.role)


@dataclass(frozen=True)
class Dataset:
    name: str
    fingerprint: str
    """A hash of the rows, independent of the file format. It identifies the dataset in cache keys and results."""
    modality: str = TEXT
    items: tuple[DatasetItem, ...] = field(default=(), repr=False, hash=False)
    qrels: Qrels = field(default_factory=dict, repr=False, compare=False)
    """Non-empty for a retrieval set, whose items are its queries and then its documents, with distinct rows."""
    column_summary: str = field(default="", repr=False, compare=False)
    """The columns that the items were read from, for display."""
    class_names: tuple[str, ...] = field(default=(), repr=False, compare=False)
    """The names that the file declares for its integer labels."""

    @property
    def has_pairs(self) -> bool:
        return len(self.items[0].sources) == 2

    @property
    def has_labels(self) -> bool:
        return bool(self.qrels) or self.items[0].label != ""

    @classmethod
    def from_items(
        cls,
        name: str,
        items: Sequence[DatasetItem],
        qrels: Qrels | None = None,
        column_summary: str = "",
        class_names: tuple[str, ...] = (),
    ) -> "Dataset":
        """Create a dataset from items, detecting their modality and computing the fingerprint."""
        modality, qrels = _detect_modality(name, items), qrels or {}
        digest = hashlib.sha256()
        for item in items:
            label = item.label.casefold() if isinstance(item.label, str) else item.label
            # Empty values are omitted, so that stored fingerprints of texts and files remain valid.
            retrieval_values = filter(None, (item.role, sorted(qrels.get(item.row, {}).items())))
            digest.update(json.dumps([item.row, _get_content_key(item, modality), label, *retrieval_values]).encode())
        digest.update("\n".join(class_names).encode())
        return cls(name, digest.hexdigest()[:12], modality, tuple(items), qrels, column_summary, class_names)

    def exclude_items(self, other: "Dataset") -> "Dataset":
        """Return the dataset without the items whose texts or file contents also occur in `other`."""
        return self._remove_duplicates(
            other, f"every row of {self.name} is used for calibration: pass other rows to --calibration_data"
        )

    def sample_items(self, row_count: int) -> "Dataset":
        """Return row_count items, sampled with a fixed seed, without `qrels`."""
        return Dataset.from_items(self.name, sample_values(self.items, row_count), None, self.column_summary)

    def split_items(self, row_count: int) -> tuple["Dataset", "Dataset"]:
        """Return row_count items, sampled with a fixed seed, and the remaining items.

        A duplicated text never occurs in both datasets. A retrieval set's queries and unjudged documents are each split
        in that proportion, and a judged document is in every dataset that has one of its queries.
        """
        if self.qrels:
            judged_rows, fraction = _get_judged_rows(self.qrels), row_count / len(self.items)
            queries = [item for item in self.items if item.row in self.qrels]
            documents = [item for item in self.items if item.role == "document" and item.row not in judged_rows]
            items = sample_values(queries, max(1, round(len(queries) * fraction)))
            items += sample_values(documents, round(len(documents) * fraction))
        else:
            items = sample_values(self.items, row_count)
        sample = self._select_items(items)
        return sample, self._remove_duplicates(sample, f"{self.name} has too few distinct rows for a held-out split")

    def _remove_duplicates(self, other: "Dataset", message_if_empty: str) -> "Dataset":
        excluded_keys = {_get_content_key(item, other.modality) for item in other.items}
        remaining_items = [item for item in self.items if _get_content_key(item, self.modality) not in excluded_keys]
        if not any(item.row in self.qrels or not self.qrels for item in remaining_items):
            raise DataError(message_if_empty)
        return self._select_items(remaining_items)

    def _select_items(self, items: Iterable[DatasetItem]) -> "Dataset":
        """Return the dataset of `items`, and of the judged documents of the queries among them."""
        rows = {item.row for item in items}
        qrels = {row: relevances for row, relevances in self.qrels.items() if row in rows}
        rows |= _get_judged_rows(qrels)
        selected_items = [item for item in self.items if item.row in rows]
        return Dataset.from_items(self.name, selected_items, qrels, self.column_summary, self.class_names)

    def flatten_pairs(self) -> "Dataset":
        """Return a dataset in which the texts of each pair are separate, consecutive items."""
        if not self.has_pairs:
            return self
        items = (item._replace(sources=(text,)) for item in self.items for text in item.sources)
        return replace(self, items=tuple(items))


def _get_judged_rows(qrels: Qrels) -> set[int]:
    return {row for relevances in qrels.values() for row in relevances}


def _detect_modality(name: str, items: Sequence[DatasetItem]) -> str:
    first_source = next(iter(items[0].sources), "")
    if items[0].role or not (columns.is_media_file(first_source) and Path(first_source).is_absolute()):
        return TEXT
    modalities = {SPEECH if item.sources[0].lower().endswith(columns.AUDIO_SUFFIXES) else VISION for item in items}
    if len(modalities) > 1:
        raise DataError(f"{name} has both image and audio files: put them in separate datasets")
    return modalities.pop()


def _get_content_key(item: DatasetItem, modality: str) -> tuple[Any, ...]:
    """Return a hashable, JSON-serializable form of the item's texts, or the SHA-256 digest of its file."""
    if item.words:
        return (item.words,)
    if item.messages:
        return tuple((json.dumps(message, sort_keys=True, default=str), None) for message in item.messages)
    if modality == TEXT:
        return item.sources
    with Path(item.sources[0]).open("rb") as stream:
        return (hashlib.file_digest(stream, "sha256").hexdigest(),)
