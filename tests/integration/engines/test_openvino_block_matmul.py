"""Blockwise quantized linear layers on OpenVINO, against ONNX Runtime's MatMulNBits."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from benchmark.engines.openvino.runtime import count_weight_types
from benchmark.engines.openvino.session import compile_graph
from exporters.cache.store import Artifact
from exporters.onnx.graph import GraphBuilder
from exporters.onnx.openvino.build import build_generation_graph
from exporters.onnx.serialization import IR_VERSION, OPSET, save_model

COLUMN_COUNT, BLOCK_SIZE, BLOCK_COUNT = 48, 64, 3


@pytest.mark.parametrize("channel_count", [BLOCK_COUNT * BLOCK_SIZE, BLOCK_COUNT * BLOCK_SIZE - 24])
@pytest.mark.parametrize(("bits", "has_zero_points"), [(8, False), (8, True), (4, False), (4, True)])
def test_weights_stay_compressed_and_product_matches(tmp_path, bits, has_zero_points, channel_count):
    random = np.random.default_rng(0)
    values = random.integers(256, size=(COLUMN_COUNT, BLOCK_COUNT, BLOCK_SIZE * bits // 8), dtype=np.uint8)
    scales = random.random((COLUMN_COUNT, BLOCK_COUNT), np.float32)
    zero_points = random.integers(256, size=(COLUMN_COUNT, -(-BLOCK_COUNT * bits // 8)), dtype=np.uint8)
    rows = ir.val("rows", ir.DataType.FLOAT, ["batch_size", "sequence_length", channel_count])
    builder = GraphBuilder(ir.Graph([rows], [], nodes=[], opset_imports={"": OPSET}, name="layer"))
    attributes = {"K": channel_count, "N": COLUMN_COUNT, "bits": bits, "block_size": BLOCK_SIZE}
    operands = rows, values, scales, zero_points if has_zero_points else None
    builder.graph.outputs.append(builder.add_op("com.microsoft::MatMulNBits", *operands, **attributes))
    model = ir.Model(builder.graph, ir_version=IR_VERSION)
    source = Artifact(tmp_path, save_model(model, tmp_path, {"columns": {}}))
    (output_directory := tmp_path / "openvino").mkdir()
    graph_path = output_directory / build_generation_graph(output_directory, source)["file"]
    compiled_model = compile_graph(graph_path, {"compute_type": "f32", "threads": 1})

    inputs = {"rows": random.standard_normal((2, 3, channel_count), np.float32)}
    [expected] = ort.InferenceSession(source.path, providers=["CPUExecutionProvider"]).run(None, inputs)
    assert count_weight_types(compiled_model) == {f"u{bits}": 1}
    np.testing.assert_allclose(compiled_model(inputs)[0], expected, atol=1e-5 * np.abs(expected).max())
