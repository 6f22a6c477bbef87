"""Opens every ONNX Runtime session, of the benchmark and of a bundle.

A bundle contains this file as runtime.py, so it imports nothing of the project.
"""

import contextlib
import functools
import importlib
import io
import itertools
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"
NO_CUDA_GRAPH_ID = -1
FLOAT_TYPES = {
    "tensor(float)": (np.float32, 1),
    "tensor(float16)": (np.float16, 10),
    "tensor(bfloat16)": (np.uint16, 16),
}
"""The NumPy storage type and the ONNX element type of each floating-point tensor type."""
PACKING_INPUT_NAMES = (
    "packed_token_indices",
    "packed_positions",
    "packed_source_indices",
    "packed_token_offsets",
    "packed_row_offsets",
)
"""The inputs of a packed CUDA graph that the host computes."""


class SessionSettings(NamedTuple):
    """Everything that configures a session. bundle.json stores the fields."""

    providers: list[tuple[str, dict[str, str]]]
    """The requested provider and then its fallback providers, each with its options."""
    threads: int
    entries: dict[str, str]
    """Session configuration entries."""
    environment: dict[str, str]
    memory_pattern: bool
    axis_sizes: dict[str, int]
    """The sizes at which dynamic axes are fixed, by axis name."""


def prepare_process(settings: SessionSettings) -> None:
    """Set the environment variables and load the provider's libraries. Both must precede the session."""
    os.environ.update(settings.environment)
    ort.disable_telemetry_events()  # ORT_DISABLE_TELEMETRY has no effect if the program imported ONNX Runtime first.
    _load_libraries(settings.providers[0][0])


@functools.cache
def _load_libraries(provider: str) -> None:
    """Load the libraries of `provider`: ONNX Runtime does not find those that pip installs."""
    if provider in (CUDA, TENSORRT) and CUDA in ort.get_available_providers():
        with contextlib.redirect_stdout(io.StringIO()):
            ort.preload_dlls()
    if provider == TENSORRT:
        with contextlib.suppress(ImportError, OSError):
            importlib.import_module("tensorrt_libs")


def open_session(model: Path | bytes, settings: SessionSettings, trace_path: Path | None = None) -> Any:
    """Create a session for `model`, which profiles itself if it has a `trace_path`.

    Raise `RuntimeError` unless it runs on the first of `settings.providers`.
    """
    providers = [(name, options) for name, options in settings.providers]  # JSON stores the tuples as lists.
    requested_provider = providers[0][0]
    if requested_provider not in (available_providers := ort.get_available_providers()):
        available_names = ", ".join(name.removesuffix("ExecutionProvider") for name in available_providers)
        raise RuntimeError(f"{requested_provider} is not in this onnxruntime wheel, which has {available_names}")
    prepare_process(settings)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = settings.threads, 1
    options.enable_mem_pattern = settings.memory_pattern
    for key, value in settings.entries.items():
        options.add_session_config_entry(key, value)
    for axis, size in settings.axis_sizes.items():
        options.add_free_dimension_override_by_name(axis, size)
    if trace_path:
        options.enable_profiling, options.profile_file_prefix = True, str(trace_path)
    session = ort.InferenceSession(model, options, providers=providers, enable_fallback=False)
    # ONNX Runtime falls back to the CPU when a library is missing, even with enable_fallback=False.
    if session.get_providers()[0] != requested_provider:
        raise RuntimeError(f"ONNX Runtime fell back from {requested_provider} to {session.get_providers()[0]}")
    return session


