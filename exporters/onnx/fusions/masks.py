"""Classification of the terms added to attention scores. They are evaluated, so any construction of a mask works."""

from dataclasses import dataclass
from functools import cache, reduce

import numpy as np
import onnx_ir as ir

from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.graph import INT32, INT64
from exporters.onnx.graph_runner import find_ancestors

MASK_THRESHOLD = -9000.0
"""A bias below this gives the score zero attention weight."""
PADDING_BIAS = np.array([-10_000, 0], np.float32)
"""Indexed by the mask's value. It equals ONNX Runtime's padding bias, and leaves fp16 headroom for another bias."""
MASK_INPUT = "attention_mask"


@dataclass(frozen=True)
class ScoreTerm:
    """A term `value * factor` added to the scores. A boolean `value` masks them wherever it equals `factor`."""

    value: ir.Value
    factor: float


@dataclass(frozen=True)
class MaskInputs:
    """Score terms converted to the causal flag, padding mask and bias of a fused attention operator."""

    causal: bool
    padding: ir.Value | None
    bias: ir.Value | None


class MaskConverter:
    """Converts score terms to `MaskInputs`, and caches the values that layers can share."""

    def __init__(self, context: RewriteContext) -> None:
        self.context = context
        self.classify_term = cache(self._classify_term)
        self.get_2d_mask = cache(self._build_2d_mask)
        self.get_padding_input = cache(self._build_padding_input)
        self.get_padding_term = cache(self._build_padding_term)
        self.bias_cache: dict[tuple[object, ...], ir.Value] = {}

    def convert_terms(
        self, terms: list[ScoreTerm], query: ir.Value, key: ir.Value, scores_shape: ir.Shape
    ) -> MaskInputs:
        """Convert one layer's `terms`. `query` and `key` are [batch, length, features]."""
        mask_types = {term: self.classify_term(term) for term in terms}
        bias_terms = [term for term, mask_type in mask_types.items() if mask_type is None]
        is_causal, is_padded = (any(flags[index] for flags in mask_types.values() if flags) for index in (0, 1))
        padding = None
        if is_padded and not self.context.has_switch("no_attention_mask"):
            if self.context.uses_padding_bias:
                bias_terms.append(self.get_padding_term())
            else:
                padding = self.get_padding_input()
        if not bias_terms:
            return MaskInputs(is_causal, padding, None)
        # Decoder and encoder lengths are equal in every probe feed, so shapes alone do not distinguish their queries.
        is_decoder = any(value.name == "decoder_input_ids" for value in find_ancestors([query], through_shapes=False))
        cache_key = (*bias_terms, *scores_shape[-2:], is_decoder)
        if cache_key not in self.bias_cache:
            self.bias_cache[cache_key] = self._build_bias(bias_terms, query, key, scores_shape)
        return MaskInputs(is_causal, padding, self.bias_cache[cache_key])

    def _classify_term(self, term: ScoreTerm) -> tuple[bool, bool] | None:
        """Return (masks future tokens, masks padding), or None if `term` has any other effect."""
        candidates = [(False, False), (True, False), (False, True), (True, True)]
        samples = self.context.runner.probe_structural_value(term.value, allowed_inputs=[MASK_INPUT])
        for feed, array in samples or []:
            masked = array == term.factor if array.dtype == bool else array < MASK_THRESHOLD / term.factor
            if array.dtype != bool and array[~masked].any():
                return None
            candidates = [
                candidate for candidate in candidates if _matches_mask_type(masked, feed.get(MASK_INPUT), *candidate)
            ]
        return candidates[0] if samples and candidates else None

    def _build_2d_mask(self) -> ir.Value:
        """Return the attention mask as [rows, length]. In multiple choice, each choice is a row."""
        mask = next(value for value in self.context.graph.inputs if value.name == MASK_INPUT)
        if len(mask.shape) == 2:
            return mask
        flat_mask = self.context.add_op("Flatten", mask, axis=-1, dtype=mask.dtype)
        flat_mask.shape = ir.Shape([None, mask.shape[-1]])
        return flat_mask

    def _build_padding_input(self) -> ir.Value:
        context = self.context
        mask = context.add_cast(self.get_2d_mask(), INT32)
        if context.has_switch("use_mask_index"):
            return context.add_op("ReduceSum", mask, np.array([1]), keepdims=0, dtype=INT32)
        return mask

    def _build_padding_term(self) -> ScoreTerm:
        add_op, mask = self.context.add_op, self.get_2d_mask()
        bias = add_op("Unsqueeze", add_op("Gather", PADDING_BIAS, mask), np.array([1, 2]))
        bias.shape = ir.Shape([mask.shape[0], 1, 1, mask.shape[1]])
        return ScoreTerm(bias, 1)

    def _build_bias(self, terms: list[ScoreTerm], query: ir.Value, key: ir.Value, scores_shape: ir.Shape) -> ir.Value:
        add_op = self.context.add_op
        total = reduce(lambda left, right: add_op("Add", left, right), map(self._to_additive_bias, terms))
        if any(len(term.value.shape) == 4 and term.value.shape[-2:] == scores_shape[-2:] for term in terms):
            return total
        lengths = [add_op("Shape", operand, start=1, end=2, dtype=INT64) for operand in (query, key)]
        return add_op("Expand", total, add_op("Concat", np.array([1, 1]), *lengths, axis=0, dtype=INT64))

    def _to_additive_bias(self, term: ScoreTerm) -> ir.Value:
        if term.value.dtype == ir.DataType.BOOL:
            branches = [np.finfo(np.float32).min, np.float32(0)]
            return self.context.add_op("Where", term.value, *(branches if term.factor else branches[::-1]))
        return term.value if term.factor == 1 else self.context.add_op("Mul", term.value, np.float32(term.factor))


def _matches_mask_type(masked: np.ndarray, attention_mask: np.ndarray | None, is_causal: bool, is_padded: bool) -> bool:
    masked = masked.reshape((1,) * (4 - masked.ndim) + masked.shape)
    query_length, key_length = masked.shape[-2:]
    expected = np.zeros((1, 1, 1, 1), bool)
    if is_causal:
        if query_length != key_length or key_length == 1:
            return False
        expected = expected | ~np.tri(key_length, dtype=bool)
    if is_padded:
        if (
            attention_mask is None
            or attention_mask.shape[-1] != key_length
            or attention_mask.size != len(masked) * key_length
        ):
            return False
        expected = expected | (attention_mask.reshape(-1, 1, 1, key_length) == 0)
    return bool((masked == expected).all())
