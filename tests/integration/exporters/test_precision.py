"""int8, int4, fp16 and bf16."""

from collections import Counter

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
import transformers

import benchmark
from benchmark.measure import host
from exporters.models import loading
from exporters.precision import int8
from exporters.spec import ModelSpec
from exporters.torch import quantization
from tests.support.altered_models import save_altered_model
from tests.support.export_checks import count_operators

ENGINES = ["onnxruntime", "torch", "torchscript"]


def test_every_precision_is_ok_or_unsupported_with_reason(run_benchmark, get_tiny_model):
    precisions = ["fp16", "bf16", "int8", "int4"]
    frame = run_benchmark(get_tiny_model("bert"), engines=ENGINES, precision=precisions, input_counts=3)
    frame = frame.set_index(["engine", "precision"])
    rejected_rows = frame[frame.status != "ok"]
    assert set(rejected_rows.index) == {("onnxruntime", "bf16"), ("torch", "int4"), ("torchscript", "int4")}
    assert set(rejected_rows.status) == {"unsupported"}
    assert rejected_rows.reason.str.len().min() > 10
    assert frame.relative_error.min() > 1e-4  # No cell ran in fp32.
    assert frame.size_mb["torch", "int8"] < frame.size_mb["torch", "fp16"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "model_class", "convolution_count"),
    [("bert", "AutoModelForSequenceClassification", 0), ("whisper", None, 2), ("vit", None, 1), ("wav2vec2", None, 3)],
)
def test_int8_keeps_convolutions_in_float(run_benchmark, get_tiny_model, architecture, model_class, convolution_count):
    frame = run_benchmark(
        get_tiny_model(architecture), engines=["onnxruntime", "torch"], precision="int8", model_class=model_class
    )
    operator_counts = count_operators(frame.artifact[0])
    assert frame.reason.tolist() == ["", ""]
    assert operator_counts["Conv"] == convolution_count
    assert operator_counts["MatMul"] == 0
    assert operator_counts["Attention"] == 0
    assert frame.attention_fused[0] == frame.attention_expected[0]


def test_quantize_model_converts_every_gpt2_projection_but_not_lm_head(get_tiny_model):
    wrapper = loading.load_model(ModelSpec("m", get_tiny_model("gpt2"), "", model_class="AutoModelForCausalLM"))
    quantization.quantize_model(wrapper, [], False, True)
    module_counts = Counter(type(module).__name__ for module in wrapper.modules())
    assert module_counts["PackedInt8Linear"] + module_counts["Int8Linear"] == 8
    assert module_counts["Conv1D"] == 0
    assert module_counts["Linear"] == 1


def test_int8_reports_no_latency_when_model_has_no_linear_layer(run_command, get_tiny_model, onnx_dir):
    flags = ["-e", "onnxruntime", "torch", "-p", "int8", "--onnx_dir", onnx_dir]
    exit_code, stdout, _ = run_command("-m", get_tiny_model("resnet"), *flags)
    assert exit_code == 1
    assert stdout.count("no linear layer") == 2
    assert benchmark.load("csv").median_latency_ms.isna().all()