def load(bundle_directory: Path, settings: dict[str, Any]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Load the graph in `bundle_directory`, and return a function from named inputs to named outputs."""
    session = open_session(bundle_directory / settings["file"], _parse_settings(settings))
    output_names, index_names = settings["outputs"], get_packing_input_names(session)
    return lambda inputs: dict(zip(output_names, session.run(output_names, add_packing_inputs(inputs, index_names))))


def get_packing_input_names(session: Any) -> list[str]:
    return [input_info.name for input_info in session.get_inputs() if input_info.name in PACKING_INPUT_NAMES]


def add_packing_inputs(inputs: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return `inputs` with those of `PACKING_INPUT_NAMES` that are in `names`, computed from the attention mask."""
    if not names:
        return inputs
    is_real = inputs["attention_mask"] != 0
    token_indices = np.flatnonzero(is_real)[None]
    row_lengths = is_real.sum(1, keepdims=True)
    row_ends = row_lengths.cumsum(0)
    # Padding reads a real token of its own row.
    source_indices = np.minimum(np.maximum(is_real.cumsum(1), 1) + row_ends - row_lengths, row_ends) - 1
    # PackedMultiHeadAttention expects the offsets of a batch that is padded on the right, with the padding last.
    token_offsets = np.argsort(np.arange(is_real.shape[1]) >= row_lengths, axis=None, kind="stable")
    arrays = (
        token_indices,
        token_indices % is_real.shape[1],
        source_indices,
        token_offsets.reshape(is_real.shape).astype(np.int32),
        np.append(0, row_ends).astype(np.int32),
    )
    return inputs | {name: array for name, array in zip(PACKING_INPUT_NAMES, arrays) if name in names}


def load_generator(bundle_directory: Path, settings: dict[str, Any]) -> "CachedSession":
    """Load the decoder in `bundle_directory`, with its encoder if it has one."""
    session_settings = _parse_settings(settings)
    sessions = [name and open_session(bundle_directory / name, session_settings) for name in settings["graphs"]]
    return CachedSession(*sessions, device=tuple(settings["device"]))


def _parse_settings(settings: dict[str, Any]) -> SessionSettings:
    return SessionSettings(*(settings[name] for name in SessionSettings._fields))


class CachedSession:
    """A decoder session with its state on the device. Each `past_*` input shares its `present_*` output's buffer.

    With `use_cuda_graph`, every step width has a CUDA graph. A prompt has none, because its length varies. A shallow
    copy shares the sessions, and has its own KV cache after `allocate`.
    """

    def __init__(self, decoder: Any, encoder: Any, *, device: Any, use_cuda_graph: bool = False) -> None:
        self.decoder, self.encoder = decoder, encoder
        self.device, self.use_cuda_graph = device, use_cuda_graph
        self.decoder_inputs = {input_info.name: input_info for input_info in decoder.get_inputs()}
        self.has_recurrent_state = "past_conv_0" in self.decoder_inputs
        self.cuda_graph_ids = itertools.count(1)

    def allocate(self, rows: int, capacity: int) -> None:
        self.capacity = capacity
        self.bound_calls: dict[Any, BoundCall] = {}
        self.encoder_outputs: dict[str, Any] = {}
        self.encoder_input_shapes: tuple[Any, ...] = ()
        self.cache: dict[str, Any] = {}  # Frees the previous cache before the next is allocated.
        self.cache = {
            name: self._allocate_zeros((rows, *(_get_axis_size(size, capacity) for size in info.shape[1:])), info.type)
            for name, info in self.decoder_inputs.items()
            if name.startswith("past_")
        }
        if self.use_cuda_graph and self.has_recurrent_state:
            self._capture_token_step(rows)

    def _capture_token_step(self, rows: int) -> None:
        """Capture the CUDA graph before any request: ONNX Runtime repeats that step, which would corrupt the state."""
        zeros = np.zeros((rows, 1), np.int64)
        for _ in range(2):  # The first run of a bound call only allocates its outputs.
            self.advance(zeros, zeros, np.ones(rows, np.int32))

    def _allocate_zeros(self, shape: tuple[int, ...], onnx_type: str) -> Any:
        numpy_type, element_type = FLOAT_TYPES[onnx_type]
        value = ort.OrtValue.ortvalue_from_shape_and_type(list(shape), element_type, *self.device)
        value.update_inplace(ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.zeros(shape, numpy_type), element_type))
        return value

    def encode(self, inputs: Mapping[str, Any]) -> None:
        feed = {input_info.name: inputs[input_info.name] for input_info in self.encoder.get_inputs()}
        self.encoder_input_shapes = tuple(values.shape for values in feed.values())
        if self.encoder_input_shapes not in self.bound_calls:
            if not self.use_cuda_graph:  # A CUDA graph keeps using the addresses that it captured.
                self.bound_calls.clear()
            self.bound_calls[self.encoder_input_shapes] = BoundCall(self.encoder, feed, self.device)
        encoder_call = self.bound_calls[self.encoder_input_shapes]
        encoder_call.run(feed)
        self.encoder_outputs = dict(zip((output.name for output in self.encoder.get_outputs()), encoder_call.outputs))
        if "encoder_lengths" in self.decoder_inputs:
            self.encoder_lengths = inputs["attention_mask"].sum(1, dtype=np.int32)

    def get_speculation_unsupported_reason(self) -> str:
        if self.has_recurrent_state:
            return "a rejected draft cannot be removed from this model's convolution or recurrent state"
        return ""

    def advance(self, tokens: Any, positions: Any, lengths: Any) -> Any:
        return self._run_step(tokens, positions, lengths, is_prefill=tokens.shape[1] > 1)

    def verify_tokens(self, tokens: Any, positions: Any, lengths: Any) -> Any:
        return self._run_step(tokens, positions, lengths, is_prefill=False).reshape(tokens.shape)

    def _run_step(self, tokens: Any, positions: Any, lengths: Any, is_prefill: bool) -> Any:
        """Run the decoder. Each step width keeps its bound call, whereas prompts of all lengths share one slot."""
        feed = {"input_ids": tokens, "position_ids": positions, "lengths": lengths}
        if "encoder_lengths" in self.decoder_inputs:
            feed["encoder_lengths"] = self.encoder_lengths
        if is_prefill:
            feed["logit_indices"] = lengths[:, None].astype(np.int64) - 1
        token_count = tokens.shape[1]
        key = self.encoder_input_shapes, 0 if is_prefill else token_count
        if key not in self.bound_calls or self.bound_calls[key].inputs["input_ids"].shape()[1] != token_count:
            self.bound_calls[key] = self._create_bound_call(feed, is_prefill)
        self.last_call = self.bound_calls[key]
        self.last_call.run(feed)
        return self.last_call.outputs[1].numpy().copy()

    def _create_bound_call(self, feed: dict[str, Any], is_prefill: bool) -> "BoundCall":
        row_count, token_count = feed["input_ids"].shape
        span = ort.OrtValue.ortvalue_from_numpy(np.array([token_count if is_prefill else self.capacity], np.int32))
        fixed_inputs = self.cache | self.encoder_outputs | {"span": span}
        if not is_prefill:
            logit_indices = np.tile(np.arange(token_count, dtype=np.int64), (row_count, 1))
            fixed_inputs["logit_indices"] = ort.OrtValue.ortvalue_from_numpy(logit_indices, *self.device)
        present_outputs = {name.replace("past_", "present_"): value for name, value in self.cache.items()}
        cuda_graph_id = next(self.cuda_graph_ids) if self.use_cuda_graph and not is_prefill else NO_CUDA_GRAPH_ID
        return BoundCall(self.decoder, feed, self.device, fixed_inputs, present_outputs, cuda_graph_id)

    def logits(self) -> Any:
        return self.last_call.outputs[0].numpy().astype(np.float32)


