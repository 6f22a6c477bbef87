"""The search for the fastest mix of precisions that keeps a model within a target error.

One backward pass estimates how much each layer's quantization changes the outputs, which ranks the layers. A bisection
with real int8 layers then finds how many of them, in that order, need a more precise format.
"""

import bisect
import math
import statistics
from pathlib import Path

from exporters.cache.metadata import CalibrationMetadata, EngineArtifactMetadata
from exporters.cache.store import Artifact
from exporters.data import examples
from exporters.data.built_in import SEARCH
from exporters.models import loading
from exporters.models.model_wrapper import ModelWrapper
from exporters.precision import int8, mix
from exporters.precision.mix import FP32_FORMAT, INT8_FORMAT, Mix
from exporters.spec import Arrays, ModelSpec, Shape, Unsupported
from exporters.torch import experts
from exporters.torch.mixing.error_evaluator import ErrorEvaluator
from exporters.torch.mixing.model import MixedModel

SHORT_TEXT_SHAPE = Shape(16, 16)
"""Evaluated separately, because short texts have different errors from long ones."""
SHORT_DECODER_SHAPE = Shape(1, 8)
"""The same for the decoder of a speech or vision model. Its tokens share one encoder input, and with it a part of their
error, so each input is evaluated separately."""
NEIGHBOR_COUNT = 4
"""How many of the nearest measurements calibrate the error estimate."""


def build_mix(
    output_directory: Path, calibration: Artifact[CalibrationMetadata], spec: ModelSpec, target_error: float
) -> EngineArtifactMetadata:
    """Search for the mix, save it with its int8 weights, and return the artifact's metadata."""
    if spec.graph:
        raise Unsupported("the search for a mix needs the checkpoint: name it with --reference")
    wrapper = loading.load_model(spec)
    experts.replace_experts(wrapper)
    has_routed_layers = any(isinstance(module, experts.RoutedLinear) for module in wrapper.modules())
    if has_routed_layers or experts.find_unsupported_experts(wrapper):
        raise Unsupported("mixed precision does not support a mixture of experts: use int8 or bf16")
    calibration_feeds, evaluation_sets = _load_inputs(wrapper, calibration)
    model, evaluator = MixedModel(wrapper, calibration_feeds), ErrorEvaluator(wrapper, evaluation_sets)
    fastest_mix = _find_fastest_mix(model, evaluator, target_error)
    fastest_mix.save_json(output_directory)
    layers = [layer for layer in fastest_mix.layers if layer.form != FP32_FORMAT]
    mix.save_weights(output_directory, {layer.name: model.weights[layer.name, layer.form] for layer in layers})
    return {"file": mix.MIX_FILE, "columns": {"mix": fastest_mix.format_summary()}}


def _load_inputs(
    wrapper: ModelWrapper, calibration: Artifact[CalibrationMetadata]
) -> tuple[list[Arrays], list[list[Arrays]]]:
    """Return the calibration feeds and separate sets of evaluation feeds. A run's output check uses neither."""
    feeds = examples.load_inputs(calibration.directory)
    if "shape" not in calibration.metadata:  # The calibration data is the user's rows.
        return feeds[::2], [feeds[1::2] or feeds]
    shape = Shape(*calibration.metadata["shape"])
    evaluation_sets = [[wrapper.make_inputs(shape, variant, data=SEARCH) for variant in range(len(feeds))]]
    if wrapper.info.modality == "text" and not wrapper.spec.fixed_shape:
        evaluation_sets.append([wrapper.make_inputs(wrapper.info.clamp_shape(SHORT_TEXT_SHAPE), data=SEARCH)])
    elif "decoder_input_ids" in wrapper.input_names and not wrapper.spec.fixed_shape:
        short_shape = wrapper.info.clamp_shape(SHORT_DECODER_SHAPE)
        evaluation_sets += [[wrapper.make_inputs(short_shape, variant, data=SEARCH)] for variant in range(len(feeds))]
    return feeds, evaluation_sets


def _find_fastest_mix(model: MixedModel, evaluator: ErrorEvaluator, max_error: float) -> Mix:
    costs = model.estimate_costs(evaluator)
    upgrades = mix.order_upgrades(costs)
    measured_errors: dict[int, float] = {}

    def get_formats(upgrade_count: int) -> list[str]:
        """Return each group's layer format after the first `upgrade_count` upgrades."""
        upgraded_formats = dict(upgrades[:upgrade_count])
        return [upgraded_formats.get(index, INT8_FORMAT) for index in range(len(costs))]

    def measure_error(upgrade_count: int) -> float:
        if upgrade_count not in measured_errors:
            with model.use_formats(get_formats(upgrade_count)):
                measured_errors[upgrade_count] = evaluator.measure_error()
        return measured_errors[upgrade_count]

    def estimate_error(upgrade_count: int) -> float:
        selected_costs = (cost[layer_format] for cost, layer_format in zip(costs, get_formats(upgrade_count)))
        return math.sqrt(sum(cost.squared_error for cost in selected_costs)) + int8.MIN_MAGNITUDE

    candidate_counts = range(len(upgrades))
    upgrade_count = bisect.bisect_left(candidate_counts, True, key=lambda count: measure_error(count) <= max_error)
    # A single measurement is noisy. The estimate is smooth, so use it, scaled to match the nearest measurements.
    nearest_counts = sorted(measured_errors, key=lambda count: abs(count - upgrade_count))[:NEIGHBOR_COUNT]
    scale = statistics.fmean(measure_error(count) / estimate_error(count) for count in nearest_counts)
    upgrade_count = next(
        (count for count in candidate_counts[upgrade_count:] if estimate_error(count) * scale <= max_error),
        len(upgrades),
    )
    return Mix(model.describe_layers(get_formats(upgrade_count)), measure_error(upgrade_count))
