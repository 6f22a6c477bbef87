"""Construction of a Row for each cell of a `RunState`."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from benchmark.core.columns import Metric
from benchmark.core.config import PROBLEM_KEY
from benchmark.core.status import Status
from benchmark.results import ratios
from benchmark.results.columns import FUSION_OPERATORS, get_metrics
from benchmark.results.grouping import get_row_key, group_rows, group_values
from benchmark.results.latency_series import LatencySeries
from benchmark.results.migrations import predates_blank_figures
from benchmark.results.row import (
    DISTURBED_REASON,
    PERCENTILES,
    RATE_COLUMNS,
    ROUND_VARIANCE_REASON,
    ROW_COLUMNS,
    Row,
    Timing,
    is_contended,
)
from benchmark.results.run_state import Cell, RunState, format_tags
from benchmark.results.statistics import NOISY_THRESHOLD, RoundVariance, compute_median_interval
from exporters.spec import Shape

Interval = tuple[float, float] | None
HOST_DRIFT_REASON = "the host's speed drifted, as the control shows: rely on speedup and compare, or use a quieter host"
EAGER_MATCH_FIELDS = (
    *PROBLEM_KEY,
    "device",
    "device_id",
    "threads",
    "instances",
    "environment",
    "host",
    *Shape._fields,
)


def get_hardware_columns(details: dict[str, Any]) -> dict[str, str]:
    """Return the `cpu` and `host_gpus` columns from a host's `details`."""
    return {"cpu": details["cpu"], "host_gpus": ", ".join(dict.fromkeys(details["gpus"]))}


def build_detail_rows(run_state: RunState) -> list[Row]:
    """Return a Row for every cell that has a round or has been finalized."""
    cells = [cell for cell in run_state.cells.values() if cell.rounds or cell.status]
    metrics = get_metrics()
    rows = [_build_row(run_state, cell, bounds, metrics) for cell, bounds in zip(cells, compute_intervals(cells))]
    # A ratio of latencies under load depends on the queues, and says little about the engines' speeds.
    local_rows = (row for row in rows if not row.config.is_remote and not row.config.request_rate)
    _add_speedups([row for row in local_rows if row.is_timed and row.latency_series.bursts_ms])
    _set_noisy_reasons(rows)
    return rows


def _add_speedups(rows: list[Row]) -> None:
    eager_rows = {get_row_key(row, EAGER_MATCH_FIELDS): row for row in rows if row.config.is_eager}
    for row in rows:
        if baseline := eager_rows.get(get_row_key(row, EAGER_MATCH_FIELDS)):
            row.speedup, bounds = (1.0, (1.0, 1.0)) if row is baseline else ratios.compute_latency_ratio(baseline, row)
            row.speedup_low, row.speedup_high = bounds or (None, None)


def _set_noisy_reasons(rows: list[Row]) -> None:
    """Set `noisy_reason` in each noisy row. Similar cells share one variance estimate, and therefore one cause."""
    timed_rows = (row for row in rows if row.latency_series.round_medians_ms)
    for group in group_rows(timed_rows, ("model_name", "device", "engine")).values():
        if noisy_rows := [row for row in group if row.noisy]:
            # Under load, rounds have different arrivals, and there is no speed-up to rely on.
            is_drift = not any(row.config.request_rate for row in noisy_rows) and _is_host_drift(group)
            cause = HOST_DRIFT_REASON if is_drift else ROUND_VARIANCE_REASON
            for row in noisy_rows:
                row.noisy_reason = DISTURBED_REASON if is_contended(row.contention) else cause


def _is_host_drift(rows: list[Row]) -> bool:
    """Return whether the control explains more than half of the between-round variance of `rows`."""
    total = RoundVariance.pool_estimates(
        RoundVariance.from_medians(row.latency_series.round_medians_ms) for row in rows
    )
    residual = RoundVariance.pool_estimates(map(_compute_residual_variance, rows))
    return residual.degrees_of_freedom > 0 and residual.variance < total.variance / 2


def _compute_residual_variance(row: Row) -> RoundVariance:
    """Return the between-round variance of the latency of `row` relative to the control."""
    return RoundVariance.from_logs(list(map(statistics.median, ratios.compute_control_log_ratios(row))))


def compute_intervals(cells: Sequence[Cell]) -> list[Interval]:
    """Return each cell's 95% interval, or None for a disturbed cell.

    The variance is pooled over cells with the same model, device and engine, and under load the same rate.
    """
    medians = {
        index: cell.get_round_medians_ms() for index, cell in enumerate(cells) if cell.status is not Status.DISTURBED
    }
    estimates: dict[tuple[object, ...], list[RoundVariance]] = defaultdict(list)
    for index, cell_medians in medians.items():
        config, variance = cells[index].config, RoundVariance.from_medians(cell_medians)
        estimates[config.model_name, config.device, config.request_rate, config.engine].append(variance)
        if not cells[index].has_reused_worker:  # The variance between processes is pooled over all engines.
            estimates[config.model_name, config.device, config.request_rate].append(variance)
    pooled = {key: RoundVariance.pool_estimates(group) for key, group in estimates.items()}
    intervals: list[Interval] = [None] * len(cells)
    for index, cell_medians in medians.items():
        config = cells[index].config
        key = config.model_name, config.device, config.request_rate
        process_variance = pooled.get(key, RoundVariance()) if cells[index].has_reused_worker else None
        intervals[index] = compute_median_interval(cell_medians, pooled[*key, config.engine], process_variance)
    return intervals


