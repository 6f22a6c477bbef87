"""Measure the sensitivity and false positive rate of comparisons: `python -m perf.gates DIRECTORY [PART...]`.

The parts are `baseline`, `nights`, `histories`, `year`, `speedup` and `loop`. Each run is a separate process, and each
slowdown is a busy-wait inside the timed call. `nights` records 20 unchanged and 10 slowed runs in DIRECTORY/nights,
and `histories` draws its noise from the unchanged ones. With `--records`, both use existing runs of one grid instead.
"""

import argparse
import contextlib
import math
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pandas as pd

from benchmark.analysis.rows import load_rows
from benchmark.deploy.plan.setups import ModelSetup, prepare_setup
from benchmark.execution.build.artifacts import ArtifactResolver
from benchmark.execution.scheduling.interleaving import ActiveCell, ControlWorker
from benchmark.execution.workers.cell_runner import CellRunner
from benchmark.execution.workers.manager import WorkerManager
from benchmark.grid.expand import expand_tasks
from benchmark.grid.options import build_sweep
from benchmark.measure.control import ControlLoad
from benchmark.results.ratios import Ratio, compute_latency_ratio
from perf.common import print_verdict
from perf.environments import create_twin_environment
from perf.gate_histories import check_replayed_runs, check_synthetic_histories

DEEP_MODEL, SHALLOW_MODEL = "sentence-transformers/all-MiniLM-L12-v2", "sentence-transformers/paraphrase-MiniLM-L3-v2"
NIGHTLY_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
THREAD_COUNTS = (1, 2)


def run_benchmark(python: Path | str, flags: str, record_path: Path) -> tuple[int, float]:
    """Run the benchmark with interpreter `python`. Return its exit code and wall time in seconds."""
    record_path.unlink(missing_ok=True)
    start = time.perf_counter()
    command = [python, "-m", "benchmark", *flags.split(), "--record", record_path, "--output_dir", "tables"]
    process = subprocess.run(command, cwd=record_path.parent, capture_output=True, text=True)
    if process.returncode == 2 or "Traceback" in process.stderr:
        sys.exit(process.stderr)
    return process.returncode, time.perf_counter() - start


def check_baseline_comparison(output_directory: Path) -> None:
    unchanged_python = create_twin_environment(output_directory / "unchanged")
    slowed_python = create_twin_environment(output_directory / "slower_5", 0.05)
    baseline_python = create_twin_environment(output_directory / "baseline")
    flags = f"-m {DEEP_MODEL} -s 32 --baseline_python {baseline_python} --threshold 0.025"
    run_benchmark(unchanged_python, f"{flags} -t 1", output_directory / "build.jsonl")
    results: dict[tuple[Path, int], list[tuple[int, float]]] = {
        (python, threads): [] for python in (unchanged_python, slowed_python) for threads in THREAD_COUNTS
    }
    for index in range(25):
        python = slowed_python if index % 5 == 4 else unchanged_python
        for threads in THREAD_COUNTS:
            results[python, threads].append(
                run_benchmark(python, f"{flags} -n {threads}", output_directory / f"pair_{index}_{threads}.jsonl")
            )
    exit_code_counts: dict[Path, Counter[int]] = {unchanged_python: Counter(), slowed_python: Counter()}
    for (python, threads), runs in results.items():
        counts = Counter(exit_code for exit_code, _ in runs)
        exit_code_counts[python] += counts
        seconds = statistics.median(seconds for _, seconds in runs)
        print_verdict(
            f"{python.parts[-3]}, {threads} threads", f"exits {dict(counts)}, at {seconds:.1f} s a run", seconds <= 10
        )
    false_positive_count, run_count = exit_code_counts[unchanged_python][1], exit_code_counts[unchanged_python].total()
    summary = f"{false_positive_count} false positives in {run_count} runs"
    print_verdict("unchanged environment", summary, false_positive_count == 0)
    detection_count, run_count = exit_code_counts[slowed_python][1], exit_code_counts[slowed_python].total()
    print_verdict("5% slower", f"detected {detection_count} of {run_count}", detection_count >= 9)


def record_nights(output_directory: Path, steady_count: int) -> Path:
    """Record `steady_count` unchanged runs, then 10 that are 20% slower. Return their directory."""
    unchanged_python = create_twin_environment(output_directory / "unchanged")
    slowed_python = create_twin_environment(output_directory / "slower_20", 0.2)
    flags = f"-m {NIGHTLY_MODEL} -n 1 2 -s 16 128"
    run_benchmark(unchanged_python, f"{flags} -t 1", output_directory / "build.jsonl")
    (records_directory := output_directory / "nights").mkdir(exist_ok=True)
    for index in range(steady_count + 10):
        python = unchanged_python if index < steady_count else slowed_python
        run_benchmark(python, flags, record_path := output_directory / f"night_{index:02}.jsonl")
        record_path.replace(records_directory / record_path.name)
    return records_directory


