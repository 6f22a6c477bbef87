"""Formatting of recommendation decisions as table rows, for the terminal and the HTML report."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmark.analysis.capacity import MAX_REQUEST_RATE, P99_MS
from benchmark.analysis.limits import Limits
from benchmark.analysis.recommend import EVIDENCE_COLUMNS, Decision
from benchmark.analysis.rows import CANDIDATE_GROUP_FIELDS, HOST_FIELDS, get_config_label, get_problem_label
from benchmark.core.config import CONFIG_FIELDS
from benchmark.core.status import Status
from benchmark.report.terminal import (
    create_console,
    format_error,
    format_interval,
    format_number,
    format_ratio,
    print_table,
)
from benchmark.results.grouping import get_row_key, group_values
from benchmark.results.ratios import Ratio
from benchmark.results.row import Row
from exporters.spec import Shape

HEADINGS = (
    "shape",
    "deploy",
    "median ms",
    "95% interval",
    "vs eager",
    "error",
    "items/s",
    "first token ms",
    "tokens/s",
    "why",
)
CAPACITY_HEADINGS = ("shape", "deploy", MAX_REQUEST_RATE, "p99 ms", "median ms", "vs eager", "error", "why")


def group_decisions(decisions: Sequence[Decision]) -> dict[str, list[Decision]]:
    """Group decisions by a title for each model. The title includes the host if there are several hosts."""
    has_multiple_hosts = len({get_row_key(decision.rows[0], HOST_FIELDS) for decision in decisions}) > 1
    get_title = _get_title_with_host if has_multiple_hosts else get_problem_label
    return group_values((get_title(decision.rows[0]), decision) for decision in decisions)


def _get_title_with_host(row: Row) -> str:
    return f"{get_problem_label(row)} on {row.host or 'an unknown host'} ({row.host_gpus or row.cpu or 'unknown'})"


def format_decision(decision: Decision) -> tuple[str, ...]:
    if not (choice := decision.choice):
        return (str(decision.shape), "nothing", *[""] * (len(HEADINGS) - 3), decision.reason)
    metrics = _format_metrics(choice.latency, choice.interval, decision.speedup, choice.relative_error)
    throughput = choice.config.request_rate or choice.throughput
    rates = (format_number(value, 3) for value in (throughput, choice.ttft_ms, choice.tokens_per_s))
    return (str(decision.shape), get_config_label(choice), *metrics, *rates, decision.reason)


def _format_metrics(
    median: float | None, interval: tuple[float, float] | None, speedup: Ratio | None, error: float | None
) -> tuple[str, ...]:
    return format_number(median), format_interval(interval), format_ratio(speedup), format_error(error)


def _format_capacity_decision(decision: Decision) -> tuple[str, ...]:
    if not (choice := decision.choice):
        return (str(decision.shape), "nothing", *[""] * (len(CAPACITY_HEADINGS) - 3), decision.reason)
    return (
        str(decision.shape),
        get_config_label(choice),
        f"{choice[MAX_REQUEST_RATE]:g}",
        *map(format_number, (choice[P99_MS], choice.latency)),
        format_ratio(decision.speedup),
        format_error(choice.relative_error),
        decision.reason,
    )


def print_decisions(decisions: Sequence[Decision], limits: Limits) -> None:
    headings, format_row = (
        (CAPACITY_HEADINGS, _format_capacity_decision) if limits.max_p99_ms else (HEADINGS, format_decision)
    )
    for title, group in group_decisions(decisions).items():
        create_console().print(f"\n{title}", style="bold")
        print_table(headings, map(format_row, group), text_column_count=2)


def summarize_decision(decision: Decision, limits: Limits) -> dict[str, Any]:
    """Return `decision` as a row of `benchmark.recommend`'s frame, which is also an element of `--format json`."""
    choice, speedup = decision.choice, decision.speedup
    low, high = speedup.interval if speedup and speedup.interval else (None, None)
    summary = {
        "model_name": choice.config.model_name if choice else decision.config.model,
        **decision.shape._asdict(),
        "config": get_config_label(choice) if choice else "",
        "speedup": speedup.value if speedup else None,
        "speedup_low": low,
        "speedup_high": high,
        "reason": decision.reason,
        "eager_latency_ms": decision.eager.latency if decision.eager else None,
    }
    objective_columns = [limits.metric.name] if limits.metric else []
    for name in (*objective_columns, *EVIDENCE_COLUMNS, *CONFIG_FIELDS, "gpu"):
        if name not in CANDIDATE_GROUP_FIELDS and name not in summary:
            summary[name] = choice[name] if choice else None
    summary["batching"] = choice.config.batching if choice else decision.config.batch_order
    return summary | {
        name: (choice or decision.rows[0])[name]
        for name in CANDIDATE_GROUP_FIELDS
        if name not in ("model", "batch_order")
    }


def print_combinations(plan: Mapping[str, Any]) -> None:
    if table_rows := [_format_combination(entry) for entry in plan["choices"] if entry.get("parts")]:
        create_console().print("\nParts combined, end to end", style="bold")
        print_table((HEADINGS[0], "parts", *HEADINGS[2:]), table_rows, text_column_count=2)


def _format_combination(entry: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the table row for `entry`, an element of a plan's `choices` that has `parts`."""
    parts = entry["parts"]
    configs = {name: component["config"] for name, component in parts["components"].items()}
    names = ", ".join(f"{name}: {config['engine']} {config['precision']}" for name, config in configs.items())
    evidence = parts["evidence"] if parts["status"] == Status.OK else {}
    median_ms = evidence.get("median_latency_ms")
    eager_ms = parts["timed_with"]["eager"]["evidence"].get("median_latency_ms")
    interval = (evidence["ci_low_ms"], evidence["ci_high_ms"]) if "ci_low_ms" in evidence else None
    speedup = Ratio(eager_ms / median_ms, None) if eager_ms and median_ms else None
    metrics = _format_metrics(median_ms, interval, speedup, evidence.get("relative_error"))
    model_and_shape = f"{entry['model']['model_name']} {Shape(entry['batch_size'], entry['sequence_length'])}"
    return model_and_shape, names, *metrics, "", "", "", f"use {entry['use'] or 'nothing'}: {entry['reason']}"


def format_bundle_summary(bundle_directory: str, settings: Mapping[str, Any]) -> str:
    chosen, target = settings["evidence"]["chosen"], settings["built_for"]
    lines = [f"\nWrote {bundle_directory}: {chosen['config']}, chosen at shape {chosen['shape']}"]
    if evidence := settings["evidence"].get("as_bundled"):
        lines.append(
            "Its head, inputs or build differ from those measured, so it was timed and checked again: "
            f"{format_number(evidence['median_latency_ms'])} ms at {evidence['shape']}, "
            f"error {evidence['relative_error']:.2g}"
        )
    if (load := settings["evidence"].get("load", {})).get(MAX_REQUEST_RATE):
        lines.append(f"Its max_request_rate is {load[MAX_REQUEST_RATE]:g}/s, with a p99 of {load[P99_MS]:.4g} ms")
    lines.append(f"It is built for {target['gpu'] or target['cpu']}, and was checked here")
    argument = "TEXT" if settings["model"]["modality"] == "text" else "FILE"
    return "\n".join([*lines, f"Try: python {shlex.quote(str(Path(bundle_directory, 'predict.py')))} {argument}"])
