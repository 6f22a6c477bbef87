"""The registry of built-in and plug-in workloads."""

from dataclasses import replace

from benchmark.core.config import FORWARD, GENERATE, Config
from benchmark.core.errors import UsageError
from benchmark.core.options import serialize_combinations
from benchmark.core.plugins import load_plugins
from benchmark.core.sweep import Sweep
from benchmark.workloads.base import Workload
from benchmark.workloads.dataset_workload import DatasetForward
from benchmark.workloads.forward import Forward
from benchmark.workloads.generate import DatasetGenerate, Generate

BUILTIN_WORKLOADS: dict[str, type[Workload]] = {FORWARD: Forward, GENERATE: Generate}
DATASET_WORKLOADS: dict[str, type[Workload]] = {FORWARD: DatasetForward, GENERATE: DatasetGenerate}
"""The variants of the built-in workloads for `--data`."""


def get_workloads() -> dict[str, type[Workload]]:
    return load_plugins("workloads", Workload) | BUILTIN_WORKLOADS


def get_workload(name: str) -> type[Workload]:
    if (workload_class := BUILTIN_WORKLOADS.get(name) or get_workloads().get(name)) is None:
        raise UsageError(f"the workload {name} is not installed: install its plug-in")
    return workload_class


def get_config_workload(config: Config) -> type[Workload]:
    return DATASET_WORKLOADS[config.workload] if config.data else get_workload(config.workload)


def expand_workload_configs(config: Config, sweep: Sweep) -> list[Config]:
    """Return one Config per option combination of each workload that `sweep` selects.

    If it selects none, return `[config]`, which is a forward pass.
    """
    expanded = []
    for name, workload_class in get_workloads().items():
        groups = [sweep.get_options(group_type) for group_type in workload_class.options]
        if any(group.get_non_default_values() for group in groups):
            if config.data and name not in DATASET_WORKLOADS:
                raise UsageError(f"the workload {name} generates its own inputs, so it cannot take --data")
            expanded += [
                replace(config, workload=name, workload_options=options_json, speculative_tokens=draft_length)
                for options_json in serialize_combinations(groups)
                for draft_length in (sweep.grid.speculative_tokens if name == GENERATE else (0,))
            ]
    return expanded or [config]
