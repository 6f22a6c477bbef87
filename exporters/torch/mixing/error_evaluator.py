"""Measurement of a model's relative output error on the search's evaluation inputs."""

import math
from collections.abc import Iterator, Sequence

import torch

from exporters.models.model_snapshot import ModelSnapshot
from exporters.models.model_wrapper import ModelWrapper
from exporters.precision import int8
from exporters.spec import Arrays

MARGIN_STANDARD_ERRORS = 2
"""The safety margin added to a measured error, in standard errors."""


class ErrorEvaluator:
    """Holds the evaluation inputs and their fp32 outputs. Each of `input_sets` must meet the target separately."""

    def __init__(self, wrapper: ModelWrapper, input_sets: Sequence[list[Arrays]]) -> None:
        self.wrapper, self.input_sets = wrapper, input_sets
        with torch.no_grad():
            self.expected = [self._collect_outputs(feeds) for feeds in input_sets]

    def compute_outputs(self, inputs: Arrays) -> dict[str, torch.Tensor]:
        """Return the floating-point outputs as 2-D tensors.

        As in a run's output check, vocabulary logits have their mean subtracted, because softmax ignores an offset.
        """
        snapshot = ModelSnapshot(self.wrapper)
        raw_outputs = self.wrapper.forward_named(*self.wrapper.to_tensors(inputs))
        snapshot.restore_attributes()
        outputs = {}
        for name, output in raw_outputs.items():
            if "logits" in name and output.shape[-1] == self.wrapper.signature.vocabulary_size:
                output = output - output.mean(-1, keepdim=True)
            if output.is_floating_point():
                outputs[name] = output.reshape(-1, output.shape[-1] if output.ndim > 1 else 1)
        return outputs

    def _collect_outputs(self, feeds: list[Arrays]) -> dict[str, list[torch.Tensor]]:
        batches = [self.compute_outputs(inputs) for inputs in feeds]
        return {name: [batch[name] for batch in batches] for name in batches[0]}

    @torch.no_grad()
    def measure_error(self) -> float:
        """Return the maximum relative error over all outputs, including a margin.

        An output with few vectors gets a larger margin, because other inputs may give it a larger error.
        """
        errors = []
        for feeds, expected in zip(self.input_sets, self.expected):
            for name, batches in self._collect_outputs(feeds).items():
                differences = [actual - reference for actual, reference in zip(batches, expected[name])]
                relative_error = _compute_norm(differences) / _compute_norm(expected[name])
                errors.append(relative_error * (1 + _compute_margin(differences)))
        return max(errors)

    def iter_projections(self) -> Iterator[torch.Tensor]:
        """Yield each input's outputs projected on a random direction. A change in it estimates the relative error."""
        generator = torch.Generator().manual_seed(0)
        for feeds, expected in zip(self.input_sets, self.expected):
            for inputs in feeds:
                projection = torch.zeros(())
                for name, output in self.compute_outputs(inputs).items():
                    direction = torch.randn(output.shape, generator=generator)
                    projection = projection + (output * direction).sum() / _compute_norm(expected[name])
                yield projection


def _compute_margin(differences: list[torch.Tensor]) -> float:
    """Return the relative margin for sampling error.

    The coefficient of variation of the per-vector errors can reach 1. Its estimate from a small sample is doubled.
    """
    norms = torch.cat([batch.norm(dim=-1) for batch in differences])
    relative_std = float(norms.std() / norms.mean().clamp(min=int8.MIN_MAGNITUDE)) if len(norms) > 2 else 1
    return MARGIN_STANDARD_ERRORS * min(1, 2 * relative_std) / math.sqrt(len(norms))


def _compute_norm(batches: list[torch.Tensor]) -> float:
    return max(math.hypot(*(float(batch.norm()) for batch in batches)), int8.MIN_MAGNITUDE)
