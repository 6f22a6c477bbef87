"""Export of a decoder's convolution and recurrent layers as ONNX Runtime's operators for them."""

import torch
from torch import Tensor

from exporters.generation.state import FunctionalState


class OnnxState(FunctionalState):
    """State whose layers are symbolic ONNX Runtime operators. It can be traced but not executed."""

    def compute_convolution(
        self, inputs: Tensor, past: Tensor, window: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        output, _ = torch.onnx.ops.symbolic_multi_out(  # The operator's own state would contain the right padding.
            "com.microsoft::CausalConvWithState",
            [inputs, weight, bias, past],
            {"channels_last": 1},
            dtypes=[inputs.dtype] * 2,
            shapes=[inputs.shape, past.shape],
            version=1,
        )
        return output

    def compute_linear_attention(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, past: Tensor
    ) -> tuple[Tensor, Tensor]:
        inputs = [query.flatten(2), key.flatten(2), value.flatten(2), past, decay.flatten(2)]
        attributes = {
            "q_num_heads": query.shape[2],
            "kv_num_heads": value.shape[2],
            "scale": 1.0,
            "update_rule": "gated" if beta is None else "gated_delta",
        }
        output, present = torch.onnx.ops.symbolic_multi_out(
            "com.microsoft::LinearAttention",
            inputs if beta is None else [*inputs, beta],
            attributes,
            dtypes=[value.dtype] * 2,
            shapes=[inputs[2].shape, past.shape],
            version=1,
        )
        return output.unflatten(2, value.shape[2:]), present
