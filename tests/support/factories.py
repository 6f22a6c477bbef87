"""Synthetic result rows, for tests of the code that reads results."""

import itertools
import random

from benchmark.core.config import Config
from benchmark.results import csvfile
from benchmark.results.columns import get_detail_columns
from benchmark.results.row import Row

COLUMNS = {name: column.kind for name, column in get_detail_columns().items()}
ENGINE_LATENCY_FACTORS = {"torch": 1.0, "onnxruntime": 0.62, "torch2": 0.8, "torchscript": 0.95, "tensorflow": 1.3}
PRECISIONS = {"fp32": (1.0, 8e-7), "bf16": (0.5, 0.011), "int8": (0.36, 0.04), "fp16": (1.1, 0.002)}


def make_row(engine="torch", ms=10.0, interval=0.02, **overrides):
    """Return an ok Row. `interval` is the relative half-width of its confidence interval; None omits it."""
    row = dict.fromkeys(COLUMNS) | Config("bert", engine).to_dict()
    row |= {name: "" for name, kind in COLUMNS.items() if kind is str and row[name] is None}
    row |= {"status": "ok", "batch_size": 1, "sequence_length": 8, "relative_error": 1e-6, "peak_memory_mb": 500.0}
    row |= {"median_latency_ms": ms, "average_latency_ms": ms, "QPS": 1000 / ms, "test_times": 21, "rounds": 3}
    row |= {f"latency_{percent}_percentile": ms * (1 + percent / 1000) for percent in (90, 95, 99)}
    row |= {"host": "box", "cpu": "Some CPU", "versions": "torch=2.13.0", "checkpoint": "abc", "run_id": "run1"}
    row |= {"datetime": "2027-01-01 10:00:00+00:00", "providers": "cpu", "modality": "text", "version": "1"}
    if interval is not None:
        row |= {"ci_low_ms": ms / (1 + interval), "ci_high_ms": ms * (1 + interval)}
    return Row.from_dict(row | overrides)


def make_row_grid(models, engines=3, precisions=3, threads=(1, 2), batches=(1, 4), lengths=(16, 128), runs=1):
    """Return one Row per combination of the axes. `engines`, `precisions` and `runs` are counts."""
    rng, rows = random.Random(0), []
    axes = (
        range(runs),
        models,
        list(ENGINE_LATENCY_FACTORS)[:engines],
        list(PRECISIONS)[:precisions],
        threads,
        batches,
        lengths,
    )
    for run, model, engine, precision, thread_count, batch, length in itertools.product(*axes):
        latency_factor, error = PRECISIONS[precision]
        ms = (
            (8 + 1.3 * batch * length / thread_count**0.85)
            * ENGINE_LATENCY_FACTORS[engine]
            * latency_factor
            * rng.uniform(0.97, 1.03)
        )
        row = {"model_name": model, "precision": precision, "threads": thread_count, "relative_error": error}
        row |= {"batch_size": batch, "sequence_length": length, "run_id": f"run{run}"}
        row["datetime"] = f"2027-01-{run + 1:02} 10:00:00+00:00"
        if engine == "onnxruntime":
            row |= {"fused_operators": 49, "attention_fused": 12, "attention_expected": 12, "size_mb": 431.0}
        if (engine, precision) == ("onnxruntime", "bf16"):
            row |= {"status": "unsupported", "reason": "ONNX Runtime has bf16 on CUDA only", "median_latency_ms": None}
        rows.append(make_row(engine, ms, 0.05, **row))
    return rows


def make_load_rows():
    """Return rows at 10, 50 and 100 requests per second for -b 1 and -b 8. The last rate is overloaded."""
    rows = []
    for batch_size, rate in itertools.product((1, 8), (10.0, 50.0, 100.0)):
        values = {"data": "d.csv", "batching": "arrival", "batch_size": batch_size, "sequence_length": 0}
        values |= {"request_rate": rate, "QPS": None}
        if rate < 100:
            values |= {"test_times": 1000, "latency_99_percentile": 3 * (rate + batch_size), "achieved_rate": rate}
            values |= {"queue_ms": 2.0, "preprocess_ms": 0.5, "model_ms": 8.0, "postprocess_ms": 0.1}
        else:
            values |= {"status": "overloaded", "reason": "it serves at most 75 requests per second"}
            values |= {"achieved_rate": 75.0, "median_latency_ms": None, "average_latency_ms": None}
        rows.append(make_row("onnxruntime", rate + batch_size, **values))
    return rows


def save_rows(rows, path):
    csvfile.write_csv(path, list(COLUMNS), [row.to_dict() for row in rows])
    return path
