"""int8 linear layers for the PyTorch engines. The arithmetic is in `exporters.precision.int8`."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from exporters.cache.metadata import CalibrationMetadata, EngineArtifactMetadata
from exporters.cache.store import Artifact
from exporters.data import examples
from exporters.models import loading
from exporters.models.model_wrapper import ModelWrapper
from exporters.precision import head, int8
from exporters.precision.mix import load_weights
from exporters.precision.policy import NO_LINEAR_LAYERS_REASON, Layer, Policy, describe_unsupported_experts
from exporters.spec import DECODE, Arrays, ModelSpec, Precision, Unsupported
from exporters.torch import experts

RANGES_FILENAME, HEAD_FILENAME = "sizes.npz", "head.npz"
MAX_SCRATCH_TENSORS = 24


def measure_ranges(
    output_directory: Path, calibration: Artifact[CalibrationMetadata], spec: ModelSpec
) -> EngineArtifactMetadata:
    """Save the magnitude of each input channel of each linear layer, measured on the `calibration` inputs."""
    wrapper = loading.load_model(spec)
    _replace_all_experts(wrapper)
    hidden_states: list[torch.Tensor] = []
    if spec.stage == DECODE:  # The hook is prepended to run before the one that keeps only each row's last token.
        vocabulary_head = wrapper.model.get_output_embeddings()
        vocabulary_head.register_forward_pre_hook(
            lambda _, args: hidden_states.append(args[0].flatten(0, -2)), prepend=True
        )
    magnitudes_by_layer = measure_channel_magnitudes(wrapper, examples.load_inputs(calibration.directory))
    np.savez(output_directory / RANGES_FILENAME, **magnitudes_by_layer)
    if hidden_states:
        _calibrate_head(output_directory, vocabulary_head, torch.cat(hidden_states))
    return {}


def measure_channel_magnitudes(wrapper: ModelWrapper, feeds: Sequence[Arrays]) -> dict[str, Any]:
    """Return the input channel magnitudes, by layer name, of each quantizable layer that `feeds` execute."""
    stats_by_layer: dict[str, list[int8.ChannelStatistics]] = defaultdict(list)

    def record_stats(name: str, _: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        rows = args[0].reshape(-1, args[0].shape[-1])
        stats_by_layer[name].append(int8.ChannelStatistics(rows.abs().amax(0).numpy(), rows.square().mean(0).numpy()))

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for name, layer in _find_quantizable_layers(wrapper).items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(record_stats, name)))
        for inputs in feeds:
            wrapper(*wrapper.to_tensors(inputs))
    return {
        name: int8.ChannelStatistics.from_batches(batches).compute_magnitude()
        for name, batches in stats_by_layer.items()
    }


def _calibrate_head(output_directory: Path, layer: torch.nn.Module, hidden_states: torch.Tensor) -> None:
    """Save the vocabulary head's channel statistics, unless the int8 head's KL divergence is too high."""
    channel_means, channel_magnitudes = head.compute_mean_and_magnitude(hidden_states.numpy())
    tokens = head.sample_tokens(hidden_states)
    quantized_head = Int8Head(Int8Linear, layer, channel_means, channel_magnitudes, reduce_range=False)
    if head.is_within_tolerance(layer.forward(tokens).numpy(), quantized_head(tokens).numpy()):
        np.savez(output_directory / HEAD_FILENAME, middle=channel_means, size=channel_magnitudes)


def get_layer_factory(eager: bool) -> Callable[..., torch.nn.Module]:
    if eager and torch.backends.mkldnn.is_available():
        return partial(PackedInt8Linear, get_scratch=lru_cache(MAX_SCRATCH_TENSORS)(torch.empty))
    return Int8Linear


def apply_mix(wrapper: ModelWrapper, mix_directory: Path, eager: bool) -> int:
    """Replace the mix's int8 layers in place, and return the size of their weights in bytes."""
    layer_factory, weights_by_layer = get_layer_factory(eager), load_weights(mix_directory)
    for name, weights in weights_by_layer.items():
        wrapper.set_submodule(name, layer_factory(weights, wrapper.get_submodule(name).bias))
    return sum(weights.values.size for weights in weights_by_layer.values())


def _quantize_layer(
    layer_factory: Callable[..., torch.nn.Module], layer: torch.nn.Module, channel_magnitudes: Any, reduce_range: bool
) -> Any:
    """Return the int8 version of `layer`: per token, or per tensor if `channel_magnitudes` is None."""
    if isinstance(layer, experts.RoutedLinear):
        return Int8RoutedLinear(layer, channel_magnitudes, reduce_range)
    [matrix] = get_matrices(layer)
    factors = None if channel_magnitudes is None else int8.compute_smoothing_factors(channel_magnitudes, [matrix])
    return layer_factory(int8.Int8Weights.from_matrix(matrix, factors, reduce_range), layer.bias)


