"""The command `python -m benchmark report RESULTS... --html FILE`."""

import contextlib
import sys
from pathlib import Path

from benchmark.analysis.compare.settings import validate_settings
from benchmark.analysis.rows import convert_frame_to_rows, filter_by_models, load_frames
from benchmark.cli.compare import add_regression_flags
from benchmark.cli.parser import CommandParser
from benchmark.cli.recommend import add_limit_flags, build_limits
from benchmark.core.errors import UsageError
from benchmark.results.file_io import open_for_replace, require_writable


def main(arguments: list[str]) -> int:
    parser = CommandParser("report", "Writes results as one HTML page that works offline.")
    parser.add_argument("results", nargs="+", metavar="RESULTS", help="records, detail CSVs or directories")
    parser.add_argument("--html", required=True, type=Path, metavar="FILE", help="the page to write")
    parser.add_argument("-m", "--models", nargs="+", metavar="MODEL", help="show these models only")
    add_limit_flags(parser)
    add_regression_flags(parser)
    flags = parser.parse_args(arguments)
    limits = build_limits(flags)
    validate_settings(flags.threshold, flags.nights)
    path = flags.html.expanduser()
    if path.suffix.lower() in (".csv", ".jsonl"):
        raise UsageError(f"--html {path} would overwrite results: name an .html file")
    [frame] = load_frames(flags.results)
    if not (rows := filter_by_models(convert_frame_to_rows(frame), flags.models)):
        raise UsageError("the results have no cells")
    require_writable(path, "the page")

    from benchmark.analysis.compare.comparison import Comparison
    from benchmark.analysis.compare.pairs import DisjointRunsError
    from benchmark.report.page.rendering import render_page

    model_names = {row.config.model_name for row in rows} if flags.models else None
    changes = None
    with contextlib.suppress(DisjointRunsError):
        changes = Comparison.from_results(
            flags.results, flags.results, flags.threshold, flags.nights, model_names=model_names
        )
    if changes and changes.is_first_run and not changes.unfinished_reason:
        changes = None
    with open_for_replace(path) as stream:
        stream.write(render_page(rows, limits, changes))
    print(f"Wrote {path}", file=sys.stderr)
    return 0
