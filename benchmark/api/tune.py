"""The public function `benchmark.tune`."""

import math
import os
from typing import Any

import pandas as pd

from benchmark.analysis.capacity import MAX_REQUEST_RATE
from benchmark.report.progress import ProgressDisplay
from benchmark.report.tuning import format_verdict
from benchmark.results.frame import load
from benchmark.tuning import search
from benchmark.tuning.request import open_request


def tune(
    *,
    bundle: str | os.PathLike[str] = "",
    budget: float | None = None,
    resume: str | os.PathLike[str] = "",
    **options: Any,
) -> pd.DataFrame:
    """Search, confirm and bundle, like the `tune` command. Keywords are its long flag names.

    Return the finalists' rows. `chosen` marks the selected row, and `verdict` names the limit that another row exceeds.
    With `max_p99_ms` there is a row for each confirmed rate, and the chosen one has `max_request_rate`.
    """
    request, run_directory = open_request(options | {"bundle": bundle or None, "budget": budget, "resume": resume})
    with ProgressDisplay() as progress:
        result = search.run_search(request, run_directory, progress)
        if request.bundle and result.decision.choice:
            search.write_tuned_bundle(request, result, progress)
    decision, limits = result.decision, request.effective_limits
    columns: dict[str, Any] = {
        "chosen": [row is decision.choice for row in decision.rows],
        "verdict": [format_verdict(row, decision, limits, result.provisional) for row in decision.rows],
    }
    if limits.max_p99_ms:
        columns[MAX_REQUEST_RATE] = [row[MAX_REQUEST_RATE] or math.nan for row in decision.rows]
    return load(result.record_paths).assign(**columns)