def quantize_model(wrapper: ModelWrapper, range_directories: Sequence[Path], reduce_range: bool, eager: bool) -> int:
    """Quantize the linear layers in place, and return the size of the int8 weights in bytes.

    The recipe is per token, or per tensor if `range_directories` is empty. Later directories override earlier ones.
    """
    layer_factory = get_layer_factory(eager)
    _replace_all_experts(wrapper)
    layers = _find_quantizable_layers(wrapper)
    magnitudes_by_layer = dict.fromkeys(() if range_directories else layers)
    for directory in range_directories:
        magnitudes_by_layer |= np.load(directory / RANGES_FILENAME)
    if not magnitudes_by_layer:
        raise Unsupported(NO_LINEAR_LAYERS_REASON)
    total_bytes = 0
    for name, channel_magnitudes in magnitudes_by_layer.items():
        layer = layers.pop(name)
        total_bytes += sum(matrix.size for matrix in get_matrices(layer))
        wrapper.set_submodule(name, _quantize_layer(layer_factory, layer, channel_magnitudes, reduce_range))
    if range_directories and (head_path := range_directories[-1] / HEAD_FILENAME).is_file():
        layer = wrapper.model.get_output_embeddings()
        quantized_head = Int8Head(layer_factory, layer, reduce_range=reduce_range, **np.load(head_path))
        for hook in layer._forward_pre_hooks.values():
            quantized_head.register_forward_pre_hook(hook)
        wrapper.model.set_output_embeddings(quantized_head)
        total_bytes += layer.weight.numel()
    return total_bytes


def _replace_all_experts(wrapper: ModelWrapper) -> None:
    experts.replace_experts(wrapper)
    if unsupported_experts := experts.find_unsupported_experts(wrapper):
        raise Unsupported(describe_unsupported_experts(unsupported_experts[0]))


def _find_quantizable_layers(wrapper: ModelWrapper) -> dict[str, torch.nn.Module]:
    policy = Policy.from_precision(Precision.INT8, wrapper.head_width)
    routed_layers = {name: layer for name, layer in wrapper.named_modules() if isinstance(layer, experts.RoutedLinear)}
    linear_layers = {}
    for name, layer in wrapper.named_modules():
        if type(layer) in (torch.nn.Linear, Conv1D):
            is_router = bool(routed_layers and experts.ROUTER_PATTERN.search(name))
            if policy.should_lower(Layer(name, get_matrices(layer)[0].shape[1], is_router)):
                linear_layers[name] = layer
    return linear_layers | routed_layers


def get_matrices(layer: torch.nn.Module) -> list[Any]:
    """Return the layer's weights as [in, out] matrices. GPT-2's `Conv1D` is a linear layer with a transposed weight."""
    if isinstance(layer, experts.RoutedLinear):
        return [matrix.detach().numpy() for matrix in layer.matrices]
    weight = layer.weight.detach().numpy()
    return [weight if isinstance(layer, Conv1D) else weight.T]


def _compute_token_max(x: torch.Tensor) -> torch.Tensor:
    return torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True)).clamp(min=int8.MIN_MAGNITUDE)


