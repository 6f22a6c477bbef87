"""`--format phoronix`: the lines that the Phoronix Test Suite parses."""

import statistics
import sys

from benchmark.core.config import format_label
from benchmark.core.errors import format_one_line
from benchmark.core.status import Status
from benchmark.report.terminal import format_number
from benchmark.results.row import Row
from benchmark.results.run_state import RunState

SIGNIFICANT_DIGITS = 6


def print_results(run_state: RunState, rows: list[Row]) -> None:
    """Print four statistics of the per-call rates of each `ok` cell, as pts/pytorch defines them."""
    for row in map(Row.normalize_status, rows):
        config, shape = row.config, row.shape
        name = format_one_line(f"{format_label(config, excluded_fields=())} {shape}")
        rates = [
            1e9 / sample for cell_round in run_state.cells[config.id, shape].rounds for sample in cell_round.samples_ns
        ]
        if config.request_rate:
            print(f"no result for {name}: its samples are the latencies of requests, not of batches", file=sys.stderr)
            continue
        if row.status is not Status.OK or not rates:
            print(f"no result for {name}: {row.status}: {row.reason}", file=sys.stderr)
            continue
        print(f"cell: {name}")
        for key, statistic in (("max", max), ("mean", statistics.fmean), ("min", min), ("std", statistics.pstdev)):
            print(f"batches_per_second_{key}: {format_number(statistic(rates), SIGNIFICANT_DIGITS)}")
