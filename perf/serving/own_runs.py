"""This project's own figures: packed against sorted batches, the duration of `tune`, and its result under LoadGen."""

import json
import statistics
import sys
import time
from contextlib import closing
from typing import Any

import pandas as pd

import benchmark
from perf.common import print_ratio, print_verdict
from perf.serving.datasets import P99_LIMIT_MS, ServingCase
from perf.serving.worker import ServiceClient

MIN_PACKED_RATIO, MAX_TUNE_SECONDS, MAX_P99_DIFFERENCE = 0.95, 300, 0.15
ACCURACY_LIMITS = {"max_error": 0.06, "min_score": 0.9}
"""They admit int8 on these models."""
QUICK_SEARCH = {"engines": "onnxruntime", "precision": "int8", "data_rows": 200, "budget": 170}
PACKING_ROW_COUNTS = {"sentences": 872, "passages": 320}
PASSING_FACTOR, FAILING_FACTOR, AGREEMENT_FACTOR = 0.9, 1.25, 0.6
AGREEMENT_ITERATIONS, MIN_QUERY_COUNT = 2, 300
AGREEMENT_ROW_COUNT = 100
SERVING_OPTIONS = {
    "engines": "engine",
    "precision": "precision",
    "target_error": "target_error",
    "num_threads": "threads",
    "instances": "instances",
    "batch_sizes": "batch_size",
    "batching": "batching",
    "max_batch_tokens": "max_batch_tokens",
}
"""The column that gives the value of each option."""


def compare_batchings(case: ServingCase) -> None:
    options = {"batching": ["sorted", "packed"], "precision": ["fp32", "int8"], "batch_sizes": 16}
    row_count = PACKING_ROW_COUNTS[case.dataset_name]
    rows = benchmark.run(**_get_common_options(case), **options, data_rows=row_count, rounds=2)
    for precision, group in rows.groupby("precision"):
        rates, errors = (group.set_index("batching")[name] for name in ("items_per_s", "relative_error"))
        ratio = rates["packed"] / rates["sorted"]
        summary = ", ".join(f"{name} {rate:.0f} rows/s (error {errors[name]:.2g})" for name, rate in rates.items())
        print_verdict(f"{case}, {precision} packed", f"{summary}: {ratio:.2f} of sorted", ratio >= MIN_PACKED_RATIO)


def tune_bundle(case: ServingCase) -> None:
    start = time.perf_counter()
    rows = _run_tune(case, max_p99_ms=P99_LIMIT_MS)
    print_ratio(f"{case}, tune", time.perf_counter() - start, MAX_TUNE_SECONDS, 1, "s")
    if not rows.chosen.any():
        print(f"      no rate passes; the lowest p99 is {rows.latency_99_percentile.min():.0f} ms", flush=True)
        return
    chosen = rows[rows.chosen].iloc[0][[*SERVING_OPTIONS.values(), "max_request_rate", "latency_99_percentile"]]
    (case.directory / "chosen.json").write_text(chosen.to_json())
    print(f"      {chosen.to_json()}", flush=True)


def tune_offline_bundle(case: ServingCase) -> None:
    """Write a bundle for the part `throughput` alone, which needs no p99 limit to be met."""
    _run_tune(case, objective="throughput")


def _run_tune(case: ServingCase, **objective: Any) -> pd.DataFrame:
    options = _get_common_options(case) | ACCURACY_LIMITS | (QUICK_SEARCH if case.is_quick else {})
    return benchmark.tune(**options, **objective, bundle=case.directory / "bundle")


def check_loadgen(case: ServingCase) -> None:
    """Check the capacity's bounds, then alternate `--request_rate` with LoadGen at one rate below the capacity."""
    chosen = read_chosen_row(case)
    options = _get_common_options(case) | {name: chosen[column] or None for name, column in SERVING_OPTIONS.items()}
    agreement_rows = case.rows[:AGREEMENT_ROW_COUNT]
    options["data"] = case.write_rows(AGREEMENT_ROW_COUNT)
    with closing(open_bundle(case)) as bundle:
        for factor in (PASSING_FACTOR, FAILING_FACTOR):
            rate = factor * chosen["max_request_rate"]
            result = bundle.call("run_load", case.rows, rate, count_queries(rate, 10), P99_LIMIT_MS, 1)
            print_verdict(
                f"{case}, LoadGen at {factor}", f"{rate:.1f}/s, {result}", result["meets_limit"] == (factor < 1)
            )

        rate, pairs = round(AGREEMENT_FACTOR * chosen["max_request_rate"], 1), []
        query_count = count_queries(rate, 20)
        for seed in range(AGREEMENT_ITERATIONS):
            [own] = benchmark.run(**options, request_rate=rate, test_times=query_count).itertuples()
            result = bundle.call("run_load", agreement_rows, rate, query_count, P99_LIMIT_MS, seed + 2)
            pairs.append((round(own.latency_99_percentile, 1), round(result["p99_ms"], 1)))
    own_p99, loadgen_p99 = map(statistics.median, zip(*pairs))
    summary = f"{own_p99} ms against LoadGen's {loadgen_p99} at {rate}/s, from {pairs}"
    print_verdict(f"{case}, p99", summary, abs(own_p99 / loadgen_p99 - 1) <= MAX_P99_DIFFERENCE)


def count_queries(rate: float, seconds: float) -> int:
    return max(MIN_QUERY_COUNT, round(rate * seconds))


def read_chosen_row(case: ServingCase) -> dict[str, Any]:
    return json.loads((case.directory / "chosen.json").read_bytes())


def open_bundle(case: ServingCase) -> ServiceClient:
    client = ServiceClient(sys.executable, case.directory / "bundle.log")
    client.call("open_bundle", case.directory / "bundle")
    return client


def _get_common_options(case: ServingCase) -> dict[str, Any]:
    return {
        "models": case.model.checkpoint,
        "data": case.write_rows(),
        "output_dir": case.directory / "csv",
        "onnx_dir": case.root / "onnx_models",
    }
