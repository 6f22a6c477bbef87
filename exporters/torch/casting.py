"""Casting of a PyTorch model to fp16 or bf16."""

import torch

from exporters.models.model_wrapper import ModelWrapper
from exporters.precision.policy import Layer, Policy
from exporters.spec import Precision

HALF_DTYPES = {Precision.FP16: torch.float16, Precision.BF16: torch.bfloat16}


def cast_model(wrapper: ModelWrapper, precision: Precision) -> None:
    """Cast the model to `precision` in place. Non-persistent buffers are not in the state dict, so they stay fp32."""
    policy = Policy.from_precision(precision, modules=wrapper.modules())
    for name, tensor in wrapper.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and policy.should_lower(Layer(name)):
            tensor.data = tensor.data.to(HALF_DTYPES[precision])
