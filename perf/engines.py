"""Compare the PyTorch engines with upstream's on bert-base-cased: `python -m perf.engines DIRECTORY`."""

import sys
from pathlib import Path

from perf.common import BENCHMARK, UPSTREAM, print_ratio, run_benchmark

GRID_FLAGS = "-m bert-base-cased -e onnxruntime torch torch2 -n 1 2 -s 16 128"


def main(output_directory: Path) -> None:
    tools = {BENCHMARK: output_directory / "candidate", UPSTREAM: output_directory / "upstream"}
    for tool, directory in tools.items():  # Warm the caches.
        run_benchmark(tool, f"{GRID_FLAGS} -t 1", directory)
    candidate, upstream = (run_benchmark(tool, GRID_FLAGS, directory) for tool, directory in tools.items())
    print_ratio("the grid with a warm cache", candidate.seconds, upstream.seconds, 1 / 2, "s")
    candidate_ms, upstream_ms = (
        result.rows.set_index(["engine", "threads", "sequence_length"]).average_latency_ms["torch2"]
        for result in (candidate, upstream)
    )
    for cell, latency in candidate_ms.items():
        print_ratio(f"torch2 at (threads, length) {cell}", latency, upstream_ms[cell], 1, "ms")
    rows = run_benchmark(BENCHMARK, "-m bert-base-cased -e torch torchscript -s 16 128", tools[BENCHMARK]).rows
    medians = rows.set_index(["engine", "sequence_length"]).median_latency_ms
    for length, latency in medians["torchscript"].items():
        print_ratio(f"torchscript against eager at {length}", latency, medians["torch"][length], 1, "ms")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
