"""Which cells need another round, and when."""

import math
from dataclasses import replace

from benchmark.core.config import Config
from benchmark.execution.build.artifacts import PreparedTask
from benchmark.execution.recorder import Recorder
from benchmark.results import ratios
from benchmark.results.aggregation import compute_intervals
from benchmark.results.run_state import Cell
from exporters.spec import Shape

MAX_TARGET_CI_ROUNDS = 12
"""`--target_ci` stops at this many rounds."""
MAX_BASELINE_ROUNDS, STANDARD_ERRORS_PER_THRESHOLD = 16, 2.8
"""`--baseline_python` adds rounds, up to the maximum, until `--threshold` is this many standard errors."""
RETRY_DELAY_SECONDS = 1
"""The delay before a disturbed round is retried, so that a short spike of external load can end."""


def get_pending_cells(prepared_tasks: list[PreparedTask], recorder: Recorder) -> set[tuple[Config, Shape]]:
    """Return the cells that need another round."""
    wide_interval_cells = (
        _get_wide_interval_cells(prepared_tasks, recorder)
        if any(prepared.task.sweep.timing.target_ci for prepared in prepared_tasks)
        else set()
    )
    pending_cells = _get_imprecise_baseline_cells(prepared_tasks, recorder)
    for prepared in prepared_tasks:
        for shape in prepared.references:
            cell, key = recorder.get_cell(prepared.task.config, shape), (prepared.task.config, shape)
            required_rounds = max(prepared.task.rounds, MAX_TARGET_CI_ROUNDS if key in wide_interval_cells else 0)
            if not cell.status and len(cell.rounds) < required_rounds:
                pending_cells.add(key)
    return pending_cells


def _get_imprecise_baseline_cells(prepared_tasks: list[PreparedTask], recorder: Recorder) -> set[tuple[Config, Shape]]:
    """Return both cells of each baseline pair whose ratio is too imprecise, regardless of the ratio's value."""
    imprecise_cells = set()
    for prepared in prepared_tasks:
        config, timing = prepared.task.config, prepared.task.sweep.timing
        if not config.environment or timing.rounds or timing.test_times:
            continue
        for shape in prepared.references:
            pair = [
                recorder.get_cell(config, shape),
                recorder.run_state.cells.get((clear_environment(config).id, shape)),
            ]
            cells = [cell for cell in pair if cell and not cell.status]
            if len(cells) == 2 and _needs_more_rounds(cells[0], cells[1], timing.threshold):
                imprecise_cells |= {(cell.config, shape) for cell in cells}
    return imprecise_cells


def _get_wide_interval_cells(prepared_tasks: list[PreparedTask], recorder: Recorder) -> set[tuple[Config, Shape]]:
    """Return the cells whose confidence interval is wider than `--target_ci`."""
    targets = {
        (prepared.task.config, shape): prepared.task.sweep.timing.target_ci
        for prepared in prepared_tasks
        for shape in prepared.references
    }
    cells = [recorder.get_cell(config, shape) for config, shape in targets]
    return {
        key
        for (key, target), bounds in zip(targets.items(), compute_intervals(cells))
        if target and (not bounds or (bounds[1] / bounds[0]) ** 0.5 - 1 > target)
    }


def clear_environment(config: Config) -> Config:
    """Return a key that is equal for a Config and its baseline."""
    return replace(config, environment="")


def _needs_more_rounds(baseline: Cell, candidate: Cell, threshold: float) -> bool:
    """Return whether the cells' ratio is too imprecise. Rounds are added in pairs, so both load first equally often."""
    paired_rounds = ratios.compute_log_ratios(baseline.get_bursts_ms(), candidate.get_bursts_ms())
    round_count = max(len(baseline.rounds), len(candidate.rounds))
    if len(paired_rounds) < 2 or round_count >= MAX_BASELINE_ROUNDS:
        return False
    standard_error, _ = ratios.estimate_standard_error(paired_rounds)
    return round_count % 2 == 1 or standard_error * STANDARD_ERRORS_PER_THRESHOLD > math.log1p(threshold)
