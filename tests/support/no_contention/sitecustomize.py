"""Imported at interpreter startup by every subprocess of the test suite.

Workers report zero CPU and GPU contention, and under `--coverage` they save their coverage data after each call.
"""

import os
import sys


def save_coverage_before_responses():
    """Patch Connection.send in this worker. It can get SIGKILL as soon as it responds, so atexit handlers never run."""
    from multiprocessing.connection import Connection

    import coverage

    def save_and_send(connection, response):
        if measurement := coverage.Coverage.current():
            measurement.save()
        original_send(connection, response)

    original_send = Connection.send
    Connection.send = save_and_send


if "benchmark.execution.workers.fork_server" in sys.orig_argv:
    from benchmark.measure import contention, gpu

    contention.unpatched_since = contention.measure_contention_since
    contention.measure_contention_since = lambda start: None if start is None else 0.0
    gpu.GpuUsageTracker.measure_external_utilization = lambda self, seconds: 0.0

    # Parallel tests share two cores, where spin-waiting OpenMP threads would starve each other.
    os.environ.setdefault("GOMP_SPINCOUNT", "0")

    if "tensorflow" in sys.orig_argv:  # LLVM's optimization passes dominate the time of a tiny model under XLA.
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

    if "COVERAGE_PROCESS_CONFIG" in os.environ and hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=save_coverage_before_responses)
