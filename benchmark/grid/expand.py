"""Expansion of Sweeps into Configs and their Shapes."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from benchmark.core.config import BASELINE, Config
from benchmark.core.errors import UsageError
from benchmark.core.sweep import Sweep
from benchmark.engines import registry
from benchmark.engines.entry import get_gpu_device
from benchmark.grid.datasets import load_datasets
from benchmark.grid.tasks import UNTIMED, Task, merge_tasks
from benchmark.measure.host import count_usable_cores
from benchmark.workloads import registry as workloads
from exporters.data.dataset import Dataset
from exporters.models.layout import is_onnx_file
from exporters.spec import Device, Shape

MAX_CELLS = 100_000


def expand_tasks(sweeps: Sequence[Sweep]) -> list[Task]:
    return [task for tasks in expand_tasks_by_model(sweeps).values() for task in tasks]


def expand_tasks_by_model(sweeps: Sequence[Sweep]) -> dict[str, list[Task]]:
    grouped: dict[str, list[Task]] = {}
    for task in merge_tasks(_iter_tasks(sweeps)):
        grouped.setdefault(task.config.model, []).append(task)
    return grouped


def _iter_tasks(sweeps: Sequence[Sweep]) -> Iterator[Task]:
    cell_count = 0
    for sweep in sweeps:
        batch_sizes = [size for size in sweep.grid.batch_sizes if size]
        exports = tuple(export for entry in registry.get_entries().values() for export in entry.get_exports(sweep))
        specified = {"model_class": sweep.model.model_class, "inputs": sweep.grid.input_counts}
        unresolved_fields = tuple(name for name, value in specified.items() if value is None)
        dataset, calibration = load_datasets(sweep)
        for config in _iter_configs(sweep, dataset, calibration):
            cell_count += max(1, len(batch_sizes) * len(sweep.effective_sequence_lengths))
            if cell_count > MAX_CELLS:
                raise UsageError(f"a run has at most {MAX_CELLS:,} cells: split the grid")
            shapes = tuple(
                Shape(*pair) for pair in itertools.product(batch_sizes, sweep.effective_sequence_lengths)
            ) or (UNTIMED,)
            task = Task(
                config, shapes, sweep, () if config.environment else exports, unresolved_fields, dataset, calibration
            )
            if config.request_rate:
                _validate_load_duration(task)
            yield task


def _validate_load_duration(task: Task) -> None:
    rate, request_count, timeout = task.config.request_rate, task.request_count, task.sweep.timing.timeout
    if request_count / rate > timeout:
        raise UsageError(
            f"{request_count:,} requests at --request_rate {rate:g} would take {request_count / rate:,.0f} s, and "
            f"--timeout is {timeout:g} s: raise the rate, lower -t, or raise --timeout"
        )


def _iter_configs(sweep: Sweep, dataset: Dataset | None, calibration: Dataset | None) -> Iterator[Config]:
    for base_config in _iter_base_configs(sweep):
        variants = [base_config]
        if dataset:
            options = sweep.dataset
            data_config = replace(base_config, data=dataset.name, data_id=dataset.fingerprint)
            axes = options.effective_batching, options.max_batch_tokens, sorted(options.request_rate) or [0.0]
            variants = [
                replace(data_config, batching=order, max_batch_tokens=max_batch_tokens, request_rate=request_rate)
                for order, max_batch_tokens, request_rate in itertools.product(*axes)
            ]
        for config in itertools.chain(*(workloads.expand_workload_configs(variant, sweep) for variant in variants)):
            entry = registry.get_entry(config.engine)
            for engine_config in dict.fromkeys(entry.expand_configs(config, sweep)):
                if calibration and entry.needs_calibration(engine_config):
                    engine_config = replace(engine_config, calibration_id=calibration.fingerprint)
                yield engine_config
                if sweep.timing.baseline_python:
                    yield replace(engine_config, environment=BASELINE)


def _iter_base_configs(sweep: Sweep) -> Iterator[Config]:
    """Yield the Configs of `sweep` before datasets, workloads and engines add their axes."""
    thread_instance_pairs = itertools.product(sweep.grid.num_threads, sweep.grid.instances)
    layouts = dict.fromkeys(
        (threads or max(1, count_usable_cores() // instance_count), instance_count)
        for threads, instance_count in thread_instance_pairs
    )
    on_gpu = sweep.compute.use_gpu or any(group.uses_cuda() for group in sweep.groups)
    engines = sweep.get_options(registry.EngineSelection).get_engine_names()
    precisions = [
        (name, target) for name in sweep.compute.precision for target in sweep.compute.get_target_errors(name)
    ]
    grid = itertools.product(sweep.model.models, sweep.grid.input_counts or (1,), layouts, engines, precisions)
    for model, inputs, (threads, instances), engine, (precision, target_error) in grid:
        reference = sweep.model.reference if sweep.model.reference and is_onnx_file(model) else ""
        if reference and not registry.get_entry(engine).supports_onnx_files:
            model, reference = reference, ""
        config = Config(
            model_name=model,
            reference=reference,
            engine=engine,
            precision=precision,
            target_error=target_error,
            inputs=inputs,
            threads=threads,
            instances=instances,
            model_class=sweep.model.model_class or _get_default_model_class(reference or model),
            custom_layer_num=sweep.model.force_num_layers or 0,
            random_weights=sweep.model.random_weights,
            revision=sweep.model.revision or "",
            prompt=json.dumps(sweep.dataset.prompt) if sweep.dataset.prompt else "",
        )
        yield sweep.compute.assign_device(config, get_gpu_device() if on_gpu else Device.CPU)


def _get_default_model_class(model: str) -> str:
    """Return the model class for a checkpoint that declares no task head."""
    return "AutoModelForQuestionAnswering" if model.rstrip("/").endswith("-squad") else "AutoModel"
