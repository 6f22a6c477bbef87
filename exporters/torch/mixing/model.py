"""A model whose linear layers can each run in any layer format, with estimates of each format's time and error."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from exporters.models.model_wrapper import ModelWrapper
from exporters.precision import int8, mix
from exporters.precision.mix import FP32_FORMAT, INT8_FORMAT, ROTATED_FORMAT, FormatCost, MixedLayer
from exporters.precision.policy import NO_LINEAR_LAYERS_REASON
from exporters.spec import Arrays, Unsupported
from exporters.torch import quantization
from exporters.torch.mixing.error_evaluator import ErrorEvaluator
from exporters.torch.mixing.gptq import quantize_gptq


class MixedModel:
    """A model with int8 variants of its linear layers. Layers with the same input form a group with one format."""

    def __init__(self, wrapper: ModelWrapper, feeds: list[Arrays]) -> None:
        """Calibrate on `feeds`, and quantize each layer in every format that it supports."""
        self.wrapper = wrapper
        magnitudes_by_layer = quantization.measure_channel_magnitudes(wrapper, feeds)
        if not magnitudes_by_layer:
            raise Unsupported(NO_LINEAR_LAYERS_REASON)
        self.layers = {name: wrapper.get_submodule(name) for name in magnitudes_by_layer}
        self.matrices = {name: quantization.get_matrices(layer)[0] for name, layer in self.layers.items()}
        self.groups, self.token_counts = self._trace_groups(feeds[0])
        self.weights: dict[tuple[str, str], int8.Int8Weights] = {}
        gram_matrices = self._compute_gram_matrices(feeds)
        for group in self.groups:
            matrices = [self.matrices[name] for name in group]
            factors = int8.compute_balanced_smoothing_factors(magnitudes_by_layer[group[0]], matrices)
            for name, matrix in zip(group, matrices):
                self.weights[name, INT8_FORMAT] = int8.Int8Weights.from_matrix(matrix, factors, reduce_range=True)
            if group[0] in gram_matrices:
                self._quantize_rotated(group, factors, gram_matrices.pop(group[0]).numpy())
        layer_factory = quantization.get_layer_factory(eager=True)
        self.quantized_layers = {
            key: layer_factory(weights, self.layers[key[0]].bias) for key, weights in self.weights.items()
        }

    def _compute_gram_matrices(self, feeds: list[Arrays]) -> dict[str, torch.Tensor]:
        """Return X'X for the input X of each group that can be rotated, keyed by the group's first layer."""
        channel_counts = {group[0]: len(self.matrices[group[0]]) for group in self.groups}
        gram_matrices = {
            name: torch.zeros(count, count) for name, count in channel_counts.items() if int8.can_rotate(count)
        }

        def accumulate_input(name: str, _: torch.nn.Module, args: tuple[torch.Tensor, ...], __: torch.Tensor) -> None:
            if name in gram_matrices:
                tokens = args[0].reshape(-1, channel_counts[name])
                gram_matrices[name].addmm_(tokens.T, tokens)

        with self._attach_hook(accumulate_input):
            for inputs in feeds:
                self.wrapper.compute_outputs(inputs)
        return gram_matrices

    def _quantize_rotated(self, group: list[str], factors: Any, gram_matrix: Any) -> None:
        gram_matrix = int8.rotate_matrix(int8.rotate_matrix(gram_matrix / np.outer(factors, factors)).T)
        concatenated = int8.rotate_matrix(np.hstack([self.matrices[name] for name in group]) * factors[:, None])
        splits = np.cumsum([self.matrices[name].shape[1] for name in group])[:-1]
        values, scales = quantize_gptq(concatenated, gram_matrix)
        for name, layer_values, layer_scales in zip(group, np.split(values, splits, -1), np.split(scales, splits, -1)):
            self.weights[name, ROTATED_FORMAT] = int8.Int8Weights(layer_values, layer_scales, factors, is_rotated=True)

    def _trace_groups(self, inputs: Arrays) -> tuple[list[list[str]], dict[str, int]]:
        """Run the model, and return the layer names grouped by input tensor and each layer's token count."""
        first_inputs: dict[str, torch.Tensor] = {}
        token_counts = dict.fromkeys(self.layers, 0)

        def record_input(name: str, _: torch.nn.Module, args: tuple[torch.Tensor, ...], __: torch.Tensor) -> None:
            first_inputs.setdefault(name, args[0])
            token_counts[name] += args[0][..., 0].numel()

        with self._attach_hook(record_input):
            self.wrapper.compute_outputs(inputs)
        groups = defaultdict(list)
        for name in self.layers:
            groups[id(first_inputs.get(name, name))].append(name)
        return list(groups.values()), token_counts

    @contextmanager
    def _attach_hook(self, hook: Any) -> Iterator[None]:
        handles = [layer.register_forward_hook(partial(hook, name)) for name, layer in self.layers.items()]
        yield
        for handle in handles:
            handle.remove()

    def estimate_costs(self, evaluator: ErrorEvaluator) -> list[dict[str, FormatCost]]:
        """Return each group's cost by layer format. The error is first-order: quantization error times gradient."""
        squared_errors = dict.fromkeys(self.quantized_layers, 0.0)

        def accumulate_error(name: str, inputs: torch.Tensor, expected: torch.Tensor, gradient: torch.Tensor) -> None:
            for key in ((name, INT8_FORMAT), (name, ROTATED_FORMAT)):
                if layer := self.quantized_layers.get(key):
                    squared_errors[key] += float(((layer(inputs) - expected) * gradient).square().sum())

        def register_gradient_hook(
            name: str, _: torch.nn.Module, args: tuple[torch.Tensor, ...], output: torch.Tensor
        ) -> Any:
            output = output if output.requires_grad else output.detach().requires_grad_()
            output.register_hook(partial(accumulate_error, name, args[0].detach(), output.detach()))
            return output.clone()  # The model may modify it in place.

        with self._attach_hook(register_gradient_hook), torch.enable_grad():
            for projection in evaluator.iter_projections():
                projection.backward()

        return [
            {
                layer_format: FormatCost(
                    time=self._estimate_time(group, layer_format),
                    squared_error=sum(squared_errors.get((name, layer_format), 0) for name in group),
                )
                for layer_format in mix.LAYER_FORMATS
                if layer_format == FP32_FORMAT or (group[0], layer_format) in squared_errors
            }
            for group in self.groups
        ]

    def _estimate_time(self, group: list[str], layer_format: str) -> float:
        in_features, out_features = len(self.matrices[group[0]]), sum(self.matrices[name].shape[1] for name in group)
        return max(1, self.token_counts[group[0]]) * mix.estimate_time(layer_format, in_features, out_features)

    @contextmanager
    def use_formats(self, layer_formats: Sequence[str]) -> Iterator[None]:
        """Run each group in its format from `layer_formats`, one per group, while the context is active."""
        overrides = [
            (name, layer_format)
            for group, layer_format in zip(self.groups, layer_formats)
            for name in group
            if layer_format != FP32_FORMAT
        ]
        for name, layer_format in overrides:
            self.layers[name].forward = self.quantized_layers[name, layer_format].forward
        yield
        for name, _ in overrides:
            del self.layers[name].forward

    def describe_layers(self, layer_formats: Sequence[str]) -> list[MixedLayer]:
        multiply_adds = {name: self.token_counts[name] * matrix.size for name, matrix in self.matrices.items()}
        total = sum(multiply_adds.values())
        return [
            MixedLayer(name, mix.hash_weights(self.matrices[name]), layer_format, index, multiply_adds[name] / total)
            for index, (group, layer_format) in enumerate(zip(self.groups, layer_formats))
            for name in group
        ]
