"""`benchmark.load_plan`: inference with a plan's choices, in the caller's process."""

import contextlib
import os
import threading
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmark.core.errors import PlanWarning, Unavailable, UsageError
from benchmark.core.sweep import Sweep
from benchmark.deploy.plan.generation_deployment import GenerationDeployment, GenerationRoute
from benchmark.deploy.plan.input_validation import find_nearest_route, get_array_shapes, validate_inputs
from benchmark.deploy.plan.reader import PlanChoice, get_target_differences, read_plan, select_choices
from benchmark.deploy.plan.settings_scope import EngineSettingsScope
from benchmark.deploy.plan.setups import get_check_shape, prepare_setup
from benchmark.engines import registry
from benchmark.engines.base import Engine, Generator
from benchmark.execution.build.artifacts import ArtifactResolver, PreparedTask
from benchmark.execution.build.cache_limit import open_caches
from benchmark.execution.workers.cell_runner import check_engine
from benchmark.execution.workers.failures import FailureType, WorkerError
from benchmark.execution.workers.manager import WorkerManager
from benchmark.grid.options import build_sweep
from benchmark.workloads.forward import Forward
from exporters.cache.store import Artifact
from exporters.cache.usage import pin_plan_artifacts
from exporters.cache.versions import refresh_libraries
from exporters.spec import Arrays, ModelError, ModelInfo, Unsupported


def load_plan(
    file: str | os.PathLike[str],
    *,
    use: str | None = None,
    onnx_dir: str | os.PathLike[str] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    **where: Any,
) -> "Deployment | GenerationDeployment":
    """Return a callable that maps named inputs to named NumPy outputs. Each planned shape is warmed up and checked.

    `where` filters the plan's choices, as in `model_name="gpt2", batch_size=1`. `use="whole"` or `"parts"` overrides
    the plan's choice between the two. Missing artifacts are rebuilt.
    """
    path = Path(file).expanduser()
    plan = read_plan(path)
    choices = select_choices(plan, use, where)
    plan_onnx_dir = plan.get("onnx_dir") if Path(str(plan.get("onnx_dir"))).is_dir() else None
    loading_options = {
        "onnx_dir": onnx_dir or plan_onnx_dir,
        "cache_dir": cache_dir,
        "trust_remote_code": trust_remote_code,
    }
    sweep = build_sweep(loading_options)
    refresh_libraries()
    with open_caches([Path(sweep.run.onnx_dir)]):
        return _load_choices(path, choices, sweep)


def _load_choices(path: Path, choices: Sequence[PlanChoice], sweep: Sweep) -> "Deployment | GenerationDeployment":
    try:
        tasks, info = _prepare_choices(path, choices, sweep)
        differences = (
            difference
            for prepared, task_choices in tasks
            for difference in get_target_differences(task_choices[0], prepared.job.model.content_id)
        )
        if summary := "; ".join(dict.fromkeys(differences)):
            warnings.warn(f"this host differs from the plan's target: {summary}", PlanWarning, stacklevel=3)
        if info.seeded_weights:
            message = f"the checkpoint lacks {info.seeded_weights[0]}, so this plan's outputs come from random weights"
            warnings.warn(message, PlanWarning, stacklevel=3)
        routes = [route for prepared, task_choices in tasks for route in _create_routes(prepared, task_choices)]
        return (GenerationDeployment if tasks[0][0].job.model.stage else Deployment)(routes, info)
    except (WorkerError, Unavailable, Unsupported, ModelError) as error:
        raise UsageError(f"{path} cannot run here: {error}") from error


