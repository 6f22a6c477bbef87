"""The command `python -m benchmark compare BASELINE... NEW`."""

import os
from pathlib import Path

from benchmark.analysis.compare.settings import DEFAULT_NIGHTS, validate_settings
from benchmark.cli.parser import CommandParser
from benchmark.core.errors import UsageError
from benchmark.core.sweep import DEFAULT_THRESHOLD

DESCRIPTION = """Finds cells that regressed in latency, status, accuracy or fusions. Each argument is a record,
a detail CSV or a directory. Pass one directory twice to compare its latest run with its previous runs.
A regression is reported until it is undone or accepted."""
EPILOG = "exit codes: 0 no regression, 1 a regression, 2 bad usage or nothing to compare, 3 inconclusive"


def add_regression_flags(parser: CommandParser) -> None:
    help_text = f"minimum slowdown to report (default: {DEFAULT_THRESHOLD})"
    parser.add_argument("--threshold", type=float, default=DEFAULT_THRESHOLD, metavar="X", help=help_text)
    help_text = f"maximum number of runs in a baseline (default: {DEFAULT_NIGHTS})"
    parser.add_argument("--nights", type=int, default=DEFAULT_NIGHTS, metavar="N", help=help_text)


def main(arguments: list[str]) -> int:
    parser = CommandParser("compare", DESCRIPTION, epilog=EPILOG)
    parser.add_argument("baseline", nargs="+", type=Path, metavar="BASELINE", help="the baseline results")
    parser.add_argument("new", type=Path, metavar="NEW", help="the results to evaluate")
    add_regression_flags(parser)
    help_text = "also gate on this column, such as peak_memory_mb, and rank the cells by it"
    parser.add_argument("--metric", metavar="NAME", help=help_text)
    help_text = "make the new run the baseline, with its regressions and without its missing cells"
    parser.add_argument("--accept", nargs="?", const="", metavar="REASON", help=help_text)
    parser.add_argument(
        "--format", choices=("table", "markdown", "json"), default="table", help="what to print (default: table)"
    )
    options = parser.parse_intermixed_args(arguments)
    validate_settings(options.threshold, options.nights)
    for path in (*options.baseline, options.new):
        if not path.expanduser().exists():
            raise UsageError(f"{path} does not exist")
    if options.accept and os.path.exists(options.accept):  # noqa: PTH110  Path.exists raises for a long reason.
        raise UsageError(f"--accept took the path {options.accept} as its REASON: put --accept after NEW")
    from benchmark.analysis.compare.comparison import Comparison
    from benchmark.report import comparison

    result = Comparison.from_results(
        options.baseline, options.new, options.threshold, options.nights, options.metric, options.accept
    )
    if options.format == "markdown":
        print(comparison.format_markdown(result))
    elif options.format == "json":
        print(comparison.format_json(result))
    else:
        comparison.print_comparison(result)
    return result.exit_code
