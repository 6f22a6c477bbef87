"""The PyTorch session, of the benchmark and of a bundle.

A bundle contains this file as runtime.py, so it imports nothing of the project.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch


class TorchSession:
    """Applies PyTorch's process-wide settings, and copies arrays to and from the device.

    `settings` has `threads`, `tf32`, `device` and `float_type`.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        torch.set_num_threads(settings["threads"])
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = settings["tf32"]
        torch.backends.cudnn.benchmark = True
        self.device, self.float_type = torch.device(settings["device"]), getattr(torch, settings["float_type"])
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def to_device(self, values: Any) -> torch.Tensor:
        """Copy the array `values` to the device. Floating-point values are cast to the session's type."""
        tensor = torch.from_numpy(np.array(values, order="C"))
        return tensor.to(self.device, self.float_type if tensor.is_floating_point() else None)

    def to_array(self, tensor: torch.Tensor) -> Any:
        """Copy `tensor` to a NumPy array. Floating-point values are cast to fp32."""
        return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None, copy=True).numpy()

    def prepare_forward(self, module: Callable[..., Any]) -> Callable[..., Any]:
        return torch.inference_mode()(module)


def load(bundle_directory: Path, settings: dict[str, Any]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Load the exported program in `bundle_directory`, and return a function from named inputs to named outputs."""
    from torch.export.passes import move_to_device_pass  # Would add to the measured memory of the other engines.

    session = TorchSession(settings)
    program = move_to_device_pass(torch.export.load(bundle_directory / settings["file"]), session.device)
    forward = session.prepare_forward(program.module(check_guards=False))

    def run_inference(inputs: dict[str, Any]) -> dict[str, Any]:
        outputs = forward(*(session.to_device(inputs[name]) for name in settings["inputs"]))
        return dict(zip(settings["outputs"], map(session.to_array, outputs)))

    return run_inference
