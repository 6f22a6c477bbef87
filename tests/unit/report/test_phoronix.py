"""The Phoronix output format."""

from dataclasses import replace

from benchmark.core.status import Status
from benchmark.report import phoronix
from benchmark.results import record
from benchmark.results.aggregation import build_detail_rows
from tests.support.paths import FIXTURES


def test_print_results_prints_no_value_when_status_is_not_ok(capsys):
    run_state = record.read_run_state(FIXTURES / "record_v1.jsonl")
    rows = [replace(row, status=Status.MISMATCH, reason="wrong") for row in build_detail_rows(run_state)]
    phoronix.print_results(run_state, rows)
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    assert stderr.count("mismatch: wrong") == 6
