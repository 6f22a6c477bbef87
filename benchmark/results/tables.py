"""The rows of the fusion, detail, summary and profile CSVs, and the function that writes them."""

from pathlib import Path

from benchmark.core.config import format_label
from benchmark.core.errors import UsageError
from benchmark.core.status import Status
from benchmark.results import csv_merge
from benchmark.results.columns import (
    FUSION_COLUMNS,
    FUSION_OPERATORS,
    NEVER_BLANK_COLUMNS,
    NONE_TEXT,
    SUMMARY_KEY_COLUMNS,
)
from benchmark.results.csv_merge import CsvRow
from benchmark.results.grouping import group_values
from benchmark.results.output_files import OutputFiles, get_managed_columns
from benchmark.results.row import CELL_COLUMNS, Row
from benchmark.results.run_state import RunState
from exporters.spec import Shape

PROFILE_KEY_COLUMNS = ("model_name", "config", *Shape._fields, "operator", "provider")


def write_tables(files: OutputFiles, run_state: RunState, rows: list[Row]) -> tuple[list[Path], Exception | None]:
    """Write all CSVs. Return the written paths and the first error. One file's failure does not stop the others."""
    summary_rows = build_summary_rows(rows, run_state.header["time"])
    tables = [
        (files.detail, get_managed_columns("detail"), CELL_COLUMNS, [_to_detail_csv_row(row) for row in rows]),
        (files.summary, get_managed_columns("summary"), (*SUMMARY_KEY_COLUMNS, "variant"), summary_rows),
        (files.fusion, get_managed_columns("fusion"), ("model_filename",), build_fusion_rows(run_state)),
    ]
    if profile_rows := build_profile_rows(run_state):
        tables.append((files.profile, tuple(profile_rows[0]), PROFILE_KEY_COLUMNS, profile_rows))
    written_paths: list[Path] = []
    first_error = None
    for path, columns, key_columns, csv_rows in tables:
        try:
            csv_merge.append_rows(path, columns, key_columns, csv_rows, run_state.header["run_id"])
        except (OSError, UsageError) as error:
            first_error = first_error or error
        else:
            written_paths.append(path)
    return written_paths, first_error


def build_summary_rows(rows: list[Row], start_time: str) -> list[CsvRow]:
    """Return one row for each Config that has an `ok` cell, with the mean latency in a column for each Shape."""
    ok_rows = (row for row in rows if row.normalize_status().status is Status.OK and row.average_latency_ms is not None)
    ok_rows = (row for row in ok_rows if not row.config.request_rate)  # Their latency is not that of a batch.
    return [
        {name: value for name, value in _to_detail_csv_row(group[0]).items() if name in SUMMARY_KEY_COLUMNS}
        | {"run_id": group[0].run_id, "datetime": start_time}
        | {"variant": format_label(config, excluded_fields=SUMMARY_KEY_COLUMNS) or NONE_TEXT}
        | {_format_shape_column(*row.shape): row.average_latency_ms for row in group}
        for config, group in group_values((row.config, row) for row in ok_rows).items()
    ]


def _format_shape_column(batch_size: int, sequence_length: int) -> str:
    return f"b{batch_size}_s{sequence_length}" if sequence_length else f"b{batch_size}"


def build_fusion_rows(run_state: RunState) -> list[CsvRow]:
    """Return one row for each ONNX graph that the run used."""
    rows_by_graph = {}
    for cell in run_state.cells.values():
        metadata = run_state.get_cell_metadata(cell)
        if "operators" in metadata:
            csv_row = metadata | cell.config.to_dict() | metadata["versions"]
            csv_row |= {name: metadata["operators"].get(name, 0) for name in FUSION_OPERATORS}
            csv_row.update(
                model_filename=metadata["artifact"],
                datetime=run_state.header["time"],
                run_id=run_state.header["run_id"],
            )
            rows_by_graph[metadata["host"], metadata["artifact"]] = {name: csv_row.get(name) for name in FUSION_COLUMNS}
    return list(rows_by_graph.values())


def build_profile_rows(run_state: RunState) -> list[CsvRow]:
    """Return one row for each operator type of each profiled cell."""
    return [
        {
            "model_name": profile.config.model_name,
            "config": format_label(profile.config),
            **profile.shape._asdict(),
            **operator_time._asdict(),
            "share": profile.get_time_share(operator_time),
            "trace": profile.trace,
            "run_id": run_state.header["run_id"],
        }
        for profile in run_state.get_profiles()
        for operator_time in profile.operators
    ]


def _to_detail_csv_row(row: Row) -> CsvRow:
    """Return the CSV values of `row`. As in upstream's CSV, its columns are blank where they do not apply."""
    values = row.to_dict()
    values |= {name: NONE_TEXT for name in NEVER_BLANK_COLUMNS if values.get(name) == ""}
    return values | {
        "custom_layer_num": row.config.custom_layer_num or None,
        "sequence_length": row.shape.sequence_length or None,
        "io_binding": row.config.io_binding if row.config.provider else None,
    }
