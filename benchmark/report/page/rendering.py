"""Rendering of results as one self-contained, interactive HTML page."""

import base64
import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from benchmark.analysis.compare.comparison import Comparison
from benchmark.analysis.limits import Limits
from benchmark.analysis.recommend import MIN_SPEEDUP, make_decisions
from benchmark.analysis.rows import select_latest_rows
from benchmark.core.errors import format_count
from benchmark.report import comparison
from benchmark.report.charts import HISTORY, LATEST_RESULT_CHART_TYPES, Chart, RunTimeline
from benchmark.report.page import history, tables
from benchmark.report.page.charts import serialize_chart
from benchmark.report.page.tables import PageTable
from benchmark.report.slices import build_palette
from benchmark.results.row import Row


@dataclass(frozen=True)
class PageSection:
    title: str
    caption: str = ""
    table: PageTable | None = None
    charts: Sequence[Chart] = ()
    notes: Sequence[str] = ()

    @property
    def is_empty(self) -> bool:
        return not (self.table and self.table.rows) and not self.charts and not self.notes

    def to_dict(self) -> dict[str, Any]:
        """Return the table and the charts as page.js reads them."""
        return {"table": self.table and self.table.to_dict(), "charts": list(map(serialize_chart, self.charts))}


def render_page(rows: Sequence[Row], limits: Limits, run_comparison: Comparison | None = None) -> str:
    """Return the HTML report. `run_comparison` compares the latest run with the earlier runs."""
    latest_rows = select_latest_rows(rows)
    timeline = RunTimeline(rows)
    regressed_charts, other_charts = history.build_history_charts(rows, timeline, run_comparison)
    sections = [
        _build_changes_section(run_comparison, regressed_charts),
        PageSection(
            "Recommendation",
            _describe_recommendation_rule(limits),
            tables.build_recommendation_table(make_decisions(latest_rows, limits)),
        ),
        PageSection(
            "Cells with no measurement",
            "These are in no plot and no recommendation.",
            tables.build_missing_table(rows, latest_rows),
        ),
        PageSection(
            "Request rates",
            "Latency runs from a request's arrival to its response. Its four parts are medians.",
            tables.build_load_table(latest_rows),
        ),
        *_build_chart_sections(latest_rows, limits),
        PageSection(HISTORY.title, HISTORY.caption, charts=other_charts),
        PageSection(
            "All cells",
            "A percentile is shown when at least three samples exceed it.",
            tables.build_cell_table(latest_rows),
        ),
        PageSection(
            "Fusion",
            "The fused operators in each ONNX graph that the engine loads.",
            tables.build_fusion_table(latest_rows),
        ),
        PageSection("Hosts", "", tables.build_host_table(rows)),
    ]
    sections = [section for section in sections if not section.is_empty]
    return _render_template(
        sections=sections,
        content={
            "parts": [section.to_dict() for section in sections],
            "colours": build_palette(rows),
            "runs": timeline.labels,
        },
        models=list(dict.fromkeys(row.config.model_name for row in rows)),
        run_count=len(timeline.labels),
        status_counts=Counter(row.status for row in latest_rows).most_common(),
        noisy_counts=Counter(row.noisy_reason for row in latest_rows if row.noisy and row.is_timed).most_common(),
    )


def _build_changes_section(run_comparison: Comparison | None, regressed_charts: Sequence[Chart]) -> PageSection:
    if not run_comparison:
        return PageSection("")
    return PageSection(
        "What changed in the latest run",
        HISTORY.caption if regressed_charts else "",
        tables.build_regression_table(run_comparison),
        regressed_charts,
        notes=[comparison.format_headline(run_comparison), *comparison.get_notes(run_comparison)],
    )


def _describe_recommendation_rule(limits: Limits) -> str:
    memory_clause = f" and {limits.max_memory_mb:,g} MB" if limits.max_memory_mb is not None else ""
    return (
        f"For each shape, the best Config by {limits.objective} within an error of "
        f"{limits.error_limit:g}{memory_clause}; on "
        f"your data, the best that keeps {limits.min_score:g} of fp32's score. "
        f"It must be {MIN_SPEEDUP:.2f}x as fast as PyTorch eager fp32, with the gap outside the noise."
    )


def _build_chart_sections(rows: Sequence[Row], limits: Limits) -> list[PageSection]:
    return [
        PageSection(chart_type.title, chart_type.caption, charts=chart_type.build_charts(rows, limits))
        for chart_type in LATEST_RESULT_CHART_TYPES
    ]


def _render_template(**variables: Any) -> str:
    """Render page.html. Its Content Security Policy allows only page.js and Plotly, and no network requests."""
    page_script = resources.files(__package__).joinpath("templates/page.js").read_text("utf-8")
    scripts = {"page": page_script, "plotly": get_plotlyjs()}
    digests = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts.values()]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html").render(
        scripts=scripts, digests=digests, format_count=format_count, **variables
    )
