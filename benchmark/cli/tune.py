"""The command `python -m benchmark tune -m MODEL`."""

import argparse
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from benchmark.cli.flags import FlagHelpFormatter, add_flags
from benchmark.cli.parser import CommandParser
from benchmark.cli.recommend import add_limit_flags
from benchmark.tuning.options import DEFAULT_BUDGET, DEFAULT_DRAFT_LENGTH, DEFAULT_SEQUENCE_LENGTH, SHARED_OPTIONS

if TYPE_CHECKING:
    from benchmark.tuning.request import TuneRequest

DESCRIPTION = """\
Searches engines, precisions, threads and instances for one model, prunes candidates early, confirms the best on
held-out rows, and writes it as a bundle. Exits with 1 if nothing is within the limits, and with 3 if other programs
disturbed the confirmation."""


def main(arguments: list[str]) -> int:
    options = vars(_build_parser().parse_args(arguments))
    from benchmark.tuning.request import open_request  # After parsing, so that `--help` does not import NumPy.

    request, run_directory = open_request(options)
    try:
        return _run_tuning(request, run_directory)
    except KeyboardInterrupt:
        command = f"python -m benchmark tune --resume {shlex.quote(str(run_directory))}"
        print(f"Interrupted. To finish: {command}", file=sys.stderr)
        return 130


def _build_parser() -> CommandParser:
    parser = CommandParser("tune", DESCRIPTION, usage="%(prog)s -m MODEL [FLAGS]", formatter_class=FlagHelpFormatter)
    parser.add_argument("--bundle", metavar="DIR", help="write the choice as a standalone bundle directory")
    help_text = f"total seconds; the first stage and the confirmation always run (default: {DEFAULT_BUDGET:g})"
    parser.add_argument("--budget", type=float, metavar="SECONDS", help=help_text)
    parser.add_argument("--resume", metavar="DIR", help="finish the search in this directory")
    add_limit_flags(parser)
    group = parser.add_argument_group("search space", argument_default=argparse.SUPPRESS)
    group.add_argument("-m", "--models", metavar="MODEL", help="a Hugging Face id, a local directory or an ONNX file")
    help_text = f"tokens (default: {DEFAULT_SEQUENCE_LENGTH}); with --data, the truncation length"
    group.add_argument("-s", "--sequence_lengths", type=int, metavar="N", help=help_text)
    for short_flag, name, value_type, help_text in (
        ("-e", "engines", str, "default: those that are installed and can be bundled"),
        ("-p", "precision", str, "default: those that suit the device, and mixed if int8 is too inaccurate"),
        ("", "target_error", float, "try mixes within these errors"),
        ("-n", "num_threads", int, "default: all cores, and fewer"),
        ("", "instances", int, "default: 1, and more for throughput"),
        ("-b", "batch_sizes", int, "default: 1, or several for throughput and --max_p99_ms"),
        ("", "batching", str, "with --data; default: sorted, or with a latency limit arrival and packed"),
        ("", "max_batch_tokens", int, "with --max_p99_ms; default: the device's, and smaller and larger limits"),
        ("", "speculative_tokens", int, f"with --generate; default: 0, and {DEFAULT_DRAFT_LENGTH} at batch size 1"),
    ):
        metavar = {str: "NAME", int: "N", float: "X"}[value_type]
        group.add_argument(
            *filter(None, (short_flag, f"--{name}")), nargs="+", type=value_type, metavar=metavar, help=help_text
        )
    add_flags(parser, lambda name: name in SHARED_OPTIONS and name not in ("models", "sequence_lengths"))
    return parser


def _run_tuning(request: "TuneRequest", run_directory: Path) -> int:
    from benchmark.report import recommendation_tables, tuning
    from benchmark.report.progress import ProgressDisplay
    from benchmark.tuning.search import run_search, write_tuned_bundle

    with ProgressDisplay() as progress:
        result = run_search(request, run_directory, progress)
    tuning.print_tuning_results(result.decision, result.provisional, result.rejected_rows, request.effective_limits)
    print(f"\nThe records and CSVs are in {run_directory}", file=sys.stderr)
    if not result.decision.choice:
        return 3 if result.provisional else 1
    if request.bundle:
        with ProgressDisplay() as progress:
            settings = write_tuned_bundle(request, result, progress)
        print(recommendation_tables.format_bundle_summary(request.bundle, settings), file=sys.stderr)
    return 0
