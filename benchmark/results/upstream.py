"""Conversion of the rows of upstream's detail CSV to this project's columns and values."""

import hashlib
import math
from typing import Any

from benchmark.core.status import Status
from benchmark.results.columns import UPSTREAM_COLUMNS
from benchmark.results.csv_merge import CsvRow
from benchmark.results.grouping import get_row_key
from benchmark.results.row import CELL_COLUMNS
from exporters.spec import Device, Precision

VARIANCE_FACTOR = 1000
OPTIMIZERS = {"true": "by_script", "false": "no_opt"}
"""Upstream's `-o` was originally a boolean flag."""
PROVIDERS = {"cpu": "CPU", "cuda": "CUDA", "dml": "Dml", "migraphx": "MIGraphX", "tensorrt": "Tensorrt"}


def convert_rows(rows: list[CsvRow]) -> None:
    """Convert upstream's `rows` in place. They have no run id, so a new run is assumed wherever a cell repeats."""
    seen_cells: set[tuple[Any, ...]] = set()
    run_id = ""
    for row in rows:
        row.update(status=Status.UNCHECKED.value, reason="upstream's benchmark checks no outputs")
        row["recipe"] = "per_tensor" if row["precision"] == Precision.INT8 else None
        if row["engine"] == "onnxruntime":
            row.update(provider=_get_provider(row), optimizer=OPTIMIZERS.get(row["optimizer"], row["optimizer"]))
        if row["latency_variance"] is not None:
            row["latency_variance"] *= VARIANCE_FACTOR
            row["stdev_ms"] = math.sqrt(max(0, row["latency_variance"])) or None  # Upstream rounds most to zero.
        cell = get_row_key(row, CELL_COLUMNS)
        if cell in seen_cells or not run_id:
            first_row_repr = repr([row[name] for name in UPSTREAM_COLUMNS])
            seen_cells, run_id = set(), f"upstream-{hashlib.sha256(first_row_repr.encode()).hexdigest()[:10]}"
        seen_cells.add(cell)
        row["run_id"] = run_id


def _get_provider(row: CsvRow) -> str:
    """Return the execution provider. `providers` holds upstream's raw `--provider`, which applies only on a GPU."""
    name = (row["providers"] or "cuda") if row["device"] == Device.CUDA else "cpu"
    return f"{PROVIDERS[name.lower()]}ExecutionProvider" if name.lower() in PROVIDERS else name
