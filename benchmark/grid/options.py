"""The complete set of options: the core groups, and those of the engines and workloads."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from benchmark.core.errors import UsageError, format_suggestion
from benchmark.core.options import Options, get_option_fields
from benchmark.core.sweep import CORE_GROUPS, Sweep
from benchmark.engines import registry
from benchmark.engines.registry import EngineSelection
from benchmark.workloads.registry import get_workloads

LOCATION_OPTIONS = ("output_dir", "record", "resume", "dry_run")
"""The options that determine whether a run creates a record, and where."""


def get_option_groups() -> list[type[Options]]:
    """Return all option group classes. Raise UsageError if two declare the same option name."""
    owners: list[Any] = [*registry.get_entries().values(), *get_workloads().values()]
    groups = list(dict.fromkeys(chain([EngineSelection], CORE_GROUPS, *(owner.options for owner in owners))))
    names = [option_field.name for group in groups for option_field in get_option_fields(group)]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise UsageError(
            f"a plug-in declares --{duplicates[0]}, which already exists: rename it, or uninstall the plug-in"
        )
    return groups


def build_sweep(values: Mapping[str, Any]) -> Sweep:
    """Build a validated Sweep from `values`, which maps long flag names to values. None values are ignored."""
    values_by_group: dict[type[Options], dict[str, Any]] = {group: {} for group in get_option_groups()}
    group_by_option = {field.name: group for group in values_by_group for field in get_option_fields(group)}
    unsupported_flags = {name: reason for group in values_by_group for name, reason in group.unsupported_flags.items()}
    for name, value in values.items():
        if name in unsupported_flags:
            raise UsageError(f"--{name} is not supported: {unsupported_flags[name]}")
        if name not in group_by_option:
            raise UsageError(f"unknown option {name}{format_suggestion(name, group_by_option)}")
        if value is not None:
            values_by_group[group_by_option[name]][name] = value
    groups: dict[type[Options], Any] = {group: group(**options) for group, options in values_by_group.items()}
    model, dataset, compute, grid, timing, output, run = map(groups.pop, CORE_GROUPS)
    sweep = Sweep(model, dataset, compute, grid, timing, output, run, extensions=tuple(groups.values()))
    engine_names = sweep.get_options(EngineSelection).get_engine_names()
    applicable_groups = {group for name in engine_names for group in registry.get_entry(name).options}
    for options_group in sweep.groups:
        options_group.check_conflicts(sweep, type(options_group) in applicable_groups)
    return sweep
