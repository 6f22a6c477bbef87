"""Selection of a decoder's int8 kernel, by timing both on this host with the shapes of the model's first layers."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from exporters.onnx.decoder_kernels import BlockKernel, DecoderKernel, IntegerKernel
from exporters.onnx.graph import GraphBuilder
from exporters.onnx.serialization import IR_VERSION, OPSET

GroupShapes = Sequence[tuple[int, int]]
"""The [in, out] shapes of the layers that share one input."""
MAX_TIMED_WEIGHTS = 48_000_000
"""More than most last-level caches hold, so that a step reads its weights from memory."""
PROMPT_LENGTH, NEW_TOKEN_COUNT = 128, 64
"""The request whose duration decides."""
REQUEST_COUNT, TIMED_STEP_COUNT = 3, 8
MIN_BLOCK_SPEEDUP = 1.1
"""Near a tie, `IntegerKernel` is kept: it verifies a draft faster, and noise does not decide."""


def select_kernel(groups: Sequence[GroupShapes], thread_count: int) -> type[DecoderKernel]:
    weight_counts = itertools.accumulate(sum(rows * columns for rows, columns in shapes) for shapes in groups)
    timed_groups = groups[: max(1, sum(count <= MAX_TIMED_WEIGHTS for count in weight_counts))]
    timers = [create_request_timer(kernel, timed_groups, thread_count) for kernel in (IntegerKernel, BlockKernel)]
    durations = [[time_request() for time_request in timers] for _ in range(REQUEST_COUNT)]
    integer_seconds, block_seconds = np.min(durations, 0)
    return BlockKernel if integer_seconds > MIN_BLOCK_SPEEDUP * block_seconds else IntegerKernel


def create_request_timer(
    kernel_type: type[DecoderKernel], groups: Sequence[GroupShapes], thread_count: int
) -> Callable[[], float]:
    """Return a function that measures the seconds that the products of `groups` take in one request."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.force_spinning_stop", "1")
    model_bytes = ir.to_proto(_build_model(kernel_type, groups)).SerializeToString()
    session = ort.InferenceSession(model_bytes, options, providers=["CPUExecutionProvider"])

    def time_step(token_count: int) -> float:
        feed = {info.name: np.ones((token_count, info.shape[1]), np.float32) for info in session.get_inputs()}
        start = time.perf_counter()
        session.run(None, feed)
        return time.perf_counter() - start

    return lambda: (
        time_step(PROMPT_LENGTH) + NEW_TOKEN_COUNT * statistics.median(map(time_step, [1] * TIMED_STEP_COUNT))
    )


def _build_model(kernel_type: type[DecoderKernel], groups: Sequence[GroupShapes]) -> ir.Model:
    graph = ir.Graph([], [], nodes=[], name="products", opset_imports={"": OPSET, "com.microsoft": 1})
    kernel = kernel_type(GraphBuilder(graph))
    for index, shapes in enumerate(groups):
        rows = ir.val(f"rows_{index}", ir.DataType.FLOAT, ["tokens", shapes[0][0]])
        graph.inputs.append(rows)
        for shape in shapes:
            graph.outputs.append(kernel.add_product(rows, np.ones(shape, np.int8), np.ones(shape[1], np.float32)))
    return ir.Model(graph, ir_version=IR_VERSION)
