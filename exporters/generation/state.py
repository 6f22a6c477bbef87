"""The convolution and recurrent state that a decoder carries between steps, beside its KV cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from exporters.generation.linear_attention import compute_linear_attention, linear_attention
from exporters.spec import CONVOLUTION_STATE, RECURRENT_STATE


class StepState:
    """The state tensors during one decoder call, in the order in which the layers use them. It updates them in place.

    They are fp32 in every precision. A row that starts at position 0 ignores their content, and a token at or beyond
    its row's length does not enter them.
    """

    def __init__(self, tensors: Sequence[Tensor], positions: Tensor, lengths: Tensor) -> None:
        self.tensors, self.positions, self.lengths = tensors, positions, lengths
        self.present: list[Tensor] = []
        """The updated value of each tensor that a layer has used so far."""

    def run_convolution(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Apply a causal depthwise convolution to `inputs` of shape [rows, tokens, channels]."""
        channel_count, _, kernel_size = weight.shape
        past = self.read_tensor(CONVOLUTION_STATE, (kernel_size - 1, channel_count))
        window = torch.cat([past, inputs.float()], 1)
        output = self.compute_convolution(inputs, past, window, weight, bias)
        token_counts = self.lengths.long()[:, None] - self.positions[:, :1]
        indices = token_counts + torch.arange(kernel_size - 1, device=inputs.device)
        self.write_tensor(window.gather(1, indices[:, :, None].expand(-1, -1, channel_count)))
        return output.to(inputs.dtype)

    def run_linear_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        time_step: Tensor,
        rates: Tensor | None = None,
        beta: Tensor | None = None,
    ) -> Tensor:
        """Run the recurrence of `exporters.generation.linear_attention`, and return its fp32 output.

        The decay is `time_step`, of shape [rows, tokens, heads], times any `rates` of shape [heads, 1 or key size].
        """
        past = self.read_tensor(RECURRENT_STATE, (value.shape[2], key.shape[3], value.shape[3]))
        decay = self._zero_padding(time_step)[..., None]
        output, present = self.compute_linear_attention(
            query.float(),
            self._zero_padding(key),
            self._zero_padding(value),
            decay if rates is None else decay * rates,
            None if beta is None else self._zero_padding(beta),
            past,
        )
        self.write_tensor(present)
        return output

    def read_tensor(self, kind: str, shape: tuple[int, ...]) -> Tensor:
        """Return the next state tensor. `shape` has no row axis."""
        is_prompt = (self.positions[:, 0] == 0).reshape(-1, *[1] * len(shape))
        # A multiplication by zero would keep a NaN of an earlier request.
        return torch.where(is_prompt, 0.0, self.tensors[len(self.present)])

    def write_tensor(self, tensor: Tensor) -> None:
        self.present.append(self.tensors[len(self.present)].copy_(tensor))

    def compute_convolution(
        self, inputs: Tensor, past: Tensor, window: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        """`window` is `past` followed by `inputs`."""
        output = bias
        for tap in range(weight.shape[2]):
            product = window[:, tap : tap + inputs.shape[1]] * weight[:, 0, tap]
            output = product if output is None else output + product
        return output

    def compute_linear_attention(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, past: Tensor
    ) -> tuple[Tensor, Tensor]:
        # torch.compile fuses the operators of a single token, and must not unroll a prompt.
        function = compute_linear_attention if value.shape[1] == 1 else linear_attention
        return function(query, key, value, decay, beta, past)

    def _zero_padding(self, tensor: Tensor) -> Tensor:
        is_real = self.positions < self.lengths.long()[:, None]
        return torch.where(is_real[(..., *[None] * (tensor.ndim - 2))], tensor.float(), 0.0)


class FunctionalState(StepState):
    """State that mutates no tensor, for export."""

    def write_tensor(self, tensor: Tensor) -> None:
        self.present.append(tensor)

    def compute_linear_attention(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, past: Tensor
    ) -> tuple[Tensor, Tensor]:
        return linear_attention(query, key, value, decay, beta, past)


class ProbeState(FunctionalState):
    """Records the state tensors that the layers request for a single token, and gives them zeros."""

    def __init__(self, tokens: Tensor) -> None:
        super().__init__((), torch.zeros_like(tokens), torch.ones_like(tokens[:, 0]))
        self.shapes: dict[str, tuple[int, ...]] = {}
        """Each tensor's shape without the row axis, by its name without a prefix."""

    def read_tensor(self, kind: str, shape: tuple[int, ...]) -> Tensor:
        self.shapes[f"{kind}_{sum(name.startswith(kind) for name in self.shapes)}"] = shape
        return torch.zeros(len(self.positions), *shape, device=self.positions.device)
