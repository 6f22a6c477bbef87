"""`recommend --bundle`: writing one choice as a directory that runs without this project."""

import contextlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmark.analysis.limits import Limits
from benchmark.analysis.recommend import Decision
from benchmark.analysis.rows import get_config_label
from benchmark.core.config import PROBLEM_KEY, Config
from benchmark.core.errors import UsageError, format_list
from benchmark.core.events import Activity, Listener
from benchmark.core.redaction import get_unredacted
from benchmark.core.sweep import Sweep
from benchmark.deploy.bundle import verification
from benchmark.deploy.bundle.evidence import (
    describe_load,
    describe_row,
    get_measured_config,
    is_as_measured,
    measure_bundle,
)
from benchmark.deploy.bundle.readme import README_FILENAME, format_readme
from benchmark.deploy.bundle.replacement import open_staging_directory, replace_directory, require_replaceable
from benchmark.deploy.plan.reader import get_hardware_differences
from benchmark.deploy.plan.setups import ModelSetup, get_check_shape, prepare_setup
from benchmark.deploy.plan.writer import create_loading_sweep, get_target
from benchmark.engines import registry
from benchmark.engines.base import Generator, Job
from benchmark.engines.bundled import RUNTIME_FILENAME, SETTINGS_FILENAME
from benchmark.engines.entry import call_by_name
from benchmark.execution.build.artifacts import ArtifactResolver, PreparedTask
from benchmark.execution.workers.failures import WorkerError
from benchmark.execution.workers.manager import WorkerManager
from benchmark.grid.tasks import Task
from benchmark.measure import host
from benchmark.results.row import Row
from exporters import steps
from exporters.bundle.contents import write_pipeline_files
from exporters.cache.usage import register_active_run
from exporters.cache.versions import find_distribution, get_library_version
from exporters.data.dataset import Dataset
from exporters.data.examples import StoredExamples
from exporters.pipeline import decoding
from exporters.pipeline.batch_limits import resolve_max_tokens
from exporters.pipeline.settings import PipelineOptions
from exporters.spec import GENERATION_HEADS, Device

BUNDLE_FORMAT_VERSION = 2


def get_unsupported_reason(row: Row) -> str:
    """Return why `row` cannot be bundled, or an empty string if it can."""
    try:
        return (
            ""
            if registry.get_entry(row.config.engine).get_bundle_config(row.config)
            else "it has no bundle: use --plan for it"
        )
    except UsageError:
        return "its engine is not installed"


def write_bundle(
    destination: str | os.PathLike[str],
    decisions: Sequence[Decision],
    limits: Limits,
    notify: Listener = lambda _: None,
    dataset: Dataset | None = None,
    **loading_options: Any,
) -> dict[str, Any]:
    """Write a bundle to `destination`, and return the contents of its bundle.json.

    Nothing is written unless the bundle runs and reproduces the engine's outputs. `dataset` has the requests of a
    choice under load, which are needed if the bundle's session differs from the one that was timed.
    """
    decision = _select_decision(decisions)
    assert decision.choice
    bundle_directory = require_replaceable(destination)
    if differences := get_hardware_differences(get_target(decision.choice)):
        raise UsageError(f"a bundle must be built on the measured hardware, but {differences[0]}: measure on this host")
    sweep = create_loading_sweep(decisions, loading_options)
    try:
        with (
            register_active_run(Path(sweep.run.onnx_dir)),
            WorkerManager() as workers,
            open_staging_directory(bundle_directory) as scratch_directory,
        ):
            new_directory = scratch_directory / "new"
            prepared = _prepare_bundled_task(decision.choice, sweep, workers, notify)
            notify(Activity(f"writing and checking {destination}"))
            settings = _create_settings(decision, limits, prepared.job.config)
            settings = _write_files(new_directory, prepared, decision.choice, settings, workers, notify)
            row = decision.choice
            if not is_as_measured(prepared, row):
                row = measure_bundle(new_directory, prepared, row, limits, dataset, workers, notify)
                settings["evidence"]["as_bundled"] = describe_row(row)
            if load := describe_load(row, decision.choice):
                settings["evidence"]["load"] = load
            _save_settings(new_directory, settings)
            (new_directory / README_FILENAME).write_text(format_readme(settings), "utf-8")
            replace_directory(new_directory, bundle_directory)
    except WorkerError as error:
        raise UsageError(f"{get_config_label(decision.choice)} cannot be bundled: {error}") from error
    except OSError as error:
        raise UsageError(f"--bundle {destination} cannot be written: {error}") from error
    return settings


