"""Preparation of a model's Tasks for timing. Cells that cannot be timed are finalized here."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmark.core.config import Config
from benchmark.core.errors import format_list
from benchmark.core.status import Status
from benchmark.engines import registry
from benchmark.engines.base import Job
from benchmark.engines.entry import call_by_name
from benchmark.execution.build.artifacts import ArtifactResolver, PreparedTask, get_engine_build_steps
from benchmark.execution.build.availability import AvailabilityChecker, to_cpu_config
from benchmark.execution.build.capacity import CapacityChecker
from benchmark.execution.recorder import Recorder
from benchmark.execution.resumed_results import ResumedResults
from benchmark.execution.workers.cell_runner import CellRunner
from benchmark.execution.workers.failures import FailureType, WorkerError
from benchmark.execution.workers.manager import WorkerManager
from benchmark.grid.tasks import UNTIMED, Task, merge_tasks
from benchmark.measure.host import get_max_threads
from benchmark.results.migrations import predates_model_defaults
from benchmark.results.run_state import Round
from benchmark.workloads.registry import get_config_workload
from exporters.cache.store import Artifact
from exporters.cache.versions import get_library_version
from exporters.onnx.steps import ONNX_WORKER_IMPORTS
from exporters.spec import Device, ModelInfo, ModelSpec, Shape

EDGE_SHAPES = (Shape(1, 1), Shape(3, 7))
MAX_LISTED_WEIGHTS = 4
UNTIMED_BATCH_SIZE = 8
"""The batch size at which `--data` rows are scored under `-b 0`."""


class TaskPreparer:
    def __init__(self, workers: WorkerManager, availability: AvailabilityChecker, recorder: Recorder) -> None:
        self.workers = workers
        self.baseline = availability.baseline if workers.python else None
        self.availability = availability
        self.recorder = recorder
        self.reported_notes: set[str] = set()
        self.resolver = ArtifactResolver(workers, recorder.report_activity, self.baseline.id if self.baseline else "")
        self.capacity = CapacityChecker(self.resolver)

    def prepare_tasks(self, tasks: list[Task]) -> list[PreparedTask]:
        """Return the PreparedTasks to time. `tasks` must all have one model, and the environment of `self.workers`."""
        self.resumed_results = ResumedResults(tasks, self.recorder)
        if self.resumed_results.is_complete:
            return []
        try:
            if self.resumed_results.has_all_cells and (error := self._get_missing_model_error(tasks)):
                self.resumed_results.fail_unfinished_cells(str(error))
                return []
            self.resumed_results.clear_failures()
            resolved_tasks = filter(None, map(self._resolve_task, tasks))
            expanded_tasks = [task for resolved in resolved_tasks for task in self._expand_components(resolved)]
            # All references are built before any engine artifact, so that one worker loads the model once for them.
            results = [self._prepare_references(task) for task in merge_tasks(expanded_tasks)]
            return [prepared for result in results if result for prepared in self._prepare_engine(*result)]
        finally:
            self.resolver.close()

    def _get_missing_model_error(self, tasks: list[Task]) -> WorkerError | None:
        """Return the first error if the checkpoint cannot be located for any of `tasks`, otherwise None."""
        errors = []
        for task in tasks:
            try:
                self.resolver.get_model_spec(task)
            except WorkerError as error:
                errors.append(error)
        return errors[0] if len(errors) == len(tasks) else None

    def _resolve_task(self, task: Task) -> Task | None:
        """Apply the model's defaults and shape limits to `task`.

        If the model does not load, finalize the cells as they were requested and return None.
        """
        try:
            self.capacity.check_before_loading(task)
            if not predates_model_defaults(self.recorder.run_state.header):
                task = self.resolver.resolve_defaults(task)
            info = self.resolver.get_model_info(self.resolver.get_model_spec(task), task.sweep)
        except WorkerError as error:
            self._add_cells(task, {})
            self._finalize_cells(task, task.shapes, error.status, str(error))
            return None
        if not task.is_timed:
            return task
        fit_shape = get_config_workload(task.config).fit_shape
        return replace(task, shapes=tuple(dict.fromkeys(fit_shape(shape, info) for shape in task.shapes)))

    def _expand_components(self, task: Task) -> list[Task]:
        if (names := task.sweep.model.components) == ():
            names = tuple(self.resolver.get_model_info(self.resolver.get_model_spec(task), task.sweep).parts)
            if not names:
                self.recorder.report_activity(
                    f"{task.config.model_name} has no encoder and decoder: name its --components"
                )
        return [task, *(replace(task, config=replace(task.config, component=name)) for name in names or ())]

    def _add_cells(self, task: Task, metadata: dict[str, Any]) -> None:
        config, entry = task.config, registry.get_entry(task.config.engine)
        common_metadata = {
            "version": get_library_version(entry.library),
            "tolerance": task.tolerance,
            "rounds_wanted": task.rounds,
            "emulated": entry.is_precision_emulated(config),
            "gpu": self.availability.get_gpu_name(config) if task.is_timed else "",
        }
        if self.baseline:
            common_metadata.update(
                version=self.baseline.engine_versions[entry.library], versions=self.baseline.versions
            )
        self.recorder.add_cells(
            config,
            self._get_unfinished_shapes(task, task.shapes),
            common_metadata | metadata | get_config_workload(config).get_static_columns(config),
        )

    def _prepare_references(self, task: Task) -> tuple[Task, ModelSpec, ModelInfo, dict[Shape, Artifact]] | None:
        """Validate `task` against its model and engine, and build its references. Return None if no cell remains."""
        config, workload_type = task.config, get_config_workload(task.config)
        model = self.resolver.get_model_spec(task)
        info = self.resolver.get_model_info(model, task.sweep)
        metadata = {
            "checkpoint": model.content_id,
            "checked_against": "" if model.identity else "its own unoptimized run",
            "modality": info.modality,
            "seeded_weights": format_list(info.seeded_weights, MAX_LISTED_WEIGHTS, " "),
            "can_generate": info.can_generate,
        }
        self._add_cells(task, metadata)
        if config.inputs > info.max_inputs:
            self._finalize_cells(task, task.shapes, Status.SKIPPED, f"this model takes at most -i {info.max_inputs}")
        elif (reason := workload_type.get_unsupported_reason(config, model)) or (
            config.is_packed and (reason := registry.get_entry(config.engine).get_packing_unsupported_reason(config))
        ):
            self._finalize_cells(task, task.shapes, Status.UNSUPPORTED, reason)
        elif model.graph and not registry.get_entry(config.engine).supports_onnx_files:
            reason = "this engine runs checkpoints, and not ONNX files: name the file's checkpoint with --reference"
            self._finalize_cells(task, task.shapes, Status.UNSUPPORTED, reason)
        elif (
            task.is_timed
            and not config.is_remote
            and (cpu_count := config.instances * config.threads) > get_max_threads()
        ):
            reason = f"{config.instances} instances of {config.threads} threads need {cpu_count} dedicated CPUs"
            self._finalize_cells(task, task.shapes, Status.SKIPPED, f"{reason}, and there are {get_max_threads()}")
        elif task.is_timed and (availability_error := self.availability.get_error(config)):
            self._finalize_cells(task, task.shapes, availability_error.status, str(availability_error))
        elif (
            task.is_timed and config.instances > 1 and not config.request_rate and self.workers.is_gpu_exclusive(config)
        ):
            reason = f"--instances {config.instances} needs a shared GPU, and this one is in EXCLUSIVE_PROCESS mode"
            self._finalize_cells(task, task.shapes, Status.SKIPPED, reason)
        for shape in task.shapes:
            if reason := workload_type.get_length_error(config, shape, info):
                self._finalize_cells(task, [shape], Status.SKIPPED, reason)
        try:
            if self._get_pending_shapes(task):
                self.capacity.check_before_building(task, model)
        except WorkerError as error:
            self._finalize_cells(task, self._get_pending_shapes(task), error.status, str(error))
        references = {}
        for shape in self._get_pending_shapes(task):
            try:
                references[shape] = self.resolver.get_reference(task, model, _get_reference_shape(task, shape, info))
            except WorkerError as error:
                omit_prefix = task.dataset or not model.identity or error.failure_type is FailureType.UNSUPPORTED
                reason = str(error) if omit_prefix else f"the PyTorch reference failed: {error}"
                self._finalize_cells(task, [shape], error.status, reason)
        for reference in references.values():
            if (note := reference.metadata.get("label_note")) and note not in self.reported_notes:
                self.reported_notes.add(note)
                self.recorder.report_activity(f"note: {config.model_name}: {note}")
        return (task, model, info, references) if references else None

    def _prepare_engine(
        self, task: Task, model: ModelSpec, info: ModelInfo, references: dict[Shape, Artifact]
    ) -> list[PreparedTask]:
        """Build the artifacts that the engine loads, and run the untimed checks."""
        try:
            if task.dataset and model.fixed_shape:
                references = dict.fromkeys(references, self.resolver.get_reference(task, model, model.fixed_shape))
            prepared = self.resolver.prepare_task(task, model, references)
            if prepared.artifact and "file" in prepared.artifact.metadata:
                self.recorder.record_artifact(
                    task.config, self._get_unfinished_shapes(task, task.shapes), prepared.artifact
                )
            if prepared.job.artifact and prepared.job.artifact.suffix == ".onnx" and not prepared.job.model.stage:
                self._write_exports(task, prepared.job)
            if task.sweep.timing.validate_onnx:
                self._validate_edge_shapes(task, prepared.job, info)
            if not task.is_timed and self._get_pending_shapes(task):
                self._check_untimed(task, prepared.job, references[UNTIMED])
        except WorkerError as error:
            if error.failure_type is FailureType.NEEDS_FIXED_SHAPE and not model.fixed_shape:
                return self._prepare_engine_per_shape(task, model, info, references)
            self._finalize_cells(task, task.shapes, error.status, str(error))
            return []
        return [prepared] if task.is_timed and self._get_pending_shapes(task) else []

    def _prepare_engine_per_shape(
        self, task: Task, model: ModelSpec, info: ModelInfo, references: dict[Shape, Artifact]
    ) -> list[PreparedTask]:
        """Build a fixed-shape graph for each Shape, for a model that cannot be exported with dynamic shapes."""
        if task.exports and len(references) > 1:
            reason = f"this model needs a graph for each shape, and {task.exports[0].flag} holds one: request one shape"
            self._finalize_cells(task, task.shapes, Status.UNSUPPORTED, reason)
            return []
        prepared_tasks = []
        for shape, reference in references.items():
            fixed_shape_model = replace(model, fixed_shape=_get_reference_shape(task, shape, info))
            if task.dataset and info.has_sequence and not shape.sequence_length:
                reason = "this model needs a graph for each length: pass -s, to which every batch is then padded"
                self._finalize_cells(task, [shape], Status.UNSUPPORTED, reason)
            else:
                prepared_tasks += self._prepare_engine(
                    replace(task, shapes=(shape,)), fixed_shape_model, info, {shape: reference}
                )
        return prepared_tasks

    def _write_exports(self, task: Task, job: Job) -> None:
        for export in task.exports:
            with self.workers.open_worker(ONNX_WORKER_IMPORTS, task.sweep.timing.timeout) as worker:
                worker.call_function(call_by_name, export.writer, job, Path(export.directory).resolve())

    def _validate_edge_shapes(self, task: Task, job: Job, info: ModelInfo) -> None:
        """Implement `-v`: check EDGE_SHAPES on each intermediate graph, and then on the engine's final artifact."""
        fixed_shape, full_model = job.model.fixed_shape, replace(job.model, stage="")
        job = replace(job, config=job.config.reset_data_fields())
        synthetic_task = replace(task, config=job.config, dataset=None)
        shapes = (fixed_shape,) if fixed_shape else tuple(dict.fromkeys(map(info.clamp_shape, EDGE_SHAPES)))
        references = {}
        for shape in shapes:
            try:
                references[shape] = self.resolver.get_reference(synthetic_task, full_model, shape)
            except WorkerError:
                continue  # PyTorch cannot run this shape, so no engine is required to.
        final_job = replace(job, shapes=shapes, config=job.config if task.is_timed else to_cpu_config(job.config))
        intermediate_artifacts = [
            self.resolver.get_artifact(step, task.sweep) for step in get_engine_build_steps(task, job.model)[:-1]
        ]
        if job.encoder:  # A decoder's intermediate graphs do not accept the outputs of the encoder's final graph.
            intermediate_artifacts = []
        jobs = [
            replace(final_job, config=to_cpu_config(job.config), artifact=artifact.path, is_intermediate=True)
            for artifact in intermediate_artifacts
        ]
        if not self.availability.get_error(final_job.config) and (task.is_timed or not _needs_gpu(task.config)):
            jobs.append(final_job)
        for checked_job in jobs:
            for shape, result in zip(references, self._check_outputs(task, checked_job, references.values())):
                if result.mismatch:
                    source = checked_job.artifact.parent.name if checked_job.artifact else checked_job.config.engine
                    self._finalize_cells(task, task.shapes, Status.MISMATCH, f"{source} at {shape}: {result.mismatch}")
                    return

    def _check_untimed(self, task: Task, job: Job, reference: Artifact) -> None:
        """Implement `-b 0`: check the outputs on the CPU, regardless of the artifact's target device."""
        job = replace(job, config=to_cpu_config(job.config))
        if _needs_gpu(task.config):
            reason = "the CPU cannot run this to check it: its packed attention has a CUDA kernel only"
            self.recorder.finalize_cells(task.config, [UNTIMED], Status.UNCHECKED, reason)
            return
        if error := self.availability.get_error(job.config):
            status = Status.UNCHECKED if job.artifact and task.config.device != Device.CPU else error.status
            self.recorder.finalize_cells(
                task.config, [UNTIMED], status, f"the CPU cannot run this to check it: {error}"
            )
            return
        [result] = self._check_outputs(task, job, [reference])
        self.recorder.record_round(task.config, UNTIMED, result)
        self.recorder.finalize_cells(task.config, [UNTIMED], Status.OK, "checked on the CPU, and not timed")

    def _check_outputs(self, task: Task, job: Job, references: Iterable[Artifact]) -> list[Round]:
        self.recorder.report_activity(f"{task.config.model_name}: checking {task.config.engine}")
        entry = registry.get_entry(job.config.engine)
        with self.workers.open_worker(entry.preload, task.sweep.timing.timeout) as worker:
            worker.create_object(CellRunner, job)
            return [worker.call_method(CellRunner.check_outputs, reference, task.tolerance) for reference in references]

    def _get_pending_shapes(self, task: Task) -> list[Shape]:
        """Return the Shapes whose cells have no final status."""
        return [shape for shape in task.shapes if not self.recorder.get_cell(task.config, shape).status]

    def _get_unfinished_shapes(self, task: Task, shapes: Iterable[Shape]) -> list[Shape]:
        """Return the `shapes` whose cells are not recorded, or have neither a final status nor all their rounds."""
        cells = {shape: self.recorder.run_state.cells.get((task.config.id, shape)) for shape in shapes}
        return [shape for shape, cell in cells.items() if not (cell and self.resumed_results.is_finished(cell))]

    def _finalize_cells(self, task: Task, shapes: Iterable[Shape], status: Status, reason: str) -> None:
        self.recorder.finalize_cells(task.config, self._get_unfinished_shapes(task, shapes), status, reason)


def _needs_gpu(config: Config) -> bool:
    return config.is_packed and config.device == Device.CUDA


def _get_reference_shape(task: Task, shape: Shape, info: ModelInfo) -> Shape:
    """Return `shape`, or a concrete Shape at which to check an untimed cell."""
    if shape != UNTIMED:
        return shape
    return info.clamp_shape(Shape(UNTIMED_BATCH_SIZE, 0)) if task.dataset else info.get_example_shape()
