"""Latency changes across runs: each cell's and each Config's shift from its baseline, in every statistic."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmark.analysis.compare import levels
from benchmark.analysis.compare.cell_history import RUN_INDEX, USABLE
from benchmark.analysis.compare.history import History
from benchmark.analysis.compare.levels import MEAN, MEDIAN, Statistics
from benchmark.analysis.compare.pairs import CellPair
from benchmark.analysis.compare.series import SeriesLayout
from benchmark.analysis.compare.shifts import ShiftCriteria, Shifts, estimate_shifts
from benchmark.analysis.compare.timing import (
    FASTER,
    SAME,
    SLOWER,
    TOO_NOISY,
    LatencyChange,
    LatencyVerdict,
    Slowdown,
    build_verdict,
)
from benchmark.core.config import UNKNOWN_THREADS
from benchmark.results.statistics import get_t_critical_value


class StatisticTest(NamedTuple):
    config_alpha: float
    cell_alpha: float
    """The probability of a false `slower` in any Config, and in any cell, of one comparison."""
    degrees_per_run: float


TEST_BY_STATISTIC = {MEDIAN: StatisticTest(0.0025, 0.001, 40), MEAN: StatisticTest(0.0005, 0.0005, 10)}
PERCENTILE_TEST = StatisticTest(0.0005, 0.0005, 4)
TWO_RUN_ALPHA_FACTOR = 8
"""Two runs are compared once, whereas a longer history is tested again after every run."""


@dataclass(frozen=True)
class CellGrid:
    """Arrays with one element for each cell."""

    config_ids: np.ndarray
    pool_ids: np.ndarray
    has_control: bool


class StatisticShifts(NamedTuple):
    cells: Shifts
    groups: Shifts
    group_ids: np.ndarray
    """Each cell's index in `groups`. A group is the cells of one Config that were first timed in the same run."""


def estimate_grid_shifts(
    statistics: Statistics, grid: CellGrid, threshold: float, nights: int, accepted_run_index: int
) -> dict[str, StatisticShifts]:
    """Return the shifts in each of `statistics` that some cell has. Their first is `MEDIAN`."""
    is_timed = ~np.isnan(statistics[MEDIAN].values)
    keys = grid.config_ids * len(is_timed) + is_timed.argmax(axis=0)
    _, first_cells, group_ids, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    cell_layout = SeriesLayout(grid.pool_ids, sizes[group_ids], np.ones(len(keys)), grid.has_control)
    group_layout = SeriesLayout(grid.pool_ids[first_cells], np.ones(len(sizes)), sizes, grid.has_control)
    shifts = {}
    for name, observations in statistics.items():
        if name != MEDIAN and np.isnan(observations.values).all():
            continue
        test = TEST_BY_STATISTIC.get(name, PERCENTILE_TEST)
        factor = TWO_RUN_ALPHA_FACTOR if len(is_timed) == 2 else 1
        cell_criteria, group_criteria = (
            ShiftCriteria(math.log1p(threshold), alpha * factor, test.degrees_per_run, nights, accepted_run_index)
            for alpha in (test.cell_alpha / len(keys), test.config_alpha / len(sizes))
        )
        shifts[name] = StatisticShifts(
            estimate_shifts(observations, cell_layout, cell_criteria),
            estimate_shifts(observations.average_groups(group_ids), group_layout, group_criteria),
            group_ids,
        )
    return shifts


def compare_latencies(
    history: History, pairs: Sequence[CellPair], threshold: float, nights: int
) -> dict[CellPair, LatencyChange]:
    """Return the latency change of each pair that has been timed since its baseline.

    The runs that share the latest control are compared by it. If the baseline precedes them, all runs are compared
    without one too, so that an upgrade of NumPy, which changes the control, does not clear a regression.
    """
    table = history.table
    positions = _find_timed_positions(history, pairs)
    is_timed, cells = positions >= 0, np.arange(len(pairs))
    bursts = levels.summarize_bursts(table)
    has_control = bursts["log_ratio"].notna().to_numpy() & (levels.get_numbers(table, "control_ms") > 0)
    controls = levels.gather_rows(np.where(has_control, pd.factorize(table["control"])[0], np.nan), positions)
    is_controlled = controls == controls[len(positions) - 1 - is_timed[::-1].argmax(axis=0), cells]
    run_indices = np.arange(len(positions))[:, None]
    first_run_indices = np.where(is_timed & (run_indices <= history.accepted_run_index), run_indices, 0).max(axis=0)
    config_ids, model_ids, pool_ids = (
        _assign_ids(map(get_key, (pair.config for pair in pairs)))
        for get_key in (
            lambda config: config,
            lambda config: config.model_name,
            lambda config: (config.device, not config.request_rate),
        )
    )

    def compare_cells(mask: np.ndarray, statistics: Statistics, has_control: bool) -> dict[int, LatencyChange]:
        grid = CellGrid(config_ids[mask], pool_ids[mask], has_control)
        shifts = estimate_grid_shifts(statistics, grid, threshold, nights, history.accepted_run_index)
        return {
            cell: _build_change(shifts, index, threshold, has_control)
            for index, cell in enumerate(cells[mask].tolist())
            if shifts[MEDIAN].cells.is_compared[index]
        }

    changes = {}
    if (mask := is_controlled.sum(axis=0) > 1).any():
        statistics = levels.build_controlled_statistics(table, bursts, np.where(is_controlled, positions, -1)[:, mask])
        changes = compare_cells(mask, statistics, has_control=True)
    if (mask := (is_timed & ~is_controlled & (run_indices >= first_run_indices)).any(axis=0)).any():
        statistics = levels.build_uncontrolled_statistics(table, positions[:, mask], config_ids[mask], model_ids[mask])
        for cell, change in compare_cells(mask, statistics, has_control=False).items():
            is_inherited = change.slowdown and change.baseline_run_indices[0] < is_controlled[:, cell].argmax()
            if cell not in changes or (is_inherited and not changes[cell].slowdown):
                changes[cell] = change
    return {pairs[cell]: _withhold_unknown_threads(pairs[cell], change) for cell, change in changes.items()}