def _get_axis_size(declared_size: int | str, capacity: int) -> int:
    return declared_size if isinstance(declared_size, int) else capacity


class BoundCall:
    """A session's inputs and outputs, bound for one shape. Their addresses are fixed across runs."""

    def __init__(
        self,
        session: Any,
        feed: Mapping[str, Any],
        device: tuple[str, int],
        fixed_inputs: Mapping[str, Any] = {},
        fixed_outputs: Mapping[str, Any] = {},
        cuda_graph_id: int = NO_CUDA_GRAPH_ID,
    ) -> None:
        self.session, self.binding, self.cuda_graph_id = session, session.io_binding(), cuda_graph_id
        self.inputs = {
            name: ort.OrtValue.ortvalue_from_numpy(np.array(array, order="C"), *device) for name, array in feed.items()
        }
        self.fixed_inputs = fixed_inputs  # The binding holds no reference to these values.
        for name, value in {**self.inputs, **fixed_inputs}.items():
            self.binding.bind_ortvalue_input(name, value)
        for output_info in session.get_outputs():
            if output_info.name in fixed_outputs:
                self.binding.bind_ortvalue_output(output_info.name, fixed_outputs[output_info.name])
            else:
                self.binding.bind_output(output_info.name, *device)
        self.run_options, self.outputs = _create_run_options(NO_CUDA_GRAPH_ID), list[Any]()
        self.on_gpu = device[0] != "cpu"

    def run(self, feed: Mapping[str, Any]) -> None:
        for name, value in self.inputs.items():
            value.update_inplace(np.ascontiguousarray(feed[name]))
            if self.on_gpu:  # An input that the CPU reads is copied there as it is bound.
                self.binding.bind_ortvalue_input(name, value)
        if self.on_gpu:
            self.binding.synchronize_inputs()
        self.session.run_with_iobinding(self.binding, self.run_options)
        if not self.outputs:  # The first run allocated the outputs, so the next run can be captured.
            self.outputs, self.run_options = self.binding.get_outputs(), _create_run_options(self.cuda_graph_id)


def _create_run_options(cuda_graph_id: int) -> Any:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(cuda_graph_id))
    return options
