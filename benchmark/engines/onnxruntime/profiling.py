"""Per-operator times from ONNX Runtime's profiler.

On CUDA, that profiler measures only the host's time to launch an operator. GPU times come from CUPTI, through torch's
profiler, and each kernel is attributed to the operator that was running on the host when it was launched.
"""

import bisect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmark.engines.base import OperatorTimes
from benchmark.engines.onnxruntime.providers import CPU
from exporters.spec import Unsupported

TraceEvent = dict[str, Any]
"""One entry of a Chrome trace. `ts` and `dur` are in microseconds."""

LAUNCH_CATEGORIES = ("cuda_runtime", "cuda_driver")
GPU_EVENT_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
SUBGRAPH_OPERATORS = ("If", "Loop", "Scan")


def profile_on_host(session: Any, run_model: Callable[[], None], call_count: int, trace_path: Path) -> OperatorTimes:
    """Profile `call_count` calls of `run_model` after one warm-up call, and write the trace to `trace_path`.

    `session` must have profiling enabled and must not have run yet.
    """
    for _ in range(1 + call_count):
        run_model()
    events = json.loads(Path(session.end_profiling()).replace(trace_path).read_bytes())
    return [_to_operator_time(operator, operator["dur"]) for operator in _get_warm_operator_events(events)]


def profile_on_cuda(session: Any, run_model: Callable[[], None], call_count: int, trace_path: Path) -> OperatorTimes:
    """Profile as `profile_on_host` does, with GPU times. The trace has operators and GPU kernels on one clock."""
    import torch

    run_model()
    with torch.profiler.profile() as profiler:
        for _ in range(call_count):
            run_model()
    session_trace_path = Path(session.end_profiling())
    operator_events = _get_warm_operator_events(json.loads(session_trace_path.read_bytes()))
    profiler.export_chrome_trace(str(session_trace_path))
    merged_trace = json.loads(session_trace_path.read_bytes())
    session_trace_path.unlink()

    offset_us = (session.get_profiling_start_time_ns() - merged_trace["baseTimeNanoseconds"]) / 1000
    for operator in operator_events:
        operator["ts"] += offset_us
    operator_times = compute_gpu_operator_times(operator_events, merged_trace["traceEvents"])
    merged_trace["traceEvents"] += operator_events
    trace_path.write_text(json.dumps(merged_trace), encoding="utf-8")
    return operator_times


def compute_gpu_operator_times(operator_events: list[TraceEvent], cuda_events: list[TraceEvent]) -> OperatorTimes:
    """Attribute each GPU event in `cuda_events` to the operator that launched it.

    `operator_events` must be in execution order. Operators that ran on the CPU keep their host time.
    """
    if not (gpu_events := [event for event in cuda_events if event.get("cat") in GPU_EVENT_CATEGORIES]):
        raise Unsupported("no GPU times were recorded: they need a CUDA build of torch, which brings CUPTI")
    launches = {event["args"]["correlation"]: event for event in cuda_events if event.get("cat") in LAUNCH_CATEGORIES}
    gpu_operator_events = [operator for operator in operator_events if operator["args"]["provider"] != CPU]
    start_times = [operator["ts"] for operator in gpu_operator_events]

    operator_times = [
        _to_operator_time(operator, operator["dur"])
        for operator in operator_events
        if operator["args"]["provider"] == CPU
    ]
    for event in gpu_events:
        launch = launches[event["args"]["correlation"]]
        index = bisect.bisect(start_times, launch["ts"] + launch["dur"] / 2) - 1
        if index >= 0:  # An event before the first operator is the first call's input copy.
            operator_times.append(_to_operator_time(gpu_operator_events[index], event["dur"]))
    return operator_times


def _get_warm_operator_events(events: list[TraceEvent]) -> list[TraceEvent]:
    """Return the operator events of every call except the first, but not of operators that only run a subgraph."""
    first_run = next(event for event in events if event["name"] == "model_run")
    first_run_end = first_run["ts"] + first_run["dur"]
    warm_events = (event for event in events if event["name"].endswith("_kernel_time") and event["ts"] > first_run_end)
    return [event for event in warm_events if event["args"]["op_name"] not in SUBGRAPH_OPERATORS]


def _to_operator_time(operator: TraceEvent, microseconds: float) -> tuple[str, str, float]:
    return operator["args"]["op_name"], operator["args"]["provider"], microseconds / 1000
