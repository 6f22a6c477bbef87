"""Helpers for tests of `benchmark.compare` and `benchmark.recommend`."""

from dataclasses import replace

import numpy as np

from benchmark.core.config import Config
from benchmark.results import csvfile
from benchmark.results.latency_series import format_bursts
from tests.support.factories import COLUMNS, make_row
from tests.support.history_factory import CONFIGS

LOAD_FAILURE_COLUMNS = {
    "status": "failed",
    "reason": "no directory",
    "modality": "",
    "checkpoint": "",
    "average_latency_ms": None,
}
OTHER_MODEL_CONFIGS = [replace(config, model_name="other") for config in CONFIGS]


def get_regressed_configs(comparison):
    """Return the set of Configs that have a row with regression=True in the comparison frame."""
    return {Config.from_dict(row) for _, row in comparison[comparison.regression].iterrows()}


def save_history(frame, path, columns=tuple(COLUMNS)):
    """Write a frame of nightly runs to path as a CSV file, and return path."""
    csvfile.write_csv(path, columns, frame.to_dict("records"))
    return path


def make_interleaved_rows(
    seed, ratio, round_count=4, burst_count=5, drift=0.2, noise=0.03, process_noise=0.01, **overrides
):
    """Return two rows that were interleaved on a host whose speed drifts.

    The second row's latency is ratio times the first's, and overrides apply to it alone. burst_count is per round.
    """
    generator = np.random.default_rng(seed)
    host_states = generator.normal(0, drift, (round_count, burst_count))
    rows = []
    for factor, row_overrides in ((1, {}), (ratio, overrides)):
        log_factors = host_states + generator.normal(0, process_noise, (round_count, 1))
        log_factors += generator.normal(0, noise, host_states.shape)
        bursts = 10 * factor * np.exp(log_factors)
        columns = {"engine": "onnxruntime", "bursts_ms": format_bursts(dict(enumerate(bursts)))} | row_overrides
        rows.append(make_row(ms=float(np.median(bursts)), interval=0.4, **columns))
    return rows


def make_scored_row(engine="torch", ms=10.0, score_kept=1.0, data_rows=872, **overrides):
    """Return a row that has an accuracy score on a dataset."""
    columns = {"data": "d.csv", "task_metric": "accuracy", "score_kept": score_kept, "data_rows": data_rows}
    return make_row(engine, ms, **columns | overrides)
