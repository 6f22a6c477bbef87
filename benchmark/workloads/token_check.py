"""Comparison of an engine's generated tokens and logits with the reference."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from benchmark.core.config import TOLERANCES, Config
from benchmark.results.row import Accuracy
from benchmark.workloads.output_check import ErrorAccumulator, center_logits
from exporters.data.examples import Example
from exporters.pipeline.decoding import generate_tokens
from exporters.pipeline.speculation import SpeculativeDecoder
from exporters.precision.head import compute_kl_divergences
from exporters.spec import GenerationSettings, Precision

TIE_MARGIN = 1e-3
"""A top-1 margin below this fraction of the logits' spread is a tie, which fp32 rounding can resolve either way."""


class _ForcedDrafter:
    """Drafts the forced tokens, with each of `widths` in turn. Every second draft ends with a token to reject."""

    def __init__(self, forced_tokens: list[int], widths: deque[int]) -> None:
        self.remaining_tokens, self.widths = forced_tokens, widths
        self.draft_count = 0

    def append_token(self, token: int) -> None:
        del self.remaining_tokens[0]

    def propose_draft(self, max_count: int) -> list[int]:
        width = next(width for width in self.widths if width <= max_count + 1)
        self.widths.remove(width)
        self.widths.append(width)
        draft = self.remaining_tokens[: width - 1]
        self.draft_count += 1
        if len(draft) > 1 and self.draft_count % 2:
            draft[-1] = int(not draft[-1])
        return draft


class TokenCheck:
    def __init__(self, config: Config, step_widths: Sequence[int] = ()) -> None:
        """`step_widths` are those of speculative decoding, or empty."""
        self.step_widths = deque(sorted(step_widths, reverse=True))
        self.requires_exact_tokens = config.tolerance <= TOLERANCES[Precision.FP32]
        self.accumulator = ErrorAccumulator()
        self.divergence_sum = 0.0
        self.failure_reason = self.token_mismatch = ""

    def add_free_run(self, example: Example, generated_tokens: Sequence[Any]) -> None:
        """In fp32, require each row of `generated_tokens` to match transformers' `generate` up to its first tie."""
        if not self.requires_exact_tokens or "greedy" not in example.annotations:
            return
        expected = example.annotations["greedy"][: len(generated_tokens)]
        mismatches = np.array(generated_tokens)[: len(expected), : expected.shape[1]] != expected
        for row in np.flatnonzero(mismatches.any(0)):
            step = int(mismatches[:, row].argmax())
            if example.annotations["leads"][step, row] > TIE_MARGIN:
                self.token_mismatch = f"new token {step + 1} differs from the output of transformers' generate"

    def add_forced_run(self, example: Example, decoder: Any, settings: GenerationSettings) -> None:
        """Accumulate logit errors under teacher forcing, so that one wrong token does not affect later steps."""
        forced_tokens = example.annotations["forced"]
        if self.step_widths and forced_tokens.shape[1] == 1:
            drafter = _ForcedDrafter(forced_tokens[:, 0].tolist(), self.step_widths)
            decoder = SpeculativeDecoder(decoder, drafter, len(forced_tokens))
        expected_by_step = dict(zip(example.annotations["steps"].tolist(), example.annotations["logits"]))
        start_token, rescale_length = settings["start_token"], settings["rescale_length"]
        steps = generate_tokens(
            decoder, example.inputs, start_token, len(forced_tokens), forced_tokens, rescale_length=rescale_length
        )
        for step, _ in enumerate(steps):
            if step not in expected_by_step:
                continue
            logits, expected = decoder.logits(), expected_by_step[step]
            if logits.shape != (expected_shape := (forced_tokens.shape[1], expected.shape[1])):
                self.failure_reason = f"the logits have shape {logits.shape}: expected {expected_shape}"
                return
            if not np.isfinite(actual := logits[example.annotations["checked_rows"]]).all():
                self.failure_reason = "the logits are not finite: the model may overflow this precision"
                return
            actual, expected = center_logits(actual), center_logits(expected)
            self.accumulator.add_vectors(actual, expected)
            self.divergence_sum += float(compute_kl_divergences(expected, actual).sum())

    def get_result(self, tolerance: float) -> tuple[Accuracy, str]:
        """Return the accuracy and the mismatch reason, which is "" if the check passes."""
        if self.failure_reason or not self.accumulator.vector_count:
            return Accuracy(), self.failure_reason or self.token_mismatch
        vector_count = self.accumulator.vector_count
        accuracy = replace(
            self.accumulator.compute_accuracy(), top1_agreement=self.accumulator.top1_match_count / vector_count
        )
        accuracy.kl_divergence = max(0.0, self.divergence_sum / vector_count)
        if (error := accuracy.relative_error or 0) > tolerance:
            return accuracy, f"logits differ from PyTorch fp32 by {error:.3g}; the tolerance is {tolerance:g}"
        return accuracy, self.token_mismatch
