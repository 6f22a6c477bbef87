"""Builders on synthetic data: calibration inputs, and reference examples with PyTorch eager fp32 outputs."""

import math
from pathlib import Path

import numpy as np

from exporters.cache.metadata import CalibrationMetadata, ForwardReferenceMetadata
from exporters.data import examples
from exporters.data.base import BatchGenerator
from exporters.data.examples import Example, ExpectedOutput
from exporters.models.loading import load_shared_model
from exporters.models.model_wrapper import ModelWrapper
from exporters.spec import Arrays, ModelError, ModelSpec, Shape

MAX_STORED_VALUES = 1 << 20
"""Per output and example. The rows of a larger output are sampled."""
MIN_CHECKED_VALUES = 64
"""An output with fewer values is checked on additional inputs, up to MAX_VARIANTS."""
MAX_VARIANTS = 16
CALIBRATION_SEQUENCE_LENGTH = 128
CALIBRATION_BATCH_COUNT = 4


def build_reference(
    output_directory: Path, spec: ModelSpec, data: BatchGenerator, shape: Shape, min_rows: int
) -> ForwardReferenceMetadata:
    """Save the reference examples for `shape`. The first example is unpadded and is the one that is timed."""
    wrapper = load_shared_model(spec)

    def make_example(variant: int, padded: bool = False) -> Example:
        inputs = wrapper.make_inputs(shape, variant, padded, data)
        outputs = wrapper.compute_outputs(inputs)
        return Example(inputs, sample_expected_outputs(wrapper, inputs, outputs, MAX_STORED_VALUES))

    reference_examples = [make_example(0)]
    required_variants = [
        max(MIN_CHECKED_VALUES / output.values.size, min_rows / output.rows.size)
        for output in reference_examples[0].outputs.values()
    ]
    variant_count = min(MAX_VARIANTS, math.ceil(max(required_variants)))
    reference_examples += [make_example(variant) for variant in range(1, variant_count)]
    if spec.input_count > 1 and shape.sequence_length > 1:
        reference_examples += [make_example(variant_count + variant, padded=True) for variant in range(variant_count)]
    examples.save_examples(output_directory, reference_examples)
    return get_output_metadata(wrapper, reference_examples[0])


def get_output_metadata(wrapper: ModelWrapper, example: Example) -> ForwardReferenceMetadata:
    outputs, vocabulary_size = example.outputs, wrapper.signature.vocabulary_size
    vocabulary_outputs = [name for name in outputs if "logits" in name and outputs[name].width == vocabulary_size]
    return {"outputs": list(outputs), "vocabulary": vocabulary_outputs}


def build_calibration_inputs(output_directory: Path, spec: ModelSpec, data: BatchGenerator) -> CalibrationMetadata:
    wrapper = load_shared_model(spec)
    batch_size = 2 if wrapper.info.modality == "text" else 1
    shape = spec.fixed_shape or wrapper.info.clamp_shape(Shape(batch_size, CALIBRATION_SEQUENCE_LENGTH))
    input_batches = [wrapper.make_inputs(shape, variant, data=data) for variant in range(CALIBRATION_BATCH_COUNT)]
    examples.save_examples(output_directory, [Example(inputs) for inputs in input_batches])
    return {"head_width": wrapper.head_width, "shape": shape}


def sample_expected_outputs(
    wrapper: ModelWrapper, inputs: Arrays, full_outputs: Arrays, max_values: int
) -> dict[str, ExpectedOutput]:
    """Return the non-padding rows of each of `full_outputs`, sampled down to `max_values` values per output."""
    outputs = {}
    for name, output in full_outputs.items():
        is_per_token = wrapper.dimensions[name][1:2] == ["sequence_length"]
        width = 1 if output.ndim < 2 or (is_per_token and output.ndim == 2) else output.shape[-1]
        rows = np.arange(output.size // width)
        mask = inputs.get("attention_mask")
        if is_per_token and mask is not None and mask.shape == output.shape[:2]:
            rows = rows.reshape(*mask.shape, -1)[mask > 0].ravel()
        if rows.size * width > max_values:
            rows = np.sort(np.random.default_rng(0).choice(rows, max(1, max_values // width), replace=False))
        outputs[name] = ExpectedOutput(output.shape, width, rows, output.reshape(-1, width)[rows])
        if not np.isfinite(outputs[name].values).all():
            raise ModelError(f"the model's output {name} has values that are not finite: check its weights")
    return outputs
