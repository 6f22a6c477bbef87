"""`benchmark.compare`: the regressions of a new run relative to a baseline."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd

from benchmark.analysis.compare.acceptances import Acceptance, append_acceptance
from benchmark.analysis.compare.cell_history import RUN_INDEX
from benchmark.analysis.compare.findings import NUMERIC_COLUMNS, Finding, add_onsets
from benchmark.analysis.compare.history import History, Results, Run, load_history
from benchmark.analysis.compare.latency_history import compare_latencies
from benchmark.analysis.compare.metric import MetricChange
from benchmark.analysis.compare.pairs import CellPair, match_cells, match_environments, require_common_cell
from benchmark.analysis.compare.schedule import get_overdue_reason
from benchmark.analysis.compare.settings import DEFAULT_NIGHTS, validate_settings
from benchmark.analysis.compare.timing import LatencyChange, compare_interleaved_latencies
from benchmark.core.columns import Metric
from benchmark.core.errors import UsageError
from benchmark.core.sweep import DEFAULT_THRESHOLD
from benchmark.results.columns import get_ranking_metric

REGRESSION, INCONCLUSIVE, NO_BASELINE, PASSED = "regression", "inconclusive", "no baseline", "no regression"


@dataclass(frozen=True)
class Comparison:
    findings: list[Finding]
    threshold: float
    unfinished_reason: str
    """Why the new run is incomplete, with the remedy, or ""."""
    overdue_reason: str = ""
    history: History | None = None
    """None for the two environments of a run that has just ended."""

    @classmethod
    def from_results(
        cls,
        old: Results,
        new: Results,
        threshold: float,
        nights: int,
        metric: str | None = None,
        accept: str | None = None,
        model_names: Collection[str] | None = None,
    ) -> "Comparison":
        """Compare `new` with `old`. Unless `accept` is None, also accept the new run with that reason."""
        validate_settings(threshold, nights)
        ranking_metric = None if metric is None else get_ranking_metric(metric, "--metric")
        extra_columns = [ranking_metric.name] if ranking_metric else []
        history = load_history(old, new, extra_columns, model_names)
        new_rows = history.table[history.table[RUN_INDEX] >= history.first_new_index]
        if history.is_self_comparison and (new_rows["environment"] != "").any():
            pairs = match_environments(list(history.read_rows(new_rows.index).values()), extra_columns)
            timings = compare_interleaved_latencies(pairs, threshold)
            findings = _build_findings(pairs, timings, threshold, nights, ranking_metric)
        else:
            pairs = match_cells(history, nights, extra_columns)
            if (
                accept is None
                and not history.newest_acceptance
                and not _get_unfinished_reason(pairs, history.empty_run)
            ):
                require_common_cell(pairs, history)
            timings = compare_latencies(history, pairs, threshold, nights)
            findings = add_onsets(_build_findings(pairs, timings, threshold, nights, ranking_metric), history)
        overdue_reason = _get_overdue_reason(history) if history.is_directory_pair else ""
        comparison = cls(findings, threshold, _get_unfinished_reason(pairs, history.empty_run), overdue_reason, history)
        return comparison if accept is None else comparison.accept_new_run(accept)

    @classmethod
    def from_pairs(cls, pairs: list[CellPair], threshold: float) -> "Comparison":
        """Compare the two environments of one run."""
        findings = _build_findings(pairs, compare_interleaved_latencies(pairs, threshold), threshold, 1, None)
        return cls(findings, threshold, _get_unfinished_reason(pairs, None))

    def accept_new_run(self, reason: str) -> "Comparison":
        """Append the new run to the accepted runs in its directory, and return the comparison that results."""
        assert self.history
        run = self.history.runs[-1]
        if self.unfinished_reason:
            raise UsageError(f"nothing was accepted, because {self.unfinished_reason}")
        if self.is_same_run_comparison:
            raise UsageError("--accept applies to a history of runs, not to the two environments of one run")
        if not run.stored_run:
            raise UsageError("accept is stored in the results directory: pass that directory or a file, not a frame")
        if not any(finding.pair.new_row and finding.pair.new_row.status.is_usable for finding in self.findings):
            raise UsageError(f"nothing was accepted, because the run {run} has no ok cell: fix it, and run it again")
        time = datetime.now(UTC).isoformat(timespec="seconds")
        acceptance = Acceptance(run.run_id, time, reason, run.to_dict()["time"] or "")
        append_acceptance(run.stored_run.path.parent, acceptance)
        return replace(self, history=replace(self.history, acceptances=[*self.history.acceptances, acceptance]))

    @property
    def acceptance(self) -> Acceptance | None:
        """The acceptance of the new run. Its findings are then shown, and do not affect the outcome."""
        return self.history.newest_acceptance if self.history else None

    @property
    def run_doubt(self) -> str:
        return "; ".join(filter(None, [self.unfinished_reason, self.overdue_reason]))

    @property
    def outcome(self) -> str:
        findings = [] if self.acceptance else self.findings
        if any(finding.regressions for finding in findings):
            return REGRESSION
        if self.run_doubt or any(finding.inconclusive_reason for finding in findings):
            return INCONCLUSIVE
        return NO_BASELINE if self.is_first_run else PASSED

    @property
    def exit_code(self) -> int:
        return {REGRESSION: 1, INCONCLUSIVE: 3}.get(self.outcome, 0)

    @property
    def is_first_run(self) -> bool:
        """Whether the baseline contains only the new run itself."""
        return bool(self.history and self.history.is_self_comparison) and not self.is_same_run_comparison

    @property
    def is_same_run_comparison(self) -> bool:
        return any(finding.pair.is_same_run_comparison for finding in self.findings)

    def to_rows(self) -> list[dict[str, Any]]:
        return [finding.to_dict(self.run_doubt, bool(self.acceptance)) for finding in self.findings]

    @property
    def host_ratio(self) -> float:
        return geometric_mean([finding.timing.cell.host_ratio for finding in self.findings if finding.timing] or [1])


def compare(
    old: Results,
    new: Results,
    threshold: float = DEFAULT_THRESHOLD,
    nights: int = DEFAULT_NIGHTS,
    metric: str | None = None,
    accept: bool | str | None = False,
) -> pd.DataFrame:
    """Compare `new` with the baseline `old`, and return one row for each cell.

    `old` and `new` are frames from `load`, or any source that `load` accepts. `ratio` is the new latency divided by the
    baseline's, `low` and `high` bound its 95% interval, and `verdict` classifies it. The `config_` columns give the
    same for the entire Config. `regression` is the gate's result, and `reason` explains it. `inconclusive` marks a cell
    in which a regression is neither shown nor ruled out, and `doubt` gives the reason. A run has passed only if both
    flags are false in every row. `metric` adds that metric to the gate, and sorts the rows by its change, worst first.
    `accept`, True or a reason, makes the new run the baseline of later comparisons of its directory.
    """
    if not isinstance(accept, bool | str | None):
        raise UsageError(f"accept must be True, False or a reason, not {accept!r}")
    reason = accept if isinstance(accept, str) else "" if accept else None
    rows = Comparison.from_results(old, new, threshold, nights, metric, reason).to_rows()
    return pd.DataFrame(rows).astype(dict.fromkeys(NUMERIC_COLUMNS, float))


def _build_findings(
    pairs: Sequence[CellPair],
    timings: Mapping[CellPair, LatencyChange],
    threshold: float,
    nights: int,
    metric: Metric | None,
) -> list[Finding]:
    findings = []
    for pair in pairs:
        change = MetricChange.from_pair(pair, metric, threshold, nights, len(pairs)) if metric else None
        findings.append(Finding.from_pair(pair, timings.get(pair), change, threshold, nights))
    if metric and all(np.isnan(p.history.get_column(metric.name)[: -1 if p.new_row else None]).all() for p in pairs):
        raise UsageError(f"no cell of the baseline has {metric.name}")
    return sorted(findings, key=lambda finding: -finding.metric.degradation if finding.metric else math.inf)


def _get_unfinished_reason(pairs: Sequence[CellPair], empty_run: Run | None) -> str:
    stored_run = empty_run.stored_run if empty_run else None
    if stored_run and stored_run.refusal:
        return f"the run {empty_run} was refused, as {stored_run.refusal}: run it again, or delete {stored_run.path}"
    run_ids = (
        {empty_run.run_id} if empty_run else {p.new_row.run_id for p in pairs if p.new_row and p.new_row.unfinished}
    )
    remedy = "let it end, or finish it with --resume RECORD"
    return f"the run {', '.join(sorted(run_ids))} is unfinished: {remedy}" if run_ids else ""


def _get_overdue_reason(history: History) -> str:
    """Judge the schedule by the runs that have at least half as many cells as the newest. The others are manual."""
    row_counts = np.bincount(history.table[RUN_INDEX], minlength=len(history.runs))
    is_full = 2 * row_counts >= row_counts[-1]
    return get_overdue_reason([run for run, flag in zip(history.runs, is_full) if flag], datetime.now(UTC))
