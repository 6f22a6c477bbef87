"""Each run's latency statistics as `Observations`, from the columns of a history's table.

With a control, each round is normalized by it, and a run's level is the mean of its rounds. Otherwise the level is the
mean of the few fastest rounds: other load on a host can only slow a round, often several consecutive ones, so the
fastest rounds are much more repeatable between runs than the median ones.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from benchmark.analysis.compare.series import Observations, compute_median, divide
from benchmark.results.row import PERCENTILES
from benchmark.results.statistics import supports_percentile

MEDIAN, MEAN = "median", "mean"
COLUMN_BY_STATISTIC = {MEAN: "average_latency_ms"} | {f"p{p}": f"latency_{p}_percentile" for p in PERCENTILES}
TIMING_COLUMNS = (
    *COLUMN_BY_STATISTIC.values(),
    *("round_medians_ms", "bursts_ms", "control", "control_ms", "control_bursts_ms", "probe_ms"),
    *("reused_worker", "test_times"),
)
MAX_LEVEL_ROUNDS = 3
"""The maximum number of rounds in a level, so that each additional round is another chance to sample an idle host."""
JITTER_FACTOR = 0.6
"""A cell's ratio to the control varies between runs by this fraction of its variation between iterations (jitter)."""
TAIL_FACTOR = 0.5
"""The mean and a percentile vary between runs by about this fraction of their distance from the median."""
CHUNK_ROW_COUNT = 20_000
KEY_BITS = 20

Statistics = dict[str, Observations]


def get_numbers(table: pd.DataFrame, name: str) -> np.ndarray:
    return table[name].to_numpy(float, na_value=np.nan)


