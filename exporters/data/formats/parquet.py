"""Parquet, through pyarrow."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from exporters.data.data_file import DataFile
from exporters.data.table import Table, TableRow, to_cell
from exporters.spec import DataError

MAGIC = b"PAR1"
BATCH_ROW_COUNT = 256


def is_parquet(file: DataFile) -> bool:
    return file.suffix == ".parquet" or file.read_prefix(len(MAGIC)) == MAGIC


def open_parquet(file: DataFile) -> Table:
    def iter_rows() -> Iterator[TableRow]:
        with _open_reader(file) as reader:
            batches = reader.iter_batches(BATCH_ROW_COUNT, use_threads=False)
            rows = (row for batch in batches for row in zip(*(column.to_pylist() for column in batch.columns)))
            for number, values in enumerate(rows, 1):
                yield TableRow(number, list(map(to_cell, values)))

    with _open_reader(file) as reader:
        schema = reader.schema_arrow
    return Table(file.path, schema.names, iter_rows, row_unit="row", class_names=_get_class_names(schema))


@contextlib.contextmanager
def _open_reader(file: DataFile) -> Iterator[Any]:
    import pyarrow.parquet

    with file.open_binary() as stream:
        try:
            yield pyarrow.parquet.ParquetFile(stream, pre_buffer=False)
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise DataError(f"{file.path} is not a readable Parquet file ({type(error).__name__})") from error


def _get_class_names(schema: Any) -> dict[str, tuple[str, ...]]:
    """Return the names of each `ClassLabel` column, which the `datasets` library stores in the schema's metadata."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        elements = {
            name: feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            for name, feature in features.items()
        }
        return {
            name: tuple(map(str, element["names"]))
            for name, element in elements.items()
            if isinstance(element, dict) and element.get("_type") == "ClassLabel"
        }
    except (TypeError, LookupError, ValueError, AttributeError):
        return {}
