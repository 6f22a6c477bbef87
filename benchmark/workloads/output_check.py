"""Comparison of an engine's outputs with the reference outputs."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchmark.engines.base import Job
from benchmark.results.row import Accuracy
from exporters.data.examples import Example
from exporters.spec import Arrays


@dataclass
class ErrorAccumulator:
    """Running sums of the error over the vectors of one output."""

    vector_count: int = 0
    element_count: int = 0
    top1_match_count: int = 0
    max_abs_diff: float = 0
    abs_diff_sum: float = 0
    squared_diff_sum: float = 0
    expected_squared_sum: float = 0
    actual_squared_sum: float = 0
    dot_product: float = 0

    def add_vectors(self, actual: Any, expected: Any) -> None:
        # Avoid BLAS: its threads would continue to spin during the timed calls.
        difference = np.abs(actual - expected)
        self.vector_count += len(actual)
        self.element_count += actual.size
        self.top1_match_count += int((actual.argmax(-1) == expected.argmax(-1)).sum())
        self.max_abs_diff = max(self.max_abs_diff, float(difference.max()))
        self.abs_diff_sum += float(difference.sum())
        self.squared_diff_sum += float(np.square(difference).sum())
        self.expected_squared_sum += float(np.square(expected).sum())
        self.actual_squared_sum += float(np.square(actual).sum())
        self.dot_product += float((actual * expected).sum())

    def compute_accuracy(self) -> Accuracy:
        expected_norm, actual_norm, difference_norm = map(
            math.sqrt, (self.expected_squared_sum, self.actual_squared_sum, self.squared_diff_sum)
        )
        return Accuracy(
            relative_error=difference_norm / expected_norm if expected_norm else difference_norm,
            max_abs_diff=self.max_abs_diff,
            mean_abs_diff=self.abs_diff_sum / self.element_count,
            cosine=self.dot_product / (expected_norm * actual_norm)
            if expected_norm and actual_norm
            else float(expected_norm == actual_norm),
            checked_items=self.vector_count,
        )


class OutputCheck:
    """Accumulates the errors for the examples of one Shape. Padded synthetic examples are evaluated separately."""

    def __init__(self, vocabulary_outputs: Collection[str], job: Job | None = None) -> None:
        self.vocabulary_outputs = vocabulary_outputs
        self.output_names = job.output_names if job else None
        self.separates_padded = not (job and job.config.data)
        self.accumulators: dict[tuple[str, bool], ErrorAccumulator] = defaultdict(ErrorAccumulator)
        self.failure_reason = ""
        self.reference_name = "its unoptimized run" if job and job.model and not job.model.identity else "PyTorch fp32"

    def add_outputs(self, example: Example, outputs: Arrays) -> None:
        for name, expected in example.outputs.items():
            # An ONNX file may have fewer outputs.
            if (self.output_names and name not in self.output_names) or not expected.values.size:
                continue
            if (output := outputs.get(name)) is None or output.shape != expected.shape:
                actual_description = "is missing" if output is None else f"has shape {output.shape}"
                self.failure_reason = (
                    f"{name} {actual_description}; expected shape {expected.shape}, as in {self.reference_name}"
                )
                continue
            actual_values = expected.select_rows(output).astype(np.float64)
            expected_values = expected.values.astype(np.float64)
            if not np.isfinite(actual_values if example.is_padded else output).all():
                self.failure_reason = f"{name} is not finite: the model may overflow this precision"
                continue
            if name in self.vocabulary_outputs:
                actual_values, expected_values = center_logits(actual_values), center_logits(expected_values)
            accumulator = self.accumulators[name, example.is_padded and self.separates_padded]
            accumulator.add_vectors(actual_values, expected_values)

    def get_result(self, tolerance: float) -> tuple[Accuracy, str]:
        """Return the accuracy of the worst output and the mismatch reason, which is "" within `tolerance`."""
        if self.failure_reason:
            return Accuracy(), self.failure_reason
        accuracies, agreements = {}, []
        for (name, padded), accumulator in self.accumulators.items():
            accuracies[f"{name} on a padded batch" if padded else name] = accumulator.compute_accuracy()
            if "logits" in name and accumulator.element_count > accumulator.vector_count:
                agreements.append(accumulator.top1_match_count / accumulator.vector_count)
        error, worst_output = max((accuracy.relative_error or 0, name) for name, accuracy in accuracies.items())
        worst = replace(accuracies[worst_output], top1_agreement=min(agreements, default=None))
        mismatch = f"{worst_output} differs from {self.reference_name} by {error:.3g}; the tolerance is {tolerance:g}"
        return worst, "" if error <= tolerance else mismatch


def center_logits(logits: Any) -> Any:
    """Subtract each token's mean logit. Softmax is invariant to that offset, which would mask real errors."""
    return logits.astype(np.float64, copy=False) - logits.mean(-1, keepdims=True, dtype=np.float64)
