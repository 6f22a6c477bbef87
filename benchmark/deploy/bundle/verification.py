"""Verification of a new bundle, which runs it as a user would, in a process that cannot import this project."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmark.execution.workers.failures import FailureType, WorkerError
from exporters.spec import Arrays

MAX_SAVED_VALUES = 100_000
"""Per output, in the bundle's example."""
VERIFICATION_SCRIPT = """
import json, sys

sys.modules.update(benchmark=None, exporters=None)
sys.path.insert(0, ".")
from predict import Predictor

predictor = Predictor()
max_new_tokens = 4 if predictor.task_name == "generation" else None
rows = json.load(sys.stdin)
json.dumps(predictor(rows, max_new_tokens))
with predictor:
    predictor.submit(rows[0], max_new_tokens).result()
"""


def save_example(bundle_directory: Path, inputs: Arrays, outputs: Arrays) -> None:
    """Write check.npz: the `inputs` of the sample rows, and a prefix of each output."""
    truncated_outputs = {
        f"output/{name}": value.ravel()[:MAX_SAVED_VALUES].astype(np.float32) for name, value in outputs.items()
    }
    np.savez_compressed(bundle_directory / "check.npz", **inputs, **truncated_outputs)


def verify_bundle(bundle_directory: Path, rows: Sequence[Any], timeout: float) -> None:
    """Run the bundle on `rows` in a subprocess. Raise WorkerError if it fails or exceeds `timeout` seconds."""
    command = [sys.executable, "-B", "-X", "utf8", "-c", VERIFICATION_SCRIPT]
    options: dict[str, Any] = {"capture_output": True, "encoding": "utf-8", "errors": "replace", "timeout": timeout}
    try:
        process = subprocess.run(command, cwd=bundle_directory, input=json.dumps(rows), **options)
    except subprocess.TimeoutExpired as error:
        raise WorkerError(FailureType.FAILED, f"the bundle timed out after {timeout:g} s") from error
    if process.returncode:
        cause = process.stderr.strip().rpartition("\n")[2] or f"exit code {process.returncode}"
        raise WorkerError(FailureType.FAILED, f"the bundle does not work: {cause}")
