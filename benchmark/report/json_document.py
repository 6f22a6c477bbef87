"""`--format json`: one run as one JSON document. docs/report.md describes its fields."""

import json
import math
import shlex
from typing import Any

from benchmark.core.config import EAGER
from benchmark.report.load_columns import STAGE_COLUMNS, is_load_result
from benchmark.results.grouping import group_rows
from benchmark.results.row import PERCENTILES, Accuracy, Costs, Row, get_column_values
from benchmark.results.run_state import RunState, format_tags
from exporters.spec import Device, Precision

FORMAT_VERSION = 1
GENERATION_FIELDS = ("new_tokens", "ttft_ms", "token_ms", "tokens_per_s", "tokens_per_step")
REFERENCE_CONFIG = {"engine": EAGER, "precision": Precision.FP32.value, "device": Device.CPU.value}


def print_document(run_state: RunState, rows: list[Row]) -> None:
    print(json.dumps(build_document(run_state, rows), indent=2, allow_nan=False))


def build_document(run_state: RunState, rows: list[Row]) -> dict[str, Any]:
    hosts = [event["details"] | {"versions": event["versions"]} for event in run_state.hosts.values()]
    return replace_non_finite(
        {
            "format": FORMAT_VERSION,
            "run_id": run_state.header["run_id"],
            "started": run_state.header["time"],
            "tags": dict(tag.split("=", 1) for tag in shlex.split(format_tags(run_state.header))),
            "hosts": hosts,
            "reference": REFERENCE_CONFIG | {"version": hosts[0]["versions"].get(EAGER) if hosts else None},
            "engines": [_serialize_engine(engine_rows) for engine_rows in group_rows(rows, ["engine"]).values()],
            "results": [_serialize_cell(row.normalize_status()) for row in rows],
        }
    )


def _serialize_engine(rows: list[Row]) -> dict[str, Any]:
    """Describe the engine of rows. It is available if it ran any cell, even one with mismatched outputs."""
    is_available = any(row.status.has_run for row in rows)
    return {
        "name": rows[0].config.engine,
        "version": rows[0].version or None,
        "available": is_available,
        "reason": None if is_available else "; ".join(dict.fromkeys(row.reason for row in rows)),
    }


def _serialize_cell(row: Row) -> dict[str, Any]:
    accuracy = get_column_values(Accuracy, row) | {"tolerance": row.tolerance}
    return {
        "config": row.config.to_dict(),
        **row.shape._asdict(),
        "host": row.host,
        "status": row.status.value,
        "reason": row.reason or None,
        "note": row.note or None,
        "providers": row.providers or None,
        "artifact": row.artifact or None,
        "variables": row.variables or None,
        "latency_ms": _serialize_latency(row) if row.is_timed else None,
        "speedup": {"value": row.speedup, "low": row.speedup_low, "high": row.speedup_high} if row.speedup else None,
        "throughput": _serialize_throughput(row) if row.is_timed and not row.config.request_rate else None,
        "load": {name: row[name] for name in ("achieved_rate", *STAGE_COLUMNS)} if is_load_result(row) else None,
        "generation": {name: row[name] for name in GENERATION_FIELDS} if row.is_timed and row.new_tokens else None,
        "accuracy": None if row.relative_error is None else accuracy,
        "costs": get_column_values(Costs, row) | {"size_mb": row.size_mb},
        "emulated": bool(row.emulated),
        "metrics": row.extra_columns if row.is_timed else {},
    }


def _serialize_latency(row: Row) -> dict[str, Any]:
    return {
        "median": row.median_latency_ms,
        "ci_low": row.ci_low_ms,
        "ci_high": row.ci_high_ms,
        "mean": row.average_latency_ms,
        "stdev": row.stdev_ms,
        "min": row.min_latency_ms,
        "max": row.max_latency_ms,
        **{f"p{percent}": row.get_percentile(percent) for percent in PERCENTILES},
        "calls": row.test_times,
        "rounds": row.rounds,
        "noisy": row.noisy,
        "noisy_reason": row.noisy_reason or None,
    }


def _serialize_throughput(row: Row) -> dict[str, float | None]:
    tokens_per_s = row.QPS * row.shape.sequence_length if row.QPS and row.modality == "text" else None
    tokens_per_s = row.tokens_per_s if row.new_tokens else tokens_per_s
    return {"samples_per_s": row.QPS, "tokens_per_s": tokens_per_s or None, "items_per_s": row.throughput}


def replace_non_finite(value: Any) -> Any:
    """Recursively replace NaN and infinity, which JSON cannot represent, with None."""
    if isinstance(value, dict):
        return {name: replace_non_finite(item) for name, item in value.items()}
    if isinstance(value, list):
        return [replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
