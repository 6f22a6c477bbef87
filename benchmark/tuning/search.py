"""The search of `tune`: the order of its stages, their share of the budget, and the decision."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmark.analysis.recommend import Decision, make_capacity_decision, make_decision, sort_by_objective
from benchmark.core.events import Activity, Listener
from benchmark.core.status import Status
from benchmark.core.sweep import HELD_OUT, SEARCH
from benchmark.deploy.bundle.writer import write_bundle
from benchmark.deploy.plan.writer import LOADING_OPTIONS
from benchmark.execution.build.cache_limit import enforce_cache_limits
from benchmark.execution.workers.manager import WorkerManager
from benchmark.grid.datasets import load_datasets
from benchmark.grid.options import build_sweep
from benchmark.results.latency_series import parse_bursts
from benchmark.results.row import Row
from benchmark.tuning.candidates import Candidate, CandidateGenerator, rank_within_limits
from benchmark.tuning.capacity_search import SEARCH_BUDGET_SHARE, CapacitySearch, limit_mix_candidates
from benchmark.tuning.request import TuneRequest
from benchmark.tuning.stages import (
    CONFIRMATION,
    LAYOUTS,
    MIXES,
    PRECISIONS,
    StageResult,
    StageRunner,
    ignore_contention,
)

SEARCH_ROUNDS = 2
MAX_HOST_DRIFT = 1.25
RESERVED_TIME_FACTOR = 1.5
"""Estimated duration of the confirmation and the bundling, as a multiple of the first stage's duration."""


@dataclass(frozen=True)
class TuningResult:
    decision: Decision
    """The decision among the finalists, on the held-out rows."""
    provisional: Decision | None
    """If disturbed cells prevent a choice: the decision that their figures would give. It must not be deployed."""
    rejected_rows: list[Row]
    """Rows that failed or mismatched, or that outranked the best candidate but exceeded the limits."""
    record_paths: list[Path]
    """The records of the rows of `decision`."""


def run_search(request: TuneRequest, run_directory: Path, notify: Listener) -> TuningResult:
    sweep = build_sweep(request.shared_options)
    with WorkerManager(sweep.output.verbose) as workers, enforce_cache_limits([sweep.run], notify):
        return run_stages(request, StageRunner(request, run_directory, workers, notify))


def run_stages(request: TuneRequest, runner: StageRunner) -> TuningResult:
    generator, limits = CandidateGenerator(request), request.effective_limits
    if "engines" not in request.options:
        for missing_reason in filter(None, generator.get_default_engines().values()):
            runner.notify(Activity(f"note: an engine is skipped, because {missing_reason}"))
    timing_options: dict[str, Any] = {}
    if limits.max_p99_ms:  # -t and --rounds apply to the confirmation.
        timing_options = {"rounds": 1, "test_times": None}
    elif not request.options.keys() & {"rounds", "test_times"}:
        timing_options = {"rounds": SEARCH_ROUNDS}

    def run_stage(name: str, candidates: Sequence[Candidate]) -> StageResult:
        return runner.run_stage(name, candidates, SEARCH, **timing_options)

    first_stage = run_stage(PRECISIONS, generator.get_precision_candidates())
    runner.timeout_seconds = (
        request.budget * SEARCH_BUDGET_SHARE
        if limits.max_p99_ms
        else request.budget - RESERVED_TIME_FACTOR * runner.elapsed_seconds
    )
    mix_candidates = generator.get_mix_candidates(first_stage.search_rows)
    if mix_candidates and limits.max_p99_ms:
        mix_candidates = limit_mix_candidates(mix_candidates, first_stage, request.budget, runner)
    mix_stage = run_stage(MIXES, mix_candidates)
    accuracy_limits = generator.limits.to_accuracy_limits()
    precision_stage = mix_stage if rank_within_limits(mix_stage.search_rows, accuracy_limits) else first_stage
    rejected_rows = {
        row.config: row for stage in (first_stage, mix_stage) for row in _get_rejected_rows(stage.search_rows, request)
    }
    if not limits.max_p99_ms:
        layout_stage = run_stage(LAYOUTS, generator.get_layout_candidates(precision_stage.search_rows))
        runner.timeout_seconds = math.inf
        finalists = generator.get_finalists(precision_stage.search_rows, layout_stage.search_rows)
        rows, stage_names = runner.run_stage(CONFIRMATION, finalists, HELD_OUT).rows, [CONFIRMATION]
        decide = partial(make_decision, limits=limits)
    elif generator.get_competitive_rows(precision_stage.search_rows):
        search = CapacitySearch(request, runner, generator, precision_stage)
        rows, stage_names, rate_cap = search.run_stages()
        decide = partial(make_capacity_decision, limits=limits, rate_cap=rate_cap)
    else:  # Nothing is accurate enough to put under load.
        rows, stage_names, rejected_rows = first_stage.rows, [PRECISIONS], {}
        decide = partial(make_decision, limits=accuracy_limits)

    decision, provisional = decide(rows), None
    if not decision.choice and any(row.status is Status.DISTURBED and not limits.get_violation(row) for row in rows):
        provisional = decide(list(map(ignore_contention, rows)))
    elif decision.choice and runner.disturbed_stages:
        remark = f"other programs disturbed the stage {runner.disturbed_stages[0]}, so a faster candidate may exist"
        decision = replace(decision, reason=f"{decision.reason}; {remark}")
    if decision.choice and limits.max_p99_ms and (remark := describe_host_drift(rows)):
        decision = replace(decision, reason=f"{decision.reason}; {remark}")
    record_paths = list(map(runner.get_record_path, stage_names))
    return TuningResult(decision, provisional, list(rejected_rows.values()), record_paths)


def describe_host_drift(rows: Sequence[Row]) -> str:
    """Return a remark if the control's time varied by more than MAX_HOST_DRIFT between the bursts of `rows`."""
    control_ms = [ms for row in rows for bursts in parse_bursts(row.control_bursts_ms).values() for ms in bursts]
    drift = max(control_ms) / min(control_ms) if control_ms else 1
    if drift <= MAX_HOST_DRIFT:
        return ""
    return f"the host's speed varied by a factor of {drift:.1f} during the confirmation, and so does its capacity"


def _get_rejected_rows(rows: Sequence[Row], request: TuneRequest) -> list[Row]:
    limits = request.closed_loop_limits.to_accuracy_limits()
    ranked = sort_by_objective(rows, limits)
    best_index = next((index for index, row in enumerate(ranked) if not limits.get_violation(row)), len(ranked))
    return ranked[:best_index] + [row for row in rows if row.status.is_failure]


def write_tuned_bundle(request: TuneRequest, result: TuningResult, notify: Listener) -> dict[str, Any]:
    build_options = {name: request.options[name] for name in LOADING_OPTIONS if name in request.options}
    dataset = None
    if request.limits.max_p99_ms:
        dataset, _ = load_datasets(build_sweep(request.shared_options | {"data_part": HELD_OUT}))
    return write_bundle(request.bundle, [result.decision], request.limits, notify, dataset, **build_options)