def gather_rows(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return `values[positions]`, with NaN where a position is -1."""
    return np.where(positions >= 0, values[positions], np.nan)


def summarize_bursts(table: pd.DataFrame) -> pd.DataFrame:
    """Return the statistics of each row's log ratios to its control. They are NaN for a row with no control."""
    chunks = (table.iloc[start : start + CHUNK_ROW_COUNT] for start in range(0, len(table), CHUNK_ROW_COUNT))
    return pd.concat(map(_summarize_chunk, chunks), ignore_index=True)


def _summarize_chunk(table: pd.DataFrame) -> pd.DataFrame:
    keys, latencies = _parse_bursts(table["bursts_ms"].fillna("").tolist())
    control_keys, controls = _parse_bursts(table["control_bursts_ms"].fillna("").tolist())
    if not np.array_equal(keys, control_keys):
        keys, indices, control_indices = np.intersect1d(keys, control_keys, return_indices=True)
        latencies, controls = latencies[indices], controls[control_indices]
    log_ratios, rows = pd.Series(np.log(latencies / controls)), keys >> 2 * KEY_BITS
    round_medians = log_ratios.groupby(keys >> KEY_BITS).median()
    rounds = round_medians.groupby(round_medians.index.to_numpy(np.int64) >> KEY_BITS)
    summary = {
        "log_ratio": rounds.mean(),
        "variance": rounds.var() / rounds.size(),
        "round_count": rounds.size(),
        "jitter": log_ratios.groupby(rows).std(ddof=0),
        "mean_control_ms": pd.Series(controls).groupby(rows).mean(),
    }
    return pd.DataFrame(summary).reindex(range(len(table)))


def _parse_bursts(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return every burst median in `texts`, and a key that packs its row, its round's group and its iteration."""
    text = " ".join(["inf", " inf ".join(texts), "inf"]).replace("#", "nan ")  # inf begins a row, and nan a round.
    tokens = pc.ascii_split_whitespace(pa.array([text])).flatten().cast(pa.float64()).to_numpy()  # Faster than NumPy.
    is_marker, indices = np.isnan(tokens), np.arange(len(tokens))
    marker_indices = np.maximum.accumulate(np.where(is_marker, indices, 0))
    is_value = np.isfinite(tokens) & (indices > marker_indices + 1)
    groups = tokens[marker_indices[is_value] + 1].astype(np.int64)
    rows, iterations = np.isinf(tokens).cumsum()[is_value] - 1, (indices - marker_indices)[is_value]
    return (rows << 2 * KEY_BITS) | (groups << KEY_BITS) | iterations, tokens[is_value]


def build_controlled_statistics(table: pd.DataFrame, bursts: pd.DataFrame, positions: np.ndarray) -> Statistics:
    """Return the statistics of the rows at `positions`, a matrix of runs by cells. `bursts` is their summary."""
    log_ratios, variances, round_counts, jitters, mean_controls = (
        gather_rows(get_numbers(bursts, name), positions) for name in bursts.columns
    )
    hosts = np.log(gather_rows(get_numbers(table, "control_ms"), positions))
    variances = np.where(gather_rows(get_numbers(table, "reused_worker"), positions) == 1, np.nan, variances)
    levels = Observations(log_ratios + hosts, hosts, variances, round_counts, (JITTER_FACTOR * jitters) ** 2)
    return _add_tail_statistics(table, positions, levels, np.log(mean_controls))


def build_uncontrolled_statistics(
    table: pd.DataFrame, positions: np.ndarray, config_ids: np.ndarray, model_ids: np.ndarray
) -> Statistics:
    """Return the statistics of the rows at `positions`, with an estimate of the host's speed."""
    means = np.log(gather_rows(get_numbers(table, "average_latency_ms"), positions))
    values, variances, round_counts = means.copy(), np.full(means.shape, np.nan), np.ones(means.shape)
    texts = table["round_medians_ms"].fillna("").to_numpy(object)
    for cell, cell_positions in enumerate(positions.T):
        runs = np.flatnonzero(cell_positions >= 0)
        rounds = [text.split() for text in texts[cell_positions[runs]]]
        if rounds and all(rounds):  # Upstream's rows have only a mean.
            lengths = np.array(list(map(len, rounds)))
            count = min(lengths[-1], np.sort(lengths)[(len(lengths) - 1) // 2])  # More rounds lower the level.
            values[:, cell], round_counts[:, cell], runs = np.nan, count, runs[lengths >= count]
            log_rounds = np.log(np.array([medians[:count] for medians in rounds if len(medians) >= count], float))
            values[runs, cell], variances[runs, cell] = compute_fastest_levels(log_rounds)
        if rounds and round_counts[0, cell] == 1 and len(longest := max(rounds, key=len)) > 1:
            # A level from one process varies as much as one round of a run that has several.
            variances[runs, cell], round_counts[:, cell] = np.log(np.array(longest, float)).var(ddof=1), len(longest)
    variances[gather_rows(get_numbers(table, "reused_worker"), positions) == 1] = np.nan
    probes = np.log(gather_rows(get_numbers(table, "probe_ms"), positions))
    hosts = _estimate_host_values(values, probes, config_ids, model_ids)
    levels = Observations(values, hosts, variances, round_counts, np.zeros(values.shape))
    return _add_tail_statistics(table, positions, levels, hosts)


def compute_fastest_levels(rounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of the fastest third of each row, up to `MAX_LEVEL_ROUNDS`, and its jackknife variance."""
    round_count = rounds.shape[1]
    if round_count == 1:
        return rounds[:, 0], np.full(len(rounds), np.nan)
    rounds, level_count = np.sort(rounds), min(MAX_LEVEL_ROUNDS, -(-round_count // 3))
    influences = np.maximum(0, rounds[:, [level_count]] - rounds) / level_count
    return rounds[:, :level_count].mean(axis=1), influences.var(axis=1) * (round_count - 1)


def _add_tail_statistics(
    table: pd.DataFrame, positions: np.ndarray, levels: Observations, host_values: np.ndarray
) -> Statistics:
    statistics = {MEDIAN: levels}
    call_counts = gather_rows(get_numbers(table, "test_times"), positions)
    for (name, column), percent in zip(COLUMN_BY_STATISTIC.items(), (None, *PERCENTILES)):
        is_supported = ~np.isnan(levels.values) & (percent is None or supports_percentile(call_counts, percent))
        values = np.log(np.where(is_supported, gather_rows(get_numbers(table, column), positions), np.nan))
        first_indices = np.isnan(values).argmin(axis=0)[None]
        first_excess = np.take_along_axis(values - levels.values, first_indices, axis=0)
        min_variances = levels.min_variances + (TAIL_FACTOR * first_excess) ** 2
        statistics[name] = replace(levels, values=values, host_values=host_values, min_variances=min_variances)
    return statistics


def _estimate_host_values(
    values: np.ndarray, probes: np.ndarray, config_ids: np.ndarray, model_ids: np.ndarray
) -> np.ndarray:
    """Return the median of zero, the probe's offset, and the median offset of the model's other Configs."""
    hosts = np.zeros(values.shape)
    offsets, probe_offsets = values - compute_median(values), probes - compute_median(probes)
    for model_id in np.unique(model_ids[~np.isnan(probes).all(axis=0)]):
        probe_offset = np.nan_to_num(compute_median(probe_offsets[:, model_ids == model_id].T))
        masks = [config_ids == config_id for config_id in np.unique(config_ids[model_ids == model_id])]
        config_offsets = np.array(
            [divide(np.nansum(offsets[:, mask], axis=1), np.isfinite(offsets[:, mask]).sum(axis=1)) for mask in masks]
        )
        for index, mask in enumerate(masks):
            peer_offset = compute_median(np.where(np.arange(len(masks))[:, None] == index, np.nan, config_offsets))
            peer_offset = np.where(np.isnan(peer_offset), probe_offset, peer_offset)
            hosts[:, mask] = np.median([np.zeros(len(values)), probe_offset, peer_offset], axis=0)[:, None]
    return hosts
