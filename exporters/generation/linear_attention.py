"""Linear attention, the recurrence that Mamba, Mamba2 and the gated delta rule share.

Each head has a state matrix of shape [key size, value size]. For each token:

    state = exp(decay) * state
    value = beta * (value - key @ state)    # only with `beta`, which selects the delta rule
    state = state + outer(key, value)
    output = query @ state

| Tensor | Shape, all fp32 |
|---|---|
| query, key | [rows, tokens, groups, key size]; consecutive heads share a group |
| value, output | [rows, tokens, heads, value size] |
| decay | [rows, tokens, heads, 1 or key size] |
| beta | [rows, tokens, heads] |
| state | [rows, heads, key size, value size] |
"""

import torch
from torch import Tensor

CHUNK_SIZE = 64


def compute_linear_attention(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the output and the state after the last token."""
    if query.shape[2] not in (1, value.shape[2]):
        query, key = (tensor.repeat_interleave(value.shape[2] // tensor.shape[2], 2) for tensor in (query, key))
    is_chunked = decay.shape[3] == 1 and value.shape[1] > 1
    advance_state, stride = (_advance_by_chunk, CHUNK_SIZE) if is_chunked else (_advance_by_token, 1)
    operands = [query, key, value, decay, *([] if beta is None else [beta[..., None]])]
    outputs = []
    for parts in zip(*(operand.transpose(1, 2).split(stride, 2) for operand in operands)):
        output, state = advance_state(state, *parts)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1), state


@torch.library.custom_op("exporters::linear_attention", mutates_args=())
def linear_attention(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """`compute_linear_attention` as one operator, so that a tracer does not unroll its loop over the tokens."""
    output, state = compute_linear_attention(query, key, value, decay, beta, state)
    return output.contiguous(), state.contiguous()


@linear_attention.register_fake
def _infer_linear_attention_shapes(
    _query: Tensor, _key: Tensor, value: Tensor, _decay: Tensor, _beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    return value.new_empty(value.shape), state.new_empty(state.shape)


def _advance_by_token(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The operands have shape [rows, heads, 1, size]."""
    state = state * decay.exp().mT
    if beta is not None:
        value = beta * (value - (key.mT * state).sum(2, keepdim=True))
    state = torch.addcmul(state, key.mT, value)
    return (query.mT * state).sum(2, keepdim=True), state


def _advance_by_chunk(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Process several tokens with matrix products. The operands have shape [rows, heads, tokens, size]."""
    state_weights = decay.cumsum(2).exp()
    # Element (i, j) is the decay from token j to token i. A difference of cumulative sums would lose precision.
    token_weights = decay.expand(-1, -1, -1, decay.shape[2]).tril(-1).cumsum(2).exp().tril()
    if beta is not None:
        # Each token's update depends on the earlier updates of its chunk, which is a triangular system.
        coefficients = beta * (key @ key.mT) * token_weights
        residuals = beta * (value - state_weights * (key @ state))
        value = torch.linalg.solve_triangular(coefficients, residuals, upper=False, unitriangular=True)
    output = state_weights * (query @ state) + ((query @ key.mT) * token_weights) @ value
    return output, state_weights[:, :, -1:] * state + key.mT @ (token_weights[:, :, -1:].mT * value)
