"""Reading of a Dataset from a table, a retrieval set or a directory of media files."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from exporters.data import columns, retrieval
from exporters.data.dataset import Dataset, DatasetItem
from exporters.data.sampling import sample_values
from exporters.data.table import normalize_name
from exporters.data.table_reader import TableReader
from exporters.spec import DataError

MAX_FILE_COUNT = 1_000_000
INDEX_FILENAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
"""If a directory contains one of these files, that table is read instead of the directory listing."""


def read_dataset(path: Path, max_rows: int, text_columns: Sequence[str] = (), label_column: str = "") -> Dataset:
    """Read at most `max_rows` rows from path, sampled with a fixed seed and kept in their original order."""
    name = Path(os.path.abspath(path)).name  # noqa: PTH100  Keep a symlink's name.
    if name.isdigit() and path.parent.name == "fd":
        name = "pipe"  # The descriptor number in /dev/fd/63 depends on the shell.
    with_labels = normalize_name(label_column) != columns.NO_LABEL
    try:
        if retrieval_files := retrieval.find_retrieval_files(path):
            if text_columns or (label_column and with_labels):
                raise DataError(f"{path} is a retrieval set with fixed columns: omit --text_column and --label_column")
            return retrieval.read_retrieval_set(name, retrieval_files, max_rows, with_labels)
        index_path = next((path / filename for filename in INDEX_FILENAMES if (path / filename).is_file()), None)
        if path.is_dir() and not index_path:
            if not (items := sample_values(_validate_items(path, _iter_directory_items(path, with_labels)), max_rows)):
                raise DataError(f"{path} has no image or audio files")
            label_source = "subdirectory or transcript" if items[0].label else columns.NO_LABEL
            return Dataset.from_items(name, items, column_summary=f"media files; label: {label_source}")
        reader = TableReader(index_path or path, text_columns, label_column)
        if not (items := sample_values(_validate_items(path, reader.iter_items()), max_rows)):
            raise DataError(f"{path} has no rows with a text ({reader.format_summary()})")
        return Dataset.from_items(name, items, column_summary=reader.format_summary(), class_names=reader.class_names)
    except OSError as error:
        raise DataError(f"cannot read {error.filename or path}: {error.strerror}") from error


def _iter_directory_items(directory: Path, with_labels: bool) -> Iterator[tuple[str, DatasetItem]]:
    """Yield (relative path, item) for each media file.

    The label is the name of the file's subdirectory or, for audio, the content of a .txt file with the same stem.
    """
    files: list[Path] = []
    visited_paths: set[str] = set()
    for parent, subdirectories, filenames in os.walk(directory.absolute(), followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited_paths:  # Symlinks can form a cycle.
            subdirectories.clear()
            continue
        visited_paths.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith((".", "__")))
        files += [Path(parent, name) for name in filenames if columns.is_media_file(name) and not name.startswith(".")]
        if len(files) > MAX_FILE_COUNT:
            raise DataError(f"{directory} has more than {MAX_FILE_COUNT:,} files: pass a directory with a subset")
    for row_number, file in enumerate(sorted(files), 1):
        relative_path, transcript_path = file.relative_to(directory.absolute()), file.with_suffix(".txt")
        label = relative_path.parent.name
        if file.suffix.lower() in columns.AUDIO_SUFFIXES and transcript_path.is_file():
            label = transcript_path.read_text("utf-8-sig", "replace").strip()
        yield str(relative_path), DatasetItem(row_number, (str(file),), label if with_labels else "")


def _validate_items(path: Path, items: Iterable[tuple[str, DatasetItem]]) -> Iterator[DatasetItem]:
    """Yield the items. Raise DataError if only some have a label, or if they mix texts, words and chats."""
    label_locations: dict[bool, str] = {}
    kind_locations: dict[str, str] = {}
    for location, item in items:
        label_locations.setdefault(item.label != "", location)
        if len(label_locations) == 2:
            raise DataError(
                f"{path}: {label_locations[False]} has no label, and {label_locations[True]} has one: "
                f"label every row, or pass --label_column {columns.NO_LABEL}"
            )
        kind_locations.setdefault(
            "a list of words" if item.words else "a chat" if item.messages else "a text", location
        )
        if len(kind_locations) == 2:
            description = ", and ".join(f"{location} has {kind}" for kind, location in kind_locations.items())
            raise DataError(f"{path}: {description}: write every row in the same form")
        yield item
