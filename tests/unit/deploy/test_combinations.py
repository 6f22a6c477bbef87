"""Selection and evaluation of a combination of Configs for the parts of a model."""

import pytest

from benchmark.analysis.limits import Limits
from benchmark.analysis.recommend import make_decisions
from benchmark.deploy.plan.combinations import PartCombination, group_parts_by_model, measure_combinations
from tests.support.factories import make_row

ORT = "onnxruntime"


def measure_mock_combination(get_combination_row, full_model_ms=8.0):
    """Return the PartCombination for a model whose parts have int8 rows, and the setups with parts that were measured.

    get_combination_row(setup) returns the mock measurement of a setup that has parts.
    """
    rows = [make_row(), make_row(ORT, full_model_ms)]
    for name in ("encoder", "decoder", "encoder.block"):
        int8_row = make_row(ORT, 1 if name == "encoder" else 2, precision="int8", relative_error=0.04, component=name)
        rows += [make_row(ms=5, component=name), make_row(ORT, 3, component=name), int8_row]
    rows.append(make_row(ORT, 0.1, component="encoder", threads=2))
    decisions, measured_setups = make_decisions(rows, Limits()), []
    [part_decisions] = group_parts_by_model(decisions).values()

    def measure_setups(shapes_by_setup):
        measured_setups.extend(setup for setup in shapes_by_setup if setup.parts)
        rows_by_config = {row.config: row for row in rows}
        return {
            (setup, shape): get_combination_row(setup) if setup.parts else rows_by_config[setup.config]
            for setup, shapes in shapes_by_setup.items()
            for shape in shapes
        }

    return measure_combinations({0: (decisions[0], part_decisions)}, Limits(), measure_setups)[0], measured_setups


def test_combination_parts_share_thread_count_and_do_not_overlap():
    combination, [setup] = measure_mock_combination(lambda _: make_row("parts", 4))
    assert {(part.component, part.precision, part.threads) for part in setup.parts} == {
        ("encoder", "int8", 1),
        ("decoder", "int8", 1),
    }
    assert not combination.get_rejection_reason(Limits())


def test_combination_over_error_limit_is_retried_with_more_accurate_parts():
    combination, measured_setups = measure_mock_combination(
        lambda setup: make_row("parts", 6, relative_error=0.07 * (setup.parts[0].precision == "int8"))
    )
    assert [setup.parts[0].precision for setup in measured_setups] == ["int8", "fp32"]
    assert not combination.get_rejection_reason(Limits())


@pytest.mark.parametrize(
    ("row", "full_model_ms", "message"),
    [
        (make_row("parts", 4, status="mismatch", reason="wrong"), 8, "mismatch: wrong"),
        (make_row("parts", 4, relative_error=0.2), 8, "over 0.05"),
        (make_row("parts", 9.5), 8, "under the 1.10x"),
        (make_row("parts", 4), 2, "whole model"),
    ],
)
def test_combination_is_rejected_when_inaccurate_or_not_faster(row, full_model_ms, message):
    combination, _ = measure_mock_combination(lambda _: row, full_model_ms)
    assert message in combination.get_rejection_reason(Limits())


@pytest.mark.parametrize(("full_model_ms", "is_rejected"), [(9.5, True), (10.5, False)])
def test_combination_is_rejected_when_full_model_is_faster_even_within_noise(full_model_ms, is_rejected):
    row, eager_row, full_model_row = (make_row(ORT, ms, interval=0.2) for ms in (10, 40, full_model_ms))
    combination = PartCombination([], None, row, eager_row, full_model_row)
    assert bool(combination.get_rejection_reason(Limits())) == is_rejected