def _select_decision(decisions: Sequence[Decision]) -> Decision:
    """Return a decision for the Config that is chosen at the most shapes in the latest results, preferring `--data`."""
    full_model_decisions = [decision for decision in decisions if not decision.config.component]
    if len(models := dict.fromkeys(decision.config.model for decision in full_model_decisions if decision.choice)) > 1:
        raise UsageError(f"a bundle holds one model, and the results have {format_list(models, 4)}: name one with -m")
    model_decisions = [decision for decision in full_model_decisions if decision.config.model in models]
    local_decisions = [
        decision for decision in model_decisions if not get_hardware_differences(get_target(decision.rows[0]))
    ] or model_decisions
    latest = max(
        local_decisions,
        key=lambda decision: (bool(decision.config.data), max(row.timestamp for row in decision.rows)),
        default=None,
    )
    candidates = [
        decision
        for decision in local_decisions
        if latest and decision.config.to_dict(PROBLEM_KEY) == latest.config.to_dict(PROBLEM_KEY)
    ]
    if not (choice_counts := Counter(decision.choice.config for decision in candidates if decision.choice)):
        raise UsageError("nothing is recommended for the latest results, so no bundle is written")
    return max(candidates, key=lambda decision: choice_counts[decision.choice.config] if decision.choice else 0)


def _prepare_bundled_task(row: Row, sweep: Sweep, workers: WorkerManager, notify: Listener) -> PreparedTask:
    """Build the artifacts of the Config of `row`, as a bundle runs it."""
    config = registry.get_entry(row.config.engine).get_bundle_config(get_measured_config(row))
    assert config
    sweep = sweep.replace_revision(config.revision)
    with contextlib.closing(ArtifactResolver(workers, lambda message: notify(Activity(message)))) as resolver:
        if resolver.get_model_spec(Task(config, (), sweep)).content_id != row.checkpoint:
            raise UsageError(f"{config.model_name} has changed since it was measured: measure it again")
        setup = ModelSetup(_add_head_and_inputs(config, resolver, sweep))
        return prepare_setup(setup, [get_check_shape(setup, row.shape, resolver, sweep)], resolver, sweep)


def _add_head_and_inputs(config: Config, resolver: ArtifactResolver, sweep: Sweep) -> Config:
    """Return `config` with the model's task head and all of its inputs."""
    if config.model_class == "AutoModel":
        step = steps.make_default_class_step(resolver.get_model_spec(Task(config, (), sweep)), GENERATION_HEADS)
        config = replace(config, model_class=resolver.get_artifact(step, sweep).metadata["model_class"])
    info = resolver.get_model_info(resolver.get_model_spec(Task(config, (), sweep)), sweep)
    switches = [name for name in config.switches.split() if name != "no_attention_mask"]
    return replace(config, inputs=max(config.inputs, info.all_inputs), switches=" ".join(switches))


