"""The public function `benchmark.run`."""

import json
from typing import Any

import pandas as pd

from benchmark.execution.run_start import expand_dry_run, record_early_refusal
from benchmark.execution.runner import execute_run
from benchmark.grid.options import build_sweep
from benchmark.report.progress import ProgressDisplay
from benchmark.results.frame import load


def run(**options: Any) -> pd.DataFrame:
    """Measure a grid, write the record and the CSVs, and return one row per cell.

    `options` are the long flag names. With `dry_run=True`, return the planned cells without measuring.
    """
    with record_early_refusal(lambda: options):
        sweep = build_sweep(options)
    if sweep.run.dry_run:
        cells = [task.config.to_dict() | shape._asdict() for task in expand_dry_run([sweep]) for shape in task.shapes]
        # The JSON round trip converts each RedactedString to a str without its secret.
        return pd.DataFrame(json.loads(json.dumps(cells)))
    with ProgressDisplay() as progress:
        outcome = execute_run([sweep], progress)
    if outcome.stop_error:
        raise outcome.stop_error
    return load(outcome.files.record)