def _subtract_midpoint(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return `x` minus the midpoint of its range, that midpoint, and the quantization scale that covers the range."""
    low, high = x.min().clamp(max=0), x.max().clamp(min=int8.MIN_MAGNITUDE)
    scale = (high - low) / (2 * int8.INT8_MAX)
    midpoint = ((high + low) / 2 / scale).round() * scale
    return (x - midpoint).clamp(-int8.INT8_MAX * scale, int8.INT8_MAX * scale), midpoint, scale


class Int8Linear(torch.nn.Module):
    """An int8 linear layer that uses `torch._int_mm`, which TorchScript and Inductor can trace."""

    def __init__(self, weights: int8.Int8Weights, bias: torch.Tensor | None) -> None:
        super().__init__()
        values, scales, factors, self.is_rotated = weights
        self.per_token = factors is not None
        if self.per_token:
            self.smoothing = torch.nn.Buffer(torch.from_numpy(1 / factors))
        if self.is_rotated:
            self.rotation = torch.nn.Buffer(torch.tensor(int8.ROTATION_MATRIX))
        self.scales = torch.nn.Buffer(torch.from_numpy(scales / int8.INT8_MAX if self.per_token else scales))
        self.column_sums = torch.nn.Buffer(torch.from_numpy(values.sum(0) * scales).float())
        self.bias = torch.nn.Buffer(torch.zeros(len(scales)) if bias is None else bias.detach().clone())
        self.weight = torch.nn.Buffer(torch.empty(0))  # Some models cast a layer's input to the dtype of its weight.
        self.store_weights(torch.from_numpy(values))

    def store_weights(self, values: torch.Tensor) -> None:
        self.values = torch.nn.Buffer(values.contiguous())

    def smooth_input(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.smoothing

    def multiply_int8(self, x: torch.Tensor, inverse_scale: torch.Tensor) -> torch.Tensor:
        """Round `x * inverse_scale` to int8 and multiply it by the weights. May overwrite `x`."""
        values = (x * inverse_scale).round().to(torch.int8).flatten(0, -2)
        # `scales` must be the left operand: otherwise Inductor treats it as per-token scales and gives wrong results.
        return self.scales * torch._int_mm(values, self.values).unflatten(0, x.shape[:-1]).float()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.per_token:
            x = self.smooth_input(x)
            if self.is_rotated:
                x = (x.reshape(-1, int8.ROTATION_BLOCK_SIZE) @ self.rotation).view_as(x)
            token_max = _compute_token_max(x)
            return self.multiply_int8(x, int8.INT8_MAX / token_max).mul_(token_max).add_(self.bias)
        centered, midpoint, scale = _subtract_midpoint(x)
        return self.multiply_int8(centered, 1 / scale).mul_(scale).add_(self.bias + midpoint * self.column_sums)


class PackedInt8Linear(Int8Linear):
    """An `Int8Linear` for eager mode, which has no operator fusion: uses oneDNN's kernel and reuses its temporaries."""

    def __init__(self, weights: int8.Int8Weights, bias: torch.Tensor | None, get_scratch: Callable[..., Any]) -> None:
        super().__init__(weights, bias)
        self.get_scratch = get_scratch

    def store_weights(self, values: torch.Tensor) -> None:
        self.packed_weights = torch.ops.onednn.qlinear_prepack(values.T.contiguous(), None)
        self.zero_points = torch.zeros(len(self.scales), dtype=torch.int64)

    def smooth_input(self, x: torch.Tensor) -> torch.Tensor:
        return torch.mul(x, self.smoothing, out=self.get_scratch(x.shape, dtype=torch.float32))

    def multiply_int8(self, x: torch.Tensor, inverse_scale: torch.Tensor) -> torch.Tensor:
        # Adding 0.5 makes the truncating cast round to nearest.
        values = x.mul_(inverse_scale).add_(int8.ZERO_POINT + 0.5)
        for dtype in (torch.int16, torch.uint8):  # Two casts are faster than the direct one.
            values = self.get_scratch(x.shape, dtype=dtype).copy_(values)
        return torch.ops.onednn.qlinear_pointwise.default(
            values,
            1.0,
            int8.ZERO_POINT,
            self.packed_weights,
            self.scales,
            self.zero_points,
            None,
            1.0,
            0,
            torch.float32,
            "none",
            [],
            "",
        )


class Int8Head(torch.nn.Module):
    """An int8 vocabulary head. The mean hidden state and the mean weight row are applied in fp32.

    `middle` and `size` are the input channels' means and magnitudes, named after their keys in `HEAD_FILENAME`.
    """

    def __init__(self, layer_factory: Any, layer: torch.nn.Module, middle: Any, size: Any, reduce_range: bool) -> None:
        super().__init__()
        self.middle = torch.nn.Buffer(torch.from_numpy(middle))
        self.mean_weight_row = torch.nn.Buffer(layer.weight.detach().mean(0))
        centered_layer = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
        centered_layer.weight = torch.nn.Parameter(layer.weight.detach() - self.mean_weight_row)
        centered_layer.bias = torch.nn.Parameter(layer.forward(self.middle).detach())
        self.linear = _quantize_layer(layer_factory, centered_layer, size, reduce_range)
        self.weight = self.linear.weight

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x - self.middle
        return self.linear(x) + (x * self.mean_weight_row).sum(-1, keepdim=True)


class Int8RoutedLinear(torch.nn.Module):
    """An int8 `RoutedLinear`. The experts share smoothing factors, so one that calibration never selected has them."""

    def __init__(self, layer: torch.nn.Module, channel_magnitudes: Any, reduce_range: bool) -> None:
        super().__init__()
        matrices = get_matrices(layer)
        self.per_token = channel_magnitudes is not None
        factors = (
            int8.compute_smoothing_factors(channel_magnitudes, matrices)
            if self.per_token
            else np.ones(len(matrices[0]), np.float32)
        )
        quantized = [
            int8.quantize_matrix(matrix * factors[:, None], self.per_token, reduce_range) for matrix in matrices
        ]
        values, scales = map(np.stack, zip(*quantized))
        self.smoothing = torch.nn.Buffer(torch.from_numpy(1 / factors))
        self.values = torch.nn.Buffer(torch.from_numpy(values).contiguous())
        self.scales = torch.nn.Buffer(torch.from_numpy(scales))
        self.column_sums = torch.nn.Buffer(torch.from_numpy(values.sum(1) * scales).float())

    def multiply_int8(self, x: torch.Tensor, scale: torch.Tensor, expert_ids: torch.Tensor) -> torch.Tensor:
        product = experts.routed_product((x / scale).round().to(torch.int8), expert_ids, list(self.values.unbind()))
        return product * self.scales.index_select(0, expert_ids) * scale

    def forward(self, x: torch.Tensor, expert_ids: torch.Tensor) -> torch.Tensor:
        if self.per_token:
            x = x * self.smoothing
            return self.multiply_int8(x, _compute_token_max(x) / int8.INT8_MAX, expert_ids)
        centered, midpoint, scale = _subtract_midpoint(x)
        return self.multiply_int8(centered, scale, expert_ids) + midpoint * self.column_sums.index_select(0, expert_ids)
