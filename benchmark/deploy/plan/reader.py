"""Parsing of a plan file, and comparison of its target with this host."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from benchmark.core.config import CONFIG_COLUMNS, PROBLEM_FIELDS, Config
from benchmark.core.errors import UsageError, format_one_line
from benchmark.core.redaction import RedactedString
from benchmark.core.status import Status
from benchmark.deploy.plan.setups import ModelSetup
from benchmark.engines import registry
from benchmark.measure import host
from benchmark.results.aggregation import get_hardware_columns
from benchmark.results.migrations import matches_plan_checkpoint, redact_plan_config
from benchmark.workloads.base import Workload
from exporters.models.layout import is_onnx_file
from exporters.spec import Shape

PLAN_FORMAT_VERSION = 1
USE_VALUES = ("whole", "parts")


@dataclass(frozen=True)
class PlanChoice:
    """The setup that a plan selects for one shape."""

    setup: ModelSetup
    shape: Shape
    evidence: dict[str, Any]
    target: dict[str, Any]
    data: str = ""
    """The `--data` source that it was measured on, if any. Such a choice accepts batches of any length."""

    @property
    def tolerance(self) -> float:
        config = self.setup.max_tolerance_config
        tolerance = self.evidence.get("tolerance", config.tolerance)
        # A choice from `--data` is checked on other inputs than those that it was measured on.
        return config.deployment_tolerance if self.data and tolerance == config.tolerance else tolerance

    def check_outputs(self, workload: Workload) -> float | None:
        """Return the relative error of `workload` on this host. Raise UsageError if its outputs mismatch."""
        accuracy, mismatch = workload.check(self.tolerance, thorough=True)
        if mismatch:
            raise UsageError(f"the plan gives wrong outputs on this host at {self.shape}: {mismatch}")
        return accuracy.relative_error


def read_plan(path: Path) -> dict[str, Any]:
    try:
        plan = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except yaml.YAMLError:
        plan = None
    if not (isinstance(plan, dict) and isinstance(plan.get("format"), int) and isinstance(plan.get("choices"), list)):
        raise UsageError(f"{path} is not a plan: pass a file written by `recommend --plan`")
    if plan["format"] > PLAN_FORMAT_VERSION:
        raise UsageError(
            f"{path} has format {plan['format']}, and this release reads up to {PLAN_FORMAT_VERSION}: upgrade it"
        )
    return plan


def select_choices(plan: Mapping[str, Any], use: str | None, filters: Mapping[str, Any]) -> list[PlanChoice]:
    """Return the choices for one model on one host. `filters` maps Config fields, Shape fields or `host` to values."""
    if use not in (None, *USE_VALUES):
        raise UsageError(f"use must be {' or '.join(USE_VALUES)}, not {use!r}")
    try:
        choices = [
            _parse_choice(entry, variant)
            for entry in plan["choices"]
            if _is_usable(entry, variant := use or entry["use"])
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"the plan is malformed ({format_one_line(repr(error))}): write it again") from error
    if choices and (unknown_names := sorted(filters.keys() - _get_filter_values(choices[0]).keys())):
        raise UsageError(f"load_plan has no option {unknown_names[0]}")
    choices = [
        choice
        for choice in choices
        if all(_get_filter_values(choice)[name] == value for name, value in filters.items())
    ]
    if not choices:
        requested = ", ".join(
            f"{name}={value!r}" for name, value in {"use": use, **filters}.items() if value is not None
        )
        raise UsageError(f"the plan has no choice with {requested}" if requested else "the plan has no choice")
    choices = [choice for choice in choices if not get_hardware_differences(choice.target)] or choices
    for name in (*PROBLEM_FIELDS, "host"):
        if len(values := dict.fromkeys(repr(_get_filter_values(choice)[name]) for choice in choices)) > 1:
            raise UsageError(f"the plan has several values of {name}: pass {name}={' or '.join(values)}")
    return choices


def _is_usable(entry: Mapping[str, Any], variant: str | None) -> bool:
    return variant in USE_VALUES and variant in entry and entry[variant].get("status", Status.OK) == Status.OK


def _get_filter_values(choice: PlanChoice) -> dict[str, Any]:
    config, extra_values = choice.setup.config, {"host": choice.target["host"], "data": choice.data}
    return config.to_dict() | choice.shape._asdict() | extra_values | {"model_name": config.model}


def _parse_choice(entry: Mapping[str, Any], variant: str) -> PlanChoice:
    variant_entry, model_fields = entry[variant], entry["model"]

    def create_config(settings: dict[str, Any]) -> Config:
        config = _parse_config(model_fields | settings)
        return resolve_local_model_name(config, entry["target"]["checkpoint"]).reset_data_fields()

    parts = [
        create_config(part["config"] | {"component": name})
        for name, part in variant_entry.get("components", {}).items()
    ]
    setup = ModelSetup(create_config(variant_entry["config"]), tuple(part for part in parts if not part.is_eager))
    target = {name: entry["target"][name] for name in ("host", "cpu", "gpu", "checkpoint", "versions")}
    shape, evidence = Shape(entry["batch_size"], entry["sequence_length"]), dict(variant_entry["evidence"])
    return PlanChoice(setup, shape, evidence, target, model_fields.get("data", ""))


def resolve_local_model_name(config: Config, checkpoint: str) -> Config:
    """Prefix the model name with `./` if `checkpoint` identifies a local directory, so it is not read as a hub ID."""
    name = config.model_name
    if not checkpoint.startswith("sha256:") or name.startswith((".", "~")) or is_onnx_file(name):
        return config
    return replace(config, model_name=RedactedString.from_values(name, os.path.join(os.curdir, name)))  # noqa: PTH118


def _parse_config(values: dict[str, Any]) -> Config:
    for name, value in values.items():
        value_type = str if isinstance(value, RedactedString) else type(value)
        if name not in CONFIG_COLUMNS or value_type is not CONFIG_COLUMNS[name].kind:
            raise UsageError(f"the plan has a setting that is not valid: {name}: {value!r}")
    registry.get_entry(values["engine"])
    return Config.from_dict(redact_plan_config(values))


def get_hardware_differences(target: Mapping[str, Any]) -> list[str]:
    """Describe how this host differs from `target["cpu"]` and `target["gpu"]`, which lists all of that host's GPUs."""
    local_hardware = get_hardware_columns(host.describe_host())
    pairs = {"CPU": (local_hardware["cpu"], target["cpu"]), "GPU": (local_hardware["host_gpus"], target["gpu"])}
    return [
        f"the {device_type} is {actual or 'none'}, not {expected or 'none'}"
        for device_type, (actual, expected) in pairs.items()
        if actual != expected
    ]


def get_target_differences(choice: PlanChoice, checkpoint: str) -> list[str]:
    """Describe how this host and `checkpoint` differ from `choice.target`, ignoring the host name."""
    differences, versions = get_hardware_differences(choice.target), host.get_versions()
    configs = (choice.setup.config, *choice.setup.parts)
    used_libraries = {"torch", "transformers", *(registry.get_entry(config.engine).library for config in configs)}
    for name, expected_version in choice.target["versions"].items():
        if name in used_libraries and versions.get(name) != expected_version:
            differences.append(f"{name} is {versions.get(name, 'missing')}, not {expected_version}")
    if choice.setup.config.threads > host.count_usable_cores():
        differences.append(f"{choice.setup.config.threads} threads are planned for {host.count_usable_cores()} cores")
    if choice.target["checkpoint"] and not matches_plan_checkpoint(choice.target["checkpoint"], checkpoint):
        differences.append("the model's files have changed")
    return differences
