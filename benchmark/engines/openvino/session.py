"""The OpenVINO sessions, of the benchmark and of a bundle.

A bundle contains this file as runtime.py, so it imports nothing of the project.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # Importing openvino would send a telemetry event.

import openvino as ov
from openvino.frontend.onnx import ConversionExtension
from openvino.op import Constant, _PagedAttentionExtension

PAGED_BLOCK_SIZE = 32
"""The tokens in one block of PagedAttention's KV cache."""


def compile_graph(
    graph_path: Path, settings: Mapping[str, Any], input_shapes: Mapping[str, Any] = {}, enable_profiling: bool = False
) -> Any:
    """Compile a graph for the CPU, with fixed shapes if `input_shapes` is not empty.

    `settings` has `threads` and `compute_type`, which is `f32` or `bf16`. By default OpenVINO would compute in the
    lowest precision that the CPU supports, store the KV cache in 8 bits, and quantize activations. It does the last
    only if `settings` has an `activation_group_size`: the number of channels that share a scale.
    """
    core = ov.Core()
    if settings["compute_type"] == "bf16" and not has_bf16(core):
        raise RuntimeError("this model is for a CPU with bf16 instructions, and this one has none")
    core.add_extension(ConversionExtension("CpuPagedAttention", "com.microsoft", _convert_paged_attention))
    model = core.read_model(graph_path)
    if input_shapes:
        model.reshape({name: list(shape) for name, shape in input_shapes.items()})
    properties = {
        "INFERENCE_PRECISION_HINT": settings["compute_type"],
        "KV_CACHE_PRECISION": settings["compute_type"],
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": settings.get("activation_group_size", 0),
        "INFERENCE_NUM_THREADS": settings["threads"],
        "NUM_STREAMS": 1,
        "ENABLE_HYPER_THREADING": True,  # So that OpenVINO uses the requested thread count.
        "ENABLE_CPU_PINNING": False,
        "PERF_COUNT": enable_profiling,
    }
    if any("cross_key_0" in port.names for port in model.inputs):
        properties["SNIPPETS_MODE"] = "DISABLE"  # Its attention kernel would repack the encoder's keys in every step.
    return core.compile_model(model, "CPU", properties)


def _convert_paged_attention(context: Any) -> list[Any]:
    """Translate the graph's placeholder to PagedAttention, whose 28 inputs depend on OpenVINO's version."""
    inputs = [context.get_input(index) for index in range(context.get_input_size())]
    *operands, max_length, scale, window = inputs[:12]
    zero, no_integers, no_floats, no_bytes = (
        Constant(np.zeros(shape, dtype)).output(0)
        for shape, dtype in (((), np.int32), (0, np.int32), (0, np.float32), (0, np.uint8))
    )
    node = _PagedAttentionExtension(
        [
            *(*operands, scale, window, no_floats, max_length),  # No ALiBi slopes.
            *(no_integers, no_integers, no_integers, no_floats),  # No score aggregation or cache rotation.
            *(no_floats, zero, zero),  # No sparse attention.
            *(inputs[12:] or [no_floats]),  # The sinks.
            *(zero, no_integers, no_integers, no_integers),  # No cache eviction.
            *(no_integers, no_bytes, no_integers),  # No token types or tree mask.
        ]
    )
    _, head_count, _, head_size = operands[3].get_partial_shape()
    for kind in "kv":
        node.rt_info[f"num_{kind}_heads"] = head_count.get_length()
        node.rt_info[f"{kind}_head_size"] = head_size.get_length()
    return [node.output(0)]


class OpenVinoSession:
    """A compiled model that returns the outputs `output_names`. It is not thread-safe."""

    def __init__(self, compiled_model: Any, output_names: list[str]) -> None:
        self.compiled_model, self.output_names = compiled_model, output_names
        self.request = self.compiled_model.create_infer_request()

    def bind(self, inputs: Mapping[str, Any]) -> None:
        for name, value in inputs.items():
            self.request.set_tensor(name, ov.Tensor(np.array(value, order="C")))

    def run(self) -> None:
        self.request.infer(share_outputs=True)

    def get_outputs(self) -> list[Any]:
        return [self.request.get_tensor(name).data.copy() for name in self.output_names]

    def run_inference(self, inputs: dict[str, Any]) -> dict[str, Any]:
        self.bind(inputs)
        self.run()
        return dict(zip(self.output_names, self.get_outputs()))


