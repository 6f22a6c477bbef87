"""An existing ONNX file as a model."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import benchmark
from tests.support import datasets

CLASSIFIER = "AutoModelForSequenceClassification"
WEIGHTS = np.random.default_rng(0).standard_normal((32, 64), np.float32)


@pytest.fixture(scope="module")
def external_export(get_tiny_model, tmp_path_factory):
    """A checkpoint directory and the path of its ONNX file.

    The file resembles the output of third-party exporters: opset 14, int32 inputs with other names, external data.
    """
    import torch
    import transformers

    directory = tmp_path_factory.mktemp("exported")
    checkpoint = datasets.copy_with_tokenizer(get_tiny_model("bert", CLASSIFIER), directory / "checkpoint")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(checkpoint, attn_implementation="eager")

    class LogitsModule(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, input_ids, mask, token_type_ids):
            bias = (1.0 - mask[:, None, None].float()) * -1e9
            return self.model(input_ids, attention_mask=bias, token_type_ids=token_type_ids).logits

    input_names, onnx_path = ["input_ids:0", "input_mask:0", "segment_ids:0"], directory / "external.onnx"
    example_inputs = tuple(torch.ones(2, 5, dtype=torch.int32) for _ in input_names)
    axes = {name: {0: "N", 1: "T"} for name in input_names} | {"output": {0: "N"}}
    options = {"input_names": input_names, "output_names": ["output"], "dynamic_axes": axes, "opset_version": 14}
    torch.onnx.export(LogitsModule().eval(), example_inputs, onnx_path, dynamo=False, **options)
    onnx.save(onnx.load(onnx_path), onnx_path, save_as_external_data=True, location="weights.bin", size_threshold=512)
    return checkpoint, str(onnx_path)


def save_linear_graph(path, input_shape, weights):
    element_type = helper.np_dtype_to_tensor_dtype(weights.dtype)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["features", "w"], ["y"])],
        "linear",
        [helper.make_tensor_value_info("features", element_type, input_shape)],
        [helper.make_tensor_value_info("y", element_type, [*input_shape[:-1], 64])],
        [numpy_helper.from_array(weights, "w")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)
    return str(path)


def test_onnx_file_with_reference_is_checked_compared_and_bundled(run_benchmark, external_export, working_directory):
    checkpoint, onnx_path = external_export
    texts = datasets.make_texts(12)
    data_path = datasets.write_table(working_directory / "d.csv", text=texts)
    options = {"reference": checkpoint, "data": data_path, "sequence_lengths": None}
    frame = run_benchmark(onnx_path, engines=["onnxruntime", "torch"], batch_sizes=4, **options)
    onnx_row, eager_row = frame.itertuples()
    assert onnx_row.model_name == onnx_path
    assert onnx_row.reference == checkpoint
    assert onnx_row.optimizer == "no_opt"
    assert onnx_row.status == "ok"
    assert onnx_row.agreement == 1
    assert onnx_row.speedup > 0
    assert onnx_row.graph_changes == "casts input_ids, attention_mask, token_type_ids to int32"
    assert eager_row.model_name == checkpoint
    assert len(benchmark.recommend(frame)) == 1

    benchmark.recommend(frame, models=onnx_path, bundle="out")
    [expected] = datasets.run_transformers(checkpoint, CLASSIFIER, texts[:1])
    [prediction] = datasets.run_bundle(working_directory / "out", texts[0])
    assert prediction["probability"] == pytest.approx(float(expected.logits.softmax(-1).max()), abs=1e-5)


def test_onnx_file_is_fused_and_converted_to_every_precision(run_benchmark, external_export):
    checkpoint, onnx_path = external_export
    precisions = ["fp32", "int8", "fp16"]
    frame = run_benchmark(onnx_path, reference=checkpoint, optimizer_info="by_script", precision=precisions)
    assert list(frame.status) == ["ok"] * 3, list(frame.reason)
    assert set(frame.attention_fused) == {2}
    assert frame.size_mb[1] < frame.size_mb[0]


def test_reference_with_other_weights_mismatches_and_with_other_head_fails(
    run_benchmark, external_export, get_tiny_model
):
    _, onnx_path = external_export
    assert run_benchmark(onnx_path, reference=get_tiny_model("bert", CLASSIFIER, seed=1)).status[0] == "mismatch"
    [row] = run_benchmark(onnx_path, reference=get_tiny_model("bert", "AutoModelForQuestionAnswering")).itertuples()
    assert row.status == "failed"
    assert "outputs start_logits, end_logits" in row.reason


def test_onnx_file_without_reference_is_checked_against_unoptimized_run(
    run_command, external_export, working_directory, onnx_dir
):
    _, source_path = external_export
    onnx_path = shutil.copy(source_path, working_directory)
    flags = ["-m", onnx_path, "-e", "onnxruntime", "torch", "-s", 8, "-n", 1, "-t", 2, "--onnx_dir", onnx_dir]
    _, stdout, _ = run_command(*flags)
    assert "stores weights in weights.bin, which is not in its directory" in stdout

    weights_path = shutil.copy(Path(source_path).with_name("weights.bin"), working_directory)
    exit_code, stdout, _ = run_command(*flags, "--record", "first.jsonl")
    onnx_row, torch_row = benchmark.load("first.jsonl").itertuples()
    assert exit_code == 0
    assert onnx_row.status == "ok"
    assert onnx_row.inputs == 3
    assert torch_row.status == "unsupported"
    assert onnx_row.checked_against == "its own unoptimized run"
    assert onnx_row.checked_against in stdout

    (np.fromfile(weights_path, np.float32) * 2).tofile(weights_path)
    run_command(*flags, "--record", "second.jsonl")
    modified_row = benchmark.load("second.jsonl").iloc[0]
    assert modified_row.checkpoint != onnx_row.checkpoint
    assert modified_row.artifact != onnx_row.artifact


def test_inputs_shapes_and_precision_are_inferred_from_arbitrary_graph(run_benchmark, working_directory):
    dynamic_path = save_linear_graph(working_directory / "dynamic.onnx", ["n", "steps", 32], WEIGHTS)
    fixed_path = save_linear_graph(working_directory / "fixed.onnx", [2, 32], WEIGHTS)
    fp16_path = save_linear_graph(working_directory / "fp16.onnx", [None, 32], WEIGHTS.astype(np.float16))
    frame = run_benchmark([dynamic_path, fixed_path, fp16_path], batch_sizes=3, precision=["fp32", "int8"])
    assert list(frame.status) == ["ok"] * 5, list(frame.reason)
    assert list(zip(frame.batch_size, frame.sequence_length, frame.precision)) == [
        (3, 8, "fp32"),
        (3, 8, "int8"),
        (2, 0, "fp32"),
        (2, 0, "int8"),
        (3, 0, "fp16"),
    ]


def test_run_fails_when_onnx_file_is_invalid_non_numeric_or_missing(run_benchmark, working_directory):
    (working_directory / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    graph = helper.make_graph(
        [helper.make_node("Identity", ["x"], ["y"])],
        "strings",
        [helper.make_tensor_value_info("x", TensorProto.STRING, [1])],
        [helper.make_tensor_value_info("y", TensorProto.STRING, [1])],
    )
    onnx.save(helper.make_model(graph), working_directory / "strings.onnx")
    frame = run_benchmark(["pointer.onnx", "strings.onnx", "missing.onnx"])
    assert set(frame.status) == {"failed"}
    assert "is not an ONNX model" in frame.reason[0]
    assert "not a numeric tensor" in frame.reason[1]
    assert "there is no file" in frame.reason[2]


def test_pooler_output_is_not_checked_when_reference_lacks_pooler(run_benchmark, get_tiny_model):
    checkpoint = get_tiny_model("roberta", "AutoModelForMaskedLM")
    onnx_model = onnx.load(run_benchmark(checkpoint, optimizer_info="no_opt").artifact[0])
    [pooler_node] = [node for node in onnx_model.graph.node if node.output[0] == "pooler_output"]
    pooler_node.op_type = "Cos"
    onnx.save(onnx_model, "external.onnx")
    frame = run_benchmark("external.onnx", reference=checkpoint, engines=["onnxruntime", "openvino"])
    assert list(frame.status) == ["ok", "ok"], list(frame.reason)
