"""The nightly gate's error rates on long histories, from a directory of real runs of one grid. See `perf.gates`."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import benchmark
from benchmark.analysis.compare import levels
from benchmark.analysis.compare.history import load_history
from benchmark.analysis.compare.latency_history import CellGrid, estimate_grid_shifts
from benchmark.analysis.compare.levels import MEDIAN, Statistics
from benchmark.analysis.compare.pairs import match_cells
from benchmark.analysis.compare.series import Observations, compute_median
from benchmark.analysis.compare.settings import DEFAULT_NIGHTS
from benchmark.core.config import Config
from benchmark.core.sweep import DEFAULT_THRESHOLD
from benchmark.results.latency_series import format_bursts, parse_bursts
from perf.common import print_verdict

NIGHT_COUNT, ONSET_NIGHT, SHAPE_COUNT = 60, 20, 10
CONFIG_KINDS = np.repeat(["steady", "step", "creep", "cell step"], [50, 6, 4, 4])
"""500 steady cells, and further Configs with a planted change. A `cell step` affects one cell of its Config."""
STEP, NIGHTLY_CREEP, MAX_CREEP, REPLAY_SLOWDOWN = 1.15, 1.015, 1.25, 1.2


def load_real_noise(records: list[Path]) -> tuple[Statistics, np.ndarray]:
    """Return the statistics of the cells that every run timed, centered on each cell's level, and their Config ids."""
    history = load_history(records, records)
    pairs = [
        pair for pair in match_cells(history, 1) if pair.history.get_column("is_usable").sum() == len(history.runs)
    ]
    positions = np.array([pair.history.positions for pair in pairs]).T
    statistics = levels.build_controlled_statistics(history.table, levels.summarize_bursts(history.table), positions)
    level = np.mean(statistics[MEDIAN].values - statistics[MEDIAN].host_values, axis=0)
    for name, observations in statistics.items():
        hosts = observations.host_values - np.mean(statistics[MEDIAN].host_values, axis=0)
        adjusted = observations.values - observations.host_values - level
        statistics[name] = replace(observations, values=adjusted + hosts, host_values=hosts)
    return statistics, pd.factorize(np.array([pair.config for pair in pairs], object))[0]


def estimate_shared_fraction(median: Observations, config_ids: np.ndarray) -> float:
    """Return the correlation between the noise of two cells of one Config."""
    covariances = np.cov((median.values - median.host_values).T)
    is_sibling = (config_ids[:, None] == config_ids) & ~np.eye(len(config_ids), dtype=bool)
    return (
        float(np.clip(covariances[is_sibling].mean() / covariances.diagonal().mean(), 0, 1)) if is_sibling.any() else 1
    )


def draw_history(real: Statistics, real_config_ids: np.ndarray, generator: np.random.Generator) -> Statistics:
    """Draw each night of each cell from a real cell's runs, mixed with one draw that its Config shares."""
    run_count, cell_count = real[MEDIAN].values.shape
    shared_fraction = estimate_shared_fraction(real[MEDIAN], real_config_ids)
    config_cells = generator.integers(cell_count, size=len(CONFIG_KINDS))
    siblings = (np.flatnonzero(real_config_ids == real_config_ids[cell]) for cell in config_cells)
    cells = np.concatenate([generator.choice(candidates, SHAPE_COUNT) for candidates in siblings])
    runs = generator.integers(run_count, size=(NIGHT_COUNT, len(cells)))
    shared_runs = generator.integers(run_count, size=(NIGHT_COUNT, len(CONFIG_KINDS))).repeat(SHAPE_COUNT, axis=1)
    host_runs = generator.integers(run_count, size=(NIGHT_COUNT, 1))
    statistics = {}
    for name, observations in real.items():
        adjusted = observations.values - observations.host_values
        offsets = 0 if name == MEDIAN else compute_median(adjusted)
        residuals = (adjusted - offsets) * np.sqrt(run_count / (run_count - 1))
        noise = np.sqrt(1 - shared_fraction) * residuals[runs, cells]
        noise += np.sqrt(shared_fraction) * np.nan_to_num(residuals[shared_runs, cells])
        drawn = Observations(*(array[runs, cells] for array in observations.get_arrays()))
        hosts = observations.host_values[host_runs, cells]
        statistics[name] = replace(drawn, values=noise + hosts, host_values=hosts)
    return statistics


def find_red_cells(statistics: Statistics, night: int, accepted_night: int = 0) -> np.ndarray:
    """Return a mask of the cells that `compare` reports as slower after `night`."""
    config_ids = np.arange(len(CONFIG_KINDS)).repeat(SHAPE_COUNT)
    known = {
        name: Observations(*(array[: night + 1] for array in observations.get_arrays()))
        for name, observations in statistics.items()
    }
    grid = CellGrid(config_ids, np.zeros(len(config_ids), int), has_control=True)
    shifts = estimate_grid_shifts(known, grid, DEFAULT_THRESHOLD, DEFAULT_NIGHTS, accepted_night).values()
    return np.any([shift.cells.is_slower | shift.groups.is_slower[shift.group_ids] for shift in shifts], axis=0)


