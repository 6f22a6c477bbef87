"""Reasons why a comparison cannot rule out a regression in a cell. Each reason ends with its remedy."""

from benchmark.analysis.compare.cell_history import STATUS
from benchmark.analysis.compare.pairs import CellPair
from benchmark.analysis.compare.timing import LatencyChange, LatencyVerdict
from benchmark.core.config import UNKNOWN_THREADS, Config
from benchmark.core.status import Status

MAX_UNDETECTED_SLOWDOWN = 1.5
"""To pass, a Config's latency ratio must be shown to be below this value."""
MISSING_REASON = "the new run lacks it: run the whole grid, or --accept its removal"


def get_inconclusive_reason(pair: CellPair, timing: LatencyChange | None, threshold: float) -> str:
    """Return why `pair` is inconclusive, or "" if the evidence is sufficient or the cell has no baseline timing."""
    if not pair.new_row:
        return MISSING_REASON if pair.is_expected else ""
    has_timing = pair.new_row.status.is_usable and bool(pair.new_row.average_latency_ms)
    if pair.replaced_config:
        return _describe_replaced_config(pair, pair.replaced_config)
    if not pair.previous_row:
        return ""
    if pair.is_same_run_comparison and not timing and has_timing:
        return f"the baseline is {pair.previous_row.status}: fix that environment, or measure again"
    if pair.new_row.status is Status.DISTURBED:
        return "other programs slowed it in the new run: stop them, then --resume that run"
    if timing:
        return _describe_weak_evidence(pair, timing, max(MAX_UNDETECTED_SLOWDOWN, 1 + threshold))
    if has_timing and Status.DISTURBED in pair.history.select_since_acceptance().get_column(STATUS).tolist():
        return "other programs slowed it in every baseline run: measure the baseline again on an idle host"
    return ""


def _describe_replaced_config(pair: CellPair, previous_config: Config) -> str:
    previous_values, new_values = previous_config.to_dict(), pair.config.to_dict()
    changes = [
        f"{name} was {previous_values[name]} and is {new_values[name]}"
        for name in previous_values
        if previous_values[name] != new_values[name]
    ]
    return f"it has no baseline, as {', '.join(changes)}: measure it as before, or --accept this run"


def _describe_weak_evidence(pair: CellPair, timing: LatencyChange, limit: float) -> str:
    if pair.previous_row and pair.previous_row.config.threads == UNKNOWN_THREADS:
        return "the baseline does not say how many threads it used: fill in its threads column"
    if timing.config.high is None:
        return "nothing shows how large the noise is: measure both sides with --rounds 6 or more, or add baseline runs"

    def adjust_for_host(ratio: float, latency_verdict: LatencyVerdict) -> float:
        """Divide `ratio` by the host's ratio.

        Without a control, only a faster host is corrected for: it must not hide a slowdown, and an estimate that the
        host is slower must not excuse one.
        """
        return ratio / (latency_verdict.host_ratio if timing.has_control else min(1, latency_verdict.host_ratio))

    max_ratio = max(
        adjust_for_host(max(timing.config.high, timing.mean_ratio), timing.config),
        adjust_for_host(timing.cell.ratio, timing.cell),
    )
    if max_ratio >= limit:
        return f"a {limit:g}x slowdown is not ruled out: measure both sides with more --rounds, or on a quieter host"
    return ""