def _create_settings(decision: Decision, limits: Limits, config: Config) -> dict[str, Any]:
    row, host_details = decision.choice, host.describe_host()
    assert row
    evidence = {"reason": decision.reason, "limits": limits.to_dict(), "chosen": describe_row(row)}
    if decision.eager:
        evidence["eager"] = describe_row(decision.eager)
    built_for = {name: host_details[name] for name in ("cpu", "cpu_features", "system")}
    model_path = Path(get_unredacted(config.model_name))
    return {
        "format": BUNDLE_FORMAT_VERSION,
        "name": model_path.name if model_path.is_absolute() else config.model_name,
        "checkpoint": row.checkpoint,
        "model_class": config.model_class,
        "precision": config.precision,
        "batch_size": row.shape.batch_size,
        "instances": config.instances,
        "batching": _describe_batching(row.config),
        "new_tokens": row.new_tokens,
        "speculative_tokens": config.speculative_tokens,
        "tolerance": config.deployment_tolerance,
        # As in a worker, `device_id` uses nvidia-smi's numbering.
        "environment": {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if config.device == Device.CUDA else {},
        "built_for": built_for | {"gpu": row.gpu, "cores": os.cpu_count() or 1},
        "evidence": evidence,
    }


def _describe_batching(config: Config) -> dict[str, Any]:
    """Return the token limits of `Predictor.submit` and of a call with a list. Only a load cell has measured one."""
    max_tokens = resolve_max_tokens(config.max_batch_tokens, config.device, config.threads, config.is_generation)
    list_max_tokens = max_tokens if config.request_rate else 0
    return {"is_packed": config.is_packed, "max_tokens": max_tokens, "list_max_tokens": list_max_tokens}


def _write_files(
    bundle_directory: Path,
    prepared: PreparedTask,
    row: Row,
    settings: dict[str, Any],
    workers: WorkerManager,
    notify: Listener,
) -> dict[str, Any]:
    """Write and verify the bundle's files. Return `settings` with the engine, model and file entries added."""
    job, entry, sweep = replace(prepared.job, serving=True), prepared.entry, prepared.task.sweep
    assert entry.bundler
    bundle_directory.mkdir()
    with contextlib.closing(ArtifactResolver(workers, lambda message: notify(Activity(message)))) as resolver:
        pipeline_directory = resolver.get_artifact(steps.make_pipeline_step(job.model), sweep).directory
        fixed_shape = job.model.fixed_shape or resolver.get_model_info(replace(job.model, stage=""), sweep).fixed_sizes
    # With --data, -s is the window length that was scored. A prompt is limited only by the model.
    max_tokens = row.shape.sequence_length if row.config.data and not row.config.is_generation else 0
    options = PipelineOptions(max_tokens, row.config.prompts, *fixed_shape)
    [reference] = prepared.references.values()
    input_names = list(StoredExamples(reference.directory)[0].inputs)
    with workers.open_worker(steps.TORCH_PRELOAD, sweep.timing.timeout) as worker:
        contents = worker.call_function(
            write_pipeline_files, bundle_directory, bundle_directory.parent, pipeline_directory, options, input_names
        )
    with workers.open_worker(entry.preload, sweep.timing.timeout) as worker:
        engine_settings = worker.call_function(call_by_name, entry.bundler.writer, job, bundle_directory)
        start_token = contents.model_settings.get("start_token")
        outputs = worker.call_function(_compute_outputs, job, contents.inputs, start_token)
    shutil.copyfile(entry.bundler.runtime, bundle_directory / RUNTIME_FILENAME)
    distribution = entry.library if job.config.device == Device.CPU else find_distribution(entry.library)
    requirements = [
        f"{name}=={get_library_version(name).partition('+')[0]}\n" for name in (distribution, *contents.libraries)
    ]
    (bundle_directory / "requirements.txt").write_text("".join(requirements))
    engine_settings |= {"name": job.config.engine, "threads": job.config.threads, "outputs": list(job.output_names)}
    # Only an ONNX graph's session selects its outputs by name. `Predictor` fetches none that its task does not read.
    if contents.output_names and entry.supports_onnx_files:
        outputs = {name: outputs[name] for name in contents.output_names}
        contents.model_settings["outputs"] = list(outputs)
    verification.save_example(bundle_directory, contents.inputs, outputs)
    file_names = sorted([README_FILENAME, *(file.name for file in bundle_directory.iterdir())])
    settings = settings | {"engine": engine_settings, "model": contents.model_settings, "files": file_names}
    _save_settings(bundle_directory, settings)
    verification.verify_bundle(bundle_directory, contents.rows, sweep.timing.timeout)
    return settings


def _save_settings(bundle_directory: Path, settings: dict[str, Any]) -> None:
    (bundle_directory / SETTINGS_FILENAME).write_text(json.dumps(settings, indent=2, ensure_ascii=False), "utf-8")


def _compute_outputs(job: Job, inputs: dict[str, Any], start_token: int | None) -> dict[str, Any]:
    engine = registry.open_engine(job)
    if isinstance(engine, Generator):
        return {"logits": decoding.compute_check_logits(engine, inputs, start_token)}
    return engine.run_inference(inputs)
