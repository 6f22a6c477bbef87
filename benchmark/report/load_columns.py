"""The figures of a row under `--request_rate`, as the terminal and the page show them."""

from dataclasses import replace

from benchmark.core.status import Status
from benchmark.results.row import Row

STAGE_COLUMNS = ("queue_ms", "preprocess_ms", "model_ms", "postprocess_ms")


def is_load_result(row: Row) -> bool:
    """Return whether `row` shows that its request rate is held, or that it is not."""
    return bool(row.config.request_rate) and (row.is_timed or row.status is Status.OVERLOADED)


def remove_request_rate(row: Row) -> Row:
    """Return a copy of `row` whose labels do not name the rate."""
    return replace(row, config=row.config.reset_request_rate())


def get_load_values(row: Row) -> dict[str, float | None]:
    """Return the figures of `row` by heading. Those that are missing or invalid are None."""
    latencies = {"median ms": row.median_latency_ms, "p99 ms": row.get_percentile(99)}
    latencies |= {name.replace("_", " "): row[name] for name in STAGE_COLUMNS}
    achieved_rate = row.achieved_rate if is_load_result(row) else None
    return {"achieved/s": achieved_rate} | (latencies if row.is_timed else dict.fromkeys(latencies))
