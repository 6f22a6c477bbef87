"""Latency ratios from paired bursts, on synthetic rows."""

import math

import pytest

import benchmark
from benchmark.results.ratios import compute_latency_ratio
from tests.support.comparison import make_interleaved_rows
from tests.support.factories import make_row, save_rows


@pytest.mark.parametrize(
    ("round_count", "burst_count", "process_noise"), [(2, 5, 0.005), (4, 1, 0.01), (4, 5, 0.01), (8, 7, 0.05)]
)
def test_ratio_interval_covers_true_ratio_under_host_drift(round_count, burst_count, process_noise):
    pairs = (
        make_interleaved_rows(seed, 1.2, round_count, burst_count, process_noise=process_noise) for seed in range(300)
    )
    intervals = [compute_latency_ratio(slower, faster).interval for faster, slower in pairs]
    assert sum(low < 1.2 < high for low, high in intervals) >= 0.9 * len(intervals)


def test_ratio_is_inverted_when_rows_are_swapped():
    first, second = make_interleaved_rows(0, 1.5, engine="torch")
    ratio, inverse = compute_latency_ratio(first, second), compute_latency_ratio(second, first)
    assert ratio.value * inverse.value == pytest.approx(1)
    assert ratio.interval[0] * inverse.interval[1] == pytest.approx(1)


def test_ratio_interval_widens_for_different_precisions_only_under_host_drift():
    def compute_half_width(**options):
        low, high = compute_latency_ratio(*make_interleaved_rows(0, 1, **options)).interval
        return math.log(high / low) / 2

    assert compute_half_width() < 0.04
    assert compute_half_width(precision="int8") > 0.1
    assert compute_half_width(drift=0, noise=0.005, process_noise=0.002, precision="int8") < 0.02


@pytest.mark.parametrize("bursts_ms", ["#1", "1.5 2.5", "#1 0 2", "#1 1,5", "#1 1..5", "#x 1"])
def test_load_names_column_when_bursts_are_malformed(tmp_path, bursts_ms):
    with pytest.raises(benchmark.UsageError, match="bursts_ms holds"):
        benchmark.load(save_rows([make_row(bursts_ms=bursts_ms)], tmp_path / "d.csv"))
