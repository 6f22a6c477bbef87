"""Measure the time and peak memory of every command and API function: `python -m perf.scaling DIRECTORY [JOB...]`.

DIRECTORY must not exist. Each runs in a new process, so the results include interpreter startup and imports.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perf.common import BENCHMARK, time_process
from tests.support.tiny_models import save_model

TINY_OPTIONS = {"models": ["../tiny"], "engines": ["onnxruntime", "torch"], "test_times": 2}
JOBS: dict[str, dict[str, Any]] = {
    "1": TINY_OPTIONS | {"engines": ["onnxruntime"], "sequence_lengths": [8]},
    "100": TINY_OPTIONS | {"batch_sizes": [*range(1, 11)], "sequence_lengths": [*range(5, 51, 10)]},
    "1000": TINY_OPTIONS | {"batch_sizes": [*range(1, 11)], "sequence_lengths": [*range(1, 51)]},
    "bart": {
        "models": ["facebook/bart-large-mnli"],
        "engines": ["onnxruntime", "torch"],
        "sequence_lengths": [16, 128],
    },
}


def generate_commands(options: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """Yield the label and Python arguments of each command, in execution order."""
    flags = " ".join(
        f"--{key} {' '.join(map(str, value)) if isinstance(value, list) else value}" for key, value in options.items()
    )
    commands = {
        "--dry_run": f"{flags} --dry_run",
        "run, cold cache": f"{flags} --record csv/first.jsonl",
        "run, warm cache": flags,
        "sweep": "sweep sweep.toml",
        "--resume of a finished run": "--resume csv/first.jsonl",
        "compare": "compare csv csv",
        "recommend": "recommend csv",
        "recommend --plan": "recommend csv --plan plan.yaml",
        "report": "report csv --html report.html",
    }
    calls = {
        "run": f"run(**{options})",
        "load": "load('csv')",
        "load, with samples": "load('csv', samples=True)",
        "compare": "compare('csv', 'csv')",
        "recommend": "recommend('csv')",
        "load_plan": "load_plan('plan.yaml')",
    }
    yield from ((name, [*BENCHMARK, *command.split()]) for name, command in commands.items())
    yield from ((f"benchmark.{name}", ["-c", f"import benchmark; benchmark.{call}"]) for name, call in calls.items())
    yield "doctor -e onnxruntime", [*BENCHMARK, "doctor", "-e", "onnxruntime"]
    yield "doctor --prune 0", [*BENCHMARK, "doctor", "--prune", "0"]


def write_sweep(directory: Path, options: dict[str, Any]) -> None:
    (directory / "sweep.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in options.items()))


def main(output_directory: Path, jobs: list[str]) -> None:
    output_directory.mkdir()
    save_model("bert", output_directory / "tiny")
    for job in jobs:
        (directory := output_directory / job).mkdir()
        write_sweep(directory, JOBS[job])
        for name, arguments in generate_commands(JOBS[job]):
            seconds, megabytes, exit_code = time_process(arguments, directory, track_memory=True)
            print(
                f"{job:>5}  {name:<30}{seconds:7.1f} s{megabytes:7.0f} MB",
                f"exit {exit_code}" * bool(exit_code),
                flush=True,
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:] or list(JOBS))
