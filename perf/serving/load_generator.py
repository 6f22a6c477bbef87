"""MLPerf LoadGen's Server scenario on a function that submits one row."""

import json
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypedDict

import mlperf_loadgen as loadgen

MAX_PENDING_QUERIES = 200
"""LoadGen stops at this backlog, so that an overloaded test ends quickly."""
LOG_PREFIX = ":::MLLOG "


class LoadResult(TypedDict):
    p99_ms: float
    median_ms: float
    query_count: int
    meets_limit: bool
    """LoadGen's p99 is within the limit, and every query was issued and answered."""
    is_valid: bool
    """LoadGen's own verdict, which also requires 99% confidence that the true p99 is within the limit."""


def run_server_scenario(
    submit: Callable[[Any], Future], rows: Sequence[Any], rate: float, query_count: int, limit_ms: float, seed: int
) -> LoadResult:
    errors: list[BaseException] = []

    def complete_query(query_id: int, error: BaseException | None) -> None:
        if error:
            errors.append(error)
        loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(query_id, 0, 0)])

    def issue_queries(samples: Sequence[Any]) -> None:
        for sample in samples:
            try:
                future = submit(rows[sample.index])
            except RuntimeError as error:  # The queue is full.
                complete_query(sample.id, error)
            else:
                future.add_done_callback(lambda done, query_id=sample.id: complete_query(query_id, done.exception()))

    settings = loadgen.TestSettings()
    settings.scenario, settings.mode = loadgen.TestScenario.Server, loadgen.TestMode.PerformanceOnly
    settings.server_target_qps, settings.server_target_latency_ns = rate, int(limit_ms * 1e6)
    settings.min_query_count, settings.min_duration_ms = query_count, 0
    settings.server_max_async_queries = MAX_PENDING_QUERIES
    settings.schedule_rng_seed = settings.sample_index_rng_seed = settings.qsl_rng_seed = seed
    system = loadgen.ConstructSUT(issue_queries, lambda: None)
    library = loadgen.ConstructQSL(len(rows), len(rows), lambda _: None, lambda _: None)
    with tempfile.TemporaryDirectory() as directory:
        log_settings = loadgen.LogSettings()
        log_settings.enable_trace, log_settings.log_output.outdir = False, directory
        loadgen.StartTestWithLogSettings(system, library, settings, log_settings)
        lines = Path(directory, "mlperf_log_detail.txt").read_text().splitlines()
    loadgen.DestroyQSL(library)
    loadgen.DestroySUT(system)
    entries = (json.loads(line.removeprefix(LOG_PREFIX)) for line in lines if '"key": "result_' in line)
    log = {entry["key"].removeprefix("result_"): entry["value"] for entry in entries}
    return LoadResult(
        p99_ms=log["99.00_percentile_latency_ns"] / 1e6,
        median_ms=log["50.00_percentile_latency_ns"] / 1e6,
        query_count=log["query_count"],
        meets_limit=log["perf_constraints_met"] and log["min_queries_met"] and not errors,
        is_valid=log["validity"] == "VALID" and not errors,
    )
