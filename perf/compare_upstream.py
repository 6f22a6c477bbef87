"""Compare the default benchmark of bert-base-cased with upstream's: `python -m perf.compare_upstream DIRECTORY [RUNS]`.

DIRECTORY must not exist. RUNS is the number of warm-cache runs.
"""

import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pandas as pd

from benchmark.core.config import Config
from benchmark.engines.base import Job
from benchmark.engines.onnxruntime.providers import CPU
from benchmark.engines.onnxruntime.runtime import OnnxRuntime
from benchmark.measure.host import count_usable_cores
from perf.common import (
    BENCHMARK,
    UPSTREAM,
    BenchmarkResult,
    load_graph_function,
    print_ratio,
    print_verdict,
    run_benchmark,
    time_burst,
    time_interleaved,
)

BERT_FLAGS = "-m bert-base-cased"
SHAPES = ((1, 16), (1, 128), (4, 128))


def run_both_tools(directory: Path, flags: str, track_memory: bool = False) -> tuple[BenchmarkResult, BenchmarkResult]:
    """Return this project's result, then upstream's."""
    return (
        run_benchmark(BENCHMARK, flags, directory / "candidate", track_memory),
        run_benchmark(UPSTREAM, flags, directory / "upstream", track_memory),
    )


def compute_variation_percent(runs: list[BenchmarkResult], column: str) -> float:
    """Return the coefficient of variation of `column` between runs, averaged over the cells."""
    cells = pd.concat(run.rows for run in runs).groupby("sequence_length")[column]
    return float((cells.std() / cells.mean()).mean() * 100)


def compare_commands(directory: Path, run_count: int) -> str:
    """Compare wall time, peak memory and run-to-run variation. Return the path of this project's graph."""
    candidate, upstream = run_both_tools(directory, BERT_FLAGS, track_memory=True)
    artifact = candidate.rows.artifact[0]
    print_ratio("cold", candidate.seconds, upstream.seconds, 1 / 2, "s")
    print_ratio("peak memory, cold", candidate.peak_mb, upstream.peak_mb, 1, "MB")

    candidate_runs, upstream_runs = map(list, zip(*(run_both_tools(directory, BERT_FLAGS) for _ in range(run_count))))
    candidate_seconds = statistics.median(run.seconds for run in candidate_runs)
    upstream_seconds = statistics.median(run.seconds for run in upstream_runs)
    print_ratio(f"warm, median of {run_count}", candidate_seconds, upstream_seconds, 1 / 4, "s")
    candidate_variation = compute_variation_percent(candidate_runs, "median_latency_ms")
    upstream_variation = compute_variation_percent(upstream_runs, "average_latency_ms")
    print_ratio("variation", candidate_variation, upstream_variation, 1, "%")

    candidate = run_benchmark(BENCHMARK, f"{BERT_FLAGS} -t 100", directory / "candidate")
    print_ratio("-t 100", candidate.seconds, upstream_seconds, 1, "s")
    candidate, upstream = run_both_tools(directory, f"{BERT_FLAGS} -s 8 -t 5")
    print_ratio("one cell", candidate.seconds, upstream.seconds, 1 / 3, "s")
    for flags in ("--help", "-b -1"):
        seconds = statistics.median(run_benchmark(BENCHMARK, flags, directory / "candidate").seconds for _ in range(5))
        print_verdict(flags, f"{seconds:.2f} s (under 0.5)", seconds < 0.5)
    return artifact


def compare_graphs(artifact: str, directory: Path) -> None:
    upstream_path = directory / "upstream/onnx_models/bert_base_cased_1_fp32_cpu.onnx"
    functions = [load_graph_function(artifact), load_graph_function(upstream_path)]
    for shape in SHAPES:
        token_ids = np.random.default_rng(0).integers(1000, 20_000, shape)
        candidate_ms, upstream_ms = time_interleaved([partial(function, token_ids) for function in functions], 30)
        print_ratio(f"fp32 graph at {shape}", candidate_ms, upstream_ms, 1.03, "ms")


def measure_timer_overhead(artifact: str, directory: Path) -> None:
    """Interleave BurstTimer on the engine with a plain loop over the same session."""
    config = Config("bert", "onnxruntime", provider=CPU, io_binding=True, threads=count_usable_cores())
    engine = OnnxRuntime(Job(config, None, Path(artifact), ("last_hidden_state", "pooler_output"), (), directory))
    session: ort.InferenceSession = engine.session
    for shape in SHAPES[:2]:
        inputs = {"input_ids": np.full(shape, 2000)}
        engine.bind(inputs)
        timer_samples, loop_samples = [], []
        for _ in range(10):
            timer_samples += time_burst(engine, 5)
            for _ in range(5):
                start = time.perf_counter_ns()
                session.run(None, inputs)
                loop_samples.append(time.perf_counter_ns() - start)
        timer_ms, loop_ms = (statistics.median(samples) / 1e6 for samples in (timer_samples, loop_samples))
        summary = f"{timer_ms:.2f} ms against {loop_ms:.2f} ms (within 3%)"
        print_verdict(f"against a plain loop at {shape}", summary, abs(timer_ms / loop_ms - 1) <= 0.03)
    engine.session = type("NoOpSession", (), {"run_with_iobinding": staticmethod(lambda binding: None)})
    overhead_us = statistics.median(time_burst(engine, 10_000)) / 1000
    print_verdict("overhead per call", f"{overhead_us:.2f} µs (under 20)", overhead_us < 20)


def main(output_directory: Path, run_count: int) -> None:
    output_directory.mkdir()
    artifact = compare_commands(output_directory, run_count)
    compare_graphs(artifact, output_directory)
    measure_timer_overhead(artifact, output_directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), int(sys.argv[2]) if sys.argv[2:] else 10)
