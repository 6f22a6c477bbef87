"""The TensorFlow session, of the benchmark and of a bundle.

A bundle contains this file as runtime.py, so it imports nothing of the project.
"""

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf


def initialize_device(settings: Mapping[str, Any]) -> str:
    """Apply TensorFlow's process-wide settings, and return the device name.

    `settings` has `threads`, `tf32` and `gpu_index`, which is None for the CPU. Raise `RuntimeError` if the GPU is
    missing. If the process has already used TensorFlow with other threads or devices, warn and keep those.
    """
    # Lets oneDNN keep weights in its own layout, as it does for a frozen graph, which is far slower to load.
    os.environ["TF_ONEDNN_ASSUME_FROZEN_WEIGHTS"] = "1"
    tf.config.experimental.enable_tensor_float_32_execution(settings["tf32"])
    gpu_index, gpus = settings["gpu_index"], tf.config.list_physical_devices("GPU")
    selected_gpus = [] if gpu_index is None else gpus[gpu_index : gpu_index + 1]
    try:
        tf.config.threading.set_intra_op_parallelism_threads(settings["threads"])
        tf.config.threading.set_inter_op_parallelism_threads(1)  # More would run operators in parallel, on more cores.
        tf.config.set_visible_devices(selected_gpus, "GPU")
        for gpu in selected_gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
    except RuntimeError as error:
        warnings.warn(f"TensorFlow keeps the threads and devices that this process set earlier: {error}", stacklevel=2)
    if gpu_index is None:
        return "/CPU:0"
    visible_gpus = tf.config.get_visible_devices("GPU")
    if not selected_gpus or selected_gpus[0] not in visible_gpus:
        raise RuntimeError(f"TensorFlow finds {len(gpus)} GPUs, and GPU {gpu_index} is not visible")
    return f"/GPU:{visible_gpus.index(selected_gpus[0])}"


class SavedModelSession:
    """A SavedModel on `device`. It is not thread-safe."""

    def __init__(self, model_path: Path, device: str) -> None:
        self.device = device
        with tf.device(device):
            self.model = tf.saved_model.load(str(model_path))
        self.serving_function = self.model.signatures["serving_default"]
        self.signature = self.serving_function.structured_input_signature[1]


class ForwardSession(SavedModelSession):
    """Runs a forward pass as one concrete function, which is traced once for all shapes."""

    def __init__(self, model_path: Path, device: str, output_names: list[str], use_xla: bool = False) -> None:
        super().__init__(model_path, device)
        self.output_names = output_names

        def forward(*inputs: tf.Tensor) -> list[tf.Tensor]:
            with tf.device(device):
                outputs = self.serving_function(**dict(zip(self.signature, inputs)))
            return [outputs[name] for name in output_names]

        function = tf.function(forward, jit_compile=use_xla, autograph=False)
        self.function = function.get_concrete_function(*self.signature.values())
        self.weights = self.function.captured_inputs

    def bind(self, inputs: Mapping[str, Any]) -> None:
        arrays = [np.asarray(inputs[name], spec.dtype.as_numpy_dtype) for name, spec in self.signature.items()]
        with tf.device(self.device):
            self.arguments = [tf.identity(tf.constant(array)) for array in arrays]

    def run(self) -> list[tf.Tensor]:
        # The public call first matches its arguments to the signature in Python, an overhead that servers avoid.
        return self.function._call_flat(self.arguments, self.weights)

    def run_inference(self, inputs: dict[str, Any]) -> dict[str, Any]:
        self.bind(inputs)
        return dict(zip(self.output_names, map(to_array, self.run())))


def to_array(tensor: tf.Tensor) -> Any:
    """Copy `tensor` to a NumPy array. Floating-point values are cast to fp32."""
    return np.array(tensor.numpy(), np.float32 if tensor.dtype.is_floating else None)


def load(bundle_directory: Path, settings: dict[str, Any]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Load the SavedModel in `bundle_directory`, and return a function from named inputs to named outputs."""
    device = initialize_device(settings)
    return ForwardSession(bundle_directory / settings["file"], device, settings["outputs"]).run_inference
