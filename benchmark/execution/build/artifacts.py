"""Resolution of a Task's artifacts: each is loaded from the cache, or built in a worker on a cache miss."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmark.core.config import Config
from benchmark.core.errors import format_one_line
from benchmark.core.redaction import get_unredacted
from benchmark.core.sweep import Sweep
from benchmark.engines import registry
from benchmark.engines.base import Job
from benchmark.engines.entry import Entry, call_by_name
from benchmark.execution.workers.failures import FailureType, WorkerError
from benchmark.execution.workers.manager import Worker, WorkerManager
from benchmark.grid.tasks import Task
from benchmark.workloads.registry import get_config_workload
from exporters import steps
from exporters.cache.store import Artifact, ArtifactCache, BuildStep, MetadataT
from exporters.data.base import DataSource
from exporters.data.built_in import CALIBRATION, CHECK
from exporters.data.dataset import Dataset
from exporters.models import checkpoint, graph_file, identity
from exporters.models.layout import has_adapter, is_onnx_file
from exporters.spec import (
    AS_SAVED,
    ENCODE,
    LANGUAGE_HEADS,
    TEXT_INPUT_NAMES,
    ModelError,
    ModelInfo,
    ModelSize,
    ModelSpec,
    Precision,
    Shape,
)

if TYPE_CHECKING:
    from exporters.cache.metadata import EngineArtifactMetadata, GraphInspectionMetadata, ReferenceMetadata

HASH_MEMO_DIRECTORY_NAME = ".hashes"
SIZE_ESTIMATOR = "exporters.models.size:estimate_size"


@dataclass(frozen=True, eq=False)
class PreparedTask:
    """A Task with its Job, its reference for each Shape and its engine artifact."""

    task: Task
    job: Job
    references: dict[Shape, Artifact]
    artifact: "Artifact[EngineArtifactMetadata] | None"

    @property
    def entry(self) -> Entry:
        return registry.get_entry(self.job.config.engine)


def get_engine_build_steps(task: Task, model: ModelSpec) -> "list[BuildStep[EngineArtifactMetadata]]":
    config = task.config
    calibration: DataSource = CALIBRATION
    if config.calibration_id:  # A plan stores only the fingerprint, which is enough to find a cached artifact.
        calibration = task.calibration or Dataset("", config.calibration_id)
    return registry.get_entry(config.engine).build_steps(config, model, calibration)


class ArtifactResolver:
    """Looks up or builds the artifacts of one model. Each result, including a build error, is memoized."""

    def __init__(self, workers: WorkerManager, report_activity: Callable[[str], None], environment: str = "") -> None:
        self.workers = workers
        self.report_activity = report_activity
        self.environment = environment
        self.locations: dict[tuple[object, ...], dict[str, Any] | WorkerError] = {}
        self.artifacts: dict[Path, Artifact | WorkerError] = {}
        self.sizes: dict[tuple[object, ...], ModelSize] = {}
        self.build_worker: tuple[tuple[object, ...], Worker] | None = None

    def get_model_spec(self, task: Task) -> ModelSpec:
        config, sweep = task.config, task.sweep
        hub = checkpoint.HubOptions(
            sweep.model.cache_dir, sweep.model.revision, sweep.run.overwrite, sweep.output.verbose
        )
        key = (
            get_unredacted(config.model_name),
            get_unredacted(config.reference),
            hub,
            config.random_weights,
            sweep.run.onnx_dir,
        )
        if key not in self.locations:
            if all(key[:2] != located_key[:2] for located_key in self.locations):
                self.report_activity(f"{config.model_name}: finding the checkpoint")
            try:
                self.locations[key] = self._locate_model(config, hub, sweep)
            except (ModelError, OSError, ValueError) as error:
                self.locations[key] = WorkerError(FailureType.FAILED, format_one_line(error))
        if isinstance(location := self.locations[key], WorkerError):
            raise location
        return ModelSpec(
            name=config.model,
            **location,
            model_class=config.model_class,
            layers=config.custom_layer_num,
            random_weights=config.random_weights,
            trust_remote_code=sweep.model.trust_remote_code,
            input_count=config.inputs,
            component=config.component,
            adapter=config.adapter,
            environment=self.environment,
        )

    def _locate_model(self, config: Config, hub: checkpoint.HubOptions, sweep: Sweep) -> dict[str, Any]:
        """Return the ModelSpec fields that hold the model's paths and content hashes."""
        memo_directory = Path(sweep.run.onnx_dir) / HASH_MEMO_DIRECTORY_NAME
        location: dict[str, Any] = {}
        if not is_onnx_file(config.model):
            location = asdict(
                checkpoint.locate_checkpoint(
                    get_unredacted(config.model), hub, not config.random_weights, memo_directory
                )
            )
        if not is_onnx_file(config.model_name):
            return location
        graph = graph_file.locate_graph(
            get_unredacted(config.model_name), replace(hub, revision=None) if location else hub
        )
        files = graph_file.list_graph_files(
            graph, self._inspect_graph(config.model, graph, sweep)["weights"], not location
        )
        stamps = tuple((str(file), identity.compute_stamp(file)) for file in files)
        model_directory = graph_file.get_config_directory(graph)
        location = location or {"directory": str(model_directory), "identity": "", "stamps": ()}
        content_hash = identity.hash_files(model_directory, files, memo_directory)
        return location | {"graph": str(graph), "graph_identity": content_hash, "stamps": location["stamps"] + stamps}

    def _inspect_graph(self, name: str, graph: Path, sweep: Sweep) -> "GraphInspectionMetadata":
        file_hash = identity.hash_files(graph.parent, [graph], Path(sweep.run.onnx_dir) / HASH_MEMO_DIRECTORY_NAME)
        return self.get_artifact(steps.make_graph_inspection_step(name, graph, file_hash), sweep).metadata

    def resolve_defaults(self, task: Task) -> Task:
        """Return `task` with the model-dependent defaults: adapter, head, input count and an ONNX file's precision."""
        model, config = self.get_model_spec(task), task.config
        graph_metadata = self._inspect_graph(model.name, Path(model.graph), task.sweep) if model.graph else None
        includes_adapter = bool(model.identity) and has_adapter(model.requested_directory)
        config = replace(config, adapter=includes_adapter and not config.random_weights)
        # No conversion or optimization is valid for a graph that was saved in a reduced precision.
        if graph_metadata and (precision := graph_metadata["precision"]) != Precision.FP32:
            config = replace(config, precision=precision, recipe=AS_SAVED, target_error=0.0, calibration_id="")
            config = replace(config, optimizer=config.optimizer and "no_opt", switches="")
        if "model_class" in task.unresolved_fields:
            has_logits = graph_metadata and "logits" in graph_metadata["outputs"]
            heads = LANGUAGE_HEADS if has_logits else get_config_workload(config).default_heads
            model = self.get_model_spec(replace(task, config=config))
            step = steps.make_default_class_step(model, heads, config.is_generation)
            config = replace(config, model_class=self.get_artifact(step, task.sweep).metadata["model_class"])
        if "inputs" in task.unresolved_fields:
            info = self.get_model_info(self.get_model_spec(replace(task, config=config)), task.sweep)
            uses_all_inputs = get_config_workload(config).default_heads or config.model == task.sweep.model.reference
            config = replace(
                config, inputs=info.all_inputs if uses_all_inputs or graph_metadata else info.default_inputs
            )
        return replace(task, config=config, unresolved_fields=())

    def get_model_info(self, model: ModelSpec, sweep: Sweep) -> ModelInfo:
        info = ModelInfo(**self.get_artifact(steps.make_description_step(model), sweep).metadata)
        if not model.graph:
            return info
        graph_metadata = self._inspect_graph(model.name, Path(model.graph), sweep)
        max_inputs = min(info.max_inputs, max(1, sum(name in graph_metadata["inputs"] for name in TEXT_INPUT_NAMES)))
        all_inputs = min(max_inputs, info.all_inputs) if model.identity else max_inputs
        return replace(info, max_inputs=max_inputs, all_inputs=all_inputs, fixed_sizes=graph_metadata["fixed_sizes"])

    def estimate_model_size(self, task: Task, model: ModelSpec) -> ModelSize:
        """Return the size of `model` from its config, with the default class if `task` has not resolved it."""
        heads = get_config_workload(task.config).default_heads if "model_class" in task.unresolved_fields else None
        arguments = model.reference_spec, heads, task.config.is_generation
        if arguments not in self.sizes:
            worker = self._get_build_worker(steps.make_description_step(model), task.sweep)
            try:
                self.sizes[arguments] = worker.call_function(call_by_name, SIZE_ESTIMATOR, *arguments)
            except WorkerError:
                self.close()
                raise
        return self.sizes[arguments]

    def get_reference(self, task: Task, model: ModelSpec, shape: Shape) -> Artifact:
        if task.dataset and any(self.get_model_info(model, task.sweep).fixed_sizes):
            model = replace(model, fixed_shape=shape)
        return self.get_artifact(
            get_config_workload(task.config).reference(task.config, model, task.dataset or CHECK, shape), task.sweep
        )

    def prepare_task(self, task: Task, model: ModelSpec, references: dict[Shape, Artifact]) -> PreparedTask:
        """Build the artifacts that the engine loads, including the encoder's for an encoder-decoder model."""
        metadata: ReferenceMetadata = next(iter(references.values())).metadata
        stage_model = replace(model, stage=get_config_workload(task.config).stage)
        job, artifact = self._create_job(task, stage_model, metadata["outputs"], references)
        if metadata.get("start_token") is not None:
            encoder = replace(model, stage=ENCODE)
            encoder_job, encoder_artifact = self._create_job(task, encoder, metadata["outputs"], references)
            job = replace(job, encoder=encoder_job)
            if artifact and encoder_artifact:
                artifact = replace(artifact, size_bytes=artifact.size_bytes + encoder_artifact.size_bytes)
        return PreparedTask(task, job, references, artifact)

    def _create_job(
        self, task: Task, model: ModelSpec, output_names: list[str], shapes: Iterable[Shape]
    ) -> "tuple[Job, Artifact[EngineArtifactMetadata] | None]":
        build_steps = get_engine_build_steps(task, model)
        artifact = self.get_artifact(build_steps[-1], task.sweep) if build_steps else None
        if artifact and model.graph:
            output_names = artifact.metadata.get("outputs", output_names)
        scratch_directory = Path(task.sweep.run.onnx_dir).resolve() / "compiled"
        path = artifact.path if artifact else None
        job = Job(task.config, model, path, tuple(output_names), tuple(shapes), scratch_directory)
        return job, artifact

    def get_artifact(self, step: BuildStep[MetadataT], sweep: Sweep) -> Artifact[MetadataT]:
        """Return the artifact of `step`, building it on a cache miss. Raise WorkerError if the build fails."""
        cache = ArtifactCache(Path(sweep.run.onnx_dir))
        if (directory := cache.get_directory(step)) not in self.artifacts:
            cached = None if sweep.run.overwrite else cache.find_artifact(step)
            try:
                self.artifacts[directory] = cached or self._build_artifact(step, sweep)
            except WorkerError as error:
                self.artifacts[directory] = error
        if isinstance(result := self.artifacts[directory], WorkerError):
            raise result
        return result

    def _build_artifact(self, step: BuildStep[MetadataT], sweep: Sweep) -> Artifact[MetadataT]:
        self.workers.get_fork_server(step.preload)  # Its imports overlap with building the dependencies.
        dependencies = [self.get_artifact(dependency, sweep) for dependency in step.dependencies]
        self.report_activity(f"{step.group}: building {step.label}{' for the baseline' if self.environment else ''}")
        worker = self._get_build_worker(step, sweep)
        try:
            return worker.call_function(
                ArtifactCache(Path(sweep.run.onnx_dir)).build_artifact, step, dependencies, sweep.run.overwrite
            )
        except WorkerError:
            self.close()
            raise

    def _get_build_worker(self, step: BuildStep, sweep: Sweep) -> Worker:
        """Return the worker for `step`. Steps that share the model, or a builder's module, share a worker."""
        key = (step.shares_model or step.builder.partition(":")[0], sweep.timing.timeout)
        if self.build_worker is None or self.build_worker[0] != key:
            self.close()
            self.build_worker = (key, self.workers.start_worker(step.preload, sweep.timing.timeout))
        return self.build_worker[1]

    def get_build_worker_bytes(self) -> float:
        """Return the memory that the build worker holds, which later steps reuse or free."""
        return self.build_worker[1].get_rss_megabytes() * 1e6 if self.build_worker else 0

    def close(self) -> None:
        """Stop the build worker. Call this before timing starts."""
        if self.build_worker:
            self.build_worker[1].close()
        self.build_worker = None
