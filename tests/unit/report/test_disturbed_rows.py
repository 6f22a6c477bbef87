"""The text output for rows that other processes slowed."""

import json
from dataclasses import replace

from benchmark.report import json_document, phoronix, terminal
from benchmark.results import record
from benchmark.results.aggregation import build_detail_rows
from tests.support.paths import FIXTURES


def test_contended_row_of_format_1_record_prints_no_latency(capsys):
    run_state = record.read_run_state(FIXTURES / "record_v1.jsonl")
    rows = [replace(row, contention=0.4) for row in build_detail_rows(run_state) if row["status"] == "ok"]
    phoronix.print_results(run_state, rows)
    assert capsys.readouterr().out == ""
    json_document.print_document(run_state, rows)
    cells = json.loads(capsys.readouterr().out)["results"]
    assert {cell["status"] for cell in cells} == {"disturbed"}
    assert {cell["latency_ms"] for cell in cells} == {None}
    terminal.print_results(rows)
    assert "median ms" not in capsys.readouterr().out