def _build_row(run_state: RunState, cell: Cell, bounds: Interval, metrics: Mapping[str, Metric]) -> Row:
    metadata = run_state.get_cell_metadata(cell)
    values = {name: value for name, value in metadata.items() if name in ROW_COLUMNS or name in metrics}
    values |= cell.shape._asdict() | get_hardware_columns(run_state.hosts[metadata["host"]]["details"])
    values |= {"status": cell.status or Status.OK, "reason": cell.reason, "providers": "none"}
    is_measured = cell.rounds and (cell.status is None or cell.status.has_run)
    if is_measured:
        values |= _combine_round_values(cell, metrics)
    timing, series = _compute_timing(cell, bounds) if is_measured and cell.has_latency else (None, None)
    row = Row.from_dict(values | (vars(timing) if timing else {}), cell.config)
    if series:
        row.latency_series = series
    row.datetime, row.run_id, row.unfinished = cell.time, run_state.header["run_id"], not run_state.has_ended
    row.tags = format_tags(run_state.header)
    row.versions = " ".join(f"{name}={version}" for name, version in metadata["versions"].items())
    if "operators" in metadata:
        row.fused_operators = sum(
            metadata["operators"].get(name, 0) for name in FUSION_OPERATORS if name != "LayerNormalization"
        )
    for name, metric in metrics.items():
        if timing and metric.derive:
            row[name] = metric.derive(row)
    if not predates_blank_figures(run_state):
        for name in row.get_misleading_columns():
            row[name] = None
    return row


def _combine_round_values(cell: Cell, metrics: Mapping[str, Metric]) -> dict[str, Any]:
    """Combine the values that the rounds reported. If a round has a mismatch, return that round's values alone."""
    if mismatched_round := next((cell_round for cell_round in cell.rounds if cell_round.mismatch), None):
        return mismatched_round.get_reported_values() | {"status": Status.MISMATCH, "reason": mismatched_round.mismatch}
    if not cell.has_latency and cell.config.request_rate:  # Only its last round was overloaded.
        first_values, last_values = (cell.rounds[index].get_reported_values() for index in (0, -1))
        return {name: value for name, value in first_values.items() if name not in RATE_COLUMNS} | last_values
    values_by_name = group_values(
        item for cell_round in cell.rounds for item in cell_round.get_reported_values().items()
    )
    return {
        name: metrics[name].combine(values) if name in metrics else values[0] for name, values in values_by_name.items()
    }


def _compute_timing(cell: Cell, bounds: Interval) -> tuple[Timing, LatencySeries]:
    import numpy as np

    samples = np.concatenate([cell_round.samples_ns for cell_round in cell.rounds]) / 1e6
    medians = cell.get_round_medians_ms()
    median = statistics.median(medians)
    variance = float(samples.var(ddof=1)) if len(samples) > 1 else None
    contention = _compute_contention(cell)
    controlled_rounds = [cell_round for cell_round in cell.rounds if cell_round.control_ns]
    control_bursts = {cell_round.group: [ns / 1e6 for ns in cell_round.control_ns] for cell_round in controlled_rounds}
    series = LatencySeries.from_measurements(medians, cell.get_bursts_ms(), control_bursts)
    percentiles = zip(PERCENTILES, np.percentile(samples, PERCENTILES).tolist())
    timing = Timing(
        median_latency_ms=median,
        ci_low_ms=bounds[0] if bounds else None,
        ci_high_ms=bounds[1] if bounds else None,
        noisy=bool(bounds and bounds[1] > median * (1 + NOISY_THRESHOLD)) or is_contended(contention),
        test_times=len(samples),
        rounds=len(medians),
        control=controlled_rounds[0].control if controlled_rounds else "",
        control_ms=_compute_optional_median([statistics.median(values) for values in control_bursts.values()]),
        reused_worker=cell.has_reused_worker,
        average_latency_ms=float(samples.mean()),
        stdev_ms=variance and variance**0.5,
        latency_variance=variance,
        min_latency_ms=float(samples.min()),
        max_latency_ms=float(samples.max()),
        contention=contention,
        probe_ms=_compute_optional_median([cell_round.probe_ms for cell_round in cell.rounds]),
        variables=_format_variables(cell),
        **{f"latency_{percent}_percentile": latency for percent, latency in percentiles},
        **series.to_columns(),
    )
    return timing, series


def _compute_optional_median(values: Sequence[float | None]) -> float | None:
    present_values = [value for value in values if value is not None]
    return statistics.median(present_values) if present_values else None


def _compute_contention(cell: Cell) -> float | None:
    """Return the median contention of the rounds, or the maximum for a disturbed cell."""
    fractions = [cell_round.contention for cell_round in cell.rounds if cell_round.contention is not None]
    return max(fractions, default=None) if cell.status is Status.DISTURBED else _compute_optional_median(fractions)


def _format_variables(cell: Cell) -> str:
    """Return the rounds' environment variables. They can differ between the rounds of a resumed run."""
    settings = list(dict.fromkeys(cell_round.variables for cell_round in cell.rounds))
    return settings[0] if len(settings) == 1 else "; then ".join(setting or "none" for setting in settings)
