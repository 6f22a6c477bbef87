"""The HTML report's tables, as plain text. The first column identifies the row and stays visible on scrolling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchmark.analysis.compare.comparison import Comparison
from benchmark.analysis.recommend import Decision
from benchmark.analysis.rows import HOST_FIELDS, get_config_label, get_problem_label
from benchmark.core.columns import Metric
from benchmark.core.config import PROBLEM_FIELDS, Role, get_role_fields
from benchmark.core.errors import format_count
from benchmark.core.status import Status
from benchmark.report import recommendation_tables
from benchmark.report.load_columns import is_load_result, remove_request_rate
from benchmark.report.terminal import (
    format_error,
    format_interval,
    format_load_cells,
    format_number,
    format_ratio,
    get_status_flags,
)
from benchmark.results.columns import load_plugin_metrics
from benchmark.results.grouping import get_row_key, group_rows
from benchmark.results.ratios import get_speedup
from benchmark.results.row import PERCENTILES, Row

PROVENANCE_HEADINGS = ("measured", "version", "host")
TEXT_HEADINGS = ("shape", "deploy", "status", "why", "since", "notes", "CPU", "GPU", "versions", "task score")
"""The headings of the other non-numeric columns."""
SHORT_HASH_LENGTH = 15


@dataclass(frozen=True)
class PageTable:
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]

    def to_dict(self) -> dict[str, Any]:
        """Return the table as page.js reads it, without empty columns."""
        indices = [index for index in range(len(self.headings)) if any(row[index] for row in self.rows)]
        return {
            "headings": [self.headings[index] for index in indices],
            "numeric": [
                index > 0 and self.headings[index] not in PROVENANCE_HEADINGS + TEXT_HEADINGS for index in indices
            ],
            "lines": [[row[index] for index in indices] for row in self.rows],
        }


def format_cell_name(row: Row) -> str:
    return f"{get_problem_label(row)} · {get_config_label(row)} · {row.shape if row.shape.batch_size else 'not timed'}"


def _format_provenance(row: Row) -> tuple[str, ...]:
    return row.datetime[: len("2000-01-01 00:00")], row.version, row.host


def build_regression_table(comparison: Comparison) -> PageTable:
    table_rows = []
    for finding in comparison.findings:
        if finding.regression_reasons:
            row, timing = finding.pair.latest_row, finding.timing
            metrics = (timing.baseline_ms, timing.new_ms, timing.cell.ratio) if timing else (None,) * 3
            numbers = (format_number(value, 3) for value in metrics)
            reasons, onsets = "; ".join(finding.regression_reasons), "; ".join(map(str, finding.onsets))
            table_rows.append((format_cell_name(row), *numbers, reasons, onsets, row.host))
    return PageTable(("cell", "baseline ms", "new ms", "ratio", "why", "since", "host"), table_rows)


def build_recommendation_table(decisions: Sequence[Decision]) -> PageTable:
    table_rows = []
    for decision in decisions:
        row = decision.choice or decision.rows[0]
        shape, *metrics, reason = recommendation_tables.format_decision(decision)
        score = _format_score(row) if decision.choice else ""
        table_rows.append((f"{get_problem_label(row)} · {shape}", *metrics, score, *_format_provenance(row), reason))
    headings = ("model and shape", *recommendation_tables.HEADINGS[1:-1], "task score", *PROVENANCE_HEADINGS, "why")
    return PageTable(headings, table_rows)


def _format_score(row: Row) -> str:
    return row.task_metric and f"{row.task_metric} {format_number(row.task_score)} on {row.data_rows} rows"


def build_cell_table(rows: Sequence[Row]) -> PageTable:
    extra_metrics = list(load_plugin_metrics().values())
    headings = [
        "cell",
        "median ms",
        "95% interval",
        "vs eager",
        "mean ms",
        *(f"p{percent} ms" for percent in PERCENTILES),
    ]
    headings += ["items/s", "first token ms", "tokens/s", "tokens/step"]
    headings += ["error", "KL", "task score", "memory MB", "size MB", "calls"]
    headings += [*(metric.name for metric in extra_metrics), *PROVENANCE_HEADINGS, "notes"]
    usable_rows = sorted(
        (row for row in rows if row.status.is_usable),
        key=lambda row: (row.config.model, row.shape, row.median_latency_ms or row.average_latency_ms or 0),
    )
    return PageTable(headings, [_format_cell_row(row, extra_metrics) for row in usable_rows])


def _format_cell_row(row: Row, extra_metrics: Sequence[Metric]) -> tuple[str, ...]:
    status = "" if row.status is Status.OK else row.status
    return (
        format_cell_name(row),
        format_number(row.median_latency_ms),
        format_interval(row.interval),
        format_ratio(get_speedup(row)),
        format_number(row.average_latency_ms),
        *(format_number(row.get_percentile(percent)) for percent in PERCENTILES),
        format_number(row.throughput or None, 3),
        format_number(row.ttft_ms, 3),
        format_number(row.tokens_per_s, 3),
        format_number(row.tokens_per_step if row.config.speculative_tokens else None, 3),
        format_error(row.relative_error),
        format_error(row.kl_divergence),
        _format_score(row),
        format_number(row.device_memory_mb, 3),
        format_number(row.size_mb, 3),
        str(row.test_times or ""),
        *(metric.format_value(row[metric.name]) for metric in extra_metrics),
        *_format_provenance(row),
        "; ".join(filter(None, [status, row.reason, *get_status_flags(row), row.note, row.mix, row.variables])),
    )


def build_load_table(rows: Sequence[Row]) -> PageTable:
    load_rows = sorted(filter(is_load_result, rows), key=lambda row: row.config.request_rate)
    named_rows = [(format_cell_name(remove_request_rate(row)), row) for row in load_rows]
    named_rows.sort(key=lambda pair: pair[0])
    headings = ("cell", *format_load_cells(load_rows[0]), "status") if load_rows else ()
    return PageTable(headings, [(name, *format_load_cells(row).values(), row.status) for name, row in named_rows])


def build_missing_table(rows: Sequence[Row], latest_rows: Sequence[Row]) -> PageTable:
    """Return a table of the cells whose latest result is unusable, and those that only an earlier run contains."""
    table_rows = [
        (format_cell_name(row), row.status, row.reason, *_format_provenance(row))
        for row in latest_rows
        if not row.status.is_usable and row.status is not Status.OVERLOADED
    ]
    latest_checkpoints = {(row.config.model_name, row.host): row.checkpoint for row in latest_rows if row.checkpoint}
    latest_cells = {(row.config, row.shape, get_row_key(row, HOST_FIELDS)) for row in latest_rows}
    usable_rows = sorted((row for row in rows if row.status.is_usable), key=lambda row: row.timestamp)
    for cell, row in {(row.config, row.shape, get_row_key(row, HOST_FIELDS)): row for row in usable_rows}.items():
        if cell not in latest_cells:
            latest_checkpoint = latest_checkpoints.get((row.config.model_name, row.host), row.checkpoint)
            reason = "the model did not load in a later run"
            if latest_checkpoint != row.checkpoint:
                reason = (
                    f"the checkpoint was {row.checkpoint[:SHORT_HASH_LENGTH]}, "
                    f"and is now {latest_checkpoint[:SHORT_HASH_LENGTH]}: measure it again"
                )
            table_rows.append((format_cell_name(row), "outdated", reason, *_format_provenance(row)))
    table_rows.sort(key=lambda table_row: table_row[1] in (Status.UNSUPPORTED, Status.SKIPPED))
    return PageTable(("cell", "status", "why", *PROVENANCE_HEADINGS), table_rows)


def build_fusion_table(rows: Sequence[Row]) -> PageTable:
    graph_fields = (*PROBLEM_FIELDS, *get_role_fields(Role.BUILD), "engine", "device", "precision")
    table_rows = [
        (
            f"{get_problem_label(row)} · {get_config_label(row, ('threads', 'instances'))}",
            f"{row.attention_fused} of {row.attention_expected}" if row.attention_expected else "",
            str(row.fused_operators),
            format_number(row.size_mb, 3),
        )
        for *_, row in group_rows((row for row in rows if row.fused_operators is not None), graph_fields).values()
    ]
    return PageTable(("graph", "attentions fused", "fused operators", "size MB"), table_rows)


def build_host_table(rows: Sequence[Row]) -> PageTable:
    table_rows = []
    for (host, cpu, gpu, versions), host_rows in group_rows(rows, (*HOST_FIELDS, "versions")).items():
        if host or versions:
            dates = sorted({row.datetime[: len("2000-01-01")] for row in host_rows})
            run_count = format_count(len({row.run_id for row in host_rows}), "run")
            run_summary = f"{run_count}, {' to '.join(dict.fromkeys([dates[0], dates[-1]]))}"
            table_rows.append((host, cpu, gpu, versions.replace(" ", ", ").replace("=", " "), run_summary))
    return PageTable(("host", "CPU", "GPU", "versions", "measured"), table_rows)
