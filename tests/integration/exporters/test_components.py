"""`--components`: a submodule as a standalone model."""

import numpy as np
import pytest

from exporters.spec import ModelError, ModelSpec, Shape

SHAPE = Shape(3, 9)
COMPONENT_CASES = [
    ("t5", 2, ["encoder", "decoder"]),
    ("bart", 2, ["encoder", "decoder"]),
    ("whisper", 1, ["encoder", "decoder"]),
    ("bert", 3, ["embeddings", "encoder", "pooler"]),
    ("llama", 2, ["layers.0.self_attn", "layers.1"]),
]


def load_wrapper(model_directory, input_count=1, component=""):
    from exporters.models import loading

    return loading.load_model(ModelSpec("tiny", model_directory, "0", input_count=input_count, component=component))


@pytest.mark.parametrize(("architecture", "input_count", "component_names"), COMPONENT_CASES)
def test_component_outputs_match_submodule_outputs_in_full_model(
    get_tiny_model, architecture, input_count, component_names
):
    from exporters.models.model_wrapper import to_named_tensors

    model_directory = get_tiny_model(architecture)
    full_model, hook_outputs = load_wrapper(model_directory, input_count), []
    for name in component_names:
        component = load_wrapper(model_directory, input_count, name)
        submodule = full_model.model.get_submodule(name)
        for padded in {False, input_count > 1}:
            with submodule.register_forward_hook(lambda module, inputs, output: hook_outputs.append(output)):
                full_model.compute_outputs(full_model.make_inputs(SHAPE, padded=padded))
            expected_outputs = to_named_tensors(hook_outputs[-1])
            actual_outputs = component.compute_outputs(component.make_inputs(SHAPE, padded=padded))
            assert list(actual_outputs) == list(expected_outputs)
            assert list(expected_outputs) == component.output_names
            for output_name, expected in expected_outputs.items():
                np.testing.assert_allclose(actual_outputs[output_name], expected, atol=1e-5)


@pytest.mark.parametrize(("architecture", "input_count", "component_names"), COMPONENT_CASES)
def test_replace_submodules_with_components_preserves_outputs(
    get_tiny_model, architecture, input_count, component_names
):
    from exporters.models.components import replace_submodules

    model_directory, called_names = get_tiny_model(architecture), []

    def make_delegate(name):
        component = load_wrapper(model_directory, input_count, name)

        def call_component(inputs):
            called_names.append(name)
            return component.compute_outputs(inputs)

        return call_component

    full_model = load_wrapper(model_directory, input_count)
    delegating_model = load_wrapper(model_directory, input_count)
    replace_submodules(delegating_model, {name: make_delegate(name) for name in component_names})
    for padded in (False, input_count > 1):
        inputs = full_model.make_inputs(SHAPE, padded=padded)
        actual_outputs = delegating_model.compute_outputs(inputs)
        for output_name, expected in full_model.compute_outputs(inputs).items():
            np.testing.assert_allclose(actual_outputs[output_name], expected, atol=1e-5)
    assert called_names == component_names * 2


def test_component_inputs_are_unchanged_after_cast(get_tiny_model):
    component = load_wrapper(get_tiny_model("t5"), component="decoder")
    expected = component.make_inputs(SHAPE)["encoder_hidden_states"]
    np.testing.assert_array_equal(component.bfloat16().make_inputs(SHAPE)["encoder_hidden_states"], expected)


@pytest.mark.parametrize(
    ("architecture", "component", "message"),
    [
        ("bert", "encodr", "did you mean encoder"),
        ("bert", "encoder.layer", "0 times"),
        ("albert", "encoder.albert_layer_groups.0", "2 times"),
    ],
)
def test_load_model_raises_when_component_is_unknown_or_not_called_once(
    get_tiny_model, architecture, component, message
):
    with pytest.raises(ModelError, match=message):
        load_wrapper(get_tiny_model(architecture), component=component)
