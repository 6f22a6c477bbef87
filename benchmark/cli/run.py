"""The default command, `python -m benchmark [FLAGS]`."""

import contextlib
import shlex
import sys
from collections.abc import Sequence

from benchmark.cli.flags import FlagHelpFormatter, add_flags, parse_output_flags
from benchmark.cli.parser import COMMANDS, CommandParser
from benchmark.core.config import format_label
from benchmark.core.errors import UsageError, format_count, format_one_line
from benchmark.core.status import Status
from benchmark.core.sweep import Sweep
from benchmark.execution.run_start import expand_dry_run, open_record, record_early_refusal
from benchmark.grid.options import build_sweep
from benchmark.results.row import PERCENTILE_COLUMNS, Row, describe_sample_requirement

DESCRIPTION = "Times transformer models on several engines, and checks every output against PyTorch."
EPILOG = "\n".join(
    [
        "other commands, each with its own --help:",
        *(f"  {name:<11}{summary}" for name, summary in COMMANDS.items()),
        "",
        "exit codes: 0 measured, 1 a cell failed, mismatched or regressed, 2 bad usage or a missing device,",
        "3 a cell was disturbed or the baseline comparison was inconclusive, 130 interrupted",
    ]
)


def main(arguments: list[str]) -> int:
    # Neither a mistyped command nor a single mistyped flag, such as --hlep, is an attempt to measure.
    is_run_attempt = len(arguments) > 1 and arguments[0].startswith("-")
    with record_early_refusal(lambda: parse_output_flags(arguments) if is_run_attempt else None):
        parser = CommandParser(
            "", DESCRIPTION, usage="%(prog)s [FLAGS]", epilog=EPILOG, formatter_class=FlagHelpFormatter
        )
        add_flags(parser)
        sweep = build_sweep(vars(parser.parse_args(arguments)))
    return run_sweeps([sweep])


def run_sweeps(sweeps: Sequence[Sweep]) -> int:
    """Execute `sweeps`, print the results, and return the exit code."""
    if sweeps[0].run.dry_run:
        return _list_cells(sweeps)
    record, sweeps = open_record(sweeps)  # Before the slow imports below.
    with record:
        from benchmark.execution.runner import measure_run
        from benchmark.report import json_document, phoronix, terminal
        from benchmark.report.progress import ProgressDisplay

        with ProgressDisplay() as progress:
            outcome = measure_run(record, sweeps, progress)
    if outcome.sweep.output.format == "table":
        terminal.print_results(outcome.rows)
        terminal.print_profiles(outcome.run_state)
    elif outcome.sweep.output.format == "json":
        json_document.print_document(outcome.run_state, outcome.rows)
    else:
        phoronix.print_results(outcome.run_state, outcome.rows)
    if note := _describe_blank_percentiles(outcome.rows):
        print(note, file=sys.stderr)
    print("\nWrote " + "\n      ".join(map(str, outcome.written_paths)), file=sys.stderr)
    if isinstance(outcome.stop_error, UsageError):
        raise outcome.stop_error
    if outcome.stop_error:
        interrupted = isinstance(outcome.stop_error, KeyboardInterrupt)
        cause = "Interrupted" if interrupted else f"error: {format_one_line(outcome.stop_error)}"
        record_path = shlex.quote(str(outcome.files.record))
        print(f"{cause}. To finish: python -m benchmark --resume {record_path}", file=sys.stderr)
        return 130 if interrupted else 1
    status_code = get_exit_code({row.status for row in outcome.rows if not row.config.environment})
    if outcome.sweep.timing.baseline_python:
        exit_codes = status_code, _compare_with_baseline(outcome.rows, outcome.sweep)
        return 1 if 1 in exit_codes else max(exit_codes)
    return status_code


def _describe_blank_percentiles(rows: list[Row]) -> str:
    """Return a note on the highest percentile, if a timed row has too few samples for it, or else ""."""
    *_, name = PERCENTILE_COLUMNS
    blank_count = sum(row.is_timed and row[name] is None for row in rows)
    if not blank_count:
        return ""
    return f"note: {format_count(blank_count, 'cell')} with a blank percentile; {describe_sample_requirement(name)}"


def _compare_with_baseline(rows: list[Row], sweep: Sweep) -> int:
    from benchmark.analysis.compare.comparison import Comparison
    from benchmark.analysis.compare.pairs import match_environments
    from benchmark.report import comparison

    result = Comparison.from_pairs(match_environments(rows), sweep.timing.threshold)
    with contextlib.redirect_stdout(sys.stdout if sweep.output.format == "table" else sys.stderr):
        print()
        comparison.print_comparison(result)
    return result.exit_code


def get_exit_code(statuses: set[Status]) -> int:
    if any(status.is_failure for status in statuses):
        return 1
    if Status.DISTURBED in statuses:
        return 3
    return 0 if any(status.is_usable or status is Status.OVERLOADED for status in statuses) else 1


def _list_cells(sweeps: Sequence[Sweep]) -> int:
    tasks = expand_dry_run(sweeps)
    for task in tasks:
        config_label = format_label(task.config, excluded_fields=())
        print("\n".join(f"{config_label} {shape}" for shape in task.shapes))
    print(f"{sum(len(task.shapes) for task in tasks)} cells in {len(tasks)} Configs", file=sys.stderr)
    return 0
