"""Formatting of a comparison for the terminal, as Markdown and as JSON."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from benchmark.analysis.compare.acceptances import Acceptance
from benchmark.analysis.compare.comparison import INCONCLUSIVE, NO_BASELINE, REGRESSION, Comparison
from benchmark.analysis.compare.findings import NEW, NOT_TIMED, VANISHED, Finding
from benchmark.analysis.compare.history import Run
from benchmark.analysis.compare.pairs import CellPair
from benchmark.analysis.compare.timing import LatencyVerdict, Slowdown
from benchmark.core.config import format_label
from benchmark.core.errors import format_count
from benchmark.report.json_document import replace_non_finite
from benchmark.report.terminal import create_console, format_notes, format_number, print_table
from benchmark.results.grouping import group_values

JSON_FORMAT_VERSION = 1
HOST_CHANGE_THRESHOLD = 0.05
METHOD_NOTE = "A ratio is new over baseline latency. A verdict excludes the change in the host's speed."


@dataclass(frozen=True)
class ComparisonSection:
    """A list of notes, or a table if `headings` is not empty."""

    title: str
    rows: Sequence[Sequence[str]]
    headings: Sequence[str] = ()
    text_column_count: int = 1
    """The number of text columns before the numeric columns."""
    is_collapsed: bool = False


def print_comparison(comparison: Comparison) -> None:
    console = create_console()
    for section in _build_sections(comparison):
        console.print(section.title, style="bold")
        if section.headings:
            print_table(section.headings, section.rows, section.text_column_count)
        else:
            console.print("\n".join(f"  {row[0]}" for row in section.rows))
        console.print()
    if comparison.outcome == REGRESSION and not comparison.is_same_run_comparison:
        console.print("A regression is reported until it is undone, or accepted with --accept.")
    console.print(f"{METHOD_NOTE}\n{format_headline(comparison)}")


def format_markdown(comparison: Comparison) -> str:
    """Return the comparison as Markdown, with the most important section first (on a terminal it is last)."""
    blocks = [f"## {comparison.outcome.capitalize()}", format_headline(comparison), METHOD_NOTE]
    for section in reversed(_build_sections(comparison)):
        body = _format_markdown_table(section) if section.headings else _format_markdown_list(section)
        if section.is_collapsed:
            blocks.append(f"<details><summary>{section.title}</summary>\n\n{body}\n\n</details>")
        else:
            blocks += [f"### {section.title}", body]
    return "\n\n".join(blocks)


def format_json(comparison: Comparison) -> str:
    content: dict[str, Any] = {
        "format": JSON_FORMAT_VERSION,
        "outcome": comparison.outcome,
        "threshold": comparison.threshold,
    }
    if history := comparison.history:
        runs = [*history.runs[history.accepted_run_index :], *filter(None, [history.empty_run])]
        acceptance = comparison.acceptance or history.acceptance_by_run_index.get(history.accepted_run_index)
        content |= {"runs": list({run.run_id: run.to_dict() for run in runs}.values())}
        content |= {"accepted": acceptance and asdict(acceptance)}
    return json.dumps(replace_non_finite(content | {"cells": comparison.to_rows()}), indent=2, allow_nan=False)


def _format_markdown_list(section: ComparisonSection) -> str:
    return "\n".join(f"- {_escape_markdown(row[0])}" for row in section.rows)


def _format_markdown_table(section: ComparisonSection) -> str:
    numeric_column_count = len(section.headings) - section.text_column_count - 1
    alignment_row = [":--"] * section.text_column_count + ["--:"] * numeric_column_count + [":--"]
    rows = [section.headings, alignment_row, *([*map(_escape_markdown, cells)] for cells in section.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _escape_markdown(text: str) -> str:
    """Escape user text so that it cannot produce markup, HTML, a link, an emoji, a formula or another table cell."""
    escaped = re.sub(r"[\\`*_\[\]<>|&~#!$@]|:(?=\S)|(?<=www)\.|^[-+=]", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"^(\d+)([.)] )", r"\1\\\2", escaped)


def format_headline(comparison: Comparison) -> str:
    findings = comparison.findings
    verdict_counts = Counter(finding.verdict for finding in findings).most_common()
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdict_counts)
    if comparison.outcome == NO_BASELINE:
        return f"No baseline yet: this run is the first. Cells: {counts}."
    outcome = comparison.outcome.capitalize()
    if comparison.outcome == REGRESSION:
        regressed_configs = {finding.pair.config for finding in findings if finding.regression_reasons}
        outcome += f" in {format_count(len(regressed_configs), 'Config')}"
    elif comparison.outcome == INCONCLUSIVE:
        outcome += ": a regression is neither shown nor ruled out"
    elif comparison.acceptance:
        outcome = "Accepted as the new baseline"
    baseline_runs = format_count(max((finding.baseline_run_count for finding in findings), default=0), "baseline run")
    baseline_description = "the baseline's environment" if comparison.is_same_run_comparison else baseline_runs
    return (
        f"{outcome}, against {baseline_description} with a threshold of {comparison.threshold * 100:g}%. "
        f"Cells: {counts}."
    )


def get_notes(comparison: Comparison) -> list[str]:
    """Return the runs, the other changes and the reasons for inconclusive verdicts."""
    return [
        *_iter_run_descriptions(comparison),
        *_iter_other_changes(comparison),
        *(f"inconclusive: {text}" for (text,) in _get_inconclusive_reasons(comparison)),
    ]


def _iter_run_descriptions(comparison: Comparison) -> Iterator[str]:
    if not (history := comparison.history):
        return
    if history.empty_run:
        yield f"newest, with no results: {history.empty_run}"
    new_runs = history.runs[history.first_new_index :]
    yield f"new: {_format_run_range(new_runs)}{_format_acceptance(comparison.acceptance)}"
    if not history.is_self_comparison:
        timings = (finding.timing for finding in comparison.findings if finding.timing)
        indices = [index for timing in timings for index in timing.baseline_run_indices]
        first, last = min(indices, default=history.accepted_run_index), max(indices, default=len(history.runs) - 2)
        yield f"baseline: {_format_run_range(history.runs[first : last + 1])}"
        if later_runs := history.runs[last + 1 : history.first_new_index]:
            yield f"in between: {_format_run_range(later_runs)}"
    if acceptance := history.acceptance_by_run_index.get(history.accepted_run_index):
        yield f"last accepted: {acceptance.run_id}{_format_acceptance(acceptance)}"


def _format_run_range(runs: Sequence[Run]) -> str:
    return str(runs[0]) if len(runs) == 1 else f"{len(runs)} runs, from {runs[0]} to {runs[-1]}"


def _format_acceptance(acceptance: Acceptance | None) -> str:
    return f", accepted at {acceptance.time}: {acceptance.reason}".removesuffix(": ") if acceptance else ""


def _build_sections(comparison: Comparison) -> list[ComparisonSection]:
    findings = comparison.findings
    timed_pairs = [(finding.pair, finding.timing) for finding in findings if finding.timing]
    cells = [
        (
            _format_config_name(pair),
            str(pair.shape),
            format_number(timing.baseline_ms),
            format_number(timing.new_ms),
            *_format_verdict(timing.cell, timing.slowdown),
        )
        for pair, timing in timed_pairs
    ]
    configs = dict.fromkeys(
        (
            _format_config_name(pair),
            *_format_verdict(timing.config, timing.slowdown if timing.slowdown and timing.slowdown.is_config else None),
        )
        for pair, timing in timed_pairs
    )
    verdict_headings = ("ratio", "95% interval", "verdict")
    cell_headings = ("config", "shape", "baseline ms", "new ms", *verdict_headings)
    not_compared = ((finding, text) for finding in findings for text in _iter_not_compared_reasons(finding))
    regressions = ((finding, reason) for finding in findings for reason in finding.regression_reasons)
    onsets = ((finding, f"since {onset}") for finding in findings for onset in finding.onsets)
    sections = [
        ComparisonSection("Cells", cells, cell_headings, text_column_count=2, is_collapsed=True),
        ComparisonSection("Configs, across their shapes", list(configs), ("config", *verdict_headings)),
        _build_metric_section(findings),
        ComparisonSection("Not compared", _group_notes(not_compared)),
        ComparisonSection("What else changed", [(text,) for text in _iter_other_changes(comparison)]),
        ComparisonSection("Inconclusive cells", _get_inconclusive_reasons(comparison)),
        ComparisonSection("Where the regressions began", _group_notes(onsets)),
        ComparisonSection(
            "Accepted regressions" if comparison.acceptance else "Regressions", _group_notes(regressions)
        ),
        ComparisonSection("Runs", [(text,) for text in _iter_run_descriptions(comparison)]),
    ]
    return [section for section in sections if section.rows]


def _build_metric_section(findings: Sequence[Finding]) -> ComparisonSection:
    changes = [(finding.pair, finding.metric) for finding in findings if finding.metric]
    title = f"By {changes[0][1].metric.name}, worst change first" if changes else ""
    rows = [
        (
            _format_config_name(pair),
            str(pair.shape),
            change.metric.format_value(change.baseline),
            change.metric.format_value(change.new),
            change.verdict,
        )
        for pair, change in changes
    ]
    return ComparisonSection(title, rows, ("config", "shape", "baseline", "new", "verdict"), text_column_count=2)


def _get_inconclusive_reasons(comparison: Comparison) -> list[tuple[str]]:
    """Return the reasons. An unfinished run is reported alone, because finishing it can resolve the others."""
    run_reasons = [(reason,) for reason in (comparison.unfinished_reason, comparison.overdue_reason) if reason]
    if comparison.unfinished_reason or comparison.acceptance:
        return run_reasons
    findings = (finding for finding in comparison.findings if not finding.regressions)
    return (
        _group_notes((finding, finding.inconclusive_reason) for finding in findings if finding.inconclusive_reason)
        + run_reasons
    )


def _format_verdict(latency_verdict: LatencyVerdict, slowdown: Slowdown | None) -> tuple[str, str, str]:
    low, high = latency_verdict.low, latency_verdict.high
    verdict = f"slower {slowdown.statistic}" if slowdown and slowdown.statistic else latency_verdict.verdict
    return f"{latency_verdict.ratio:.2f}", f"{low:.2f} - {high:.2f}" if low and high else "", verdict


def _iter_not_compared_reasons(finding: Finding) -> Iterator[str]:
    new_row = finding.pair.new_row
    if finding.verdict == VANISHED:
        yield "vanished: in the baseline only"
    elif new_row and finding.verdict == NEW:
        yield f"new, and {new_row.status}"
    elif new_row and finding.verdict == NOT_TIMED and finding.pair.previous_row and not finding.regressions:
        yield f"was {finding.pair.previous_row.status}, is {new_row.status}"


def _iter_other_changes(comparison: Comparison) -> Iterator[str]:
    findings = comparison.findings
    model_changes = dict.fromkeys(
        (change, finding.pair.config.model_name) for finding in findings for change in finding.metadata_changes
    )
    model_count = len({finding.pair.config.model_name for finding in findings})
    yield from (
        text if len(names) == model_count else f"{text} ({', '.join(names)})"
        for text, names in group_values(model_changes).items()
    )
    if abs((ratio := comparison.host_ratio) - 1) > HOST_CHANGE_THRESHOLD:
        yield f"the host was {'slower' if ratio > 1 else 'faster'}: it accounts for a ratio of {ratio:.2f}"
    lacks_control = any(finding.timing and not finding.timing.has_control for finding in findings)
    if lacks_control and not comparison.is_same_run_comparison:
        yield "some cells have no control in common with the baseline, so their host correction is an estimate"
    if comparison.is_first_run:
        yield "the baseline contains no other run, so this run was compared with itself"
    pairs = (finding.pair for finding in findings)
    if any(not (pair.previous_row.host and pair.new_row.host) for pair in pairs if pair.previous_row and pair.new_row):
        yield "upstream's rows have a mean latency and no rounds, so their cells are compared by the mean"


def _group_notes(notes: Iterable[tuple[Finding, str]]) -> list[tuple[str]]:
    """Return each distinct note on a Config once, with the Shapes that it covers."""
    lines = format_notes(
        (_format_config_name(finding.pair), text, str(finding.pair.shape) if finding.pair.shape.batch_size else "")
        for finding, text in notes
    )
    return [(line,) for line in lines]


def _format_config_name(pair: CellPair) -> str:
    return format_label(pair.config, excluded_fields=())