def check_synthetic_histories(records: list[Path], seeds: range) -> None:
    real, real_config_ids = load_real_noise(records)
    print(f"noise between runs: {np.std(real[MEDIAN].values - real[MEDIAN].host_values):.1%}")
    kinds, ages = CONFIG_KINDS.repeat(SHAPE_COUNT), np.arange(NIGHT_COUNT)[:, None] - ONSET_NIGHT + 1
    is_stepped = (kinds == "step") | ((kinds == "cell step") & (np.arange(len(kinds)) % SHAPE_COUNT == 0))
    planted = is_stepped * (ages > 0) * np.log(STEP) + (kinds == "creep") * ages.clip(0) * np.log(NIGHTLY_CREEP)
    histories, green_count = [], 0
    for seed in seeds:
        drawn = draw_history(real, real_config_ids, np.random.default_rng(seed))
        statistics = {name: replace(entry, values=entry.values + planted) for name, entry in drawn.items()}
        red_cells = [find_red_cells(statistics, night) for night in range(1, NIGHT_COUNT)]
        histories.append(np.reshape(red_cells, (NIGHT_COUNT - 1, -1, SHAPE_COUNT)).any(axis=2))
        green_count += not find_red_cells(statistics, NIGHT_COUNT - 1, NIGHT_COUNT - 2).any()
    is_red = np.array(histories)  # Seeds by nights by Configs. The first night has no baseline, and is omitted.
    is_alarm = is_red[:, :, CONFIG_KINDS == "steady"].any(axis=2)
    print_verdict("false alarms", f"{is_alarm.sum()} in {is_alarm.size} nights", is_alarm.mean() <= 0.01)
    stays_red = is_red[:, ONSET_NIGHT:, CONFIG_KINDS == "step"].all(axis=1)
    summary = f"red from its second night on in {stays_red.sum()} of {stays_red.size}"
    print_verdict("15% step in a Config", summary, stays_red.mean() >= 0.95)
    is_cell_red = is_red[:, ONSET_NIGHT - 1 :, CONFIG_KINDS == "cell step"]
    counts = {night: int(is_cell_red[:, night - 1 :].all(axis=1).sum()) for night in (2, 5, 10)}
    print(f"15% step in one cell, of {is_cell_red[:, 0].size}: red from night N on in {counts}")
    last_night = ONSET_NIGHT - 2 + int(np.log(MAX_CREEP) / np.log(NIGHTLY_CREEP))
    is_caught = is_red[:, last_night:, CONFIG_KINDS == "creep"].all(axis=1)
    print_verdict("1.5% creep", f"red from before 25% on in {is_caught.sum()} of {is_caught.size}", is_caught.all())
    print_verdict("the night after --accept", f"green in {green_count} of {len(seeds)}", green_count == len(seeds))


def plant_slowdown(frame: pd.DataFrame, is_slowed: pd.Series) -> pd.DataFrame:
    """Return `frame` with every latency of the rows in `is_slowed` multiplied by `REPLAY_SLOWDOWN`."""

    def scale_bursts(text: str) -> str:
        return format_bursts({group: np.multiply(ms, REPLAY_SLOWDOWN) for group, ms in parse_bursts(text).items()})

    frame = frame.copy()
    frame.loc[is_slowed, ["median_latency_ms", *levels.COLUMN_BY_STATISTIC.values()]] *= REPLAY_SLOWDOWN
    frame.loc[is_slowed, "bursts_ms"] = frame.loc[is_slowed, "bursts_ms"].map(scale_bursts)
    frame.loc[is_slowed, "round_medians_ms"] = frame.loc[is_slowed, "round_medians_ms"].map(
        lambda text: " ".join(str(float(ms) * REPLAY_SLOWDOWN) for ms in text.split())
    )
    return frame


def get_outcome(findings: pd.DataFrame) -> str:
    if findings.regression.any():
        return "regression"
    return "inconclusive" if findings.inconclusive.any() else "pass"


def check_replayed_runs(records_directory: Path, steady_count: int, is_already_slowed: bool) -> None:
    """Compare after each real run. Unless `is_already_slowed`, slow the runs after `steady_count` in several ways."""
    frame = benchmark.load(records_directory).sort_values("datetime", kind="stable", ignore_index=True)
    run_indices = pd.Series(pd.factorize(frame["run_id"])[0])

    def count_outcomes(runs: pd.DataFrame, nights: range) -> Counter[str]:
        histories = (runs[run_indices <= night] for night in nights)
        return Counter(get_outcome(benchmark.compare(history, history)) for history in histories)

    outcomes = count_outcomes(frame, range(1, steady_count))
    print_verdict(f"{steady_count} unchanged runs", str(dict(outcomes)), not outcomes["regression"])
    configs = pd.Series([Config.from_dict(row) for row in frame.to_dict("records")])
    masks = {"every cell": run_indices >= 0} | {f"Config {i}": configs == c for i, c in enumerate(configs.unique())}
    variants = (
        {"as recorded": frame}
        if is_already_slowed
        else {name: plant_slowdown(frame, mask & (run_indices >= steady_count)) for name, mask in masks.items()}
    )
    for name, runs in variants.items():
        outcomes = count_outcomes(runs, range(steady_count, run_indices.max() + 1))
        print_verdict(f"20% slower, {name}", str(dict(outcomes)), set(outcomes) == {"regression"})
