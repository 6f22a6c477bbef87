"""The command `python -m benchmark recommend RESULTS`."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from benchmark.analysis.limits import LATENCY, LIMIT_NAMES, MAX_ERROR, MIN_SCORE, Limits
from benchmark.analysis.recommend import MIN_SPEEDUP, Decision, make_decisions
from benchmark.analysis.rows import filter_by_models, load_rows
from benchmark.cli.parser import CommandParser
from benchmark.core.errors import UsageError

DESCRIPTION = (
    "Selects, for each model and shape, the fastest checked Config within the limits. It replaces PyTorch eager only "
    f"for a statistically significant speedup of at least {MIN_SPEEDUP:.2f}x. Exits with 1 if nothing qualifies."
)


def add_limit_flags(parser: argparse.ArgumentParser) -> None:
    help_text = "latency, throughput, or any column in which lower or higher is better, such as size_mb"
    parser.add_argument("--objective", metavar="NAME", help=f"{help_text} (default: {LATENCY})")
    help_text = f"minimum fraction of fp32's task score, for results with --data (default: {MIN_SCORE})"
    parser.add_argument("--min_score", type=float, metavar="R", help=help_text)
    help_text = f"maximum relative error against PyTorch fp32 (default: {MAX_ERROR}, unless a task score decides)"
    parser.add_argument("--max_error", type=float, metavar="X", help=help_text)
    parser.add_argument("--max_latency_ms", type=float, metavar="MS", help="maximum median latency of a batch")
    help_text = "maximize the request rate whose p99 latency, queueing included, is within this"
    parser.add_argument("--max_p99_ms", type=float, metavar="MS", help=help_text)
    help_text = "maximum peak memory: the GPU's for a Config on CUDA, else the process's"
    parser.add_argument("--max_memory_mb", type=float, metavar="MB", help=help_text)


def build_limits(flags: argparse.Namespace) -> Limits:
    return Limits(**{name: value for name in LIMIT_NAMES if (value := getattr(flags, name)) is not None})


def main(arguments: list[str]) -> int:
    parser = CommandParser("recommend", DESCRIPTION)
    parser.add_argument("results", nargs="+", metavar="RESULTS", help="records, detail CSVs or directories")
    parser.add_argument("-m", "--models", nargs="+", metavar="MODEL", help="decide for these models only")
    add_limit_flags(parser)
    parser.add_argument("--bundle", metavar="DIR", help="write the choice as a standalone bundle directory")
    parser.add_argument("--plan", metavar="FILE.yaml", help="save the choices for benchmark.load_plan")
    parser.add_argument("--format", choices=("table", "json"), default="table", help="what to print (default: table)")
    group = parser.add_argument_group("for --bundle and --plan")
    group.add_argument("--onnx_dir", metavar="DIR", help="the artifact cache (default: the run's)")
    group.add_argument("-c", "--cache_dir", metavar="DIR", help="download directory (default: Hugging Face's)")
    group.add_argument("--trust_remote_code", action="store_true", help="run Python code that comes with the model")
    flags = parser.parse_args(arguments)
    build_options = {
        name: value for name in ("onnx_dir", "cache_dir", "trust_remote_code") if (value := getattr(flags, name))
    }
    if build_options and not (flags.plan or flags.bundle):
        raise UsageError(f"--{next(iter(build_options))} needs --plan or --bundle")
    limits, rows = build_limits(flags), filter_by_models(load_rows(flags.results), flags.models)
    decisions = displayed_decisions = make_decisions(rows, limits)
    if flags.bundle:
        from benchmark.deploy.bundle.writer import get_unsupported_reason

        displayed_decisions = make_decisions(rows, replace(limits, get_unsupported_reason=get_unsupported_reason))

    from benchmark.report import json_document, recommendation_tables

    if flags.format == "json":
        summaries = [recommendation_tables.summarize_decision(decision, limits) for decision in displayed_decisions]
        print(json.dumps(json_document.replace_non_finite(summaries), indent=2))
    else:
        recommendation_tables.print_decisions(displayed_decisions, limits)
    if not any(decision.choice for decision in displayed_decisions):
        suffix = ", so no bundle is written" if flags.bundle else ", so no plan is written" if flags.plan else ""
        print(f"Nothing is recommended{suffix}", file=sys.stderr)
        return 1
    if flags.plan:
        plan = _write_plan(flags.plan, decisions, limits, build_options)
        if flags.format == "table":
            recommendation_tables.print_combinations(plan)
        print(f"\nWrote {flags.plan}", file=sys.stderr)
    elif any(decision.config.component for decision in decisions):
        print("\nTo time and check the parts' choices together, add --plan FILE.yaml", file=sys.stderr)
    if flags.bundle:
        write_and_show_bundle(flags.bundle, displayed_decisions, limits, build_options)
    return 0


def _write_plan(
    plan_path: str, decisions: Sequence[Decision], limits: Limits, build_options: dict[str, Any]
) -> dict[str, Any]:
    from benchmark.deploy.plan.writer import write_plan
    from benchmark.report.progress import ProgressDisplay

    with ProgressDisplay() as progress:
        return write_plan(plan_path, decisions, limits, progress, **build_options)


def write_and_show_bundle(
    bundle_directory: str, decisions: Sequence[Decision], limits: Limits, build_options: dict[str, Any]
) -> None:
    from benchmark.deploy.bundle.writer import write_bundle
    from benchmark.report import recommendation_tables
    from benchmark.report.progress import ProgressDisplay

    with ProgressDisplay() as progress:
        settings = write_bundle(bundle_directory, decisions, limits, progress, **build_options)
    print(recommendation_tables.format_bundle_summary(bundle_directory, settings), file=sys.stderr)