def _prepare_choices(
    plan_path: Path, choices: Sequence[PlanChoice], sweep: Sweep
) -> tuple[list[tuple[PreparedTask, list[PlanChoice]]], ModelInfo]:
    """Prepare one task per engine. Shapes with one ModelSetup share an engine, unless it reloads on a shape change."""
    choices_by_engine = defaultdict(list)
    for choice in choices:
        configs = (choice.setup.config, *choice.setup.parts)
        reloads = any(registry.get_entry(config.engine).needs_reload_per_shape(config) for config in configs)
        needs_dedicated_engine = reloads or choice.setup.config.is_generation
        choices_by_engine[choice.setup, choice.shape if needs_dedicated_engine else None].append(choice)
    tasks = []
    with WorkerManager() as workers, contextlib.closing(ArtifactResolver(workers, lambda _: None)) as resolver:
        for (setup, _), task_choices in choices_by_engine.items():
            task_choices = [
                replace(choice, shape=get_check_shape(setup, choice.shape, resolver, sweep)) for choice in task_choices
            ]
            try:
                tasks.append(
                    (prepare_setup(setup, [choice.shape for choice in task_choices], resolver, sweep), task_choices)
                )
            except WorkerError as error:
                if error.failure_type is not FailureType.NEEDS_FIXED_SHAPE:
                    raise
                tasks += [(prepare_setup(setup, [choice.shape], resolver, sweep), [choice]) for choice in task_choices]
        # Each selection of choices has its own pin, so that loading one does not release another's artifacts.
        pin_key = repr([(choice.setup.row_config.id, choice.shape) for choice in choices])
        directories = [artifact.directory for artifact in resolver.artifacts.values() if isinstance(artifact, Artifact)]
        pin_plan_artifacts(Path(sweep.run.onnx_dir), plan_path, pin_key, directories)
        return tasks, resolver.get_model_info(tasks[0][0].job.model, sweep)


def _create_routes(prepared: PreparedTask, choices: Sequence[PlanChoice]) -> list[Any]:
    configs = [job.config for job in (prepared.job, *prepared.job.parts)]
    for config in configs:
        check_engine(config)
    settings = EngineSettingsScope(configs)
    with settings.capture_changes():
        engine = registry.open_engine(replace(prepared.job, serving=True))
    if isinstance(engine, Generator):
        return [GenerationRoute(choice, engine, settings, prepared) for choice in choices]
    return [Route(choice, engine, settings, prepared) for choice in choices]


class Route:
    """One planned shape, and the engine that serves it."""

    def __init__(
        self, choice: PlanChoice, engine: Engine, settings: EngineSettingsScope, prepared: PreparedTask
    ) -> None:
        self.choice = choice
        self.engine = engine
        self.settings = settings
        workload = Forward(engine, prepared.references[choice.shape])
        self.example: Arrays = workload.timed_example.inputs
        """The inputs that were timed."""
        self(self.example)
        with settings.apply_values():
            self.relative_error = choice.check_outputs(workload)
            """The error measured on this host."""

    def __call__(self, inputs: Arrays) -> Arrays:
        if (mask := inputs.get("attention_mask")) is not None:
            if self.engine.job.has_switch("no_attention_mask") and not mask.all():
                raise UsageError("this plan was measured with --no_attention_mask, so it cannot take padding")
            if self.engine.job.has_switch("use_mask_index") and (np.diff(mask) > 0).any():
                raise UsageError("this plan was measured with --use_mask_index, so padding must be on the right")
        with self.settings.apply_values():
            return self.engine.run_inference(inputs)


class Deployment:
    """A loaded plan. Call it with a mapping or with keywords, like a Hugging Face model. Calls are serialized."""

    def __init__(self, routes: Sequence[Route], info: ModelInfo) -> None:
        self._info = info
        self.routes = list(routes)
        self.input_names = list(routes[0].example)
        self._routes_by_shapes = {get_array_shapes(route.example): route for route in routes}
        self._lock = threading.Lock()
        self._has_warned = False

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **keyword_inputs: Any) -> Arrays:
        arrays = validate_inputs(inputs, keyword_inputs, self.routes[0].example, self._info)
        route = self._routes_by_shapes.get(get_array_shapes(arrays)) or self._get_fallback_route(arrays)
        with self._lock:
            outputs = route(arrays)
        return {name: value for name, value in outputs.items() if name not in self._info.void_outputs}

    def _get_fallback_route(self, arrays: Arrays) -> Route:
        route = find_nearest_route(self.routes, get_array_shapes(arrays))
        if route.engine.job.model.fixed_shape:
            planned_shapes = ", ".join(str(planned_route.choice.shape) for planned_route in self.routes)
            raise UsageError(
                f"this model has a graph for each planned shape: pad the inputs to one of {planned_shapes}"
            )
        if not self._has_warned and not route.choice.data:
            self._has_warned = True
            message = (
                f"inputs of shape {get_array_shapes(arrays)} were not measured: "
                f"they use the choice for {route.choice.shape}"
            )
            warnings.warn(message, PlanWarning, stacklevel=3)
        return route
