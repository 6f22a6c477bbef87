"""`--resume`: reopening an unfinished record, and checking that its options, data and hosts are unchanged."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmark.core.errors import UsageError
from benchmark.core.redaction import RedactedString, get_unredacted, is_digest, needs_secret, restore_secret
from benchmark.core.sweep import Sweep, normalize_model_name
from benchmark.grid.options import build_sweep
from benchmark.grid.tasks import Task
from benchmark.measure import host
from benchmark.results.record import Record
from benchmark.results.run_state import Event, RunState

OVERRIDABLE_OPTIONS = ("resume", "verbose", "format", "timeout", "cluster", "cache_limit_gb")
"""The options that do not affect what is measured."""


def reopen_record(requested_sweeps: Sequence[Sweep]) -> tuple[Record, list[Sweep]]:
    """Return the record named by `requested_sweeps[0].run.resume`, and the Sweeps stored in it."""
    requested = requested_sweeps[0]
    with contextlib.ExitStack() as on_failure:
        record = on_failure.enter_context(Record.open_existing(Path(str(requested.run.resume))))
        header = record.run_state.header
        if not header["sweeps"]:
            raise UsageError(f"{requested.run.resume} is of a refused run, and stores no options: start a new run")
        stored_sweeps = [build_sweep(values) for values in header["sweeps"]]
        # A format 1 record stores model directory paths without normalization.
        models = tuple(
            dict.fromkeys(normalize_model_name(get_unredacted(name)) for name in stored_sweeps[0].model.models)
        )
        stored_options = stored_sweeps[0].get_non_default_values() | {"models": models}
        for name, value in requested.get_non_default_values().items():
            if name not in OVERRIDABLE_OPTIONS and value != stored_options.get(name):
                raise UsageError(f"--resume takes its options from the record, so --{name} cannot change")
        if Path(header["folder"]) != Path.cwd():
            raise UsageError(f"this run's paths are relative to {header['folder']}: resume it from there")
        if not stored_sweeps[0].run.cluster:
            if requested.run.cluster:
                raise UsageError("this run began on one host, so it cannot be resumed with --cluster")
            _require_same_host(record.run_state.hosts.values(), host.describe_host(), host.get_versions())
        overrides = {
            name: value for name, value in requested.get_non_default_values().items() if name in OVERRIDABLE_OPTIONS
        }
        if record.run_state.configs:
            overrides["overwrite"] = False
        sweeps = [
            build_sweep(_restore_secrets(sweep.get_non_default_values() | overrides, requested_sweeps))
            for sweep in stored_sweeps
        ]
        on_failure.pop_all()
    return record, sweeps


def require_same_data(run_state: RunState, tasks: Sequence[Task]) -> None:
    fingerprints = {dataset.fingerprint for task in tasks for dataset in (task.dataset, task.calibration) if dataset}
    for config in run_state.configs.values():
        if not {config.data_id, config.calibration_id} <= fingerprints | {""}:
            raise UsageError(f"{config.data or '--calibration_data'} has changed since this run began: start a new run")


def _restore_secrets(options: dict[str, Any], requested_sweeps: Sequence[Sweep]) -> dict[str, Any]:
    """Restore the secrets that the record redacts, from the options passed with `--resume` or from the environment."""

    def restore_value(name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(restore_value(name, element) for element in value)
        if not isinstance(value, str) or not (needs_secret(name) or is_digest(value)):
            return value
        for sweep in requested_sweeps:
            requested_value = sweep.get_non_default_values().get(name)
            for candidate in requested_value if isinstance(requested_value, tuple) else [requested_value]:
                if isinstance(candidate, RedactedString) and candidate == value:
                    return candidate
        return restore_secret(name, value)

    return {name: restore_value(name, value) for name, value in options.items()}


def require_same_cluster_host(host_events: list[Event], details: dict[str, Any], versions: dict[str, str]) -> None:
    """Require that a host in `host_events` is unchanged, and a new host has the library versions of one of them."""
    same_name_events = [event for event in host_events if event["details"]["name"] == details["name"]]
    if same_name_events or not any(event["versions"].items() <= versions.items() for event in host_events):
        _require_same_host(
            same_name_events or [event | {"details": details} for event in host_events], details, versions
        )


def _require_same_host(host_events: Iterable[Event], details: dict[str, Any], versions: dict[str, str]) -> None:
    """Raise UsageError if a recorded value differs. A library that the record does not list measured none of it."""
    for event in host_events:
        recorded, current = event["details"] | event["versions"], details | versions
        if differences := [
            f"{key} was {recorded.get(key)}, is {current.get(key)}"
            for key in recorded
            if recorded.get(key) != current.get(key)
        ]:
            raise UsageError(
                f"--resume would mix incomparable measurements ({'; '.join(differences)}): start a new run"
            )
