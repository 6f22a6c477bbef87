"""Both int8 kernels of a decoder against NumPy, and the selection between them."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from exporters.onnx import kernel_selection
from exporters.onnx.decoder_kernels import BlockKernel, IntegerKernel
from exporters.onnx.graph import GraphBuilder
from exporters.onnx.serialization import IR_VERSION, OPSET
from exporters.precision import int8

CHANNEL_COUNT, COLUMN_COUNT = 80, 48
for_each_kernel = pytest.mark.parametrize("kernel_type", [IntegerKernel, BlockKernel])


def run_graph(kernel_type, build_output, **feed):
    inputs = [ir.val(name, ir.tensor(array).dtype, [None, None, *array.shape[2:]]) for name, array in feed.items()]
    graph = ir.Graph(inputs, [], nodes=[], name="test", opset_imports={"": OPSET, "com.microsoft": 1})
    graph.outputs.append(build_output(kernel_type(GraphBuilder(graph)), *inputs))
    model_bytes = ir.to_proto(ir.Model(graph, ir_version=IR_VERSION)).SerializeToString()
    return ort.InferenceSession(model_bytes, providers=["CPUExecutionProvider"]).run(None, feed)[0]


def multiply_rows(kernel_type, rows, matrix):
    weights = int8.quantize_matrix(matrix, True, kernel_type.can_saturate)
    return run_graph(kernel_type, lambda kernel, rows: kernel.add_product(rows, *weights), rows=rows)


@for_each_kernel
@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (3, 1), (2, 7)])
def test_product_is_accurate_for_each_token_whatever_the_others_are(kernel_type, shape):
    generator = np.random.default_rng(0)
    matrix = generator.standard_normal((CHANNEL_COUNT, COLUMN_COUNT), np.float32)
    magnitudes = 10.0 ** generator.integers(-6, 6, (*shape, 1))
    rows = (generator.standard_normal((*shape, CHANNEL_COUNT)) * magnitudes).astype(np.float32)
    expected = rows @ matrix
    errors = np.linalg.norm(multiply_rows(kernel_type, rows, matrix) - expected, axis=-1)
    assert (errors < 0.02 * np.linalg.norm(expected, axis=-1)).all()


@for_each_kernel
def test_product_neither_saturates_on_constant_token_nor_divides_zero_token(kernel_type):
    rows = np.ones((1, 3, CHANNEL_COUNT), np.float32) * np.array([1, 0, -1], np.float32)[:, None]
    matrix = np.ones((CHANNEL_COUNT, COLUMN_COUNT), np.float32)
    np.testing.assert_allclose(multiply_rows(kernel_type, rows, matrix), rows @ matrix, rtol=0.01)


@for_each_kernel
def test_product_accepts_no_tokens(kernel_type):
    matrix = np.ones((CHANNEL_COUNT, COLUMN_COUNT), np.float32)
    assert multiply_rows(kernel_type, np.ones((1, 0, CHANNEL_COUNT), np.float32), matrix).shape == (1, 0, COLUMN_COUNT)


@for_each_kernel
def test_table_lookup_reads_the_weights_of_the_product(kernel_type):
    generator = np.random.default_rng(0)
    table = generator.integers(-60, 60, (COLUMN_COUNT, CHANNEL_COUNT), np.int8)
    values = kernel_type.split_into_blocks(table)
    row_scales = generator.uniform(1, 2, (COLUMN_COUNT, 1)).astype(np.float32)
    scales = np.repeat(row_scales[:, None], values.shape[1], 1)

    def build_lookup(kernel, rows, token_ids):
        product = kernel.add_table_product(rows, values, scales, CHANNEL_COUNT)
        return kernel.add_table_lookup(product.producer(), token_ids, scales, CHANNEL_COUNT)

    token_ids = np.array([[0, 5, 47], [9, 9, 1]])
    actual = run_graph(kernel_type, build_lookup, rows=np.ones((1, 1, CHANNEL_COUNT), np.float32), token_ids=token_ids)
    np.testing.assert_allclose(actual, (table * row_scales)[token_ids], rtol=1e-6)


@pytest.mark.parametrize(("block_seconds", "expected"), [(2, IntegerKernel), (0.95, IntegerKernel), (0.8, BlockKernel)])
def test_select_kernel_takes_block_kernel_only_if_clearly_faster(monkeypatch, block_seconds, expected):
    seconds = {IntegerKernel: 1, BlockKernel: block_seconds}
    monkeypatch.setattr(kernel_selection, "create_request_timer", lambda kernel, *_: lambda: seconds[kernel])
    assert kernel_selection.select_kernel([[(64, 64)]], 1) is expected