def load(bundle_directory: Path, settings: dict[str, Any]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Compile the graph in `bundle_directory`, and return a function from named inputs to named outputs."""
    compiled_model = compile_graph(bundle_directory / settings["file"], settings)
    return OpenVinoSession(compiled_model, settings["outputs"]).run_inference


class OpenVinoDecoder:
    """A compiled decoder, and its encoder if it has one, with the state of one batch.

    A `past_*` input is one of three kinds. With an `update_*` output, it is a KV cache that the graph only reads and
    this class writes. With a `present_*` output, it is state that alternates between two buffers. With neither, it is a
    KV cache that PagedAttention writes. A shallow copy shares the compiled models, and has its own state after
    `allocate`.
    """

    def __init__(self, decoder: Any, encoder: Any) -> None:
        self.decoder, self.encoder = decoder, encoder
        self.input_ports = {name: port for port in decoder.inputs for name in port.names}
        output_names = {name for port in decoder.outputs for name in port.names}
        self.past_names = [name for name in self.input_ports if name.startswith("past_")]
        self.update_names, self.present_names = (
            {name: output for name in self.past_names if (output := name.replace("past_", prefix, 1)) in output_names}
            for prefix in ("update_", "present_")
        )

    def allocate(self, rows: int, capacity: int) -> None:
        self.capacity = capacity
        self.request = self.decoder.create_infer_request()
        self.encoder_request = self.encoder and self.encoder.create_infer_request()
        self.cache: dict[str, Any] = {}
        row_block_count = -(-capacity // PAGED_BLOCK_SIZE)
        for name in self.past_names:
            port = self.input_ports[name]
            is_paged = name not in self.update_names and name not in self.present_names
            _, *axes = port.partial_shape
            shape = [rows * row_block_count if is_paged else rows]
            shape += [axis.get_length() if axis.is_static else capacity for axis in axes]
            for tensor_name in filter(None, (name, self.present_names.get(name))):
                self.cache[tensor_name] = ov.Tensor(port.element_type, shape)
                self.cache[tensor_name].data.fill(0)
                self.request.set_tensor(tensor_name, self.cache[tensor_name])
        self.row_indices = np.arange(rows + 1, dtype=np.int32)
        block_indices = np.arange(rows * row_block_count, dtype=np.int32)
        self._set_inputs(block_indices=block_indices, block_offsets=self.row_indices * row_block_count)

    def encode(self, inputs: Mapping[str, Any]) -> None:
        for name in (name for port in self.encoder.inputs for name in port.names if name in inputs):
            self.encoder_request.set_tensor(name, ov.Tensor(np.array(inputs[name], order="C")))
        self.encoder_request.infer(share_outputs=True)
        for name in (name for name in self.input_ports if name.startswith("cross_")):
            self.request.set_tensor(name, self.encoder_request.get_tensor(name))
        if "encoder_lengths" in self.input_ports:
            self._set_inputs(encoder_lengths=inputs["attention_mask"].sum(1))

    def advance(self, tokens: Any, positions: Any, lengths: Any) -> Any:
        return self._run_step(tokens, positions, lengths, lengths[:, None] - 1 - positions[:, :1])

    def verify_tokens(self, tokens: Any, positions: Any, lengths: Any) -> Any:
        return self._run_step(tokens, positions, lengths, positions - positions[:, :1]).reshape(tokens.shape)

    def get_speculation_unsupported_reason(self) -> str:
        if "past_conv_0" in self.input_ports:
            return "a rejected draft cannot be removed from this model's convolution or recurrent state"
        return ""

    def logits(self) -> Any:
        return self.request.get_tensor("logits").data.copy()

    def _run_step(self, tokens: Any, positions: Any, lengths: Any, logit_indices: Any) -> Any:
        if (max_length := positions.max() + 1) > self.capacity:  # PagedAttention would write out of bounds.
            raise ValueError(f"position {max_length - 1} is outside a KV cache of {self.capacity} tokens")
        self._set_inputs(input_ids=tokens, position_ids=positions, lengths=lengths, logit_indices=logit_indices)
        # PagedAttention treats right padding as tokens. No real token attends to them, and later steps overwrite them.
        token_offsets = self.row_indices * tokens.shape[1]
        self._set_inputs(cached_lengths=positions[:, 0], token_offsets=token_offsets, max_length=max_length)
        self.request.infer(share_outputs=True)
        for name, output_name in self.update_names.items():
            self.cache[name].data[self.row_indices[:-1, None], :, positions] = self.request.get_tensor(output_name).data
        for name, output_name in self.present_names.items():
            self.cache[name], self.cache[output_name] = self.cache[output_name], self.cache[name]
            self.request.set_tensor(name, self.cache[name])
            self.request.set_tensor(output_name, self.cache[output_name])
        return self.request.get_tensor("next_ids").data.copy()

    def _set_inputs(self, **arrays: Any) -> None:
        """Copy each of `arrays` that the decoder has an input for."""
        for name, array in arrays.items():
            if name in self.input_ports:
                dtype = self.input_ports[name].element_type.to_dtype()
                self.request.set_tensor(name, ov.Tensor(np.array(array, dtype, order="C")))


def load_generator(bundle_directory: Path, settings: dict[str, Any]) -> OpenVinoDecoder:
    """Compile the decoder in `bundle_directory`, and its encoder if it has one."""
    return OpenVinoDecoder(*(name and compile_graph(bundle_directory / name, settings) for name in settings["graphs"]))


def has_bf16(core: Any) -> bool:
    return "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
