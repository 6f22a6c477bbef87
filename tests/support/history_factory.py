"""Synthetic nightly runs, as DataFrames in the schema of `benchmark.load`."""

import numpy as np
import pandas as pd

from benchmark.core.config import Config
from benchmark.results.latency_series import format_bursts
from tests.support.factories import COLUMNS

CONFIGS = [Config("m", engine, threads=threads) for engine in ("onnxruntime", "torch") for threads in (1, 2)]
LENGTHS = (4, 8, 16, 32, 64, 128)
EMPTY_ROW = {name: {str: "", bool: False}.get(kind) for name, kind in COLUMNS.items()}


def make_night(day, slower=lambda config, length: 1, noise=0.01, rounds=6, load=1, drift=0, configs=CONFIGS, **columns):
    """Return one run, seeded by `day`. `slower(config, length)` multiplies the latency of a cell.

    `noise` and `drift` are standard deviations of log latency, between process_offsets and between nights.
    `load` multiplies all latencies, including probe_ms.
    """
    rng = np.random.default_rng(day)
    rows = []
    for config in configs:
        process_offsets = rng.normal(0, noise, rounds) + rng.normal(0, drift)
        for length in LENGTHS:
            medians = (
                length * slower(config, length) * load * np.exp(process_offsets + rng.normal(0, noise / 3, rounds))
            )
            measurements = {
                "batch_size": 1,
                "sequence_length": length,
                "status": "ok",
                "average_latency_ms": medians.mean(),
                "round_medians_ms": " ".join(f"{value:.6g}" for value in medians),
                "probe_ms": load,
                "relative_error": 1e-6,
                "attention_fused": 12,
                "fused_operators": 48,
                "versions": "torch=2.13.0 onnxruntime=1.32.0",
                "checkpoint": "abc",
                "host": "one",
                "modality": "text",
                "run_id": f"night-{day}",
                "datetime": pd.Timestamp("2027-01-01", tz="UTC") + pd.Timedelta(days=day),
            }
            rows.append(EMPTY_ROW | config.to_dict() | measurements | columns)
    return pd.DataFrame(rows)


def add_control(frame, host=1.0, follows=1.0, name="numpy 2"):
    """Add control columns. The control's latency is multiplied by `host`, and the models' by `host**follows`."""
    rows = []
    for row in frame.to_dict("records"):
        medians = [float(text) * host**follows for text in row["round_medians_ms"].split()]
        row |= {"round_medians_ms": " ".join(map(str, medians)), "average_latency_ms": np.mean(medians)}
        row |= {"bursts_ms": format_bursts({group: [ms] * 3 for group, ms in enumerate(medians)}), "probe_ms": None}
        row |= {"control_bursts_ms": format_bursts({group: [host] * 3 for group in range(len(medians))})}
        rows.append(row | {"control": name, "control_ms": host})
    return pd.DataFrame(rows)


def make_nights(days, **options):
    return pd.concat([make_night(day, **options) for day in days])


def make_slowdown(slowed_config, factor):
    """Return a latency multiplier for `make_night`: `factor` for `slowed_config`, and 1 for other Configs."""
    return lambda config, _: factor if config == slowed_config else 1
