"""Collection and validation of the column values that engines and workloads report."""

from collections.abc import Collection, Mapping
from typing import Any

from benchmark.core.columns import get_columns
from benchmark.engines.base import BaseEngine
from benchmark.results.columns import load_plugin_metrics
from benchmark.results.row import ROW_COLUMNS, Accuracy, EngineMetadata
from exporters.spec import ModelError

ENGINE_METADATA_COLUMNS = get_columns(EngineMetadata).keys()


def get_accuracy_values(accuracy: Accuracy) -> dict[str, Any]:
    return {name: value for name, value in vars(accuracy).items() if value not in (None, "")}


def collect_engine_metadata(engine: BaseEngine, thorough: bool) -> dict[str, Any]:
    """Return what `engine` reports on its last call. With `thorough`, its next call must be `bind`."""
    metadata = engine.facts()
    if thorough:
        metadata = metadata | engine.collect_extra_metadata()
    return validate_reported_values(metadata, ENGINE_METADATA_COLUMNS, engine.job.config.engine)


def validate_reported_values(
    values: Mapping[str, Any], builtin_columns: Collection[str], reporter: str
) -> dict[str, Any]:
    """Return `values` as Python scalars. Raise ModelError for one that would be lost or overwrite another column."""
    validated = {}
    for name, value in values.items():
        if (column := ROW_COLUMNS[name] if name in builtin_columns else load_plugin_metrics().get(name)) is None:
            raise ModelError(
                f"{reporter} reports {name}, which is not a column that it may set: declare a Metric with a new name"
            )
        validated[name] = value = value.item() if hasattr(value, "item") else value
        if value is not None and not isinstance(value, int | float if column.kind is float else column.kind):
            raise ModelError(f"{reporter} reports {value!r} as {name}, which is declared as {column.kind.__name__}")
    return validated
