"""Build, check and time a Llama of 1B parameters in int8 from an empty cache, and print the build's time and memory.

The checkpoint has seeded weights, and stays in DIRECTORY for the next run. The artifacts are deleted.
"""

import argparse
import contextlib
import multiprocessing
import shutil
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import psutil
from huggingface_hub import get_local_safetensors_metadata

from exporters.cache.store import MANIFEST_FILENAME
from perf import seeded_llama
from perf.common import BENCHMARK, print_verdict

MAX_BUILD_SECONDS = 300
MAX_MEMORY_RATIO = 2
"""The peak memory of all processes together, over the size of the weights in fp32."""
SAMPLING_SECONDS = 0.5
BUILD_MARKER = ": building "


@dataclass
class Phase:
    """The part of a run from the start of one build step to the start of the next."""

    name: str
    start_time: float = field(default_factory=time.time)
    end_time: float = 0
    cpu_seconds: float = 0
    peak_bytes: int = 0


def prepare_checkpoint(directory: Path, layer_count: int) -> Path:
    """Return the checkpoint's directory. Another process writes it, so that this one holds no memory afterwards."""
    model_directory = directory / f"llama_1b_{layer_count}_layers"
    if not model_directory.exists():
        staging_directory = model_directory.with_suffix(".partial")
        with multiprocessing.Pool(1) as pool:
            config = seeded_llama.LLAMA_1B | {"num_hidden_layers": layer_count}
            pool.apply(seeded_llama.save_checkpoint, (config, staging_directory))
        staging_directory.rename(model_directory)
    return model_directory


def monitor_run(arguments: list[str], log_path: Path, cache_directory: Path) -> list[Phase]:
    """Run the benchmark, and sample the CPU time and the total RSS of its process tree.

    A shared page counts once for each process. PSS would count it once, but reading that slows a large process.
    """
    phases, cpu_seconds_by_pid = [Phase("start")], dict[int, float]()
    with log_path.open("w") as log:
        process = psutil.Popen([sys.executable, *BENCHMARK, *arguments], stdout=log, stderr=log)
    while process.poll() is None:
        labels = [line.partition(BUILD_MARKER)[2] for line in log_path.read_text().splitlines() if BUILD_MARKER in line]
        if labels and phases[-1].name not in (labels[-1], "checking and timing"):
            phases.append(Phase(labels[-1]))
        elif "_int8" in phases[-1].name and any(cache_directory.glob(f"*/{phases[-1].name}_*/{MANIFEST_FILENAME}")):
            phases.append(Phase("checking and timing"))
        previous_cpu_seconds, total_bytes = sum(cpu_seconds_by_pid.values()), 0
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                cpu_seconds_by_pid[member.pid] = sum(member.cpu_times()[:2])
                total_bytes += member.memory_info().rss
        phases[-1].cpu_seconds += sum(cpu_seconds_by_pid.values()) - previous_cpu_seconds
        phases[-1].peak_bytes = max(phases[-1].peak_bytes, total_bytes)
        time.sleep(SAMPLING_SECONDS)
        phases[-1].end_time = time.time()
    return phases


def main() -> int:
    parser = argparse.ArgumentParser("python -m perf.large_decoder", description=__doc__)
    parser.add_argument("directory", type=lambda text: Path(text).resolve(), metavar="DIRECTORY")
    parser.add_argument("--layers", type=int, default=seeded_llama.LLAMA_1B["num_hidden_layers"])
    parser.add_argument("--threads", type=int, default=2, help="for timing; a build uses every core")
    options = parser.parse_args()

    model_directory = prepare_checkpoint(options.directory, options.layers)
    fp32_bytes = 4 * sum(get_local_safetensors_metadata(model_directory).parameter_count.values())
    run_directory = options.directory / "run"
    shutil.rmtree(run_directory, ignore_errors=True)
    run_directory.mkdir()
    cache_directory, detail_path, log_path = (run_directory / name for name in ("cache", "detail.csv", "log.txt"))
    arguments = f"-e onnxruntime -p int8 -s 128 --generate 64 -t 2 --rounds 1 -n {options.threads}".split()
    arguments += ["-m", str(model_directory), "--onnx_dir", str(cache_directory), "-d", str(detail_path)]
    with contextlib.chdir(run_directory):
        phases = monitor_run(arguments, log_path, cache_directory)
    shutil.rmtree(cache_directory, ignore_errors=True)

    for phase in phases:
        seconds, ratio = phase.end_time - phase.start_time, phase.peak_bytes / fp32_bytes
        times = f"{seconds:6.1f} s, {phase.cpu_seconds:6.1f} s of CPU time"
        print(f"{phase.name:45} {times}, {phase.peak_bytes / 1e9:5.2f} GB ({ratio:.2f}x)")
    row = pd.read_csv(detail_path).iloc[0] if detail_path.exists() else None
    if row is None or row.status != "ok":
        print_verdict("check", f"see {log_path}" if row is None else f"{row.status}: {row.reason}", False)
        return 1
    accuracy = f"KL divergence {row.kl_divergence:.2g}, relative error {row.relative_error:.2g}"
    print_verdict("check", f"{accuracy}, {row.tokens_per_s:.1f} tokens/s from {row.size_mb:,.0f} MB", True)
    build_seconds = phases[-1].start_time - phases[0].start_time
    cpu_seconds = sum(phase.cpu_seconds for phase in phases[:-1])
    summary = f"{build_seconds:.0f} s (at most {MAX_BUILD_SECONDS}), with {cpu_seconds:.0f} s of CPU time"
    print_verdict("build time", summary, is_fast := build_seconds <= MAX_BUILD_SECONDS)
    ratio = max(phase.peak_bytes for phase in phases) / fp32_bytes
    summary = f"{ratio:.2f}x the {fp32_bytes / 1e9:.2f} GB of fp32 weights (at most {MAX_MEMORY_RATIO})"
    print_verdict("peak memory", summary, is_small := ratio <= MAX_MEMORY_RATIO)
    return 0 if is_fast and is_small else 1


if __name__ == "__main__":
    sys.exit(main())
