"""Compare this source tree with another release: `python -m perf.compare_release DIRECTORY CLONE`.

It runs the commands of `perf.compare_upstream` and `perf.scaling` from both trees, interleaved, in one environment.
DIRECTORY must not exist.
"""

import os
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import benchmark
from perf import scaling
from perf.common import BENCHMARK, ProcessResult, time_process
from perf.compare_upstream import BERT_FLAGS
from tests.support.tiny_models import save_model

BERT_CASES = {
    "cold cache": (BERT_FLAGS, 1),
    "warm cache": (BERT_FLAGS, 3),
    "one cell": (f"{BERT_FLAGS} -s 8 -t 5", 5),
    "--help": ("--help", 9),
}
"""Flags and repeat count, by label."""
REPEAT_COUNT_BY_JOB = {"1": 3, "1000": 1}


def compare_command(
    label: str, arguments: Sequence[str], repeat_count: int, working_directories: dict[Path, Path]
) -> None:
    """`working_directories` maps each source tree to its working directory. The first tree is the candidate."""
    results: dict[Path, list[ProcessResult]] = {tree: [] for tree in working_directories}
    for _ in range(repeat_count):
        for tree, directory in working_directories.items():
            os.environ["PYTHONPATH"] = str(tree)
            results[tree].append(time_process(arguments, directory, track_memory="--help" not in arguments))
    candidate, baseline = (ProcessResult._make(map(statistics.median, zip(*runs))) for runs in results.values())
    seconds = f"{candidate.seconds:7.2f} s against {baseline.seconds:7.2f} ({candidate.seconds / baseline.seconds:.2f})"
    memory = f"{candidate.peak_mb:7.0f} MB against {baseline.peak_mb:5.0f}"
    print(f"{label:<40}{seconds}{memory}  exit codes {candidate.exit_code} {baseline.exit_code}", flush=True)


def main(output_directory: Path, release_tree: Path) -> None:
    tree_directories = {Path(__file__).parents[1]: output_directory / "candidate"}
    tree_directories[release_tree] = output_directory / "release"
    output_directory.mkdir()
    for label, (flags, repeat_count) in BERT_CASES.items():
        compare_command(f"BERT: {label}", [*BENCHMARK, *flags.split()], repeat_count, tree_directories)
    for directory in tree_directories.values():
        frame = benchmark.load(directory / "csv")
        half_widths = (frame.ci_high_ms / frame.ci_low_ms) ** 0.5 - 1
        print(f"{directory.name}: the default grid's median interval is ±{half_widths.median():.1%}", flush=True)
        save_model("bert", directory / "tiny")
    for job, repeat_count in REPEAT_COUNT_BY_JOB.items():
        job_directories = {tree: directory / job for tree, directory in tree_directories.items()}
        for directory in job_directories.values():
            directory.mkdir()
            scaling.write_sweep(directory, scaling.JOBS[job])
        for label, arguments in scaling.generate_commands(scaling.JOBS[job]):
            changes_cache = "cold cache" in label or "--prune" in label
            compare_command(f"{job}: {label}", arguments, 1 if changes_cache else repeat_count, job_directories)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
