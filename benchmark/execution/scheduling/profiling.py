"""`--profile`: operator profiling in a separate worker, after all timed rounds."""

from datetime import datetime
from pathlib import Path

from benchmark.core.config import format_label
from benchmark.execution.build.artifacts import PreparedTask
from benchmark.execution.recorder import Recorder
from benchmark.execution.workers.cell_runner import CellRunner
from benchmark.execution.workers.failures import WorkerError
from benchmark.execution.workers.manager import WorkerManager
from benchmark.results.run_state import Profile
from exporters.cache.privacy import create_private_directory
from exporters.cache.store import sanitize_filename


def profile_task(prepared: PreparedTask, workers: WorkerManager, recorder: Recorder) -> None:
    """Profile each cell of `prepared` that has neither a profile nor a final status."""
    config, sweep = prepared.task.config, prepared.task.sweep
    trace_directory = Path(sweep.output.output_dir).resolve() / "traces"
    trace_directory.mkdir(parents=True, exist_ok=True)
    if config.data:  # A trace has the shapes of the user's rows.
        trace_directory = create_private_directory(trace_directory)
    profiled_shapes = {profile.shape for profile in recorder.run_state.get_profiles() if profile.config == config}
    for shape, reference in prepared.references.items():
        if shape in profiled_shapes or recorder.get_cell(config, shape).status:
            continue
        recorder.report_activity(f"{config.model_name}: profiling {format_label(config)}, {shape}")
        name = f"{sanitize_filename(config.model_name)}_{config.engine}_{config.id}_{shape}"
        trace_path = trace_directory / f"{name}_{datetime.now():%Y%m%d-%H%M%S}.json"
        try:
            with workers.get_for_config(config).open_worker(prepared.entry.preload, sweep.timing.timeout) as worker:
                worker.create_object(CellRunner, prepared.job)
                operators = worker.call_method(CellRunner.profile_operators, reference, trace_path)
        except WorkerError as error:
            recorder.record_profile(Profile(config, shape, [], "", str(error)))
        else:
            recorder.record_profile(Profile(config, shape, operators, str(trace_path), ""))
