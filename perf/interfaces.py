"""Time each feature as a command, a sweep file and a Python call: `python -m perf.interfaces DIRECTORY FILE`.

FILE is a table of several hundred texts. An untimed run builds the artifacts first.
"""

import sys
from pathlib import Path
from typing import Any

from perf.common import time_process
from perf.scaling import generate_commands, write_sweep

INTERFACES = ("run, warm cache", "sweep", "benchmark.run")


def build_jobs(data_path: str) -> dict[str, dict[str, Any]]:
    embedding_options = {"models": ["intfloat/e5-small-v2"]}
    data_options = embedding_options | {"data": data_path, "precision": ["int8"], "batch_sizes": [16], "rounds": 1}
    mixed_options = embedding_options | {"engines": ["openvino"], "precision": ["mixed"], "test_times": 2}
    generate_options = {"models": ["distilgpt2"], "precision": ["int8"], "sequence_lengths": [32], "test_times": 2}
    return {
        "--data, 32 rows": data_options | {"data_rows": 32},
        "--data, all rows": data_options,
        "-e openvino -p mixed, 1 shape": mixed_options | {"sequence_lengths": [16]},
        "-e openvino -p mixed, 10 shapes": mixed_options
        | {"batch_sizes": [1, 2], "sequence_lengths": [8, 16, 32, 64, 128]},
        "--generate 8": generate_options | {"generate": [8]},
        "--generate 256": generate_options | {"generate": [256]},
    }


def main(directory: Path, data_path: Path) -> None:
    directory.mkdir()
    for name, options in build_jobs(str(data_path)).items():
        write_sweep(directory, options)
        commands = dict(generate_commands(options))
        results = [time_process(commands[interface], directory) for interface in (INTERFACES[0], *INTERFACES)][1:]
        assert not any(exit_code for _, _, exit_code in results), (directory / "log.txt").read_text()
        print(f"| `{name}` |", *(f"{seconds:.1f} s |" for seconds, _, _ in results), flush=True)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