def _find_timed_positions(history: History, pairs: Sequence[CellPair]) -> np.ndarray:
    """Return the position of each pair's row in each run, or -1 where it has no usable timing."""
    has_latency = levels.get_numbers(history.table, "average_latency_ms") > 0
    positions = np.full((len(history.runs), len(pairs)), -1)
    for cell, pair in enumerate(pairs):
        is_timed = pair.history.get_column(USABLE) & has_latency[pair.history.positions]
        positions[pair.history.get_column(RUN_INDEX)[is_timed], cell] = pair.history.positions[is_timed]
    return positions


def _assign_ids(keys: Iterable[Hashable]) -> np.ndarray:
    ids: dict[Hashable, int] = {}
    return np.array([ids.setdefault(key, len(ids)) for key in keys], int)


def _withhold_unknown_threads(pair: CellPair, change: LatencyChange) -> LatencyChange:
    if not pair.previous_row or pair.previous_row.config.threads != UNKNOWN_THREADS:
        return change
    cell, config = (replace(v, low=None, high=None, verdict=TOO_NOISY) for v in (change.cell, change.config))
    return replace(change, cell=cell, config=config, slowdown=None)


def _build_change(shifts: dict[str, StatisticShifts], cell: int, threshold: float, has_control: bool) -> LatencyChange:
    cell_shifts = shifts[MEDIAN].cells
    latest_run_index = cell_shifts.latest_run_indices[cell]
    verdicts: dict[tuple[str, bool], LatencyVerdict] = {}
    slowdown = None
    for name, statistic in shifts.items():
        for is_config, source, index in (
            (True, statistic.groups, statistic.group_ids[cell]),
            (False, statistic.cells, cell),
        ):
            is_current = source.latest_run_indices[index] == latest_run_index
            is_slower = source.is_slower[index] and (is_current or (is_config and name in (MEDIAN, MEAN)))
            if source.is_compared[index] and (is_slower or (is_current and name in (MEDIAN, MEAN))):
                verdicts[name, is_config] = verdict = _get_verdict(source, index, threshold, has_control)
                if is_slower and not slowdown:
                    onsets = tuple(dict.fromkeys(source.onset_run_indices[:, index].tolist()))
                    slowdown = Slowdown("" if name == MEDIAN else name, is_config, verdict, onsets)
    cell_verdict, baseline_ms = verdicts[MEDIAN, False], math.exp(cell_shifts.baseline_levels[cell])
    return LatencyChange(
        baseline_ms=baseline_ms,
        new_ms=baseline_ms * cell_verdict.ratio,
        cell=cell_verdict,
        config=verdicts.get((MEDIAN, True), cell_verdict),
        mean_ratio=verdicts.get((MEAN, True), cell_verdict).ratio,
        has_control=has_control,
        slowdown=slowdown,
        baseline_run_count=int(cell_shifts.baseline_counts[cell]),
        baseline_run_indices=tuple(cell_shifts.baseline_run_indices[:, cell].tolist()),
    )


def _get_verdict(shifts: Shifts, index: int, threshold: float, has_control: bool) -> LatencyVerdict:
    log_ratio, host_log_ratio, error, degrees_of_freedom = (float(values[index]) for values in shifts.estimate)
    if math.isnan(error):
        return build_verdict(log_ratio, host_log_ratio, None, TOO_NOISY)
    half_width = get_t_critical_value(round(degrees_of_freedom)) * error
    size = max(abs(log_ratio - host_log_ratio), 0 if has_control else abs(log_ratio))
    verdict = SAME if size + half_width <= math.log1p(threshold) else TOO_NOISY
    verdict = SLOWER if shifts.is_slower[index] else FASTER if shifts.is_faster[index] else verdict
    return build_verdict(log_ratio, host_log_ratio, half_width, verdict)