@pytest.mark.parametrize("cpu_features", [set(), {"avx512_vnni"}])
def test_int8_weights_cannot_saturate_int16_wherever_they_are_built(
    run_benchmark, get_tiny_model, monkeypatch, cpu_features
):
    monkeypatch.setattr(host.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(host, "get_cpu_features", lambda: cpu_features)
    row = run_benchmark(get_tiny_model("bert"), precision="int8").iloc[0]
    weights = [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(row.artifact).graph.initializer]
    matrices = [weight.astype(int) for weight in weights if weight.dtype == np.int8 and weight.ndim == 2]
    assert row.status == "ok"
    assert 255 * max(np.abs(matrix[::2] + matrix[1::2]).max() for matrix in matrices) < 2**15


@pytest.mark.parametrize("token_count", [1, 2, 7, 130])
def test_reduced_range_weights_saturate_no_cpu_kernel_at_maximum_input(token_count):
    import onnxruntime as ort
    import openvino

    from exporters.torch.mixing.gptq import quantize_gptq

    rng = np.random.default_rng(token_count)
    matrix, activations = (rng.normal(size=shape).astype(np.float32) for shape in ((1030, 70), (50, 1030)))
    max_input = np.full((token_count, len(matrix)), 255, np.uint8)
    gram_matrix = activations.T @ activations
    for weights, _ in (int8.quantize_matrix(matrix, True, True), quantize_gptq(matrix, gram_matrix)):
        expected = max_input.astype(int) @ weights.astype(int)
        onnx_model = onnx.parser.parse_model(
            '<ir_version: 10, opset_import: ["": 21]> '
            f"g (uint8[{token_count}, 1030] x) => (int32[{token_count}, 70] y)"
            "{y = MatMulInteger(x, w)}"
        )
        onnx_model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
        model_bytes = onnx_model.SerializeToString()

        session = ort.InferenceSession(model_bytes, providers=["CPUExecutionProvider"])
        np.testing.assert_array_equal(session.run(None, {"x": max_input})[0], expected)

        core = openvino.Core()
        compiled_model = core.compile_model(core.read_model(model_bytes), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        np.testing.assert_array_equal(compiled_model(max_input)[0], expected)

        packed = torch.ops.onednn.qlinear_prepack(torch.from_numpy(weights).T.contiguous(), None)
        unscaled = (torch.ones(70), torch.zeros(70, dtype=torch.int64), None, 1.0, 0, torch.float32, "none", [], "")
        torch_output = torch.ops.onednn.qlinear_pointwise(torch.from_numpy(max_input), 1.0, 0, packed, *unscaled)
        np.testing.assert_array_equal(torch_output.numpy(), expected)


def test_per_token_is_more_accurate_than_per_tensor_with_outlier_channel(
    run_benchmark, get_tiny_model, working_directory
):
    def add_outlier(bert):
        attention = bert.encoder.layer[0].attention
        bert.embeddings.LayerNorm.weight[3] *= 60
        for projection in (attention.self.query, attention.self.key, attention.self.value):
            projection.weight[:, 3] /= 60
        attention.output.LayerNorm.weight[3] /= 60

    model_directory = save_altered_model(get_tiny_model("bert"), working_directory / "m", add_outlier)
    frame = run_benchmark(model_directory, engines=ENGINES, precision="int8", int8_recipe=["per_token", "per_tensor"])
    errors = frame.pivot(index="engine", columns="recipe", values="relative_error")
    assert (errors.per_token < errors.per_tensor).all()
    assert (errors.per_token < 0.03).all()


def test_fp16_overflow_is_mismatch_unless_layer_is_kept_in_fp32(run_benchmark, get_tiny_model, working_directory):
    def add_overflow(bert):
        bert.encoder.layer[0].intermediate.dense.weight *= 1000
        bert.encoder.layer[0].output.dense.weight *= 1000

    model_directory = save_altered_model(get_tiny_model("bert"), working_directory / "m", add_overflow)
    engines = ["onnxruntime", "torch"]
    frame = run_benchmark(model_directory, engines=engines, precision=["fp32", "fp16"], result_csv="r.csv")
    assert frame.status.tolist() == ["ok", "ok", "ok", "mismatch"]
    assert "not finite" in frame.reason[3]
    assert len(pd.read_csv("r.csv")) == 3
    graph = onnx.load(frame.artifact[1]).graph
    data_types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    weight_types = [data_types[node.input[1]] for node in graph.node if node.op_type == "MatMul"]
    assert weight_types.count(onnx.TensorProto.FLOAT) == 1


def test_cuda_bf16_graph_builds_without_gpu_and_is_unchecked(run_command, get_tiny_model, onnx_dir):
    flags = ["-g", "-p", "bf16", "-b", 0, "--onnx_dir", onnx_dir]
    exit_code, stdout, _ = run_command("-m", get_tiny_model("bert"), *flags)
    row = benchmark.load("csv").iloc[0]
    assert exit_code == 0
    assert row.status == "unchecked"
    assert "the CPU cannot run" in stdout
    graph = onnx.load(row.artifact).graph
    data_types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    assert {data_types[node.input[1]] for node in graph.node if "MatMul" in node.op_type} == {onnx.TensorProto.BFLOAT16}
    assert {output.type.tensor_type.elem_type for output in graph.output} == {onnx.TensorProto.FLOAT}


def test_bf16_attention_orders_weights_by_head_and_bias_by_projection(run_benchmark, get_tiny_model):
    """The CUDA kernel for packed QKV input requires these layouts, and there is no CPU kernel to check them."""
    frame = run_benchmark(get_tiny_model("bert"), use_gpu=True, precision="bf16", batch_sizes=0)
    graph = onnx.load(frame.artifact[0]).graph
    initializers = {tensor.name: onnx.numpy_helper.to_array(tensor).astype(np.float32) for tensor in graph.initializer}
    producers = {name: node for node in graph.node for name in node.output}
    attention_node = next(node for node in graph.node if node.op_type == "MultiHeadAttention")
    matmul_node = producers[producers[attention_node.input[0]].input[0]]
    weights = initializers[matmul_node.input[1]].reshape(32, 4, 3, 8)
    biases = initializers[attention_node.input[3]].reshape(3, 32)
    attention = transformers.AutoModel.from_pretrained(get_tiny_model("bert")).encoder.layer[0].attention.self
    for index, layer in enumerate((attention.query, attention.key, attention.value)):
        np.testing.assert_array_equal(weights[:, :, index].reshape(32, 32), layer.weight.detach().bfloat16().float().T)
        np.testing.assert_array_equal(biases[index], layer.bias.detach().bfloat16().float())


@pytest.mark.parametrize("architecture", ["t5", "llama"])
def test_fp16_is_ok_with_position_arithmetic_and_mask(run_benchmark, get_tiny_model, architecture):
    engines = ["onnxruntime", "torch"]
    frame = run_benchmark(get_tiny_model(architecture), engines=engines, precision="fp16", input_counts=2)
    assert frame.reason.tolist() == ["", ""]


def test_int8_with_validate_onnx_is_ok_at_two_thread_counts(run_benchmark, get_tiny_model):
    frame = run_benchmark(
        get_tiny_model("bert"), precision="int8", validate_onnx=True, num_threads=[1, 2], fusion_csv="f.csv"
    )
    assert frame.threads.tolist() == [1, 2]
    assert frame.status.tolist() == ["ok", "ok"]
    assert pd.read_csv("f.csv").precision.tolist() == ["int8"]


def test_cuda_int4_graph_is_checked_without_gpu_and_has_similar_error_to_cpu(run_benchmark, get_tiny_model):
    frame = run_benchmark(
        get_tiny_model("bert"), precision="int4", provider=["cpu", "cuda"], batch_sizes=0, input_counts=2
    )
    assert frame.status.tolist() == ["ok", "ok"]
    assert frame.relative_error[1] < 1.3 * frame.relative_error[0]


@pytest.mark.slow
@pytest.mark.parametrize("model_name", ["gpt2", "google-t5/t5-small", "google/vit-base-patch16-224"])
def test_int8_is_ok_for_pretrained_models(run_benchmark, model_name):
    frame = run_benchmark(model_name, engines=["onnxruntime", "torch"], precision="int8", sequence_lengths=32)
    assert frame.reason.tolist() == ["", ""]
