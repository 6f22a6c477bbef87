"""Serialization of decisions as a plan: a YAML file with each choice, its evidence and its target."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from benchmark.analysis.limits import Limits
from benchmark.analysis.recommend import EVIDENCE_COLUMNS, Decision
from benchmark.core.config import PROBLEM_FIELDS, Config
from benchmark.core.errors import UsageError
from benchmark.core.events import Listener
from benchmark.core.sweep import Sweep
from benchmark.deploy.plan.combinations import (
    FULL_MODEL_FIELDS,
    PartCombination,
    group_parts_by_model,
    measure_combinations,
)
from benchmark.deploy.plan.measurement import measure_setups
from benchmark.deploy.plan.reader import PLAN_FORMAT_VERSION, get_hardware_differences, read_plan
from benchmark.deploy.plan.setups import get_undeployable_reason
from benchmark.execution.build.cache_limit import open_caches
from benchmark.execution.workers.manager import WorkerManager
from benchmark.grid.options import build_sweep
from benchmark.results.file_io import open_for_replace, require_writable
from benchmark.results.grouping import get_row_key
from benchmark.results.ratios import compute_latency_ratio
from benchmark.results.row import Row
from exporters.cache.store import sanitize_filename
from exporters.cache.usage import pin_plan_artifacts, release_replaced_plan

LOADING_OPTIONS = ("onnx_dir", "cache_dir", "trust_remote_code")


def write_plan(
    file: str | os.PathLike[str],
    decisions: Sequence[Decision],
    limits: Limits,
    notify: Listener = lambda _: None,
    **loading_options: Any,
) -> dict[str, Any]:
    """Write the plan to `file` and return it. If a model has results for its parts, time their combination first."""
    path = Path(file).expanduser()
    sweep = create_loading_sweep(decisions, loading_options)
    if not any(decision.choice for decision in decisions):
        raise UsageError(f"nothing is recommended, so {path} is not written")
    reasons = [get_undeployable_reason(decision.config) for decision in decisions]
    decisions = [
        replace(decision, choice=None, reason=reason) if reason else decision
        for decision, reason in zip(decisions, reasons)
    ]
    if not any(decision.choice for decision in decisions):
        raise UsageError(f"{max(reasons)}, so {path} is not written")
    if path.is_file() and path.stat().st_size:
        read_plan(path)  # Raises unless the existing file is a plan, so that no other file is overwritten.
    require_writable(path, "the plan")

    cache_directory = Path(sweep.run.onnx_dir).absolute()
    with open_caches(filter(Path.is_dir, [cache_directory])):  # Results from another host have no cache here.
        entries, part_rows = _create_entries(decisions, limits, sweep, notify)
        plan = {
            "format": PLAN_FORMAT_VERSION,
            "limits": limits.to_dict(),
            "onnx_dir": str(cache_directory),
            "choices": entries,
        }
        with release_replaced_plan(cache_directory, path), open_for_replace(path) as stream:
            yaml.safe_dump(plan, stream, sort_keys=False, allow_unicode=True, width=120)
        chosen_rows = [*(decision.choice for decision in decisions if decision.choice), *part_rows]
        pin_plan_artifacts(cache_directory, path, "saved", _iter_artifact_directories(chosen_rows, cache_directory))
    return plan


def _create_entries(
    decisions: Sequence[Decision], limits: Limits, sweep: Sweep, notify: Listener
) -> tuple[list[dict[str, Any]], list[Row]]:
    """Return the plan's `choices`, and the rows of the parts that they combine."""
    full_model_decisions = [decision for decision in decisions if not decision.config.component]
    entries = [_create_entry(full_model) for full_model in full_model_decisions]
    parts_by_model = group_parts_by_model(decisions)
    decision_groups = {}
    for index, full_model in enumerate(full_model_decisions):
        if not (parts := parts_by_model.get(get_row_key(full_model.rows[0], FULL_MODEL_FIELDS))):
            continue
        if limits.metric or limits.is_throughput_objective:
            entries[index]["reason"] += "; parts were not combined: that is done for latency only"
        elif get_hardware_differences(get_target(full_model.rows[0])):
            entries[index]["reason"] += "; parts were not combined: they were measured on other hardware"
        else:
            decision_groups[index] = full_model, parts
    with WorkerManager() as workers:
        measure = partial(measure_setups, sweep=sweep, workers=workers, notify=notify)
        combinations = measure_combinations(decision_groups, limits, measure)
    for index in decision_groups:
        if index in combinations:
            entries[index] |= _serialize_combination(entries[index], combinations[index], limits)
        else:
            entries[index]["reason"] += "; parts were not combined: none beats eager in one process"
    return entries, [row for combination in combinations.values() for row in combination.part_rows]


