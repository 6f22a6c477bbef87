"""The default tolerance, label and ID of a Config."""

import pytest

from benchmark.core.config import CONFIG_FIELDS, Config, format_label


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, 1e-4),
        ({"tf32": True}, 0.02),
        ({"switches": "enable_gelu_approximation"}, 0.02),
        ({"fast_math": True}, 0.1),
        ({"precision": "int8", "tf32": True}, 0.15),
    ],
)
def test_default_tolerance_depends_on_precision_and_approximations(overrides, expected):
    assert Config("m", "onnxruntime", **overrides).tolerance == expected


@pytest.mark.parametrize("field_name", CONFIG_FIELDS)
def test_every_field_affects_label_and_id(field_name):
    original = Config("m", "onnxruntime", provider="CPUExecutionProvider")
    value_by_type = {bool: True, int: 7, float: 0.5, str: '{"other": 1}'}
    modified = Config.from_dict(original.to_dict() | {field_name: value_by_type[type(getattr(original, field_name))]})
    assert format_label(modified, excluded_fields=()) != format_label(original, excluded_fields=())
    assert modified.id != original.id
