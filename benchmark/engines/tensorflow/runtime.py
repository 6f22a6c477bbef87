"""The TensorFlow engines, which run a SavedModel."""

import os
import shutil
from pathlib import Path
from typing import Any

import tensorflow as tf

from benchmark.core.config import Config
from benchmark.core.errors import Unavailable, format_one_line
from benchmark.engines.base import BaseEngine, Engine, Job
from benchmark.engines.tensorflow.session import ForwardSession, initialize_device, to_array
from exporters.cache.store import MANIFEST_FILENAME
from exporters.precision.policy import QUANTIZED_PRECISIONS
from exporters.spec import Arrays, Device, Unsupported

DEVICE_TYPES: dict[str, str] = {Device.CPU: "CPU", Device.CUDA: "GPU"}
GPU_REMEDY = (
    "it needs a GPU, its driver, and a new environment with the CPU build of torch and tensorflow[and-cuda], "
    "because its cuDNN would overwrite that of torch's CUDA build (docs/tensorflow.md)"
)


class TensorFlowBase(BaseEngine):
    """Initializes the device."""

    results: list[tf.Tensor]
    """The outputs of the last call."""
    uses_xla = False

    @classmethod
    def check(cls, config: Config) -> None:
        device = _initialize_device(config)
        try:
            with tf.device(device):
                square = tf.function(lambda x: tf.matmul(x, x), jit_compile=cls.uses_xla, autograph=False)
                square(tf.ones([2, 2])).numpy()
        except tf.errors.OpError as error:
            raise Unavailable(f"{config.engine} cannot run on {device}: {format_one_line(error.message)}") from error
        if config.precision in QUANTIZED_PRECISIONS:
            raise Unsupported(f"TensorFlow has {config.precision} only through LiteRT: use fp32, bf16 or fp16")

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.device = _initialize_device(job.config)

    def synchronize(self) -> None:
        if self.config.device != Device.CPU:
            with tf.device(self.device):
                tf.raw_ops.SyncDevice()  # Waits for this device's compute stream.

    def facts(self) -> dict[str, Any]:
        device_types = {
            tf.DeviceSpec.from_string(tensor.backing_device).device_type
            for tensor in self.results
            if tensor.dtype.is_floating
        }
        if device_types - {DEVICE_TYPES[self.config.device]}:
            raise Unsupported(f"TensorFlow has no {self.config.precision} kernels for this model on {self.device}")
        return {"providers": ("XLA_" if self.uses_xla else "") + DEVICE_TYPES[self.config.device]}


class TensorFlow(TensorFlowBase, Engine):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert job.artifact
        self.session = ForwardSession(job.artifact, self.device, list(job.output_names), self.uses_xla)
        self.warmed_up_shapes: set[tuple[Any, ...]] = set()

    def bind(self, inputs: Arrays) -> None:
        self.session.bind(inputs)
        input_shapes = tuple(inputs[name].shape for name in self.session.signature)
        # The first call optimizes the graph, and the first call at each shape triggers XLA compilation.
        # Under load `bind` is part of a request's latency, and the warm-up has made those calls.
        if input_shapes not in self.warmed_up_shapes and not self.config.request_rate:
            self.warmed_up_shapes.add(input_shapes)
            self.run()

    def run(self) -> None:
        self.results = self.session.run()

    def outputs(self) -> list[Any]:
        return [to_array(tensor) for tensor in self.results]


class Xla(TensorFlow):
    uses_xla = True


def write_bundle(job: Job, bundle_directory: Path) -> dict[str, Any]:
    assert job.artifact
    shutil.copytree(job.artifact, bundle_directory / "saved_model", ignore=shutil.ignore_patterns(MANIFEST_FILENAME))
    return {"file": "saved_model", **_build_settings(job.config)}


def _build_settings(config: Config) -> dict[str, Any]:
    gpu_index = None if config.device == Device.CPU else config.device_id
    return {"threads": config.threads, "tf32": config.tf32, "gpu_index": gpu_index}


def _initialize_device(config: Config) -> str:
    """Return the device name. Raise `Unsupported` or `Unavailable` if TensorFlow cannot use the device."""
    if config.device not in DEVICE_TYPES:
        raise Unsupported(f"the TensorFlow engine supports the CPU and CUDA, not {config.device}")
    if config.device == Device.CPU:
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # A CPU worker must not initialize the CUDA driver.
    elif config.device_id >= (gpu_count := len(tf.config.list_physical_devices("GPU"))):
        remedy = "--device_id counts from 0" if gpu_count else GPU_REMEDY
        raise Unavailable(f"TensorFlow finds {gpu_count} GPUs, so it cannot use GPU {config.device_id}: {remedy}")
    return initialize_device(_build_settings(config))
