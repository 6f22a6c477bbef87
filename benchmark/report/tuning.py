"""The table printed at the end of `tune`: speed and accuracy of the final candidates."""

from collections.abc import Sequence

from benchmark.analysis.capacity import P99_MS, get_load_failure
from benchmark.analysis.limits import Limits
from benchmark.analysis.recommend import Decision, sort_by_objective
from benchmark.analysis.rows import get_config_label
from benchmark.core.errors import format_count
from benchmark.core.status import Status
from benchmark.report.terminal import create_console, format_error, format_number, format_ratio, print_table
from benchmark.results.row import Row

SHARED_FIELDS = ("calibration_id",)
"""Omitted from labels: all candidates of one search are calibrated on the same rows."""
SPEED_HEADINGS = ("median ms", "items/s", "tokens/s", "vs eager")
LOAD_HEADINGS = ("requests/s", "requests", "median ms", "p99 ms")


def format_verdict(row: Row, decision: Decision, limits: Limits, provisional: Decision | None = None) -> str:
    if row is decision.choice:
        return "chosen"
    if row.status is Status.DISTURBED:
        choice = provisional and provisional.choice
        is_best = choice and (choice.config, choice.shape) == (row.config, row.shape)
        return "; ".join(filter(None, (row.status, "the best so far" if is_best else limits.get_violation(row))))
    if not row.is_timed:
        return f"{row.status}: {row.reason}"
    if limits.max_p99_ms and row.config.request_rate:
        return limits.get_violation(row) or get_load_failure(row, limits.max_p99_ms) or "passed"
    return limits.get_violation(row)


def print_tuning_results(
    decision: Decision, provisional: Decision | None, dropped_rows: Sequence[Row], limits: Limits
) -> None:
    """Print the finalists and the choice. With `provisional`, print its figures, which include disturbed ones."""
    displayed, console = provisional or decision, create_console()
    verdicts = [format_verdict(row, decision, limits, provisional) for row in decision.rows]
    verdict_by_row = dict(zip(displayed.rows, verdicts))
    is_under_load = bool(decision.config.request_rate)
    rows = list(dict.fromkeys([*([] if is_under_load else sort_by_objective(displayed.rows, limits)), *displayed.rows]))
    data_rows, (batch_size, sequence_length) = max(row.data_rows or 0 for row in rows), displayed.shape
    inputs = f"{format_count(data_rows, 'row')} that the search did not use" if data_rows else "the built-in inputs"
    if decision.config.data and (not data_rows or (limits.max_p99_ms and not is_under_load)):
        inputs = decision.config.data
    shape = f"batch size {'up to ' if is_under_load else ''}{batch_size}"
    shape += f" and length {sequence_length}" if sequence_length else ""
    console.print(f"\n{decision.config.model} at {shape}, on {inputs}", style="bold")
    score_heading = next((row.task_metric for row in rows if row.task_metric), "score")
    headings = ("config", *(LOAD_HEADINGS if is_under_load else SPEED_HEADINGS), score_heading, "error", "MB", "")
    print_table(headings, [_format_row(row, displayed, limits, verdict_by_row[row]) for row in rows])
    for row in dropped_rows:
        label = get_config_label(row, SHARED_FIELDS)
        console.print(f"dropped in the search: {label}: {format_verdict(row, decision, limits)}")
    if provisional:
        label = get_config_label(provisional.choice, SHARED_FIELDS) if provisional.choice else "nothing"
        console.print(f"\nProvisional, from timings that other programs disturbed: {label}: {provisional.reason}")
    choice = get_config_label(decision.choice, SHARED_FIELDS) if decision.choice else "nothing"
    console.print(f"\nDeploy {choice}: {decision.reason}")


def _format_row(row: Row, decision: Decision, limits: Limits, verdict: str) -> tuple[str, ...]:
    speed_cells = ["", "", "", ""]
    if rate := row.config.request_rate:
        latencies = map(format_number, (row.median_latency_ms if row.is_timed else None, row[P99_MS]))
        speed_cells = [f"{rate:g}", f"{row.test_times:,}" if row.test_times else "", *latencies]
    elif row.is_timed:
        speedup = limits.compute_speedup(row, decision.eager) if decision.eager and row is not decision.eager else None
        speed_cells = [
            format_number(row.latency),
            format_number(row.throughput, 3),
            format_number(row.tokens_per_s, 3),
            format_ratio(speedup),
        ]
    return (
        get_config_label(row, SHARED_FIELDS),
        *speed_cells,
        format_number(row.task_score),
        format_error(row.relative_error),
        format_number(row.size_mb, 3),
        verdict,
    )
