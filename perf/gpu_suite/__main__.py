"""Run the checks and measurements that need an NVIDIA GPU. No network is used, and a failure stops only its step."""

import argparse
import os
import sys
import traceback
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # huggingface_hub reads this on import. Child processes inherit it.

from benchmark.measure import host
from perf.gpu_suite.parts import LONG_TIMEOUTS_SECONDS, PARTS
from perf.gpu_suite.runner import TIMEOUT_SECONDS, PartRunner


def main() -> int:
    parser = argparse.ArgumentParser("python -m perf.gpu_suite", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: all of {', '.join(PARTS)}")
    parser.add_argument("--output_dir", type=Path, default=Path("gpu_suite"), help="for logs, results and artifacts")
    parser.add_argument("--rehearse", action="store_true", help="run the same steps on the CPU, with small models")
    parser.add_argument("--timeout", type=float, help="seconds allowed for each part (default: its own)")
    options = parser.parse_args()
    if unknown_parts := [name for name in options.parts if name not in PARTS]:
        parser.error(f"unknown part {unknown_parts[0]!r}: expected one of {', '.join(PARTS)}")

    host_details, versions = host.describe_host(), host.get_versions()
    print(f"{', '.join(host_details['gpus']) or 'No GPU'}; {host_details['cores']} cores of {host_details['cpu']}")
    print(f"onnxruntime {versions['onnxruntime']}, torch {versions['torch']}, transformers {versions['transformers']}")
    failed_parts = []
    for name in options.parts or PARTS:
        timeout_seconds = options.timeout or LONG_TIMEOUTS_SECONDS.get(name, TIMEOUT_SECONDS)
        runner = PartRunner(name, options.output_dir.resolve(), options.rehearse, timeout_seconds)
        try:
            PARTS[name](runner)
        except Exception:
            runner.report_check(f"the part raised an exception\n{traceback.format_exc()}", False)
        runner.log(f"finished in {runner.elapsed_seconds:.0f} s with {runner.failure_count} failures")
        if runner.failure_count:
            failed_parts.append(name)
    print(f"Failed parts: {', '.join(failed_parts) or 'none'}. The logs are in {options.output_dir}.")
    return 1 if failed_parts else 0


if __name__ == "__main__":
    sys.exit(main())
