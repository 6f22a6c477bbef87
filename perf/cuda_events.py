"""Compare BurstTimer with CUDA events: `python -m perf.cuda_events ARTIFACT_DIRECTORY [FLAGS]`."""

import contextlib
import statistics
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmark.cli.flags import add_flags
from benchmark.cli.parser import CommandParser
from benchmark.deploy.plan.setups import ModelSetup, prepare_setup
from benchmark.engines.base import Engine, Job
from benchmark.engines.registry import load_engine_class
from benchmark.execution.build.artifacts import ArtifactResolver
from benchmark.execution.workers.manager import WorkerManager
from benchmark.grid.expand import expand_tasks_by_model
from benchmark.grid.options import build_sweep
from exporters.data import examples
from perf.common import format_table_row, time_burst

GRID_FLAGS = "-m bert-base-cased -g -p fp16 -e onnxruntime torch -b 1 32 -s 128"
ITERATION_COUNT, CALLS_PER_BURST = 10, 20
MAX_RELATIVE_DIFFERENCE = 0.05


def open_engine_on_stream(stream: torch.cuda.Stream, job: Job) -> Engine:
    """Open the engine on `stream`. By default ONNX Runtime uses a private stream, where torch cannot record events."""
    if job.config.provider:
        job = replace(job, config=replace(job.config, provider_options=f"user_compute_stream={stream.cuda_stream}"))
    return load_engine_class(job.config.engine)(job)


def time_with_events(engine: Engine) -> float:
    """Return the GPU time in ms until all operations that `engine.run` enqueues have completed."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    engine.run()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end)


def measure_median_latencies(engine: Engine) -> tuple[float, float]:
    """Return the median latency in ms from BurstTimer and from CUDA events, measured interleaved."""
    timer_samples, event_samples = [], []
    for _ in range(ITERATION_COUNT):
        timer_samples += time_burst(engine, CALLS_PER_BURST)
        event_samples += [time_with_events(engine) for _ in range(CALLS_PER_BURST)]
    return statistics.median(timer_samples) / 1e6, statistics.median(event_samples)


def main(artifact_directory: Path, flags: list[str]) -> None:
    add_flags(parser := CommandParser("", __doc__))
    sweep = build_sweep(vars(parser.parse_args([*GRID_FLAGS.split(), *flags])) | {"onnx_dir": artifact_directory})
    stream = torch.cuda.Stream()
    torch.cuda.set_stream(stream)
    for task in (task for tasks in expand_tasks_by_model([sweep]).values() for task in tasks):
        with (
            WorkerManager() as workers,
            contextlib.closing(ArtifactResolver(workers, partial(print, file=sys.stderr))) as artifacts,
        ):
            prepared = prepare_setup(ModelSetup(task.config), task.shapes, artifacts, sweep)
        engine = open_engine_on_stream(stream, prepared.job)
        for shape, reference in prepared.references.items():
            engine.bind(examples.load_examples(reference.directory)[0].inputs)
            timer_ms, event_ms = measure_median_latencies(engine)
            relative_difference = timer_ms / event_ms - 1
            label = f"`{task.config.engine}` at {shape}, against CUDA events"
            columns = f"{timer_ms:.3f} ms", f"{event_ms:.3f} ms", f"{relative_difference:+.1%}"
            print(
                format_table_row(
                    label,
                    *columns,
                    f"within {MAX_RELATIVE_DIFFERENCE:.0%}",
                    abs(relative_difference) <= MAX_RELATIVE_DIFFERENCE,
                ),
                flush=True,
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
