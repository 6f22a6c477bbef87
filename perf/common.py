"""Helpers shared by the perf scripts. Run a script as `python -m perf.NAME`, on an idle host."""

import contextlib
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import psutil
from huggingface_hub.constants import HF_HUB_CACHE

from benchmark.measure import timing

BENCHMARK = ("-m", "benchmark")
UPSTREAM = ("-m", "onnxruntime.transformers.benchmark", "-c", HF_HUB_CACHE)


class ProcessResult(NamedTuple):
    seconds: float
    peak_mb: float
    exit_code: int


@dataclass(frozen=True)
class BenchmarkResult:
    seconds: float
    peak_mb: float
    rows: pd.DataFrame


def time_process(arguments: Sequence[str], working_directory: Path, track_memory: bool = False) -> ProcessResult:
    """Run Python with `arguments`. With `track_memory`, peak_mb is the maximum total PSS of its process tree."""
    working_directory.mkdir(parents=True, exist_ok=True)
    peak_bytes, start = 0, time.perf_counter()
    with (working_directory / "log.txt").open("w") as log:
        command = [sys.executable, *arguments]
        process = psutil.Popen(command, cwd=working_directory, stdout=log, stderr=subprocess.STDOUT)
        while track_memory and process.poll() is None:
            poll_start = time.process_time()
            with contextlib.suppress(psutil.Error):
                process_tree = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_full_info().pss for member in process_tree))
            with contextlib.suppress(psutil.TimeoutExpired):  # Back off: reading a large process's PSS slows it.
                process.wait(max(0.1, 30 * (time.process_time() - poll_start)))
        exit_code = process.wait()
    return ProcessResult(time.perf_counter() - start, peak_bytes / 1e6, exit_code)


def run_benchmark(
    tool: Sequence[str], flags: str, working_directory: Path, track_memory: bool = False
) -> BenchmarkResult:
    """Run `tool`, which is BENCHMARK or UPSTREAM, and read its detail CSV."""
    detail_path = working_directory / "detail.csv"
    detail_path.unlink(missing_ok=True)
    result = time_process([*tool, *flags.split(), "-d", detail_path.name], working_directory, track_memory)
    rows = pd.read_csv(detail_path) if detail_path.exists() else pd.DataFrame()
    return BenchmarkResult(result.seconds, result.peak_mb, rows)


def time_interleaved(functions: Sequence[Callable[[], Any]], iteration_count: int) -> list[float]:
    """Return each function's median latency in ms. Calls are interleaved, so that drift affects all equally."""
    samples_by_function: list[list[float]] = [[] for _ in functions]
    rng = random.Random(0)  # Latency depends on the preceding call, so the order is shuffled.
    for _ in range(iteration_count + 1):
        for function, samples in rng.sample(list(zip(functions, samples_by_function)), len(functions)):
            start = time.perf_counter()
            function()
            samples.append((time.perf_counter() - start) * 1000)
    return [statistics.median(samples[1:]) for samples in samples_by_function]


def time_burst(engine: Any, call_count: int) -> list[int]:
    """Return the latency of each call in ns, as BurstTimer measures it."""
    return timing.BurstTimer(engine.run, engine.synchronize, engine.config.device == "cpu").run_burst(call_count)


def load_graph_function(path: Path | str) -> Callable[[Any], Any]:
    """Return a function from token IDs to the graph's `last_hidden_state`. Its threads do not spin between calls."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = psutil.cpu_count(logical=False)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    [graph_input] = session.get_inputs()
    dtype = np.int64 if graph_input.type == "tensor(int64)" else np.int32
    return lambda token_ids: session.run(None, {graph_input.name: token_ids.astype(dtype)})[0]


def print_verdict(label: str, summary: str, is_met: bool) -> None:
    print(f"{'met ' if is_met else 'MISS'}  {label}: {summary}", flush=True)


def print_ratio(label: str, candidate: float, baseline: float, max_ratio: float, unit: str) -> None:
    """Print whether `candidate / baseline` is at most `max_ratio`."""
    values = f"{candidate:.4g} {unit} against {baseline:.4g} {unit}"
    ratios = f"ratio {candidate / baseline:.3f} (at most {max_ratio:.3f}), or {baseline / candidate:.2f}x"
    print_verdict(label, f"{values}: {ratios}", candidate <= max_ratio * baseline)


def format_table_row(label: str, candidate: str, baseline: str, result: str, target: str, is_met: bool) -> str:
    """Return a Markdown row for docs/performance.md. `result` is bold unless `is_met`."""
    return f"| {label} | {candidate} | {baseline} | {result if is_met else f'**{result}**'} | {target} |"
