"""The test of whether the vocabulary head can be quantized. The head is a large part of the cost of generation."""

from typing import Any

import numpy as np

from exporters.precision import int8

MAX_HEAD_KL_DIVERGENCE = 0.002
"""One fifth of the KL divergence that `recommend` allows for the entire model."""
MAX_SAMPLED_TOKENS = 64


def compute_mean_and_magnitude(hidden: Any) -> tuple[Any, Any]:
    """Return each channel's mean, and its magnitude around that mean. `hidden` is [tokens, channels].

    A few channels are large and nearly constant, especially in GPT-2.
    """
    mean = hidden.mean(0)
    return mean, int8.ChannelStatistics(np.abs(hidden - mean).max(0), hidden.var(0)).compute_magnitude()


def sample_tokens(hidden: Any) -> Any:
    """Return at most `MAX_SAMPLED_TOKENS` evenly spaced rows of `hidden`, which is [tokens, channels]."""
    return hidden[:: -(-len(hidden) // MAX_SAMPLED_TOKENS)]


def is_within_tolerance(reference_logits: Any, quantized_logits: Any) -> bool:
    return float(compute_kl_divergences(reference_logits, quantized_logits).mean()) <= MAX_HEAD_KL_DIVERGENCE


def compute_kl_divergences(reference_logits: Any, quantized_logits: Any) -> Any:
    """Return the KL divergence at each token. Both arguments are [tokens, vocabulary]."""
    reference_log_probs, quantized_log_probs = map(_compute_log_softmax, (reference_logits, quantized_logits))
    return (np.exp(reference_log_probs) * (reference_log_probs - quantized_log_probs)).sum(-1)


def _compute_log_softmax(logits: Any) -> Any:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
