"""The unit that a plan runs: one Config for a full model, or one Config for each of its parts."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace

from benchmark.core.config import Config, format_label
from benchmark.core.errors import UsageError
from benchmark.core.sweep import Sweep
from benchmark.execution.build.artifacts import ArtifactResolver, PreparedTask
from benchmark.execution.workers.failures import FailureType, WorkerError
from benchmark.grid.tasks import Task
from benchmark.workloads.forward import Forward
from benchmark.workloads.registry import BUILTIN_WORKLOADS, get_config_workload, get_workloads
from exporters.data.dataset import Dataset
from exporters.spec import Shape

DEFAULT_SEQUENCE_LENGTH = 64


@dataclass(frozen=True)
class ModelSetup:
    config: Config
    """The Config of the full model. With `parts` it is PyTorch eager, which runs the modules outside the parts."""
    parts: tuple[Config, ...] = ()

    @property
    def max_tolerance_config(self) -> Config:
        """The Config with the largest tolerance, which determines how the outputs are checked."""
        return max((self.config, *self.parts), key=lambda config: config.deployment_tolerance)

    @property
    def row_config(self) -> Config:
        """The Config under which this setup's rows are recorded."""
        part_labels = [
            f"{part.component}: {format_label(part, ('model_name', 'component', 'inputs'))}" for part in self.parts
        ]
        return (
            replace(self.config, engine="parts", recipe=f"({', '.join(part_labels)})") if part_labels else self.config
        )


def get_undeployable_reason(config: Config) -> str:
    """Return why a plan or a bundle would not compute what the workload of `config` checked, or an empty string."""
    workload = None if config.workload in BUILTIN_WORKLOADS else get_workloads().get(config.workload)
    if workload is None:  # A workload that is not installed is rejected when its reference is built.
        return ""
    inherits_check = all(
        inspect.getattr_static(workload, name) is inspect.getattr_static(Forward, name)
        for name in ("reference", "check", "stage")
    )
    return "" if inherits_check else f"the workload {config.workload} is not a forward pass, and cannot be deployed"


def get_check_shape(setup: ModelSetup, shape: Shape, resolver: ArtifactResolver, sweep: Sweep) -> Shape:
    """Return the Shape of the synthetic check inputs. `--data` rows vary in length, so a default length is used."""
    sweep = sweep.replace_revision(setup.config.revision)
    info = resolver.get_model_info(resolver.get_model_spec(Task(setup.config, (), sweep)), sweep)
    default_length = min(DEFAULT_SEQUENCE_LENGTH, info.max_length // 2 or DEFAULT_SEQUENCE_LENGTH)
    return get_config_workload(setup.config).fit_shape(
        Shape(shape.batch_size, shape.sequence_length or default_length), info
    )


def prepare_setup(
    setup: ModelSetup, shapes: Sequence[Shape], resolver: ArtifactResolver, sweep: Sweep, dataset: Dataset | None = None
) -> PreparedTask:
    """Build all artifacts of `setup`. For a model that needs a fixed-shape graph, `shapes` must have one element."""
    if reason := get_undeployable_reason(setup.config):
        raise UsageError(reason)
    timing = replace(sweep.timing, tolerance=setup.max_tolerance_config.deployment_tolerance)
    sweep = replace(sweep, timing=timing).replace_revision(setup.config.revision)

    def prepare_config(config: Config, reference_shapes: Sequence[Shape], precision: str) -> PreparedTask:
        task = Task(config, tuple(shapes), sweep, dataset=dataset)
        model = resolver.get_model_spec(task)
        reference_task = replace(task, config=replace(config, precision=precision))
        references = {shape: resolver.get_reference(reference_task, model, shape) for shape in reference_shapes}
        try:
            return resolver.prepare_task(task, model, references)
        except WorkerError as error:
            if error.failure_type is not FailureType.NEEDS_FIXED_SHAPE or len(shapes) > 1:
                raise
        return resolver.prepare_task(task, replace(model, fixed_shape=shapes[0]), references)

    prepared = prepare_config(setup.config, shapes, setup.max_tolerance_config.precision)
    part_jobs = tuple(prepare_config(part, shapes[:1], part.precision).job for part in setup.parts)
    return replace(
        prepared, task=replace(prepared.task, config=setup.row_config), job=replace(prepared.job, parts=part_jobs)
    )
