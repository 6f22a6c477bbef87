"""The terminal table printed at the end of a run, and number formatting shared by all reports."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchmark.analysis.limits import MIN_SCORE, get_required_row_count
from benchmark.core.config import CONFIG_FIELDS, format_label
from benchmark.core.errors import format_count
from benchmark.core.status import Status
from benchmark.report.load_columns import get_load_values
from benchmark.results.grouping import group_values
from benchmark.results.ratios import Ratio, get_speedup
from benchmark.results.row import Row
from benchmark.results.run_state import RunState

TITLE_FIELDS = ("model_name", "data_id", "request_rate")
"""Config fields that are omitted from row labels, because the table's title or a column shows them."""
MAX_PROFILE_OPERATORS = 8
NON_TERMINAL_WIDTH = 10_000
UNTIMED_SHAPE = "-"


def create_console() -> Console:
    """Return a console for standard output that interprets no markup and wraps lines only on a terminal."""
    options: dict[str, Any] = {"highlight": False, "markup": False, "emoji": False}
    return Console(**options) if Console().is_terminal else Console(width=NON_TERMINAL_WIDTH, **options)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_column_count: int = 1) -> None:
    """Print a table whose first `text_column_count` columns and last column contain text.

    The other columns are numeric, and are omitted if empty.
    """
    rows = list(rows)
    column_indices = [
        index
        for index in range(len(headings))
        if index < text_column_count or any(row[index] for row in rows) or index == len(headings) - 1
    ]
    table = Table(box=None, pad_edge=False, header_style="bold")
    for index in column_indices:
        is_text = index < text_column_count or index == len(headings) - 1
        table.add_column(headings[index], justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold")
    for row in rows:
        table.add_row(*(Text(row[index]) for index in column_indices))
    console = create_console()
    for segments in console.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        text.rstrip()
        console.print(text, soft_wrap=True)


def format_number(value: float | None, digits: int = 4) -> str:
    """Format value with `digits` significant digits and no exponent. Return "" for None or a non-finite value."""
    if value is None or not math.isfinite(value):
        return ""
    return f"{value:.{max(0, digits - 1 - math.floor(math.log10(abs(value) or 1)))}f}"


def format_interval(interval: tuple[float, float] | None) -> str:
    return f"{format_number(interval[0], 3)} - {format_number(interval[1], 3)}" if interval else ""


def format_ratio(ratio: Ratio | None) -> str:
    if ratio is None:
        return ""
    low, high = ratio.interval or (1, 1)
    return f"{ratio.value:.2f}x" if low == high else f"{ratio.value:.2f}x ({low:.2f} - {high:.2f})"


def format_error(error: float | None) -> str:
    return "" if error is None else f"{error:.2g}"


def get_status_flags(row: Row) -> list[str]:
    flags = {"noisy": row.noisy and row.status is not Status.MISMATCH, "emulated": row.emulated}
    return [name for name, is_set in flags.items() if is_set]


def format_notes(notes: Iterable[tuple[str, str, str]]) -> list[str]:
    """Format each distinct label and text of `notes` once, with all its Shapes.

    A note is a label, a text and the name of a Shape. The name is "" if the note is not about one Shape.
    """
    shapes_by_note = group_values(((label, text), shape_name) for label, text, shape_name in notes)
    shape_lists = {note: ", ".join(filter(None, shape_names)) for note, shape_names in shapes_by_note.items()}
    return [
        f"{label}: {text}" if shapes in ("", UNTIMED_SHAPE) else f"{label} at {shapes}: {text}"
        for (label, text), shapes in shape_lists.items()
    ]


def print_results(rows: list[Row]) -> None:
    """Print one table per model and dataset, and another for its rows under load, each followed by its notes."""
    rows = [row.normalize_status() for row in rows]
    tables = group_values(((row.config.model, row.config.data_id, bool(row.config.request_rate)), row) for row in rows)
    for (model, *_), group in tables.items():
        create_console().print(f"\n{model}", style="bold")
        executed_rows = sorted((row for row in group if row.status.has_run), key=lambda row: row.shape)
        shared_fields = _get_shared_fields(group)
        varying_fields = tuple(set(CONFIG_FIELDS) - set(shared_fields))
        if shared_label := format_label(group[0].config, excluded_fields=varying_fields + TITLE_FIELDS):
            create_console().print(f"every row: {shared_label}")
        if table_rows := [_format_row(row, shared_fields + TITLE_FIELDS) for row in executed_rows]:
            headings = [*dict.fromkeys(name for cells in table_rows for name in cells if name != "status"), "status"]
            lines = ([cells.get(name, "") for name in headings] for cells in table_rows)
            print_table(headings, lines, text_column_count=2)
        cell_notes = format_notes(note for row in group for note in _iter_cell_notes(row, shared_fields + TITLE_FIELDS))
        variable_notes = dict.fromkeys(f"note: measured with {row.variables}" for row in group if row.variables)
        for note in (*dict.fromkeys(_iter_score_notes(executed_rows)), *cell_notes, *variable_notes):
            create_console().print(note)


def _get_shared_fields(rows: list[Row]) -> tuple[str, ...]:
    """Return the Config fields that are equal in all rows and are printed once. Engine and precision stay per row."""
    names = (name for name in CONFIG_FIELDS if name not in ("engine", "precision", "reference"))
    return tuple(name for name in names if len({row[name] for row in rows}) == 1)


def print_profiles(run_state: RunState) -> None:
    for profile in run_state.get_profiles():
        title = f"{format_label(profile.config, excluded_fields=())}, {profile.shape}"
        create_console().print(f"\nprofile of {title}: {profile.reason or profile.trace}")
        if top_operators := profile.operators[:MAX_PROFILE_OPERATORS]:
            table_rows = [
                (timing.operator, format_number(timing.ms, 3), f"{profile.get_time_share(timing):.0%}", timing.provider)
                for timing in top_operators
            ]
            print_table(("operator", "ms", "share", "provider"), table_rows)


def _format_row(row: Row, excluded_fields: tuple[str, ...]) -> dict[str, str]:
    """Return the row's formatted cells, keyed by heading."""
    timing_cells = {
        "median ms": format_number(row.median_latency_ms),
        "95% interval": format_interval(row.interval),
        "first token ms": format_number(row.ttft_ms, 3),
        "tokens/s": format_number(row.tokens_per_s, 3),
        "tokens/step": format_number(row.tokens_per_step if row.config.speculative_tokens else None, 3),
        "items/s": format_number(row.throughput, 3) if row.has_distinct_throughput else "",
        "vs torch": format_ratio(get_speedup(row)),
    }
    timing_cells = timing_cells if row.is_timed else dict.fromkeys(timing_cells, "")
    return {
        "shape": _format_shape(row),
        "config": format_label(row.config, excluded_fields),
        **(format_load_cells(row) if row.config.request_rate else timing_cells),
        row.task_metric or "score": format_number(row.task_score),
        "exact match": format_number(row.exact_match),
        "flips": "" if row.flips is None else str(row.flips),
        "KL": format_error(row.kl_divergence),
        "top-1": format_number(row.new_tokens and row.top1_agreement, 3),
        "cosine": format_number(row.embedding_cosine),
        "error": format_error(row.relative_error),
        "size MB": format_number(row.size_mb, 3),
        "status": ", ".join([row.status, *get_status_flags(row)]),
    }


def format_load_cells(row: Row) -> dict[str, str]:
    """Return the formatted request rate and figures of a row under load, keyed by heading."""
    figures = {heading: format_number(value, 3) for heading, value in get_load_values(row).items()}
    return {"requests/s": f"{row.config.request_rate:.10g}"} | figures


def _iter_score_notes(rows: list[Row]) -> Iterator[str]:
    """Yield notes on the data behind the task scores: row counts, the fp32 score and truncation."""
    required_row_count = get_required_row_count(MIN_SCORE)
    warning = f"Too few rows for a decision: ruling out a loss of {1 - MIN_SCORE:.0%} requires {required_row_count}"
    for row in rows:
        if row.task_metric and row.data_rows:
            row_count, reference_score = format_count(row.data_rows, "row"), format_number(row.reference_score)
            note = f"{row.task_metric} on {row_count}; fp32 has {reference_score}"
            yield f"{note}. {warning}" if row.data_rows < required_row_count else note
        elif row.data_rows:
            yield f"no task metric on {format_count(row.data_rows, 'row')}: only the outputs are compared with fp32's"
        if row.config.speculative_tokens and not row.config.data:
            yield "note: the gain of --speculative_tokens depends on the prompts: measure yours with --data"
        if row.cut_rows:
            yield f"note: {row.cut_rows} of these rows exceeded the maximum length and were truncated"


def _format_shape(row: Row) -> str:
    return str(row.shape) if row.shape.batch_size else UNTIMED_SHAPE


def _format_cell_location(row: Row) -> str:
    return _format_shape(row) + (f" and {row.config.request_rate:.10g}/s" if row.config.request_rate else "")


def _iter_cell_notes(row: Row, excluded_fields: tuple[str, ...]) -> Iterator[tuple[str, str, str]]:
    """Yield the notes on `row` for `format_notes`, such as why it has no result and what is unfused."""
    name = format_label(row.config, excluded_fields)
    if row.reason:
        yield f"{row.status}: {name}", row.reason, _format_cell_location(row)
    if row.noisy and row.status is Status.OK:
        yield f"noisy: {row.config.engine} on {row.config.device}", row.noisy_reason, ""
    if row.note:
        yield f"note: {name}", row.note, ""
    if row.mix:
        yield f"mixed: within {row.config.target_error:g}", row.mix, ""
    if row.mix and row.status is Status.OK and (row.relative_error or 0) > row.config.target_error:
        yield f"note: {name}", "the error exceeds --target_error on these inputs", _format_shape(row)
    if row.checked_against:
        yield f"note: {name}", f"checked against {row.checked_against} alone: --reference names its checkpoint", ""
    if row.graph_changes:
        yield f"note: {row.config.model_name}", f"the timed graph also {row.graph_changes}", ""
    fused, expected = row.attention_fused or 0, row.attention_expected
    expects_fusion = row.config.optimizer == "by_script" and "disable_attention" not in row.config.switches
    if expects_fusion and expected and (fused < expected or not row.shape.batch_size):
        yield f"note: {name}", f"{fused} of {expected} attentions fused", ""
