"""Count the CUDA operations in one fp16 BERT inference, here and upstream: `python -m perf.cuda_launches DIRECTORY`.

It needs no GPU: both tools run on tests.support.fake_cuda.
"""

import subprocess
import sys
from pathlib import Path

from perf.common import BENCHMARK, UPSTREAM
from tests.support import fake_cuda
from tests.support.fake_cuda import call_log

FLAGS = "-g -o by_script -p fp16 -m bert-base-cased -s 128"


def record_cuda_calls(tool: tuple[str, ...], flags: str, directory: Path) -> list[call_log.ProcessLog]:
    log_path = directory / "calls.log"
    command = [sys.executable, *tool, *f"{FLAGS} {flags}".split()]
    subprocess.run(command, cwd=directory, env=fake_cuda.get_environment(log_path), capture_output=True)
    return call_log.read_call_log(log_path)


def count_captured_operations(input_count: int, directory: Path) -> int:
    """Return the number of operations in the CUDA graph that this project captures."""
    processes = record_cuda_calls(BENCHMARK, f"-i {input_count} -t 1", directory)
    [graph] = [graph for process in processes for graph in process.captures]
    return len(graph)


def count_upstream_operations(input_count: int, directory: Path) -> int:
    """Return the difference between `-t 2` and `-t 1`, because upstream captures no CUDA graph.

    Its IO binding is disabled, because that needs torch on a GPU.
    """
    totals = []
    for test_times in (1, 1, 2):  # The first run may export the model.
        flags = f"-i {input_count} -t {test_times} --disable_ort_io_binding"
        processes = record_cuda_calls(UPSTREAM, flags, directory)
        calls = [call for process in processes for call in process.filter_calls(*call_log.STREAM_OPERATIONS)]
        totals.append(sum(call[0] != "memcpyasync" or call[1] == "dev->dev" for call in calls))
    return totals[2] - totals[1]


def main(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    print("| | This project | Upstream |\n|---|---|---|")
    for input_count in (1, 2, 3):
        captured_count = count_captured_operations(input_count, directory)
        upstream_count = count_upstream_operations(input_count, directory)
        print(f"| `-i {input_count}` | {captured_count} | {upstream_count} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
