"""The command `python -m benchmark doctor`."""

import math
import time
from pathlib import Path

from benchmark.cli.flags import add_flags
from benchmark.cli.parser import CommandParser
from benchmark.core.config import Config
from benchmark.core.errors import UsageError, format_count
from benchmark.engines import registry
from benchmark.execution.build.availability import PROBE_TIMEOUT_SECONDS, AvailabilityChecker
from benchmark.execution.workers.cell_runner import get_server_version
from benchmark.execution.workers.failures import WorkerError
from benchmark.execution.workers.manager import WorkerManager
from benchmark.grid.expand import expand_tasks
from benchmark.grid.options import build_sweep
from benchmark.measure import gpu, health, host
from exporters.cache import prune, usage
from exporters.cache.versions import get_library_version

DESCRIPTION = "Tries every engine and provider in a worker, and reports on this host and the artifact cache."
SECONDS_PER_DAY = 86_400


def main(arguments: list[str]) -> int:
    parser = CommandParser("doctor", DESCRIPTION)
    parser.add_argument("-e", "--engines", nargs="+", default=["all"], metavar="ENGINE", help="try only these")
    add_flags(parser, lambda name: name in ("device_id", "onnx_dir", "verbose") or name.endswith("_url"))
    parser.add_argument("--prune", type=float, metavar="DAYS", help="only remove artifacts unused for this many days")
    parser.add_argument(
        "--release_missing_plans",
        action="store_true",
        help="only stop keeping the artifacts of plans that are no longer where they were saved or loaded",
    )
    options = vars(parser.parse_args(arguments))
    days, releases_plans = options.pop("prune"), options.pop("release_missing_plans")
    if days is not None and not 0 <= days < math.inf:
        raise UsageError(f"--prune takes 0 or more days, not {days:g}")
    options |= {"models": ["trial"], "batch_sizes": [0]}
    sweep = build_sweep(options)
    cache_directory = Path(sweep.run.onnx_dir)
    prune.restrict_legacy_artifacts(cache_directory)
    if releases_plans:
        _release_missing_plans(cache_directory)
    if days is not None:
        _prune_cache(cache_directory, days)
    if releases_plans or days is not None:
        print(f"cache: {_describe_cache(cache_directory)}")
        return 0
    for name, value in (_describe_host() | {"cache": _describe_cache(cache_directory)}).items():
        print(f"{name + ':':<14}{value}")
    # Check before this command's workers add load to the host.
    warnings = [
        health.check_cpu_load(),
        *(entry.get_host_warning() for entry in registry.get_entries().values()),
        health.check_gpu_throttling(),
    ]
    for warning in filter(None, warnings):
        print(f"{'warning:':<14}{warning}")
    print()
    with WorkerManager(sweep.output.verbose) as workers:
        for engine in sweep.get_options(registry.EngineSelection).get_engine_names():
            for target, target_options in registry.get_entry(engine).get_probe_targets().items():
                task, *_ = expand_tasks([build_sweep(options | target_options | {"engines": [engine]})])
                availability, detail = _probe_availability(task.config, workers)
                print(f"{engine:<15} {target:<9} {availability:<12} {detail}", flush=True)
    return 0


def _describe_host() -> dict[str, str]:
    details = host.describe_host()
    return {
        "system": f"{details['system']}, {details['memory_gb']} GB",
        "cpu": details["cpu"],
        "cpu features": " ".join(details["cpu_features"]) or "none known",
        "usable cores": str(details["cores"]),
        "NVIDIA GPUs": ", ".join(details["gpus"]) or f"none: {gpu.get_driver_error() or 'the driver lists none'}",
    }


def _probe_availability(config: Config, workers: WorkerManager) -> tuple[str, str]:
    """Return "available" and the library's or server's version, or "unavailable" and the reason."""
    if trial_error := AvailabilityChecker(workers).probe_engine(config):
        return "unavailable", str(trial_error)
    if not config.is_remote:
        return "available", get_library_version(registry.get_entry(config.engine).library)
    try:
        with workers.open_worker((), PROBE_TIMEOUT_SECONDS) as worker:
            return "available", worker.call_function(get_server_version, config)
    except WorkerError as error:
        return "unavailable", str(error)


def _describe_cache(cache_directory: Path) -> str:
    entries = list(prune.iter_cache_entries(cache_directory))
    hint = "; --prune DAYS removes artifacts unused for DAYS days" if entries else ""
    return f"{_format_artifact_total(entries)} in {cache_directory}{hint}"


def _prune_cache(cache_directory: Path, days: float) -> None:
    cutoff_time = time.time() - days * SECONDS_PER_DAY
    print(f"removed {_format_artifact_total(prune.prune_cache(cache_directory, cutoff_time))}")
    if kept_entries := [entry for entry in prune.iter_cache_entries(cache_directory) if entry.last_use <= cutoff_time]:
        print(f"kept {_format_artifact_total(kept_entries)} for running jobs and saved plans")
    for plan_path in dict.fromkeys(usage.find_missing_plans(cache_directory).values()):
        print(f"the plan {plan_path} was moved, edited or deleted: --release_missing_plans releases its artifacts")


def _release_missing_plans(cache_directory: Path) -> None:
    missing_plans = usage.find_missing_plans(cache_directory)
    for pin_file in missing_plans:
        pin_file.unlink(missing_ok=True)
    print(f"released the artifacts of {format_count(len(set(missing_plans.values())), 'missing plan')}")


def _format_artifact_total(entries: list[prune.CachedArtifact]) -> str:
    return f"{format_count(len(entries), 'artifact')} ({sum(entry.size_bytes for entry in entries) / 1e6:,.1f} MB)"