def _iter_artifact_directories(choices: Sequence[Row], cache_directory: Path) -> Iterator[Path]:
    """Yield the artifact directories to keep for `choices`.

    A row names only one graph. If it needs more, such as an encoder, all of its model's current artifacts are kept.
    """
    for row in choices:
        model_directory = cache_directory / sanitize_filename(row.config.model)
        for label in ("description", f"reference_{row.shape}"):
            yield from model_directory.glob(f"*_{label}_*")
        if row.artifact and not row.config.is_generation:
            yield Path(row.artifact).parent
        elif not row.config.is_eager:
            yield from model_directory.glob("[!.]*")


def create_loading_sweep(decisions: Sequence[Decision], loading_options: dict[str, Any]) -> Sweep:
    """Return a Sweep with `loading_options`, a subset of LOADING_OPTIONS. `onnx_dir` defaults to the run's."""
    if unknown_names := sorted(loading_options.keys() - set(LOADING_OPTIONS)):
        raise UsageError(f"unknown option {unknown_names[0]}: a plan takes {', '.join(LOADING_OPTIONS)}")
    return build_sweep(
        loading_options | {"onnx_dir": loading_options.get("onnx_dir") or _find_cache_directory(decisions)}
    )


def _find_cache_directory(decisions: Sequence[Decision]) -> str | None:
    """Return the `--onnx_dir` that the run used, or None if it does not exist on this host."""
    files = (Path(row.artifact) for decision in decisions for row in decision.rows if row.artifact)
    return next((str(file.parents[2]) for file in files if len(file.parents) > 2 and file.parents[2].is_dir()), None)


def _create_entry(decision: Decision) -> dict[str, Any]:
    row = decision.choice or decision.rows[0]
    entry = {
        "model": {name: value for name, value in row.config.get_non_default_values().items() if name in PROBLEM_FIELDS},
        **decision.shape._asdict(),
        "use": "whole" if decision.choice else None,
        "reason": decision.reason,
        "target": get_target(row),
    }
    measured_rows = (("whole", decision.choice), ("eager", decision.eager))
    return entry | {name: _serialize_row(measured_row) for name, measured_row in measured_rows if measured_row}


def get_target(row: Row) -> dict[str, Any]:
    """Return the host, hardware, checkpoint and library versions that `row` was measured with."""
    return {
        "host": row.host,
        "cpu": row.cpu,
        "gpu": row.host_gpus,
        "device": row.config.device,
        "checkpoint": row.checkpoint,
        "versions": row.library_versions,
    }


def _serialize_combination(entry: dict[str, Any], combination: PartCombination, limits: Limits) -> dict[str, Any]:
    """Return the keys that `combination` adds to or replaces in `entry`."""
    timed_with = {
        name: _serialize_row(row)
        for name, row in (("eager", combination.eager_row), ("whole", combination.full_model_row))
        if row
    }
    parts = {
        "config": _serialize_config(combination.setup.config),
        "components": {row.config.component: _serialize_row(row) for row in combination.part_rows},
        "status": combination.row.status.value,
        "evidence": get_evidence(combination.row),
        "timed_with": timed_with,
    }
    if rejection_reason := combination.get_rejection_reason(limits):
        return {
            "reason": f"{entry['reason']}; the combination of parts is not used: {rejection_reason}",
            "parts": parts,
        }
    speedup = compute_latency_ratio(combination.eager_row, combination.row).value
    return {
        "use": "parts",
        "reason": f"the combination of parts runs at {speedup:.2f}x eager, end to end",
        "parts": parts,
    }


def _serialize_row(row: Row) -> dict[str, Any]:
    return {"config": _serialize_config(row.config), "evidence": get_evidence(row)}


def _serialize_config(config: Config) -> dict[str, Any]:
    required_values = config.to_dict(("engine", "device", "precision", "threads"))
    return required_values | {
        name: value for name, value in config.get_non_default_values().items() if name not in PROBLEM_FIELDS
    }


def get_evidence(row: Row) -> dict[str, Any]:
    """Return the non-empty EVIDENCE columns of `row`, with floats rounded to five significant digits."""
    values = {name: row[name] for name in EVIDENCE_COLUMNS if row[name] not in (None, "")}
    return {name: float(f"{value:.5g}") if isinstance(value, float) else value for name, value in values.items()}
