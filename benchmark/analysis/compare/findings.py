"""The comparison result for one cell."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from benchmark.analysis.compare.cell_history import RUN_INDEX
from benchmark.analysis.compare.history import History, Run
from benchmark.analysis.compare.inconclusive_reasons import get_inconclusive_reason
from benchmark.analysis.compare.metric import NOT_MEASURED, WORSE, MetricChange
from benchmark.analysis.compare.pairs import CellPair
from benchmark.analysis.compare.regressions import (
    Regression,
    find_metadata_changes,
    find_regressions,
    get_baseline_status,
)
from benchmark.analysis.compare.timing import SLOWER, TOO_NOISY, LatencyChange

NEW, VANISHED, NOT_TIMED = "new", "vanished", "not timed"
VERDICT_FIELDS = ("ratio", "low", "high", "verdict")
RATIO_COLUMNS = ("ratio", "low", "high", "config_ratio", "config_low", "config_high", "host_ratio")
NUMERIC_COLUMNS = ("baseline_ms", "new_ms", *RATIO_COLUMNS)


class Onset(NamedTuple):
    """A run in which a regression began or grew, with the metadata that changed there."""

    run: Run
    metadata_changes: tuple[str, ...]

    def __str__(self) -> str:
        return f"run {self.run}" + (
            f", which changed {', '.join(self.metadata_changes)}" if self.metadata_changes else ""
        )


@dataclass(frozen=True)
class Finding:
    pair: CellPair
    timing: LatencyChange | None
    regressions: list[Regression]
    inconclusive_reason: str
    """Why a regression is not ruled out, with the remedy. Empty if the result is conclusive."""
    metric: MetricChange | None
    baseline_run_count: int
    onsets: Sequence[Onset] = ()

    @classmethod
    def from_pair(
        cls, pair: CellPair, timing: LatencyChange | None, metric: MetricChange | None, threshold: float, nights: int
    ) -> "Finding":
        """A cell that the new run lacks, or did not time, keeps the regressions of its latest result."""
        if not pair.new_row and not pair.is_expected:
            return cls(pair, None, [], "", None, min(nights, len(pair.history.positions)))
        if timing and not (pair.new_row and pair.new_row.status.is_usable) and not timing.slowdown:
            timing = None
        regressions, inconclusive_reason = (
            find_regressions(pair, nights),
            get_inconclusive_reason(pair, timing, threshold),
        )
        if timing and timing.slowdown:
            regressions.insert(0, Regression(str(timing.slowdown), timing.slowdown.onset_run_indices))
        if metric and metric.verdict == WORSE:
            regressions.append(Regression(str(metric), (metric.onset_run_index,)))
        elif metric and not inconclusive_reason and metric.verdict == TOO_NOISY and metric.degradation > 0:
            inconclusive_reason = f"{metric}, which may be noise: add baseline runs"
        elif metric and not inconclusive_reason and metric.verdict == NOT_MEASURED:
            inconclusive_reason = f"the new run has no {metric.metric.name}: measure it as the baseline was"
        earlier_run_count = len(pair.history.select_since_acceptance().positions) - bool(pair.new_row)
        baseline_run_count = timing.baseline_run_count if timing else min(nights, earlier_run_count)
        return cls(pair, timing, regressions, inconclusive_reason, metric, baseline_run_count)

    @property
    def verdict(self) -> str:
        if not self.pair.new_row:
            return VANISHED
        if self.timing:
            return SLOWER if self.timing.slowdown and self.timing.slowdown.statistic else self.timing.cell.verdict
        if not self.pair.previous_row:
            return NEW
        return TOO_NOISY if self.inconclusive_reason else NOT_TIMED

    @property
    def regression_reasons(self) -> list[str]:
        return [regression.description for regression in self.regressions]

    @property
    def metadata_changes(self) -> list[str]:
        return find_metadata_changes(self.pair.previous_row, self.pair.new_row)

    def to_dict(self, run_doubt: str, is_accepted: bool) -> dict[str, Any]:
        """Return the row of `benchmark.compare`. `run_doubt` is why the new run as a whole cannot pass, or ""."""
        pair, timing, is_regression = self.pair, self.timing, bool(self.regressions) and not is_accepted
        doubt = "" if is_regression else run_doubt or ("" if is_accepted else self.inconclusive_reason)
        row = pair.config.to_dict() | pair.shape._asdict() | dict.fromkeys(NUMERIC_COLUMNS)
        row |= {"verdict": "", "config_verdict": ""}
        if timing:
            row |= {"baseline_ms": timing.baseline_ms, "new_ms": timing.new_ms} | asdict(timing.cell)
            row |= {f"config_{name}": getattr(timing.config, name) for name in VERDICT_FIELDS}
        if change := self.metric:
            row |= {
                "metric": change.metric.name,
                "baseline_value": change.baseline,
                "new_value": change.new,
                "metric_verdict": change.verdict,
            }
        onset = self.onsets[0] if self.onsets else None
        return row | {
            "verdict": self.verdict,
            "regression": is_regression,
            "reason": "; ".join(self.regression_reasons),
            "baseline_status": get_baseline_status(pair),
            "status": pair.new_row.status.value if pair.new_row else "",
            "nights": self.baseline_run_count,
            "changed": "; ".join(self.metadata_changes),
            "inconclusive": bool(doubt),
            "doubt": doubt,
            "since_run": onset.run.run_id if onset else "",
            "since_time": (onset and onset.run.to_dict()["time"]) or "",
            "since_tags": onset.run.tags if onset else "",
            "since_changed": "; ".join(onset.metadata_changes) if onset else "",
        }


def add_onsets(findings: Sequence[Finding], history: History) -> list[Finding]:
    """Return `findings` with the runs in which their regressions began, oldest first."""
    positions_by_onset = [_find_onset_positions(finding) for finding in findings]
    rows = history.read_rows(position for onsets in positions_by_onset for pair in onsets.values() for position in pair)
    return [
        replace(
            finding,
            onsets=[
                Onset(history.runs[index], tuple(find_metadata_changes(rows[before], rows[after])))
                for index, (before, after) in onsets.items()
            ],
        )
        for finding, onsets in zip(findings, positions_by_onset)
    ]


def _find_onset_positions(finding: Finding) -> dict[int, tuple[int, int]]:
    """Return the positions of the cell's rows before and at each onset, by run index."""
    history = finding.pair.history
    onset_positions = {}
    for run_index in sorted({index for regression in finding.regressions for index in regression.onset_run_indices}):
        index = min(int(history.get_column(RUN_INDEX).searchsorted(run_index)), len(history.positions) - 1)
        onset_positions[run_index] = history.positions[max(0, index - 1)], history.positions[index]
    return onset_positions
