"""The public function `benchmark.recommend`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from benchmark.analysis.limits import LATENCY, MIN_SCORE, Limits
from benchmark.analysis.recommend import make_decisions
from benchmark.analysis.rows import filter_by_models, load_rows
from benchmark.core.errors import UsageError
from benchmark.report.recommendation_tables import summarize_decision


def recommend(
    results: Any,
    max_error: float | None = None,
    max_memory_mb: float | None = None,
    plan: str | os.PathLike[str] | None = None,
    objective: str = LATENCY,
    *,
    max_latency_ms: float | None = None,
    max_p99_ms: float | None = None,
    min_score: float = MIN_SCORE,
    models: Sequence[str] | str | None = None,
    bundle: str | os.PathLike[str] | None = None,
    **build_options: Any,
) -> pd.DataFrame:
    """Return one row per model, host and shape. If nothing qualifies, `config` is empty and `reason` explains why.

    `results` is a frame from `benchmark.load`, or any source that it accepts. `objective` is `latency`, `throughput`,
    or any metric that has a direction. `plan` is a YAML file to write for `benchmark.load_plan`, and `bundle` is a
    directory to write for deployment; `onnx_dir`, `cache_dir` and `trust_remote_code` apply to both. With `max_p99_ms`,
    the choice is the Config with the highest `max_request_rate` among the rows measured with `request_rate`.
    """
    limits = Limits(max_error, max_memory_mb, objective, max_latency_ms, min_score, max_p99_ms)
    if build_options and plan is None and bundle is None:
        raise UsageError(f"{next(iter(build_options))} applies only with plan= or bundle=")
    rows = filter_by_models(load_rows(results), [models] if isinstance(models, str) else models)
    decisions = make_decisions(rows, limits)
    if plan is not None:
        from benchmark.deploy.plan.writer import write_plan  # Slow to import.

        write_plan(plan, decisions, limits, **build_options)
    if bundle is not None:
        from benchmark.deploy.bundle.writer import get_unsupported_reason, write_bundle

        decisions = make_decisions(rows, replace(limits, get_unsupported_reason=get_unsupported_reason))
        write_bundle(bundle, decisions, limits, **build_options)
    return pd.DataFrame(summarize_decision(decision, limits) for decision in decisions)
