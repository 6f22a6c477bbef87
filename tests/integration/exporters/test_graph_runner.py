"""The graph runner keeps weights out of the serialized graph, which is limited to 2 GB, and out of memory."""

import numpy as np
import onnx_ir as ir
import psutil

from exporters.onnx import graph_runner
from exporters.onnx.graph import GraphBuilder, get_const_array

MATRIX = np.random.default_rng(0).standard_normal((256, 256), np.float32)
ROWS = MATRIX[:3]


def create_builder():
    rows = ir.Value(name="rows", type=ir.TensorType(ir.DataType.FLOAT), shape=ir.Shape(ROWS.shape))
    return GraphBuilder(ir.Graph([rows], [], nodes=[], opset_imports={"": 21}, name="graph")), rows


def test_evaluate_values_does_not_serialize_weights_that_are_in_memory(tmp_path, monkeypatch):
    builder, rows = create_builder()
    product = builder.add_op("MatMul", rows, builder.add_lazy_weight(lambda: MATRIX.T, MATRIX.shape, rows.dtype))
    serialized_sizes, create_session = [], graph_runner.ort.InferenceSession

    def record_size(model_bytes, *arguments, **keywords):
        serialized_sizes.append(len(model_bytes))
        return create_session(model_bytes, *arguments, **keywords)

    monkeypatch.setattr(graph_runner.ort, "InferenceSession", record_size)
    runner = graph_runner.GraphRunner(ir.Model(builder.graph, ir_version=10), tmp_path, [], 0)
    [[actual]] = runner.evaluate_values([product], [{"rows": ROWS}])
    np.testing.assert_allclose(actual, ROWS @ MATRIX.T, atol=1e-3)
    assert max(serialized_sizes) < MATRIX.nbytes / 100


def test_weight_file_is_mapped_only_while_an_array_exists(tmp_path):
    def is_mapped():
        return any(mapping.path.endswith("transient.data") for mapping in psutil.Process().memory_maps())

    builder, rows = create_builder()
    builder.graph.outputs.append(builder.add_op("MatMul", rows, MATRIX))
    ir.save(ir.Model(builder.graph, ir_version=10), tmp_path / "model.onnx", external_data="transient.data")
    runner = graph_runner.GraphRunner(ir.load(tmp_path / "model.onnx"), tmp_path, [], 0)
    array = get_const_array(runner.model.graph.node(0).inputs[1])
    assert is_mapped()
    assert np.array_equal(array, MATRIX)
    del array
    assert not is_mapped()


def test_tied_head_is_evaluated_without_transposing_its_table(tmp_path):
    builder, rows = create_builder()
    transposed = builder.add_op("Transpose", MATRIX[:5], perm=[1, 0])
    product = builder.add_op("MatMul", rows, transposed)
    runner = graph_runner.GraphRunner(ir.Model(builder.graph, ir_version=10), tmp_path, [{"rows": ROWS}], 0)
    assert [node.op_type for node in runner._serialize_producers([transposed, product], {product})] == ["FusedMatMul"]
    [[actual]] = runner.evaluate_values([product], runner.feeds)
    np.testing.assert_allclose(actual, ROWS @ MATRIX[:5].T, atol=1e-3)
    [[actual]] = runner.evaluate_values([transposed], runner.feeds)
    assert np.array_equal(actual, MATRIX[:5].T)
    runner.set_shapes()
    assert transposed.shape == [256, 5]
