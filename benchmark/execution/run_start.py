"""The start of a run. Its record is created first, so that a run that is refused or killed early leaves a trace."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmark.core.errors import UsageError
from benchmark.core.sweep import OutputOptions, Sweep
from benchmark.grid.expand import expand_tasks
from benchmark.grid.tasks import Task
from benchmark.results.output_files import OutputFiles
from benchmark.results.record import Record, has_run_header, remove_empty_record

INVALID_OPTIONS = "its options are invalid"
UNWRITABLE_OUTPUT = "it cannot write an output file"
INVALID_INPUT = "its options or its data are invalid"
UNAVAILABLE = "an engine, a device, the cache, the cores or the cluster is unavailable"
"""The reasons of a `refusal` event. The error message is not stored, because it can quote a secret or the data."""


def expand_dry_run(sweeps: Sequence[Sweep]) -> list[Task]:
    """Return the Tasks that `sweeps` would measure. Nothing is written."""
    if sweeps[0].run.resume:
        raise UsageError("--dry_run cannot be used with --resume")
    for sweep in sweeps:
        sweep.model.check_models()
    return expand_tasks(sweeps)


def open_record(sweeps: Sequence[Sweep]) -> tuple[Record, Sequence[Sweep]]:
    """Create the record of `sweeps`, or reopen that of `--resume`. Return it with the Sweeps to run."""
    if sweeps[0].run.resume:
        from benchmark.execution.resume import reopen_record

        return reopen_record(sweeps)
    output = sweeps[0].output
    with record_early_refusal(output.get_non_default_values, UNWRITABLE_OUTPUT):
        if output.record:
            remove_empty_record(Path(output.record))
        OutputFiles.from_options(output).validate_paths()
        return Record.create_new(sweeps), sweeps


@contextlib.contextmanager
def record_refusal(record: Record, reason: str) -> Iterator[None]:
    """Append a `refusal` event if the body raises UsageError, unless `record` has the cells of an earlier attempt."""
    try:
        yield
    except UsageError:
        if not record.run_state.cells and not record.run_state.hosts:
            with contextlib.suppress(OSError):  # The UsageError is the one to report.
                record.append_refusal(reason)
        raise


@contextlib.contextmanager
def record_early_refusal(
    read_options: Callable[[], Mapping[str, Any] | None], reason: str = INVALID_OPTIONS
) -> Iterator[None]:
    """Write a record with only a `refusal` event if the body raises before the run has a record.

    `read_options` returns the unvalidated options, or None if they do not determine a results directory. Only a
    directory that already has a record gets one: `compare` passes no other, and a typo must not create directories.
    """
    try:
        yield
    except Exception:
        with contextlib.suppress(UsageError, OSError):  # The body's error is the one to report.
            if directory := _find_results_directory(read_options()):
                with Record.create_new([], OutputOptions(output_dir=str(directory))) as record:
                    record.append_refusal(reason)
        raise


def _find_results_directory(options: Mapping[str, Any] | None) -> Path | None:
    if options is None or options.get("dry_run") or options.get("resume"):
        return None
    output = OutputOptions(**{name: options[name] for name in ("output_dir", "record") if options.get(name)})
    directory = Path(output.record).parent if output.record else Path(output.output_dir)
    has_record = any(path.is_file() and has_run_header(path) for path in directory.glob("*.jsonl"))
    return directory if has_record else None
