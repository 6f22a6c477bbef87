"""The order in which `-p mixed` upgrades layers to a more precise format."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exporters.precision import mix

LAYER_PARAMETERS = st.tuples(st.integers(1, 64), st.integers(1, 400), st.floats(0, 1), st.floats(0, 1))


@settings(derandomize=True, deadline=None)
@given(st.lists(LAYER_PARAMETERS, min_size=1, max_size=6))
def test_order_upgrades_is_monotonic_sorted_by_gain_and_ends_in_fp32(layers):
    costs = [
        {
            layer_format: mix.FormatCost(mix.estimate_time(layer_format, input_size, output_size), error)
            for layer_format, error in zip(mix.LAYER_FORMATS, [*errors, 0])
        }
        for input_size, output_size, *errors in layers
    ]
    formats, gains = [mix.INT8_FORMAT] * len(costs), []
    for index, layer_format in mix.order_upgrades(costs):
        current, upgraded = costs[index][formats[index]], costs[index][layer_format]
        assert upgraded.time > current.time
        gains.append((current.squared_error - upgraded.squared_error) / (upgraded.time - current.time))
        formats[index] = layer_format
    assert formats == [mix.FP32_FORMAT] * len(costs)
    assert gains == pytest.approx(sorted(gains, reverse=True))