def check_speedup_intervals(output_directory: Path) -> None:
    flags = f"-m {SHALLOW_MODEL} -e onnxruntime torch -o by_script no_opt -s 64 -n 1 2"
    run_benchmark(sys.executable, f"{flags} -t 1", output_directory / "build.jsonl")
    ratios_by_case: dict[tuple[str, int], list[Ratio]] = {}
    for index in range(20):
        run_benchmark(sys.executable, flags, record_path := output_directory / f"speedup_{index}.jsonl")
        rows = {(row.config.optimizer, row.config.threads): row for row in load_rows(record_path)}
        for threads in THREAD_COUNTS:
            fused = rows["by_script", threads]
            for name, optimizer in (("over eager", ""), ("fused over unfused", "no_opt")):
                ratios_by_case.setdefault((name, threads), []).append(
                    compute_latency_ratio(rows[optimizer, threads], fused)
                )
    for (name, threads), ratios in ratios_by_case.items():
        median_ratio = statistics.median(ratio.value for ratio in ratios)
        covering_count = sum(low <= median_ratio <= high for _, (low, high) in ratios)
        half_width = statistics.median(math.sqrt(high / low) - 1 for _, (low, high) in ratios)
        summary = f"{median_ratio:.2f}x, covered by {covering_count} of {len(ratios)} intervals of ±{half_width:.1%}"
        print_verdict(
            f"{name}, {threads} threads", summary, covering_count >= 18 and (name == "over eager" or half_width <= 0.03)
        )


class PlainLoopRunner(CellRunner):
    def get_last_burst_median(self) -> float:
        return statistics.median(self.burst_timer.samples[-1])

    def time_plain_loop(self) -> float:
        """Return the median latency in ns of the last 3 of 8 consecutive session.run calls."""
        samples = []
        for _ in range(8):
            start = time.perf_counter_ns()
            self.engine.session.run(None, self.engine.feed)
            samples.append(time.perf_counter_ns() - start)
        return statistics.median(samples[5:])


def check_timer_bias(output_directory: Path) -> None:
    """Compare a burst that follows another worker's and the control's with a plain loop in the same process."""
    options = {
        "models": DEEP_MODEL,
        "model_class": "AutoModel",
        "sequence_lengths": [8, 128],
        "num_threads": THREAD_COUNTS,
    }
    sweep = build_sweep(options | {"onnx_dir": output_directory / "onnx_models"})
    with WorkerManager() as workers, contextlib.closing(ArtifactResolver(workers, lambda _: None)) as artifacts:
        tasks = [
            prepare_setup(ModelSetup(task.config), task.shapes, artifacts, sweep) for task in expand_tasks([sweep])
        ]
        artifacts.close()
        control = ControlWorker(workers, sweep.timing.timeout, print)
        for task in tasks:
            measured_cell, other_cell = (
                ActiveCell(task, workers.start_worker(task.entry.preload, sweep.timing.timeout), task.job.shapes[0], 0)
                for _ in range(2)
            )
            for cell in (measured_cell, other_cell):
                cell.worker.create_object(PlainLoopRunner, task.job)
            for shape, reference in task.references.items():
                ratios = []
                for cell in (measured_cell, other_cell):
                    cell.call_worker(CellRunner.begin_cell, reference)
                for _ in range(40):
                    other_cell.call_worker(CellRunner.run_burst, None)
                    control.run_burst(ControlLoad.from_config(task.job.config, shape))
                    measured_cell.call_worker(CellRunner.run_burst, None)
                    ratios.append(
                        measured_cell.call_worker(PlainLoopRunner.get_last_burst_median)
                        / measured_cell.call_worker(PlainLoopRunner.time_plain_loop)
                    )
                ratio = pd.Series(ratios).median()
                print_verdict(
                    f"over a plain loop at {shape}, {task.job.config.threads} threads",
                    f"{ratio:.3f}",
                    abs(ratio - 1) <= 0.03,
                )


PARTS = ("baseline", "nights", "histories", "year", "speedup", "loop")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--records", type=Path, help="a directory of real runs of one grid")
    parser.add_argument("--steady", type=int, default=20, help="how many of the first runs are unchanged")
    parser.add_argument("--slowed", action="store_true", help="the later --records are slower already: plant nothing")
    parser.add_argument("--seeds", type=int, default=20, help="the number of synthetic histories")
    options = parser.parse_intermixed_args()
    parts, directory = options.parts or PARTS, options.directory.resolve()
    if unknown_parts := set(parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(unknown_parts)}")
    directory.mkdir(parents=True, exist_ok=True)
    if "baseline" in parts:
        check_baseline_comparison(directory)
    if "nights" in parts:
        records_directory = options.records or record_nights(directory, options.steady)
        check_replayed_runs(records_directory, options.steady, options.slowed or not options.records)
    if "histories" in parts:
        steady_records = sorted((options.records or directory / "nights").glob("*.jsonl"))[: options.steady]
        check_synthetic_histories(steady_records, range(options.seeds))
    if "year" in parts:
        subprocess.run([sys.executable, "-m", "perf.record_loading"])
    if "speedup" in parts:
        check_speedup_intervals(directory)
    if "loop" in parts:
        check_timer_bias(directory)


if __name__ == "__main__":
    from perf import gates  # Workers unpickle classes by module name, which must not be __main__.

    gates.main()
