"""A tuned bundle against the fastest back end of sentence-transformers that is at least as accurate."""

import itertools
import json
import math
import statistics
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from perf.common import print_verdict
from perf.serving.datasets import P99_LIMIT_MS, ServingCase
from perf.serving.own_runs import count_queries, open_bundle, read_chosen_row
from perf.serving.worker import ServiceClient

BACKENDS = ("torch", "onnx", "onnx_optimized", "onnx_int8", "openvino", "openvino_int8")
BATCH_SIZES = (1, 8, 32)
CALIBRATION_ROW_COUNT, ACCURACY_ROW_COUNT = 64, 96
SCREENING_ROW_COUNTS = {"sentences": 64, "passages": 16}
FP32_ERROR = 1e-4
"""Errors below this count as equal."""
THROUGHPUT_ITERATIONS, TIMED_ROW_FACTOR = 5, 4
MAX_FINALISTS, BISECTION_STEPS = 3, 4
MIN_SPEEDUP = 2.0 if "vnni" in Path("/proc/cpuinfo").read_text() else 1.4


class PeerSettings(NamedTuple):
    backend: str
    threads: int
    instances: int
    batch_size: int


def compare_throughput(case: ServingCase, peer: ServiceClient) -> None:
    """Alternate the bundle with the peer's fastest settings on the same rows, and report the smallest speedup."""
    finalists = list(screen_peer_settings(case, peer))[:MAX_FINALISTS]
    row_count = SCREENING_ROW_COUNTS[case.dataset_name] * TIMED_ROW_FACTOR
    rates: dict[PeerSettings | None, list[float]] = {settings: [] for settings in (None, *finalists)}
    with closing(open_bundle(case)) as bundle:
        for iteration in range(THROUGHPUT_ITERATIONS):
            rows = case.rows[iteration * row_count // 2 :][:row_count]
            for settings in finalists:
                _open_peer(case, peer, settings)
                rates[settings].append(peer.call("measure_throughput", rows))
                rates[None].append(bundle.call("measure_throughput", rows))
    own_rates = np.reshape(rates[None], (-1, len(finalists))).T
    speedups = {settings: np.median(own / rates[settings]) for settings, own in zip(finalists, own_rates)}
    best = min(speedups, key=speedups.__getitem__)
    summary = f"{np.median(own_rates):.0f} rows/s against {statistics.median(rates[best]):.0f} of {best}"
    print_verdict(f"{case}, throughput", f"{summary}: {speedups[best]:.2f}x", speedups[best] >= MIN_SPEEDUP)


def compare_capacity(case: ServingCase, peer: ServiceClient) -> None:
    """Bisect both sides' capacity under LoadGen, alternately. The peer gets its best settings for each layout."""
    screened = screen_peer_settings(case, peer)
    best_by_layout = {}
    for settings in screened:  # A padded batch in arrival order is slower than its rows one at a time.
        if settings.batch_size == 1:
            best_by_layout.setdefault(settings.instances, settings)
    own_rate = read_chosen_row(case)["max_request_rate"]
    bounds = {None: [own_rate / 1.6, own_rate * 1.6]} | {
        settings: [screened[settings] / 4, screened[settings] * 1.1] for settings in best_by_layout.values()
    }
    passed_rates = dict.fromkeys(bounds, 0.0)
    with closing(open_bundle(case)) as bundle:
        for seed, settings in itertools.product(range(BISECTION_STEPS), bounds):
            if settings:
                _open_peer(case, peer, settings)
            rate = math.sqrt(math.prod(bounds[settings]))
            client = peer if settings else bundle
            result = client.call("run_load", case.rows, rate, count_queries(rate, 4), P99_LIMIT_MS, seed)
            print(f"      {settings or 'bundle'} at {rate:.1f}/s: p99 {result['p99_ms']:.1f} ms", flush=True)
            bounds[settings][not result["meets_limit"]] = rate
            passed_rates[settings] = rate if result["meets_limit"] else passed_rates[settings]
    best = max(best_by_layout.values(), key=passed_rates.__getitem__)
    speedup = passed_rates[None] / passed_rates[best] if passed_rates[best] else math.nan
    summary = f"{passed_rates[None]:.1f} requests/s against {passed_rates[best]:.1f} of {best}: {speedup:.2f}x"
    print_verdict(f"{case}, capacity", summary, speedup >= MIN_SPEEDUP)


@cache
def screen_peer_settings(case: ServingCase, peer: ServiceClient) -> dict[PeerSettings, float]:
    """Return the rows per second of each setting that is at least as accurate as the bundle, fastest first."""
    if not (_get_peer_directory(case) / "openvino/openvino_model_qint8_quantized.xml").exists():
        peer.call("export_peer", case.model, _get_peer_directory(case), case.sentences[-CALIBRATION_ROW_COUNT:])
    core_count, results = psutil.cpu_count(logical=False), {}
    for backend in BACKENDS:
        _open_peer(case, peer, PeerSettings(backend, core_count, 1, 1))
        results[backend] = np.array(peer.call("predict_rows", case.rows[:ACCURACY_ROW_COUNT]))
    with closing(open_bundle(case)) as bundle:
        results["bundle"] = np.array(bundle.call("predict_rows", case.rows[:ACCURACY_ROW_COUNT]))
    expected = results["torch"]
    errors = {name: np.linalg.norm(values - expected) / np.linalg.norm(expected) for name, values in results.items()}
    print(f"      {case}, errors: {json.dumps({name: float(f'{error:.2g}') for name, error in errors.items()})}")

    rates = {}
    backends = [backend for backend in BACKENDS if errors[backend] <= max(errors["bundle"], FP32_ERROR)]
    for batch_size, instances, backend in itertools.product(BATCH_SIZES, {1, core_count}, backends):
        settings = PeerSettings(backend, core_count // instances, instances, batch_size)
        _open_peer(case, peer, settings)
        rates[settings] = peer.call("measure_throughput", case.rows[: SCREENING_ROW_COUNTS[case.dataset_name]])
    return dict(sorted(rates.items(), key=lambda item: -item[1]))


def _get_peer_directory(case: ServingCase) -> Path:
    return case.root / f"peer_{case.model_name}"


def _open_peer(case: ServingCase, peer: ServiceClient, settings: PeerSettings) -> None:
    """Load the peer with `settings`, and warm it up."""
    peer.call("open_peer", case.model, _get_peer_directory(case), *settings)
    peer.call("predict_rows", case.rows[: 2 * settings.instances])
