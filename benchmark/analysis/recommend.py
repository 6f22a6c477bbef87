"""Selection of the Config to deploy for each model and shape, with the reason."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from benchmark.analysis.capacity import (
    MAX_REQUEST_RATE,
    P99_MS,
    LoadCurve,
    build_load_curves,
    get_capacity_sort_key,
    get_load_failure,
    get_p99_ms,
)
from benchmark.analysis.limits import LATENCY, Limits, describe_score_kept, get_required_row_count
from benchmark.analysis.rows import (
    CANDIDATE_GROUP_FIELDS,
    find_first_eager,
    get_config_label,
    select_latest_rows,
    sort_by_latency,
)
from benchmark.core.columns import Better, Metric
from benchmark.core.config import Config
from benchmark.core.status import Status
from benchmark.results.grouping import group_rows
from benchmark.results.ratios import Ratio
from benchmark.results.row import PERCENTILE_COLUMNS, ROW_COLUMNS, Row, describe_sample_requirement
from exporters.spec import Shape

MIN_SPEEDUP = 1.10
"""A smaller speed-up does not justify replacing PyTorch eager."""
NO_EAGER_REASON = "there is no eager row to compare with: to add one, run the same command with -e torch -p fp32"
NO_LOAD_REASON = "--max_p99_ms needs rows measured under load: run with --data and --request_rate, or use tune"
EVIDENCE_COLUMNS = [*(name for name, column in ROW_COLUMNS.items() if column.evidence), MAX_REQUEST_RATE, P99_MS]


@dataclass(frozen=True)
class Decision:
    rows: Sequence[Row]
    """All candidate rows."""
    choice: Row | None
    eager: Row | None
    """The fastest PyTorch eager fp32 row."""
    reason: str
    speedup: Ratio | None = None
    """The speed-up of `choice` over `eager`."""

    @property
    def config(self) -> Config:
        """The Config of the first candidate. All candidates have the same problem fields."""
        return self.rows[0].config

    @property
    def shape(self) -> Shape:
        return (self.choice or self.rows[0]).shape


def make_decisions(rows: Iterable[Row], limits: Limits) -> list[Decision]:
    """Return a Decision for each problem, host and shape.

    For throughput, the batch size is chosen too. Rows under load get one Decision for all their rates and batch sizes.
    """
    candidates = [row for row in select_latest_rows(rows) if row.shape.batch_size and not row.config.environment]
    load_rows = [row for row in candidates if row.config.request_rate]
    closed_loop_rows = [row for row in candidates if not row.config.request_rate]
    load_groups = _group_candidates(load_rows, ("batch_size", "request_rate"))
    if limits.max_p99_ms:
        models = {row.config.model for row in load_rows}
        other_groups = group_rows((row for row in closed_loop_rows if row.config.model not in models), ["model"])
        decisions = [make_capacity_decision(group, limits) for group in load_groups]
        return decisions + [Decision(group, None, None, NO_LOAD_REASON) for group in other_groups.values()]
    closed_loop_groups = _group_candidates(closed_loop_rows, ("batch_size",) if limits.is_throughput_objective else ())
    decisions = [make_decision(group, limits) for group in closed_loop_groups]
    return decisions + [_make_highest_rate_decision(group, limits) for group in load_groups]


def _group_candidates(rows: Iterable[Row], chosen_fields: Sequence[str]) -> list[list[Row]]:
    groups = group_rows(rows, [name for name in CANDIDATE_GROUP_FIELDS if name not in chosen_fields])
    return [groups[key] for key in sorted(groups)]


def _make_highest_rate_decision(rows: Sequence[Row], limits: Limits) -> Decision:
    """Choose among the `rows` at the highest request rate that any of them holds within `limits`."""
    # Every row that holds a rate has that throughput.
    limits = replace(limits, objective=LATENCY) if limits.is_throughput_objective else limits
    held_rates = [row.config.request_rate for row in rows if row.median_latency_ms and not limits.get_violation(row)]
    rate = max(held_rates, default=min(row.config.request_rate for row in rows))
    decision = make_decision([row for row in rows if row.config.request_rate == rate], limits)
    remark = f"at {rate:g} requests/s, the {'highest rate that is held' if held_rates else 'lowest rate'}"
    return replace(decision, reason=f"{remark}: {decision.reason}; to limit the tail latency, add --max_p99_ms")


def make_capacity_decision(rows: Sequence[Row], limits: Limits, rate_cap: float = math.inf) -> Decision:
    """Choose the row with the highest `max_request_rate` among `rows`, which must be of one problem under load.

    The Decision has copies of `rows` with the columns `p99_ms` and, in each Config's best row, `max_request_rate`.
    A rate above `rate_cap` is not chosen.
    """
    assert limits.max_p99_ms
    rows = [replace(row, extra_columns=row.extra_columns | {P99_MS: get_p99_ms(row)}) for row in rows]
    curves = build_load_curves(rows, limits.max_p99_ms)
    curve_by_best_row = {row: curve for curve in curves if (row := curve.find_best_row(limits, rate_cap))}
    ranked_rows = sorted(curve_by_best_row, key=get_capacity_sort_key)
    for row in ranked_rows:
        row[MAX_REQUEST_RATE] = row.config.request_rate
    choice = next(iter(ranked_rows), None)
    best_rate = choice.config.request_rate if choice else 0
    # A disturbed rate of another Config might have won. One of the chosen Config can only raise its own figure.
    undecided_rows = [
        row
        for curve in curves
        for row in curve.rows
        if choice not in curve.rows and best_rate < row.config.request_rate < curve.failure_rate
    ]
    if reason := _get_weights_reason(rows) or _get_contention_reason(undecided_rows, limits):
        return Decision(rows, None, None, reason)
    eager = find_first_eager(ranked_rows)
    if not choice:
        return Decision(rows, None, None, _describe_missing_capacity(curves, limits))
    remarks = [*_describe_capacity(choice, curve_by_best_row[choice]), *_describe_accuracy(choice, limits)]
    passed_rows = sorted((row for curve in curves for row in curve.passed_rows), key=get_capacity_sort_key)
    if passed_rows[0].config.request_rate > best_rate and (violation := limits.get_violation(passed_rows[0])):
        remarks.append(f"{_get_load_label(passed_rows[0])} passes, but {violation}")
    if len(ranked_rows) > 1 and ranked_rows[1].config.request_rate == best_rate:
        remarks.append(f"{_get_load_label(ranked_rows[1])} passes too, with a p99 of {ranked_rows[1][P99_MS]:.4g} ms")
    speedup = Ratio(best_rate / eager.config.request_rate, None) if eager else None
    return Decision(rows, choice, eager, "; ".join(remarks), speedup)


def _get_load_label(row: Row) -> str:
    return f"{get_config_label(row)} with -b {row.shape.batch_size} at {row.config.request_rate:g} requests/s"


def _describe_capacity(choice: Row, curve: LoadCurve) -> Iterable[str]:
    yield (
        f"max_request_rate is {choice.config.request_rate:g}/s, "
        f"with a p99 of {choice[P99_MS]:.4g} ms over {choice.test_times:,} requests"
    )
    if failure := curve.first_failure:
        yield f"at {failure.config.request_rate:g}/s {get_load_failure(failure, curve.max_p99_ms)}"
    else:
        yield "that is a lower bound, since no higher rate was measured to fail"


def _describe_missing_capacity(curves: Sequence[LoadCurve], limits: Limits) -> str:
    """Return why none of `curves` has a `max_request_rate`."""
    if passed_rows := [row for curve in curves for row in curve.passed_rows]:
        row = min(passed_rows, key=get_capacity_sort_key)
        return f"nothing is within the limits; {_get_load_label(row)} passes, but {limits.get_violation(row)}"
    for curve in curves:
        for row in curve.rows:
            if row.is_timed and row.config.request_rate < curve.failure_rate:
                return f"{row.test_times} requests are too few for a p99: measure again with -t 1000 or more"
    rows = [row for curve in curves for row in curve.rows]
    if not (timed_rows := [row for row in rows if row.is_timed]):
        return f"no rate was held ({', '.join(sorted({row.status for row in rows}))})"
    row = min(timed_rows, key=lambda row: (row[P99_MS] or math.inf, row.latency))
    if not row[P99_MS]:
        return f"no rate meets --max_p99_ms: for {_get_load_label(row)}, {get_load_failure(row, curves[0].max_p99_ms)}"
    return (
        f"no rate meets --max_p99_ms {limits.max_p99_ms:g}: the lowest p99 is {row[P99_MS]:.4g} ms, "
        f"for {_get_load_label(row)}"
        + ("" if get_load_failure(row, curves[0].max_p99_ms) else ", but a lower rate fails")
    )


def make_decision(rows: Sequence[Row], limits: Limits) -> Decision:
    """Choose among `rows`, which must compute the same problem at one shape on one host."""
    timed_rows = _sort_by_speed(rows, limits)
    if blocking_reason := _get_weights_reason(rows) or _get_contention_reason(rows, limits):
        return Decision(rows, None, None, blocking_reason)
    if not timed_rows:
        statuses = ", ".join(sorted({row.status for row in rows}))
        return Decision(rows, None, None, f"no cell is both ok and timed ({statuses})")
    eager = find_first_eager(timed_rows)
    eligible_rows = [row for row in timed_rows if not limits.get_violation(row)]
    if not eligible_rows:
        reason = (
            f"nothing is within the limits; the fastest is {_get_candidate_label(timed_rows[0], limits)}, "
            f"and {limits.get_violation(timed_rows[0])}"
        )
        return Decision(rows, None, eager, reason)
    eligible_eager = find_first_eager(eligible_rows)
    if limits.metric:
        name = limits.metric.name
        if name in PERCENTILE_COLUMNS and any(row[name] is None for row in eligible_rows):
            return Decision(rows, None, eager, describe_sample_requirement(name))
        ranked_rows = _sort_by_metric(eligible_rows, limits.metric)
        if not ranked_rows:
            return Decision(rows, None, eager, f"no cell within the limits has {limits.metric.name}")
        choice, remarks = ranked_rows[0], [_describe_best_value(ranked_rows, limits.metric)]
    else:
        choice = next(
            row
            for row in eligible_rows
            if eligible_eager is None or row is eligible_eager or not get_rejection_reason(row, eligible_eager, limits)
        )
        remarks = [
            _describe_choice(choice, eager, eligible_eager, limits),
            *_describe_alternatives(choice, timed_rows, eligible_eager, limits),
        ]
    remarks += _describe_accuracy(choice, limits)
    if eager and eager.run_id != choice.run_id:
        remarks.append("eager was measured in another run")
    eager = eligible_eager or eager
    speedup = Ratio(1, (1, 1)) if choice is eager else limits.compute_speedup(choice, eager) if eager else None
    return Decision(rows, choice, eager, "; ".join(remarks), speedup)


def _describe_accuracy(choice: Row, limits: Limits) -> Iterable[str]:
    if choice.score_kept is not None and not choice.config.is_eager:
        yield _describe_score(choice, limits)
    if choice.checked_against:
        yield f"it was checked against {choice.checked_against} alone"
    if choice.can_generate:
        yield "this choice is for scoring in one pass, not for generating: to time that, add --generate"


def _describe_score(row: Row, limits: Limits) -> str:
    remark = f"{describe_score_kept(row)} on {row.data_rows} rows"
    if limits.uses_task_score(row):
        return remark
    required_row_count = get_required_row_count(limits.min_score)
    return f"{remark}, too few to decide by (that takes {required_row_count}), so the error limit holds too"


def _get_candidate_label(row: Row, limits: Limits) -> str:
    return get_config_label(row) + (f" at batch {row.shape.batch_size}" if limits.is_throughput_objective else "")


def sort_by_objective(rows: Sequence[Row], limits: Limits) -> list[Row]:
    """Return the timed rows in order of `limits.objective`, best first."""
    timed_rows = _sort_by_speed(rows, limits)
    return _sort_by_metric(timed_rows, limits.metric) if limits.metric else timed_rows


def _sort_by_speed(rows: Sequence[Row], limits: Limits) -> list[Row]:
    """Sort the timed rows by their ratio to the row with the lowest median latency.

    For interleaved rows, that ratio is more precise than their medians.
    """
    timed_rows = sort_by_latency(rows)
    return sorted(timed_rows, key=lambda row: -limits.compute_speedup(row, timed_rows[0]).value)


def _get_weights_reason(rows: Sequence[Row]) -> str:
    for row in rows:
        if row.config.random_weights:
            return "random weights say nothing about accuracy: measure the real checkpoint"
        if row.seeded_weights:
            return f"the checkpoint lacks {row.seeded_weights}, which are random: train and save them"
    return ""


def _get_contention_reason(rows: Sequence[Row], limits: Limits) -> str:
    for row in rows:
        if row.status is Status.DISTURBED and not limits.get_violation(row):
            return f"other programs slowed {get_config_label(row)}, which may be the best: measure again"
    return ""


def _sort_by_metric(rows: Sequence[Row], metric: Metric) -> list[Row]:
    """Return the rows that have `metric`, best first. The sort is stable."""
    measured_rows = [row for row in rows if row[metric.name] is not None]
    return sorted(measured_rows, key=lambda row: row[metric.name], reverse=metric.better is Better.HIGHER)


def _describe_best_value(ranked_rows: Sequence[Row], metric: Metric) -> str:
    superlative = "highest" if metric.better is Better.HIGHER else "lowest"
    remark = f"the {superlative} {metric.name} within the limits, {metric.format_value(ranked_rows[0][metric.name])}"
    if len(ranked_rows) > 1:
        remark += f"; {get_config_label(ranked_rows[1])} has {metric.format_value(ranked_rows[1][metric.name])}"
        if not metric.steady:
            remark += ", and with no interval for this metric the gap may be noise"
    return remark


def get_rejection_reason(row: Row, eager: Row, limits: Limits) -> str:
    """Return why the speed-up of `row` does not justify replacing `eager`, or ""."""
    speedup = limits.compute_speedup(row, eager)
    if speedup.value < MIN_SPEEDUP:
        return f"{math.floor(speedup.value * 100) / 100:.2f}x over eager is under the {MIN_SPEEDUP:.2f}x needed"
    if not speedup.interval:
        return f"with no interval, {speedup.value:.2f}x over eager may be noise: measure with --rounds 3"
    return "" if speedup.is_above_one else f"{speedup.value:.2f}x over eager is within the noise: add --rounds"


def _describe_choice(choice: Row, eager: Row | None, eligible_eager: Row | None, limits: Limits) -> str:
    if choice is eligible_eager:
        return "stay on eager"
    if eligible_eager:
        return f"{limits.compute_speedup(choice, eligible_eager).value:.2f}x faster than eager, outside the noise"
    eager_remark = f"eager is out, as {limits.get_violation(eager)}" if eager else NO_EAGER_REASON
    return f"the fastest within the limits{'' if choice.interval else ' (with no interval)'}; {eager_remark}"


def _describe_alternatives(
    choice: Row, timed_rows: list[Row], eligible_eager: Row | None, limits: Limits
) -> Iterable[str]:
    """Yield remarks on the fastest row that violates a limit, the fastest eligible row, and the runner-up."""
    choice_index = timed_rows.index(choice)
    if violating_row := next(filter(limits.get_violation, timed_rows[:choice_index]), None):
        yield f"{_get_candidate_label(violating_row, limits)} is faster, but {limits.get_violation(violating_row)}"
    faster_row = next((row for row in timed_rows[:choice_index] if not limits.get_violation(row)), None)
    runner_up = next((row for row in timed_rows[choice_index + 1 :] if not limits.get_violation(row)), None)
    if faster_row and eligible_eager:
        yield (
            f"{_get_candidate_label(faster_row, limits)} is faster, "
            f"but {get_rejection_reason(faster_row, eligible_eager, limits)}"
        )
    elif choice is eligible_eager:
        yield "nothing within the limits is faster" if len(timed_rows) > 1 else "nothing else was timed"
    elif runner_up and (speedup := limits.compute_speedup(choice, runner_up)).interval and not speedup.is_above_one:
        yield f"{_get_candidate_label(runner_up, limits)} is as fast within the noise"
